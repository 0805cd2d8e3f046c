"""The best checkpoint of a run directory, and inference with it in float32."""

import copy
import functools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from flaxtune.core.paths import PyTree
from flaxtune.data.batch_ops import count_rows, get_example_spec
from flaxtune.errors import InputError
from flaxtune.execution import devices
from flaxtune.execution.process_cache import ProcessCache
from flaxtune.execution.stage_runner import MAX_BATCH_SIZE, StageOutput, StageRunner
from flaxtune.execution.staged_model import ModelState, StagedModel
from flaxtune.heads.kernel_ridge import KernelHeadModel, LandmarkHead
from flaxtune.heads.quadratic_fit import convert_landmark_head
from flaxtune.models.adapters import add_adapters
from flaxtune.models.lora import merge_lora
from flaxtune.models.pretrained import copy_without_calibration, depth_labels
from flaxtune.models.provenance import get_child_names, set_origin
from flaxtune.storage.checkpoints import Checkpoints, CorruptCheckpointError
from flaxtune.storage.code_fingerprint import are_outputs_close, sample_module_outputs
from flaxtune.storage.identity import RunMismatchError
from flaxtune.storage.model_spec import ModelSpec
from flaxtune.storage.run_directory import RunDirectory
from flaxtune.system.concurrency import prefetch
from flaxtune.system.escaping import escape_message
from flaxtune.tasks.calibration import Calibration
from flaxtune.tasks.metrics.metric import find_metric

_logger = logging.getLogger("flaxtune")


class BestCheckpoint(NamedTuple):
    """The checkpoint that a run selected, and the calibration of its outputs."""

    name: str
    calibration: Calibration


