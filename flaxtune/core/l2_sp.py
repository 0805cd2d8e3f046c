"""L2-SP regularization: an L2 penalty on the distance from the pretrained weights, and not from zero."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from flaxtune.core.checks import check_group_names, check_label_fn, check_number, check_params_provided
from flaxtune.core.labels import LabelFn, preserve_variable_types
from flaxtune.core.members import label_tree, own_slices, with_slices
from flaxtune.core.paths import PyTree
from flaxtune.core.precision import cast_like, check_trainable_dtypes, upcast_half


class PretrainedState(NamedTuple):
    """The state of `l2_sp`."""

    groups: dict[str, optax.EmptyState]  # stores only the group names, which `carry_state` compares
    pretrained: PyTree  # the parameters of those groups, as passed to `init`


def l2_sp(strength: float, labels: LabelFn, groups: Collection[str]) -> optax.GradientTransformation:
    """Add the gradient of the L2-SP penalty, `strength / 2 * |weights - pretrained|^2`, to the gradients.

    Chain it before the optimizer. The pretrained weights are the parameters passed to `init`, and
    `carry_state` preserves them across phases.

    Args:
        strength: the coefficient of the penalty.
        labels: a label function.
        groups: the groups to regularize, typically all that are trainable in any phase, except newly
            initialized ones such as the head.

    Returns:
        A transformation whose state is a copy of only those groups.

    >>> import flaxtune as ft
    >>> tx = l2_sp(0.5, ft.by_depth(["body", "head"]), ["body"])
    >>> state = tx.init({"body": 1.0, "head": 1.0})
    >>> grads, _ = tx.update({"body": 0.0, "head": 0.0}, state, {"body": 3.0, "head": 3.0})
    >>> jax.tree.map(float, grads)
    {'body': 1.0, 'head': 0.0}
    """
    weight_decay = optax.add_decayed_weights(check_number("strength", strength))
    labels = preserve_variable_types(check_label_fn(labels))
    groups = check_group_names("groups", groups)

    def init_fn(params: PyTree) -> PretrainedState:
        selected_params = own_slices(params, label_tree(labels, params, groups), groups)
        check_trainable_dtypes(selected_params)
        # Copy, because the caller may donate the parameters' buffers.
        pretrained = jax.tree.map(jnp.copy, selected_params)
        return PretrainedState(dict.fromkeys(groups, optax.EmptyState()), pretrained)

    def update_fn(grads: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, PretrainedState]:
        check_params_provided("l2_sp", params)
        param_labels = label_tree(labels, params)
        selected_grads = own_slices(grads, param_labels, groups)
        selected_params = own_slices(params, param_labels, groups)
        differences = jax.tree.map(
            lambda current, pretrained: upcast_half(current) - upcast_half(pretrained),
            selected_params,
            state.pretrained,
        )
        penalized_grads, _ = weight_decay.update(selected_grads, optax.EmptyState(), differences)
        return with_slices(grads, cast_like(penalized_grads, selected_grads), param_labels, groups), state

    return optax.GradientTransformation(init_fn, update_fn)  # type: ignore[arg-type]
