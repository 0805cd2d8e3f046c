"""A minimal transfer learning example: a tanh MLP whose first layers are frozen."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import ArrayLike

from flaxtune.core.checks import check_count, check_number
from flaxtune.core.gradients import value_and_grad
from flaxtune.core.labels import by_depth
from flaxtune.core.optimizer import optimizer
from flaxtune.errors import InputError


@dataclasses.dataclass(frozen=True)
class TransferResult:
    """The result of `transfer_learn`."""

    weights: list[np.ndarray]
    frozen: list[bool]  # whether each matrix was frozen
    loss_curve: np.ndarray  # the loss before each step
    initial_loss: float
    final_loss: float  # the loss after the last step
    trainable_params: int
    total_params: int
    n: int  # the number of examples
    method: str = "full-batch gradient descent on mean squared error, with the first layers frozen"

    @property
    def estimate(self) -> float:
        """The final loss."""
        return self.final_loss


def transfer_learn(
    weights: Iterable[ArrayLike],
    X: ArrayLike,
    y: ArrayLike,
    n_frozen: int = 1,
    epochs: int = 200,
    lr: float = 0.05,
) -> TransferResult:
    """Fit `tanh(...tanh(X @ W0)...) @ W_last` to `y`, with the first `n_frozen` matrices frozen.

    It runs full-batch gradient descent on the mean squared error, in float64.

    Args:
        weights: matrices of shape (inputs, outputs). A scalar is treated as a 1x1 matrix.
        X: the inputs, of shape (n, d_in), or (n,) for one input feature.
        y: the targets, of shape (n, d_out), or (n,) for one output.
        n_frozen: the number of leading matrices to freeze.
        epochs: the number of gradient steps.
        lr: the learning rate.

    >>> values = [1, 2, 3, 4, 5, 6, 7, 8]
    >>> result = transfer_learn(values, values, values)
    >>> round(result.initial_loss, 4), round(result.final_loss, 4), result.trainable_params
    (17.4999, 5.25, 7)
    """
    if not np.iterable(weights):
        raise InputError(f"weights must be a list of matrices, not {weights!r}.")
    matrices = [
        _to_matrix(f"weights[{index}]", weight, column_ndim=0) for index, weight in enumerate(weights)
    ]
    inputs = _to_matrix("X", X, column_ndim=1)
    targets = _to_matrix("y", y, column_ndim=1)
    if check_count("n_frozen", n_frozen, minimum=0) >= len(matrices):
        raise InputError(f"n_frozen={n_frozen} leaves none of the {len(matrices)} matrices trainable.")
    _check_shapes(matrices, inputs, targets)
    epochs = check_count("epochs", epochs)
    lr = check_number("lr", lr, positive=True)

    labels = by_depth(["*"])
    learning_rates = {str(index): lr for index in range(n_frozen, len(matrices))}
    tx = optimizer(optax.sgd, labels, learning_rates)
    grad_fn = value_and_grad(_compute_loss, labels, learning_rates)

    @jax.jit
    def fit_weights(params: list[jax.Array], x: jax.Array, y: jax.Array) -> tuple[Any, jax.Array]:
        def train_step(carry: tuple[Any, Any], _: None) -> tuple[tuple[Any, Any], jax.Array]:
            params, state = carry
            loss, grads = grad_fn(params, x, y)
            updates, state = tx.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), loss

        (params, _), losses = jax.lax.scan(train_step, (params, tx.init(params)), length=epochs)
        return params, jnp.append(losses, _compute_loss(params, x, y))

    with jax.enable_x64(True):
        fitted_weights, losses = jax.tree.map(np.array, fit_weights(matrices, inputs, targets))
    if not np.isfinite(losses).all():
        raise InputError(f"The loss diverged at lr={lr:g}. Lower lr, or scale X and y down.")
    return TransferResult(
        weights=fitted_weights,
        frozen=[index < n_frozen for index in range(len(matrices))],
        loss_curve=losses[:-1],
        initial_loss=float(losses[0]),
        final_loss=float(losses[-1]),
        trainable_params=sum(matrix.size for matrix in matrices[n_frozen:]),
        total_params=sum(matrix.size for matrix in matrices),
        n=len(inputs),
    )


def _compute_loss(weights: list[jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
    for weight in weights[:-1]:
        x = jnp.tanh(x @ weight)
    return jnp.mean((x @ weights[-1] - y) ** 2)


def _to_matrix(name: str, value: ArrayLike, column_ndim: int) -> np.ndarray:
    """Convert the argument `name` to a finite float64 matrix, or to a column if it has `column_ndim` axes."""
    try:
        array = np.asarray(value, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a rectangular array of real numbers.") from None
    if array.ndim not in (column_ndim, 2) or array.size == 0:
        raise InputError(f"{name} must be a non-empty matrix, but its shape is {array.shape}.")
    if not np.isfinite(array).all():
        raise InputError(f"{name} must be finite, but contains NaN or infinity.")
    return array if array.ndim == 2 else array.reshape(-1, 1)


def _check_shapes(matrices: list[np.ndarray], inputs: np.ndarray, targets: np.ndarray) -> None:
    if len(inputs) != len(targets):
        raise InputError(f"X has {len(inputs)} rows, but y has {len(targets)}.")
    previous_name = "X"
    column_count = inputs.shape[1]
    for index, matrix in enumerate(matrices):
        if len(matrix) != column_count:
            raise InputError(
                f"Shape mismatch: {previous_name} has {column_count} columns, but weights[{index}] has "
                f"{len(matrix)} rows. Each matrix must have shape (inputs, outputs)."
            )
        previous_name = f"weights[{index}]"
        column_count = matrix.shape[1]
    if column_count != targets.shape[1]:
        raise InputError(
            f"Shape mismatch: {previous_name} has {column_count} columns, but y has {targets.shape[1]}."
        )
