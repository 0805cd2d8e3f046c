"""Blank and uncertain entries of indicator columns affect no loss, metric, calibration or threshold."""

import jax
import numpy as np
import pytest
from PIL import Image
from scipy.special import expit
from sklearn import metrics as sklearn_metrics

import flaxtune as ft
from flaxtune.errors import InputError
from flaxtune.tasks.calibration import Calibration
from flaxtune.tasks.multilabel import Multilabel
from tests.helpers.task_data import infer_task_name, make_color_data, parse_text_data
from tests.helpers.toy_runs import PHASES, SIZE, StagedToyModel, train_toy_model

NAN = np.nan


def write_columns(path, *columns):
    rows = [",".join([f"text {index}", *cells]) for index, cells in enumerate(zip(*columns, strict=True))]
    path.write_text("\n".join([",".join(["text", *"abc"[: len(columns)]]), *rows]))
    return path


def sample_masked_targets(count=300):
    rng = np.random.default_rng(0)
    logits = 2 * rng.standard_normal((count, 3))
    targets = (rng.random(logits.shape) < expit(logits)).astype(np.float32)
    targets[rng.random(logits.shape) < 0.3] = NAN
    return logits, targets


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        *(
            (["1", "0", cell, cell], [1, 0, NAN, NAN])
            for cell in ("", "-1", "-1.0", "u", "?", "NA", "unknown")
        ),
        (["x", "", "", "x"], [1, 0, 0, 1]),
        (["x", "", "?", "x"], [1, 0, NAN, 1]),
    ],
)
def test_a_column_with_unknown_entries_is_masked(tmp_path, cells, expected):
    task, source = parse_text_data(Multilabel, write_columns(tmp_path / "t.csv", cells, "1100", "0110"))
    assert task.outputs == ("a", "b", "c")
    np.testing.assert_array_equal([example.target[0] for example in source.examples], expected)
    assert any("masked" in note for note in source.notes) == bool(np.isnan(expected).any())


def test_minus_one_is_negative_if_no_column_has_a_zero(tmp_path):
    path = write_columns(tmp_path / "t.csv", ["1", "-1", "-1"], ["1", "1", "-1"])
    _, source = parse_text_data(Multilabel, path)
    assert [example.target.tolist() for example in source.examples] == [[1, 1], [0, 1], [0, 0]]


def test_columns_of_one_and_minus_one_need_an_explicit_task(tmp_path):
    path = write_columns(tmp_path / "t.csv", ["1", "-1", "-1"], ["1", "1", "-1"])
    with pytest.raises(InputError, match="--task multilabel or --task regression"):
        infer_task_name(path, ("a", "b"))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ((["1", "-1", ""], ["1", "", "1"]), "line 3: 'a' is -1"),
        ((["1", "?", "1"], "010"), "line 3: 'a' is unknown, and no training example"),
        ((["1", "9", "0"], "010"), "line 3: 'a' is '9'"),
    ],
)
def test_an_entry_that_cannot_be_masked_is_rejected(tmp_path, columns, message):
    with pytest.raises(InputError, match=message):
        task, source = parse_text_data(Multilabel, write_columns(tmp_path / "t.csv", *columns))
        task.check_trainable(source)


def test_an_ignored_column_is_reported(tmp_path):
    task, source = parse_text_data(Multilabel, write_columns(tmp_path / "t.csv", "110", "011", "012"))
    assert task.outputs == ("a", "b")
    assert "'c'" in source.notes[0]


def test_masked_entries_are_rejected_with_a_custom_loss(tmp_path):
    task, source = parse_text_data(Multilabel, write_columns(tmp_path / "t.csv", "1?0", "011"))
    with pytest.raises(InputError, match=r"line 3.*custom loss"):
        Multilabel(task.outputs, loss=np.subtract).check_trainable(source)


def test_masked_metrics_match_scikit_learn_on_the_known_entries():
    logits, targets = sample_masked_targets()
    is_known = ~np.isnan(targets)
    summary = Multilabel(tuple("abc")).compute_split_summary(
        logits, targets, Calibration(thresholds=(0.5,) * 3)
    )
    for index, scores in enumerate(summary["per_tag"].values()):
        label_targets = targets[is_known[:, index], index]
        label_logits = logits[is_known[:, index], index]
        assert scores["average_precision"] == pytest.approx(
            sklearn_metrics.average_precision_score(label_targets, label_logits)
        )
        assert scores["f1"] == pytest.approx(sklearn_metrics.f1_score(label_targets, label_logits >= 0))
    assert summary["micro_f1"] == pytest.approx(
        sklearn_metrics.f1_score(targets[is_known], logits[is_known] >= 0)
    )
    assert summary["loss"] == pytest.approx(
        sklearn_metrics.log_loss(targets[is_known], expit(logits[is_known]))
    )
    assert summary["baseline"]["mean_average_precision"] == pytest.approx(np.nanmean(targets, 0).mean())


def test_masked_entries_have_no_gradient():
    logits, targets = sample_masked_targets()
    task = Multilabel(tuple("abc"))
    gradient = jax.grad(lambda outputs: task.losses(outputs, targets).sum())(logits.astype(np.float32))
    np.testing.assert_allclose(gradient, np.nan_to_num(expit(logits) - targets), atol=1e-5)


def test_masked_entries_do_not_affect_the_calibration():
    logits, targets = sample_masked_targets()
    task = Multilabel(tuple("abc"))
    is_known = ~np.isnan(targets[:, 0])
    expected = Multilabel(("a",)).calibrate(logits[is_known, :1], targets[is_known, :1], None)
    assert [values[0] for values in task.calibrate(logits, targets, None)] == [value for (value,) in expected]


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["quick", PHASES], ids=["quick", "steps"])
def test_a_run_learns_from_masked_labels_and_its_splits_round_trip(tmp_path, schedule):
    images, targets = make_color_data(200)
    cells = targets["multilabel"].astype(str)
    is_masked = np.random.default_rng(1).random(cells.shape) < 0.4
    cells[is_masked] = "-1"
    for index, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    rows = [f"{index}.png,{','.join(row)}" for index, row in enumerate(cells)]
    (tmp_path / "t.csv").write_text("\n".join(["image,red,green,blue", *rows]))
    run = train_toy_model(tmp_path / "run", data=tmp_path / "t.csv", task="multilabel", schedule=schedule)
    assert run.summary["test"]["mean_average_precision"] > 0.9
    scores = run.evaluate(run.folder / "splits.csv")
    assert scores["loss"] == pytest.approx(run.summary["test"]["loss"], rel=1e-4)
    plans = [
        ft.plan(path, model=StagedToyModel(), task="multilabel", image_size=SIZE, quiet=True).split("\n\n")[1]
        for path in (tmp_path / "t.csv", run.folder / "splits.csv")
    ]
    assert plans[0] == plans[1]
