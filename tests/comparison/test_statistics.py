from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from flaxtune.comparison import statistics
from flaxtune.comparison.report import write_comparison_report
from flaxtune.report import plots
from flaxtune.tasks.metrics.classification import ACCURACY
from flaxtune.tasks.metrics.metric import LOSS

summarize_rows = partial(statistics.summarize_schedules, metric=ACCURACY)
list_notes = partial(statistics.list_summary_notes, metric=ACCURACY)
build_table = partial(statistics.build_summary_table, metric=ACCURACY)


def make_rows(schedule, scores, key="test_accuracy", **changes):
    """Return a row per seed. A status string instead of a score gives an unfinished run."""
    base = {"data": "d", "fold": None, "schedule": schedule, **changes}
    return [
        {**base, "seed": seed, "status": score}
        if isinstance(score, str)
        else {**base, "seed": seed, "status": "done", "lr": 1e-3, "seconds": 10 + seed, key: score}
        for seed, score in enumerate(scores)
    ]


def approx_interval(estimate):
    return pytest.approx([estimate.mean - estimate.margin, estimate.mean + estimate.margin])


@pytest.mark.parametrize("seeds", [3, 4, 10])
@pytest.mark.parametrize("improvement", [-0.05, 0.0, 0.004, 0.05])
def test_intervals_and_verdicts_match_scipy(seeds, improvement):
    rng = np.random.default_rng(seeds)
    first = rng.normal(0.8, 0.03, seeds)
    second = first + rng.normal(improvement, 0.005, seeds)
    baseline, other = summarize_rows(make_rows("z", first) + make_rows("a", second)[::-1])
    paired = stats.ttest_rel(second, first)
    assert (baseline.schedule, baseline.verdict, baseline.difference) == ("z", "baseline", None)
    assert list(stats.ttest_1samp(second, 0).confidence_interval()) == approx_interval(other.score)
    assert list(paired.confidence_interval()) == approx_interval(other.difference)
    assert other.verdict == (
        "within noise" if paired.pvalue > 0.05 else "better" if improvement > 0 else "worse"
    )


def test_pairs_need_the_same_seed_and_fold():
    rows = make_rows("a", [0.5, "failed"], fold=0) + make_rows("a", [0.7, 0.8], fold=1)
    rows += make_rows("b", [0.71, 0.83], fold=1) + make_rows("b", [0.52, 0.99], fold=0)
    other = summarize_rows(rows)[1]
    expected = stats.ttest_rel([0.52, 0.71, 0.83], [0.5, 0.7, 0.8])
    assert list(expected.confidence_interval()) == approx_interval(other.difference)
    assert (other.score.run_count, other.difference.run_count) == (4, 3)
    assert any("Folds share" in note for note in list_notes(rows))


def test_lower_loss_is_better():
    rows = make_rows("a", [0.5, 0.6, 0.7], "test_loss") + make_rows("b", [0.3, 0.41, 0.5], "test_loss")
    assert summarize_rows(rows, metric=LOSS)[1].verdict == "better"


def test_equal_schedules_are_within_noise():
    assert summarize_rows(make_rows("a", [0.9] * 3) + make_rows("b", [0.9] * 3))[1].verdict == "within noise"


def test_one_seed_gives_no_verdict():
    rows = make_rows("a", [0.5]) + make_rows("b", [0.9])
    assert build_table(rows)[1][1][:4] == ["b", "90.00%", "+40.00%", "one run: cannot tell"]
    assert any("no interval" in note for note in list_notes(rows))


def test_two_seeds_show_both_values_and_give_no_verdict():
    rows = make_rows("a", [0.09, 0.81]) + make_rows("b", [0.19, 0.92])
    first, second = build_table(rows)[1]
    assert first[1] == "45.00% (9.00% and 81.00%)"
    assert second[2:4] == ["+10.50% (+10.00% and +11.00%)", "two runs: cannot tell"]
    notes = " ".join(list_notes(rows))
    assert "no useful interval" in notes and "±" not in notes


def test_an_interval_is_clipped_to_the_metrics_range():
    rows = (
        make_rows("a", [0.9, 0.99, 0.99])
        + make_rows("b", [0.0, 0.0, 0.9])
        + make_rows("c", [0.84, 0.85, 0.86])
    )
    first, second, third = build_table(rows)[1]
    assert (first[1], third[1]) == ("96.00% (83.09% to 100.00%)", "85.00% ± 2.48%")
    assert second[1:4] == ["30.00% (0.00% to 100.00%)", "-66.00% (-100.00% to +57.13%)", "within noise"]
    assert any("is clipped" in note for note in list_notes(rows))
    assert (
        build_table(make_rows("a", [1, 2, 3], "test_loss"), metric=LOSS)[1][0][1]
        == "2.0000 (0.0000 to 4.4841)"
    )


@pytest.mark.slow
@given(st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1)), min_size=1, max_size=6))
def test_no_interval_exceeds_the_metrics_range(pairs):
    first, second = zip(*pairs, strict=True)
    other = summarize_rows(make_rows("a", first) + make_rows("b", second))[1]
    assert 0 <= other.score.low <= other.score.high <= 1
    assert -1 <= other.difference.low <= other.difference.high <= 1


@pytest.mark.parametrize("scores", [[1.0], [0.0, 1.0], [0.1, 0.9, 1.0]])
def test_no_plot_exceeds_the_metrics_range(scores, tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(plots, "to_svg", lambda figure: figures.append(figure) or "<svg/>")
    history = [
        {"epoch": index, "seconds": index, "val_accuracy": score} for index, score in enumerate(scores)
    ]
    write_comparison_report(tmp_path, make_rows("a", scores, run="r"), {"r": history}, ACCURACY)
    assert len(figures) == 2
    for axes in (axes for figure in figures for axes in figure.axes):
        y_values = [*axes.get_ylim(), *(y for line in axes.lines for y in line.get_ydata())]
        assert min(y_values) >= 0 and max(y_values) <= 1


def test_unfinished_runs_are_counted_and_not_averaged():
    rows = make_rows("a", ["failed", "pending"]) + make_rows("b", [0.8, 0.9, "failed", None])
    header, lines = build_table(rows)
    first, second = (dict(zip(header, line, strict=True)) for line in lines)
    assert (first["test accuracy"], first["verdict"]) == ("-", "no result")
    assert first["runs"] == "1 failed, 1 pending"
    assert second["test accuracy"] == "85.00% (80.00% and 90.00%)"
    assert (second["runs"], second["verdict"]) == ("2 done, 1 failed, 1 unscored", "nothing to pair with")


def test_each_data_set_has_a_separate_baseline_and_names_its_split():
    test_rows = make_rows("a", [0.9, 0.8], val_accuracy=0.1)
    validation_rows = make_rows("b", [0.6, 0.7], "val_accuracy", data="e")
    header, lines = build_table(test_rows + validation_rows)
    assert header[:4] == ["data", "schedule", "split", "accuracy"]
    assert [line[:3] + line[5:6] for line in lines] == [
        ["d", "a", "test", "baseline"],
        ["e", "b", "validation", "baseline"],
    ]
    assert summarize_rows(test_rows)[0].score.mean == pytest.approx(0.85)
    assert build_table(validation_rows)[0][1] == "validation accuracy"
    assert "optimistic" in list_notes(validation_rows)[-1]
    assert not any("optimistic" in note for note in list_notes(test_rows))
