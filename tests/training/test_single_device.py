"""The code paths for one CPU device, which the other tests never reach because they have four devices.

One subprocess runs this file as a script, and trains all the single-device runs.
"""

import contextlib
import json
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import flaxtune as ft
from flaxtune.execution import compiled
from flaxtune.training import trainer
from flaxtune.training.train_step import TrainStep
from tests.helpers.toy_runs import (
    PHASES,
    StagedToyModel,
    assert_close,
    drop_timings,
    get_caching_environment,
    load_last_weights,
    make_toy_data,
    to_leaf_bytes,
    train_toy_model,
)

pytestmark = pytest.mark.slow

# SGD does not amplify rounding differences between device counts, as Adam does.
SETTINGS = {"schedule": PHASES[1:], "optimizer": "sgd", "augment": {"flip": True}, "weight_average": 0.5}
HEAD_SCHEDULES = {"linear_head": PHASES[:1], "kernel_head": [PHASES[0] | {"wide": True}]}
INTERRUPTED_STEP_INDEX = 9


def train_and_observe(directory, interrupt_at=None):
    """Train, with a SIGINT at the step index `interrupt_at`, and return what the steps did."""
    observations = {"input_types": set(), "max_pending_steps": 0}
    dispatched_steps = []
    recorded_steps = []
    take_step = TrainStep.__call__

    def observe_step(self, state, learning_rates, step_index, batch, length):
        if step_index == interrupt_at:
            signal.raise_signal(signal.SIGINT)
        observations["input_types"].add("numpy" if isinstance(batch.inputs, np.ndarray) else "jax")
        observations["is_lightweight"] = self.largest_function.is_lightweight
        pending_count = len(dispatched_steps) - len(recorded_steps)
        observations["max_pending_steps"] = max(observations["max_pending_steps"], pending_count)
        dispatched_steps.append(step_index)
        return take_step(self, state, learning_rates, step_index, batch, length)

    with (
        mock.patch.object(TrainStep, "__call__", observe_step),
        mock.patch.object(trainer, "prefetch", wraps=trainer.prefetch) as prefetch,
        contextlib.nullcontext() if interrupt_at is None else pytest.raises(KeyboardInterrupt),
    ):
        train_toy_model(directory, on_step=lambda record: recorded_steps.append(record["step"]), **SETTINGS)
    return observations | {
        "input_types": sorted(observations["input_types"]),
        "recorded_steps": recorded_steps,
        "prefetches": prefetch.called,
    }


def train_single_device_runs(directory):
    assert jax.device_count() == 1
    observations = {
        "lightweight": train_and_observe(directory / "lightweight"),
        "interrupted": train_and_observe(directory / "resumed", interrupt_at=INTERRUPTED_STEP_INDEX),
        "resumed": train_and_observe(directory / "resumed"),
    }
    with mock.patch.object(compiled, "MAX_LIGHTWEIGHT_BYTES", 0):
        observations["large"] = train_and_observe(directory / "large")
    for name, schedule in HEAD_SCHEDULES.items():
        run = train_toy_model(directory / name, schedule=schedule)
        observations[name] = run.probabilities(make_toy_data()["test"][0]).tolist()
    (directory / "observations.json").write_text(json.dumps(observations))


def read_exact_results(directory):
    history = drop_timings(ft.load(directory).history)
    return history, to_leaf_bytes(load_last_weights(directory)), (directory / "predictions.csv").read_bytes()


def read_numeric_results(directory):
    run = ft.load(directory)
    losses = [(record["train_loss"], record["val_loss"]) for record in run.history]
    return load_last_weights(directory), losses, run.summary["test"]["loss"]


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("single_device")
    subprocess.run([sys.executable, "-P", __file__, directory], env=get_caching_environment(1), check=True)
    return directory


@pytest.fixture(scope="module")
def observations(runs_directory):
    return json.loads((runs_directory / "observations.json").read_text())


@pytest.fixture(scope="module")
def four_device_observations(runs_directory):
    return train_and_observe(runs_directory / "four_devices")


def test_only_one_device_takes_numpy_batches(observations, four_device_observations):
    assert observations["lightweight"]["input_types"] == observations["large"]["input_types"] == ["numpy"]
    assert four_device_observations["input_types"] == ["jax"]


def test_a_lightweight_step_is_dispatched_asynchronously_without_prefetching(observations):
    lightweight = observations["lightweight"]
    assert lightweight["is_lightweight"]
    assert not lightweight["prefetches"]
    assert lightweight["max_pending_steps"] == trainer.MAX_PENDING_STEPS


def test_any_other_step_is_synchronous_with_prefetching(observations, four_device_observations):
    for run_observations in (observations["large"], four_device_observations):
        assert not run_observations["is_lightweight"]
        assert run_observations["prefetches"]
        assert run_observations["max_pending_steps"] == 0


def test_asynchronous_dispatch_changes_no_result(runs_directory):
    assert read_exact_results(runs_directory / "lightweight") == read_exact_results(runs_directory / "large")


@pytest.mark.usefixtures("four_device_observations")
@pytest.mark.parametrize("name", ["lightweight", "resumed"])
def test_one_device_agrees_with_four(runs_directory, name):
    assert_close(
        read_numeric_results(runs_directory / name), read_numeric_results(runs_directory / "four_devices")
    )


def test_a_signal_records_the_pending_steps_before_saving(observations):
    assert observations["interrupted"]["recorded_steps"] == list(range(1, INTERRUPTED_STEP_INDEX + 2))
    assert observations["resumed"]["recorded_steps"] == list(range(INTERRUPTED_STEP_INDEX + 2, 25))


def test_resuming_within_an_epoch_is_exact(runs_directory):
    assert read_exact_results(runs_directory / "resumed") == read_exact_results(
        runs_directory / "lightweight"
    )


@pytest.mark.parametrize("name", HEAD_SCHEDULES)
def test_a_head_fitted_on_one_device_agrees_with_four(tmp_path, runs_directory, observations, name):
    images, _ = make_toy_data()["test"]
    single_device_probabilities = np.array(observations[name])
    assert_close(
        ft.load(runs_directory / name, StagedToyModel()).probabilities(images), single_device_probabilities
    )
    # The iteration at which L-BFGS stops depends on rounding.
    expected = train_toy_model(tmp_path, schedule=HEAD_SCHEDULES[name]).probabilities(images)
    assert_close(single_device_probabilities, expected, 2e-2)


if __name__ == "__main__":
    train_single_device_runs(Path(sys.argv[1]))
