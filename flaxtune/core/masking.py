"""Masking leaves, so that `jax.tree`, `jax.grad` and Optax skip them while the containers stay the same."""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxtune.core.paths import PyTree
from flaxtune.errors import InputError


class _UnserializableKey:
    """The pytree key of the single, empty child of a `Masked`.

    Orbax silently saves a node without children as None. It does reject a key of an unknown type, and
    includes the key's text in its error message.
    """

    def __str__(self) -> str:
        return "a masked leaf, which cannot be saved: call flaxtune.tree_unmask first"


_CHILD_KEY = _UnserializableKey()


class Masked:
    """A value stored as static data in a treedef. It compares by value, so `jit` never reuses a stale one.

    >>> Masked(np.zeros(2)) == Masked(np.zeros(2)), Masked(1) == Masked(1.0)
    (True, False)
    """

    __slots__ = ("_fingerprint", "_value")

    def __init__(self, value: Any) -> None:
        if isinstance(value, np.ndarray):
            value = value.copy()
            value.flags.writeable = False
        self._value = value
        self._fingerprint = _compute_fingerprint(value)

    @property
    def value(self) -> Any:
        """The masked value. A NumPy array is a read-only copy."""
        return self._value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Masked) and self._fingerprint == other._fingerprint

    def __hash__(self) -> int:
        return hash(self._fingerprint)

    def __repr__(self) -> str:
        return f"#{self._value!r}"


jax.tree_util.register_pytree_with_keys(
    Masked, lambda masked: ([(_CHILD_KEY, ())], masked), lambda masked, _: masked
)


def tree_mask(tree: PyTree, cond: Callable[[Any], bool] | None = None) -> PyTree:
    """Return `tree` with the leaves that satisfy `cond` masked, so that JAX and Optax skip them.

    A masked value is static: it becomes a compile-time constant of any jitted function that receives it.

    Args:
        tree: any pytree.
        cond: a predicate of a leaf. By default, it selects the leaves that are neither float nor complex.

    >>> tree = {"a": 1, "b": tree_mask(1.0, cond=lambda _: True)}
    >>> jax.tree.leaves(tree), jax.tree.map(lambda x: x + 100, tree)
    ([1], {'a': 101, 'b': #1.0})
    """
    should_mask = cond or _is_nondifferentiable
    return jax.tree.map(lambda leaf: Masked(leaf) if should_mask(leaf) else leaf, tree)


def tree_unmask(tree: PyTree) -> PyTree:
    """Return `tree` with every masked leaf restored. This is the inverse of `tree_mask`.

    >>> tree_unmask(tree_mask({"name": "relu", "w": 1.0}))
    {'name': 'relu', 'w': 1.0}
    """
    return jax.tree.map(lambda node: node.value if _is_masked(node) else node, tree, is_leaf=_is_masked)


def _is_masked(node: Any) -> bool:
    return isinstance(node, Masked)


def _is_nondifferentiable(leaf: Any) -> bool:
    if hasattr(leaf, "dtype"):
        return not jnp.issubdtype(leaf.dtype, jnp.inexact)
    return not isinstance(leaf, float | complex)


def _compute_fingerprint(value: Any) -> tuple[Any, ...]:
    """Return a hashable key that is equal only for values of the same type and content."""
    if isinstance(value, jax.core.Tracer):
        raise InputError(
            "A tracer cannot be masked, because it would escape its trace. Call tree_mask outside jit, "
            "grad and vmap, or freeze the value with flaxtune.value_and_grad or jax.lax.stop_gradient."
        )
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value.dtype, _compute_fingerprint(jax.random.key_data(value))
    if isinstance(value, jax.Array | np.ndarray | np.generic | float | complex):
        # Compare bytes, because NaN != NaN and -0.0 == 0.0.
        array = np.asarray(value)
        digest = hashlib.blake2b(array.tobytes()).digest()
        return type(value), array.dtype, array.shape, getattr(value, "weak_type", False), digest
    try:
        hash(value)
    except TypeError:
        raise InputError(
            f"A {type(value).__name__} cannot be masked: it is unhashable, so jit could not detect a change. "
            "Use an array or a hashable value."
        ) from None
    return type(value), value
