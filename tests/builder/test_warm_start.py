"""Warm starts from a parent run, and extending a run by more epochs."""

import shutil

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import flaxtune as ft
from flaxtune.models.pretrained import load_pretrained
from flaxtune.storage import code_fingerprint
from tests.helpers.toy_runs import (
    PHASES,
    STORED_RUNS_DIRECTORY,
    StagedToyModel,
    assert_close,
    load_last_weights,
    make_image_arrays,
    make_toy_data,
    read_csv_rows,
    read_file_contents,
    to_leaf_bytes,
    train_toy_model,
)

COLORS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0), "cyan": (0, 1, 1)}
PARENT_CLASSES = ["blue", "green", "red", "yellow"]
NO_UPDATES = {"schedule": [{"rates": {"head": 0}, "epochs": 1}], "precision": "f32", "quiet": True}


def make_colored_images(classes, count_per_class, seed):
    labels = np.repeat(classes, count_per_class)
    noise = np.random.default_rng(seed).integers(0, 80, (len(labels), 32, 32, 3))
    colors = 150 * np.array([COLORS[label] for label in labels])
    return (noise + colors[:, None, None]).astype(np.uint8), labels


PARENT_DATA = make_colored_images(PARENT_CLASSES, 50, seed=0)


def compute_recalls(run, classes):
    per_class = run.evaluate(make_colored_images(classes, 12, seed=99))["per_class"]
    return [per_class[name]["recall"] for name in classes]


@pytest.fixture(scope="module")
def parent(tmp_path_factory, small_resnet):
    settings = {"schedule": "linear_probe", "schedule.solve": True, "epochs": 0, "quiet": True}
    run = ft.fine_tune(PARENT_DATA, small_resnet, tmp_path_factory.mktemp("parent"), **settings)
    assert min(compute_recalls(run, PARENT_CLASSES)) > 0.8
    return run


@pytest.mark.slow
def test_the_initial_model_is_selected_when_training_makes_it_worse(parent, tmp_path):
    data = make_colored_images(PARENT_CLASSES, 20, seed=1)
    harmful_schedule = [{"rates": {"layer3": 0.5, "layer4": 0.5}, "epochs": 1}]
    run = ft.fine_tune(data, parent, tmp_path, schedule=harmful_schedule, quiet=True)
    assert [record["phase"] for record in run.history] == [None, 0]
    assert run.summary["selected"]["phase"] is None
    assert to_leaf_bytes(nnx.state(run.model)) == to_leaf_bytes(nnx.state(parent.model))


@pytest.mark.slow
def test_the_initial_model_is_never_selected_when_the_run_adds_a_class(parent, tmp_path):
    data = make_colored_images([*PARENT_CLASSES, "cyan"], 20, seed=1)
    harmful_schedule = [{"rates": {"layer3": 0.5, "layer4": 0.5}, "epochs": 1}]
    run = ft.fine_tune(data, parent, tmp_path, schedule=harmful_schedule, select="accuracy", quiet=True)
    initial_record, trained_record = run.history
    assert initial_record["val_accuracy"] > trained_record["val_accuracy"]
    assert run.summary["selected"]["phase"] == 0


@pytest.mark.slow
def test_a_few_noisy_examples_do_not_degrade_the_parent_model(parent, tmp_path):
    images, labels = make_colored_images(PARENT_CLASSES, 4, seed=1)
    noisy_labels = np.roll(labels, 1)  # A quarter are now incorrect.
    run = ft.fine_tune((images, noisy_labels), parent.folder, tmp_path, quiet=True)
    assert min(compute_recalls(run, PARENT_CLASSES)) > 0.8
    assert min(record["val_accuracy"] for record in run.history) >= run.history[0]["val_accuracy"] - 0.25


@pytest.mark.slow
@pytest.mark.parametrize("classes", [["red", "green"], ["red", "cyan"], ["cyan"]])
def test_parent_classes_that_the_new_data_lacks_are_still_recognized(parent, tmp_path, classes):
    run = ft.fine_tune(make_colored_images(classes, 30, seed=1), parent, tmp_path, quiet=True)
    assert run.classes == tuple(sorted({*PARENT_CLASSES, *classes}))
    assert min(compute_recalls(run, run.classes)) > 0.7
    assert "The model keeps them" in " ".join(run.summary["notes"])


