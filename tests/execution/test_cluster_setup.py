"""Setting up a process on a cluster: joining the other hosts, locking, and choosing GPUs."""

import errno
import fcntl
import os
import socket

import jax
import pytest

import flaxtune as ft
from flaxtune.builder.distributed import join_cluster
from flaxtune.config.schema import ClusterConfig
from flaxtune.process import select_shard_gpu
from flaxtune.storage.output_directories import lock_directory
from tests.helpers.toy_runs import StagedToyModel, make_toy_data, train_toy_model


def test_joining_after_jax_has_started_is_an_error_with_advice(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:  # reserves a port that no other process uses
        address = f"127.0.0.1:{server.getsockname()[1]}"
        cluster = {"num_processes": 2, "process_id": 1, "cluster_detection_method": "deactivate"}
        cluster |= {"coordinator_address": address, "coordinator_bind_address": address}
        with pytest.raises(ft.InputError, match=r"begin with jax\.distributed\.initialize"):
            train_toy_model(tmp_path, distributed=cluster)


@pytest.mark.parametrize(("configured_ids", "expected_ids"), [(None, [0, 1, 2]), ([1], [1])])
def test_a_slurm_task_with_its_own_node_uses_all_gpus_by_default(monkeypatch, configured_ids, expected_ids):
    arguments = {}
    environment = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_GPUS_ON_NODE": "3"}
    monkeypatch.setattr(jax.distributed, "initialize", arguments.update)
    monkeypatch.setattr(os, "environ", environment)
    join_cluster(ClusterConfig(local_device_ids=configured_ids))
    assert list(arguments["local_device_ids"]) == expected_ids


def test_a_time_budget_is_rejected_if_the_script_has_joined_other_hosts(tmp_path, monkeypatch):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(ft.InputError, match="Several hosts would each measure"):
        ft.fine_tune(make_toy_data(), StagedToyModel(), tmp_path, minutes=1, quiet=True)


def test_a_stale_lock_file_does_not_block_a_file_system_without_flock(tmp_path, monkeypatch):
    def raise_not_implemented(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_not_implemented)
    (tmp_path / ".lock").write_text("1\nanother-node\n")
    with lock_directory(tmp_path):
        (tmp_path / "written").touch()
    assert (tmp_path / "written").exists()


@pytest.mark.parametrize(
    ("shard", "environment", "expected_gpu"),
    [("1/3", {}, "0"), ("2/3", {}, "1"), ("3/3", {}, "0"), ("1/3", {"CUDA_VISIBLE_DEVICES": "5"}, "5")],
)
def test_comparison_shards_take_gpus_round_robin_unless_one_is_set(
    tmp_path, monkeypatch, shard, environment, expected_gpu
):
    for name in ("nvidia0", "nvidia1", "nvidiactl"):
        (tmp_path / name).touch()
    monkeypatch.setattr(os, "environ", dict(environment))
    select_shard_gpu(shard, tmp_path)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == expected_gpu
