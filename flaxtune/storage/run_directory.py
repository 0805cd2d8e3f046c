"""Reading and writing the files of a run directory."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flaxtune.config.schedule_spec import FUNCTION_PLACEHOLDER
from flaxtune.config.schema import Config, parse_config
from flaxtune.config.yaml_io import format_yaml, read_yaml
from flaxtune.data.splitting.history import write_split_history
from flaxtune.data.splitting.split import Dataset, write_splits
from flaxtune.inputs.base import Inputs
from flaxtune.storage import schema
from flaxtune.storage.json_files import read_versioned_json, write_versioned_json
from flaxtune.storage.migrations import LegacyRun, migrate_identity, migrate_model_spec
from flaxtune.storage.model_spec import ModelSpec, parse_model_spec
from flaxtune.storage.progress import EpochRecord
from flaxtune.storage.schema import RunRecord
from flaxtune.system.atomic_files import atomic_write, write_text_atomically
from flaxtune.tasks.base import Task


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    """The directory of one run, which need not exist yet. Nothing is cached, and each write is atomic."""

    path: Path

    @property
    def has_run(self) -> bool:
        return (self.path / schema.RECORD_FILE).is_file()

    @property
    def is_finished(self) -> bool:
        """Whether it has a summary, which is the last file that a run writes."""
        return (self.path / schema.SUMMARY_FILE).is_file()

    @property
    def splits_file(self) -> Path:
        return self.path / schema.SPLITS_FILE

    @property
    def predictions_file(self) -> Path:
        return self.path / schema.PREDICTIONS_FILE

    @property
    def report_file(self) -> Path:
        return self.path / schema.REPORT_FILE

    @property
    def checkpoints_path(self) -> Path:
        return self.path / schema.CHECKPOINTS_DIRECTORY

    def read_record(self) -> RunRecord:
        record = RunRecord(
            **schema.parse_fields(RunRecord, read_versioned_json(self.path / schema.RECORD_FILE))
        )
        return dataclasses.replace(record, identity=migrate_identity(record))

    def write_record(self, record: RunRecord) -> None:
        write_versioned_json(self.path / schema.RECORD_FILE, schema.serialize_value(record))

    def read_model_spec(self, task: Task | None = None, inputs: Inputs | None = None) -> ModelSpec:
        """Return the run's model spec. `task` and `inputs` are instances of its custom classes, if any."""
        return parse_model_spec(migrate_model_spec(self.read_record()), task, inputs)

    def read_kind_names(self) -> dict[str, str]:
        """Return the stored names of the run's "task" and "inputs", which may be those of custom classes."""
        model_spec = migrate_model_spec(self.read_record())
        return {key: model_spec[key]["name"] for key in ("task", "inputs")}

    def read_config(self) -> Config:
        """Return the recorded settings. A schedule with Python functions is left at its default."""
        settings = read_yaml(self.path / schema.CONFIG_FILE)
        if FUNCTION_PLACEHOLDER in str(settings.get("schedule")):
            del settings["schedule"]
        return parse_config(None, settings)

    def write_config(self, settings: Mapping[str, Any]) -> None:
        write_text_atomically(self.path / schema.CONFIG_FILE, format_yaml(settings))

    def write_splits(self, dataset: Dataset) -> None:
        """Write each example's split, and the split history that later runs follow."""
        write_split_history(dataset.history, self.path)
        with atomic_write(self.splits_file) as temporary_path:
            write_splits(dataset, temporary_path)

    def read_history(self) -> list[EpochRecord]:
        return [json.loads(line) for line in (self.path / schema.HISTORY_FILE).read_bytes().splitlines()]

    def write_history(self, history: Sequence[EpochRecord]) -> None:
        write_text_atomically(
            self.path / schema.HISTORY_FILE, "".join(json.dumps(record) + "\n" for record in history)
        )

    def read_summary(self) -> dict[str, Any]:
        return read_versioned_json(self.path / schema.SUMMARY_FILE)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_versioned_json(self.path / schema.SUMMARY_FILE, summary)

    def delete_summary(self) -> None:
        (self.path / schema.SUMMARY_FILE).unlink(missing_ok=True)

    def list_ancestor_splits_files(self) -> tuple[Path, ...]:
        """Return this run's splits.csv, and its ancestors' if its format's split history is incomplete."""
        directories = [self]
        while directories[-1].read_record().format < schema.FORMAT:
            parent = RunDirectory(Path(directories[-1].read_config().model))
            if parent in directories or not parent.has_run:
                break
            directories.append(parent)
        return tuple(directory.splits_file for directory in directories)

    def open_legacy_run(self) -> LegacyRun | None:
        """Return the run if it has an earlier format and has recorded its splits."""
        if not (self.has_run and self.splits_file.is_file()):
            return None
        run_format = self.read_record().format
        if run_format == schema.FORMAT:
            return None
        return LegacyRun(self.path, run_format, self.read_config(), self.read_model_spec())
