"""A phase that fits the linear head: sampling examples, computing features, and choosing the penalty.

Exemplars are the head's input features for a few examples of each class, stored for a later run.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from flaxtune.core.paths import PyTree
from flaxtune.data.batch_ops import take_rows
from flaxtune.execution import devices
from flaxtune.execution.compiled import CompiledFunction
from flaxtune.execution.process_cache import ProcessCache
from flaxtune.execution.stage_runner import StageRunner
from flaxtune.execution.staged_model import Weights, get_subtree, hash_arrays, split_module
from flaxtune.heads.linear import (
    DEFAULT_L2_PENALTY,
    LinearFit,
    LinearParams,
    fit_linear_head,
    fit_with_new_outputs,
)
from flaxtune.models.lora import merge_lora
from flaxtune.storage.progress import EpochTotals
from flaxtune.tasks.base import Task
from flaxtune.tasks.exemplars import HeadTrainingData, ReplayExemplars
from flaxtune.tasks.replay import ReplayData, add_exemplars
from flaxtune.training.batching import ProgressCallback, iterate_chunks, map_examples
from flaxtune.training.cost import Cost, estimate_call_cost, estimate_stage_cost
from flaxtune.training.data import TrainingData
from flaxtune.training.feature_cache import FeatureCache
from flaxtune.training.plan import CachePlan, PhasePlan, TrainingPlan

# The penalty where gradient steps follow. A closely fitted head would leave them little to learn from, and
# it relies on low-variance features that the first steps disturb.
STRONG_PENALTY_PER_EXAMPLE = 0.5
# A sample of the larger of these sizes suffices under that penalty. 512 and 16 lose 0.5 points of accuracy.
STRONG_PENALTY_SAMPLE_SIZE = 4096
STRONG_PENALTY_SAMPLES_PER_OUTPUT = 64
MAX_SAMPLE_ELEMENTS = 2**25  # of the features and outputs, of which the fit holds a few copies


class HeadFitResult(NamedTuple):
    """The weights with the fitted head, its totals over the training split, and the cost of the fit."""

    weights: Weights
    totals: EpochTotals
    cost: Cost


def fit_head(
    data: TrainingData,
    runner: StageRunner,
    plan: TrainingPlan,
    phase: PhasePlan,
    features: FeatureCache,
    weights: Weights,
    show_progress: ProgressCallback,
) -> HeadFitResult:
    """Fit the last stage to the features of the training split. `weights` is not modified."""
    task = data.task
    train_count = len(data.get_indices("train"))
    new_weights = jax.tree.map(lambda leaf: leaf, weights)  # copies the dicts, and not the arrays
    head_params = get_subtree(new_weights.params, runner.model.stages[-1])
    use_strong_penalty = phase.index < len(plan.phases) - 1 and not plan.settings.head_penalty

    sample_size = train_count
    if use_strong_penalty:
        sample_size = max(STRONG_PENALTY_SAMPLE_SIZE, STRONG_PENALTY_SAMPLES_PER_OUTPUT * len(task.outputs))
    sample_size = min(sample_size, MAX_SAMPLE_ELEMENTS // sum(head_params["kernel"].shape))
    split_indices, sample_weights = task.sample_examples(data.get_targets("train"), sample_size)
    (cache_plan,) = phase.train_cache_plans
    inputs, feature_cost = _compute_sample_features(
        data, runner, features, weights, split_indices, cache_plan, show_progress
    )
    targets = take_rows(data.targets, data.get_indices("train")[split_indices])
    example_weights = sample_weights * task.get_example_weights(targets)
    head_data = HeadTrainingData(inputs, task.get_training_targets(targets), example_weights)

    initial_params = None
    is_new_output = None
    if data.warm_start:
        initial_params = devices.copy_to_host({key: head_params[key] for key in ("kernel", "bias")})
        exemplars = get_valid_exemplars(data, runner, weights, has_adapters=plan.has_adapters)
        if (
            exemplars
            and data.warm_start.has_new_outputs
            and _has_exemplar_only_class(task, targets, exemplars)
        ):
            is_new_output = ~data.warm_start.is_trained_output
        task, head_data = add_exemplars(task, head_data, exemplars, adds_outputs=is_new_output is not None)
    penalty = plan.settings.head_penalty or _choose_penalty(data, use_strong_penalty)
    fit_costs = []

    def fit_and_record_cost(subset: HeadTrainingData) -> LinearFit:
        result, cost = _fit_with_cached_gradient(task, subset, penalty, initial_params, runner.cache)
        fit_costs.append(cost)
        return result

    if is_new_output is None:
        fit = fit_and_record_cost(head_data)
    else:
        is_exemplar = np.arange(len(head_data.weights)) >= len(inputs)
        fit = fit_with_new_outputs(ReplayData(head_data, is_exemplar), is_new_output, fit_and_record_cost)

    fitted_params = {key: fit.params[key].astype(param.dtype) for key, param in head_params.items()}
    head_params.update(devices.broadcast_from_main(fitted_params))
    is_correct = task.count_correct(inputs @ fit.params["kernel"] + fit.params["bias"], targets)
    totals = EpochTotals(fit.loss * train_count, float(sample_weights @ np.asarray(is_correct)), train_count)
    return HeadFitResult(
        runner.sharding_policy.put_global(new_weights), totals, feature_cost + sum(fit_costs, Cost())
    )


def compute_head_inputs(
    data: TrainingData,
    runner: StageRunner,
    features: FeatureCache,
    weights: Weights,
    indices: np.ndarray,
    show_progress: ProgressCallback,
) -> np.ndarray:
    """Return the head's inputs for the training examples `indices` in view 0, which may be cached."""
    local_weights = runner.sharding_policy.put_local(weights)

    def compute_chunk(chunk: np.ndarray) -> PyTree:
        return features.get_features(runner.stage_count - 1, local_weights, chunk, "train", 0, ()).values

    inputs = map_examples(data, runner, compute_chunk, indices, "features, exemplars", show_progress)
    return np.asarray(inputs, np.float32)


