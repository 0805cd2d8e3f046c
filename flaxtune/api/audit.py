"""`audit`: ranking suspected label errors, with one forward pass of a pretrained model and no training."""

import contextlib
import dataclasses
import math
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np

from flaxtune.builder.arguments import Location, Model, Settings, parse_arguments
from flaxtune.builder.build import build_run
from flaxtune.data.splitting.assign import group_shared_keys
from flaxtune.data.splitting.split import Dataset
from flaxtune.data.tables.reader import write_csv
from flaxtune.errors import InputError
from flaxtune.execution.process_cache import ProcessCache
from flaxtune.execution.stage_runner import StageRunner
from flaxtune.execution.staged_model import ModelState
from flaxtune.heads import ridge
from flaxtune.heads.kernel_ridge import FeatureNormalizer, compute_exponential_kernel
from flaxtune.inputs.base import Inputs
from flaxtune.report.notebook import render_iframe
from flaxtune.storage.json_files import write_versioned_json
from flaxtune.storage.output_directories import check_empty, get_output_directory, reserve_directory
from flaxtune.storage.schema import REPORT_FILE
from flaxtune.system.atomic_files import atomic_write
from flaxtune.system.console import Console
from flaxtune.training.batching import map_examples
from flaxtune.training.data import TrainingData
from flaxtune.training.kernel_fitting import sample_evenly

RECORD_FILE = "audit.json"
RANKING_FILE = "audit.csv"
MAX_PARTITION_SIZE = 7000  # examples in one kernel matrix; a larger data set is partitioned
MAX_NORMALIZER_EXAMPLES = 2048
PENALTY = 0.3  # a large L2 penalty limits the influence of a wrong label on its neighbours
EARLY_STAGE_WEIGHT = 0.4
# The limits of the report's sections.
MAX_REPORTED_SUSPECTS = 48
MAX_REPORTED_OUTLIERS = 12
MAX_REPORTED_CONFUSIONS = 12
MAX_REPORTED_DUPLICATE_SETS = 12
MAX_REPORTED_SET_MEMBERS = 6


class Suspect(NamedTuple):
    """One row of audit.csv."""

    image: str
    label: str
    suggested: str  # the label that the other examples predict
    score: float  # higher where `label` is more likely to be wrong


@dataclasses.dataclass(frozen=True)
class Audit:
    """The result of `audit`.

    Attributes:
        folder: the directory with audit.csv and report.html.
        rows: (image, label, suggested, score) for every example, the most likely label error first.
    """

    folder: Path
    rows: list[Suspect] = dataclasses.field(repr=False)

    def _repr_html_(self) -> str | None:
        return render_iframe(self.folder / REPORT_FILE)


def audit(
    data: Any = None,
    model: Model | None = None,
    out: Location | None = None,
    *,
    config: Location | None = None,
    quiet: bool = False,
    **settings: Unpack[Settings],
) -> Audit:
    """Rank the labels of all splits by how likely they are to be wrong. No data is changed.

    Args:
        data: as for `fine_tune`, like `model`, `config`, `quiet` and the settings.
        out: a new or empty directory for audit.csv and report.html. By default, the first unused one of
            `runs/NAME-audit`, `runs/NAME-audit-2`, and so on. No audit is ever overwritten.

    Returns:
        The ranking and the output directory.

    >>> import flaxtune as ft
    >>> result = ft.audit("parts:7", image_size=32, quiet=True)
    >>> len(result.rows), result.rows[0].score > result.rows[-1].score
    (350, True)
    """
    request = parse_arguments(config, settings, data=data, model=model, out=out)
    if request.config.out:
        check_empty(get_output_directory(request.config))
    one_pass_request = request.with_overrides(
        {"schedule": "quick", "epochs": None, "lr": None, "minutes": None}
    )
    with contextlib.closing(Console(quiet)) as console:
        built = build_run(one_pass_request, ProcessCache(request.config.budget), console)
        dataset = built.data.dataset
        for note in dataset.notes:
            console.print_message(note)
        if built.data.warm_start:
            raise InputError(
                "model is a trained run, which would confirm the labels that it has learned. "
                "Audit with a pretrained model."
            )
        task = built.data.task
        targets = task.encode_targets(built.data.targets)
        predictions, ood_scores = _cross_validate(built.data, built.runner, targets, console)
        error_scores = task.reporter.score_label_errors(predictions, targets)
        labels = task.reporter.format_targets(targets)
        suggestions = task.reporter.format_targets(predictions)
        rounded_scores = error_scores.astype(float).round(4).tolist()
        suspects = list(map(Suspect, dataset.names, labels, suggestions, rounded_scores))
        ranking = np.argsort(-error_scores, kind="stable").tolist()
        ranked_suspects = [suspects[index] for index in ranking]
        model_name = request.config.model
        with reserve_directory(request.config, "-audit") as directory:
            write_versioned_json(
                directory / RECORD_FILE, {"data": dataset.source.description, "model": model_name}
            )
            with atomic_write(directory / RANKING_FILE) as temporary_path:
                write_csv(temporary_path, Suspect._fields, ranked_suspects)
            report_file = _write_report(
                directory, built.data, built.runner.inputs, model_name, suspects, ranking, ood_scores
            )
            console.print_message(f"Report: {report_file}")
    return Audit(directory, ranked_suspects)


