"""`compare`: grids of schedules and seeds, learning rate searches, shards and failures."""

import pytest

import flaxtune as ft
from flaxtune.comparison.grid import list_grid_entries
from flaxtune.config.schema import parse_config
from tests.helpers.toy_runs import (
    SIZE,
    StagedToyModel,
    drop_timings,
    load_last_weights,
    make_toy_data,
    read_csv_rows,
    read_file_contents,
    to_leaf_bytes,
    train_toy_model,
)

SCHEDULES = ["full", "default"]
DEFAULT_SETTINGS = {
    "schedules": SCHEDULES,
    "seeds": 2,
    "epochs": 2,
    "batch_size": 8,
    "image_size": SIZE,
    "compare.rate_factors": [1, 10],
    "compare.further_rates": 0,
    "quiet": True,
}
NO_SEARCH = {"seeds": 1, "compare.rate_factors": [1]}


def run_comparison(output_directory, **settings):
    return ft.compare(make_toy_data(), StagedToyModel(), output_directory, **DEFAULT_SETTINGS | settings)


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    return run_comparison(tmp_path_factory.mktemp("grid"))


@pytest.mark.slow
def test_each_schedule_and_seed_has_a_row_with_its_costs(comparison):
    rows = read_csv_rows(comparison.folder / "results.csv")
    expected = [(schedule, seed, "12") for schedule in SCHEDULES for seed in "01"]
    assert [(row["schedule"], row["seed"], row["steps"]) for row in rows] == expected
    for row in rows:
        assert all(float(row[key]) > 0 for key in ("seconds", "flops", "peak_memory", "trainable_parameters"))


@pytest.mark.slow
def test_each_row_has_the_learning_rate_with_the_best_validation_score(comparison):
    all_trials = read_csv_rows(comparison.folder / "search.csv")
    for row in read_csv_rows(comparison.folder / "results.csv"):
        trials = [trial for trial in all_trials if trial["schedule"] == row["schedule"]]
        best = max(trials, key=lambda trial: (float(trial["val_accuracy"]), -float(trial["val_loss"])))
        assert len(trials) == 2
        assert row["lr"] == best["lr"]


@pytest.mark.slow
def test_a_comparison_has_a_summary_table_and_a_report(comparison):
    assert "two runs: cannot tell" in str(comparison)
    assert "default" in (comparison.folder / "report.html").read_text()
    assert "<iframe" in comparison._repr_html_()


@pytest.mark.slow
def test_a_grid_run_equals_the_same_standalone_run_including_its_cost(comparison, tmp_path):
    actual = ft.load(comparison.folder / "python-dict/default/rate-x10/seed-0")
    expected = train_toy_model(tmp_path, schedule="default", epochs=2, rate_factor=10)
    assert drop_timings(actual.history) == drop_timings(expected.history)
    assert to_leaf_bytes(load_last_weights(actual.folder)) == to_leaf_bytes(load_last_weights(tmp_path))
    assert actual.summary["cost"] == pytest.approx(expected.summary["cost"], rel=0.02)


@pytest.mark.slow
def test_shards_combine_into_the_whole_grid_without_repeating_runs(comparison, tmp_path):
    statuses = [row["status"] for row in run_comparison(tmp_path, shard="2/2").rows]
    assert statuses == ["pending"] * 2 + ["done"] * 2
    expected_files = read_file_contents(tmp_path / "python-dict/default")
    rows = run_comparison(tmp_path, shard="1/2").rows
    assert drop_timings(rows) == drop_timings(comparison.rows)
    assert run_comparison(tmp_path).rows == rows
    assert read_file_contents(tmp_path / "python-dict/default") == expected_files


@pytest.mark.slow
def test_a_grid_rejects_a_schedule_with_other_shared_settings(comparison):
    with pytest.raises(ft.InputError, match="batch_size: was 8"):
        run_comparison(comparison.folder, batch_size=4, schedules=["surgical"])


@pytest.mark.slow
def test_a_failed_run_is_reported_and_does_not_stop_the_grid(tmp_path):
    schedules = {"diverging": [{"rates": {"head": 1e9}, "epochs": 2}], "=stable": ft.presets.full(["head"])}
    result = run_comparison(tmp_path, schedules=schedules, **NO_SEARCH)
    assert [row["status"] for row in result.rows] == ["failed", "done"]
    assert result.failed
    failed_row, finished_row = read_csv_rows(tmp_path / "results.csv")
    assert "diverged" in failed_row["error"]
    assert finished_row["schedule"] == "'=stable"
    assert "1 failed" in str(result)


def test_a_grid_spans_data_sets_folds_and_learning_rates():
    grid = {"data": {"a": {"data": "parts"}, "b": {"data": "parts", "split.folds": 2}}, "rates": [0.1]}
    entries = list_grid_entries(parse_config(None, {"compare": grid}))
    expected = [("a", None, 0), ("b", 0, 0), ("b", 1, 1)]
    assert [(entry.data, entry.fold, entry.config.split.fold) for entry in entries[::2]] == expected
    for entry in entries:
        assert entry.config.epochs == 4
        assert list(map(entry.get_candidate_settings, entry.candidates)) == [{"lr": 0.1}]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shard": "0/2"}, "I/N"),
        ({"schedules": [{"preset": "surgical", "train": ["haed"]}]}, "no group 'haed'"),
        ({"schedules": "full,ful"}, "no schedule 'ful'"),
        ({"schedules": "full,full"}, "More than one"),
    ],
)
def test_an_invalid_grid_is_rejected_before_anything_is_written(tmp_path, settings, message):
    with pytest.raises(ft.InputError, match=message):
        run_comparison(tmp_path / "grid", **settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_runs_flops_do_not_depend_on_the_order_of_the_schedules(tmp_path):
    def count_flops(schedules):
        rows = run_comparison(tmp_path / schedules, schedules=schedules, **NO_SEARCH).rows
        return {row["schedule"]: row["flops"] for row in rows}

    assert count_flops("default,linear_probe") == count_flops("linear_probe,default")


@pytest.mark.slow
def test_a_search_extends_while_its_boundary_is_best_and_reports_ending_there(tmp_path):
    settings = {"schedules": "linear_probe,quick", "seeds": 1, "select": "loss"}
    settings |= {"compare.rate_factors": [0.01, 0.1], "compare.further_rates": 1}
    steps = []
    limited = run_comparison(tmp_path, on_step=steps.append, **settings)
    assert [row["lr"] for row in read_csv_rows(tmp_path / "search.csv")] == [
        "1e-05",
        "0.0001",
        "0.001",
        "0.0",
    ]
    assert "edge of its range for linear_probe" in " ".join(str(limited).split())
    assert len(steps) == 3 * 12
    assert steps[-1]["run"].endswith("linear_probe/rate-x1/seed-0")

    extended = run_comparison(tmp_path, **settings | {"compare.further_rates": 8})
    *learning_rates, _ = (float(row["lr"] or "inf") for row in read_csv_rows(tmp_path / "search.csv"))
    assert extended.rows[0]["lr"] == learning_rates[-2] > 0.001
    assert "edge" not in str(extended)