@pytest.mark.slow
def test_gradient_steps_do_not_update_the_outputs_of_absent_classes(parent, tmp_path):
    data = make_colored_images(["red", "green"], 20, 1)
    run = ft.fine_tune(data, parent, tmp_path, schedule=[{"rates": {"head": 0.05}, "epochs": 2}], quiet=True)
    bias = load_last_weights(tmp_path, run.model).params["head"]["bias"]
    assert (parent.model.head.bias[...] == bias).tolist() == [True, False, False, True]


def train_with_dropped_classes(parent, directory, drop_classes):
    data = make_colored_images(["red", "green"], 8, seed=1)
    return ft.fine_tune(data, parent, directory, drop_classes=drop_classes, epochs=0, quiet=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("drop_classes", "expected"), [("absent", ("green", "red")), (["blue"], ("green", "red", "yellow"))]
)
def test_drop_classes_removes_classes(parent, tmp_path, drop_classes, expected):
    assert train_with_dropped_classes(parent, tmp_path, drop_classes).classes == expected


@pytest.mark.slow
@pytest.mark.parametrize(("name", "message"), [("bleu", "no such class"), ("red", "the data has that class")])
def test_drop_classes_rejects_unknown_and_present_classes(parent, tmp_path, name, message):
    with pytest.raises(ft.InputError, match=message):
        train_with_dropped_classes(parent, tmp_path, [name])


def test_drop_classes_is_validated_for_a_parent_with_a_kernel_head(tmp_path):
    kernel_parent = shutil.copytree(STORED_RUNS_DIRECTORY / "format3/image_wide/run", tmp_path / "parent")
    with pytest.raises(ft.InputError, match="no such class"):
        train_with_dropped_classes(kernel_parent, tmp_path / "run", ["blue", "bleu"])


@pytest.mark.slow
def test_a_runs_module_carries_its_preprocessing_and_split_history(parent, tmp_path):
    data = make_colored_images(PARENT_CLASSES, 6, 1)
    edited_model = parent.model
    edited_model.head.bias[...] += 0.01
    unchanged = ft.fine_tune(data, parent.model, tmp_path / "unchanged", **NO_UPDATES)
    edited = ft.fine_tune(data, edited_model, tmp_path / "edited", **NO_UPDATES)
    for run in (unchanged, edited):
        assert compute_recalls(run, PARENT_CLASSES) == compute_recalls(parent, PARENT_CLASSES)
        assert run.evaluate(PARENT_DATA)["examples"] == parent.evaluate(PARENT_DATA)["examples"] < 100
    images, _ = make_colored_images(PARENT_CLASSES, 2, seed=5)
    assert_close(edited.probabilities(images), ft.load(edited.folder, edited_model).probabilities(images))
    assert edited.history[0]["val_loss"] == pytest.approx(unchanged.history[0]["val_loss"], rel=1e-3)
    unchanged.export(tmp_path / "export", "timm")


@pytest.mark.slow
def test_a_pretrained_module_carries_its_preprocessing(tmp_path, small_resnet):
    model, card = load_pretrained(small_resnet)
    run = ft.fine_tune(make_image_arrays(30, size=32, classes=5), model, tmp_path, **NO_UPDATES)
    assert run.model_spec.inputs.std == card.std


@pytest.mark.slow
def test_a_run_of_a_custom_module_can_gain_a_class(tmp_path):
    parent = train_toy_model(tmp_path / "parent", StagedToyModel(2), make_image_arrays(40, classes=2))
    run = train_toy_model(
        tmp_path / "run", parent, make_image_arrays(45, seed=3), schedule="default", epochs=1
    )
    assert run.classes == ("0", "1", "2")
    assert run.history[0]["phase"] is None
    assert ft.load(run.folder, StagedToyModel(3)).probabilities(make_image_arrays(2)[0]).shape == (2, 3)


@pytest.mark.slow
def test_evaluate_excludes_training_examples_unless_asked(parent):
    assert parent.evaluate(PARENT_DATA)["examples"] == parent.summary["test"]["examples"]
    assert parent.evaluate(PARENT_DATA, include_training=True)["examples"] == 200


