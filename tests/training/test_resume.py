"""A resumed run equals an uninterrupted one, however it was interrupted."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest

import flaxtune as ft
from flaxtune.storage.checkpoints import Checkpoints
from flaxtune.storage.progress import EpochTotals, TrainingProgress, format_checkpoint_name
from flaxtune.storage.run_directory import RunDirectory
from flaxtune.storage.schema import parse_fields, serialize_value
from flaxtune.system.atomic_files import write_text_atomically
from flaxtune.training.train_step import TrainStep
from tests.helpers.toy_runs import (
    PHASES,
    STORED_RUNS_DIRECTORY,
    StagedToyModel,
    assert_close,
    drop_timings,
    get_caching_environment,
    load_last_weights,
    read_file_contents,
    to_leaf_bytes,
    train_toy_model,
)

PLATEAU_PHASE = {"rates": {"head": 1e-9}, "epochs": 9, "until": {"patience": 2, "min_delta": 0.01}}
SETTINGS = {"schedule": [*PHASES, PLATEAU_PHASE], "augment": {"crop": 0.7, "turns": True, "colour": 0.2}}
EXPECTED_PHASES = [0, 1, 1, 2, 2, 3, 3, 3]


def train_model(directory, **settings):
    return train_toy_model(directory, StagedToyModel(dropout=0.2), **SETTINGS | settings)


def read_results(directory):
    """Return the history without timings, the last weights and the predictions."""
    history = drop_timings(map(json.loads, (directory / "metrics.jsonl").read_text().splitlines()))
    return history, to_leaf_bytes(load_last_weights(directory)), (directory / "predictions.csv").read_bytes()


def train_until_interrupted(directory, record_count):
    """Interrupt a run after `record_count` more records, and return its checkpoints."""
    counter = itertools.count(1)

    def interrupt_run(_):
        if next(counter) == record_count:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_model(directory, on_epoch=interrupt_run)
    return Checkpoints(directory / "checkpoints")


@pytest.fixture(scope="module")
def expected_results(tmp_path_factory):
    return read_results(train_model(tmp_path_factory.mktemp("uninterrupted")).folder)


@pytest.mark.slow
def test_resuming_after_every_epoch_is_exact(tmp_path, expected_results):
    history, _, _ = expected_results
    assert [record["phase"] for record in history] == EXPECTED_PHASES
    for _ in history:
        train_until_interrupted(tmp_path, 1)
    train_model(tmp_path)
    assert read_results(tmp_path) == expected_results
    assert len(Checkpoints(tmp_path / "checkpoints").list_names()) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_after_the_current_step(
    tmp_path, monkeypatch, capsys, expected_results, signal_number
):
    take_step = TrainStep.__call__
    original_handler = signal.getsignal(signal_number)

    def raise_signal_at_step(self, state, learning_rates, step_index, *args):
        if step_index == 8:
            signal.raise_signal(signal_number)
        return take_step(self, state, learning_rates, step_index, *args)

    monkeypatch.setattr(TrainStep, "__call__", raise_signal_at_step)
    with pytest.raises(KeyboardInterrupt):
        train_model(tmp_path, quiet=False)
    assert "saved at step 9. Repeat the command" in capsys.readouterr().err
    assert signal.getsignal(signal_number) == original_handler
    train_model(tmp_path)
    assert read_results(tmp_path) == expected_results


@pytest.mark.slow
def test_a_long_epoch_is_saved_periodically(tmp_path, monkeypatch, expected_results):
    take_step = TrainStep.__call__

    def crash_at_step(self, state, learning_rates, step_index, *args):
        if step_index == 3:
            raise RuntimeError("simulated crash")
        return take_step(self, state, learning_rates, step_index, *args)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="simulated crash"):
        patch.setattr(TrainStep, "__call__", crash_at_step)
        train_model(tmp_path, save_minutes=0)
    assert Checkpoints(tmp_path / "checkpoints").list_names()[-1] == format_checkpoint_name(1, 3)
    train_model(tmp_path)
    assert read_results(tmp_path) == expected_results


def test_epoch_totals_are_stored_as_a_list():
    progress = TrainingProgress(totals=EpochTotals(1.5, 2.0, 8))
    stored = json.loads(json.dumps(serialize_value(progress)))
    assert stored["sums"] == [1.5, 2.0, 8]
    assert TrainingProgress(**parse_fields(TrainingProgress, stored)).totals.example_count == 8


def train_until_killed(directory, kill_event):
    """Train in a subprocess, which sends itself SIGKILL just before `kill_event`."""

    def watch_function(owner, name, get_event):
        function = getattr(owner, name)

        def kill_or_call(*args):
            if get_event(*args) == kill_event:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args)

        setattr(owner, name, kill_or_call)

    watch_function(RunDirectory, "write_splits", lambda *_: "write splits")
    watch_function(RunDirectory, "write_summary", lambda *_: "write summary")
    watch_function(TrainStep, "__call__", lambda self, state, learning_rates, index, *_: f"step {index}")
    watch_function(Checkpoints, "delete_all_except", lambda self, names: f"prune {max(names, default='')}")
    checkpoints_module = sys.modules[Checkpoints.__module__]
    watch_function(
        checkpoints_module, write_text_atomically.__name__, lambda file, _: f"manifest {file.parent.name}"
    )
    train_model(directory)


@pytest.mark.slow
def test_resuming_after_sigkill_is_exact(tmp_path):
    def run_process(directory, kill_event=""):
        command = [sys.executable, "-P", __file__, directory, kill_event]
        return subprocess.run(command, env=get_caching_environment()).returncode

    expected_directory = tmp_path / "uninterrupted"
    directory = tmp_path / "killed"
    assert run_process(expected_directory) == 0
    boundary_name = format_checkpoint_name(3)
    start_events = ["write splits", f"manifest {format_checkpoint_name(1)}"]
    phase_boundary_events = ["step 11", f"manifest {boundary_name}", f"prune {boundary_name}", "step 13"]
    for kill_event in [*start_events, *phase_boundary_events, "write summary"]:
        assert run_process(directory, kill_event) == -signal.SIGKILL
    assert run_process(directory) == 0
    assert read_results(directory) == read_results(expected_directory)
    assert (directory / "splits.csv").read_bytes() == (expected_directory / "splits.csv").read_bytes()
    assert ft.load(directory).summary["test"] == ft.load(expected_directory).summary["test"]


def find_largest_file(directory):
    return max(
        (file for file in directory.rglob("*") if file.is_file()), key=lambda file: file.stat().st_size
    )


def flip_optimizer_bit(directory):
    file = find_largest_file(directory / "optimizer" / "ocdbt.process_0")
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def change_manifest_step(directory):
    file = directory / "seal.json"
    file.write_text(file.read_text().replace('"step": 18', '"step": 19', 1))


def truncate_model(directory):
    os.truncate(find_largest_file(directory / "model"), 10)


def truncate_manifest(directory):
    os.truncate(directory / "seal.json", 10)


def delete_model(directory):
    shutil.rmtree(directory / "model")


@pytest.mark.slow
@pytest.mark.parametrize(
    "corrupt_checkpoint",
    [flip_optimizer_bit, change_manifest_step, truncate_model, truncate_manifest, delete_model],
)
def test_a_corrupt_checkpoint_is_reported_and_the_previous_one_is_used(
    tmp_path, capsys, expected_results, corrupt_checkpoint
):
    checkpoints = train_until_interrupted(tmp_path, 4)
    corrupt_checkpoint(checkpoints.directory / checkpoints.list_names()[-1])
    train_model(tmp_path, quiet=False)
    stderr = capsys.readouterr().err
    assert f"{format_checkpoint_name(4)} is corrupt" in stderr
    assert "Resuming after 2 epochs" in stderr
    assert read_results(tmp_path) == expected_results


@pytest.mark.slow
def test_a_partly_deleted_checkpoint_is_skipped_and_removed(tmp_path, expected_results):
    incomplete_directory = train_until_interrupted(tmp_path, 2).directory / format_checkpoint_name(99)
    (incomplete_directory / "model").mkdir(parents=True)
    train_model(tmp_path)
    assert read_results(tmp_path) == expected_results
    assert not incomplete_directory.exists()


@pytest.mark.slow
def test_a_failed_write_is_reported_and_keeps_earlier_checkpoints(tmp_path, monkeypatch, expected_results):
    contents_before = read_file_contents(train_until_interrupted(tmp_path, 2).directory)

    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with (
        monkeypatch.context() as patch,
        pytest.raises(ft.InputError, match=r"No space left on device\. Earlier"),
    ):
        patch.setattr("flaxtune.storage.checkpoints.write_text_atomically", raise_disk_full)
        train_model(tmp_path)
    assert read_file_contents(tmp_path / "checkpoints") == contents_before
    train_model(tmp_path)
    assert read_results(tmp_path) == expected_results


def test_a_locked_directory_is_rejected(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(ft.InputError, match="Another process"):
        train_model(tmp_path)


@pytest.mark.slow
def test_a_run_holds_its_lock_while_it_trains(tmp_path, expected_results):
    checked_records = []

    def check_second_run_is_rejected(record):
        with pytest.raises(ft.InputError, match="Another process"):
            train_model(tmp_path)
        checked_records.append(record)

    train_model(tmp_path, on_epoch=check_second_run_is_rejected)
    assert read_results(tmp_path) == expected_results
    assert len(checked_records) == len(EXPECTED_PHASES)


@pytest.mark.parametrize(
    "template",
    [{"a": np.ones(2, np.float16)}, {"a": np.ones(3, np.float32)}, {"b": np.ones(2, np.float32)}],
    ids=["dtype", "shape", "name"],
)
def test_restoring_into_a_different_structure_is_rejected(tmp_path, monkeypatch, template):
    monkeypatch.chdir(tmp_path)
    checkpoints = Checkpoints(Path("relative"))
    checkpoints.save(TrainingProgress(), {"model": {"a": np.ones(2, np.float32)}})
    with pytest.raises(ft.InputError, match="does not match the model: a is float32"):
        checkpoints.restore(TrainingProgress().checkpoint_name, "model", template)


@pytest.mark.slow
@pytest.mark.parametrize("format_name", ["format1", "format2", "format3"])
def test_a_run_of_an_earlier_format_resumes_with_its_optimizer_state(tmp_path, format_name):
    """The stored run stopped within a phase. With one batch and no augmentation, data order has no effect."""
    directory = shutil.copytree(
        STORED_RUNS_DIRECTORY / format_name / "stopped_custom_module", tmp_path / "old"
    )
    model = StagedToyModel()
    rng = np.random.default_rng(0)
    for layer in (model.first.linear, model.middle.linear, model.head):  # JAX's initializers vary by version
        layer.kernel[...] = rng.uniform(-0.3, 0.3, layer.kernel.shape).astype(np.float32)
    stored_history = ft.load(directory).history
    settings = {"model": model, "batch_size": 43, "augment": {"flip": False}}
    assert train_toy_model(directory, **settings).history[:2] == stored_history
    new_run = train_toy_model(tmp_path / "new", **settings)
    assert_close(load_last_weights(directory), load_last_weights(new_run.folder), 2e-3)


if __name__ == "__main__":
    train_until_killed(*sys.argv[1:])
