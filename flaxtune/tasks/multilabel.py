"""Multi-label classification. A target has 1 or 0 for each label, or NaN where that is unknown."""

import dataclasses
import json
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from flaxtune.data.example import Example, Source, format_names, sort_class_names
from flaxtune.errors import InputError
from flaxtune.tasks.base import Task, attach_targets
from flaxtune.tasks.calibration import Calibration, fit_map_estimate
from flaxtune.tasks.classification import Prediction, get_probability_columns
from flaxtune.tasks.label_sets import LabelSets, read_label_sets
from flaxtune.tasks.metrics import multilabel as multilabel_metrics
from flaxtune.tasks.metrics.metric import Metric
from flaxtune.tasks.metrics.multilabel import MEAN_AP, compute_log_losses, sigmoid
from flaxtune.tasks.reporter import Column, TaskReporter
from flaxtune.tasks.sections import Gallery, ReportSection, Table, find_largest_errors

PRIOR_STDS = (0.5, 0.5)  # of the log scale and of the shift of a label's calibration
MIN_THRESHOLD = 0.1


@dataclasses.dataclass(frozen=True)
class Multilabel(Task):
    """Predicts any number of labels for each example, with sigmoids and the binary cross-entropy loss.

    Attributes:
        absent_indices: a warm start's labels that no training example has. The loss masks them, or a warm
            start would unlearn them.
        prevalences: the positive fraction of each label's unmasked training entries.
    """

    name = "multilabel"
    prediction_columns = Prediction._fields
    gives_probabilities = True

    absent_indices: tuple[int, ...] = ()
    prevalences: tuple[float, ...] = ()

    def get_output_names(self, source: Source) -> tuple[str, ...]:
        """Return the indicator columns, or else the labels of the training examples."""
        label_sets = read_label_sets(source, self.outputs)
        training_sets = [
            labels
            for labels, example in zip(label_sets.present, source.examples, strict=True)
            if example.split in (None, "train")
        ]
        return label_sets.indicator_columns or sort_class_names(set().union(*training_sets))

    def parse_targets(self, source: Source) -> Source:
        """Return `source` with multi-hot targets, stratified by each example's rarest label."""
        examples, label_sets = _merge_rows(source, read_label_sets(source, self.outputs))
        counts = Counter(label for labels in label_sets.present for label in labels)
        if unknown_labels := sorted({*counts, *label_sets.indicator_columns} - set(self.outputs)):
            raise InputError(
                f"There are labels that the training data does not have: {format_names(unknown_labels)}."
            )
        target_texts = [
            "|".join([*sorted(present), *(f"{label}?" for label in sorted(masked))]) or " "
            for present, masked in zip(label_sets.present, label_sets.masked, strict=True)
        ]
        rarest_labels = [
            min(labels, key=lambda label: (counts[label], label), default=" ")
            for labels in label_sets.present
        ]
        source = _canonicalize_cells(dataclasses.replace(source, examples=examples), label_sets, self.outputs)
        source = dataclasses.replace(source, notes=(*source.notes, *_describe_masking(label_sets)))
        targets = _encode_multi_hot(label_sets, self.outputs)
        return attach_targets(source, source.examples, targets, target_texts, rarest_labels)

    def check_trainable(self, source: Source) -> None:
        """Raise if all training targets are equal, or if unknown entries cannot be masked."""
        training_examples = [example for example in source.examples if example.split in (None, "train")]
        if len({example.label for example in training_examples}) < 2:
            raise InputError(f"All training examples of {source.description} have the same labels, or none.")
        is_negative = np.stack([example.target for example in training_examples]) == 0
        if any(np.isnan(example.target).any() for example in source.examples):
            self._check_masking(source, is_negative.any(axis=0))

    def _check_masking(self, source: Source, has_negative: np.ndarray) -> None:
        masked_sets = read_label_sets(source, self.outputs).masked
        for masked, location in zip(masked_sets, source.locations, strict=True):
            for label in sorted(masked):
                if not has_negative[self.outputs.index(label)]:
                    raise InputError(
                        f"{location}: {label!r} is unknown, and no training example is known to lack it. "
                        "Write 0 where an example lacks it, or leave the column out of --target."
                    )
                if self.loss or self.own_metrics:
                    raise InputError(
                        f"{location}: {label!r} is blank or uncertain, which a custom loss or metric cannot "
                        "mask. Write 1 or 0 in each such cell, or remove those examples."
                    )

    def fit_to_targets(self, targets: np.ndarray, parent_task: Self | None) -> Self:
        """Record the prevalences, and the parent's labels that `targets` lacks."""
        absent_indices = tuple(
            index
            for index, label in enumerate(self.outputs)
            if parent_task and label in parent_task.outputs and not (targets[:, index] == 1).any()
        )
        prevalences = (targets == 1).sum(axis=0) / (~np.isnan(targets)).sum(axis=0).clip(1)
        return dataclasses.replace(
            self, absent_indices=absent_indices, prevalences=tuple(prevalences.tolist())
        )

    def get_training_targets(self, targets: np.ndarray) -> np.ndarray:
        """Return `targets` with NaN for the absent labels."""
        return np.where(np.isin(range(len(self.outputs)), self.absent_indices), np.float32(np.nan), targets)

    def losses(self, outputs: Array, targets: Array) -> Array:
        """Return each example's binary cross-entropy, summed over its unmasked labels."""
        losses = optax.sigmoid_binary_cross_entropy(outputs, jnp.nan_to_num(targets))
        return jnp.sum(losses, axis=1, where=~jnp.isnan(targets))

    def encode_targets(self, targets: np.ndarray) -> np.ndarray:
        """Impute each masked entry with its label's prevalence, as one linear solve fits all labels."""
        return super().encode_targets(np.where(np.isnan(targets), self.prevalences or np.nan, targets))

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """The multi-label metrics and the custom metrics."""
        return *multilabel_metrics.METRICS, *self.own_metrics

    def scores(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float | None]:
        """Return the multi-label metrics of uncalibrated logits, at the default thresholds."""
        return multilabel_metrics.compute_scores(outputs, targets, self.default_calibration.thresholds)

    def get_selection_metric(self, source: Source, adds_outputs: bool) -> str:
        """Return the name of the mean average precision."""
        return MEAN_AP.name

    @property
    def default_calibration(self) -> Calibration:
        """The identity, with a threshold of 0.5 for each label."""
        return Calibration(thresholds=(0.5,) * len(self.outputs))

    def calibrate(
        self, outputs: np.ndarray, targets: np.ndarray, parent_calibration: Calibration | None
    ) -> Calibration:
        """Fit a scale, a shift and a threshold for each label. A label without positives keeps its prior."""
        prior = parent_calibration or self.default_calibration
        label_priors = np.stack([np.broadcast_to(values, len(self.outputs)) for values in prior], axis=1)
        label_parameters = map(
            _calibrate_label, outputs.astype(np.float64).T, targets.T, label_priors.tolist()
        )
        return Calibration(*zip(*label_parameters, strict=True))

    def compute_calibrated_scores(
        self, outputs: np.ndarray, targets: np.ndarray, calibration: Calibration
    ) -> dict[str, float | None]:
        """Return the multi-label metrics at the calibrated thresholds."""
        return multilabel_metrics.compute_scores(calibration.apply(outputs), targets, calibration.thresholds)

    def compute_split_summary(
        self, outputs: np.ndarray, targets: np.ndarray, calibration: Calibration
    ) -> dict[str, Any]:
        """Return the calibrated metrics, with per-label metrics."""
        logits = calibration.apply(outputs)
        return multilabel_metrics.compute_split_summary(logits, targets, calibration.thresholds, self.outputs)

    def activation(self, outputs: Array) -> Array:
        """Return the sigmoid of each logit."""
        return sigmoid(outputs)

    def iterate_prediction_rows(
        self, name: str, prediction: Any, calibration: Calibration, top_k: int
    ) -> Iterator[Prediction]:
        """Yield each label that reaches its threshold, most probable first.

        If none does, yield an empty label with the probability that the example has no label.
        """
        predicted_indices = [
            index
            for index in np.argsort(-prediction, kind="stable")
            if prediction[index] >= calibration.thresholds[index]
        ]
        for index in predicted_indices:
            yield Prediction(name, self.outputs[index], float(prediction[index]))
        if not predicted_indices:
            yield Prediction(name, "", float(np.prod(1 - prediction)))

    def sections(
        self, split_summary: dict[str, Any], predictions: np.ndarray, targets: np.ndarray
    ) -> list[ReportSection]:
        """Return a table of per-label metrics, and the most confident errors."""
        per_label = split_summary["per_tag"]
        keys = ("precision", "recall", "f1", "average_precision", "threshold")
        rows = [
            [label, str(scores["support"]), *(MEAN_AP.format_value(scores[key]) for key in keys)]
            for label, scores in per_label.items()
        ]
        is_predicted = predictions >= [scores["threshold"] for scores in per_label.values()]
        errors = np.nan_to_num(np.abs(predictions - targets)) * (is_predicted != targets)
        captions = {
            row: (
                _join_labels(self.outputs, targets[row] == 1) or "no label",
                f"predicted {_join_labels(self.outputs, is_predicted[row]) or 'no label'}",
            )
            for row in find_largest_errors(errors.max(1))
        }
        header = ["label", "examples", "precision", "recall", "F1", "average precision", "threshold"]
        return [
            Table("Per-label metrics", header, rows, "The thresholds are fitted to the validation split."),
            Gallery(
                "Most confident errors",
                "The examples with the most confident false positive or false negative label.",
                captions,
            ),
        ]

    @property
    def reporter(self) -> "MultilabelReporter":
        """The formatter that shows targets and predictions as lists of labels."""
        return MultilabelReporter(self)


