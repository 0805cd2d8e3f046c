"""The gradient step. Learning rates are arguments, so it compiles once for each set of trainable groups."""

import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from flaxtune.config.schema import TrainingSettings
from flaxtune.core.average import weight_average
from flaxtune.core.decay import decay_mask
from flaxtune.core.gradients import value_and_grad
from flaxtune.core.l2_sp import l2_sp
from flaxtune.core.members import other_leaves, own_slices, whole_leaves, with_slices
from flaxtune.core.multi_group import OptimizerFactory
from flaxtune.core.optimizer import optimizer
from flaxtune.core.paths import PyTree
from flaxtune.core.presets import ADAPTER_GROUP
from flaxtune.core.state import carry_state, get_largest_tensor_scales
from flaxtune.data.batch_ops import get_example_spec, make_batch_spec, take_rows
from flaxtune.execution.compiled import CompiledFunction, compile_all
from flaxtune.execution.devices import get_sharding, round_to_device_count
from flaxtune.execution.stage_runner import StageRunner
from flaxtune.execution.staged_model import StagedModel, Weights, merge_trees, split_module
from flaxtune.models.stages import get_stage
from flaxtune.tasks.losses import PerBatch
from flaxtune.training.batching import Batch
from flaxtune.training.data import TrainingData
from flaxtune.training.frozen_stats import restore_frozen_stats
from flaxtune.training.modes import create_training_module
from flaxtune.training.plan import TrainingPlan
from flaxtune.training.state import TrainState

# The settings that a compiled step depends on, and so are part of its cache key.
_STATIC_SETTINGS = (
    "optimizer",
    "betas",
    "weight_decay",
    "clip_norm",
    "accumulate",
    "batch_norm",
    "l2_sp",
    "weight_average",
    "deterministic",
    "shard_weights",
)


class StepTotals(NamedTuple):
    """The sums over one batch, which a step returns as a vector.

    Attributes:
        loss_weight: the divisor of `loss_sum`, if that is not the example count.
    """

    loss_sum: float
    correct_count: float
    loss_weight: float | None = None

    @classmethod
    def from_array(cls, totals: Array) -> "StepTotals":
        """Copy a step's result to the host, which waits for the step."""
        return cls(*np.asarray(totals).tolist())

    def get_mean_loss(self, example_count: int) -> float:
        """Return the batch's loss, which is 0 if nothing in the batch has weight."""
        weight = example_count if self.loss_weight is None else self.loss_weight
        return self.loss_sum / weight if weight else 0.0


class _DonatedArgs(NamedTuple):
    """The arguments whose buffers a step reuses for their new values."""

    trainable_params: PyTree
    optimizer_state: PyTree
    average_state: PyTree


class _ReadOnlyArgs(NamedTuple):
    """The other arguments of a step, except the batch."""

    frozen_params: PyTree
    stats: PyTree
    l2_sp_state: PyTree
    learning_rates: Any  # [groups]
    seed_and_step: Any


