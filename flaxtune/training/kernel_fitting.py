"""The phase that fits a kernel head: kernel ridge regression on the frozen backbone's pooled features."""

import functools
import time
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from flaxtune.data.batch_ops import take_rows
from flaxtune.errors import InputError
from flaxtune.execution import devices
from flaxtune.execution.compiled import CompiledFunction
from flaxtune.execution.process_cache import ProcessCache
from flaxtune.execution.stage_runner import StageRunner
from flaxtune.execution.staged_model import Weights
from flaxtune.heads.kernel_ridge import FeatureNormalizer, KernelHead
from flaxtune.heads.kernel_search import KernelSearchResult, SearchData, search_hyperparameters
from flaxtune.heads.quadratic_fit import add_noise_to_normalizer, create_noise_generator, fit_quadratic_head
from flaxtune.storage.progress import EpochTotals
from flaxtune.tasks.base import Task
from flaxtune.tasks.exemplars import HeadTrainingData
from flaxtune.training.batching import ProgressCallback, map_examples
from flaxtune.training.cost import Cost, estimate_stage_cost
from flaxtune.training.data import TrainingData
from flaxtune.training.feature_cache import FeatureCache
from flaxtune.training.plan import CachePlan, PhasePlan

MAX_LANDMARKS = 4096  # training examples that form the basis of the Nystrom approximation
MAX_SEARCH_EXAMPLES = 1536  # of each split, in the hyperparameter search
STREAM_BLOCK_SIZE = 2048  # examples that are in memory at once, in addition to the landmarks

_PooledFeatures = tuple[np.ndarray, ...]  # [examples, width] for each stage


class KernelFitResult(NamedTuple):
    """A fitted kernel head.

    Attributes:
        search: the result of the hyperparameter search.
        totals: the loss sum, correct count and example count of the search's cross-validated predictions.
    """

    head: KernelHead
    search_result: KernelSearchResult
    totals: EpochTotals
    cost: Cost


def fit_kernel_head(
    data: TrainingData,
    runner: StageRunner,
    phase: PhasePlan,
    features: FeatureCache,
    weights: Weights,
    show_progress: ProgressCallback,
) -> KernelFitResult:
    """Search the hyperparameters on a sample, and then fit a kernel head to the whole training split."""
    task = data.task
    dataset = data.dataset
    train_indices = data.get_indices("train")
    val_indices = data.get_indices("val")
    (train_cache_plan,) = phase.train_cache_plans
    (val_cache_plan,) = phase.val_cache_plans
    if features.is_enabled:  # the validation that ends this phase reads the same features
        val_cache_plan = val_cache_plan._replace(
            depths_to_store=val_cache_plan.depths_to_store | {phase.frozen_depth}
        )
    local_weights = runner.sharding_policy.put_local(weights)
    feature_seconds = 0.0
    start_time = time.perf_counter()

    def compute_pooled_features(indices: np.ndarray, split: str, cache_plan: CachePlan) -> _PooledFeatures:
        def compute_chunk(chunk: np.ndarray) -> _PooledFeatures:
            return features.get_features(
                phase.frozen_depth, local_weights, chunk, split, cache_plan.view, cache_plan.depths_to_store
            ).pooled_features

        nonlocal feature_seconds
        feature_start_time = time.perf_counter()
        pooled_features = map_examples(
            data, runner, compute_chunk, indices, f"features, {split}", show_progress
        )
        feature_seconds += time.perf_counter() - feature_start_time
        return pooled_features

    def make_head_data(indices: np.ndarray, pooled_features: _PooledFeatures) -> HeadTrainingData:
        targets = take_rows(data.targets, indices)
        return HeadTrainingData(
            np.concatenate(pooled_features, axis=1),
            _encode_targets(task, targets),
            task.get_example_weights(targets),
        )

    # The landmarks, and the normalization of their features.
    landmark_positions = sample_evenly(len(train_indices), MAX_LANDMARKS)
    landmark_indices = train_indices[landmark_positions]
    landmark_features = compute_pooled_features(landmark_indices, "train", train_cache_plan)
    search_positions = sample_evenly(len(landmark_indices), MAX_SEARCH_EXAMPLES)
    normalizer = FeatureNormalizer.fit(take_rows(landmark_features, search_positions), early_stage_weight=0.5)
    landmarks = make_head_data(landmark_indices, landmark_features)
    del landmark_features
    # Noise keeps the exported head from revealing the features of individual training examples.
    rng = create_noise_generator(
        "".join(dataset.rows[index].content_hash for index in train_indices).encode()
    )
    normalizer = add_noise_to_normalizer(normalizer, len(search_positions), rng)
    target_mean = np.average(landmarks.targets, axis=0, weights=landmarks.weights).astype(np.float32)

    # The hyperparameter search.
    search_val_indices = val_indices[sample_evenly(len(val_indices), MAX_SEARCH_EXAMPLES)]
    search_val = make_head_data(
        search_val_indices, compute_pooled_features(search_val_indices, "val", val_cache_plan)
    )
    show_progress("fitting the kernel head", 0, 0)
    search_train_indices = landmark_indices[search_positions]
    search_train = take_rows(landmarks, search_positions)
    search = search_hyperparameters(
        normalizer,
        SearchData(search_train.features, search_train.targets - target_mean),
        SearchData(search_val.features, search_val.targets - target_mean),
        search_train.weights,
        dataset.leakage_groups[search_train_indices],
    )
    normalizer = normalizer._replace(
        early_stage_weight=np.array(search.best_trial.early_stage_weight, np.float32)
    )

    # The fit to all training examples.
    def normalize_data(head_data: HeadTrainingData) -> HeadTrainingData:
        return HeadTrainingData(
            normalizer.normalize(head_data.features), head_data.targets - target_mean, head_data.weights
        )

    def iterate_remaining_blocks() -> Iterator[HeadTrainingData]:
        remaining_indices = np.delete(train_indices, landmark_positions)
        for start in range(0, len(remaining_indices), STREAM_BLOCK_SIZE):
            indices = remaining_indices[start : start + STREAM_BLOCK_SIZE]
            yield normalize_data(
                make_head_data(indices, compute_pooled_features(indices, "train", train_cache_plan))
            )

    landmarks = normalize_data(landmarks)
    remaining_blocks = iterate_remaining_blocks() if len(landmark_indices) < len(train_indices) else None
    head = fit_quadratic_head(normalizer, landmarks, remaining_blocks, search.best_trial.penalty, rng)
    search_targets = take_rows(data.targets, search_train_indices)
    scale, shift, totals = _fit_output_scaling(
        task, search.best_trial.leave_out_predictions + target_mean, search_targets, runner.cache
    )
    head = devices.broadcast_from_main(head.scale_outputs(scale, target_mean * scale + shift))

    fit_flops = 2.0 * len(train_indices) * landmarks.features.size
    fit_cost = Cost(fit_flops, time.perf_counter() - start_time - feature_seconds)
    feature_cost = estimate_stage_cost(
        runner, data.lengths[train_indices], train_cache_plan.cached_depth, phase.frozen_depth
    )
    return KernelFitResult(head, search, totals, feature_cost + fit_cost)