class MultilabelReporter(TaskReporter):
    """Presents targets and predictions as labels joined by "|"."""

    baseline_name = "constant baseline"

    def get_headline_metric_names(
        self, selection_metric: str, split_summary: dict[str, Any]
    ) -> Sequence[str]:
        """Return the mean average precision and the F1 scores."""
        return [MEAN_AP.name, "macro_f1", "micro_f1"]

    def tabulate_targets(self, targets_by_split: dict[str, np.ndarray]) -> list[list[str]]:
        """Return the example count of each label, and of no label, in each split."""
        columns = [
            [*(targets == 1).sum(0), (targets != 1).all(1).sum()] for targets in targets_by_split.values()
        ]
        names = [*self.task.outputs, "(no label)"]
        rows = [[name, *map(str, counts)] for name, *counts in zip(names, *columns, strict=True)]
        return [["label", *targets_by_split], *rows]

    def get_prediction_columns(
        self, predictions: np.ndarray, targets: np.ndarray, calibration: Calibration
    ) -> list[Column]:
        """Return the true and the predicted labels, and the probabilities."""
        labels = self.task.outputs
        return [
            ("label", [_join_labels(labels, row) for row in targets == 1]),
            ("predicted", [_join_labels(labels, row) for row in predictions >= calibration.thresholds]),
            *get_probability_columns(labels, predictions),
        ]

    def compute_errors(
        self, predictions: np.ndarray, targets: np.ndarray, calibration: Calibration
    ) -> np.ndarray:
        """Return each example's number of false positives and false negatives."""
        return np.nansum(np.abs((predictions >= calibration.thresholds) - targets), axis=1)

    def score_label_errors(self, predictions: np.ndarray, encoded_targets: np.ndarray) -> np.ndarray:
        """Return each example's largest absolute error, ignoring the imputed entries."""
        is_known = np.isin(encoded_targets, (0, 1))
        return super().score_label_errors(np.where(is_known, predictions, encoded_targets), encoded_targets)

    def format_targets(self, encoded_targets: np.ndarray) -> list[str]:
        """Return the labels whose value exceeds 0.5 in each row."""
        return [_join_labels(self.task.outputs, row) for row in encoded_targets > 0.5]


