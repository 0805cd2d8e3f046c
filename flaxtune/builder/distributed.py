"""Joining the other hosts of a multi-host run."""

import os
from collections.abc import Mapping
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from flaxtune.config.schema import ClusterConfig, Config
from flaxtune.data.example import Source
from flaxtune.data.scan import SINGLE_HOST, Hosts, hash_bytes
from flaxtune.errors import InputError
from flaxtune.execution import devices


def is_multi_host(config: Config) -> bool:
    """Return whether the run will join other hosts, or the calling script already has."""
    return bool(config.distributed) or (jax.distributed.is_initialized() and jax.process_count() > 1)


def join_cluster(cluster: ClusterConfig | None) -> Hosts:
    """Initialize JAX's distributed runtime if `cluster` is set, and return the hosts of this run."""
    if cluster and not jax.distributed.is_initialized():  # a script may have joined by itself
        overrides: dict[str, Any] = {
            "local_device_ids": cluster.local_device_ids or list_slurm_node_gpus(os.environ)
        }
        try:
            jax.distributed.initialize(**cluster.model_dump() | overrides)
        except ValueError as error:
            raise InputError(f"Cannot join the other hosts: {error} Set it under `distributed`.") from None
        except jax.errors.JaxRuntimeError as error:
            raise InputError(f"Cannot join the other hosts: {error}") from None
        except RuntimeError as error:  # JAX has already started
            raise InputError(
                f"Cannot join the other hosts: {error} A script that builds a module or an array first must "
                "begin with jax.distributed.initialize()."
            ) from None
    if jax.process_count() == 1:
        return SINGLE_HOST
    # A GPU host that loads a function from the cache skips its autotuning, for which the others then wait.
    # On CPUs, a step from the cache never completes its collectives.
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()  # or what JAX decided at its first compilation stands
    return devices.get_hosts()


def list_slurm_node_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Return all of a node's GPUs if one Slurm task has the node, where JAX would give it only one.

    >>> list_slurm_node_gpus({"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_GPUS_ON_NODE": "4"})
    [0, 1, 2, 3]
    """
    task_count = environment.get("SLURM_NTASKS")
    if task_count is None or task_count != environment.get("SLURM_STEP_NUM_NODES"):
        return None
    return list(range(int(environment.get("SLURM_GPUS_ON_NODE", 0)))) or None


def check_same_examples(source: Source, hosts: Hosts) -> None:
    """Raise unless every host lists the same examples, labels, splits and groups."""
    if hosts.process_count == 1:
        return
    listing = repr([(e.name, e.label, e.split, e.group) for e in source.examples])
    listings = hosts.gather([len(source.examples), hash_bytes(listing.encode())])
    if other_host := next((host for host, entry in enumerate(listings) if entry != listings[0]), None):
        raise InputError(
            f"The hosts see different data: host 0 lists {listings[0][0]} examples, and host {other_host} "
            f"lists {listings[other_host][0]}, or other names or labels. Give all of them the same files."
        )