@pytest.mark.slow
def test_evaluate_rejects_data_that_holds_only_training_examples(parent):
    images, labels = PARENT_DATA
    rows = read_csv_rows(parent.folder / "splits.csv")
    train_indices = [int(row["image"]) for row in rows if row["split"] == "train"]
    with pytest.raises(ft.InputError, match="training"):
        parent.evaluate((images[train_indices] / 255, labels[train_indices]))


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["default", "freeze_out"])
def test_an_extended_run_has_one_history_and_its_config_reproduces_it(tmp_path, preset):
    def train_for(epochs, **settings):
        return train_toy_model(tmp_path / "run", schedule=preset, epochs=epochs, **settings)

    def interrupt_run(_):
        raise KeyboardInterrupt

    initial_history = train_for(2).history
    with pytest.raises(KeyboardInterrupt):
        train_for(4, on_epoch=interrupt_run)
    run = train_for(4)
    assert run.history[: len(initial_history)] == initial_history
    assert [record["epoch"] for record in run.history[len(initial_history) :]] == [3, 4]
    assert run.summary["cost"]["steps"] == 24
    expected_files = read_file_contents(run.folder)
    assert train_for(4).summary == run.summary
    assert read_file_contents(run.folder) == expected_files
    for changes in ({"epochs": 3}, {"epochs": 2}, {"epochs": 6, "seed": 1}):
        with pytest.raises(ft.InputError, match="Nothing was changed"):
            train_for(**changes)
    config = run.folder / "config.yaml"
    repeated = ft.fine_tune(
        make_toy_data(), StagedToyModel(), tmp_path / "repeated", config=config, quiet=True
    )
    assert to_leaf_bytes(load_last_weights(repeated.folder)) == to_leaf_bytes(load_last_weights(run.folder))


@pytest.mark.slow
def test_a_schedule_of_explicit_phases_can_be_extended(tmp_path):
    train_toy_model(tmp_path)
    run = train_toy_model(tmp_path, schedule=[*PHASES[:2], PHASES[2] | {"epochs": 3}])
    assert run.history[-1]["epoch"] == 5
    run = ft.fine_tune(
        make_toy_data(), StagedToyModel(), config=tmp_path / "config.yaml", epochs=6, quiet=True
    )
    assert [record["epoch"] for record in run.history] == list(range(7))
    with pytest.raises(ft.InputError, match="higher --epochs"):
        train_toy_model(tmp_path, model=run)


class DoublingModel(StagedToyModel):
    def __init__(self):
        super().__init__()
        self.head = nnx.Sequential(lambda x: 2 * x, self.head)


class TriplingModel(StagedToyModel):
    def __init__(self):
        super().__init__()
        self.head = nnx.Sequential(lambda x: 3 * x, self.head)


@pytest.mark.slow
def test_an_edited_module_is_rejected_by_its_code_or_else_by_its_outputs(tmp_path, monkeypatch):
    def train_with(model):
        return train_toy_model(tmp_path, model, schedule=PHASES[2:])

    assert train_with(DoublingModel()).summary == train_with(DoublingModel()).summary
    model_with_dropout = DoublingModel()
    model_with_dropout.middle.dropout.rate = 0.5
    for edited in (TriplingModel(), model_with_dropout):
        with pytest.raises(ft.InputError, match="the code of your module"):
            train_with(edited)
    monkeypatch.setattr(code_fingerprint, "format_library_versions", lambda: "other versions")
    with pytest.raises(ft.InputError, match="different outputs"):
        train_with(TriplingModel())
    with pytest.raises(ft.InputError, match="different outputs"):
        ft.load(tmp_path, TriplingModel())


def test_a_reversed_learning_rate_schedule_is_a_different_run(tmp_path):
    def train_with(learning_rate):
        train_toy_model(tmp_path, schedule=ft.Schedule([ft.Phase({"head": learning_rate}, epochs=1)]))

    train_with(optax.linear_schedule(0.1, 0, 5))
    with pytest.raises(ft.InputError, match="rates by step"):
        train_with(optax.linear_schedule(0, 0.1, 5))


@pytest.mark.parametrize(
    "settings",
    [
        {"dropout": 0.2},
        {"label_smoothing": 0.2, "loss": lambda logits, _: jnp.sum(logits)},
        {"groups": ["*"], "labels": ft.by_depth(["*"])},
        {"head_penalty": 3, "schedule": "full"},
        {"split.val": 0.3},
        {"drop_classes": ["0"]},
    ],
)
def test_an_unused_setting_is_rejected(tmp_path, settings):
    with pytest.raises(ft.InputError, match=next(iter(settings))):
        train_toy_model(tmp_path, **settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_an_interrupted_run_falls_back_from_a_corrupt_checkpoint(tmp_path):
    def interrupt_run(record):
        if record["epoch"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_toy_model(tmp_path, on_epoch=interrupt_run)
    shutil.rmtree(max((tmp_path / "checkpoints").iterdir()) / "model")
    run = ft.load(tmp_path, StagedToyModel())
    expected = max(record["val_accuracy"] for record in run.history[:2])
    assert run.evaluate(make_toy_data()["val"], include_training=True)["accuracy"] == expected
