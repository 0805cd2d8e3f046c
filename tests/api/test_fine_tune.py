"""`fine_tune`, `plan` and `lr_find`, from their arguments to the run directory."""

import json
import shutil
import socket
import struct
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from PIL import Image
from sklearn.metrics import f1_score

import flaxtune as ft
from flaxtune.config.schema import parse_config
from flaxtune.execution.staged_model import split_module
from flaxtune.models.pretrained import load_pretrained
from tests.helpers.tiny_models import write_tiny_resnet, write_tiny_vit
from tests.helpers.toy_runs import (
    PHASES,
    SIZE,
    STORED_RUNS_DIRECTORY,
    StagedToyModel,
    ToyModel,
    assert_close,
    drop_timings,
    load_last_weights,
    make_image_arrays,
    make_toy_data,
    read_csv_rows,
    read_file_contents,
    record_step_weights,
    to_leaf_bytes,
    train_toy_model,
    write_photos,
)

LINEAR_PROBE = {"schedule": "linear_probe", "epochs": 1, "quiet": True}
NO_UPDATES = {"schedule": [{"rates": {"head": 0}, "epochs": 1}], "quiet": True}


@pytest.fixture(scope="module")
def run_and_final_weights(tmp_path_factory, photos, small_resnet):
    directory = tmp_path_factory.mktemp("run")
    with record_step_weights() as step_weights:
        run = ft.fine_tune(photos, small_resnet, directory, dropout=0.1, precision="f32", quiet=True)
    return run, step_weights[-1]


@pytest.fixture(scope="module")
def run(run_and_final_weights):
    return run_and_final_weights[0]


def read_test_predictions(run):
    """Return the test rows of predictions.csv, and their probabilities."""
    rows = [row for row in read_csv_rows(run.folder / "predictions.csv") if row["split"] == "test"]
    return rows, np.array([[float(row[f"p_{name}"]) for name in run.classes] for row in rows])


@pytest.mark.slow
def test_the_run_directory_is_complete(run):
    files = {"config.yaml", "splits.csv", "metrics.jsonl", "checkpoints", "predictions.csv", "report.html"}
    assert files <= {path.name for path in run.folder.iterdir()}
    summary = json.loads((run.folder / "summary.json").read_text())
    assert (summary["format"], summary["task"]) == (4, "classification")
    assert summary["classes"] == ["blue", "green", "red"]
    assert summary["seconds"] > 0


@pytest.mark.slow
def test_the_summary_agrees_with_the_written_predictions(run):
    rows, _ = read_test_predictions(run)
    expected = f1_score([row["label"] for row in rows], [row["predicted"] for row in rows], average="macro")
    assert run.summary["test"]["macro_f1"] == pytest.approx(expected)
    assert run.summary["test"]["accuracy"] > 0.6


@pytest.mark.slow
def test_predict_and_evaluate_agree_with_the_written_results(run, photos):
    rows, expected = read_test_predictions(run)
    assert_close(run.probabilities([photos / row["image"] for row in rows]), expected)
    assert run.evaluate(photos)["loss"] == pytest.approx(run.summary["test"]["loss"], rel=1e-4)


@pytest.mark.slow
def test_a_notebook_shows_the_report(run):
    assert "Confidence and calibration" in run._repr_html_()


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["stem", "layer1", "layer2"])
def test_frozen_pretrained_stages_are_unchanged(run_and_final_weights, small_resnet, stage):
    run, final_weights = run_and_final_weights
    initial_weights = split_module(load_pretrained(small_resnet)[0])[1]
    expected = to_leaf_bytes([tree[stage] for tree in initial_weights])
    for weights in final_weights, split_module(run.model)[1]:
        assert to_leaf_bytes([tree[stage] for tree in weights]) == expected


@pytest.mark.slow
def test_the_written_config_identifies_the_same_run_after_the_data_moves(run, tmp_path, photos):
    expected = read_file_contents(run.folder)
    moved = shutil.copytree(photos, tmp_path / "moved")
    assert ft.fine_tune(config=run.folder / "config.yaml", data=moved, quiet=True).summary == run.summary
    assert read_file_contents(run.folder) == expected