def _join_labels(labels: Sequence[str], is_present: np.ndarray) -> str:
    return "|".join(labels[index] for index in np.flatnonzero(is_present).tolist())


def _calibrate_label(logits: np.ndarray, targets: np.ndarray, prior: list[float]) -> tuple[float, ...]:
    """Return one label's scale, shift and threshold. `prior` has the same three values."""
    if not (targets == 1).any():
        return tuple(prior)
    is_known = ~np.isnan(targets)
    logits = logits[is_known]
    targets = targets[is_known]

    def compute_log_loss(parameters: np.ndarray) -> float:
        return compute_log_losses(logits * np.exp(parameters[0]) + parameters[1], targets).sum()

    prior_scale, prior_shift, _ = prior
    log_scale, shift = fit_map_estimate(compute_log_loss, [np.log(prior_scale), prior_shift], PRIOR_STDS)
    # For calibrated probabilities the optimal threshold is half the best F1. That has a lower variance than
    # the threshold at which the validation split reaches that F1.
    threshold = max(MIN_THRESHOLD, multilabel_metrics.compute_best_f1(logits, targets) / 2)
    return float(np.exp(log_scale)), float(shift), threshold


def _encode_multi_hot(label_sets: LabelSets, outputs: Sequence[str]) -> np.ndarray:
    """Return targets of shape (examples, outputs). An output without an indicator column is masked."""
    indices = {label: index for index, label in enumerate(outputs)}
    targets = np.zeros((len(label_sets.present), len(outputs)), np.float32)
    for target, present, masked in zip(targets, label_sets.present, label_sets.masked, strict=True):
        target[[indices[label] for label in present]] = 1
        target[[indices[label] for label in masked]] = np.nan
    if label_sets.indicator_columns:
        targets[:, [label not in label_sets.indicator_columns for label in outputs]] = np.nan
    return targets


