"""Single-label classification. A target is the index of a class in `outputs`."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from flaxtune.data.example import Source
from flaxtune.data.labels import (
    check_known_classes,
    check_labels_present,
    check_trainable,
    normalize_label_spellings,
)
from flaxtune.data.splitting.split import Dataset
from flaxtune.errors import InputError, format_close_matches
from flaxtune.tasks.base import Task
from flaxtune.tasks.calibration import Calibration, fit_map_estimate
from flaxtune.tasks.metrics import classification as classification_metrics
from flaxtune.tasks.metrics.classification import ACCURACY, MAX_DENSE_CLASSES, choose_primary_metric
from flaxtune.tasks.metrics.metric import Metric
from flaxtune.tasks.reporter import Column, TaskReporter
from flaxtune.tasks.sections import (
    ConfidencePlots,
    ConfusionMatrix,
    Gallery,
    ReportSection,
    Table,
    find_largest_errors,
)

# The log-normal prior of the temperature. A warm start centers a narrower one on its parent's temperature.
PRIOR_TEMPERATURE = 0.6
PRIOR_LOG_STD = 0.6
WARM_START_PRIOR_LOG_STD = 0.25
# Added to each class size, because in a small split even balanced classes differ by this many examples.
SUPPORT_PSEUDOCOUNT = 4


class Prediction(NamedTuple):
    """A row of `predict`: one predicted label of one example."""

    path: str  # or the index, for an array
    label: str
    probability: float


@dataclasses.dataclass(frozen=True)
class Classification(Task):
    """Predicts one class for each example, with a softmax and the cross-entropy loss.

    Attributes:
        label_smoothing: the probability mass that the training loss spreads over all classes.
        class_weights: the setting: "balanced", a weight by class name, or None.
        per_class_weights: the resolved weight of each class.
        absent_indices: the classes without a training example. The loss excludes them, or a warm start
            would learn that they never occur.
    """

    name = "classification"
    running_metric = "accuracy"
    prediction_columns = Prediction._fields
    gives_probabilities = True
    is_single_label = True
    setting_names = ("label_smoothing", "class_weights")

    label_smoothing: float = 0.0
    class_weights: Any = dataclasses.field(default=None, compare=False)
    per_class_weights: tuple[float, ...] = ()
    absent_indices: tuple[int, ...] = ()

    def get_output_names(self, source: Source) -> tuple[str, ...]:
        """Return the classes of `source`, spelled as in `outputs` where they match."""
        check_labels_present(source.examples)
        return normalize_label_spellings(source, self.outputs).classes

    def parse_targets(self, source: Source) -> Source:
        """Return `source` with its labels spelled as in `outputs`."""
        check_labels_present(source.examples)
        return dataclasses.replace(
            normalize_label_spellings(source, self.outputs), model_classes=self.outputs
        )

    def check_trainable(self, source: Source) -> None:
        """Raise if the labels are no usable classes."""
        check_trainable(source)

    def stack_targets(self, dataset: Dataset) -> np.ndarray:
        """Return each example's class index. Raise for a class that the model does not have."""
        check_known_classes([record.example for record in dataset.rows], self.outputs, "the model")
        return dataset.labels

    def fit_to_targets(self, targets: np.ndarray, parent_task: Self | None) -> Self:
        """Resolve the class weights and, in a warm start, mask the classes that `targets` lacks."""
        weights = compute_class_weights(self.class_weights, targets, self.outputs)
        task = dataclasses.replace(self, per_class_weights=tuple(weights.tolist()))
        return task.mask_absent_classes(targets) if parent_task else task

    def mask_absent_classes(self, labels: np.ndarray) -> Self:
        """Return a copy whose loss covers only the classes that occur in `labels`."""
        absent_indices = np.setdiff1d(range(len(self.outputs)), labels)
        return dataclasses.replace(self, absent_indices=tuple(absent_indices.tolist()))

    def losses(self, outputs: Array, targets: Array) -> Array:
        """Return each example's cross-entropy, with label smoothing."""
        if self.absent_indices:
            present_indices = np.delete(np.arange(len(self.outputs)), self.absent_indices)
            outputs = outputs[:, present_indices]
            targets = jnp.searchsorted(present_indices, targets)
        soft_targets = optax.smooth_labels(jax.nn.one_hot(targets, outputs.shape[-1]), self.label_smoothing)
        return jnp.asarray(optax.softmax_cross_entropy(outputs, soft_targets))

    def count_correct(self, outputs: Array, targets: Array) -> Array:
        """Return whether each example's largest logit is that of its class."""
        return outputs.argmax(-1) == targets

    def get_example_weights(self, targets: np.ndarray) -> np.ndarray:
        """Return the weight of each example's class."""
        return np.array(self.per_class_weights, np.float32)[targets]

    @property
    def baseline_loss(self) -> float:
        """The loss of a uniform prediction on the class with the largest weight."""
        return math.log(len(self.outputs)) * max(self.per_class_weights)

    def sample_examples(self, targets: np.ndarray, max_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Take examples from the classes in round-robin order, and at least one from each class.

        >>> Classification().sample_examples(np.array([0, 0, 0, 0, 0, 0, 1]), max_count=3)
        (array([0, 1, 6]), array([3., 3., 1.], dtype=float32))
        """
        class_counts = np.bincount(targets)
        class_order = targets.argsort(kind="stable")
        class_starts = class_counts.cumsum() - class_counts
        ranks_in_class = np.arange(len(targets)) - np.repeat(class_starts, class_counts)
        sample_count = max(max_count, len(class_counts))
        indices = np.sort(class_order[ranks_in_class.argsort(kind="stable")[:sample_count]])
        sampled_counts = np.bincount(targets[indices]).clip(1)
        return indices, (class_counts / sampled_counts)[targets[indices]].astype(np.float32)

    def encode_targets(self, targets: np.ndarray) -> np.ndarray:
        """Return the one-hot encoding of `targets`."""
        return (targets[:, None] == np.arange(len(self.outputs))).astype(np.float32)

    def init_head_row(self, parameter: np.ndarray) -> np.ndarray:
        """Return the mean over the classes. Its logit is never the largest, so no prediction changes."""
        return parameter.mean(-1)

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """The classification metrics and the custom metrics."""
        return *classification_metrics.METRICS, *self.own_metrics

    def scores(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float | None]:
        """Return the classification metrics of uncalibrated logits."""
        return classification_metrics.compute_scores(outputs, targets)

    def get_selection_metric(self, source: Source, adds_outputs: bool) -> str:
        """Return "balanced_accuracy" if the classes are imbalanced or some are new, and else "accuracy"."""
        if adds_outputs:  # accuracy could select the parent model, which never predicts a new class
            return "balanced_accuracy"
        for splits in (("val",), (None, "train", "val")):
            counts = Counter(example.label for example in source.examples if example.split in splits)
            if choose_primary_metric(counts.values()) != "accuracy":
                return "balanced_accuracy"
        return "accuracy"

    def calibrate(
        self, outputs: np.ndarray, targets: np.ndarray, parent_calibration: Calibration | None
    ) -> Calibration:
        """Fit one temperature for all classes, which changes no predicted class."""
        logits = outputs.astype(np.float64)
        rows = np.arange(len(targets))

        def compute_log_loss(parameters: np.ndarray) -> float:
            log_probabilities = classification_metrics.log_softmax(logits * np.exp(parameters[0]))
            return -log_probabilities[rows, targets].sum()

        prior_scale = parent_calibration.scale[0] if parent_calibration else 1 / PRIOR_TEMPERATURE
        prior_std = WARM_START_PRIOR_LOG_STD if parent_calibration else PRIOR_LOG_STD
        (log_scale,) = fit_map_estimate(compute_log_loss, [math.log(prior_scale)], [prior_std])
        return Calibration((math.exp(log_scale),))

    def compute_calibrated_scores(
        self, outputs: np.ndarray, targets: np.ndarray, calibration: Calibration
    ) -> dict[str, float | None]:
        """Return the classification metrics after temperature scaling."""
        return classification_metrics.compute_scores(calibration.apply(outputs), targets)

    def compute_split_summary(
        self, outputs: np.ndarray, targets: np.ndarray, calibration: Calibration
    ) -> dict[str, Any]:
        """Return the calibrated metrics, with per-class metrics and the confusion matrix."""
        return classification_metrics.compute_split_summary(calibration.apply(outputs), targets, self.outputs)

    def activation(self, outputs: Array) -> Array:
        """Return the softmax of each row."""
        return classification_metrics.softmax(outputs)

    def iterate_prediction_rows(
        self, name: str, prediction: Any, calibration: Calibration, top_k: int
    ) -> Iterator[Prediction]:
        """Yield the `top_k` most probable classes, in descending order."""
        for index in np.argsort(-prediction, kind="stable")[:top_k]:
            yield Prediction(name, self.outputs[index], float(prediction[index]))

    def sections(
        self, split_summary: dict[str, Any], predictions: np.ndarray, targets: np.ndarray
    ) -> list[ReportSection]:
        """Return the confidence plots, the most confident errors, the confusion matrix and a class table."""
        predicted_labels = predictions.argmax(1)
        confidence = predictions.max(1)
        captions = {
            row: (
                self.outputs[targets[row]],
                f"predicted {self.outputs[predicted_labels[row]]} ({ACCURACY.format_value(confidence[row])})",
            )
            for row in find_largest_errors(confidence * (predicted_labels != targets))
        }
        matrix = classification_metrics.compute_confusion_matrix(targets, predicted_labels, len(self.outputs))
        return [
            ConfidencePlots(confidence, predicted_labels == targets),
            Gallery(
                "Most confident errors",
                "The misclassified examples with the highest confidence. Check them for label errors.",
                captions,
            ),
            ConfusionMatrix(matrix, self.outputs),
            _create_class_table(split_summary),
        ]

    @property
    def reporter(self) -> "ClassificationReporter":
        """The formatter that shows targets and predictions as class names."""
        return ClassificationReporter(self)


class ClassificationReporter(TaskReporter):
    """Presents targets and predictions as class names."""

    baseline_name = "majority-class baseline"

    def get_headline_metric_names(
        self, selection_metric: str, split_summary: dict[str, Any]
    ) -> Sequence[str]:
        """Return a primary metric that suits the split's class balance, then accuracy and macro F1."""
        primary_metric = selection_metric
        if selection_metric not in ("balanced_accuracy", "macro_f1"):
            supports = [scores["support"] for scores in split_summary["per_class"].values()]
            primary_metric = choose_primary_metric(
                [support + SUPPORT_PSEUDOCOUNT for support in supports if support]
            )
        return list(dict.fromkeys([primary_metric, "accuracy", "macro_f1"]))

    def tabulate_targets(self, targets_by_split: dict[str, np.ndarray]) -> list[list[str]]:
        """Return the example count of each class in each split."""
        classes = self.task.outputs
        columns = [np.bincount(labels, minlength=len(classes)) for labels in targets_by_split.values()]
        rows = [[name, *map(str, counts)] for name, *counts in zip(classes, *columns, strict=True)]
        return [["class", *targets_by_split], *rows]

    def get_prediction_columns(
        self, predictions: np.ndarray, targets: np.ndarray, calibration: Calibration
    ) -> list[Column]:
        """Return the true and the predicted class, and the probabilities."""
        classes = self.task.outputs
        return [
            ("label", [classes[index] for index in targets]),
            ("predicted", [classes[index] for index in predictions.argmax(1)]),
            *get_probability_columns(classes, predictions),
            ("probability", predictions.max(1).round(6).tolist()),
            ("label_probability", predictions[np.arange(len(targets)), targets].round(6).tolist()),
        ]

    def compute_errors(
        self, predictions: np.ndarray, targets: np.ndarray, calibration: Calibration
    ) -> np.ndarray:
        """Return the 0-1 loss of each example."""
        return (predictions.argmax(1) != targets).astype(float)

    def score_label_errors(self, predictions: np.ndarray, encoded_targets: np.ndarray) -> np.ndarray:
        """Return the margin by which the best other class outscores each example's labeled class."""
        other_scores = np.where(encoded_targets > 0, -np.inf, predictions).max(1)
        return other_scores - (predictions * encoded_targets).sum(1)

    def format_targets(self, encoded_targets: np.ndarray) -> list[str]:
        """Return the class with the largest value in each row."""
        return [self.task.outputs[index] for index in encoded_targets.argmax(1)]


def _create_class_table(split_summary: dict[str, Any]) -> Table:
    per_class = {name: scores for name, scores in split_summary["per_class"].items() if scores["support"]}
    rows = []
    for name, scores in sorted(per_class.items(), key=lambda item: item[1]["f1"]):
        percentages = [ACCURACY.format_value(scores[key]) for key in ("precision", "recall", "f1")]
        rows.append([name, str(scores["support"]), *percentages])
    note = ""
    if absent_classes := split_summary["absent_classes"]:
        note = (
            f"This split lacks {len(absent_classes)} of the classes, so its macro averages cover the other "
            f"{len(per_class)}. It lacks {', '.join(absent_classes)}."
        )
    header = ["class", "examples", "precision", "recall", "F1"]
    return Table("Per-class metrics, lowest F1 first", header, rows, note)


def get_probability_columns(names: Sequence[str], probabilities: np.ndarray) -> list[Column]:
    """Return a column `p_NAME` for each output, or no column if there are over `MAX_DENSE_CLASSES`."""
    if len(names) > MAX_DENSE_CLASSES:
        return []
    columns = probabilities.round(6).T.tolist()
    return [(f"p_{name}", column) for name, column in zip(names, columns, strict=True)]


def compute_class_weights(
    setting: str | Mapping[str, float] | None, labels: np.ndarray, classes: Sequence[str]
) -> np.ndarray:
    """Return a weight for each class, scaled to a mean of 1 over the training `labels`.

    >>> compute_class_weights("balanced", np.array([0, 0, 0, 0, 1]), ["common", "rare"]).tolist()
    [0.625, 2.5]
    """
    counts = np.bincount(labels, minlength=len(classes)).clip(1)
    weights_by_name = (
        dict(zip(classes, 1 / counts, strict=True)) if isinstance(setting, str) else setting or {}
    )
    for name, weight in weights_by_name.items():
        if name not in classes:
            matches = format_close_matches(name, classes)
            raise InputError(f"class_weights names no class {name!r}. The nearest are {matches}.")
        if weight <= 0:
            raise InputError(f"The class weight of {name!r} is {weight}; it must be above 0.")
    weights = np.array([weights_by_name.get(name, 1.0) for name in classes], np.float32)
    return weights / weights[labels].mean()