@pytest.mark.slow
def test_changed_settings_data_or_weights_are_rejected(run, tmp_path, photos):
    expected = read_file_contents(run.folder)
    changed_data = shutil.copytree(photos, tmp_path / "changed")
    Image.new("RGB", (32, 32)).save(changed_data / "train/red/0.png")
    changes = {
        "seed: was 0, now 1": {"seed": 1},
        "images, labels": {"data": changed_data},
        "starting weights": {"model": write_tiny_resnet(tmp_path / "other", seed=1)},
    }
    for message, change in changes.items():
        with pytest.raises(ft.InputError, match=message):
            ft.fine_tune(config=run.folder / "config.yaml", quiet=True, **change)
    assert read_file_contents(run.folder) == expected


@pytest.mark.slow
def test_changed_python_functions_are_rejected(tmp_path):
    def train_with(learning_rate, loss_scale):
        schedule = ft.Schedule([ft.Phase({"head": optax.linear_schedule(learning_rate, 0, 9)}, epochs=1)])
        return train_toy_model(tmp_path, schedule=schedule, loss=lambda z, y: loss_scale * (z**2).mean())

    assert train_with(0.1, 1).summary == train_with(0.1, 1).summary
    with pytest.raises(ft.InputError, match="rates"):
        train_with(0.2, 1)
    with pytest.raises(ft.InputError, match="own loss"):
        train_with(0.1, 2)


@pytest.mark.slow
@pytest.mark.parametrize("modify", [Path.unlink, lambda path: Image.new("RGB", (32, 32)).save(path)])
def test_an_image_that_changes_during_the_run_is_named_in_the_error(tmp_path, modify):
    data = write_photos(tmp_path / "data")
    settings = {"data": data, "budget": {"memory_gb": 0, "disk_gb": 0}}
    with pytest.raises(ft.InputError, match=r"train/red/0\.png"):
        train_toy_model(tmp_path / "run", on_epoch=lambda _: modify(data / "train/red/0.png"), **settings)
    write_photos(data)
    assert len(train_toy_model(tmp_path / "run", **settings).history) == 5


@pytest.mark.slow
def test_a_moved_run_works_without_its_data_its_model_or_a_network(tmp_path, monkeypatch, photos):
    data = shutil.copytree(photos, tmp_path / "data")
    model = write_tiny_vit(tmp_path / "vit")
    expected = ft.fine_tune(data, model, tmp_path / "run", quiet=True).probabilities(photos / "val")
    shutil.rmtree(data)
    shutil.rmtree(model)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
    run = ft.load(shutil.move(tmp_path / "run", tmp_path / "moved"))
    assert_close(run.probabilities(photos / "val"), expected)
    assert run.evaluate(photos)["examples"] == 9
    run.export(tmp_path / "export", "timm")
    exported, _ = load_pretrained(tmp_path / "export")
    assert to_leaf_bytes(nnx.state(exported.blocks)) == to_leaf_bytes(nnx.state(run.model.blocks))


@pytest.mark.slow
def test_export_never_overwrites_an_export(run, tmp_path):
    run.export(tmp_path, "timm")
    with pytest.raises(ft.InputError, match="already"):
        run.export(tmp_path, "timm")


@pytest.mark.slow
def test_predict_accepts_files_directories_and_arrays(run, photos):
    path = photos / "val/red/0.png"
    (expected,) = run.predict(path)
    image = Image.open(path)
    for inputs in (image, np.asarray(image), [str(path)], np.asarray(image)[None]):
        assert run.predict(inputs)[0][1:] == pytest.approx(expected[1:])
    assert len(run.predict([photos / "val", path])) == 10


@pytest.mark.slow
def test_top_k_lists_the_classes_by_probability(run, photos):
    path = photos / "val/red/0.png"
    ranked = run.predict(path, top_k=5)
    assert sum(row.probability for row in ranked) == pytest.approx(1)
    assert ranked[:1] == run.predict(path)


