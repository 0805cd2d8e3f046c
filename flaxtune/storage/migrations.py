"""Opening runs of earlier formats, and resuming them with the defaults, model and splits that they had."""

import csv
import dataclasses
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from flaxtune.config.schedule_spec import FUNCTION_PLACEHOLDER, parse_schedule_spec, serialize_schedule
from flaxtune.config.schema import Config
from flaxtune.core.schedule import Schedule
from flaxtune.data.example import Source
from flaxtune.data.scan import ScannedExamples
from flaxtune.data.splitting.history import SplitHistory
from flaxtune.data.splitting.split import Dataset, DatasetRow, create_split_records, sort_rows
from flaxtune.data.tables.delimited import allow_long_cells
from flaxtune.data.tables.reader import restore_surrogates
from flaxtune.inputs.image import Images
from flaxtune.inputs.text import Texts
from flaxtune.storage.identity import DATA_KEY, check_same_identity
from flaxtune.storage.model_spec import ModelSpec
from flaxtune.storage.schema import SPLITS_FILE, RunRecord
from flaxtune.tasks.base import Task
from flaxtune.tasks.regression import Regression

# The behaviour of format 1, in terms of the settings that it did not have.
FORMAT1_SETTINGS: dict[str, Any] = {
    "calibrate": False,
    "keep_head": False,
    "drop_classes": "absent",
    "more_epochs": [],
    "task": "classification",
    "l2_sp": 0.0,
    "weight_average": None,
    "lora": None,
}
FORMAT2_TOP = 0.4  # `top` of the default schedule, for every task


class _SplitRow(NamedTuple):
    name: str
    label: str
    split: str
    exclusion_reason: str
    content_hash: str


@dataclasses.dataclass(frozen=True)
class LegacyRun:
    """A run of format 1, 2 or 3 that has recorded its splits.

    Attributes:
        reads_recorded_examples: whether the examples come from the run's splits.csv instead of its data.
    """

    directory: Path
    format: int
    config: Config
    model_spec: ModelSpec
    reads_recorded_examples: bool = False

    @property
    def splits_file(self) -> Path:
        return self.directory / SPLITS_FILE


def migrate_model_spec(record: RunRecord) -> dict[str, Any]:
    """Return the record's serialized model spec in the layout of the current format."""
    stored = record.model_spec
    if record.format > 1:
        inputs = stored["inputs"]
        if "array_specs" in inputs:
            return stored
        return stored | {"inputs": inputs | {"array_specs": _parse_array_specs(inputs.get("form", ""))}}
    architecture = stored["card"] and stored["card"]["architecture"]
    if architecture and architecture["family"] == "resnet":  # it also stored the unused fields of a ViT
        architecture = {key: architecture[key] for key in ("family", "depth", "width")}
    return {
        "task": {"name": "classification", "outputs": stored["classes"], "own_metrics": []},
        "inputs": {
            "name": "images",
            "preprocess": stored["preprocess"] | {"deep_colour": False},
            "mean": stored["mean"],
            "std": stored["std"],
        },
        "architecture": architecture,
    }


def migrate_identity(record: RunRecord) -> dict[str, Any]:
    """Return the record's identity, with the values of the settings that its format did not have."""
    return FORMAT1_SETTINGS | record.identity if record.format == 1 else record.identity


def migrate_grid_identity(grid: dict[str, Any], schedule_keys: Collection[str]) -> dict[str, Any]:
    """Return the identity in a grid.json. Format 3 stored each schedule as the user wrote it."""
    identity = dict(grid["identity"])
    for key in identity.keys() & schedule_keys:
        *shortcuts, schedule = identity[key]
        if FUNCTION_PLACEHOLDER not in str(schedule):
            identity[key] = [*shortcuts, serialize_schedule(parse_schedule_spec(schedule))]
    return identity


def apply_legacy_defaults(config: Config, run: LegacyRun) -> Config:
    """Return `config` with the defaults of the run's format. Other split settings are rejected."""
    check_same_identity(run.directory, _get_split_settings(run.config, run), _get_split_settings(config, run))
    if run.format == 2 and config.preset and config.preset.name == "default":
        return config.with_overrides({"schedule": config.preset.with_defaults(top=FORMAT2_TOP)})
    if run.format > 1:
        return config
    defaults = FORMAT1_SETTINGS | {"select": "accuracy", "value_range": run.config.value_range}
    overrides = {key: value for key, value in defaults.items() if key not in config.model_fields_set}
    if "augment" in config.model_fields_set:
        overrides["augment.flip"] = config.augment.flip or run.config.augment.flip
    else:
        overrides["augment"] = {"flip": True, "views": run.config.augment.views}
    return config.with_overrides(overrides)


def is_data_unchanged(config: Config, run: LegacyRun) -> bool:
    """Return whether `config.data` is the run's data, and (after format 1) an unmodified table file."""
    path = os.path.abspath(config.data or "")
    if path != os.path.abspath(run.config.data or "?"):
        return False
    if run.format == 1:
        return True
    has_same_target = (config.target, config.reading.label_column) == (
        run.config.target,
        run.config.reading.label_column,
    )
    return (
        has_same_target and os.path.isfile(path) and os.stat(path).st_mtime <= run.splits_file.stat().st_mtime
    )


