"""The forms of a user-defined loss or metric, and how each is applied to a batch."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from flaxtune.core.checks import check_count
from flaxtune.core.paths import PyTree
from flaxtune.data.batch_ops import count_rows, take_rows
from flaxtune.errors import InputError

Loss = Callable[[Any, Any], Any]


class WeightedMean(NamedTuple):
    """Return this from a loss or metric to average over tokens, pixels or other elements, not over examples.

    The result is `sum(values * weights) / sum(weights)`, over the whole batch in a training step and over the
    whole split in an evaluation.

    Attributes:
        values: the loss or metric of each element.
        weights: a mask or non-negative weights, which broadcast against `values`.

    >>> def loss(outputs, targets):
    ...     return WeightedMean((outputs - targets["values"]) ** 2, targets["mask"])
    """

    values: Any
    weights: Any


@dataclasses.dataclass(frozen=True)
class PerBatch:
    """Wraps a loss or metric that needs a whole batch, such as InfoNCE or a correlation.

    Attributes:
        function: `function(outputs, targets)` on a batch without padding. It returns a mean, an array to
            average, or a `WeightedMean`.
        eval_batch_size: the batch size for evaluating a split. By default, the run's `batch_size`.

    >>> correlation = PerBatch(lambda outputs, targets: jnp.corrcoef(outputs[:, 0], targets[:, 0])[0, 1])
    """

    function: Loss
    eval_batch_size: int | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(f"PerBatch takes a function(outputs, targets), not {self.function!r:.80}.")
        if self.eval_batch_size is not None:
            check_count("eval_batch_size", self.eval_batch_size, 2)

    def __call__(self, outputs: PyTree, targets: PyTree) -> Any:
        """Return `function(outputs, targets)`."""
        return self.function(outputs, targets)


def reduce_weighted_mean(mean: WeightedMean) -> WeightedMean:
    """Return the scalar mean and the total weight. A value of weight 0 is ignored, even if it is NaN."""
    values, weights = jnp.broadcast_arrays(*(jnp.asarray(part, jnp.float32) for part in mean))
    weights = jax.lax.stop_gradient(weights)
    total = jnp.sum(jnp.where(weights > 0, values, 0) * weights)
    weight = weights.sum()
    return WeightedMean(total / jnp.where(weight > 0, weight, 1), weight)


def apply_per_example(
    function: Loss, outputs: PyTree, targets: PyTree, reduce: Callable[[Any], Array]
) -> Array | WeightedMean:
    """Call `function` on batches of one example, and return a value, or a value and a weight, for each."""

    def apply_to_example(example: PyTree) -> Array | WeightedMean:
        result = function(*jax.tree.map(lambda leaf: leaf[None], example))
        return reduce_weighted_mean(result) if isinstance(result, WeightedMean) else reduce(result)

    return jax.vmap(apply_to_example)((outputs, targets))


def apply_to_batch(function: Loss, outputs: PyTree, targets: PyTree) -> WeightedMean:
    """Call `function` once, and return its scalar mean with a weight: by default the number of examples."""
    result = function(outputs, targets)
    if not isinstance(result, WeightedMean):
        result = WeightedMean(jnp.mean(result), count_rows(targets))
    return reduce_weighted_mean(result)


def apply_to_padded_batch(
    function: Loss, outputs: PyTree, targets: PyTree, is_full: Array, last_batch_size: int
) -> WeightedMean:
    """Call `apply_to_batch`, on only the first `last_batch_size` examples unless the batch `is_full`."""

    def apply_to_last_batch() -> WeightedMean:
        if last_batch_size < 2:  # one example has no pair, and many batch losses would be NaN
            return WeightedMean(jnp.float32(0), jnp.float32(0))
        return apply_to_batch(function, *take_rows((outputs, targets), slice(last_batch_size)))

    return jax.lax.cond(is_full, lambda: apply_to_batch(function, outputs, targets), apply_to_last_batch)


def apply_in_batches(function: Loss, outputs: PyTree, targets: PyTree, batch_size: int) -> WeightedMean:
    """Return, for each example, the value of its batch and an equal part of that batch's weight.

    The batches follow a fixed shuffle, because data is often sorted by class. The last one may be smaller,
    or take one more example that would otherwise be alone.
    """
    example_count = count_rows(targets)
    order = np.random.default_rng(0).permutation(example_count)
    last_start = max(example_count - 2, 0) // batch_size * batch_size
    arrays = jax.tree.map(jnp.asarray, (outputs, targets))

    def apply_to_indices(indices: Any) -> WeightedMean:
        value, weight = apply_to_batch(function, *jax.tree.map(lambda leaf: leaf[indices], arrays))
        return WeightedMean(jnp.full(len(indices), value), jnp.full(len(indices), weight / len(indices)))

    parts = [apply_to_indices(order[last_start:])]
    if last_start:
        parts.insert(0, jax.lax.map(apply_to_indices, order[:last_start].reshape(-1, batch_size)))

    def restore_order(*leaves: Array) -> Array:
        return jnp.concatenate([leaf.ravel() for leaf in leaves])[order.argsort()]

    return jax.tree.map(restore_order, *parts)