def _describe_masking(label_sets: LabelSets) -> list[str]:
    """Return a note with the number of masked entries of each label, if there are any."""
    counts = Counter(label for masked in label_sets.masked for label in masked)
    if not counts:
        return []
    summary = ", ".join(
        f"{label!r} {counts[label]}" for label in label_sets.indicator_columns if label in counts
    )
    return [f"Blank or uncertain entries are masked in the loss and the metrics: {summary:.400}."]


def _merge_rows(source: Source, label_sets: LabelSets) -> tuple[list[Example], LabelSets]:
    """Merge the rows that list the same image or text into one example with the union of their labels."""
    keys: list[Hashable] = [example.name for example in source.examples]
    if source.text_column and not label_sets.indicator_columns:
        keys, text_labels = _merge_text_labels(source.examples, label_sets.present)
        label_sets = label_sets._replace(present=text_labels)
    first_index_by_key: dict[Hashable, int] = {}
    present = list(map(set, label_sets.present))
    masked = label_sets.masked
    for index, (key, example) in enumerate(zip(keys, source.examples, strict=True)):
        first_index = first_index_by_key.setdefault(key, index)
        first_example = source.examples[first_index]
        labels_differ = present[first_index] != present[index] or masked[first_index] != masked[index]
        if first_example.split != example.split or (labels_differ and label_sets.indicator_columns):
            raise InputError(
                f"{example.location}: {example.name!r} has a different split or target in "
                f"{first_example.location}."
            )
        present[first_index] |= present[index]
    indices = first_index_by_key.values()
    merged = LabelSets(
        [present[i] for i in indices], [masked[i] for i in indices], label_sets.indicator_columns
    )
    return [source.examples[i] for i in indices], merged


def _merge_text_labels(
    examples: Sequence[Example], present: Sequence[set[str]]
) -> tuple[list[Hashable], list[set[str]]]:
    """Return each row's example key, and the union of the labels of all rows with its text and split.

    A union across splits would leak test labels. Rows with equal text and equal labels are not merged.
    """
    texts = [(str(example.read_content()).strip(), example.split) for example in examples]
    unions: dict[Hashable, set[str]] = {}
    for text, labels in zip(texts, present, strict=True):
        unions.setdefault(text, set()).update(labels)
    partially_labeled = {text for text, labels in zip(texts, present, strict=True) if labels != unions[text]}
    keys: list[Hashable] = [
        (text, example.group) if text in partially_labeled else example.name
        for text, example in zip(texts, examples, strict=True)
    ]
    return keys, [unions[text] for text in texts]


def _canonicalize_cells(source: Source, label_sets: LabelSets, outputs: Sequence[str]) -> Source:
    """Return `source` with the cells for splits.csv, which must be parsed back into the same labels."""
    columns = source.columns or (source.array_columns if label_sets.indicator_columns else ()) or ("label",)
    rows: list[tuple[Any, ...]]
    if label_sets.indicator_columns:
        negatives = dict.fromkeys(label_sets.indicator_columns, 0)
        rows = [
            tuple((negatives | dict.fromkeys(present, 1) | dict.fromkeys(masked, "?")).values())
            for present, masked in zip(label_sets.present, label_sets.masked, strict=True)
        ]
        if columns != label_sets.indicator_columns:
            rows = [(json.dumps(row),) for row in rows]
    else:
        rows = [("|".join(sorted(labels)),) for labels in label_sets.present]
        if not _is_round_trip_exact(_replace_cells(source, columns, rows), label_sets, outputs):
            rows = [(json.dumps(sorted(labels), ensure_ascii=False),) for labels in label_sets.present]
    return _replace_cells(source, columns, rows)


def _replace_cells(source: Source, columns: tuple[str, ...], rows: Sequence[tuple[Any, ...]]) -> Source:
    examples = [example._replace(raw_target=row) for example, row in zip(source.examples, rows, strict=True)]
    return dataclasses.replace(source, examples=examples, columns=columns)


def _is_round_trip_exact(source: Source, label_sets: LabelSets, outputs: Sequence[str]) -> bool:
    """Return whether the cells of `source` give `label_sets`, both with and without the model's labels."""
    try:
        return all(read_label_sets(source, model_labels) == label_sets for model_labels in ((), outputs))
    except InputError:
        return False
