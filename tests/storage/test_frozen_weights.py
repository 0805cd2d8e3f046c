"""The weights that no phase trains are stored once, in `checkpoints/frozen`."""

import shutil

import jax
import numpy as np
import pytest

from tests.helpers.toy_runs import (
    StagedToyModel,
    load_last_weights,
    raise_keyboard_interrupt,
    to_leaf_bytes,
    train_toy_model,
)

HEAD_ONLY = [{"rates": {"head": 0.01}, "epochs": 3}]


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    return train_toy_model(tmp_path_factory.mktemp("run"), schedule=HEAD_ONLY)


def test_frozen_weights_are_only_in_the_frozen_directory(uninterrupted_run):
    kernel_bytes = np.asarray(StagedToyModel().first.linear.kernel[...]).tobytes()
    directory = uninterrupted_run.folder
    files = [file for file in directory.rglob("*") if file.is_file() and kernel_bytes in file.read_bytes()]
    assert files
    assert all("frozen" in file.relative_to(directory).parts for file in files)


@pytest.mark.slow
def test_resuming_rewrites_missing_frozen_weights(uninterrupted_run, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train_toy_model(tmp_path, schedule=HEAD_ONLY, on_epoch=raise_keyboard_interrupt)
    shutil.rmtree(tmp_path / "checkpoints/frozen/model")
    step_records = []

    train_toy_model(tmp_path, schedule=HEAD_ONLY, on_step=step_records.append)

    assert step_records[0]["step"] == 7
    expected_record = {"step": 0, "epoch": 0, "loss": 0, "rates": {"head": 0}}
    assert jax.tree.structure(step_records[0]) == jax.tree.structure(expected_record)
    assert to_leaf_bytes(load_last_weights(tmp_path)) == to_leaf_bytes(
        load_last_weights(uninterrupted_run.folder)
    )