def _cross_validate(
    data: TrainingData, runner: StageRunner, targets: np.ndarray, console: Console
) -> tuple[np.ndarray, np.ndarray]:
    """Return each example's kernel ridge prediction without its leakage group, and its OOD score.

    `targets` and the predictions have the shape [examples, outputs].
    """
    state = ModelState(runner.sharding_policy.put_local(runner.model.initial_weights))
    example_count = len(targets)
    predictions = np.zeros_like(targets)
    ood_scores = np.zeros(example_count, np.float32)

    def compute_pooled_features(indices: np.ndarray) -> tuple[np.ndarray, ...]:
        return runner.run_model(state, data.dataset.get_batch(indices)).pooled_features

    partition_count = math.ceil(example_count / MAX_PARTITION_SIZE)
    for partition in range(partition_count):
        indices = np.arange(partition, example_count, partition_count)
        pooled_features = map_examples(
            data, runner, compute_pooled_features, indices, "features", console.show_progress
        )
        sample_indices = sample_evenly(len(indices), MAX_NORMALIZER_EXAMPLES)
        sampled_features = tuple(stage_features[sample_indices] for stage_features in pooled_features)
        normalizer = FeatureNormalizer.fit(sampled_features, EARLY_STAGE_WEIGHT)
        points = normalizer.normalize(np.concatenate(pooled_features, axis=1))
        result = ridge.leave_group_out(
            compute_exponential_kernel(points @ points.T),
            targets[indices] - targets[indices].mean(0),
            np.array(PENALTY, np.float32),
            data.dataset.leakage_groups[indices],
        )
        predictions[indices] = targets[indices] - result.residuals
        ood_scores[indices] = result.variances
    return predictions, ood_scores


def _write_report(
    directory: Path,
    data: TrainingData,
    inputs: Inputs,
    model_name: str,
    suspects: list[Suspect],
    ranking: list[int],
    ood_scores: np.ndarray,
) -> Path:
    """Write report.html. `suspects` and `ood_scores` are in data set order, which `ranking` indexes."""
    from flaxtune.report.images import encode_thumbnail
    from flaxtune.report.pages import save_page

    dataset = data.dataset

    def describe_examples(indices: list[int]) -> list[dict[str, Any]]:
        descriptions = []
        for index in indices:
            image = inputs.picture(dataset.get_batch([index]))
            thumbnail = None if image is None else encode_thumbnail(image)
            descriptions.append(
                suspects[index]._asdict() | {"split": dataset.rows[index].split, "thumbnail": thumbnail}
            )
        return descriptions

    disputed_indices = [index for index in ranking if suspects[index].label != suspects[index].suggested]
    confusion_counts = Counter(
        (suspects[index].label, suspects[index].suggested) for index in disputed_indices
    )
    outlier_indices = np.argsort(-ood_scores, kind="stable").tolist()
    duplicate_sets = _list_duplicate_sets(dataset, suspects)
    has_discrete_labels = data.task.gives_probabilities
    return save_page(
        directory,
        "audit.html",
        data=dataset.source.description,
        model=model_name,
        examples=len(dataset.rows),
        disputed=len(disputed_indices) if has_discrete_labels else None,
        suspects=describe_examples(disputed_indices[:MAX_REPORTED_SUSPECTS]),
        outliers=describe_examples(outlier_indices[:MAX_REPORTED_OUTLIERS]),
        duplicate_set_count=len(duplicate_sets),
        duplicate_sets=[
            describe_examples(members[:MAX_REPORTED_SET_MEMBERS])
            for members in duplicate_sets[:MAX_REPORTED_DUPLICATE_SETS]
        ],
        confused=confusion_counts.most_common(MAX_REPORTED_CONFUSIONS) if has_discrete_labels else [],
        sizes=Counter(suspect.label for suspect in suspects),
    )


def _list_duplicate_sets(dataset: Dataset, suspects: list[Suspect]) -> list[list[int]]:
    """Return the indices of each set of duplicates, the sets with the most distinct labels first."""
    duplicate_sets = group_shared_keys(row.duplicate_id for row in dataset.rows)
    return sorted(duplicate_sets, key=lambda members: -len({suspects[index].label for index in members}))
