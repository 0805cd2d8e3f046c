"""The entries of a comparison's grid: each schedule on each fold of each data set."""

import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flaxtune.config.schedule_spec import PresetSpec, ScheduleSpec, parse_schedule_spec
from flaxtune.config.schema import Config, GridConfig
from flaxtune.errors import InputError
from flaxtune.storage.output_directories import get_data_name

DEFAULT_EPOCHS = 4  # for every preset, unless the config sets `epochs`


@dataclasses.dataclass(frozen=True, eq=False)
class GridEntry:
    """One schedule on one fold of one data set: a learning rate search on the first seed, then the others.

    Attributes:
        data: the name of the data set.
        schedule: the name of the schedule.
        candidates: where the search starts: values of `lr`, or else factors on the schedule's learning rates.
    """

    data: str
    fold: int | None
    schedule: str
    config: Config
    candidates: tuple[float, ...]
    seeds: range
    grid: GridConfig

    def get_run_path(self, candidate: float, seed: int) -> Path:
        """Return the directory of one run, relative to the comparison's."""
        fold_parts = [] if self.fold is None else [f"fold-{self.fold}"]
        candidate_name = f"lr-{candidate:g}" if self._sets_lr else f"rate-x{candidate:g}"
        return Path(
            _sanitize_name(self.data),
            *fold_parts,
            _sanitize_name(self.schedule),
            candidate_name,
            f"seed-{seed}",
        )

    def get_candidate_settings(self, candidate: float) -> dict[str, float]:
        """Return the config overrides that apply a candidate of the search."""
        return {"lr": candidate} if self._sets_lr else {"rate_factor": self.config.rate_factor * candidate}

    @property
    def _sets_lr(self) -> bool:
        return self.grid.rates is not None and not _takes_no_steps(self.config.schedule)


def list_grid_entries(config: Config) -> list[GridEntry]:
    """Return the entries that `config.compare` describes, ordered by data set, fold and schedule."""
    grid = config.compare or GridConfig()
    schedules = _get_named_schedules(config, grid)
    entries = []
    for data_name, data_settings in _get_named_data_sets(config, grid).items():
        base_config = config.with_overrides(data_settings)
        seeds = range(base_config.seed, base_config.seed + grid.seeds)
        for fold in range(base_config.split.folds) if base_config.split.folds else [None]:
            fold_settings = {} if fold is None else {"split.fold": fold}
            for schedule_name, spec in schedules.items():
                entry_config = base_config.with_overrides(
                    _get_schedule_settings(base_config, spec) | fold_settings
                )
                candidates = _list_candidates(grid, spec)
                entries.append(
                    GridEntry(data_name, fold, schedule_name, entry_config, candidates, seeds, grid)
                )
    return entries


def parse_shard(text: str | None) -> tuple[int, int]:
    """Return the zero-based shard index and the shard count of "I/N".

    >>> parse_shard("2/3"), parse_shard(None)
    ((1, 3), (0, 1))
    """
    match = re.fullmatch(r"(\d+)/(\d+)", text or "1/1")
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard is {text!r}; it must be I/N with I from 1 to N, such as 1/4.")
    return int(match[1]) - 1, int(match[2])


def _get_named_data_sets(config: Config, grid: GridConfig) -> dict[str, dict[str, Any]]:
    """Return each data set's config overrides, by its name."""
    data_sets = grid.data or [config.data or ""]
    if isinstance(data_sets, dict):
        return _require_distinct_names("data set", data_sets.items())
    named = [(get_data_name(data), {"data": data} if data else {}) for data in data_sets]
    return _require_distinct_names("data set", named)


def _get_named_schedules(config: Config, grid: GridConfig) -> dict[str, ScheduleSpec]:
    """Return the grid's schedules by name. Without any, the config's schedule is compared with `full`."""
    schedules = grid.schedules
    if "schedules" not in grid.model_fields_set and config.schedule != PresetSpec("full"):
        schedules = {"full": "full", config.preset.name if config.preset else "own": config.schedule}
    if isinstance(schedules, dict):
        named = [(name, parse_schedule_spec(value)) for name, value in schedules.items()]
    else:
        named = [(_get_preset_name(spec), spec) for spec in map(parse_schedule_spec, schedules)]
    return _require_distinct_names("schedule", named)


def _get_schedule_settings(base_config: Config, spec: ScheduleSpec) -> dict[str, Any]:
    """Return the overrides for `spec`, which shares the config's `epochs` and `lr` unless it has its own."""
    if not isinstance(spec, PresetSpec) or _takes_no_steps(spec):
        return {"schedule": spec, "epochs": None, "lr": None}
    epochs = DEFAULT_EPOCHS if base_config.epochs is None else base_config.epochs
    shared = {"epochs": epochs, "lr": base_config.lr}
    return {"schedule": spec} | {key: None if key in spec.options else value for key, value in shared.items()}


def _list_candidates(grid: GridConfig, spec: ScheduleSpec) -> tuple[float, ...]:
    if grid.rates and not isinstance(spec, PresetSpec):
        raise InputError(
            "compare.rates sets a preset's lr. For schedules with phases, use compare.rate_factors."
        )
    return (1.0,) if _takes_no_steps(spec) else tuple(dict.fromkeys(grid.rates or grid.rate_factors))


def _takes_no_steps(spec: ScheduleSpec) -> bool:
    return isinstance(spec, PresetSpec) and spec.name == "quick"


def _get_preset_name(spec: ScheduleSpec) -> str:
    if not isinstance(spec, PresetSpec):
        raise InputError(
            "A schedule with phases needs a name: write compare.schedules as `name: schedule` lines."
        )
    return spec.name


def _sanitize_name(name: str) -> str:
    """Return `name` as a directory name."""
    return re.sub(r"[^\w-]+", "-", name) or "-"


def _require_distinct_names[T](kind: str, named_values: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Return the pairs as a dict. Raises if two names would share a directory."""
    pairs = list(named_values)
    directory_names = [_sanitize_name(name).casefold() for name, _ in pairs]
    for (name, _), directory_name in zip(pairs, directory_names, strict=True):
        if directory_names.count(directory_name) > 1:
            raise InputError(f"More than one {kind} is called {name!r}. Name each, as `name: {kind}` lines.")
    return dict(pairs)