def restore_model_spec(spec: ModelSpec, config: Config, run: LegacyRun) -> ModelSpec:
    """Return `spec` as the run's release resolved it.

    Format 1 read only 8 bits of a colour channel, and formats 2 and 3 ignored some settings of a text model.
    """
    inputs = spec.inputs
    recorded = run.model_spec.inputs
    if run.format == 1 and isinstance(inputs, Images):
        preprocess = dataclasses.replace(inputs.preprocess, full_color_depth=False)
        return dataclasses.replace(spec, inputs=dataclasses.replace(inputs, preprocess=preprocess))
    if not (isinstance(inputs, Texts) and isinstance(recorded, Texts)):
        return spec
    max_tokens = config.max_tokens or recorded.max_tokens
    return dataclasses.replace(
        spec,
        inputs=dataclasses.replace(recorded, column=inputs.column, max_tokens=max_tokens),
        architecture=spec.architecture and run.model_spec.architecture,
    )


def should_fit_inputs(run: LegacyRun) -> bool:
    """Return False for format 1, which fitted no inputs, and for texts, which fitting could now reject."""
    return run.format > 1 and not isinstance(run.model_spec.inputs, Texts)


def restore_target_scales(task: Task, run: LegacyRun) -> Task:
    """Return `task` with the recorded target scales: earlier releases clipped no regression outlier."""
    recorded = run.model_spec.task
    if not (isinstance(task, Regression) and isinstance(recorded, Regression)):
        return task
    return dataclasses.replace(
        task, means=recorded.means, scales=recorded.scales, lower_limits=(), upper_limits=()
    )


def restore_schedule(schedule: Schedule, run: LegacyRun) -> Schedule:
    """Return the recorded schedule if `schedule` divides one epoch among phases, as no earlier one did."""
    if all(phase.epochs is None or phase.epochs >= 1 for phase in schedule.phases):
        return schedule
    recorded = run.config.schedule
    if not isinstance(recorded, Schedule):
        return schedule
    last_phase = recorded.phases[-1]
    has_same_groups = any(phase.rates.keys() == last_phase.rates.keys() for phase in schedule.phases)
    return recorded if last_phase.epochs == 1 and has_same_groups else schedule


def restore_splits(
    source: Source, scanned: ScannedExamples, history: SplitHistory, run: LegacyRun
) -> Dataset:
    """Return the data set with the splits in the run's splits.csv, which must list the same examples."""
    examples = source.examples
    indices_by_hash: dict[str, list[int]] = defaultdict(list)
    for index, content_hash in enumerate(scanned.content_hashes):
        indices_by_hash[content_hash].append(index)
    rows = list(_read_split_rows(run.splits_file))
    if {row.content_hash for row in rows} != indices_by_hash.keys():
        _reject_changed_data(run)
    split_settings = run.config.split
    uses_provided_splits = run.format > 1 and not (
        len(history.splits) or split_settings.file or split_settings.folds
    )
    split_records = create_split_records(examples, scanned)
    dataset_rows = []
    used_indices: set[int] = set()
    for row in rows:
        index = max(
            indices_by_hash[row.content_hash],
            key=lambda i: (
                i not in used_indices,
                examples[i].label == row.label,
                examples[i].name == row.name,
            ),
        )
        used_indices.add(index)
        if (
            uses_provided_splits
            and examples[index].split in ("val", "test")
            and examples[index].split != row.split
        ):
            _reject_changed_data(run)
        dataset_rows.append(
            DatasetRow(
                examples[index],
                row.content_hash,
                row.split,
                row.exclusion_reason,
                index,
                split_records[index].duplicate_id,
            )
        )
    classes = source.model_classes or source.classes
    return Dataset(classes, list(source.notes), source, sort_rows(dataset_rows, classes), scanned, history)


def _parse_array_specs(text: str) -> list[dict[str, Any]]:
    """Return the serialized `ArraySpec`s in a text such as "mask: bool[8], tokens: int32[8]".

    Formats 2 and 3 stored only that text.
    """
    return [
        {
            "path": [int(key) if key.isdecimal() else key for key in name.split("/") if key],
            "dtype": dtype,
            "shape": [int(size) for size in re.findall(r"\d+", shape)],
        }
        for name, dtype, shape in re.findall(r"(?:([^ :]+): )?(\w+)\[(.*?)\]", text)
    ]


def _read_split_rows(file: Path) -> Iterator[_SplitRow]:
    """Columns are read by position, since a user's column could have the name of one of flaxtune's."""
    with allow_long_cells(), file.open(encoding="utf-8-sig", newline="") as stream:
        _header, *rows = csv.reader(stream)
    for name, label, *_, split, _group, exclusion_reason, content_hash, _root in rows:
        yield _SplitRow(
            restore_surrogates(name), restore_surrogates(label), split, exclusion_reason, content_hash
        )


def _reject_changed_data(run: LegacyRun) -> None:
    check_same_identity(run.directory, {DATA_KEY: SPLITS_FILE}, {DATA_KEY: "others"})


def _get_split_settings(config: Config, run: LegacyRun) -> dict[str, Any]:
    """Return the settings that determined the splits, which are not computed again."""
    split = dataclasses.asdict(config.split) | {"file": None}
    if run.format == 1:
        split["stratify"] = config.split.stratify == "exact"
    columns = {key: getattr(config.reading, key) for key in ("group_pattern", "group_column", "split_column")}
    return {"split": split, **columns}
