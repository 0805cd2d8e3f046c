"""The gradient transformation of one group, or of one layer of a stack."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from flaxtune.core.injected_hyperparams import has_injected_hyperparams, update_injected_learning_rate
from flaxtune.core.paths import PyTree, find_nodes_of_type
from flaxtune.core.precision import cast_like, check_trainable_dtypes, wrap_with_master_weights
from flaxtune.errors import InputError

OptimizerFactory = Callable[[Any], optax.GradientTransformation]
Predicate = bool | jax.Array

_LINE_SEARCH_MESSAGE = (
    "A line search, as in optax.lbfgs, updates all parameters jointly, so it cannot run per group. "
    "Use functools.partial(optax.lbfgs, linesearch=None), or mask the frozen leaves with flaxtune.tree_mask "
    "and use the optimizer directly."
)
# The optimizers that need all parameters at once, identified by the type of their state.
_UNSUPPORTED_OPTIMIZER_MESSAGES = {
    optax.ScaleByZoomLinesearchState: _LINE_SEARCH_MESSAGE,
    optax.ScaleByBacktrackingLinesearchState: _LINE_SEARCH_MESSAGE,
    optax.LookaheadState: (
        "optax.lookahead keeps two copies of all parameters, so it cannot run per group. "
        "Apply it as the outer transformation: optax.lookahead(flaxtune.optimizer(...), ...)."
    ),
    optax.contrib.HutchinsonState: (
        "optax.contrib.sophia evaluates the loss on all parameters, so it cannot run per group. "
        "Mask the frozen leaves with flaxtune.tree_mask, and use the optimizer directly."
    ),
    optax.contrib.DifferentiallyPrivateAggregateState: (
        "optax.contrib.dpsgd clips the global norm of each example's gradient, so it cannot run per group. "
        "Chain optax.contrib.differentially_private_aggregate(...) before flaxtune.optimizer(optax.sgd, ...)."
    ),
}


class GroupStepConfig(NamedTuple):
    """How one group is updated at one step. For a stack, each array has one entry per layer.

    A predicate that is a Python bool is static, and adds no operations to the compiled step.

    Attributes:
        learning_rate: the learning rate at this step.
        is_relative: whether each tensor's update is multiplied by that tensor's scale.
        is_trainable: whether the group is trainable at this step.
        refresh_scales: whether the tensor scales are recomputed at this step.
        keep_state: whether the group is trainable at both this step and the previous one, if there was one.
        previous_learning_rate: set only if the optimizer state contains injected hyperparameters.
    """

    learning_rate: Any
    is_relative: Predicate = False
    is_trainable: Predicate = True
    refresh_scales: Predicate = False
    keep_state: Predicate = True
    previous_learning_rate: Any = None


def create_group_transform(
    factory: OptimizerFactory,
    config: GroupStepConfig,
    scales: list[jax.Array] | None,
    reset_before_step: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Return the transformation that updates one group at one step.

    Args:
        factory: a function from a learning rate to an optimizer.
        config: the group's configuration at this step.
        scales: a multiplier for each leaf's update, if the learning rate is relative.
        reset_before_step: by default, a frozen group's state is held at its initial value. If true, the state
            is instead reset before each step without `config.keep_state`, which lets the compiler update it
            in place. The caller must then discard the updates of a frozen step.
    """
    tx = optax.with_extra_args_support(factory(config.learning_rate))

    def init_fn(params: PyTree) -> PyTree:
        check_trainable_dtypes(params)
        state = tx.init(params)
        _check_optimizer_supported(state)
        return state

    def update_fn(
        grads: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, PyTree]:
        def init_state(learning_rate: Any) -> PyTree:
            return cast_like(factory(learning_rate).init(grads if params is None else params), state)

        if reset_before_step and config.keep_state is not True:
            state = select_tree(config.keep_state, state, init_state(config.learning_rate))
        if has_injected_hyperparams(state):
            state = update_injected_learning_rate(
                state, init_state, config.previous_learning_rate, config.learning_rate
            )
        updates, new_state = tx.update(grads, state, params, **extra_args)
        if scales is not None:
            multipliers = select_tree(config.is_relative, scales, [1.0] * len(scales))
            multiplier_tree = jax.tree.unflatten(jax.tree.structure(updates), multipliers)
            updates = jax.tree.map(jnp.multiply, updates, multiplier_tree)
        # A float32 learning rate would otherwise promote half-precision updates and moments.
        updates, new_state = cast_like((updates, new_state), (grads, state))
        if reset_before_step or config.is_trainable is True:
            return updates, new_state
        # A frozen group keeps its initial state, ready for the step at which it is unfrozen.
        frozen_result = (optax.tree.zeros_like(updates), init_state(config.learning_rate))
        return select_tree(config.is_trainable, (updates, new_state), frozen_result)

    group_tx = optax.GradientTransformationExtraArgs(init_fn, update_fn)  # type: ignore[arg-type]
    return wrap_with_master_weights(group_tx, config.keep_state)


def select_tree(predicate: Predicate, on_true: PyTree, on_false: PyTree) -> PyTree:
    """Apply `jnp.where` to each pair of leaves, or select at trace time if `predicate` is a Python bool."""
    if isinstance(predicate, bool):
        return on_true if predicate else on_false
    return jax.tree.map(lambda x, y: jnp.where(predicate, x, y), on_true, on_false)


def _check_optimizer_supported(state: PyTree) -> None:
    """Raise `InputError` if `state` belongs to an optimizer that cannot run per group."""
    unsupported_states = find_nodes_of_type(state, tuple(_UNSUPPORTED_OPTIMIZER_MESSAGES))
    if unsupported_states:
        raise InputError(_UNSUPPORTED_OPTIMIZER_MESSAGES[type(unsupported_states[0])])