@pytest.mark.slow
def test_a_warm_start_keeps_the_parents_head_columns_and_splits(tmp_path, small_resnet):
    def read_splits(run):
        return {row["image"]: row["split"] for row in read_csv_rows(run.folder / "splits.csv")}

    data = write_photos(tmp_path / "data", ("red", "green"), [("", 40)])
    parent = ft.fine_tune(data, small_resnet, tmp_path / "parent", **LINEAR_PROBE)
    write_photos(tmp_path / "more", ("x", "y", "blue"), [("", 3), ("", 60)])
    shutil.move(tmp_path / "more/blue", data)
    child = ft.fine_tune(data, parent.folder, tmp_path / "child", split={"val": 0.4}, **NO_UPDATES)
    assert child.classes == ("blue", "green", "red")
    np.testing.assert_array_equal(child.model.head.kernel[...][:, 1:], parent.model.head.kernel[...])
    assert read_splits(parent).items() < read_splits(child).items()


@pytest.mark.slow
def test_custom_labels_and_loss_train_only_the_labeled_group(tmp_path):
    def compute_squared_error(logits, labels):
        return ((logits - jax.nn.one_hot(labels, 3)) ** 2).sum(-1)

    settings = {
        "labels": ft.by_path({"norms": "*/norm", "rest": "**"}),
        "loss": compute_squared_error,
        "schedule": ft.Schedule([ft.Phase({"norms": 0.0}, epochs=1), ft.Phase({"norms": 0.1}, epochs=1)]),
        "batch_norm": "fixed",
        "augment": {"flip": False},
    }
    with record_step_weights() as step_weights:
        run = train_toy_model(tmp_path, ToyModel(), **settings)
    model = ToyModel()
    model.eval()
    images, labels = make_toy_data()["train"]
    expected_loss = float(compute_squared_error(model(images / 255), labels).mean())
    assert run.history[0]["train_loss"] == pytest.approx(expected_loss, 1e-5)
    initial_head = to_leaf_bytes(nnx.state(model.head))
    assert to_leaf_bytes(step_weights[-1].params["head"]) == initial_head
    assert to_leaf_bytes(load_last_weights(tmp_path).params["head"]) == initial_head
    expected = jax.nn.softmax(run.calibration.apply(run.model(images / 255)))
    assert_close(ft.load(tmp_path, ToyModel(seed=5)).probabilities(images), expected)
    with pytest.raises(ft.InputError, match="a custom module"):
        ft.load(tmp_path).predict(images)


@pytest.mark.slow
def test_the_default_schedule_works_without_stages(tmp_path):
    run = train_toy_model(tmp_path, ToyModel(), schedule="default")
    assert [list(record["rates"]) for record in run.history[:2]] == [["head"], ["middle", "head"]]


@pytest.mark.slow
def test_fitting_a_head_requires_stages(tmp_path):
    with pytest.raises(ft.InputError, match="the whole last stage"):
        train_toy_model(tmp_path, ToyModel(), schedule=PHASES)


class ModelWithStageList(nnx.Module):
    def __init__(self):
        toy_model = ToyModel()
        self.stages = nnx.List([toy_model.first, toy_model.middle])
        self.head = toy_model.head

    def __call__(self, x):
        return self.head(self.stages[1](self.stages[0](x)))


@pytest.mark.slow
def test_an_attribute_named_stages_may_hold_modules(tmp_path):
    run = train_toy_model(tmp_path, ModelWithStageList(), schedule="full", epochs=1)
    assert [group["name"] for group in run.summary["groups"]] == ["stages/0", "stages/1", "head"]


@pytest.mark.slow
def test_evaluate_reads_other_data_without_the_runs_group_pattern(tmp_path, photos):
    data = write_photos(tmp_path / "data", counts=[("", 60)])
    for path in list(data.rglob("*.png")):
        path.rename(path.with_name(f"item{path.name}"))
    run = train_toy_model(tmp_path / "run", data=data, reading={"group_pattern": r"item(\d+)"})
    assert run.evaluate(photos)["examples"] == 9
    with pytest.raises(ft.InputError, match="group_pattern"):
        run.evaluate(photos, reading={"group_pattern": "item"})