def get_valid_exemplars(
    data: TrainingData, runner: StageRunner, weights: Weights, *, has_adapters: bool
) -> ReplayExemplars | None:
    """Return the parent runs' exemplars that are not in the dataset, if `weights` gives the same features."""
    exemplars = data.warm_start.exemplars if data.warm_start else None
    if exemplars is None:
        return None
    if exemplars.backbone_hash != hash_merged_backbone(runner, weights, has_adapters=has_adapters):
        return None
    has_output = np.isin(exemplars.labels, data.task.outputs)
    is_in_dataset = np.isin(exemplars.content_hashes, data.dataset.content_hashes)
    return exemplars.select(has_output & ~is_in_dataset)


def hash_merged_backbone(runner: StageRunner, weights: Weights, *, has_adapters: bool) -> str:
    """Return `hash_backbone` of `weights` with the adapters merged, which is how a child run loads them."""
    weights = devices.gather_to_host(weights)
    if has_adapters:
        module = runner.model.create_module(weights)
        merge_lora(module)
        _, weights, _ = split_module(module)
    return hash_backbone(weights, runner.model.stages, runner.inputs.feature_key)


def hash_backbone(weights: Weights, stages: Sequence[str], feature_key: str) -> str:
    """Return a digest of the preprocessing and of the weights of all `stages` but the last."""
    backbone_weights = [get_subtree(tree, name) for name in stages[:-1] for tree in weights]
    return hash_arrays([np.frombuffer(feature_key.encode(), np.uint8), backbone_weights])


def _compute_sample_features(
    data: TrainingData,
    runner: StageRunner,
    features: FeatureCache,
    weights: Weights,
    split_indices: np.ndarray,
    cache_plan: CachePlan,
    show_progress: ProgressCallback,
) -> tuple[np.ndarray, Cost]:
    """Return the head's inputs at `split_indices` of the training split, and fill the feature cache."""
    local_weights = runner.sharding_policy.put_local(weights)
    view, cached_depth, depths_to_store = cache_plan
    train_indices = data.get_indices("train")
    sample_indices = train_indices[split_indices]

    def compute_chunk(chunk: np.ndarray, depth: int = features.frozen_depth) -> PyTree:
        return features.get_features(depth, local_weights, chunk, "train", view, depths_to_store).values

    inputs = map_examples(data, runner, compute_chunk, sample_indices, "features, train", show_progress)
    cost = estimate_stage_cost(runner, data.lengths[sample_indices], cached_depth, features.frozen_depth)
    # Cache the remaining examples too. Otherwise each later batch computes a few in a mostly padded call.
    if depths_to_store:
        remaining_indices = np.delete(train_indices, split_indices)
        chunks = list(iterate_chunks(data, runner, data.host_sharding.select_local(remaining_indices)))
        for done_count, chunk in enumerate(chunks, 1):
            compute_chunk(runner.pad_to_batch_size(chunk, data.lengths[chunk[0]]), max(depths_to_store))
            show_progress("features, remaining", done_count, len(chunks))
        cost += estimate_stage_cost(
            runner, data.lengths[remaining_indices], cached_depth, max(depths_to_store)
        )
    return np.asarray(inputs, np.float32), cost


def _choose_penalty(data: TrainingData, use_strong_penalty: bool) -> ArrayLike:
    """Return the default L2 penalty, which in a warm start has a value for each output."""
    scale = data.task.penalty_scale
    strong_penalty = STRONG_PENALTY_PER_EXAMPLE * len(data.get_indices("train"))
    penalty = scale * (strong_penalty if use_strong_penalty else DEFAULT_L2_PENALTY)
    if not data.warm_start:
        return penalty
    # The more examples an output was trained on, the less it may change. A new output is less constrained.
    trained_penalty = scale * max(
        DEFAULT_L2_PENALTY, STRONG_PENALTY_PER_EXAMPLE * data.warm_start.train_count
    )
    new_penalty = min(penalty, scale * DEFAULT_L2_PENALTY)
    return np.where(data.warm_start.is_trained_output, trained_penalty, new_penalty)


def _has_exemplar_only_class(task: Task, labels: np.ndarray, exemplars: ReplayExemplars) -> bool:
    return not np.isin(exemplars.labels, np.array(task.outputs)[labels]).all()


def _fit_with_cached_gradient(
    task: Task,
    head_data: HeadTrainingData,
    penalty: ArrayLike,
    initial_params: LinearParams | None,
    cache: ProcessCache,
) -> tuple[LinearFit, Cost]:
    key = ("linear head", task, head_data.features.shape, initial_params is None, np.shape(penalty))

    def compile_gradient(grad_fn: Callable[..., Any], args: tuple[Any, ...]) -> CompiledFunction:
        return cache.compiled_functions.get_or_create(key, lambda: CompiledFunction(grad_fn, args))

    fit = fit_linear_head(task, head_data, penalty, initial_params, compile_gradient)
    return fit, estimate_call_cost(cache.compiled_functions[key], fit.evaluation_count)