def sample_evenly(count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced indices below `count`.

    Examples are sorted by target, so this is a stratified sample of them.
    """
    return np.linspace(0, count, min(max_count, count), endpoint=False).astype(int)


def _encode_targets(task: Task, targets: np.ndarray) -> np.ndarray:
    encoded_targets = task.encode_targets(targets)
    if np.isnan(encoded_targets).any():
        raise InputError("A kernel head needs every target of every example. Use the default schedule.")
    return encoded_targets


def _fit_output_scaling(
    task: Task, predictions: np.ndarray, targets: np.ndarray, cache: ProcessCache
) -> tuple[np.ndarray, np.ndarray, EpochTotals]:
    """Return the scale and shift of the ridge `predictions` that minimize the task's loss, and the totals."""
    from scipy.optimize import minimize

    head_data = HeadTrainingData(
        predictions, task.get_training_targets(targets), task.get_example_weights(targets)
    )
    # Mutually exclusive classes share one scale and shift, which preserves their ranking.
    initial_params = np.zeros((2, 1 if task.is_single_label else len(task.outputs)), np.float32)
    grad_fn = jax.value_and_grad(functools.partial(_compute_scaling_objective, task))
    compiled = cache.compiled_functions.get_or_create(
        ("output scaling", task, predictions.shape),
        lambda: CompiledFunction(grad_fn, (initial_params, head_data)),
    )

    def evaluate_objective(flat_params: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = compiled(flat_params.astype(np.float32).reshape(initial_params.shape), head_data)
        return float(value), np.asarray(gradient, np.float64).ravel()

    result = minimize(
        evaluate_objective, initial_params.ravel(), jac=True, method="L-BFGS-B", options={"ftol": 1e-6}
    )
    scale_change, shift = result.x.reshape(initial_params.shape).astype(np.float32)
    scale = 1 + scale_change
    correct_count = np.sum(task.count_correct(predictions * scale + shift, targets))
    return scale, shift, EpochTotals(float(result.fun), float(correct_count), len(predictions))


def _compute_scaling_objective(task: Task, params: Array, head_data: HeadTrainingData) -> Array:
    outputs = head_data.features * (1 + params[0]) + params[1]
    # A normal prior with standard deviation 10. Otherwise correct predictions make the scale diverge.
    l2_penalty = (params * params).sum() / 200
    return task.compute_total_loss(outputs, head_data.targets, head_data.weights) + l2_penalty  # type: ignore[arg-type]
