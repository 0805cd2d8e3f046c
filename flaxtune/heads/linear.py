"""Fitting a linear head to fixed features with L-BFGS.

Exemplars are the head's input features for a few examples of each class, stored for a later run.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flaxtune.ops.backend import precise_jit
from flaxtune.tasks.base import Task
from flaxtune.tasks.exemplars import HeadTrainingData
from flaxtune.tasks.replay import ReplayData, add_noisy_exemplars, estimate_bias_shift

DEFAULT_L2_PENALTY = 30.0
MAX_ITERATIONS = 60
TOLERANCE = 1e-4  # on the relative decrease of the loss in one iteration

LinearParams = dict[str, np.ndarray]  # "kernel" [features, outputs] and "bias" [outputs]
# It takes a function and example arguments, and returns the compiled function.
Compiler = Callable[[Callable[..., Any], tuple[Any, ...]], Callable[..., Any]]


class LinearFit(NamedTuple):
    """A fitted linear head.

    Attributes:
        params: the kernel and the bias, in float32.
        loss: the mean training loss, without the penalty.
        evaluation_count: the number of times that the gradient was computed.
    """

    params: LinearParams
    loss: float
    evaluation_count: int


def fit_linear_head(
    task: Task,
    data: HeadTrainingData,
    penalty: ArrayLike,
    initial_params: LinearParams | None = None,
    compiler: Compiler | None = None,
) -> LinearFit:
    """Minimize the task's summed loss plus `penalty / 2` times the squared norm of the kernel.

    Args:
        task: defines the loss and the outputs.
        data: the features [examples, features], with their targets and example weights.
        penalty: the L2 penalty. It applies to standardized features, so it means the same for every model.
        initial_params: if set, the penalty applies to the change of the kernel and of the bias, and may have
            one value for each output.
        compiler: compiles the gradient function. By default, `jax.jit`.
    """
    from scipy.optimize import minimize

    features = data.features
    shape = (features.shape[1] + 1, len(task.outputs))  # the last row is the bias
    mean = features.mean(0)
    scales = compute_feature_scales(features)
    standardized_data = data._replace(features=(features - mean) / scales)
    initial_outputs = features @ initial_params["kernel"] + initial_params["bias"] if initial_params else None
    constants = jax.device_put((standardized_data, initial_outputs, np.asarray(penalty, np.float32)))
    grad_fn = jax.value_and_grad(functools.partial(_compute_objective, task))
    compiled = (
        compiler(grad_fn, (np.zeros(shape, np.float32), *constants)) if compiler else precise_jit(grad_fn)
    )

    def evaluate_objective(flat_coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = compiled(flat_coefficients.astype(np.float32).reshape(shape), *constants)
        return float(value), np.asarray(gradient, np.float64).ravel()

    options = {"maxiter": MAX_ITERATIONS, "ftol": TOLERANCE, "maxcor": 5}
    result = minimize(
        evaluate_objective, np.zeros(shape).ravel(), jac=True, method="L-BFGS-B", options=options
    )
    coefficients = result.x.reshape(shape)
    kernel_change = coefficients[:-1] / scales[:, None]
    changes = {"kernel": kernel_change, "bias": coefficients[-1] - mean @ kernel_change}
    params = {
        name: (change + (initial_params[name] if initial_params else 0)).astype(np.float32)
        for name, change in changes.items()
    }
    penalty_terms = penalty * np.square(coefficients if initial_params else coefficients[:-1])
    loss = (result.fun * len(features) - penalty_terms.sum() / 2) / data.weights.sum()
    return LinearFit(params, float(loss), result.nfev)


def fit_with_new_outputs(
    data: ReplayData, is_new_output: np.ndarray, fit: Callable[[HeadTrainingData], LinearFit]
) -> LinearFit:
    """Fit a head that gains outputs, where only replay exemplars represent some of the existing ones.

    Args:
        data: the new examples and the exemplars.
        is_new_output: [outputs] booleans. The bias of these outputs is corrected by cross-validation.
        fit: fits a head to any subset of the data.
    """
    result = fit(add_noisy_exemplars(data, np.ones(len(data.is_exemplar), bool)))
    bias_shift = estimate_bias_shift(data, is_new_output, lambda fold: fit(fold).params)
    bias = result.params["bias"] + np.float32(bias_shift) * is_new_output
    return result._replace(params=result.params | {"bias": bias})


def compute_feature_scales(features: np.ndarray) -> np.ndarray:
    """Return each feature's standard deviation, floored at their mean so that none is amplified."""
    deviations = features.std(0)
    return np.maximum(deviations, deviations.mean()) + 1e-12


def _compute_objective(
    task: Task, coefficients: Array, data: HeadTrainingData, initial_outputs: Array | None, penalty: Array
) -> Array:
    kernel = coefficients[:-1]
    bias = coefficients[-1]
    outputs = data.features @ kernel + bias
    if initial_outputs is None:
        penalty_term = penalty / 2 * jnp.sum(kernel * kernel)
    else:
        outputs = initial_outputs + outputs
        penalty_term = jnp.sum(penalty / 2 * coefficients * coefficients)
    total_loss = task.compute_total_loss(outputs, data.targets, jnp.asarray(data.weights))
    return (total_loss + penalty_term) / len(outputs)
