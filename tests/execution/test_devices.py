"""Runs on different numbers of devices and hosts agree."""

import json
import signal
import subprocess
import sys

import pytest

import flaxtune as ft
from tests.helpers.network import wrap_in_loopback_namespace
from tests.helpers.toy_runs import (
    StagedToyModel,
    assert_close,
    drop_timings,
    get_caching_environment,
    get_subprocess_environment,
    load_last_weights,
    make_toy_data,
    to_leaf_bytes,
    train_toy_model,
)

pytestmark = pytest.mark.slow

# The iteration at which L-BFGS stops depends on rounding, so these phases take only gradient steps.
PHASES = [
    {"rates": {"head": 0.05, "middle": 0.05}, "epochs": 2},
    {"rates": {"head": 0.02, "middle": 0.02, "first": 0.02}, "epochs": 2},
]
SETTINGS = {"schedule": PHASES, "optimizer": "sgd", "augment": {"flip": True}}

# Besides those of `fine_tune`, its settings may have `data_variant` and `export`.
TRAINING_SCRIPT = """
import json, os, signal, sys
import jax

directory = sys.argv[1]
settings = json.loads(sys.argv[2])
kill_step = int(sys.argv[3])
if "distributed" in settings:
    jax.distributed.initialize(**settings["distributed"])

from flaxtune.data.images import loader
from flaxtune.execution.stage_runner import StageRunner
from flaxtune.training.train_step import TrainStep
from flaxtune.training.trainer import Trainer
from tests.helpers.toy_runs import make_toy_data, train_toy_model

def add_hook(owner, name, hook):
    function = getattr(owner, name)
    setattr(owner, name, lambda *args: hook(*args) or function(*args))

def kill_at_step(self, state, learning_rates, step_index, *_):
    if step_index == kill_step:
        os.kill(os.getpid(), signal.SIGKILL)

def count_first_stage_rows(self, depth, weights, previous, length):
    if depth == 1:
        row_counts.append(len(previous.values))

read_images = []
row_counts = []
add_hook(TrainStep, "__call__", kill_at_step)
add_hook(loader, "read_image", read_images.append)
add_hook(StageRunner, "run_stage", count_first_stage_rows)
# Hosts that make collective calls from two threads at once may make them in different orders.
Trainer.run = jax.thread_guard(True)(Trainer.run)

data = make_toy_data()
if data_variant := settings.pop("data_variant", None):
    images, labels = data["train"]
    if jax.process_index() == 1 and data_variant == "missing example":
        data["train"] = (images[1:], labels[1:])
    if data_variant == "corrupt images":
        data["train"] = ([b"no image" if jax.process_index() == 1 else image for image in images], labels)
    data["test"] = tuple(column[:1] for column in data["test"])  # the second host's shard is then empty
should_export = settings.pop("export", False)
run = train_toy_model(directory, data=data, **settings)
with open(f"{directory}-{jax.process_index()}.json", "w") as file:
    json.dump({"image_reads": len(read_images), "first_stage_rows": sum(row_counts)}, file)
if jax.process_index() == 0:  # on one host only, as in a user's script
    run.predict(data["val"][0])
    if should_export:
        run.export(f"{directory}-export", format="onnx")
"""

# It runs in a private network namespace, where the fixed port is free.
TWO_HOST_LAUNCHER = """
import json, subprocess, sys

script, directory, settings, kill_step = sys.argv[1:]
cluster = {"num_processes": 2, "cluster_detection_method": "deactivate", "heartbeat_timeout_seconds": 10}
cluster |= dict.fromkeys(["coordinator_address", "coordinator_bind_address"], "127.0.0.1:29500")
hosts = []
for index, host_kill_step in enumerate(["-1", kill_step]):
    host_settings = json.dumps(json.loads(settings) | {"distributed": cluster | {"process_id": index}})
    hosts.append(subprocess.Popen([sys.executable, "-c", script, directory, host_settings, host_kill_step]))
try:
    return_code = hosts[1].wait(200) or hosts[0].wait(200)
finally:
    for host in hosts:
        host.kill()
        host.wait()
sys.exit(bool(return_code))
"""


def train_on_devices(device_count, directory, kill_step=-1, **settings):
    """Train in a subprocess with `device_count` devices, and return its exit code."""
    command = [
        sys.executable,
        "-c",
        TRAINING_SCRIPT,
        directory,
        json.dumps(SETTINGS | settings),
        str(kill_step),
    ]
    return subprocess.run(command, env=get_caching_environment(device_count)).returncode


