"""Selecting the best checkpoint."""

import pytest

import flaxtune as ft
from flaxtune.storage.progress import TrainingProgress, format_checkpoint_name
from flaxtune.tasks.metrics.metric import LOSS
from tests.helpers.toy_runs import PHASES, drop_timings, make_image_arrays, make_toy_data, train_toy_model


def compute_error_rate(outputs, labels):
    return (outputs.argmax(1) != labels).astype("float32")


@pytest.mark.slow
@pytest.mark.parametrize(("metric", "find_best"), [("loss", min), ("roc_auc", max)])
def test_the_best_checkpoint_depends_only_on_validation_data(tmp_path, metric, find_best):
    phases = [PHASES[0], {"rates": {"head": 2.0}, "epochs": 2}]
    settings = {"schedule": phases, "select": metric, "calibrate": False}
    run = train_toy_model(tmp_path / "a", **settings)
    other_data = make_toy_data() | {"test": make_image_arrays(9, seed=7)}
    other_run = train_toy_model(tmp_path / "b", data=other_data, **settings)
    best_value = find_best(record[f"val_{metric}"] for record in run.history)
    assert run.summary["val"][metric] == pytest.approx(best_value, rel=1e-5)
    assert run.summary["selected"] == other_run.summary["selected"]
    assert drop_timings(run.history) == drop_timings(other_run.history)
    assert run.summary["val"]["chose_the_checkpoint"]


def test_an_undefined_metric_value_is_never_the_best():
    progress = TrainingProgress(
        history=[{"val_loss": value, "val_roc_auc": value} for value in (0.5, 0.3, None, 0.4)]
    )
    names = [format_checkpoint_name(count) for count in range(1, 5)]
    assert progress.find_best_checkpoint(LOSS, names)[0] == names[1]
    assert progress.find_best_checkpoint(ft.Metric("roc_auc"), names)[0] == names[0]


@pytest.mark.parametrize(
    "settings",
    [{"select": "mae"}, {"schedule": [PHASES[2] | {"until": {"metric": "mae"}}]}],
    ids=["select", "until"],
)
def test_maximizing_a_custom_error_metric_is_rejected(tmp_path, settings):
    with pytest.raises(ft.InputError, match=r"Metric\('mae', function, lower_is_better=True\)"):
        train_toy_model(tmp_path / "run", metrics={"mae": compute_error_rate}, **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_custom_error_metric_that_is_lower_is_better_is_minimized(tmp_path):
    metrics = [ft.Metric("mae", compute_error_rate, lower_is_better=True)]
    phases = [PHASES[0], {"rates": {"head": 2.0}, "epochs": 2}]
    run = train_toy_model(tmp_path, metrics=metrics, select="mae", schedule=phases)
    assert run.summary["val"]["mae"] == pytest.approx(min(record["val_mae"] for record in run.history))
