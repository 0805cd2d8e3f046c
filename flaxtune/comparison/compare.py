"""`compare`: run a grid of schedules and seeds, each of which is an ordinary run."""

import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from flaxtune.api.fine_tune import Callback, Callbacks, train_run
from flaxtune.builder.arguments import (
    Location,
    Model,
    PythonObjects,
    Request,
    RunOptions,
    Settings,
    parse_arguments,
)
from flaxtune.builder.build import build_run
from flaxtune.builder.distributed import is_multi_host
from flaxtune.builder.resolve import resolve_run
from flaxtune.comparison.grid import GridEntry, list_grid_entries, parse_shard
from flaxtune.comparison.results import Comparison, collect_results
from flaxtune.comparison.search import get_failure_file, read_search_state
from flaxtune.config.schedule_spec import serialize_schedule
from flaxtune.config.schema import RESUME_EXEMPT_KEYS
from flaxtune.errors import InputError
from flaxtune.execution.process_cache import ProcessCache
from flaxtune.storage.identity import RunMismatchError, check_same_identity
from flaxtune.storage.json_files import read_versioned_json, write_versioned_json
from flaxtune.storage.migrations import migrate_grid_identity
from flaxtune.storage.output_directories import (
    RunLockedError,
    check_resumable,
    get_output_directory,
    lock_directory,
)
from flaxtune.storage.run_directory import RunDirectory
from flaxtune.system.atomic_files import write_text_atomically
from flaxtune.system.console import Console
from flaxtune.tasks.metrics.metric import Metric

GRID_FILE = "grid.json"
_SCHEDULE_KEYS = ("epochs", "lr", "schedule")  # the settings in which the schedules differ
# The runs share compiled functions and features, so their wall-clock times would depend on their order.
_RUN_OPTIONS = RunOptions(allow_unused_settings=True, ignore_compile_time=True, use_estimated_time=True)


def compare(
    data: Any = None,
    model: Model | None = None,
    out: Location | None = None,
    *,
    config: Location | None = None,
    schedules: str | Sequence[Any] | dict[str, Any] | None = None,
    seeds: int | None = None,
    shard: str | None = None,
    on_epoch: Callback | None = None,
    on_step: Callback | None = None,
    quiet: bool = False,
    **settings: Unpack[Settings],
) -> Comparison:
    """Run each schedule with each seed, and write results.csv and report.html in `out`.

    Every schedule gets the same splits, seeds, batch order, epochs and learning rate search.

    Args:
        data: as for `fine_tune`, like `model`, `config`, `quiet` and the settings.
        out: the output directory; by default `runs/`, the data's name and "-compare".
        schedules: presets, or a dict of names and schedules. The first is the baseline.
        seeds: the number of runs of each schedule.
        shard: "I/N" runs one of N parts of the grid. Every call collects all finished runs.
        on_epoch: as for `fine_tune`, like `on_step`. Each record also has its `run`, `schedule` and `seed`.

    Returns:
        The rows of results.csv, which print as a table of means and paired differences.

    >>> import flaxtune as ft
    >>> result = ft.compare("parts:7", schedules="quick", seeds=2, image_size=32, quiet=True)
    >>> [(row["schedule"], row["seed"], row["status"]) for row in result.rows]
    [('quick', 0, 'done'), ('quick', 1, 'done')]
    """
    if isinstance(schedules, str):
        schedules = [name.strip() for name in schedules.split(",")]
    grid_settings = {"compare.schedules": schedules, "compare.seeds": seeds}
    provided = {key: value for key, value in grid_settings.items() if value is not None}
    request = parse_arguments(config, {**settings, **provided}, data=data, model=model, out=out)
    if request.config.minutes:
        raise InputError("A comparison gives each schedule the same epochs, and takes no `minutes`.")
    if is_multi_host(request.config):
        raise InputError("A comparison is spread over hosts with --shard, not with `distributed`.")
    shard_index, shard_count = parse_shard(shard)
    entries = list_grid_entries(request.config)
    directory = get_output_directory(request.config, "-compare")
    check_resumable(directory, GRID_FILE)
    console = Console(quiet)
    cache = ProcessCache(request.config.budget, keep_features_across_runs=True)
    metrics, primary_metric = _validate_entries(entries, request.objects, cache, console)
    with lock_directory(directory, wait=True):
        _record_grid(directory, entries)
    work_units = _list_work_units(entries)
    cells = [cell for unit in work_units[shard_index::shard_count] for cell in unit]
    if cells:
        console.print_message(f"Comparing in {directory}.{_describe_search(entries)}")
    else:
        console.print_message(
            f"This grid has only {len(work_units)} parts, so shard {shard} has nothing to run."
        )
    runner = _GridRunner(directory, request.objects, metrics, cache, console, Callbacks(on_epoch, on_step))
    runner.run_cells(cells)
    return collect_results(directory, entries, metrics, primary_metric)


