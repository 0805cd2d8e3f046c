"""The `flaxtune` command, run as a subprocess on one device."""

import csv
import importlib.metadata
import io
import json
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest

import flaxtune as ft
from flaxtune import cli
from tests.helpers.toy_runs import (
    build_cli_command,
    drop_timings,
    get_subprocess_environment,
    read_file_contents,
    run_cli,
    write_photos,
)


class Workspace(NamedTuple):
    """A directory with `data` and a finished `run`, the options that trained it, and their result."""

    directory: Path
    options: list
    train_result: subprocess.CompletedProcess

    def run_command(self, *arguments):
        return run_cli(*arguments, cwd=self.directory)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, small_resnet):
    directory = tmp_path_factory.mktemp("cli")
    write_photos(directory / "data", ("=red", "grün", "blue"))
    options = ["--data", "data", "--model", small_resnet, "--set", "batch_size=8", "--set", "epochs=4"]
    result = run_cli("train", *options, "--out", "run", cwd=directory)
    assert result.returncode == 0, result.stderr
    return Workspace(directory, options, result)


@pytest.mark.slow
def test_train_writes_plain_progress_to_standard_error_only(workspace):
    result = workspace.train_result
    assert not result.stdout
    assert "\x1b" not in result.stderr
    assert "Warning" not in result.stderr
    assert all(text in result.stderr for text in ("frozen", "epoch 4/4: train loss", "test accuracy"))


@pytest.mark.slow
def test_predict_prints_csv_with_formulas_escaped(workspace):
    output = workspace.run_command("predict", "run", "data/val", "--top-k", 3).stdout
    header, *rows = csv.reader(io.StringIO(output))
    assert header == ["path", "label", "probability"]
    assert len(rows) == 9 * 3
    assert {label for _, label, _ in rows[:3]} == {"'=red", "grün", "blue"}


@pytest.mark.slow
def test_evaluate_prints_the_test_scores_as_json(workspace):
    scores = json.loads(workspace.run_command("evaluate", "run", "data").stdout)
    assert scores["accuracy"] == ft.load(workspace.directory / "run").summary["test"]["accuracy"]


@pytest.mark.slow
def test_export_writes_the_class_names(workspace):
    assert workspace.run_command("export", "run", "export", "--format", "timm").returncode == 0
    config = json.loads((workspace.directory / "export/config.json").read_text())
    assert config["label_names"] == ["=red", "blue", "grün"]


@pytest.mark.slow
@pytest.mark.parametrize(("command", "text"), [("plan", "FLOPs per step"), ("lr-find", "Suggested")])
def test_plan_and_lr_find_take_the_options_of_train(workspace, command, text):
    assert text in workspace.run_command(command, *workspace.options).stdout


def get_last_checkpoint_index(run_directory):
    return max((int(path.name[:5]) for path in run_directory.glob("checkpoints/0*")), default=0)


@pytest.mark.slow
def test_a_run_resumes_exactly_after_sigkill_at_random_times(workspace):
    rng = random.Random(0)
    run_directory = workspace.directory / "killed"
    arguments = "train", *workspace.options, "--out", run_directory
    exit_codes = []
    for checkpoint_index in (0, 1, 3):
        process = subprocess.Popen(
            build_cli_command(*arguments),
            cwd=workspace.directory,
            env=get_subprocess_environment(),
            stderr=subprocess.DEVNULL,
        )
        while process.poll() is None and get_last_checkpoint_index(run_directory) <= checkpoint_index:
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.15))
        process.kill()
        exit_codes.append(process.wait())
    assert exit_codes[:2] == [-signal.SIGKILL] * 2  # The last process may finish before its signal.
    assert workspace.run_command(*arguments).returncode == 0
    reference = workspace.directory / "run"
    assert drop_timings(ft.load(run_directory).history) == drop_timings(ft.load(reference).history)
    assert (run_directory / "predictions.csv").read_bytes() == (reference / "predictions.csv").read_bytes()


@pytest.mark.slow
def test_a_truncated_compilation_cache_entry_is_compiled_again(workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    expected = workspace.run_command("predict", "run", "data/val").stdout
    entries = list(tmp_path.rglob("*-cache"))
    assert entries
    for path in entries:
        path.write_bytes(path.read_bytes()[:100])
    result = workspace.run_command("predict", "run", "data/val")
    assert (result.returncode, result.stdout) == (0, expected)  # JAX also prints a warning.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--data", "missing"], "missing"),
        (["--data", "one_class"], "only one class"),
        (["--data", "corrupt"], "truncated.jpg"),
        (["--model", "./missing"], "missing"),
        (["--set", "epocs=3"], "'epochs'"),
        (["missing.yaml"], "missing.yaml"),
        (["--seed", "1"], "seed: was 0, now 1"),
        (["--set", "epochs=3"], "schedule.phases.1.epochs: was 4, now 3"),
        (["run"], "run/config.yaml"),
    ],
)
def test_invalid_input_exits_with_status_2_and_changes_nothing(workspace, arguments, cause):
    directory = workspace.directory
    shutil.copytree(directory / "data/train/blue", directory / "one_class/blue", dirs_exist_ok=True)
    shutil.copytree(directory / "data", directory / "corrupt", dirs_exist_ok=True)
    (directory / "corrupt/train/blue/truncated.jpg").write_bytes(b"\xff\xd8 truncated")
    expected_files = read_file_contents(directory / "run")
    result = workspace.run_command("train", *workspace.options, "--out", "run", *arguments)
    assert result.returncode == 2
    assert cause in result.stderr
    assert "Traceback" not in result.stderr
    assert result.stderr.count("\n") < 6
    assert read_file_contents(directory / "run") == expected_files


@pytest.mark.parametrize("xp", [np, jnp])
def test_a_failed_allocation_gives_one_message(xp, monkeypatch, capsys):
    monkeypatch.setattr(cli, "app", lambda: np.asarray(xp.ones((2**25, 2**25), np.uint8)))
    assert cli.run_app() == 2
    assert capsys.readouterr().err.startswith("flaxtune: Out of memory.")


def test_the_cli_module_imports_no_slow_library():
    script = "import sys, flaxtune.cli; sys.exit(bool({'jax', 'numpy', 'pydantic'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_help_lists_the_commands():
    assert "lr-find" in run_cli("-h").stdout


def test_version_prints_the_package_version():
    assert importlib.metadata.version("flaxtune") in run_cli("--version").stdout
