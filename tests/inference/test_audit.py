"""`audit` ranks suspected label errors."""

import csv

import numpy as np
import pytest

import flaxtune as ft
from tests.helpers.task_data import make_color_data
from tests.helpers.toy_runs import SIZE, StagedToyModel, read_file_contents, run_cli


def run_audit(data, directory, output_count, **settings):
    model = StagedToyModel(output_count)
    return ft.audit(data, model=model, out=directory, image_size=SIZE, quiet=True, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_corrupted_labels_of_every_split_rank_first(task, tmp_path):
    images, targets = make_color_data(300)
    if task == "classification":
        true_labels = np.array([f"c{row @ [4, 2, 1]}" for row in targets["multilabel"]])
        output_count = len(set(true_labels))
    else:
        true_labels = targets[task]
        output_count = true_labels[0].size
    corrupted_indices = [i for i in range(0, 299, 20) if np.any(true_labels[i] != true_labels[i + 1])]
    labels = true_labels.copy()
    labels[corrupted_indices] = true_labels[np.add(corrupted_indices, 1)]

    result = run_audit((images, labels), tmp_path, output_count, task=task)

    assert len(result.rows) == 300
    top_indices = {int(row.image) for row in result.rows[: len(corrupted_indices)]}
    assert len(top_indices - set(corrupted_indices)) <= 1
    if task == "classification":
        top_row = result.rows[0]
        assert top_row.suggested == true_labels[int(top_row.image)] != top_row.label
    assert "Suspected label errors" in result._repr_html_()


def test_duplicates_do_not_confirm_their_wrong_label(tmp_path):
    images, targets = make_color_data(200)
    true_labels = targets["multilabel"][:, 0]
    images = np.concatenate([images[1:], *[images[:1]] * 8])
    labels = [*true_labels[1:], *[1 - true_labels[0]] * 8]
    result = run_audit((images, labels), tmp_path, 2)
    assert {int(row.image) for row in result.rows[:8]} == set(range(199, 207))


@pytest.mark.slow
def test_command_prints_the_ranking_and_changes_no_data(photos, small_resnet, tmp_path):
    original_contents = read_file_contents(photos)
    process = run_cli("audit", "--data", photos, "--model", small_resnet, cwd=tmp_path)
    header, *rows = csv.reader(process.stdout.splitlines())
    assert header == ["image", "label", "suggested", "score"]
    assert len(rows) == 54
    scores = [float(row[3]) for row in rows]
    assert scores == sorted(scores, reverse=True)
    assert read_file_contents(photos) == original_contents
