"""The trainer continues one epoch through several phases."""

from unittest import mock

import numpy as np
import pytest

import flaxtune as ft
from flaxtune.training.train_step import TrainStep
from tests.helpers.toy_runs import (
    StagedToyModel,
    drop_timings,
    load_last_weights,
    make_toy_data,
    to_leaf_bytes,
    train_toy_model,
)

pytestmark = pytest.mark.slow

GROUPS = ("head", "middle", "first")
SETTINGS = {  # an epoch has 6 steps
    "schedule": [{"rates": dict.fromkeys(GROUPS[:count], 0.01), "epochs": 2 / 3} for count in (1, 2, 3)]
}


@pytest.fixture(scope="module")
def recorded_run(tmp_path_factory):
    steps = []
    labels = []
    take_step = TrainStep.__call__

    def record_step(self, state, learning_rates, step_index, batch, length):
        labels.append(np.asarray(batch.targets)[np.asarray(batch.weights) > 0])
        return take_step(self, state, learning_rates, step_index, batch, length)

    with mock.patch.object(TrainStep, "__call__", record_step):
        run = train_toy_model(tmp_path_factory.mktemp("run"), on_step=steps.append, **SETTINGS)
    return run, steps, labels


def test_phases_continue_the_epoch(recorded_run):
    run, steps, labels = recorded_run
    assert [len(step["rates"]) for step in steps] == [1] * 4 + [2] * 4 + [3] * 4
    assert [step["epoch"] for step in steps] == [1] * 6 + [2] * 6
    assert [(record["epoch"], record["step"]) for record in run.history] == [(1, 4), (1, 6), (2, 8), (2, 12)]
    for epoch_labels in labels[:6], labels[6:]:
        assert sorted(np.concatenate(epoch_labels)) == sorted(make_toy_data()["train"][1])


def test_resume_from_config_within_a_divided_epoch_is_exact(recorded_run, tmp_path):
    def interrupt_run(step):
        if step["step"] == 10:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_toy_model(tmp_path, on_step=interrupt_run, save_minutes=1e-9, **SETTINGS)
    resumed = ft.fine_tune(make_toy_data(), StagedToyModel(), config=tmp_path / "config.yaml", quiet=True)
    assert drop_timings(resumed.history) == drop_timings(recorded_run[0].history)
    assert to_leaf_bytes(load_last_weights(tmp_path)) == to_leaf_bytes(
        load_last_weights(recorded_run[0].folder)
    )


def test_a_preset_freezes_within_one_epoch(tmp_path):
    steps = []
    train_toy_model(tmp_path, schedule="freeze_out", epochs=1, on_step=steps.append)
    assert [len(step["rates"]) for step in steps] == [3, 3, 2, 2, 1, 1]
