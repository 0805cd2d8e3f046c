"""`Run.evaluate`: which examples it scores, unknown classes, and paired comparisons."""

import csv
import json

import numpy as np
import pytest

from tests.helpers.toy_runs import SIZE, StagedToyModel, make_image_arrays, train_toy_model


def read_test_names(run):
    with (run.folder / "splits.csv").open(encoding="utf-8") as stream:
        return {row["image"] for row in csv.DictReader(stream) if row["split"] == "test"}


@pytest.mark.slow
def test_only_examples_in_the_test_split_of_both_runs_are_scored(tmp_path):
    data = make_image_arrays(90)
    first = train_toy_model(tmp_path / "first", data=data, schedule="quick", split={"val": 0.2, "test": 0.4})
    second = train_toy_model(
        tmp_path / "second", data=data, schedule="quick", split={"val": 0.4, "test": 0.2}
    )
    assert first.evaluate(data)["confusion"] == first.summary["test"]["confusion"]
    shared_names = read_test_names(first) & read_test_names(second)
    assert first.evaluate(data, against=second)["examples"] == len(shared_names) < len(read_test_names(first))
    assert first.evaluate(data, include_training=True)["examples"] == 90


def test_unknown_classes_are_counted_separately(kernel_head_run):
    images, labels = make_image_arrays(30, seed=3)
    images[:5] = 255 * np.random.default_rng(0).integers(2, size=(5, SIZE, SIZE, 3), dtype=np.uint8)
    result = kernel_head_run.evaluate((images, ["new"] * 5 + labels[5:].tolist()), abstain=0.9)
    assert result["examples"] == 25
    assert result["unknown"]["classes"] == ["new"]
    abstention_count = sum(not row.label for row in kernel_head_run.predict(images[:5], abstain=0.9))
    assert result["unknown"]["declined"] == abstention_count > 2


def test_two_runs_are_paired_on_examples_that_neither_trained_on(kernel_head_run, linear_head_run, splits):
    images, labels = make_image_arrays(60, seed=4)
    data = tuple(map(np.concatenate, zip((images, labels), splits["train"], splits["test"], strict=True)))
    is_new_correct = kernel_head_run.probabilities(images).argmax(1) == labels
    is_old_correct = linear_head_run.probabilities(images).argmax(1) == labels

    result = kernel_head_run.evaluate(data, against=linear_head_run)

    assert result["examples"] == 60
    comparison = json.loads(json.dumps(result["against"]))
    assert comparison["difference"]["accuracy"] == pytest.approx(
        is_new_correct.mean() - is_old_correct.mean()
    )
    improved_indices = {int(row["image"]) for row in comparison["better"]}
    assert improved_indices == set(np.flatnonzero(is_new_correct & ~is_old_correct))
    assert comparison["got_worse"] == (is_old_correct & ~is_new_correct).sum()
    assert comparison["interval"]["accuracy"][0] > 0


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_paired_scores_equal_the_standalone_scores(task, splits, tmp_path):
    def create_noisy_targets(labels):
        noisy_labels = np.where(np.arange(len(labels)) % 4, labels, 0)
        return {
            "classification": noisy_labels,
            "multilabel": np.eye(3)[noisy_labels],
            "regression": noisy_labels + 0.5,
        }[task]

    data = {name: (images, create_noisy_targets(labels)) for name, (images, labels) in splits.items()}
    model = StagedToyModel(1 if task == "regression" else 3)
    run = train_toy_model(tmp_path, data=data, model=model, task=task, schedule="quick")
    result = run.evaluate(data, against=run)
    paired_scores = result["against"]["scores"]
    assert paired_scores == pytest.approx({name: result[name] for name in paired_scores})
