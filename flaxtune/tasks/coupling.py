"""Detects a per-example loss or metric that needs a whole batch, and so would give a wrong result.

A function may reduce a batch in any way, and may assume a batch of one example. So neither an error on a
larger batch nor a result that differs from the mean of the examples is evidence by itself.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, subjaxprs

from flaxtune.core.paths import PyTree
from flaxtune.data.batch_ops import count_rows, get_example_spec, make_batch_spec, take_rows
from flaxtune.errors import InputError
from flaxtune.ops.backend import precise_jit
from flaxtune.tasks.base import Task
from flaxtune.tasks.losses import Loss, PerBatch, WeightedMean, reduce_weighted_mean

PROBE_BATCH_SIZE = 6
PROBE_SEED_COUNT = 6
TOLERANCE = 1e-4  # relative, and far above float32 rounding
_PERMUTATION = np.array([0, 2, 1, 4, 3, 5])  # the ends stay, as `outputs[0]` is valid on a batch of one
_PRIMES = (11, 13, 17, 19, 23, 29, 31, 37)


def check_per_example_functions(task: Task, output_spec: PyTree, targets: PyTree) -> None:
    """Raise if the task's loss or a metric couples examples. `output_spec` has the shapes for one example."""
    functions = {f"The metric {metric.name!r}": metric.function for metric in task.metrics}
    if task.loss:
        functions.pop("The metric 'loss'", None)
    # The first target is repeated, so that a loss that needs a positive pair has one.
    indices = np.linspace(0, count_rows(targets) - 1, PROBE_BATCH_SIZE - 1).astype(int)
    targets = take_rows(targets, np.append(0, indices))
    for name, function in ({"`loss`": task.loss} | functions).items():
        if function is None or isinstance(function, PerBatch):
            continue
        function_targets = task.get_training_targets(targets) if function is task.loss else targets
        if reason := find_coupling(function, output_spec, function_targets, task.denormalize_outputs):
            raise InputError(
                f"{name} couples the examples of a batch: {reason}. It is called on one example at a time, "
                "so its result would be wrong. Wrap it as flaxtune.PerBatch(function) to call it on whole "
                "batches."
            )


def find_coupling(
    function: Loss, output_spec: PyTree, targets: PyTree, denormalize: Callable[[PyTree], PyTree]
) -> str | None:
    """Return the evidence that `function` couples examples, if any. `targets` has `PROBE_BATCH_SIZE` rows."""

    def compute_scalar(outputs: PyTree, targets: PyTree) -> Any:
        result = function(denormalize(outputs), targets)
        return reduce_weighted_mean(result).values if isinstance(result, WeightedMean) else jnp.sum(result)

    output_spec = jax.tree.map(_promote_to_float32, output_spec)
    example_specs = (output_spec, get_example_spec(targets))
    # A prime that divides no other axis identifies the batch axis in the trace.
    sizes = [size for leaf in jax.tree.leaves(example_specs) for size in leaf.shape]
    prime = min(_PRIMES, key=lambda prime: any(size % prime == 0 for size in sizes))
    jaxpr = _try_tracing(compute_scalar, example_specs, prime)
    if jaxpr is None or _try_tracing(compute_scalar, example_specs, PROBE_BATCH_SIZE) is None:
        return None
    if _try_tracing(compute_scalar, example_specs, 1) is None:
        return "it fails on a batch of one example"

    probe = _Probe(compute_scalar, output_spec, targets)
    equations = list(_iterate_equations(jaxpr))
    is_pairwise = any(_is_pairwise(equation, prime) for equation in equations)
    reduces_batch_axis = any(_count_reduced_elements(equation) == prime for equation in equations)
    if probe.depends_on_outputs_only_in_a_batch():
        return "on one example its value does not depend on the outputs"
    if probe.depends_on_order():
        return "its value depends on their order"
    if is_pairwise and probe.changes_with_repetition():
        return "it compares each example with the others"
    if (is_pairwise or reduces_batch_axis) and probe.has_interaction():
        return "it is not a sum or mean of per-example values"
    return None


