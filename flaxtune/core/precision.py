"""Mixed precision: float32 master weights for half-precision parameters, and dtypes that cannot train."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from flaxtune.core.paths import PyTree, is_box, unbox
from flaxtune.errors import InputError


class MasterState(NamedTuple):
    """The optimizer state of a group that has half-precision leaves."""

    master: PyTree  # a float32 copy of each half-precision leaf
    inner: optax.OptState


def wrap_with_master_weights(
    tx: optax.GradientTransformationExtraArgs, keep_master: Any
) -> optax.GradientTransformationExtraArgs:
    """Run `tx` on a float32 master copy of each half-precision leaf, so that small updates accumulate.

    The update of such a leaf is its master weight minus its current value. Without half-precision leaves, the
    result has the same updates and state as `tx`.

    Args:
        tx: the transformation to wrap.
        keep_master: a bool or a boolean array. If false, the master weights are reset from the parameters.
    """

    def init_fn(params: PyTree) -> optax.OptState:
        if not _find_half_indices(params):
            return tx.init(params)
        master = jax.tree.map(_create_master_copy, params, is_leaf=is_box)
        return MasterState(master, tx.init(jax.tree.map(upcast_half, params)))

    def update_fn(grads: PyTree, state: Any, params: PyTree = None, **extra_args: Any) -> tuple[PyTree, Any]:
        if not isinstance(state, MasterState):
            _check_no_half_leaves(params)
            return tx.update(grads, state, params, **extra_args)
        masters, master_treedef = jax.tree.flatten(state.master)
        half_indices, weights = _get_half_weights(grads, params, masters)
        masters = [
            _sync_master(master, weight, keep_master) for master, weight in zip(masters, weights, strict=True)
        ]
        master_params = None if params is None else _replace_leaves(params, half_indices, masters)
        updates, inner_state = tx.update(
            jax.tree.map(upcast_half, grads), state.inner, master_params, **extra_args
        )
        masters = optax.tree.add(masters, _take_leaves(updates, half_indices))
        # Without `params`, the next step assumes that each weight is exactly its rounded master weight.
        targets = _round_like(masters, weights) if params is None else masters
        half_updates = optax.tree.sub(targets, list(map(upcast_half, weights)))
        updates = cast_like(_replace_leaves(updates, half_indices, half_updates), grads)
        return updates, MasterState(jax.tree.unflatten(master_treedef, masters), inner_state)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)  # type: ignore[arg-type]


def upcast_half(leaf: Any) -> Any:
    """Cast a half-precision array to float32, and return any other leaf unchanged."""
    return jnp.asarray(leaf, jnp.float32) if _is_half_precision(leaf) else leaf


def cast_like(tree: PyTree, reference: PyTree) -> PyTree:
    """Cast each leaf of `tree` to the dtype of the corresponding leaf of `reference`."""

    def cast_leaf(leaf: Any, reference_leaf: Any) -> Any:
        dtype = getattr(reference_leaf, "dtype", None)
        if dtype is None or getattr(leaf, "dtype", None) == dtype:
            return leaf
        return jnp.asarray(leaf, jax.dtypes.canonicalize_dtype(dtype))

    return jax.tree.map(cast_leaf, tree, reference)


def has_trainable_dtype(leaf: Any) -> bool:
    """Return False for arrays of integers, booleans or floats of at most 8 bits, and True otherwise."""
    dtype = getattr(leaf, "dtype", None)
    return dtype is None or (jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize > 1)


def check_trainable_dtypes(trainable_params: PyTree) -> None:
    """Raise `InputError` if any leaf of `trainable_params` has a dtype that cannot be trained."""
    for path, leaf in jax.tree.leaves_with_path(trainable_params, is_leaf=is_box):
        if not has_trainable_dtype(unbox(leaf)):
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            raise InputError(
                f"{name!r} has dtype {unbox(leaf).dtype}, which cannot be trained, but its group has a "
                "learning rate. Assign such leaves to a separate group, list it first, and leave it frozen."
            )


def zero_untrainable_grads(grads: PyTree, params: PyTree) -> PyTree:
    """Replace the gradients of untrainable dtypes, such as float0, with zeros that Optax can apply."""
    if params is None:
        return jax.tree.map(lambda grad: jnp.zeros(grad.shape, bool) if _is_float0(grad) else grad, grads)
    return jax.tree.map(
        lambda grad, leaf: grad if has_trainable_dtype(leaf) else jnp.zeros_like(leaf), grads, params
    )


def _sync_master(master: jax.Array, weight: jax.Array, keep_master: Any) -> jax.Array:
    """Return `master`, but `weight` where they differ by more than rounding, as after an external write."""
    dtype_info = jnp.finfo(weight.dtype)
    upcast_weight = upcast_half(weight)
    tolerance = float(dtype_info.eps) * jnp.abs(upcast_weight) + float(dtype_info.smallest_subnormal)
    return jnp.where(keep_master & (jnp.abs(master - upcast_weight) <= tolerance), master, upcast_weight)


def _get_half_weights(grads: PyTree, params: PyTree, masters: list[jax.Array]) -> tuple[list[int], list[Any]]:
    """Return the indices and values of the half-precision leaves. Without `params`, round `masters`."""
    half_indices = _find_half_indices(grads if params is None else params)
    if len(half_indices) != len(masters):
        raise InputError(
            f"tx.update received {len(half_indices)} half-precision leaves of a group, but tx.init received "
            f"{len(masters)}. Keep the parameters' dtypes fixed, and call tx.update(grads, state, params)."
        )
    if params is not None:
        return half_indices, _take_leaves(params, half_indices)
    return half_indices, _round_like(masters, _take_leaves(grads, half_indices))


def _round_like(masters: list[jax.Array], references: list[Any]) -> list[jax.Array]:
    # The barrier prevents the compiler from eliding the downcast.
    return jax.lax.optimization_barrier(cast_like(masters, references))


def _check_no_half_leaves(params: PyTree) -> None:
    if _find_half_indices(params):
        raise InputError(
            "params has half-precision leaves, but the optimizer state has no float32 master weights. "
            "Reinitialize the state with tx.init(params)."
        )


def _create_master_copy(node: Any) -> Any:
    return jax.tree.map(upcast_half, node) if _find_half_indices(node) else optax.MaskedNode()


def _find_half_indices(tree: PyTree) -> list[int]:
    return [index for index, leaf in enumerate(jax.tree.leaves(tree)) if _is_half_precision(leaf)]


def _take_leaves(tree: PyTree, indices: list[int]) -> list[Any]:
    leaves = jax.tree.leaves(tree)
    return [leaves[index] for index in indices]


def _replace_leaves(tree: PyTree, indices: list[int], values: list[Any]) -> PyTree:
    leaves, treedef = jax.tree.flatten(tree)
    replacements = dict(zip(indices, values, strict=True))
    return jax.tree.unflatten(treedef, [replacements.get(index, leaf) for index, leaf in enumerate(leaves)])


def _is_half_precision(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and leaf.dtype in (jnp.bfloat16, jnp.float16)


def _is_float0(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and leaf.dtype == jax.dtypes.float0
