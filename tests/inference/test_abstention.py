"""Abstaining on low-confidence and out-of-distribution examples."""

import numpy as np
import pytest
from sklearn.metrics import accuracy_score

import flaxtune as ft
from flaxtune.inference.abstention import AbstentionModel, read_abstention_model
from tests.helpers.toy_runs import make_image_arrays


def sample_calibrated_predictions(count, seed):
    """Return confidences, and outcomes that are correct with exactly those probabilities."""
    rng = np.random.default_rng(seed)
    confidence = rng.beta(5, 1, count)
    return confidence, rng.random(count) < confidence


def find_threshold(validation_count, seed, target_accuracy):
    model = AbstentionModel(*sample_calibrated_predictions(validation_count, seed), None, None)
    return model.find_confidence_threshold(target_accuracy)


def test_threshold_reaches_the_target_accuracy_on_new_data():
    confidence, is_correct = sample_calibrated_predictions(100_000, 99)
    thresholds = [find_threshold(400, seed, 0.95) for seed in range(20)]
    accuracies = [is_correct[confidence >= threshold].mean() for threshold in thresholds]
    assert np.mean(accuracies) == pytest.approx(0.95, abs=0.01)


def test_threshold_requires_enough_validation_examples():
    with pytest.raises(ft.InputError, match="requires 60 validation examples"):
        find_threshold(59, 0, 0.95)


def test_predict_and_evaluate_abstain_on_the_same_examples(kernel_head_run, splits):
    images, labels = splits["test"]
    rows = kernel_head_run.predict(images, abstain=0.9)
    is_accepted = np.array([bool(row.label) for row in rows])
    accepted_labels = [int(row.label) for row in rows if row.label]
    summary = kernel_head_run.evaluate(splits, abstain=0.9)["abstaining"]
    assert summary["answered"] == is_accepted.mean() > 0.3
    assert summary["accuracy"] == accuracy_score(labels[is_accepted], accepted_labels) > 0.85


@pytest.mark.slow
def test_out_of_distribution_images_are_rejected_despite_high_confidence(small_resnet, tmp_path):
    data = {"train": make_image_arrays(60, 0, 32), "val": make_image_arrays(90, 1, 32)}
    run = ft.fine_tune(data, small_resnet, tmp_path, schedule="quick", image_size=32, quiet=True)
    in_distribution_images, _ = make_image_arrays(90, 2, 32)
    blank_images = np.full((20, 32, 32, 3), [200, 20, 20], np.uint8)
    blank_images += np.arange(20, dtype=np.uint8)[:, None, None, None]
    threshold = read_abstention_model(run.folder).find_confidence_threshold(0.9)
    assert run.probabilities(blank_images).max(1).min() > threshold
    assert not any(row.label for row in run.predict(blank_images, abstain=0.9))
    assert np.mean([bool(row.label) for row in run.predict(in_distribution_images, abstain=0.9)]) > 0.8