def train_on_two_hosts(directory, kill_step=-1, **settings):
    """Train in two processes with two devices each, and return 1 if either fails."""
    arguments = [TRAINING_SCRIPT, directory, json.dumps(SETTINGS | settings), kill_step]
    command = wrap_in_loopback_namespace(sys.executable, "-c", TWO_HOST_LAUNCHER, *arguments)
    cache_variables = {
        "JAX_COMPILATION_CACHE_DIR": directory.parent,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    return subprocess.run(command, env=get_subprocess_environment(2) | cache_variables).returncode


def read_numeric_results(directory):
    run = ft.load(directory)
    metrics = [
        [value for value in record.values() if isinstance(value, float)]
        for record in drop_timings(run.history)
    ]
    return load_last_weights(directory), metrics, run.summary["test"]["loss"], run.summary["test"]["examples"]


@pytest.fixture(scope="module")
def four_device_results(tmp_path_factory):
    return read_numeric_results(train_toy_model(tmp_path_factory.mktemp("four_devices"), **SETTINGS).folder)


@pytest.fixture(scope="module")
def two_host_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("two_hosts") / "run"
    assert train_on_two_hosts(directory) == 0
    return read_numeric_results(directory)


@pytest.fixture(scope="module")
def uneven_batch_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("uneven_batch") / "run"
    assert train_on_two_hosts(directory, schedule="default", batch_size=7) == 0
    return directory


@pytest.mark.parametrize("batch_size", [8, 7])
def test_one_two_and_four_devices_agree(tmp_path, batch_size):
    train_toy_model(tmp_path / "4", batch_size=batch_size, **SETTINGS)
    for device_count in (1, 2):
        directory = tmp_path / str(device_count)
        assert train_on_devices(device_count, directory, batch_size=batch_size) == 0
        assert_close(read_numeric_results(directory), read_numeric_results(tmp_path / "4"))


def test_a_run_resumes_on_a_different_device_count(tmp_path, four_device_results):
    assert train_on_devices(2, tmp_path / "run", kill_step=8) == -signal.SIGKILL
    train_toy_model(tmp_path / "run", **SETTINGS)
    assert_close(read_numeric_results(tmp_path / "run"), four_device_results)


@pytest.mark.multihost
def test_two_hosts_agree_with_one(two_host_results, four_device_results):
    assert_close(two_host_results, four_device_results)


@pytest.mark.multihost
def test_two_hosts_resume_exactly_after_one_is_killed(tmp_path, two_host_results):
    directory = tmp_path / "run"
    assert train_on_two_hosts(directory, kill_step=14) == 1
    assert len((directory / "metrics.jsonl").read_text().splitlines()) == 2
    assert train_on_two_hosts(directory) == 0
    assert to_leaf_bytes(read_numeric_results(directory)) == to_leaf_bytes(two_host_results)


@pytest.mark.multihost
def test_two_hosts_fit_the_head_and_train_on_an_uneven_batch(tmp_path, uneven_batch_directory):
    images, _ = make_toy_data()["test"]
    single_host_run = train_toy_model(tmp_path, batch_size=7, **SETTINGS | {"schedule": "default"})
    run = ft.load(uneven_batch_directory, StagedToyModel())
    assert_close(run.probabilities(images), single_host_run.probabilities(images), 2e-2)


@pytest.mark.multihost
def test_each_host_processes_only_its_shard(uneven_batch_directory):
    files = [uneven_batch_directory.with_name(f"run-{index}.json") for index in range(2)]
    host_counts = [json.loads(file.read_text()) for file in files]
    # Each training image passes the frozen stage on one host, once for each of two views in eight epochs.
    assert 2 * 43 + 13 + 11 <= sum(counts["first_stage_rows"] for counts in host_counts) <= 43 + 56 + 13 + 11
    assert all(0 < counts["image_reads"] < 43 + 13 + 11 for counts in host_counts)


@pytest.mark.multihost
def test_two_hosts_fit_a_kernel_head_with_sharded_weights_and_an_empty_test_shard(tmp_path):
    schedule = [PHASES[0], {"rates": {"head": 0}, "solve": True, "wide": True}]
    settings = {
        "schedule": schedule,
        "shard_weights": True,
        "data_variant": "one test example",
        "export": True,
    }
    assert train_on_two_hosts(tmp_path / "two", **settings) == 0
    assert (tmp_path / "two-export" / "model.onnx").is_file()
    single_host_run = train_toy_model(tmp_path / "one", **SETTINGS | {"schedule": schedule})
    run = ft.load(tmp_path / "two")
    expected_losses = [record["val_loss"] for record in single_host_run.history]
    assert_close([record["val_loss"] for record in run.history], expected_losses, 1e-2)
    assert run.summary["test"]["examples"] == 1


@pytest.mark.multihost
@pytest.mark.parametrize(
    ("data_variant", "message"),
    [("missing example", "hosts see different data"), ("corrupt images", "cannot be read")],
)
def test_a_data_error_on_the_second_host_is_reported_before_anything_is_written(
    tmp_path, capfd, data_variant, message
):
    assert train_on_two_hosts(tmp_path / "run", data_variant=data_variant) == 1
    assert message in capfd.readouterr().err
    assert not (tmp_path / "run").exists()
