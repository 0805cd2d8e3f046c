"""Running a model in evaluation mode, with one compiled function for each stage.

On a CPU each stage has its own batch size. It is small where the activations are large, so that they stay in
the CPU cache, and large where the weights are, so that those are read less often.

A stage is one of the submodules that a model applies in sequence.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from flaxtune.core.paths import PyTree
from flaxtune.data.batch_ops import (
    concatenate_batches,
    count_rows,
    get_example_spec,
    make_batch_spec,
    map_by_length,
    pad_or_truncate,
    take_rows,
)
from flaxtune.data.settings import Splitting
from flaxtune.execution.compiled import CompiledFunction, compile_all
from flaxtune.execution.devices import ShardingPolicy, gather_to_host, get_sharding, shard_local_batch
from flaxtune.execution.process_cache import ProcessCache
from flaxtune.execution.staged_model import ModelState, StagedModel, Weights, get_subtree
from flaxtune.inputs.base import Inputs
from flaxtune.models.stages import apply_with_pooling
from flaxtune.ops.backend import choose_batch_size, get_array_module, get_device_memory, is_cpu_backend

MIN_BATCH_SIZE = 32
MAX_BATCH_SIZE = 128
# Up to this product of the weight count and an example's size, dispatch costs more than the arithmetic.
MAX_TINY_MODEL_SIZE = 2**20
MAX_TINY_MODEL_BATCH_SIZE = 1024
MAX_BATCH_SIZE_PER_LENGTH = 32  # a chunk has few examples of each sequence length
# Limits on batch size times sequence length on a CPU, where reading the weights takes as long as 50 tokens.
MIN_TOKENS_PER_CALL = 64
MAX_TOKENS_PER_CALL = 512
# Fewer examples are padded to coarser lengths, which is faster than compiling a function for each length.
MIN_EXAMPLES_FOR_FINE_LENGTHS = 500
# Of the device's memory, for one array. A stage holds several, beside the cache and the training step.
MAX_ACTIVATION_MEMORY_FRACTION = 1 / 32


class StageOutput(NamedTuple):
    """The output of a model's leading stages for a batch.

    Attributes:
        values: the activations of the last of those stages.
        pooled_features: a [batch, width] array for each of them except the head. It is empty unless the
            model has a linear head.
    """

    values: PyTree
    pooled_features: tuple[Any, ...] = ()


@dataclasses.dataclass(frozen=True)
class CompiledStage:
    """The compiled function of a stage, its fixed batch size, and the spec of its output for one example."""

    function: CompiledFunction
    batch_size: int
    output_spec: StageOutput


# These two are dataclasses, not closures, so that equal stages share one compiled function.
@dataclasses.dataclass(frozen=True)
class _PreprocessFunction:
    inputs: Inputs
    dtype: DTypeLike

    def __call__(self, _: None, batch_and_augment_params: tuple[PyTree, jax.Array]) -> StageOutput:
        return StageOutput(self.inputs.prepare(*batch_and_augment_params, self.dtype))


@dataclasses.dataclass(frozen=True)
class _StageFunction:
    graphdef: Any
    returns_pooled_features: bool

    def __call__(self, variables: PyTree, batch: PyTree) -> StageOutput:
        module = nnx.merge(self.graphdef, *variables)
        if not self.returns_pooled_features:
            return StageOutput(module(batch))
        values, pooled_features = apply_with_pooling(module, batch)
        return StageOutput(values, (pooled_features,))


@dataclasses.dataclass(eq=False)
class StageRunner:
    """Compiles and runs the stages of a model.

    A `depth` is a number of leading stages; depth 0 is the preprocessing of decoded examples. A `length` is a
    padded sequence length, which has its own compiled functions, or 0 for inputs of a fixed shape. A chunk is
    a group of examples that pass through the stages together.

    Attributes:
        example_spec: the shapes and dtypes of one decoded example.
        dtype: the dtype of the activations.
        max_batch_size: the number of examples that one call needs to hold at most.
    """

    model: StagedModel
    inputs: Inputs
    example_spec: PyTree
    dtype: DTypeLike
    cache: ProcessCache
    max_batch_size: int = MAX_BATCH_SIZE
    sharding_policy: ShardingPolicy = dataclasses.field(default_factory=ShardingPolicy)
    deterministic: bool = True
    _stages: dict[tuple[int, int], CompiledStage] = dataclasses.field(default_factory=dict, init=False)

    @property
    def stage_count(self) -> int:
        """The depth of the model's output."""
        return len(self.model.stages)

    def get_stage(self, depth: int, length: int = 0) -> CompiledStage:
        """Return the stage whose output is at `depth`. The first call traces it."""
        if (depth, length) not in self._stages:
            self._stages[depth, length] = self._trace_stage(depth, length)
        return self._stages[depth, length]

    def list_stages(self, length: int = 0) -> list[CompiledStage]:
        """Return the stage of each depth, starting with the preprocessing."""
        return [self.get_stage(depth, length) for depth in range(self.stage_count + 1)]

    def get_activation_spec(self, depth: int, length: int) -> PyTree:
        """Return the shapes and dtypes of one example's activations at `depth`."""
        return self.get_stage(depth, length).output_spec.values

    def get_output_spec(self, length: int) -> PyTree:
        """Return the shapes and dtypes of the model's output for one example."""
        return self.get_activation_spec(self.stage_count, length)

    def split_into_chunks(self, indices: np.ndarray, multiple: int = 1, length: int = 0) -> list[np.ndarray]:
        """Split `indices` into chunks whose size suits every stage and is divisible by `multiple`."""
        chunk_size = self._get_chunk_size(self.stage_count, length)
        return _split_batch(indices, multiple * max(1, chunk_size // multiple))

    def pad_to_batch_size(self, chunk: np.ndarray, length: int = 0, depth: int | None = None) -> np.ndarray:
        """On an accelerator, repeat the last index of `chunk` until it fills each stage up to `depth`.

        Padding or slicing arrays on the device would compile a function for each shape.
        """
        if is_cpu_backend():
            return chunk
        chunk_size = self._get_chunk_size(self.stage_count if depth is None else depth, length)
        return np.pad(chunk, (0, -len(chunk) % chunk_size), "edge")

    def choose_lengths(self, lengths: np.ndarray, example_count: int) -> np.ndarray:
        """Return the length to pad each example to, for a workload of `example_count` examples."""
        return (
            self.inputs.coarsen_lengths(lengths) if example_count < MIN_EXAMPLES_FOR_FINE_LENGTHS else lengths
        )

    def compile(self, length: int = 0) -> None:
        """Compile every stage ahead of its first call."""
        compile_all([stage.function for stage in self.list_stages(length)])

    def with_float32(self) -> "StageRunner":
        """Return a runner of the same model that computes in float32."""
        return dataclasses.replace(self, dtype=np.float32)

    def map_in_chunks(
        self, depth: int, compute: Callable[[Any], StageOutput], batch: PyTree, length: int
    ) -> StageOutput:
        """Return `compute(batch)`, in the smallest chunks that fill each stage up to `depth`."""
        chunks = _split_batch(batch, self._get_chunk_size(depth, length))
        return concatenate_batches([compute(chunk) for chunk in chunks])

    def prepare_batch(self, batch: PyTree, augment_params: np.ndarray, length: int) -> StageOutput:
        """Preprocess and augment a `batch` of decoded examples."""
        if length:
            batch = pad_or_truncate(batch, _set_spec_length(self.example_spec, length))
        return _call_stage(self.get_stage(0, length), None, (batch, augment_params))

    def run_stage(self, depth: int, weights: Weights, previous: StageOutput, length: int) -> StageOutput:
        """Apply the stage at `depth` to any number of rows. An accelerator's result stays on the device."""
        output = _call_stage(
            self.get_stage(depth, length), self._get_variables(depth, weights), previous.values
        )
        return StageOutput(output.values, previous.pooled_features + output.pooled_features)

    def run_head(self, state: ModelState, backbone_output: StageOutput, length: int) -> StageOutput:
        """Apply the kernel head if there is one, and otherwise the last stage."""
        if state.kernel_head is None:
            return self.run_stage(self.stage_count, state.weights, backbone_output, length)
        features = np.concatenate(backbone_output.pooled_features, axis=1)
        return backbone_output._replace(values=state.kernel_head(features))

    def run_model(self, state: ModelState, batch: PyTree) -> StageOutput:
        """Apply the whole model to a `batch` of decoded examples, without augmentation."""

        def run_chunk(depth: int, length: int, chunk: PyTree) -> StageOutput:
            if depth == 0:
                augment_params = self.inputs.draws(0, np.arange(count_rows(chunk)), None)
                return self.prepare_batch(chunk, augment_params, length)
            return self.run_stage(depth, state.weights, run_to_depth(depth - 1, length, chunk), length)

        def run_to_depth(depth: int, length: int, rows: PyTree) -> StageOutput:
            return self.map_in_chunks(depth, functools.partial(run_chunk, depth, length), rows, length)

        def run_at_length(row_indices: np.ndarray, length: int) -> StageOutput:
            rows = take_rows(batch, self.pad_to_batch_size(row_indices, length))
            output = self.run_head(state, run_to_depth(self.stage_count - 1, length, rows), length)
            return take_rows(gather_to_host(output), slice(len(row_indices)))

        lengths = self.choose_lengths(self.inputs.get_padded_lengths(batch), count_rows(batch))
        return map_by_length(lengths, run_at_length)

    def _get_chunk_size(self, max_depth: int, length: int) -> int:
        return max(self.get_stage(depth, length).batch_size for depth in range(max_depth + 1))

    def _get_variables(self, depth: int, weights: Weights) -> PyTree:
        if depth == 0:
            return None
        return [get_subtree(tree, self.model.stages[depth - 1]) for tree in (*weights, self.model.rng_state)]

    def _trace_stage(self, depth: int, length: int) -> CompiledStage:
        variables = self._get_variables(depth, self.model.initial_weights)
        is_head = depth == self.stage_count
        function: Callable[..., StageOutput]
        if depth == 0:
            function = _PreprocessFunction(self.inputs, self.dtype)
            previous_spec = StageOutput(_set_spec_length(self.example_spec, length))
            input_spec = (previous_spec.values, get_example_spec(self.inputs.draws(0, np.arange(1), None)))
        else:
            returns_pooled_features = bool(self.model.head_group) and not is_head
            function = _StageFunction(self.model.stage_graphdefs[depth - 1], returns_pooled_features)
            previous_spec = self.get_stage(depth - 1, length).output_spec
            input_spec = previous_spec.values
        batch_size = self._choose_stage_batch_size(
            _count_elements(previous_spec.values), _count_elements(variables), length
        )
        if is_head and depth > 1:  # a head is too cheap to justify larger chunks
            batch_size = min(batch_size, self._get_chunk_size(depth - 1, length))
        compiled = self._get_compiled_function(function, variables, make_batch_spec(input_spec, batch_size))
        if (reduced_size := _limit_to_device_memory(batch_size, compiled)) < batch_size:
            batch_size = reduced_size
            compiled = self._get_compiled_function(
                function, variables, make_batch_spec(input_spec, batch_size)
            )
        output_spec = get_example_spec(compiled.output_spec)
        pooled_specs = previous_spec.pooled_features + output_spec.pooled_features
        return CompiledStage(compiled, batch_size, StageOutput(output_spec.values, pooled_specs))

    def _get_compiled_function(
        self, function: Callable[..., StageOutput], variables: PyTree, batch_spec: PyTree
    ) -> CompiledFunction:
        def trace_function() -> CompiledFunction:
            batch_sharding = get_sharding(batch=True, local=True)
            return CompiledFunction(
                function,
                (variables, batch_spec),
                deterministic=self.deterministic,
                in_shardings=(self.sharding_policy.get_shardings(variables, local=True), batch_sharding),
                out_shardings=batch_sharding,
            )

        leaves, treedef = jax.tree.flatten((variables, batch_spec))
        leaf_types = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        key = (function, self.sharding_policy, self.deterministic, treedef, leaf_types)
        return self.cache.compiled_functions.get_or_create(key, trace_function)

    def _choose_stage_batch_size(self, input_size: int, parameter_count: int, length: int) -> int:
        device_count = jax.local_device_count()
        size_limit = min(math.ceil(self.max_batch_size / device_count), self._get_max_size_per_device(length))
        size_per_device = _round_up_batch_size(size_limit)
        preferred_size = choose_batch_size(input_size, parameter_count)
        while size_per_device % 2 == 0 and size_per_device // 2 >= preferred_size:
            size_per_device //= 2
        return device_count * size_per_device

    def _get_max_size_per_device(self, length: int) -> int:
        """Return a limit on the batch size, which is low for sequences as each length pads its last call."""
        if not self.inputs.varies_in_length:
            return self.max_batch_size
        max_tokens = min(max(MIN_TOKENS_PER_CALL, 4 * self.max_batch_size), MAX_TOKENS_PER_CALL)
        batch_size = MAX_BATCH_SIZE_PER_LENGTH
        while is_cpu_backend() and batch_size > 1 and batch_size * length > max_tokens:
            batch_size //= 2
        return batch_size


def choose_max_batch_size(model: StagedModel, example_spec: PyTree, example_count: int) -> int:
    """Return a runner's `max_batch_size` for a run on `example_count` examples.

    On a CPU it is about the expected size of the validation split, as each epoch also computes the padding.
    """
    if not is_cpu_backend():
        return MAX_BATCH_SIZE
    is_tiny = _count_elements(model.initial_weights) * _count_elements(example_spec) <= MAX_TINY_MODEL_SIZE
    size_limit = MAX_TINY_MODEL_BATCH_SIZE if is_tiny else MAX_BATCH_SIZE
    expected_val_count = max(MIN_BATCH_SIZE, example_count * Splitting.val)
    return min(2 ** math.ceil(math.log2(expected_val_count)), size_limit)


def _call_stage(stage: CompiledStage, variables: PyTree, batch: PyTree) -> StageOutput:
    """Apply `stage` to a batch of any size, by padding and splitting it to the compiled batch size."""
    row_count = count_rows(batch)
    xp = get_array_module()
    if padding := -row_count % stage.batch_size:
        batch = jax.tree.map(lambda x: xp.pad(x, [(0, padding)] + [(0, 0)] * (x.ndim - 1), "edge"), batch)
    outputs = [
        stage.function(variables, shard_local_batch(rows)) for rows in _split_batch(batch, stage.batch_size)
    ]
    output = concatenate_batches(jax.tree.map(xp.asarray, outputs))
    return take_rows(output, slice(row_count)) if padding else output


def _round_up_batch_size(batch_size: int) -> int:
    """Round up to a power of two or 3/4 of one, so that few sizes compile and under a third is padding.

    >>> [_round_up_batch_size(size) for size in (1, 2, 3, 5, 7, 9, 40, 49, 128)]
    [1, 2, 3, 6, 8, 12, 48, 64, 128]
    """
    power = 2 ** math.ceil(math.log2(batch_size))
    return 3 * power // 4 if batch_size <= 3 * power // 4 else power


def _limit_to_device_memory(batch_size: int, function: CompiledFunction) -> int:
    """Halve `batch_size` until the largest activation is a small fraction of an accelerator's memory."""
    device_count = jax.local_device_count()
    max_bytes = get_device_memory() * MAX_ACTIVATION_MEMORY_FRACTION
    bytes_per_example = function.counts.max_output_bytes / batch_size if max_bytes else 0
    while batch_size > device_count and bytes_per_example * batch_size / device_count > max_bytes:
        batch_size = batch_size // 2 if batch_size % (2 * device_count) == 0 else device_count
    return batch_size


def _set_spec_length(example_spec: PyTree, length: int) -> PyTree:
    if not length:
        return example_spec
    return jax.tree.map(lambda leaf: leaf.update(shape=(length, *leaf.shape[1:])), example_spec)


def _count_elements(tree: PyTree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def _split_batch(batch: PyTree, size: int) -> list[PyTree]:
    if count_rows(batch) == size:
        return [batch]
    return [take_rows(batch, slice(start, start + size)) for start in range(0, count_rows(batch), size)]