class ModelWithMissingStage(ToyModel):
    stages = ("first", "head")


class ModelWithInconsistentStages(StagedToyModel):
    def __call__(self, x):
        return super().__call__(2 * x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_model", "message"),
    [
        (ModelWithMissingStage, "exactly one of its stages"),
        (ModelWithInconsistentStages, "differ from calling"),
        (lambda: StagedToyModel(4), r"\(2, 3\)"),
    ],
)
def test_an_invalid_module_is_rejected_before_anything_is_written(tmp_path, make_model, message):
    with pytest.raises(ft.InputError, match=message):
        train_toy_model(tmp_path / "run", make_model(), labels=ft.by_depth(["first", "middle", "head"]))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_corrupt_selected_checkpoint_is_reported(run, tmp_path, photos):
    directory = shutil.copytree(run.folder, tmp_path / "copy")
    next(directory.glob(f"checkpoints/{run.summary['selected']['checkpoint']}/model/d/*")).write_bytes(b"")
    with pytest.raises(ft.InputError, match="is corrupt"):
        ft.load(directory).predict(photos)


@pytest.mark.slow
@pytest.mark.parametrize("open_run", [ft.load, train_toy_model])
def test_a_newer_format_is_reported(run, tmp_path, open_run):
    directory = shutil.copytree(run.folder, tmp_path / "copy")
    (directory / "run.json").write_text('{"format": 5}')
    with pytest.raises(ft.InputError, match=r"format 5.*Upgrade"):
        open_run(directory)


@pytest.mark.slow
@pytest.mark.parametrize(
    "stored_run", ["format1/resnet", "format2/resnet", "format3/resnet", "format3/resnet_kernel_head"]
)
def test_a_run_of_each_format_predicts_evaluates_and_exports(tmp_path, stored_run):
    run = ft.load(shutil.copytree(STORED_RUNS_DIRECTORY / stored_run, tmp_path / "run"))
    assert run.is_wide == stored_run.endswith("kernel_head")
    assert len(run.history) == (1 if run.is_wide else 2)
    assert parse_config(run.folder / "config.yaml").image_size == 32
    split_sizes = {"train": 12, "val": 6, "test": 6}
    data = {
        split: make_image_arrays(count, seed, 32) for seed, (split, count) in enumerate(split_sizes.items())
    }
    _, expected = read_test_predictions(run)
    assert_close(run.probabilities(data["test"][0]), expected)
    assert run.evaluate(data)["loss"] == pytest.approx(run.summary["test"]["loss"], rel=1e-4)
    run.export(tmp_path / "onnx", "onnx")
    if not run.is_wide:
        run.export(tmp_path / "timm", "timm")
        assert load_pretrained(tmp_path / "timm")[1].size == 32


def read_tensorboard_scalars(directory):
    """Return (tag, step) -> value. A TFRecord has a 12-byte header with its size, and a 4-byte checksum."""
    from tensorboardX.proto.event_pb2 import Event

    scalars = {}
    for path in directory.iterdir():
        remaining = path.read_bytes()
        while remaining:
            (size,) = struct.unpack_from("<Q", remaining)
            event = Event.FromString(remaining[12 : 12 + size])
            scalars |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
            remaining = remaining[16 + size :]
    return scalars


@pytest.mark.slow
def test_each_epoch_reaches_the_callback_and_tensorboard(tmp_path):
    records = []
    run = train_toy_model(tmp_path, on_epoch=records.append, tensorboard=True)
    assert records == run.history
    scalars = read_tensorboard_scalars(tmp_path / "tensorboard")
    assert scalars["val/loss", 24] == pytest.approx(records[-1]["val_loss"])
    assert (scalars["rate/first", 12], scalars["rate/first", 24]) == (0, pytest.approx(1e-3))
    assert 0 < scalars["rate/head", 6] != pytest.approx(records[1]["rates"]["head"])


