"""`fine_tune`: train a model in its run directory, or resume doing so."""

import contextlib
import dataclasses
import json
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Unpack

import numpy as np

from flaxtune.api.results import evaluate_best_checkpoint, format_final_summary, write_results
from flaxtune.api.run import Run
from flaxtune.api.tensorboard import create_tensorboard_logger
from flaxtune.builder.arguments import Location, Model, Request, Settings, parse_arguments
from flaxtune.builder.build import BuiltRun, build_run
from flaxtune.builder.distributed import is_multi_host
from flaxtune.builder.identity import compute_identity, serialize_settings
from flaxtune.builder.resume import overlay_resume_state, read_resume_state
from flaxtune.builder.time_budget import TimeBudgetChoice, choose_time_budget_settings
from flaxtune.errors import InputError
from flaxtune.execution import devices
from flaxtune.execution.process_cache import ProcessCache
from flaxtune.execution.stage_runner import StageRunner
from flaxtune.inference.trained_model import TrainedModel
from flaxtune.storage.checkpoints import Checkpoints
from flaxtune.storage.identity import RunMismatchError, check_same_identity
from flaxtune.storage.migrations import LegacyRun, is_data_unchanged
from flaxtune.storage.model_spec import serialize_model_spec
from flaxtune.storage.output_directories import (
    RunLockedError,
    check_resumable,
    get_output_directory,
    iterate_candidate_directories,
    lock_directory,
)
from flaxtune.storage.progress import EpochRecord
from flaxtune.storage.run_directory import RunDirectory
from flaxtune.storage.schema import FORMAT, SUMMARY_FILE, RunRecord
from flaxtune.system.concurrency import import_slow_modules, run_in_background
from flaxtune.system.console import Console
from flaxtune.training.data import TrainingData
from flaxtune.training.messages import format_data_summary
from flaxtune.training.resuming import open_checkpoints, restore_train_state
from flaxtune.training.trainer import Trainer

Callback = Callable[[EpochRecord], Any]


class Callbacks(NamedTuple):
    """The caller's functions that receive each epoch's and each step's record."""

    on_epoch: Callback | None = None
    on_step: Callback | None = None


def fine_tune(
    data: Any = None,
    model: Model | None = None,
    out: Location | None = None,
    *,
    config: Location | None = None,
    on_epoch: Callback | None = None,
    on_step: Callback | None = None,
    quiet: bool = False,
    **settings: Unpack[Settings],
) -> Run:
    """Fine-tune `model` on `data` in the run directory `out`, or resume doing so.

    Args:
        data: class directories, a table file, a DataFrame, a Hugging Face dataset, "tfds:NAME", "parts",
            (inputs, targets), an indexable object, or a dict with one of these for each split.
        model: a hub name, a directory, a parent run or its directory, or an NNX module (not modified).
        out: the run directory. By default, the one under `runs/` that holds this same run, or else a new one.
        config: a YAML file of settings, which the other arguments override.
        on_epoch: called with each new line of metrics.jsonl.
        on_step: called after each gradient step with its `step`, `epoch`, `loss` and `rates`.
        quiet: show no progress.
        **settings: any key of a config, and the objects that `flaxtune.Settings` lists.

    Returns:
        The finished run.

    >>> import flaxtune as ft
    >>> run = ft.fine_tune("parts:7", "timm/resnet18.tv_in1k", image_size=32, schedule="quick", quiet=True)
    >>> len(run.classes), run.summary["test"]["examples"]
    (50, 50)
    """
    request = parse_arguments(config, settings, data=data, model=model, out=out)
    return train_run(
        request, Console(quiet), ProcessCache(request.config.budget), Callbacks(on_epoch, on_step)
    )


def train_run(request: Request, console: Console, cache: ProcessCache, callbacks: Callbacks) -> Run:
    """Train in the request's `out`, or else in the first default directory that is free or holds this run."""
    start_time = time.perf_counter()
    config = request.config
    # Several hosts could not agree on an unused name.
    has_fixed_directory = bool(config.out) or is_multi_host(config)
    paths = [get_output_directory(config)] if has_fixed_directory else iterate_candidate_directories(config)
    builds: dict[Any, BuiltRun] = {}  # candidate directories often lead to the same config
    with contextlib.closing(console):
        for directory in map(RunDirectory, paths):
            with contextlib.suppress(*(() if has_fixed_directory else (RunMismatchError, RunLockedError))):
                check_resumable(directory.path)
                if state := read_resume_state(directory):
                    choice = TimeBudgetChoice(state.record.time_budget_settings)
                    final_config = overlay_resume_state(config, state, may_extend=has_fixed_directory)
                else:
                    choice = choose_time_budget_settings(request, cache, console)
                    final_config = config.with_overrides(choice.settings)
                legacy = state.legacy if state else None
                key = (repr(final_config), legacy and legacy.directory)
                if key not in builds:
                    final_request = dataclasses.replace(request, config=final_config)
                    builds[key] = _build_run(final_request, cache, console, legacy, not directory.is_finished)
                return _finish_run(builds[key], directory, choice, console, callbacks, start_time)
    raise AssertionError("The candidate directories are unlimited.")


