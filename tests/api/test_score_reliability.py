"""Calibration, baselines and confidence intervals of the scores that a run reports."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from sklearn.calibration import calibration_curve
from sklearn.dummy import DummyClassifier
from sklearn.metrics import accuracy_score, balanced_accuracy_score, f1_score

import flaxtune as ft
from flaxtune.data.sources.prediction_inputs import iterate_images
from flaxtune.models.pretrained import load_pretrained
from flaxtune.tasks.classification import Classification
from flaxtune.tasks.metrics import classification
from tests.helpers.tiny_models import write_tiny_vit
from tests.helpers.toy_runs import (
    StagedToyModel,
    assert_close,
    make_image_arrays,
    read_csv_rows,
    train_toy_model,
)

FIT_HEAD = [{"rates": {"head": 0}, "solve": True}]


def sample_calibrated_logits(count, seed=0, class_count=5):
    """Return logits, and labels that are sampled from their softmax."""
    rng = np.random.default_rng(seed)
    logits = 2 * rng.standard_normal((count, class_count))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


def fit_temperature(logits, labels):
    return 1 / Classification().calibrate(logits, labels, None).scale[0]


@pytest.mark.parametrize("scale", [0.2, 1, 4])
def test_temperature_scaling_recovers_the_scale_of_the_logits(scale):
    logits, labels = sample_calibrated_logits(3000)
    assert fit_temperature(scale * logits, labels) == pytest.approx(scale, rel=0.06)


def test_a_few_correct_predictions_do_not_make_a_model_overconfident():
    logits, labels = sample_calibrated_logits(3000)
    correct_indices = np.flatnonzero(logits.argmax(1) == labels)[:6]
    temperature = fit_temperature(0.6 * logits[correct_indices], labels[correct_indices])
    assert classification.compute_probabilities(0.6 * logits / temperature).max(1).mean() < 0.87


def test_the_calibration_error_matches_scikit_learn():
    logits, labels = sample_calibrated_logits(500)
    probabilities = classification.compute_probabilities(logits / 2)
    accuracy, confidence = calibration_curve(
        probabilities.argmax(1) == labels, probabilities.max(1), n_bins=15
    )
    bin_counts, _ = np.histogram(probabilities.max(1), 15, (0, 1))
    expected = bin_counts[bin_counts > 0] @ abs(accuracy - confidence) / 500
    assert classification.compute_split_summary(logits / 2, labels, "abcde")[
        "calibration_error"
    ] == pytest.approx(expected)


def test_the_majority_class_baseline_matches_scikit_learn():
    logits, labels = sample_calibrated_logits(500)
    baseline = classification.compute_split_summary(logits / 2, labels, "abcde")["baseline"]
    predictions = DummyClassifier().fit(logits, labels).predict(logits)
    assert baseline["accuracy"] == pytest.approx(accuracy_score(labels, predictions))
    assert baseline["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(labels, predictions))
    assert baseline["macro_f1"] == pytest.approx(f1_score(labels, predictions, average="macro"))


@pytest.mark.slow
def test_a_strongly_regularized_head_is_calibrated_without_test_data(tmp_path):
    def train_with(name, test_data, **settings):
        data = {"train": make_image_arrays(300), "val": make_image_arrays(200, seed=1), "test": test_data}
        return train_toy_model(tmp_path / name, data=data, schedule=FIT_HEAD, head_penalty=500, **settings)

    uncalibrated = train_with("uncalibrated", make_image_arrays(900, seed=2), calibrate=False)
    run = train_with("calibrated", make_image_arrays(900, seed=2))
    assert run.summary["test"]["calibration_error"] < 0.06 < uncalibrated.summary["test"]["calibration_error"]
    assert run.summary["test"]["confusion"] == uncalibrated.summary["test"]["confusion"]
    assert train_with("other_test_data", make_image_arrays(9, seed=3)).calibration == run.calibration


@pytest.mark.slow
def test_a_bfloat16_runs_predictions_equal_those_of_predict_the_model_and_the_export(
    tmp_path, photos, small_resnet
):
    run = ft.fine_tune(photos, small_resnet, tmp_path / "run", precision="bf16", epochs=1, quiet=True)
    rows = read_csv_rows(run.folder / "predictions.csv")
    expected = np.array([[float(row[f"p_{name}"]) for name in run.classes] for row in rows])
    paths = [photos / row["image"] for row in rows]
    assert_close(run.probabilities(paths), expected, 2e-5)
    run.export(tmp_path / "export", "timm")
    exported, card = load_pretrained(tmp_path / "export")
    images = (np.stack([Image.open(path) for path in paths]) / 255 - card.mean) / card.std
    for model in (exported, run.model):
        assert_close(jax.nn.softmax(jax.jit(model)(images.astype(np.float32))), expected)
    assert abs(run.calibration.scale[0] - 1) > 0.05


@pytest.mark.slow
def test_imbalanced_classes_are_selected_and_reported_by_balanced_accuracy(tmp_path, capsys):
    images, labels = make_image_arrays(600)
    is_kept = (labels == 0) | (np.arange(600) < 60)
    schedule = [{"rates": {"head": 0.01}, "epochs": 1}]
    run = train_toy_model(tmp_path, data=(images[is_kept], labels[is_kept]), schedule=schedule, quiet=False)
    assert run.summary["selected"]["metric"] == "balanced_accuracy"
    scores = run.summary["test"]
    low, high = scores["interval"]["balanced_accuracy"]
    context = f"95% CI {low:.1%} to {high:.1%}; majority-class baseline 33.3%"
    assert f"test balanced accuracy {scores['balanced_accuracy']:.1%} ({context})" in capsys.readouterr().err
    first_tile = (tmp_path / "report.html").read_text().partition('class="tiles"')[2].partition("</div>")[0]
    assert "balanced accuracy" in first_tile
    assert context in first_tile


@pytest.mark.slow
def test_mirrored_images_may_be_different_classes(tmp_path):
    images, labels = make_image_arrays(150)
    images[0::3, :, 0] = 255
    images[1::3] = images[0::3, :, ::-1]
    run = train_toy_model(tmp_path, data=(images, labels), schedule="full", lr=0.03, epochs=6)
    assert run.summary["test"]["accuracy"] > 0.9


@pytest.mark.slow
def test_a_vit_uses_border_pixels_when_the_size_is_no_multiple_of_the_patch_size(tmp_path, photos):
    settings = {"schedule": "linear_probe", "epochs": 1, "image_size": 23, "quiet": True}
    run = ft.fine_tune(photos, write_tiny_vit(tmp_path / "vit"), tmp_path / "run", **settings)
    images = np.zeros((2, 23, 23, 3), np.uint8)
    images[1, :, -2:] = 255
    assert np.ptp(run.probabilities(images), axis=0).max() > 1e-3


@pytest.mark.parametrize(
    ("shape", "is_grayscale", "expected_count"),
    [
        ((9, 8, 3), None, 1),
        ((9, 8), None, 1),
        ((3, 9, 8), False, 1),
        ((3, 9, 8), True, 3),
        ((5, 9, 8, 3), None, 5),
    ],
)
@pytest.mark.parametrize("xp", [np, jnp])
def test_an_arrays_shape_determines_its_image_count(xp, shape, is_grayscale, expected_count):
    assert len(iterate_images(xp.zeros(shape), is_grayscale)) == expected_count


@pytest.mark.parametrize("xp", [np, jnp])
def test_an_ambiguous_image_array_is_rejected(xp):
    with pytest.raises(ft.InputError, match="channels first, or 4 grayscale"):
        iterate_images(xp.zeros((4, 9, 8)), None)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_each_primary_metric_has_a_confidence_interval_and_a_baseline(tmp_path, task):
    images, labels = make_image_arrays(90)
    targets = {"classification": labels, "multilabel": np.eye(3, dtype=int)[labels], "regression": labels / 3}
    model = StagedToyModel(1 if task == "regression" else 3)
    run = train_toy_model(tmp_path, model, (images, targets[task]), task=task, schedule=FIT_HEAD)
    for split in ("val", "test"):
        scores = run.summary[split]
        names = run.model_spec.task.reporter.get_headline_metric_names(
            run.summary["selected"]["metric"], scores
        )
        assert len(names) >= 2
        for name in names:
            low, high = scores["interval"][name]
            assert low <= scores[name] <= high
            assert np.isfinite(scores["baseline"][name])


@pytest.mark.slow
def test_the_default_schedule_needs_far_fewer_flops_than_full_fine_tuning(tmp_path, photos, small_resnet):
    """This checks the source of the speed-up without timing anything."""

    def count_flops(schedule):
        settings = {"schedule": schedule, "epochs": 4, "quiet": True}
        return ft.fine_tune(photos, small_resnet, tmp_path / schedule, **settings).summary["cost"]["flops"]

    assert count_flops("default") < 0.6 * count_flops("full")