class _Cell(NamedTuple):
    """One seed of one entry: a single run, or the whole learning rate search for the first seed."""

    entry: GridEntry
    seed: int

    @property
    def is_search(self) -> bool:
        return self.seed == self.entry.seeds[0]


@dataclasses.dataclass(eq=False)
class _GridRunner:
    """Trains a shard's runs. A run that fails is recorded, and the others continue."""

    directory: Path
    objects: PythonObjects
    metrics: Sequence[Metric]
    cache: ProcessCache
    console: Console
    callbacks: Callbacks
    printed_notes: set[str] = dataclasses.field(default_factory=set)

    def run_cells(self, cells: Sequence[_Cell]) -> None:
        """Run by data set and then by seed, so that consecutive runs share decoded data and features."""
        run_count = sum(len(cell.entry.candidates) if cell.is_search else 1 for cell in cells)
        run_numbers = itertools.count(1)
        get_seed = operator.attrgetter("seed")
        for _, data_cells in itertools.groupby(cells, lambda cell: (cell.entry.data, cell.entry.fold)):
            for _, seed_cells in itertools.groupby(sorted(data_cells, key=get_seed), get_seed):
                for cell in seed_cells:
                    for candidate in self._iterate_candidates(cell):
                        run_count += cell.is_search and candidate not in cell.entry.candidates
                        self._train_candidate(cell, candidate, f"[{next(run_numbers)}/{run_count}]")
                self.cache.features.clear()
            self.cache.clear_data_and_functions()

    def _iterate_candidates(self, cell: _Cell) -> Iterator[float]:
        """Yield each candidate of a search as it is extended, or for a later seed the one that it chose."""
        if not cell.is_search:
            best = read_search_state(self.directory, cell.entry, self.metrics).best
            yield from [] if best is None else [best]
            return
        started: set[float] = set()
        while True:
            candidates = read_search_state(self.directory, cell.entry, self.metrics).candidates
            pending = [candidate for candidate in candidates if candidate not in started]
            if not pending:
                return
            started.add(pending[0])
            yield pending[0]

    def _train_candidate(self, cell: _Cell, candidate: float, counter_text: str) -> None:
        entry, seed = cell
        run_path = entry.get_run_path(candidate, seed)
        title = f"{counter_text} {run_path}"
        directory = RunDirectory(self.directory / run_path)
        failure_file = get_failure_file(directory.path)
        was_finished = directory.is_finished
        cell_fields = {"run": run_path.as_posix(), "schedule": entry.schedule, "seed": seed}
        callbacks = Callbacks(*(_add_record_fields(callback, cell_fields) for callback in self.callbacks))
        try:
            overrides = {"seed": seed, "out": directory.path, **entry.get_candidate_settings(candidate)}
            request = Request(entry.config.with_overrides(overrides), self.objects, _RUN_OPTIONS)
            summary = train_run(
                request, self.console.create_progress_console(title), self.cache, callbacks
            ).summary
        except RunMismatchError:
            raise
        except RunLockedError:
            self.console.print_message(f"{title}: another process is running it")
        except Exception as error:
            reason = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            failure_file.parent.mkdir(parents=True, exist_ok=True)
            write_text_atomically(failure_file, reason)
            self.console.print_message(f"{title}: failed. {reason}")
        except KeyboardInterrupt:
            self.console.print_message("Stopped. Repeat the command to resume.")
            raise
        else:
            failure_file.unlink(missing_ok=True)
            self._print_result(title, summary, was_finished)

    def _print_result(self, title: str, summary: dict[str, Any], was_finished: bool) -> None:
        """Print a run's validation score, and those of its notes on the data that no earlier run had."""
        metric_name = summary["selected"]["metric"]
        score = Metric(metric_name).format_value(summary["val"][metric_name])
        self.console.print_message(f"{title}: val {metric_name} {score}{' (done earlier)' * was_finished}")
        for note in summary["notes"]:
            if note not in self.printed_notes:
                self.console.print_message(note)
                self.printed_notes.add(note)