class _Probe:
    """Evaluates a function on real targets and seeded random outputs."""

    def __init__(self, function: Loss, output_spec: PyTree, targets: PyTree) -> None:
        self._function = precise_jit(function)
        self._spec = make_batch_spec(output_spec, PROBE_BATCH_SIZE)
        self._targets = targets
        self._is_signed = True
        # A function of probabilities is undefined on signed outputs.
        self._is_signed = math.isfinite(self._evaluate(self._sample_outputs(0)))

    def depends_on_outputs_only_in_a_batch(self) -> bool:
        """Return whether the value is constant for single examples, but varies for a batch."""
        single_values = []
        batch_values = []
        for outputs in map(self._sample_outputs, range(PROBE_SEED_COUNT)):
            single_values.append([self._evaluate(outputs, [index]) for index in range(PROBE_BATCH_SIZE)])
            if not np.allclose(single_values[-1], single_values[0], rtol=0, atol=1e-6, equal_nan=True):
                return False
            batch_values.append(self._evaluate(outputs))
        return any(_values_differ(*pair) for pair in itertools.combinations(batch_values, 2))

    def depends_on_order(self) -> bool:
        """Return whether permuting the examples changes the value."""
        outputs = self._sample_outputs(0)
        return _values_differ(self._evaluate(outputs), self._evaluate(outputs, _PERMUTATION))

    def changes_with_repetition(self) -> bool:
        """Return whether repeating one example gives no mean, sum or sum over a broadcast matrix."""
        outputs = self._sample_outputs(0)
        single_value = self._evaluate(outputs, [0])
        repeated_value = self._evaluate(outputs, [0] * PROBE_BATCH_SIZE)
        return all(
            _values_differ(repeated_value, single_value * PROBE_BATCH_SIZE**power) for power in range(3)
        )

    def has_interaction(self) -> bool:
        """Return whether the effect of some examples' outputs depends on the outputs of the others."""
        half = PROBE_BATCH_SIZE // 2

        def evaluate_mixture(first: PyTree, second: PyTree) -> float:
            return self._evaluate(
                jax.tree.map(lambda a, b: np.concatenate([a[:half], b[half:]]), first, second)
            )

        for first, second in itertools.pairwise(map(self._sample_outputs, range(PROBE_SEED_COUNT))):
            original_sum = self._evaluate(first) + self._evaluate(second)
            mixed_sum = evaluate_mixture(first, second) + evaluate_mixture(second, first)
            if _values_differ(original_sum, mixed_sum):
                return True
        return False

    def _sample_outputs(self, seed: int) -> PyTree:
        rng = np.random.default_rng(seed)

        def sample_leaf(leaf: Any) -> np.ndarray:
            values = rng.random(leaf.shape, np.float32)
            if self._is_signed and leaf.dtype == np.float32:
                values = 4 * values - 2
            return values.astype(leaf.dtype)

        return jax.tree.map(sample_leaf, self._spec)

    def _evaluate(self, outputs: PyTree, indices: Any = slice(None)) -> float:
        return float(self._function(*jax.tree.map(lambda leaf: leaf[indices], (outputs, self._targets))))


def _values_differ(first: float, second: float) -> bool:
    is_finite = math.isfinite(first) and math.isfinite(second)
    return is_finite and not math.isclose(first, second, rel_tol=TOLERANCE, abs_tol=TOLERANCE)


def _promote_to_float32(leaf: Any) -> Any:
    return jax.ShapeDtypeStruct(
        leaf.shape, np.float32 if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf.dtype
    )


def _try_tracing(function: Loss, example_specs: PyTree, batch_size: int) -> Jaxpr | None:
    try:
        return jax.make_jaxpr(function)(*make_batch_spec(example_specs, batch_size)).jaxpr
    except Exception:  # user code may reject a batch size in any way; the step reports a real error
        return None


def _iterate_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from _iterate_equations(inner)


def _is_pairwise(equation: JaxprEqn, batch_size: int) -> bool:
    shapes = (getattr(variable.aval, "shape", ()) for variable in equation.outvars)
    return any(sum(size % batch_size == 0 for size in shape) > 1 for shape in shapes)


def _count_reduced_elements(equation: JaxprEqn) -> int:
    """Return how many elements a reduction or a matrix product combines into each result."""
    axes: tuple[int, ...] = ()
    if equation.primitive.name == "dot_general":
        axes = equation.params["dimension_numbers"][0][0]
    elif equation.primitive.name.startswith("reduce_"):
        axes = equation.params.get("axes", ())
    return math.prod(equation.invars[0].aval.shape[axis] for axis in axes)  # type: ignore[attr-defined]
