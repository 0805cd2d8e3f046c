"""Differentiation with respect to the trainable groups only."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

from flaxtune.core.labels import LabelFn
from flaxtune.core.members import has_any_group, list_leaf_labels, own_slices, whole_leaves, with_slices
from flaxtune.core.paths import PyTree
from flaxtune.core.precision import check_trainable_dtypes


def value_and_grad(
    loss_fn: Callable[..., Any], labels: LabelFn, rates: Collection[str], has_aux: bool = False
) -> Callable[..., tuple[Any, PyTree]]:
    """Return a function like `jax.value_and_grad(loss_fn)` that differentiates only the groups in `rates`.

    Frozen leaves get zero gradients, and the backward pass stops at the first trainable leaf. The frozen
    slices of a stacked leaf also get zeros, but a scan's backward pass covers all of its layers or none.

    Args:
        loss_fn: a function whose first argument is the parameters.
        labels: a label function.
        rates: the trainable groups, or a dict from them to their learning rates.
        has_aux: whether `loss_fn` returns a pair of the loss and auxiliary data.

    Returns:
        A function that returns the value of `loss_fn` and gradients with the structure of the parameters.

    >>> import flaxtune as ft
    >>> def loss_fn(params, x):
    ...     return params["head"] * params["body"] * x
    >>> grad_fn = value_and_grad(loss_fn, ft.by_depth(["*"]), {"head": 0.1})
    >>> jax.tree.map(float, grad_fn({"body": 2.0, "head": 3.0}, 5.0))
    (30.0, {'body': 0.0, 'head': 10.0})
    """

    @functools.wraps(loss_fn)
    def grad_fn(params: PyTree, /, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        leaves, treedef = jax.tree.flatten(params)
        leaf_labels = list_leaf_labels(labels, params, rates)
        check_trainable_dtypes(whole_leaves(params, jax.tree.unflatten(treedef, leaf_labels), rates))

        def compute_loss(trainable_leaves: dict[int, Any]) -> Any:
            all_leaves = [trainable_leaves.get(index, leaf) for index, leaf in enumerate(leaves)]
            return loss_fn(jax.tree.unflatten(treedef, all_leaves), *args, **kwargs)

        trainable_leaves = {
            index: leaf for index, leaf in enumerate(leaves) if has_any_group(leaf_labels[index], rates)
        }
        value, grads = jax.value_and_grad(compute_loss, has_aux=has_aux)(trainable_leaves)
        trainable_grads = own_slices([grads.get(index) for index in range(len(leaves))], leaf_labels, rates)
        zeros = [jnp.zeros_like(leaf) for leaf in leaves]
        return value, jax.tree.unflatten(treedef, with_slices(zeros, trainable_grads, leaf_labels, rates))

    return grad_fn