class TrainStep:
    """The step of the phase `phase_index`. Frozen leaves are not among its outputs, so they cannot change."""

    def __init__(self, data: TrainingData, runner: StageRunner, plan: TrainingPlan, phase_index: int) -> None:
        model = runner.model
        settings = plan.settings
        phase = plan.phases[phase_index]
        self._data = data
        self._runner = runner
        self._model = model
        self._settings = settings
        self._phase = phase
        self._groups = phase.groups
        self._is_relative = phase.phase.relative
        self._batch_size = data.host_sharding.batch_size
        self._sharding_policy = runner.sharding_policy
        self._optimizer_factory = plan.optimizer_factory or _create_optimizer_factory(settings)
        self._functions_by_length: dict[int, CompiledFunction] = {}
        is_per_batch = isinstance(data.task.loss, PerBatch)  # any other loss masks the padding by its weight
        self._last_batch_size = len(data.get_indices("train")) % self._batch_size if is_per_batch else 0
        self._graphdef, _, _ = split_module(create_training_module(model, phase.groups, settings.batch_norm))
        self._average = (
            weight_average(settings.weight_average, model.labels, phase.groups)
            if settings.weight_average
            else None
        )
        l2_sp_groups = list_pretrained_groups(model, phase.groups) if settings.l2_sp else ()
        self._l2_sp = l2_sp(settings.l2_sp, model.labels, l2_sp_groups) if l2_sp_groups else None
        self._cache_key = (
            self._graphdef,
            phase.groups,
            self._is_relative,
            data.task,
            plan.optimizer_factory,
            model.label_texts,
            tuple(getattr(settings, name) for name in _STATIC_SETTINGS),
            tuple(leaf.shape for leaf in jax.tree.leaves(model.initial_weights)),
            self._last_batch_size,
        )

    def __call__(
        self, state: TrainState, learning_rates: np.ndarray, step_index: int, batch: Batch, length: int
    ) -> Array:
        """Update the arrays of `state` by one step, and return the batch's `StepTotals` as a vector.

        Args:
            state: its trainable weights and optimizer state are donated.
            learning_rates: one for each trainable group.
            step_index: the number of earlier steps in the run, which seeds dropout.
            batch: the output of the frozen stages, with the targets.
            length: the batch's sequence length, or 0.
        """
        params, stats = state.weights
        donated = _DonatedArgs(self.select_trainable(params), state.optimizer, state.average)
        read_only = self._make_read_only_args(state.weights, learning_rates, step_index)
        updated, stats, totals = self.get_function(length)(donated, read_only, batch)
        state.weights = Weights(merge_trees(updated.trainable_params, params), stats)
        state.optimizer = updated.optimizer_state
        state.average = updated.average_state
        return totals

    def init_state(self, state: TrainState) -> None:
        """Give `state` a new weight average and optimizer state. Groups that continue keep their moments."""
        optimizer_state, state.average = self._init_function(state.weights.params)
        state.optimizer = carry_state(
            None if self._phase.resets_optimizer else state.optimizer, optimizer_state
        )

    def get_state_specs(self) -> tuple[PyTree, PyTree]:
        """Return the shapes and dtypes of the optimizer state and of the weight average's state."""
        return jax.eval_shape(self._create_states, self._model.initial_weights.params)

    def select_trainable(self, params: PyTree) -> PyTree:
        """Return `params` with None for each leaf that is entirely frozen."""
        return whole_leaves(params, self._model.label_tree, self._groups)

    def get_evaluation_weights(self, state: TrainState) -> Weights:
        """Return the weight average if there is one, and otherwise the current weights."""
        if not self._average or state.average is None:
            return state.weights
        averaged_params = self._average.read(state.average, state.weights.params)
        return state.weights._replace(params=self._sharding_policy.put_global(averaged_params))

    def get_applied_rates(self, state: TrainState, learning_rates: Mapping[str, float]) -> dict[str, float]:
        """Return absolute learning rates. A relative one is converted for its group's largest tensor."""
        if not self._is_relative:
            return dict(learning_rates)
        assert state.optimizer is not None
        model = self._model
        scales = get_largest_tensor_scales(
            state.optimizer, model.labels, model.initial_weights.params, self._groups
        )
        return {group: learning_rate * scales[group] for group, learning_rate in learning_rates.items()}

    def compile(self) -> None:
        """Compile the step ahead of its first call, for each sequence length that a batch can have."""
        lengths = dict.fromkeys(self._data.host_sharding.batch_lengths.tolist())
        compile_all([self._init_function, *map(self.get_function, lengths)])

    def get_function(self, length: int) -> CompiledFunction:
        """Return the step for batches of the sequence length `length`."""
        if length not in self._functions_by_length:
            self._functions_by_length[length] = self._get_or_trace_function(length)
        return self._functions_by_length[length]

    @functools.cached_property
    def largest_function(self) -> CompiledFunction:
        """The step for the longest batches, which needs the most memory."""
        return self.get_function(int(self._data.host_sharding.batch_lengths.max()))

    def _get_or_trace_function(self, length: int) -> CompiledFunction:
        sample_targets = self._data.task.get_training_targets(take_rows(self._data.targets, slice(1)))
        example_spec = Batch(
            self._runner.get_activation_spec(self._phase.frozen_depth, length),
            get_example_spec(sample_targets),
            jax.ShapeDtypeStruct((), np.float32),
        )

        def trace_function() -> CompiledFunction:
            weights = self._model.initial_weights
            donated = _DonatedArgs(self.select_trainable(weights.params), *self._init_function.output_spec)
            read_only = self._make_read_only_args(weights, np.zeros(len(self._groups), np.float32), 0)
            batch_spec = make_batch_spec(example_spec, round_to_device_count(self._batch_size))
            donated_shardings, read_only_shardings = self._sharding_policy.get_shardings((donated, read_only))
            return CompiledFunction(
                self._take_step,
                (donated, read_only, batch_spec),
                deterministic=self._settings.deterministic,
                donate_argnums=0,
                in_shardings=(donated_shardings, read_only_shardings, get_sharding(batch=True)),
                out_shardings=(donated_shardings, read_only_shardings.stats, get_sharding()),
            )

        key = (self._cache_key, self._batch_size, *jax.tree.leaves(example_spec))
        return self._runner.cache.compiled_functions.get_or_create(key, trace_function)

    @functools.cached_property
    def _init_function(self) -> CompiledFunction:
        def trace_function() -> CompiledFunction:
            policy = self._sharding_policy
            args = (self._model.initial_weights.params,)
            out_shardings = (
                policy.get_shardings(self.get_state_specs()) if policy.is_sharded else get_sharding()
            )
            return CompiledFunction(
                self._create_states,
                args,
                in_shardings=policy.get_shardings(args),
                out_shardings=out_shardings,
            )

        return self._runner.cache.compiled_functions.get_or_create(("init", self._cache_key), trace_function)

    @functools.cached_property
    def _l2_sp_state(self) -> PyTree:
        """The pretrained values. They are the starting model's, so no checkpoint stores them."""
        if not self._l2_sp:
            return None
        return self._sharding_policy.put_global(self._l2_sp.init(self._model.initial_weights.params))

    def _make_read_only_args(
        self, weights: Weights, learning_rates: np.ndarray, step_index: int
    ) -> _ReadOnlyArgs:
        frozen_params = other_leaves(weights.params, self._model.label_tree, self._groups)
        seed_and_step = np.array([self._settings.seed, step_index], np.uint32)
        return _ReadOnlyArgs(frozen_params, weights.stats, self._l2_sp_state, learning_rates, seed_and_step)

    def _create_optimizer(self, learning_rates: Any) -> optax.GradientTransformation:
        rates_by_group = dict(zip(self._groups, learning_rates, strict=True))
        return optimizer(
            self._optimizer_factory,
            self._model.labels,
            rates_by_group,
            self._settings.clip_norm,
            self._is_relative,
        )

    def _create_states(self, params: PyTree) -> tuple[PyTree, PyTree]:
        average_state = self._average.init(params) if self._average else None
        return self._create_optimizer([0.0] * len(self._groups)).init(params), average_state

    def _take_step(
        self, donated: _DonatedArgs, read_only: _ReadOnlyArgs, batch: Batch
    ) -> tuple[_DonatedArgs, PyTree, Array]:
        label_tree = self._model.label_tree
        params = merge_trees(donated.trainable_params, read_only.frozen_params)
        batch = take_rows(batch, slice(self._batch_size))  # drops the padding for the device count
        stats, grads, totals = self._compute_gradients(
            params, read_only.stats, read_only.seed_and_step, batch
        )
        if self._l2_sp:
            grads, _ = self._l2_sp.update(grads, read_only.l2_sp_state, params)
        transform = self._create_optimizer(read_only.learning_rates)
        updates, optimizer_state = transform.update(grads, donated.optimizer_state, params)
        average_state = donated.average_state
        if self._average:
            _, average_state = self._average.update(updates, average_state, params)
        # Only the trainable slices are written, as even adding zero would flush subnormal values.
        updated_slices = optax.apply_updates(
            own_slices(params, label_tree, self._groups), own_slices(updates, label_tree, self._groups)
        )
        trainable_params = self.select_trainable(
            with_slices(params, updated_slices, label_tree, self._groups)
        )
        return _DonatedArgs(trainable_params, optimizer_state, average_state), stats, totals

    def _compute_gradients(
        self, params: PyTree, stats: PyTree, seed_and_step: Array, batch: Batch
    ) -> tuple[PyTree, PyTree, Array]:
        """Return the new statistics, the gradients and the `StepTotals`, summed over the microbatches."""
        microbatch_count = self._settings.accumulate
        grad_fn = value_and_grad(self._compute_loss, self._model.labels, self._groups, has_aux=True)

        def accumulate_microbatch(carry: Any, indexed_microbatch: tuple[Any, Batch]) -> tuple[Any, Array]:
            stats, grad_sums = carry
            index, microbatch = indexed_microbatch
            microbatch = jax.lax.with_sharding_constraint(microbatch, get_sharding(batch=True))
            (_, (stats, totals)), grads = grad_fn(params, stats, microbatch, jnp.append(seed_and_step, index))
            return (stats, optax.tree.add(grad_sums, self.select_trainable(grads))), totals

        initial_carry = (stats, optax.tree.zeros_like(self.select_trainable(params), jnp.float32))
        if microbatch_count == 1:
            (stats, grads), totals = accumulate_microbatch(initial_carry, (np.uint32(0), batch))
        else:
            microbatches = jax.tree.map(
                lambda x: x.reshape(-1, microbatch_count, *x.shape[1:]).swapaxes(0, 1), batch
            )
            indices = jnp.arange(microbatch_count, dtype=jnp.uint32)
            (stats, grads), totals = jax.lax.scan(
                accumulate_microbatch, initial_carry, (indices, microbatches)
            )
            totals = totals.sum(0)
        loss_weight = StepTotals(*totals).loss_weight  # known only after the last microbatch
        if loss_weight is not None:
            grads = optax.tree.scale(len(batch.weights) / jnp.where(loss_weight > 0, loss_weight, 1), grads)
        return stats, merge_trees(grads, optax.tree.zeros_like(params)), totals

    def _compute_loss(
        self, params: PyTree, stats: PyTree, batch: Batch, rng_counters: Array
    ) -> tuple[Array, Any]:
        model = self._model
        task = self._data.task
        module = nnx.merge(self._graphdef, params, stats, _reseed_rng_state(model.rng_state, rng_counters))
        outputs = batch.inputs
        for name in model.stages[self._phase.frozen_depth :]:
            outputs = get_stage(module, name)(outputs)
            # Otherwise XLA shards the activations like the weights, and the devices exchange them.
            if self._sharding_policy.is_sharded:
                outputs = jax.lax.with_sharding_constraint(outputs, get_sharding(batch=True))
        loss_sum, loss_weight = task.sum_batch_losses(
            outputs, batch.targets, batch.weights, self._last_batch_size
        )
        correct_count = jnp.sum(task.count_correct(outputs, batch.targets) * (batch.weights > 0))
        totals = jnp.stack(
            [loss_sum, correct_count] if loss_weight is None else [loss_sum, correct_count, loss_weight]
        )
        _, new_weights, _ = split_module(module)
        new_stats = restore_frozen_stats(
            model, self._groups, self._settings.batch_norm, stats, new_weights.stats
        )
        full_batch_size = len(batch.weights) * self._settings.accumulate
        return loss_sum / full_batch_size, (new_stats, totals)