def _list_work_units(entries: Sequence[GridEntry]) -> list[list[_Cell]]:
    """Return the groups of cells that shards take in turn. A search stays with its dependent seeds."""
    units = []
    for entry in entries:
        cells = [_Cell(entry, seed) for seed in entry.seeds]
        units += [cells] if len(entry.candidates) > 1 else [[cell] for cell in cells]
    return units


def _describe_search(entries: Sequence[GridEntry]) -> str:
    candidate_count = max(len(entry.candidates) for entry in entries)
    if candidate_count == 1:
        return ""
    return (
        f" Each schedule tries {candidate_count} learning rates on its first seed, and up to "
        f"{entries[0].grid.further_rates} more if the highest or the lowest is best."
    )


def _validate_entries(
    entries: Sequence[GridEntry], objects: PythonObjects, cache: ProcessCache, console: Console
) -> tuple[Sequence[Metric], Metric]:
    """Raise any error that would fail every run. Returns the task's metrics, and the one to compare by."""
    task_names = set()
    for entry in entries:
        request = Request(entry.config, objects, _RUN_OPTIONS)
        if (entry.data, entry.fold) == (entries[0].data, entries[0].fold):  # its data stays in the cache
            with contextlib.closing(console.create_progress_console(entry.data)) as progress_console:
                built = build_run(request, cache, progress_console)
        task_names.add(resolve_run(request, cache).model_spec.task.name)
    if len(task_names) > 1:
        raise InputError(
            f"One comparison has one task, and these data sets have {' and '.join(sorted(task_names))}."
        )
    return built.data.task.metrics, built.plan.selection_metric


def _record_grid(directory: Path, entries: Sequence[GridEntry]) -> None:
    """Write grid.json. Raises if an earlier call recorded other settings for any of these entries."""
    identity = _compute_grid_identity(entries)
    if (directory / GRID_FILE).is_file():
        schedule_keys = {f"{entry.data}, {entry.schedule}" for entry in entries}
        recorded = migrate_grid_identity(read_versioned_json(directory / GRID_FILE), schedule_keys)
        check_same_identity(directory, recorded, identity)
        identity = recorded | identity
    write_versioned_json(directory / GRID_FILE, {"identity": identity})


def _compute_grid_identity(entries: Sequence[GridEntry]) -> dict[str, Any]:
    """Return the settings that all calls must share. Each run also checks its own data and weights."""
    excluded_keys = {"data", "model", "out", "seed", "compare", "split", "reading"}
    excluded_keys |= {*_SCHEDULE_KEYS, *RESUME_EXEMPT_KEYS}
    identity: dict[str, Any] = {}
    for entry in entries:
        settings = entry.config.model_dump(mode="json", exclude=excluded_keys)
        settings["split"] = dataclasses.asdict(entry.config.split) | {"fold": None, "file": None}
        settings["split"]["stratify"] = "exact" if entry.config.split.stratify == "exact" else "stable"
        identity |= {f"{entry.data}, {key}": value for key, value in settings.items()}
        identity[f"{entry.data}, {entry.schedule}"] = [
            serialize_schedule(getattr(entry.config, key)) for key in _SCHEDULE_KEYS
        ]
    return identity


def _add_record_fields(callback: Callback | None, fields: dict[str, Any]) -> Callback | None:
    """Return a callback that passes on each record together with `fields`."""
    return callback and (lambda record: callback(fields | record))
