"""Fingerprints by which a run, which stores no code, recognizes the user's module and functions."""

import functools
import re
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, NamedTuple

import jax
import numpy as np

from flaxtune.core.multi_group import OptimizerFactory
from flaxtune.core.paths import PyTree
from flaxtune.data.batch_ops import count_rows, make_batch_spec, take_rows
from flaxtune.execution.stage_runner import StageRunner
from flaxtune.execution.staged_model import StagedModel, Weights, hash_arrays, split_module
from flaxtune.ops.backend import precise_jit
from flaxtune.tasks.base import Task
from flaxtune.tasks.losses import PerBatch
from flaxtune.tasks.registry import TASKS

_OUTPUT_SAMPLE_COUNT = 32


class UserCode(NamedTuple):
    """The parts of a run that may be the user's code."""

    task: Task
    has_custom_module: bool
    optimizer_factory: OptimizerFactory | None


def fingerprint_user_code(
    code: UserCode,
    runner: StageRunner,
    targets: PyTree,
    output_spec: PyTree,
    *,
    batch_size: int,
    eval_batch_size: int,
) -> dict[str, Any]:
    """Return entries for a run's identity. The keys are stored, and a trace's key names the versions.

    Args:
        code: what to fingerprint.
        runner: provides the model and its inputs.
        targets: the targets of all examples.
        output_spec: the shapes and dtypes of the model's output for one example.
        batch_size: the number of examples in a training step.
        eval_batch_size: the default for per-batch metrics.
    """
    task = code.task
    model = runner.model
    needs_whole_batch = task.batch_metrics or isinstance(task.loss, PerBatch)
    targets = take_rows(targets, slice(batch_size if needs_whole_batch else 2))
    outputs = make_batch_spec(output_spec, count_rows(targets))
    traces = {}
    if code.has_custom_module:
        apply_model = functools.partial(_apply_in_both_modes, model)
        traces["module"] = _hash_trace(
            apply_model, model.initial_weights, runner.inputs.create_sample_batch(runner.example_spec)
        )
    if task.loss or type(task) not in TASKS.values():
        example_weights = np.ones(count_rows(targets))
        traces["loss"] = _hash_trace(
            task.compute_total_loss, outputs, task.get_training_targets(targets), example_weights
        )
    if task.own_metrics:
        traces["metrics"] = _hash_trace(task.compute_example_metrics, outputs, targets)
    if task.batch_metrics:
        measure_batches = functools.partial(task.compute_batch_metrics, batch_size=eval_batch_size)
        traces["batch metrics"] = _hash_trace(measure_batches, outputs, targets)
    if code.optimizer_factory:
        compute_update = functools.partial(_compute_one_update, code.optimizer_factory)
        traces["optimizer"] = _hash_trace(compute_update, 0.1, model.initial_weights.params)
    eval_batch_sizes = {name: function.eval_batch_size for name, function in task.batch_metrics.items()}
    return {
        "own loss": task.loss and _evaluate_loss(task, output_spec, targets),
        "own metrics": [[metric.name, metric.lower_is_better] for metric in task.own_metrics],
        **({"eval_batch_size": eval_batch_sizes} if eval_batch_sizes else {}),
        "inputs": None if runner.inputs.settings else repr(runner.inputs),
        **{f"the code of your {name} ({format_library_versions()})": trace for name, trace in traces.items()},
    }


def format_library_versions() -> str:
    """Return the library versions and the backend, on which a trace depends."""
    libraries = ", ".join(f"{name} {version(name)}" for name in ("jax", "flax", "optax", "flaxtune"))
    return f"{libraries} on {jax.default_backend()}"


def sample_module_outputs(model: StagedModel, weights: Weights, sample_inputs: PyTree) -> list[float]:
    """Return some of the module's outputs, which unlike a trace stay valid across library versions."""
    outputs = precise_jit(lambda weights, inputs: model.create_module(weights)(inputs))(
        weights, sample_inputs
    )
    values = np.concatenate([np.asarray(leaf, np.float32).ravel() for leaf in jax.tree.leaves(outputs)])
    return np.nan_to_num(values[:: 1 + len(values) // _OUTPUT_SAMPLE_COUNT]).tolist()


def are_outputs_close(expected: list[float], actual: list[float]) -> bool:
    """Return whether two results of `sample_module_outputs` are equal within any device's rounding."""
    tolerance = 0.02 * np.abs(expected).max()
    return len(expected) == len(actual) and np.allclose(expected, actual, rtol=0, atol=tolerance)


def _hash_trace(function: Callable[..., Any], *arguments: Any) -> str:
    """Return a digest of the function's jaxpr and of the constants that it captures."""
    closed_jaxpr = jax.make_jaxpr(function)(*arguments)
    text = re.sub(r"0x[0-9a-f]+|\S+\.py:\d+", "", str(closed_jaxpr))
    constants = [
        constant
        for constant in closed_jaxpr.consts
        if not jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)
    ]
    return hash_arrays([np.frombuffer(text.encode(), np.uint8), constants])[:16]


def _apply_in_both_modes(model: StagedModel, weights: Weights, inputs: PyTree) -> Any:
    module = model.create_module(weights)
    eval_outputs = module(inputs)
    module.train()
    return eval_outputs, module(inputs), split_module(module)[1].stats


def _compute_one_update(factory: OptimizerFactory, learning_rate: Any, params: PyTree) -> Any:
    optimizer = factory(learning_rate)
    return optimizer.update(params, optimizer.init(params), params)


def _evaluate_loss(task: Task, output_spec: PyTree, sample_targets: PyTree) -> str:
    """Return the loss on fixed random outputs: for classification, on one example of each class."""
    if task.is_single_label and not isinstance(task.loss, PerBatch):
        targets = np.arange(len(task.outputs))
    else:
        targets = task.get_training_targets(sample_targets)
    rng = np.random.default_rng(0)
    batch_spec = make_batch_spec(output_spec, count_rows(targets))
    outputs = jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape, np.float32), batch_spec)
    return f"{precise_jit(task.compute_total_loss)(outputs, targets, 1.0):.4g}"
