"""A run of an earlier format resumes with its recorded splits, and only on its own data and settings."""

import json
import os
import shutil
from pathlib import Path

import pytest

import flaxtune as ft

FORMAT3_DIRECTORY = Path(__file__).parent / "format3"


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    """Copy the stopped text run to the working directory, and return the arguments that resume it."""
    for name in ("data", "models/roberta", "stopped_text"):
        shutil.copytree(FORMAT3_DIRECTORY / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    expected = json.loads(Path("stopped_text/expected.json").read_bytes())
    return expected["arguments"] | {"out": "stopped_text/run", "quiet": True}


def drop_last_row(table, modified_seconds_after_run):
    lines = Path(table).read_text().splitlines(keepends=True)
    Path(table).write_text("".join(lines[:-1]))
    modified_time = os.stat("stopped_text/run/splits.csv").st_mtime + modified_seconds_after_run
    os.utime(table, (modified_time, modified_time))


def test_other_split_settings_are_rejected(arguments):
    with pytest.raises(ft.InputError, match=r"split\.val"):
        ft.fine_tune(**arguments | {"split": {"val": 0.3}})


def test_a_table_that_was_edited_after_the_run_started_is_rejected(arguments):
    drop_last_row(arguments["data"], modified_seconds_after_run=60)
    with pytest.raises(ft.InputError, match="labels and splits"):
        ft.fine_tune(**arguments)


@pytest.mark.slow
def test_an_unedited_table_that_now_parses_differently_resumes_on_the_recorded_examples(arguments):
    drop_last_row(arguments["data"], modified_seconds_after_run=-60)
    steps = []
    ft.fine_tune(**arguments, on_step=steps.append)
    expected = json.loads(Path("stopped_text/expected.json").read_bytes())["remaining_steps"]
    assert [step["loss"] for step in steps] == pytest.approx([step["loss"] for step in expected], abs=1e-3)
