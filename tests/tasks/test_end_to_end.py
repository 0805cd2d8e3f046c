"""Multi-label classification and regression, from a table through every command."""

import csv
import io
import json

import jax
import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import f1_score, r2_score

import flaxtune as ft
from tests.helpers.task_data import PRIMARY_METRICS, make_color_data
from tests.helpers.tiny_models import write_tiny_vit
from tests.helpers.toy_runs import (
    PHASES,
    SIZE,
    StagedToyModel,
    assert_close,
    drop_timings,
    load_last_weights,
    run_cli,
    to_leaf_bytes,
    train_toy_model,
)

pytestmark = pytest.mark.slow

TARGET_COLUMNS = {"multilabel": "red,green,blue", "regression": "mass,width,depth"}


@pytest.fixture(scope="module")
def table_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("table")
    images, targets = make_color_data(240, size=16)
    with open(directory / "t.csv", "w", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(["image", *",".join(TARGET_COLUMNS.values()).split(",")])
        for index, (image, indicators, values) in enumerate(zip(images, *targets.values(), strict=True)):
            Image.fromarray(image).save(directory / f"{index}.png")
            writer.writerow([f"{index}.png", *indicators, *values])
    return directory / "t.csv"


@pytest.fixture(scope="module", params=TARGET_COLUMNS)
def task_name(request):
    return request.param


@pytest.fixture(scope="module")
def run(task_name, table_file, tmp_path_factory):
    directory = tmp_path_factory.mktemp(task_name)
    settings = {"target": TARGET_COLUMNS[task_name], "image_size": "16x24", "epochs": 1, "quiet": True}
    return ft.fine_tune(table_file, write_tiny_vit(directory / "vit"), directory / "run", **settings)


@pytest.fixture
def toy_settings(task_name):
    images, targets = make_color_data(70)
    return {"data": (images, targets[task_name]), "task": task_name}


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_run_learns_the_inferred_task(run, task_name):
    assert run.summary["task"] == task_name
    assert run.summary["test"][PRIMARY_METRICS[task_name]] > 0.75


def test_summary_metrics_match_the_predict_command(run, task_name, table_file):
    test_summary = run.summary["test"]
    split_rows = parse_csv((run.folder / "splits.csv").read_text())
    test_names = [row["image"] for row in split_rows if row["split"] == "test"]
    test_paths = [str(table_file.parent / name) for name in test_names]
    table_rows = {row["image"]: row for row in parse_csv(table_file.read_text())}
    targets = [[float(table_rows[name][column]) for column in run.classes] for name in test_names]
    output_rows = parse_csv(run_cli("predict", run.folder, table_file).stdout)
    assert len({row["path"] for row in output_rows}) == 240
    if task_name == "multilabel":
        predicted_pairs = {(row["path"], row["label"]) for row in output_rows}
        predictions = [[(path, label) in predicted_pairs for label in run.classes] for path in test_paths]
        assert test_summary["macro_f1"] == pytest.approx(f1_score(targets, predictions, average="macro"))
        assert any(row["label"] == "" for row in output_rows)
    else:
        values = {(row["path"], row["target"]): float(row["value"]) for row in output_rows}
        predictions = [[values[path, target] for target in run.classes] for path in test_paths]
        assert test_summary["r2"] == pytest.approx(r2_score(targets, predictions), abs=1e-4)


def test_evaluating_splits_csv_reproduces_the_test_metric(run, task_name):
    metric = PRIMARY_METRICS[task_name]
    expected = run.summary["test"][metric]
    assert run.evaluate(run.folder / "splits.csv")[metric] == pytest.approx(expected, abs=1e-5)


def test_evaluating_the_training_table_uses_only_the_test_split(run, table_file):
    assert run.evaluate(table_file)["examples"] == run.summary["test"]["examples"]


def test_report_has_the_sections_of_its_task(run, task_name):
    page = (run.folder / "report.html").read_text()
    expected_texts = {
        "multilabel": ["Per-label metrics", "precision", "recall"],
        "regression": ["Predicted vs. true", "Largest errors"],
    }
    assert all(text in page for text in expected_texts[task_name])
    assert "Confusion" not in page


def test_timm_export_matches_the_run(run, tmp_path):
    run.export(tmp_path, "timm")
    model, pretrained_config = ft.load_pretrained(tmp_path)
    images = np.random.default_rng(0).integers(0, 256, (3, 16, 24, 3), np.uint8)
    outputs = model(((images / 255 - pretrained_config.mean) / pretrained_config.std).astype(np.float32))
    config = json.loads((tmp_path / "config.json").read_text())
    if config["task"] == "multilabel":
        outputs = jax.nn.sigmoid(outputs)
        assert config["thresholds"] == [row["threshold"] for row in run.summary["test"]["per_tag"].values()]
    assert_close(np.asarray(outputs), run.outputs(images))


def test_warm_start_keeps_the_outputs_that_its_data_lacks(run, task_name, tmp_path):
    images, targets = make_color_data(60, seed=1, size=16)
    data = (images, targets[task_name][:, :2])
    child_run = ft.fine_tune(data, run, tmp_path, task=task_name, target=run.classes[:2], quiet=True)
    assert child_run.classes == run.classes and child_run.history[0]["phase"] is None
    assert_close(child_run.outputs(images)[:, 2], run.outputs(images)[:, 2])
    images, targets = make_color_data(80, seed=2, size=16)
    scores = child_run.evaluate((images, targets[task_name]), target=run.classes)
    assert scores[PRIMARY_METRICS[task_name]] > 0.75


def test_resumed_run_equals_an_uninterrupted_run(task_name, toy_settings, tmp_path):
    def interrupt_run(record):
        raise KeyboardInterrupt

    until = {"metric": PRIMARY_METRICS[task_name], "patience": 1}
    settings = toy_settings | {"schedule": [*PHASES[:2], {"rates": {"head": 0}, "epochs": 5, "until": until}]}
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train_toy_model(tmp_path / "resumed", on_epoch=interrupt_run, cache=False, **settings)
    images, _ = settings["data"]
    assert ft.load(tmp_path / "resumed", StagedToyModel()).outputs(images).shape == (70, 3)
    resumed = train_toy_model(tmp_path / "resumed", **settings)
    expected = train_toy_model(tmp_path / "uninterrupted", **settings)
    assert drop_timings(resumed.history) == drop_timings(expected.history) and len(expected.history) == 5
    assert to_leaf_bytes(load_last_weights(resumed.folder)) == to_leaf_bytes(
        load_last_weights(expected.folder)
    )


def test_plan_estimates_the_cost(toy_settings, tmp_path):
    assert "FLOPs per step" in train_toy_model(tmp_path, run=ft.plan, **toy_settings)


def test_lr_find_suggests_a_learning_rate(toy_settings, tmp_path):
    assert train_toy_model(tmp_path, run=ft.lr_find, **toy_settings).suggested


def test_compare_uses_the_primary_metric(task_name, toy_settings, tmp_path):
    grid = {"schedules": "linear_probe,full", "seeds": 1, "epochs": 1, "compare.rate_factors": [1, 10]}
    comparison = ft.compare(
        model=StagedToyModel(), image_size=SIZE, out=tmp_path / "grid", quiet=True, **grid, **toy_settings
    )
    metric = PRIMARY_METRICS[task_name]
    assert comparison.metric.name == metric
    assert all(row[f"test_{metric}"] for row in comparison.rows)
