"""The options of the command line, run in this process."""

import csv
import inspect
import sys

import pytest

import flaxtune as ft
from flaxtune import cli
from tests.helpers.toy_runs import STORED_RUNS_DIRECTORY

STORED_RUN = STORED_RUNS_DIRECTORY / "format3/resnet"


@pytest.fixture
def run_command(monkeypatch):
    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["flaxtune", *map(str, arguments)])
        return cli.run_app()

    return run_command


@pytest.mark.parametrize(("command", "function_name"), [("train", "fine_tune"), ("lr-find", "lr_find")])
def test_lr_and_batch_size_are_passed_to_the_python_function(
    command, function_name, run_command, monkeypatch
):
    received = {}
    monkeypatch.setattr(ft, function_name, received.update)
    assert run_command(command, "--data", "photos", "--lr", "1e-3", "--batch-size", "64") == 0
    assert received == {"data": "photos", "lr": 0.001, "batch_size": 64, "config": None}


def test_help_does_not_truncate_command_summaries(run_command, capsys):
    assert run_command("--help") == 0
    text = " ".join(capsys.readouterr().out.split())
    assert [command.help for command in cli.app.registered_commands if command.help not in text] == []


@pytest.mark.slow
def test_predict_writes_the_rows_of_standard_output_to_a_file(run_command, photos, tmp_path, capsys):
    assert run_command("predict", STORED_RUN, photos / "test") == 0
    expected = list(csv.reader(capsys.readouterr().out.splitlines()))
    assert run_command("predict", STORED_RUN, photos / "test", "--output", tmp_path / "new/rows.csv") == 0
    assert list(csv.reader((tmp_path / "new/rows.csv").read_text("utf-8-sig").splitlines())) == expected
    assert len(expected) == 10
    assert capsys.readouterr().out == ""


def test_predict_rejects_an_existing_output_file(run_command, photos, tmp_path, capsys):
    (tmp_path / "labels.csv").write_text("image,label\n")
    assert run_command("predict", STORED_RUN, photos / "test", "--output", tmp_path / "labels.csv") == 2
    assert "already exists" in capsys.readouterr().err
    assert (tmp_path / "labels.csv").read_text() == "image,label\n"


@pytest.mark.parametrize("function_name", ["fine_tune", "plan", "lr_find", "audit", "compare"])
def test_the_entry_points_share_their_positional_parameters(function_name):
    parameters = inspect.signature(getattr(ft, function_name)).parameters.values()
    positional = [
        parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD
    ]
    assert positional == ["data", "model", "out"]