def test_plan_shows_the_data_and_the_costs_and_writes_nothing(tmp_path):
    text = train_toy_model(tmp_path / "run", run=ft.plan)
    rows = [line.split() for line in text.splitlines()]
    assert ["0", "15", "5", "4"] in rows
    assert ["first", "3", str(SIZE * SIZE * 3 * 12 + 24), "frozen", "frozen", "0.001"] in rows
    assert "FLOPs per step" in text
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_lr_find_suggests_a_learning_rate_and_does_not_affect_a_later_run(tmp_path):
    model = StagedToyModel(dropout=0.2)
    result = train_toy_model(tmp_path / "after", model, run=ft.lr_find)
    assert result.phase == 2
    assert 1e-3 < result.suggested < 0.5
    assert "<svg" in result.plot.read_text()
    assert min(result.losses) < result.losses[10]
    actual = train_toy_model(tmp_path / "after", model)
    expected = train_toy_model(tmp_path / "reference", StagedToyModel(dropout=0.2))
    assert drop_timings(actual.history) == drop_timings(expected.history)
    assert to_leaf_bytes(load_last_weights(actual.folder)) == to_leaf_bytes(
        load_last_weights(expected.folder)
    )


@pytest.mark.slow
def test_a_vit_warm_start_at_another_size_equals_loading_its_export(tmp_path, photos):
    vit = write_tiny_vit(tmp_path / "vit")
    parent = ft.fine_tune(photos, vit, tmp_path / "parent", calibrate=False, **LINEAR_PROBE)
    child = ft.fine_tune(photos, parent.folder, tmp_path / "child", image_size=48, **NO_UPDATES)
    parent.export(tmp_path / "export", "timm")
    expected, _ = load_pretrained(tmp_path / "export", 48)
    assert to_leaf_bytes(nnx.state(ft.load(child.folder).model)) == to_leaf_bytes(nnx.state(expected))


@pytest.mark.slow
def test_a_run_on_a_table_is_evaluated_on_its_recorded_test_split(tmp_path, small_resnet):
    paths = write_photos(tmp_path / "photos", counts=[("", 60)]).glob("*/*")
    rows = "".join(f"{path.parent.name}/{path.name},{path.parent.name}\n" for path in paths)
    table = tmp_path / "table.csv"
    table.write_text("Picture,Kind\n" + rows)
    columns = {"image_column": "Picture", "label_column": "Kind"}
    run = ft.fine_tune(table, small_resnet, tmp_path / "run", reading=columns, **LINEAR_PROBE)
    assert run.evaluate(table)["examples"] == run.summary["test"]["examples"]
    assert run.evaluate(run.folder / "splits.csv")["confusion"] == run.summary["test"]["confusion"]


@pytest.mark.slow
def test_loading_a_missing_run_suggests_the_nearest_runs(run, tmp_path):
    shutil.copytree(run.folder, tmp_path / "runs/a")
    with pytest.raises(ft.InputError, match=r"does not exist\. The nearest runs are '.*runs/a'"):
        ft.load(tmp_path / "runs/b")


@pytest.mark.parametrize(
    "settings",
    [{"select": "f1"}, {"schedule": [{"rates": {"head": 1}, "epochs": 1, "until": {"metric": "f1"}}]}],
)
def test_an_unknown_metric_is_rejected_with_the_available_ones(tmp_path, settings):
    with pytest.raises(ft.InputError, match=r"no metric 'f1'.*'macro_f1'"):
        train_toy_model(tmp_path, **settings)


@pytest.mark.slow
def test_only_long_runs_select_bfloat16_and_a_run_keeps_its_precision(
    small_resnet, photos, tmp_path, monkeypatch
):
    def train_and_get_precision(name):
        run = ft.fine_tune(photos, small_resnet, tmp_path / name, schedule="quick", quiet=True)
        return parse_config(run.folder / "config.yaml").precision

    monkeypatch.setattr("flaxtune.system.cpu.get_cpu_features", lambda: "avx512_bf16")
    assert train_and_get_precision("short") == "f32"
    monkeypatch.setattr("flaxtune.builder.defaults.FLOPS_PER_COMPILED_OPERATION", 1)
    assert train_and_get_precision("long") == "bf16"
    assert train_and_get_precision("short") == "f32"
