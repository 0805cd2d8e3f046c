"""The feature cache: the output of a model's frozen stages, computed once for each example and view.

A stage is one of the submodules that a model applies in sequence.
A view is one augmented version of an example.
"""

import functools
from collections.abc import Collection, Hashable

import numpy as np

from flaxtune.config.schema import TrainingSettings
from flaxtune.data.batch_ops import map_by_length, take_rows
from flaxtune.data.tree_row_cache import TreeRowCache
from flaxtune.execution.device_cache import create_row_cache
from flaxtune.execution.devices import gather_to_host
from flaxtune.execution.process_cache import FeatureKey
from flaxtune.execution.stage_runner import StageOutput, StageRunner
from flaxtune.execution.staged_model import Weights, get_subtree, hash_arrays
from flaxtune.training.data import TrainingData


class FeatureCache:
    """Computes and caches the stage outputs of a model whose first `frozen_depth` stages keep `weights`.

    An entry's key covers the examples' content, their preprocessing, and the weights that computed it.
    The constructor evicts the entries that were computed with other weights.
    """

    def __init__(
        self,
        data: TrainingData,
        runner: StageRunner,
        settings: TrainingSettings,
        weights: Weights,
        frozen_depth: int,
    ) -> None:
        self.frozen_depth = frozen_depth
        self.is_enabled = settings.cache
        self._data = data
        self._runner = runner
        self._seed = settings.seed
        self._cache = runner.cache
        self._prefix_keys = self._compute_prefix_keys(weights, frozen_depth)
        valid_keys = list(self._prefix_keys)
        if self._cache.keep_features_across_runs:  # the other runs start from the initial weights
            valid_keys += self._compute_prefix_keys(runner.model.initial_weights, runner.stage_count - 1)
        for key in [key for key in self._cache.features if key.prefix not in valid_keys]:
            del self._cache.features[key]

    def get_features(
        self,
        depth: int,
        weights: Weights,
        indices: np.ndarray,
        split: str,
        view: int | None,
        depths_to_store: Collection[int],
    ) -> StageOutput:
        """Return the output of the first `depth` stages, computed from the deepest cached output.

        Args:
            depth: the number of stages, which may exceed `frozen_depth`.
            weights: the current weights, on this host's devices.
            indices: the examples' indices in the dataset.
            split: the split that the examples belong to.
            view: the augmented view, or None for unaugmented examples.
            depths_to_store: the depths whose outputs are stored as they are computed.
        """
        runner = self._runner
        dataset = self._data.dataset

        def get_or_compute(depth: int, length: int, indices: np.ndarray) -> StageOutput:
            def compute_rows(missing_indices: np.ndarray) -> StageOutput:
                padded_indices = runner.pad_to_batch_size(missing_indices, length, depth)
                compute = functools.partial(compute_chunk, depth, length)
                output = runner.map_in_chunks(depth, compute, padded_indices, length)
                if len(padded_indices) == len(missing_indices):
                    return output
                return take_rows(gather_to_host(output), slice(len(missing_indices)))

            row_cache = self._get_row_cache(depth, length, split, view, depths_to_store)
            return row_cache.get_or_compute(indices, compute_rows) if row_cache else compute_rows(indices)

        def compute_chunk(depth: int, length: int, chunk: np.ndarray) -> StageOutput:
            if depth:
                return runner.run_stage(depth, weights, get_or_compute(depth - 1, length, chunk), length)
            # Seeding by the position within the split keeps training independent of the test examples.
            split_indices = dataset.splits[split].searchsorted(chunk)
            augment_params = runner.inputs.draws(self._seed, split_indices, view)
            return runner.prepare_batch(dataset.get_batch(chunk), augment_params, length)

        return map_by_length(
            self._data.lengths[indices],
            lambda row_indices, length: get_or_compute(depth, length, indices[row_indices]),
        )

    def _get_row_cache(
        self, depth: int, length: int, split: str, view: int | None, depths_to_store: Collection[int]
    ) -> TreeRowCache | None:
        """Return the cache for these features if it exists or should be created, and otherwise None."""
        if not 0 < depth <= self.frozen_depth:
            return None
        data = self._data
        cache = self._cache
        seed = None if view is None else self._seed
        key = FeatureKey(self._prefix_keys[depth], length, split, view, seed)
        is_repeated_view = view is None or self._runner.inputs.views
        serves_other_runs = (
            cache.keep_features_across_runs
            and self.is_enabled
            and is_repeated_view
            and depth == self.frozen_depth
            and split != "test"
        )
        if key not in cache.features and (depth in depths_to_store or serves_other_runs):
            local_indices = data.host_sharding.select_local(data.get_indices(split))
            cached_indices = local_indices[data.lengths[local_indices] == length]
            row_spec = self._runner.get_stage(depth, length).output_spec
            cache.features[key] = create_row_cache(
                len(data.lengths), cached_indices, row_spec, cache.allowance
            )
        return cache.features.get(key)

    def _compute_prefix_keys(self, weights: Weights, max_depth: int) -> list[Hashable]:
        """Return a key for each depth up to `max_depth`, which includes the key of the depth before it."""
        runner = self._runner
        model = runner.model
        dataset = self._data.dataset
        keys: list[Hashable] = [(dataset.fingerprint, runner.inputs, runner.dtype)]
        for name, graphdef in zip(model.stages[:max_depth], model.stage_graphdefs, strict=False):
            stage_weights = gather_to_host([get_subtree(tree, name) for tree in weights])
            keys.append((keys[-1], graphdef, hash_arrays(stage_weights)))
        return keys