def _build_run(
    request: Request, cache: ProcessCache, console: Console, legacy: LegacyRun | None, compile_ahead: bool
) -> BuiltRun:
    """Build the run. Data that an earlier release parsed differently is read from the run's splits.csv."""
    try:
        return build_run(request, cache, console, legacy, compile_ahead=compile_ahead)
    except InputError:
        if not (legacy and is_data_unchanged(request.config, legacy)):
            raise
    legacy = dataclasses.replace(legacy, reads_recorded_examples=True)
    return build_run(request, cache, console, legacy, compile_ahead=compile_ahead)


def _finish_run(
    built: BuiltRun,
    directory: RunDirectory,
    choice: TimeBudgetChoice,
    console: Console,
    callbacks: Callbacks,
    start_time: float,
) -> Run:
    """Lock `directory`, do whatever training remains there, and print the final scores."""
    dataset = built.data.dataset
    custom_model = None if built.model_spec.architecture else built.runner.model
    trained_model = TrainedModel(directory, custom_model, built.model_spec)
    with lock_directory(directory.path) if devices.is_main_host() else contextlib.nullcontext():
        if _start_run(built, directory, choice.settings):
            data_summary = format_data_summary(built.data, built.runner)
            console.print_message(
                "\n".join([f"Run directory: {directory.path}", data_summary, *dataset.notes])
            )
            _train_and_evaluate(built, directory, console, callbacks, start_time + choice.download_seconds)
        else:
            trained_model.check_module(built.runner.example_spec)
            console.print_message(f"{directory.path} is finished.")
    console.print_message(format_final_summary(directory, trained_model.summary, built.data.task))
    return Run(trained_model)


def _start_run(built: BuiltRun, directory: RunDirectory, time_budget_settings: dict[str, Any]) -> bool:
    """Return whether training remains, and if so record the run. Raises if `directory` holds another run."""
    settings = serialize_settings(built, directory.path)
    identity = compute_identity(built, settings)
    is_finished = False
    if directory.has_run:
        record = directory.read_record()
        recorded_extensions = identity["more_epochs"][: len(record.identity["more_epochs"])]
        check_same_identity(directory.path, record.identity, identity | {"more_epochs": recorded_extensions})
        is_finished = recorded_extensions == identity["more_epochs"] and directory.is_finished
        if is_finished:
            _check_best_checkpoint(directory)
    else:
        record = RunRecord({}, serialize_model_spec(built.model_spec), time_budget_settings)
    if devices.is_set_on_any_host(is_finished):
        return False
    if devices.is_main_host():
        directory.delete_summary()
        directory.write_record(
            dataclasses.replace(
                record, identity=record.identity | identity, is_sharded=built.config.shard_weights
            )
        )
        directory.write_config(settings)
        if record.format == FORMAT or not directory.splits_file.is_file():
            directory.write_splits(built.data.dataset)
    return True


def _check_best_checkpoint(directory: RunDirectory) -> None:
    try:
        Checkpoints(directory.checkpoints_path).read_progress(
            directory.read_summary()["selected"]["checkpoint"]
        )
    except InputError as error:
        raise InputError(
            f"{error} Restore it from a copy, or delete {SUMMARY_FILE} to use what is left."
        ) from None


def _train_and_evaluate(
    built: BuiltRun, directory: RunDirectory, console: Console, callbacks: Callbacks, start_time: float
) -> None:
    model = built.runner.model
    logger = None
    if built.config.tensorboard:
        logger = create_tensorboard_logger(directory.path / "tensorboard", model.groups)

    def record_epoch(history: list[EpochRecord]) -> None:
        if devices.is_main_host():
            directory.write_history(history)
            for callback in filter(None, [logger, callbacks.on_epoch]):
                callback(json.loads(json.dumps(history[-1])))  # a copy, in the form of metrics.jsonl

    checkpoints = open_checkpoints(model, built.plan, directory.checkpoints_path)
    trainer = Trainer(
        built.data,
        built.runner,
        built.plan,
        restore_train_state(built.data, built.runner, built.plan, checkpoints, console),
        checkpoints,
        console,
        on_epoch=record_epoch,
        on_step=callbacks.on_step if devices.is_main_host() else None,
        start_time=start_time,
        use_estimated_time=built.options.use_estimated_time,
    )
    with _compile_in_background(built.data, built.runner):
        result = trainer.run()
    evaluation = evaluate_best_checkpoint(built, result, checkpoints, console.show_progress)
    if devices.is_main_host():
        directory.write_history(result.progress.history)
        write_results(built, result, evaluation, directory)
    devices.is_set_on_any_host(False)  # a barrier, so that no host reads the results before they exist


@contextlib.contextmanager
def _compile_in_background(data: TrainingData, runner: StageRunner) -> Iterator[None]:
    """While the block runs, import and compile what the run and its final evaluation will need."""
    cancelled = threading.Event()

    def compile_stages(stage_runner: StageRunner, *splits: str) -> None:
        indices = np.concatenate([data.get_indices(split) for split in splits])
        for length in np.unique(data.lengths[indices]).tolist():
            if not cancelled.is_set():
                stage_runner.compile(length)

    def prepare_run() -> None:
        import_slow_modules()
        compile_stages(runner, "train")
        compile_stages(runner.with_float32(), "val", "test")

    with run_in_background(prepare_run):
        try:
            yield
        finally:
            cancelled.set()
