"""Runs that the tests of this directory share."""

import pytest

from tests.helpers.toy_runs import make_image_arrays, train_toy_model


@pytest.fixture(scope="package")
def splits():
    return {name: make_image_arrays(120, seed) for seed, name in enumerate(["train", "val", "test"])}


@pytest.fixture(scope="package")
def kernel_head_run(tmp_path_factory, splits):
    return train_toy_model(tmp_path_factory.mktemp("kernel_head_run"), data=splits, schedule="quick")


@pytest.fixture(scope="package")
def linear_head_run(tmp_path_factory, splits):
    """A less accurate run, trained on the test split of `kernel_head_run`."""
    data = splits | {"train": splits["test"], "test": make_image_arrays(9, seed=7)}
    schedule = [{"rates": {"head": 1e-3}, "epochs": 1}]
    return train_toy_model(tmp_path_factory.mktemp("linear_head_run"), data=data, schedule=schedule)
