"""`load` and `Run`: a run's scores, and inference with its best checkpoint."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from flax import nnx

from flaxtune.builder.arguments import Location
from flaxtune.data.batch_ops import concatenate_batches, take_rows
from flaxtune.errors import InputError, format_close_matches
from flaxtune.export.model import export_model
from flaxtune.inference.abstention import AbstentionModel, read_abstention_model
from flaxtune.inference.evaluate import evaluate_model
from flaxtune.inference.explain import Explanation, explain_images
from flaxtune.inference.trained_model import TrainedModel, create_staged_model
from flaxtune.inputs.base import Inputs
from flaxtune.report.notebook import render_iframe
from flaxtune.storage.run_directory import RunDirectory
from flaxtune.storage.schema import RECORD_FILE
from flaxtune.system.atomic_files import parse_local_path
from flaxtune.tasks.base import Loss, Task
from flaxtune.tasks.calibration import Calibration
from flaxtune.tasks.classification import Prediction
from flaxtune.tasks.metrics.metric import Metric, parse_custom_metrics


def load(
    folder: Location,
    model: nnx.Module | None = None,
    *,
    loss: Loss | None = None,
    metrics: Mapping[str, Loss] | Sequence[Metric] = (),
    task: Task | None = None,
    inputs: Inputs | None = None,
) -> "Run":
    """Open a run. A run directory stores no code, so pass any custom code of the run again.

    Args:
        folder: the run directory.
        model: for a run of a custom module, a new instance with the same structure.
        loss: the custom loss, which `Run.evaluate` needs if the task has no built-in one.
        metrics: the custom metrics, for `Run.evaluate`.
        task: an instance of the run's custom `Task` class.
        inputs: an instance of the run's custom `Inputs` class.

    Returns:
        The run. An unfinished one predicts with its best checkpoint so far.

    >>> import flaxtune as ft
    >>> run = ft.fine_tune("parts:7", "timm/resnet18.tv_in1k", image_size=32, schedule="quick", quiet=True)
    >>> ft.load(run.folder).summary == run.summary
    True
    """
    directory = RunDirectory(parse_local_path(folder).resolve())
    if not directory.has_run:
        raise InputError(_describe_missing_run(str(folder), directory.path))
    model_spec = directory.read_model_spec(task, inputs)
    task_with_code = dataclasses.replace(
        model_spec.task,
        loss=loss or model_spec.task.loss,
        own_metrics=parse_custom_metrics(metrics) or model_spec.task.own_metrics,
    )
    model_spec = dataclasses.replace(model_spec, task=task_with_code)
    custom_model = None if model is None else create_staged_model(model, model_spec)
    trained_model = TrainedModel(directory, custom_model, model_spec)
    if model is not None and model_spec.inputs.has_fixed_shape:  # otherwise it is checked on the first batch
        trained_model.check_module(model_spec.inputs.get_example_spec())
    return Run(trained_model)


def _describe_missing_run(argument: str, path: Path) -> str:
    """Return the error message for a `path` without a run, which suggests runs below or beside it."""
    nested_records = [*path.glob(f"*/{RECORD_FILE}"), *path.glob(f"*/*/*/seed-*/{RECORD_FILE}")]
    record_files = nested_records or path.parent.glob(f"*/{RECORD_FILE}")
    run_paths = [os.path.relpath(file.parent) for file in record_files]
    problem = f"is not a run directory: it has no {RECORD_FILE}" if path.exists() else "does not exist"
    if run_paths:
        return f"{argument} {problem}. The nearest runs are {format_close_matches(argument, run_paths)}."
    return f"{argument} {problem}. Pass the directory that `flaxtune train` printed."


class Run:
    """The best checkpoint of a run, for inference in float32. `fine_tune` and `load` return one.

    Its methods accept images as files, directories, tables, arrays or Pillow images, and texts as strings or
    tables.

    Attributes:
        folder: the run directory.
        classes: the names of the model's outputs: its classes, labels or regression targets.
    """

    def __init__(self, trained_model: TrainedModel) -> None:
        self.folder = trained_model.directory.path
        self.model_spec = trained_model.model_spec
        self.classes = trained_model.model_spec.task.outputs
        self._trained_model = trained_model

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def _repr_html_(self) -> str | None:
        return render_iframe(self._trained_model.directory.report_file)

    @property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json."""
        return self._trained_model.summary

    @property
    def history(self) -> list[dict[str, Any]]:
        """The records of metrics.jsonl."""
        return self._trained_model.directory.read_history()

    @property
    def calibration(self) -> Calibration:
        """The scale and shift that turn the head's outputs into calibrated logits or regression values."""
        return self._trained_model.best_checkpoint.calibration

    @property
    def model(self) -> Any:
        """A new NNX module with the trained weights, in evaluation mode, and with any LoRA merged in.

        A pretrained model and a kernel head apply the `calibration`. A custom module returns raw outputs.
        """
        return self._trained_model.create_module(calibrated=True)

    @property
    def is_wide(self) -> bool:
        """Whether the run predicts with a kernel head."""
        return self._trained_model.has_kernel_head

    @property
    def backbone(self) -> Any:
        """Like `model`, but always with the linear head, which may be untrained if `is_wide`."""
        return self._trained_model.create_backbone()

    def predict(self, images: Any, top_k: int = 1, *, abstain: float | None = None) -> list[Any]:
        """Return the predictions for each example.

        Args:
            images: the examples.
            top_k: for classification, the number of most probable classes to return.
            abstain: for classification, the target accuracy of the accepted predictions, such as 0.95. An
                example that has low confidence or is out of distribution gets one row with an empty label.

        Returns:
            Rows of (path, label, probability) for single-label and multi-label classification, and of
            (path, target, value) for regression.
        """
        return list(self.stream(images, top_k, abstain=abstain))

    def stream(self, images: Any, top_k: int = 1, *, abstain: float | None = None) -> Iterator[Any]:
        """Return the rows of `predict` as a lazy iterator, which uses bounded memory."""
        task = self.model_spec.task
        if top_k < 1:
            raise InputError(f"top_k is {top_k}; it must be at least 1.")
        if not task.is_single_label and (top_k > 1 or abstain is not None):
            setting = "top_k" if top_k > 1 else "abstain"
            raise InputError(f"{setting} applies only to classification, and this run's task is {task.name}.")
        if abstain is not None:
            self._abstention_model.find_confidence_threshold(abstain)  # raises now, not at the first row
        return self._iterate_prediction_rows(images, top_k, abstain)

    def outputs(self, inputs: Any) -> Any:
        """Return a row for each example: probabilities, regression values, or a module's raw outputs."""
        batches = [
            self._trained_model.compute_predictions(output.values)
            for _, output in self._trained_model.iterate_outputs(inputs)
        ]
        return concatenate_batches(batches) if batches else np.empty((0, len(self.classes)))

    def probabilities(self, images: Any) -> np.ndarray:
        """Return the probabilities, with a row for each example and a column for each of `classes`."""
        if not self.model_spec.task.gives_probabilities:
            raise InputError(f"The task {self.model_spec.task.name} has no probabilities. Call run.outputs.")
        return self.outputs(images)

    def embed(self, inputs: Any) -> np.ndarray:
        """Return the input features of the model's linear head, with a row for each example."""
        staged_model = self._trained_model.staged_model
        if not staged_model.head_group or len(staged_model.stages) < 2:
            raise InputError("embed needs a module with `stages`, the last of which is an nnx.Linear.")
        batches = [output.pooled_features[-1] for _, output in self._trained_model.iterate_outputs(inputs)]
        return concatenate_batches(batches) if batches else np.empty((0, 0), np.float32)

    def explain(
        self, images: Any, out: Location | None = None, *, label: str | None = None
    ) -> list[Explanation]:
        """Compute an occlusion sensitivity (saliency) map of each image, at 145 forward passes each.

        Args:
            images: the images.
            out: a directory for a PNG overlay of each map. No file in it is overwritten.
            label: the output to explain; by default the most probable one, or the first regression target.

        Returns:
            For each image its `path`, the `label`, the `heat` from 0 to 1 at the run's size, and the `file`.
        """
        output_directory = None if out is None else parse_local_path(out)
        return list(explain_images(self._trained_model, images, output_directory, label))

    def evaluate(
        self,
        data: Any,
        *,
        include_training: bool = False,
        abstain: float | None = None,
        against: "Run | Location | None" = None,
        **settings: Any,
    ) -> dict[str, Any]:
        """Score labelled data: its test split if it has splits, and otherwise all of it.

        Args:
            data: as for `fine_tune`. The run's training data is read with the run's `reading` settings, and
                other data with only its column names.
            include_training: also score the examples that this run, `against`, or an ancestor of either has
                trained or validated on.
            abstain: also report the coverage and accuracy of `predict` with this setting.
            against: another run, for a paired comparison on the same examples.
            **settings: `reading`, `target` and `budget`.

        Returns:
            The keys that summary.json has for a split, and `notes`. Where they apply, also `abstaining`,
            `against`, and `unknown` for the examples of classes that the model does not have.
        """
        other_run = against if isinstance(against, Run | None) else load(against)
        return evaluate_model(
            self._trained_model,
            data,
            settings,
            include_training=include_training,
            abstain=abstain,
            against=other_run._trained_model if other_run else None,
        )

    def export(
        self, folder: Location, format: Literal["timm", "sentence-transformers", "onnx"] | None = None
    ) -> str:
        """Write the model in a format that runs without flaxtune.

        Args:
            folder: the output directory. No file in it is overwritten.
            format: by default "timm" for images and "sentence-transformers" for texts, or "onnx" if that
                library cannot reproduce the run, as with a kernel head or a custom module. "onnx" needs the
                `onnx` extra.

        Returns:
            The format that was written.
        """
        return export_model(self._trained_model, parse_local_path(folder), format)

    @functools.cached_property
    def _abstention_model(self) -> AbstentionModel:
        return read_abstention_model(self.folder)

    def _iterate_prediction_rows(self, examples: Any, top_k: int, abstain: float | None) -> Iterator[Any]:
        for names, output in self._trained_model.iterate_outputs(examples):
            predictions = self._trained_model.compute_predictions(output.values)
            should_abstain = np.zeros(len(names), bool)
            if abstain is not None:
                should_abstain = self._abstention_model.should_abstain(
                    predictions, output.pooled_features, abstain
                )
            for index, name in enumerate(names):
                if should_abstain[index]:
                    yield Prediction(name, "", float(predictions[index].max()))
                else:
                    yield from self.model_spec.task.iterate_prediction_rows(
                        name, take_rows(predictions, index), self.calibration, top_k
                    )