def list_pretrained_groups(model: StagedModel, groups: Collection[str]) -> list[str]:
    """Return the `groups` that `l2_sp` regularizes: all but the head and the adapters, which are new."""
    return [group for group in groups if group != model.groups[-1] and not group.startswith(ADAPTER_GROUP)]


def _create_optimizer_factory(settings: TrainingSettings) -> OptimizerFactory:
    decay_options: dict[str, Any] = {"weight_decay": settings.weight_decay, "mask": decay_mask}
    b1, b2 = settings.betas
    if settings.optimizer == "sgd":  # the decay is added after the momentum, so it is decoupled as in AdamW
        return lambda learning_rate: optax.chain(
            optax.trace(b1),
            optax.add_decayed_weights(**decay_options),
            optax.scale_by_learning_rate(learning_rate),
        )
    return functools.partial(getattr(optax, settings.optimizer), b1=b1, b2=b2, **decay_options)


def _reseed_rng_state(rng_state: PyTree, counters: Array) -> PyTree:
    """Return `rng_state` with keys that depend only on `counters` and on their position in the tree."""

    def reseed_leaf(index: int, leaf: Array) -> Array:
        if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return leaf
        key = functools.reduce(jax.random.fold_in, counters, jax.random.key(index))
        return jax.random.split(key, leaf.shape)

    leaves, treedef = jax.tree.flatten(rng_state)
    return jax.tree.unflatten(treedef, [reseed_leaf(index, leaf) for index, leaf in enumerate(leaves)])
