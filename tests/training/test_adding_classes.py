"""A warm start on a new class alone, against a head fitted on all the data."""

import functools
import shutil

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import flaxtune as ft
from flaxtune.heads.linear import DEFAULT_L2_PENALTY, fit_linear_head, fit_with_new_outputs
from flaxtune.storage.arrays import read_exemplars
from flaxtune.storage.schema import EXEMPLARS_FILE
from flaxtune.tasks.classification import Classification
from flaxtune.tasks.exemplars import MIN_PER_CLASS, HeadTrainingData, ReplayExemplars
from flaxtune.tasks.replay import ReplayData, add_exemplars
from flaxtune.training.head_fitting import STRONG_PENALTY_PER_EXAMPLE
from tests.helpers.tiny_models import write_tiny_vit
from tests.helpers.toy_runs import make_image_arrays

pytestmark = pytest.mark.slow

CLASS_COUNT = 6
FEATURE_COUNT = 128


def sample_features(counts, seed):
    """Return features of overlapping classes with a shared anisotropic covariance, and their labels."""
    scales = np.arange(1, FEATURE_COUNT + 1) ** -0.5
    means = 0.3 * np.random.default_rng(0).normal(size=(CLASS_COUNT, FEATURE_COUNT))
    labels = np.repeat(np.arange(CLASS_COUNT), counts)
    noise = np.random.default_rng(seed).normal(size=(len(labels), FEATURE_COUNT))
    return ((means[labels] + noise) * scales).astype(np.float32), labels.astype(np.int32)


def fit_reference(features, labels):
    scales = np.maximum(features.std(0), features.std(0).mean())
    model = LogisticRegression(alpha=DEFAULT_L2_PENALTY).fit(features / scales, labels)
    return {"kernel": model.coef_.T / scales[:, None], "bias": model.intercept_}


@pytest.mark.parametrize("new_count", [40, 200, 1000])
def test_old_and_new_classes_match_a_joint_head(new_count):
    features, labels = sample_features([200] * (CLASS_COUNT - 1) + [new_count], seed=1)
    is_new = np.arange(CLASS_COUNT) == CLASS_COUNT - 1
    is_old_row = ~is_new[labels]
    parent = fit_reference(features[is_old_row], labels[is_old_row])
    initial_params = {
        key: np.concatenate([rows, rows.mean(-1, keepdims=True)], -1, dtype=np.float32)
        for key, rows in parent.items()
    }
    exemplar_features, exemplar_labels = sample_features(32 * ~is_new, seed=2)
    exemplars = ReplayExemplars(
        "",
        exemplar_features,
        exemplar_labels.astype(str),
        exemplar_labels,
        np.full(len(exemplar_labels), 200),
    )
    task, head_data = add_exemplars(
        Classification(tuple(map(str, range(CLASS_COUNT)))),
        HeadTrainingData(features[~is_old_row], labels[~is_old_row], np.ones(new_count, np.float32)),
        exemplars,
        adds_outputs=True,
    )
    penalty = np.where(is_new, DEFAULT_L2_PENALTY, STRONG_PENALTY_PER_EXAMPLE * is_old_row.sum())
    fit = functools.partial(fit_linear_head, task, penalty=penalty, initial_params=initial_params)
    head = fit_with_new_outputs(ReplayData(head_data, ~is_new[head_data.targets]), is_new, fit).params

    test_features, test_labels = sample_features(2000, seed=3)

    def compute_accuracies(head):
        is_correct = (test_features @ head["kernel"] + head["bias"]).argmax(1) == test_labels
        return is_correct[~is_new[test_labels]].mean(), is_correct[is_new[test_labels]].mean()

    old_accuracy, new_accuracy = compute_accuracies(head)
    joint_old_accuracy, joint_new_accuracy = compute_accuracies(fit_reference(features, labels))
    assert old_accuracy > joint_old_accuracy - 0.015
    assert new_accuracy > joint_new_accuracy - 0.05


IMAGES, LABELS = make_image_arrays(60, size=32)
IS_OLD_CLASS = LABELS < 2
NEW_CLASS_DATA = (IMAGES[~IS_OLD_CLASS], LABELS[~IS_OLD_CLASS])


@pytest.fixture(scope="module")
def parent_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parent")
    data = {"train": (IMAGES[IS_OLD_CLASS][4:], LABELS[IS_OLD_CLASS][4:]), "val": (IMAGES[:1], LABELS[:1])}
    model = write_tiny_vit(directory / "model")
    return ft.fine_tune(data, model, directory / "run", schedule="lora", epochs=1, image_size=32, quiet=True)


@pytest.fixture(scope="module")
def child_run(tmp_path_factory, parent_run):
    return ft.fine_tune(NEW_CLASS_DATA, parent_run, tmp_path_factory.mktemp("child"), quiet=True)


def test_a_lora_run_keeps_exemplars_of_every_class(parent_run):
    exemplars = read_exemplars(parent_run.folder)
    assert sorted(exemplars.labels) == ["0"] * MIN_PER_CLASS + ["1"] * MIN_PER_CLASS
    assert set(exemplars.class_counts) == {18}
    distances = np.linalg.norm(exemplars.features[:, None] - parent_run.embed(IMAGES), axis=-1)
    assert distances.min(1).max() < 1e-3
    assert LABELS[distances.argmin(1)].astype(str).tolist() == exemplars.labels.tolist()


def test_a_child_of_a_lora_run_adds_a_class(child_run):
    assert set(read_exemplars(child_run.folder).labels) == set(child_run.classes) == {"0", "1", "2"}


def test_format_3_exemplars_give_the_same_child(tmp_path, parent_run, child_run):
    # Format 3 had no class counts, and its digest covered the unmerged adapters.
    exemplars = read_exemplars(parent_run.folder)
    arrays = {
        "features": exemplars.features,
        "labels": exemplars.labels,
        "contents": exemplars.content_hashes,
    }
    legacy_parent = shutil.copytree(parent_run.folder, tmp_path / "parent")
    np.savez(legacy_parent / EXEMPLARS_FILE, body="unmerged", **arrays)
    legacy_child = ft.fine_tune(NEW_CLASS_DATA, ft.load(legacy_parent), tmp_path / "child", quiet=True)
    np.testing.assert_allclose(legacy_child.outputs(IMAGES), child_run.outputs(IMAGES), atol=1e-5)
