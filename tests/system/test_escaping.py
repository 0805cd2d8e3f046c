import json
import re
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

import flaxtune as ft
from flaxtune import cli
from flaxtune.comparison.report import write_comparison_report
from flaxtune.system.console import Console
from flaxtune.system.escaping import escape_control_characters
from flaxtune.system.text_table import format_table
from flaxtune.tasks.classification import Classification
from flaxtune.tasks.metrics.classification import ACCURACY
from tests.helpers.reports import get_plot_texts, make_epoch_record, make_grid_rows, render_run_page

NAMES = [("\x1b[31m\x00", r"\x1b[31m\x00"), ("\udce9\uffff", r"\udce9\uffff"), ("\n\r\x9b", r"\n\r\x9b")]
CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\uffff]")


def test_escaped_text_is_valid_xml_and_printable_characters_are_unchanged():
    all_characters = "".join(map(chr, range(sys.maxunicode + 1)))
    escaped = escape_control_characters(re.sub("[<&]", "", all_characters))
    assert ElementTree.fromstring(f"<a>{escaped}</a>".encode()).text == escaped
    assert escape_control_characters(printable := "grün 猫 a\\b 👩\u200d🔬") == printable


@pytest.mark.parametrize(("name", "escaped"), NAMES)
def test_a_run_report_and_its_plots_escape_names(tmp_path, name, escaped):
    page = render_run_page(tmp_path, [f"a{name}", "b"], [make_epoch_record(0), make_epoch_record(1)], name)
    assert not CONTROL_CHARACTER.search(page.source)
    assert all(kind + escaped in page.text for kind in ("data", "model", "group", "note", "file"))
    assert f"a{escaped}" in get_plot_texts(tmp_path, "confusion")
    assert f"group{escaped}" in get_plot_texts(tmp_path, "groups")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "escaped"), NAMES)
def test_a_comparison_report_and_its_plots_escape_names(tmp_path, name, escaped):
    page = write_comparison_report(tmp_path, *make_grid_rows(name), ACCURACY).read_bytes().decode()
    assert not CONTROL_CHARACTER.search(page) and f"data{escaped}" in page
    assert escaped in get_plot_texts(tmp_path, "1-progress") and escaped in get_plot_texts(tmp_path, "1-cost")


def test_a_table_with_escaped_cells_stays_aligned():
    assert format_table([["a\x1b\n", "1"], ["b", "2"]]).split("\n") == [r"a\x1b\n  1", "b        2"]


def test_messages_and_progress_bars_escape_names(capsys, monkeypatch):
    Console().print_message("a\x1b[2J\udce9\nb")
    assert capsys.readouterr().err == "a\\x1b[2J\\udce9\nb\n"
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    console = Console(title="{a}\x9b")
    console.show_progress("b", 1, 2)
    console.close()
    assert r"{a}\x9bb" in capsys.readouterr().err


def test_an_error_message_escapes_names(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["flaxtune", "predict", "a\x1b[2J", "b"])
    assert cli.run_app() == 2
    assert r"a\x1b[2J does not exist" in capsys.readouterr().err


class RunWithControlCharacters:
    model_spec = SimpleNamespace(task=Classification(), inputs=ft.Inputs())

    def stream(self, *_, **__):
        return [("a.png", "b\x9b", 1.0)]

    def evaluate(self, _, **__):
        return {"classes": ["b\x9b\udce9"], "notes": []}


@pytest.mark.parametrize(("is_terminal", "label"), [(True, r"b\x9b"), (False, "b\x9b")])
def test_names_are_escaped_for_a_terminal_and_exact_for_a_pipe(capsys, monkeypatch, is_terminal, label):
    monkeypatch.setattr(ft, "load", lambda _: RunWithControlCharacters())
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    cli.predict_examples("run", ["a.png"])
    assert capsys.readouterr().out.endswith(f"a.png,{label},1.0\n")
    cli.evaluate_run("run", "data")
    printed = capsys.readouterr().out
    assert not CONTROL_CHARACTER.search(printed) and json.loads(printed)["classes"] == ["b\x9b\udce9"]
