"""A failed write gives one error message and damages no earlier output."""

import json
import os
import resource
import shlex
import shutil
import subprocess
import sys

import pytest

from flaxtune.report.pages import save_plots
from flaxtune.report.plots import plot_range_test
from tests.helpers.toy_runs import (
    build_cli_command,
    get_subprocess_environment,
    read_file_contents,
    run_cli,
)

SCRIPT_PREAMBLE = """
import json, logging, pathlib, resource, sys, time
import numpy as np
from flaxtune.errors import InputError
from flaxtune.process import silence_abandoned_orbax_writes
from flaxtune.storage.checkpoints import Checkpoints
from flaxtune.storage.progress import TrainingProgress

def save_over_size_limit(array_count):
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    arrays = list(np.random.rand(array_count, 99999))
    try:
        Checkpoints(pathlib.Path(sys.argv[1])).save(TrainingProgress(), {"model": arrays})
    except InputError as error:
        print(error)
"""
REPEATED_FAILURE_SCRIPT = """
silence_abandoned_orbax_writes()
for _ in range(5):
    save_over_size_limit(int(sys.argv[2]))
time.sleep(0.3)
"""
GLOBAL_STATE_SCRIPT = """
def get_global_state():
    loggers = map(logging.getLogger, ["absl", "asyncio", "concurrent.futures"])
    return repr([sys.unraisablehook, *((logger.disabled, logger.filters) for logger in loggers)])

initial_state = get_global_state()
save_over_size_limit(40)
print(json.dumps([initial_state, get_global_state()]))
"""


@pytest.fixture(scope="module")
def train_arguments(photos, small_resnet):
    return ["--data", photos, "--model", small_resnet, "--epochs", 1]


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, train_arguments):
    directory = tmp_path_factory.mktemp("run")
    assert run_cli("train", *train_arguments, "--out", directory).returncode == 0
    return directory


def run_script(script, *arguments):
    command = [sys.executable, "-c", SCRIPT_PREAMBLE + script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=get_subprocess_environment())


def run_cli_in_shell(template, *arguments, **options):
    """Run the shell command `template`, in which `{}` stands for flaxtune with `arguments`."""
    script = template.format(shlex.join(build_cli_command(*arguments)))
    return subprocess.run(
        ["bash", "-c", script], stderr=subprocess.PIPE, text=True, env=get_subprocess_environment(), **options
    )


def assert_one_error_message(process, *expected_texts):
    assert process.returncode == 2
    assert "Traceback" not in process.stderr
    assert process.stderr.count("flaxtune: ") == 1
    assert all(text in process.stderr.splitlines()[-1] for text in expected_texts)


@pytest.mark.slow
@pytest.mark.parametrize("array_count", [1, 40])
def test_failed_orbax_write_gives_one_message_with_the_commands_hook(array_count, tmp_path):
    process = run_script(REPEATED_FAILURE_SCRIPT, tmp_path, array_count)
    assert process.stdout.count("File too large") == process.stdout.count("\n") == 5
    assert process.stderr == ""
    if array_count == 1:  # otherwise an abandoned write can still create a file
        assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_failed_orbax_write_leaves_no_global_hook(tmp_path):
    message, states = run_script(GLOBAL_STATE_SCRIPT, tmp_path).stdout.splitlines()
    assert "File too large" in message
    initial_state, final_state = json.loads(states)
    assert final_state == initial_state


@pytest.mark.slow
def test_train_names_the_checkpoint_that_it_cannot_write(train_arguments, tmp_path):
    process = run_cli_in_shell("ulimit -f 40; {}", "train", *train_arguments, "--out", tmp_path)
    assert_one_error_message(process, "checkpoint", "File too large")


@pytest.mark.slow
def test_failed_report_write_leaves_the_run_unfinished(run_directory, train_arguments, tmp_path):
    ignore = shutil.ignore_patterns("summary.*", "report.*")
    directory = shutil.copytree(run_directory, tmp_path / "run", ignore=ignore)
    (directory / "report.html").mkdir()
    assert_one_error_message(
        run_cli("train", *train_arguments, "--out", directory), f"{directory}/report.html"
    )
    assert not (directory / "summary.json").exists()


@pytest.mark.parametrize(
    "write_plot",
    [
        lambda file: save_plots(file.parents[1], {file.stem: "<svg/>" + " " * 2000}),
        lambda file: plot_range_test(file, [0.1, 1], [2, 1], None),
    ],
)
def test_failed_plot_write_names_the_file_and_keeps_its_previous_content(tmp_path, write_plot):
    file = tmp_path / "plots/a.svg"
    write_plot(file)
    original_contents = read_file_contents(tmp_path)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, hard_limit))
    try:
        with pytest.raises(OSError, match="File too large") as exception_info:
            write_plot(file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert exception_info.value.filename == str(file)
    assert read_file_contents(tmp_path) == original_contents


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "template", "cause"),
    [("predict", "{} > /dev/full", "No space left"), ("evaluate", "{} >&-", "Bad file descriptor")],
)
def test_unwritable_stdout_gives_one_message(run_directory, photos, command, template, cause):
    process = run_cli_in_shell(template, command, run_directory, photos)
    assert_one_error_message(process, "standard output", cause)


@pytest.mark.slow
def test_broken_pipe_gives_one_message(run_directory, photos):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    process = run_cli_in_shell("{}", "predict", run_directory, photos, "--top-k", 3, stdout=write_descriptor)
    os.close(write_descriptor)
    assert_one_error_message(process, "standard output", "Broken pipe")


def test_help_with_unwritable_stdout_fails():
    assert_one_error_message(run_cli_in_shell("{} > /dev/full", "--help"), "No space left")


@pytest.mark.slow
@pytest.mark.parametrize("template", ["{} 2>&-", "{} 2> /dev/full"])
def test_unwritable_stderr_keeps_the_exit_status(template, tmp_path):
    process = run_cli_in_shell(template, "plan", tmp_path / "missing.yaml", stdout=subprocess.PIPE)
    assert process.returncode == 2
    assert process.stdout == ""