class TrainedModel:
    """A run's best checkpoint. Nothing is read or compiled until it is needed.

    Args:
        directory: the run directory.
        custom_model: the user's module, if the run trained one.
        model_spec: the run's task, inputs and architecture.
    """

    def __init__(
        self, directory: RunDirectory, custom_model: StagedModel | None, model_spec: ModelSpec
    ) -> None:
        self.directory = directory
        self.model_spec = model_spec
        self.cache = ProcessCache()
        self._custom_model = custom_model
        self._checkpoints = Checkpoints(directory.checkpoints_path)
        self._runners_by_batch_size: dict[int, StageRunner] = {}

    @property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json, which only a finished run has."""
        if not self.directory.is_finished:
            raise InputError(f"{self.directory.path} is not finished. Repeat the command that started it.")
        return self.directory.read_summary()

    @functools.cached_property
    def best_checkpoint(self) -> BestCheckpoint:
        """The selected checkpoint, or for an unfinished run the best one so far."""
        if not self.directory.is_finished and (best_so_far := self._find_best_so_far()):
            return best_so_far
        summary = self.summary
        return BestCheckpoint(summary["selected"]["checkpoint"], Calibration.from_record(summary))

    @property
    def has_kernel_head(self) -> bool:
        """Whether the best checkpoint predicts with a kernel head."""
        return self._checkpoints.has_kernel_head(self.best_checkpoint.name)

    @functools.cached_property
    def staged_model(self) -> StagedModel:
        """The model's structure, without the trained weights. Raises if the run's custom code is missing."""
        path = self.directory.path
        for argument, stored_name in self.directory.read_kind_names().items():
            if stored_name != getattr(self.model_spec, argument).name:
                raise InputError(
                    f"{path} has the {argument} {stored_name!r}. "
                    f"Open it with flaxtune.load(folder, {argument}=...)."
                )
        if self._custom_model:
            return self._custom_model
        if self.model_spec.architecture is None:
            raise InputError(
                f"{path} trained a custom module. Open it with flaxtune.load(folder, model=...)."
            )
        module = self.model_spec.architecture.build(len(self.model_spec.task.outputs))
        return create_staged_model(module, self.model_spec)

    def create_backbone(self) -> Any:
        """Return a new NNX module with the trained weights and the linear head, with any LoRA merged."""
        module = self.staged_model.create_module(devices.copy_to_host(self._state.weights))
        if self.model_spec.lora:
            merge_lora(module)
        set_origin(module, self.directory.path, self.staged_model.children)
        if self.model_spec.architecture:
            module.head.scale = self.best_checkpoint.calibration.scale
            module.head.shift = self.best_checkpoint.calibration.shift
        return module

    def create_module(self, *, calibrated: bool) -> Any:
        """Return the backbone with any kernel head. A custom module's linear head is never `calibrated`."""
        backbone = self.create_backbone()
        kernel_head = self._state.kernel_head
        if kernel_head is None:
            return backbone if calibrated else copy_without_calibration(backbone)
        if calibrated:
            calibration = self.best_checkpoint.calibration
            kernel_head = kernel_head.scale_outputs(
                np.array(calibration.scale, np.float32), np.array(calibration.shift, np.float32)
            )
        return KernelHeadModel(backbone, kernel_head)

    def convert_head(self) -> "TrainedModel":
        """Return this model with a head that stores no training example, as an export requires."""
        kernel_head = self._state.kernel_head
        if not isinstance(kernel_head, LandmarkHead):
            return self
        converted = copy.copy(self)
        converted._state = self._state._replace(kernel_head=convert_landmark_head(kernel_head))
        return converted

    def run_batch(self, batch: PyTree, batch_size: int | None = None) -> StageOutput:
        """Return the uncalibrated outputs and the pooled features of decoded examples, on the host.

        Args:
            batch: the decoded examples.
            batch_size: the size to compile for, by default that of `batch`. Passing the same value for all
                batches of a pass avoids recompiling for a shorter last batch.
        """
        runner = self._get_runner(batch, min(batch_size or count_rows(batch), MAX_BATCH_SIZE))
        return devices.copy_to_host(runner.run_model(self._state, batch))

    def iterate_outputs(self, examples: Any) -> Iterator[tuple[list[str], StageOutput]]:
        """Yield the names and the outputs of each batch of raw `examples`, as `Run.predict` accepts them."""
        first_batch_size = None
        batches = self.model_spec.inputs.iterate_batches(examples, MAX_BATCH_SIZE)
        for names, batch in prefetch(batches, depth=1):
            first_batch_size = first_batch_size or len(names)
            yield names, self.run_batch(batch, first_batch_size)

    def compute_predictions(self, outputs: PyTree) -> PyTree:
        """Return the calibrated probabilities or values for the model's raw `outputs`."""
        return self.model_spec.task.compute_predictions(outputs, self.best_checkpoint.calibration)

    def check_module(self, example_spec: PyTree) -> None:
        """Raise if the custom module does not reproduce the outputs that the run recorded on fixed inputs."""
        recorded_outputs = self.directory.is_finished and self.summary.get("module_answers")
        if not recorded_outputs:
            return
        sample_batch = self.model_spec.inputs.create_sample_batch(example_spec)
        actual_outputs = sample_module_outputs(self.staged_model, self._state.weights, sample_batch)
        if not are_outputs_close(recorded_outputs, actual_outputs):
            raise RunMismatchError(
                f"With the weights of {self.directory.path}, this module gives different outputs than the "
                "one that was trained. Revert the change to its code, or train it in another directory."
            )

    def _find_best_so_far(self) -> BestCheckpoint | None:
        """Return the best valid checkpoint of an unfinished run, with a warning."""
        progress_by_name = {}
        for name in self._checkpoints.list_names():
            try:
                progress_by_name[name] = self._checkpoints.read_progress(name)
            except CorruptCheckpointError as error:
                _logger.warning(escape_message(f"{error} It is skipped."))
        if not progress_by_name:
            return None
        metric = find_metric(self.directory.read_record().identity["select"], self.model_spec.task.metrics)
        best = progress_by_name[max(progress_by_name)].find_best_checkpoint(metric, progress_by_name)
        if not best:
            return None
        name, record = best
        warning = (
            f"{self.directory.path} is not finished. Using its best so far, after epoch {record['epoch']}."
        )
        _logger.warning(escape_message(warning))
        return BestCheckpoint(name, Calibration.from_record(record))

    @functools.cached_property
    def _sharding_policy(self) -> devices.ShardingPolicy:
        """Weights that were sharded for training may not fit on one device, so they stay sharded."""
        return devices.ShardingPolicy(self.directory.read_record().is_sharded)

    @functools.cached_property
    def _state(self) -> ModelState:
        name = self.best_checkpoint.name
        template = self.staged_model.initial_weights
        self._checkpoints.read_progress(name)  # verifies the checksums
        weights = self._sharding_policy.put_local(self._checkpoints.restore(name, "model", template))
        return ModelState(weights, self._checkpoints.read_kernel_head(name))

    def _get_runner(self, batch: PyTree, batch_size: int) -> StageRunner:
        inputs = self.model_spec.inputs
        example_spec = inputs.get_example_spec(None) if inputs.varies_in_length else get_example_spec(batch)
        # For inputs of a fixed shape, `load` has already checked the module.
        if not self._runners_by_batch_size and not inputs.has_fixed_shape:
            self.check_module(example_spec)
        if batch_size not in self._runners_by_batch_size:
            self._runners_by_batch_size[batch_size] = StageRunner(
                self.staged_model,
                inputs,
                example_spec,
                np.float32,
                self.cache,
                batch_size,
                self._sharding_policy,
            )
        return self._runners_by_batch_size[batch_size]


def create_staged_model(model: nnx.Module, model_spec: ModelSpec) -> StagedModel:
    """Return a staged copy of `model` with the run's adapters. `model` is not modified."""
    adapted_model = copy_without_calibration(model)
    add_adapters(adapted_model, model_spec.lora, seed=0)
    return StagedModel(adapted_model, depth_labels(model), get_child_names(model))
