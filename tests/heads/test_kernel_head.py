"""Runs that fit a kernel head: the `quick` and `auto` schedules."""

import numpy as np
import pytest

import flaxtune as ft
from flaxtune.tasks.metrics.classification import compute_probabilities
from flaxtune.training import kernel_fitting, phase_policy
from tests.helpers.task_data import PRIMARY_METRICS, make_color_data
from tests.helpers.text_data import make_sentences
from tests.helpers.tiny_models import write_tiny_bert
from tests.helpers.toy_runs import (
    StagedToyModel,
    ToyModel,
    assert_close,
    drop_timings,
    make_image_arrays,
    make_toy_data,
    raise_keyboard_interrupt,
    to_leaf_bytes,
    train_toy_model,
)


@pytest.fixture(scope="module")
def quick_run(tmp_path_factory):
    return train_toy_model(tmp_path_factory.mktemp("quick"), schedule="quick")


def test_quick_schedule_fits_a_kernel_head_and_changes_no_weight(quick_run):
    assert quick_run.is_wide
    assert {group["moved"] for group in quick_run.summary["groups"]} == {0}


def test_summary_predict_evaluate_and_module_agree(quick_run):
    images, labels = make_toy_data()["test"]
    run = ft.load(quick_run.folder, StagedToyModel())
    assert run.is_wide
    predictions = run.probabilities(images)
    assert (predictions.argmax(1) == labels).mean() == run.summary["test"]["accuracy"] > 0.6
    assert run.evaluate(make_toy_data())["loss"] == pytest.approx(run.summary["test"]["loss"], rel=1e-4)
    assert_close(compute_probabilities(run.model(images.astype(np.float32) / 255)), predictions)


def test_timm_export_rejects_a_kernel_head(quick_run, tmp_path):
    with pytest.raises(ft.InputError, match=r"kernel head.*onnx"):
        quick_run.export(tmp_path, "timm")


def test_module_without_stages_is_rejected(tmp_path):
    with pytest.raises(ft.InputError, match="A kernel head replaces"):
        train_toy_model(tmp_path, ToyModel(), schedule="quick")


def test_warm_start_rejects_data_that_lacks_a_class(quick_run, tmp_path):
    with pytest.raises(ft.InputError, match=r"has a kernel head.*'2'"):
        train_toy_model(tmp_path, quick_run, make_image_arrays(40, 5, classes=2), schedule="quick")


def test_warm_start_keeps_the_classes(quick_run, tmp_path):
    run = train_toy_model(tmp_path, quick_run, make_image_arrays(40, seed=5), schedule="quick")
    assert run.classes == quick_run.classes


@pytest.mark.slow
@pytest.mark.parametrize("task", PRIMARY_METRICS)
def test_multilabel_and_regression_heads_fit_with_limited_landmarks(task, tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_fitting, "MAX_LANDMARKS", 40)
    monkeypatch.setattr(kernel_fitting, "STREAM_BLOCK_SIZE", 64)
    images, targets = make_color_data(240)
    run = train_toy_model(tmp_path, data=(images, targets[task]), task=task, schedule="quick")
    assert run.summary["test"][PRIMARY_METRICS[task]] > 0.8
    assert run.model.wide.basis.shape[1] == 4


@pytest.mark.slow
@pytest.mark.parametrize("should_fine_tune", [False, True])
def test_auto_schedule_resumes_with_its_recorded_decision(should_fine_tune, tmp_path, monkeypatch):
    settings = {"schedule": "auto", "epochs": 1}
    monkeypatch.setattr(phase_policy, "MIN_LATE_STAGE_GAIN", -1 if should_fine_tune else 2)
    uninterrupted = train_toy_model(tmp_path / "uninterrupted", **settings)
    assert (uninterrupted.summary["cost"]["steps"] > 0) == should_fine_tune
    expected_prefix = "Fine-tuning:" if should_fine_tune else "Skipping fine-tuning:"
    assert uninterrupted.summary["decisions"][0].startswith(expected_prefix)
    with pytest.raises(KeyboardInterrupt):
        train_toy_model(tmp_path / "resumed", on_epoch=raise_keyboard_interrupt, **settings)

    # This threshold would reverse the decision if it were made again.
    monkeypatch.setattr(phase_policy, "MIN_LATE_STAGE_GAIN", 2 if should_fine_tune else -1)
    resumed = train_toy_model(tmp_path / "resumed", **settings)

    assert drop_timings(resumed.history) == drop_timings(uninterrupted.history)
    images, _ = make_toy_data()["test"]
    assert to_leaf_bytes(resumed.outputs(images)) == to_leaf_bytes(uninterrupted.outputs(images))


@pytest.mark.slow
def test_text_run_is_bit_exact_after_a_resume_and_without_a_cache(tmp_path):
    model = write_tiny_bert(tmp_path / "model")

    def train_and_get_results(name, **settings):
        run = ft.fine_tune(
            make_sentences(100), model, tmp_path / name, schedule="quick", quiet=True, **settings
        )
        return run.summary["test"], run.summary["val"], drop_timings(run.history)

    expected = train_and_get_results("project [2027]")
    (tmp_path / "project [2027]/summary.json").unlink()
    assert train_and_get_results("project [2027]") == expected
    assert train_and_get_results("uncached", cache=False) == expected
