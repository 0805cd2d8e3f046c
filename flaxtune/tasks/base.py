"""The base class of tasks, which holds everything that depends on the type of the targets."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flaxtune.core.paths import PyTree
from flaxtune.data.batch_ops import convert_to_arrays, count_rows, format_spec, stack_examples
from flaxtune.data.example import Example, Source
from flaxtune.data.scan import collect_error, hash_bytes, raise_collected_errors
from flaxtune.data.splitting.split import Dataset
from flaxtune.errors import InputError
from flaxtune.tasks.calibration import Calibration
from flaxtune.tasks.losses import (
    Loss,
    PerBatch,
    WeightedMean,
    apply_in_batches,
    apply_per_example,
    apply_to_padded_batch,
)
from flaxtune.tasks.metrics.metric import LOSS, Metric
from flaxtune.tasks.reporter import TaskReporter
from flaxtune.tasks.sections import ReportSection

HEAD_FIT_BATCH_SIZE = 256  # for a `PerBatch` loss, whose cost may be quadratic in the batch size


class Estimate(NamedTuple):
    """A row of `predict`: the predicted value of one target for one example."""

    path: str  # or the index, for an array
    target: str
    value: float


@dataclasses.dataclass(frozen=True)
class Task:
    """Defines the targets, the loss, the metrics and the predictions of a run.

    The base class is the task of a custom `loss`, whose targets are any pytree of arrays. To add a task,
    subclass it as a frozen dataclass, and set at least `name` and `losses`. With `outputs` too, the run can
    `predict`. Every other hook has a default. Methods marked `typing.final` are derived from the hooks.

    Attributes:
        outputs: a name for each output of the model. If it is empty, the model may return any pytree; its
            head is then neither replaced nor fitted, and only per-example metrics are computed.
        loss: a custom training loss, which replaces `losses`.
        own_metrics: custom metrics, which follow the task's `metrics`.
        name: the identifier that run.json stores, and the value of the `task` setting.
        running_metric: the name under which the epoch's mean of `count_correct` is logged, if any.
        prediction_columns: the header of the rows of `iterate_prediction_rows`.
        gives_probabilities: whether `activation` returns probabilities.
        is_single_label: whether the outputs are mutually exclusive classes. `top_k` and `abstain` need that.
        penalty_scale: a factor on the L2 penalty of a fitted head, proportional to the loss's curvature.
        setting_names: the config keys that are copied into the task's fields of the same names.
    """

    name: ClassVar[str] = "custom"
    running_metric: ClassVar[str | None] = None
    prediction_columns: ClassVar[tuple[str, ...]] = Estimate._fields
    gives_probabilities: ClassVar[bool] = False
    is_single_label: ClassVar[bool] = False
    penalty_scale: ClassVar[float] = 1.0
    setting_names: ClassVar[tuple[str, ...]] = ()

    outputs: tuple[str, ...] = ()
    loss: Loss | None = None
    own_metrics: tuple[Metric, ...] = ()

    # Targets

    def target(self, label: Any) -> PyTree:
        """Return one example's target as a pytree of arrays. By default, convert `label` as it is.

        Every example's target must have the same shapes. Raise `InputError` for an invalid label.

        Args:
            label: the object given in Python, the tuple of the example's target cells in a table, or the
                name of its class directory.
        """
        return convert_to_arrays(label)

    def get_output_names(self, source: Source) -> tuple[str, ...]:
        """Return the names of the outputs for which `source` has targets. The default is `outputs`."""
        return self.outputs

    def parse_targets(self, source: Source) -> Source:
        """Return `source` with a target for each example. By default, call `target` on each label.

        Override this instead of `target` to parse whole columns, or to stratify the splits.
        """
        errors: list[str] = []
        targets = []
        for example, location in zip(source.examples, source.locations, strict=True):
            label = example.label if example.raw_target is None else example.raw_target
            targets.append(collect_error(self.target, label, location, errors))
        raise_collected_errors(errors, "Correct them.", "target")
        specs = sorted(set(map(format_spec, targets)))
        if len(specs) > 1:
            raise InputError(f"All targets need one shape, but there are {' and '.join(specs[:2])}.")
        target_hashes = [
            hash_bytes(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(target))) for target in targets
        ]
        return attach_targets(source, source.examples, targets, target_hashes, ["all"] * len(targets))

    def check_trainable(self, source: Source) -> None:
        """Raise `InputError` if the parsed targets are unfit for training. The default accepts all."""

    def stack_targets(self, dataset: Dataset) -> PyTree:
        """Return the targets of all examples of `dataset`, stacked along a leading axis."""
        return stack_examples([record.example.target for record in dataset.rows])

    def fit_to_targets(self, targets: PyTree, parent_task: Self | None) -> Self:
        """Return a copy with statistics of the training targets in its fields. By default, return `self`.

        The fields are stored in run.json, so they must be JSON values or tuples of them.

        Args:
            targets: the stacked targets of the training split.
            parent_task: in a warm start, the task of the parent run.
        """
        return self

    def get_training_targets(self, targets: PyTree) -> PyTree:
        """Return stacked `targets` as the training loss receives them. By default, they are unchanged."""
        return targets

    # Training

    def losses(self, outputs: PyTree, targets: PyTree) -> Array:
        """Return the loss of each example, of shape (batch,). It is traced by JAX, and has no default.

        Args:
            outputs: the model's float32 outputs, of shape (batch, len(self.outputs)) if they are named.
            targets: the batch's targets, with a leading batch axis.
        """
        raise InputError('Give `loss`, or say which task this is, as in task="regression".')

    def denormalize_outputs(self, outputs: PyTree) -> PyTree:
        """Return a batch of outputs in the units that a custom loss or metric receives. It is traced by JAX.

        By default, they are unchanged.
        """
        return outputs

    def count_correct(self, outputs: PyTree, targets: PyTree) -> Array:
        """Return 1 for each correct example and 0 for each other, for `running_metric`. The default is 0."""
        return jnp.zeros(count_rows(targets))

    def get_example_weights(self, targets: PyTree) -> np.ndarray:
        """Return each example's float32 weight in the training loss. The default is 1."""
        return np.ones(count_rows(targets), np.float32)

    @property
    def baseline_loss(self) -> float:
        """The typical loss of an untrained model. By default, the number of outputs, and at least 1.

        Training has diverged when the loss is many times both this and the first batch's loss.
        """
        return max(1.0, len(self.outputs))

    @final
    def compute_total_loss(self, outputs: PyTree, targets: PyTree, weights: Array) -> Array:
        """Return the weighted sum of the losses of the examples to which a head is fitted."""
        losses = self._compute_training_losses(cast_to_float32(outputs), targets)
        if isinstance(losses, WeightedMean):
            losses = losses.values * losses.weights / losses.weights.mean()
        return jnp.sum(weights * losses)

    @final
    def sum_batch_losses(
        self, outputs: PyTree, targets: PyTree, weights: Array, last_batch_size: int
    ) -> tuple[Array, Array | None]:
        """Return a training batch's summed loss, and its total weight unless it is a mean over examples.

        Padding has weight 0, and follows the first `last_batch_size` examples of an epoch's last batch.
        """
        outputs = cast_to_float32(outputs)
        if isinstance(self.loss, PerBatch):
            outputs = self.denormalize_outputs(outputs)
            is_full = weights[-1] > 0
            mean, weight = apply_to_padded_batch(self.loss, outputs, targets, is_full, last_batch_size)
            return mean * weight, weight
        losses = self._compute_training_losses(outputs, targets)
        if isinstance(losses, WeightedMean):
            return jnp.sum(weights * losses.values * losses.weights), losses.weights.sum(where=weights > 0)
        return jnp.sum(weights * losses), None

    def _compute_training_losses(self, outputs: PyTree, targets: PyTree) -> Array | WeightedMean:
        if self.loss is None:
            return self.losses(outputs, targets)
        outputs = self.denormalize_outputs(outputs)
        if isinstance(self.loss, PerBatch):
            return apply_in_batches(self.loss, outputs, targets, HEAD_FIT_BATCH_SIZE)
        return apply_per_example(self.loss, outputs, targets, jnp.sum)

    # Head fitting

    def sample_examples(self, targets: PyTree, max_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Choose about `max_count` examples to fit the head to. By default, they are evenly spaced.

        Returns:
            Their indices into `targets`, and for each the number of examples that it represents.
        """
        example_count = count_rows(targets)
        indices = np.linspace(0, example_count, min(max_count, example_count), endpoint=False).astype(int)
        return indices, np.full(len(indices), example_count / len(indices), np.float32)

    def encode_targets(self, targets: PyTree) -> np.ndarray:
        """Return the regression targets of a kernel head or an audit, of shape (examples, len(outputs)).

        A column must increase with the value that its output should have. By default, these are the
        training targets, which must then be one array with a number for each output.
        """
        leaves = jax.tree.leaves(self.get_training_targets(targets))
        example_count = count_rows(targets)
        if len(leaves) != 1 or leaves[0].size != example_count * len(self.outputs):
            raise InputError(
                "A kernel head needs a number for each output. "
                f"Override `encode_targets` in the task {self.name!r}."
            )
        return np.asarray(leaves[0], np.float32).reshape(example_count, -1)

    def init_head_row(self, parameter: np.ndarray) -> np.ndarray:
        """Return the initial values for an output that a warm start adds. The default is zeros.

        Args:
            parameter: the parent head's kernel or bias, whose last axis indexes its outputs.
        """
        return np.zeros_like(parameter[..., 0])

    # Evaluation

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """The metrics of every split. By default, the loss and `own_metrics`.

        A metric with a `function` is averaged over the examples, and `scores` computes every other. One
        of them must be named "loss".
        """
        function = self.loss if isinstance(self.loss, PerBatch) else self._compute_training_losses
        return Metric("loss", function, lower_is_better=True), *self.own_metrics

    def scores(self, outputs: np.ndarray, targets: PyTree) -> dict[str, float | None]:
        """Return, by name, the value of each of `metrics` that has no `function`. None means undefined.

        Args:
            outputs: the model's raw outputs for a whole split, of shape (examples, len(self.outputs)).
            targets: the stacked targets of that split.
        """
        return {}

    def get_selection_metric(self, source: Source, adds_outputs: bool) -> str:
        """Return the name of the metric that selects the checkpoint if `select` is unset: by default "loss".

        Args:
            source: the parsed data. The choice must not depend on its test examples.
            adds_outputs: whether the run is a warm start that adds outputs to its parent's head.
        """
        return LOSS.name

    @property
    def default_calibration(self) -> Calibration:
        """The calibration that applies when none is fitted. By default, the identity."""
        return Calibration()

    def calibrate(
        self, outputs: np.ndarray, targets: PyTree, parent_calibration: Calibration | None
    ) -> Calibration:
        """Fit a calibration to the validation split. By default, return `default_calibration`.

        Args:
            outputs: the model's raw outputs, of shape (examples, len(self.outputs)).
            targets: the stacked validation targets.
            parent_calibration: in a warm start, the parent run's calibration, to use as a prior.
        """
        return self.default_calibration

    def compute_calibrated_scores(
        self, outputs: np.ndarray, targets: PyTree, calibration: Calibration
    ) -> dict[str, float | None]:
        """Return the metric values of `compute_split_summary` alone. By default, return `scores`."""
        return self.scores(outputs, targets)

    def compute_split_summary(
        self, outputs: np.ndarray, targets: PyTree, calibration: Calibration
    ) -> dict[str, Any]:
        """Return a split's entry of summary.json, from its raw `outputs`. By default, return `scores`.

        The report also shows the keys `interval` (metric name to confidence interval) and `baseline`
        (metric name to the value of a constant predictor).
        """
        return self.scores(outputs, targets)

    @property
    @final
    def batch_metrics(self) -> dict[str, PerBatch]:
        """The function of each metric that needs whole batches, by metric name."""
        return {
            metric.name: metric.function for metric in self.metrics if isinstance(metric.function, PerBatch)
        }

    @final
    def compute_example_metrics(self, outputs: PyTree, targets: PyTree) -> dict[str, Array | WeightedMean]:
        """Return, for each per-example metric, a value, or a value and a weight, for each example."""
        outputs = self.denormalize_outputs(cast_to_float32(outputs))
        return {
            metric.name: apply_per_example(metric.function, outputs, targets, jnp.mean)
            for metric in self.metrics
            if metric.function and metric.name not in self.batch_metrics
        }

    @final
    def compute_batch_metrics(
        self, outputs: PyTree, targets: PyTree, batch_size: int
    ) -> dict[str, WeightedMean]:
        """Return, for each of `batch_metrics`, a value and a weight for each example of a whole split."""
        outputs = self.denormalize_outputs(cast_to_float32(outputs))
        return {
            name: apply_in_batches(function, outputs, targets, function.eval_batch_size or batch_size)
            for name, function in self.batch_metrics.items()
        }

    # Prediction and reporting

    def activation(self, outputs: PyTree) -> PyTree:
        """Map a batch of calibrated outputs to predictions, as a softmax does. The default is the identity.

        `predict`, the report and the ONNX export all call it, so write it in `jax.numpy`. It receives a JAX
        tracer in the export and NumPy arrays elsewhere, in float64 if the task has `outputs`.
        """
        return outputs

    @final
    def compute_predictions(self, outputs: PyTree, calibration: Calibration) -> PyTree:
        """Apply `calibration` and `activation` to a batch of raw outputs, and return NumPy arrays."""
        if self.outputs:
            outputs = calibration.apply(outputs)
        return jax.tree.map(np.asarray, self.activation(outputs))

    def iterate_prediction_rows(
        self, name: str, prediction: Any, calibration: Calibration, top_k: int
    ) -> Iterator[Any]:
        """Yield the rows of `predict` for one example. By default, (path, target, value) for each output.

        Args:
            name: the example's path, or its index in an array.
            prediction: its row of `activation`, of shape (len(outputs),).
            calibration: the run's calibration, which holds any decision thresholds.
            top_k: the number of classes to yield. It is 1 unless the task `is_single_label`.
        """
        if not self.outputs:
            raise InputError(
                f"A run of the task {self.name!r} has no rows to predict, as its outputs have no names. "
                "Call run.outputs(inputs)."
            )
        values = zip(self.outputs, prediction.tolist(), strict=True)
        return (Estimate(name, output, value) for output, value in values)

    def sections(
        self, split_summary: dict[str, Any], predictions: np.ndarray, targets: PyTree
    ) -> list[ReportSection]:
        """Return the task's sections of the report, such as a `flaxtune.tasks.sections.Table`.

        They describe the test split, or the validation split if there is none. By default, there are none.

        Args:
            split_summary: that split's entry of summary.json.
            predictions: its predictions, of shape (examples, len(outputs)).
            targets: its stacked targets.
        """
        return []

    @property
    def reporter(self) -> TaskReporter:
        """The formatter of targets and predictions for predictions.csv, `plan`, `audit` and the console.

        The default shows a number for each output. Return a subclass of `TaskReporter` to change that.
        """
        return TaskReporter(self)


def attach_targets(
    source: Source, examples: Sequence[Example], targets: Any, labels: Sequence[str], strata: Sequence[str]
) -> Source:
    """Return `source` with `examples`, each of which gets its target, its label and its stratum.

    A label is a string that identifies the target, and the splits are stratified by `strata`.
    """
    parsed_examples = [
        example._replace(target=target, label=label, stratum=stratum)
        for example, target, label, stratum in zip(examples, targets, labels, strata, strict=True)
    ]
    return dataclasses.replace(source, examples=parsed_examples)


def cast_to_float32(outputs: PyTree) -> PyTree:
    """Return `outputs` with every floating-point leaf in float32."""
    return jax.tree.map(
        lambda leaf: leaf.astype(jnp.float32) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf, outputs
    )
