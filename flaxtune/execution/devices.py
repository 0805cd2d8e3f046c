"""Array placement and communication between hosts. Batches are sharded; weights are replicated or sharded."""

import dataclasses
import json
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from flaxtune.core.paths import PyTree
from flaxtune.data.scan import Hosts
from flaxtune.ops.backend import is_cpu_backend


def get_sharding(*, batch: bool = False, local: bool = False) -> NamedSharding:
    """Return a sharding over a one-dimensional mesh.

    Args:
        batch: shard the first axis. Otherwise the array is replicated.
        local: use only this host's devices.
    """
    devices = jax.local_devices() if local else sorted(jax.devices(), key=lambda device: device.process_index)
    mesh = Mesh(np.array(devices), ("batch",))
    return NamedSharding(mesh, PartitionSpec("batch") if batch else PartitionSpec())


def round_to_device_count(batch_size: int) -> int:
    """Return `batch_size` rounded up to a multiple of the device count. A training step drops the padding."""
    return batch_size + -batch_size % jax.device_count()


@dataclasses.dataclass(frozen=True)
class ShardingPolicy:
    """The placement of weights and optimizer state.

    Attributes:
        is_sharded: shard each matrix along one axis. Otherwise every array is replicated.
    """

    is_sharded: bool = False

    def get_shardings(self, tree: PyTree, *, local: bool = False) -> PyTree:
        """Return the sharding of each leaf, over all devices or only the `local` ones."""
        replicated = get_sharding(local=local)

        def get_leaf_sharding(leaf: Any) -> NamedSharding:
            divisible_axes = [
                axis for axis, size in enumerate(leaf.shape) if size % replicated.mesh.size == 0
            ]
            # A depthwise kernel is small, and sharding it would make the devices exchange feature maps.
            is_matrix = len(leaf.shape) >= 2 and leaf.shape[-2] > 1
            if not (self.is_sharded and is_matrix and divisible_axes):
                return replicated
            longest_axis = max(divisible_axes, key=leaf.shape.__getitem__)
            return NamedSharding(replicated.mesh, PartitionSpec(*[None] * longest_axis, "batch"))

        return jax.tree.map(get_leaf_sharding, tree)

    def put_global(self, tree: PyTree) -> PyTree:
        """Return `tree` on the devices of all hosts. Each host must have all of each local leaf."""
        if jax.process_count() == 1:
            return jax.device_put(tree, self.get_shardings(tree))

        def put_leaf(leaf: Any, sharding: NamedSharding) -> jax.Array:
            if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
                return jax.device_put(leaf, sharding)
            return jax.make_array_from_callback(leaf.shape, sharding, np.asarray(leaf).__getitem__)

        return jax.tree.map(put_leaf, tree, self.get_shardings(tree))

    def put_local(self, tree: PyTree) -> PyTree:
        """Return `tree` on this host's devices only."""

        def make_addressable(leaf: Any) -> Any:
            if not isinstance(leaf, jax.Array) or leaf.is_fully_addressable:
                return leaf
            return leaf.addressable_data(0) if leaf.is_fully_replicated else gather_to_host(leaf)

        return jax.device_put(jax.tree.map(make_addressable, tree), self.get_shardings(tree, local=True))


def shard_local_batch(batch: PyTree) -> PyTree:
    """Return `batch` sharded over this host's devices."""
    if is_cpu_backend() and jax.device_count() == 1:  # passing NumPy arrays directly is faster there
        return batch
    return jax.device_put(batch, get_sharding(batch=True, local=True))


def make_global_batch(local_batch: PyTree) -> PyTree:
    """Return the batch of all hosts' rows, sharded over all devices. No device array is copied to a host."""
    local_batch = shard_local_batch(local_batch)
    if jax.process_count() == 1:
        return local_batch

    def make_global_array(leaf: jax.Array) -> jax.Array:
        global_shape = (len(leaf) * jax.process_count(), *leaf.shape[1:])
        shards = [shard.data for shard in leaf.addressable_shards]
        return jax.make_array_from_single_device_arrays(global_shape, get_sharding(batch=True), shards)

    return jax.tree.map(make_global_array, local_batch)


def gather_to_host(tree: PyTree) -> PyTree:
    """Return NumPy arrays, which may share memory with the leaves. Sharded leaves make it collective."""

    def gather_leaf(leaf: Any) -> np.ndarray:
        has_remote_shards = isinstance(leaf, jax.Array) and not (
            leaf.is_fully_addressable or leaf.is_fully_replicated
        )
        return np.asarray(multihost_utils.process_allgather(leaf, tiled=True) if has_remote_shards else leaf)

    return jax.tree.map(gather_leaf, tree)


def copy_to_host(tree: PyTree) -> PyTree:
    """Return NumPy copies, which stay valid after the leaves' buffers are donated."""
    return jax.tree.map(np.array, gather_to_host(tree))


def broadcast_from_main(tree: PyTree) -> PyTree:
    """Return the main host's arrays on every host, whose arithmetic may have rounded differently."""
    if jax.process_count() == 1:
        return tree
    main_tree = multihost_utils.broadcast_one_to_all(tree)
    return jax.tree.map(lambda leaf, main_leaf: np.asarray(main_leaf, leaf.dtype), tree, main_tree)


def allgather_rows(rows: np.ndarray) -> list[np.ndarray]:
    """Return each host's `rows` on every host. The row counts may differ."""
    row_counts = multihost_utils.process_allgather(np.int32(len(rows)))
    padded_rows = multihost_utils.process_allgather(np.resize(rows, (row_counts.max(), *rows.shape[1:])))
    return [host_rows[:row_count] for host_rows, row_count in zip(padded_rows, row_counts, strict=True)]


def get_hosts() -> Hosts:
    """Return this process's index, the process count, and a function that gathers JSON values."""

    def allgather_json(value: Any) -> list[Any]:
        encoded_values = allgather_rows(np.frombuffer(json.dumps(value).encode(), np.uint8))
        return [json.loads(encoded.tobytes()) for encoded in encoded_values]

    return Hosts(jax.process_index(), jax.process_count(), allgather_json)


def is_set_on_any_host(flags: Any) -> np.ndarray:
    """Return whether each of `flags` is set on any host. The call is also a barrier."""
    flags = np.asarray(flags, bool)
    return flags if jax.process_count() == 1 else multihost_utils.process_allgather(flags).any(0)


def is_main_host() -> bool:
    """Return whether this is the process that writes files."""
    return jax.process_index() == 0
