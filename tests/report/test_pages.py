"""The HTML reports of a run and of a comparison."""

import re

import numpy as np
import pytest

from flaxtune.comparison.report import write_comparison_report
from flaxtune.tasks.metrics.classification import ACCURACY
from flaxtune.tasks.metrics.metric import LOSS
from tests.helpers.reports import (
    MARKUP_TEXT,
    ParsedPage,
    get_plot_texts,
    make_epoch_record,
    make_grid_rows,
    render_run_page,
    sample_logits,
)

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """A directory with a run report whose user-provided names all contain markup."""
    directory = tmp_path_factory.mktemp("run")
    classes = [f"{index}{MARKUP_TEXT}" for index in range(3)]
    render_run_page(directory, classes, [make_epoch_record(epoch) for epoch in range(3)], MARKUP_TEXT)
    return directory


@pytest.fixture(scope="module")
def comparison_directory(tmp_path_factory):
    """A directory with a comparison report whose user-provided names contain markup."""
    directory = tmp_path_factory.mktemp("comparison")
    write_comparison_report(directory, *make_grid_rows(MARKUP_TEXT), ACCURACY)
    return directory


def test_run_report_escapes_user_text(run_directory):
    page = ParsedPage(run_directory / "report.html")
    assert "x" not in page.element_names and "<x" not in page.source
    for prefix in ["data", "model", "group", "note", "file", "0", "1", "2"]:
        assert prefix + MARKUP_TEXT in page.text
    assert ("alt", f"file{MARKUP_TEXT}") in page.attributes


def test_run_plots_escape_user_text(run_directory):
    assert get_plot_texts(run_directory, "confusion").count(f"0{MARKUP_TEXT}") == 2
    assert f"group{MARKUP_TEXT}" in get_plot_texts(run_directory, "groups")


def test_learning_curves_mark_phase_boundaries(run_directory):
    assert "new phase" in get_plot_texts(run_directory, "curves")


def test_run_report_loads_no_external_resource(run_directory):
    page = ParsedPage(run_directory / "report.html")
    assert all(url.startswith(("#", "data:image/jpeg")) for url in page.list_urls())
    assert not page.element_names & {"script", "link", "iframe"} and "@import" not in page.source


@pytest.mark.parametrize(
    "term", ["confusion matrix", "confidence interval", "learning rate", "baseline", "calibration"]
)
def test_run_report_uses_standard_terms(run_directory, term):
    assert term in ParsedPage(run_directory / "report.html").text.lower()


def test_run_report_explains_its_metrics(tmp_path):
    history = [make_epoch_record(1, 1.0, 0.5), make_epoch_record(2, 0.5, 0.9)]
    page = render_run_page(tmp_path, list("abc"), history)
    logits, labels = sample_logits(3)
    assert f"{np.mean(logits.argmax(1) == labels):.1%} test accuracy" in page.text
    assert "Validation macro F1 selected the checkpoint" in page.text
    assert "rose from 0.500 at epoch 1 to 0.900 at epoch 2" in page.text
    assert "top-5" not in page.text


@pytest.mark.parametrize("class_count", [2, 81, 1000])
def test_run_report_with_only_a_head_fit_and_no_test_split(tmp_path, class_count):
    classes = [f"c{index}" for index in range(class_count)]
    page = render_run_page(tmp_path, classes, [make_epoch_record(0, None)], test=None)
    assert "There is no test data" in page.text
    assert "of the classes, so its macro averages cover the other" in page.text
    assert "None" not in page.text and "nan" not in page.text.split()
    assert len(page.source) < 400_000
    plotted_classes = {text for text in get_plot_texts(tmp_path, "confusion") if re.fullmatch(r"c\d+", text)}
    assert len(plotted_classes) == (class_count if class_count < 1000 else 50)


def test_run_report_escapes_an_undecodable_file_name(tmp_path):
    assert r"filecaf\udce9" in render_run_page(tmp_path, list("ab"), [make_epoch_record(1)], "caf\udce9").text


def test_comparison_report_escapes_user_text(comparison_directory):
    page = ParsedPage(comparison_directory / "report.html")
    assert "x" not in page.element_names and "<x" not in page.source
    assert f"data{MARKUP_TEXT}" in page.text and f"e{MARKUP_TEXT}" in page.text


def test_comparison_report_has_verdicts_run_counts_and_caveats(comparison_directory):
    page = ParsedPage(comparison_directory / "report.html")
    assert "within noise" in page.text and "2 done, 1 failed" in page.text
    assert "does not cover the sampling" in page.text


@pytest.mark.parametrize("name", ["1-progress", "1-cost", "2-progress", "2-cost"])
def test_comparison_plots_have_a_legend_and_axis_labels(comparison_directory, name):
    expected = {"full (naive)", MARKUP_TEXT, "validation accuracy", "seconds"}
    assert expected <= set(get_plot_texts(comparison_directory, name))


def test_comparison_report_links_only_to_its_runs(comparison_directory):
    urls = ParsedPage(comparison_directory / "report.html").list_urls()
    assert all(url.startswith(("#", "./")) for url in urls)
    assert "./other/full/0/report.html" in urls


def test_comparison_report_without_completed_runs(tmp_path):
    rows = [{"data": "d", "fold": 1, "schedule": "full", "seed": 0, "status": "pending", "run": "a"}]
    assert "1 pending" in ParsedPage(write_comparison_report(tmp_path, rows, {}, LOSS)).text
