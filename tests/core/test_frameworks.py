"""A linear model trained in each framework and on several devices, with NumPy as the reference."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.core import FrozenDict
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import flaxtune as ft

RNG = np.random.default_rng(0)
INPUTS = RNG.normal(size=(8, 4)).astype(np.float32) / 2
BODY_KERNEL = RNG.normal(size=(4, 4)).astype(np.float32) / 2
HEAD_KERNEL = RNG.normal(size=(4, 4)).astype(np.float32) / 2
PARAMS = {"body": {"kernel": BODY_KERNEL}, "head": {"kernel": HEAD_KERNEL}}
LABELS = ft.by_depth(["body", "head"])
SCHEDULE = ft.Schedule(
    [ft.Phase({"head": 0.5}, steps=2), ft.Phase({"body": 0.2, "head": 0.3}, steps=2, relative=True)]
)


def create_sgd(learning_rate):
    return optax.chain(optax.add_decayed_weights(0.1, ft.decay_mask), optax.sgd(learning_rate, momentum=0.9))


def create_scheduled_optimizer():
    return ft.scheduled(create_sgd, LABELS, SCHEDULE)


def assert_matches_reference(trained_params):
    kernels = {"body": BODY_KERNEL, "head": HEAD_KERNEL}
    velocities = {"body": 0, "head": 0}
    for phase in SCHEDULE.phases:
        scales = {group: np.sqrt(np.mean(kernels[group] ** 2)) if phase.relative else 1 for group in kernels}
        for _ in range(phase.steps):
            output_grad = 2 * INPUTS @ kernels["body"] @ kernels["head"] / INPUTS.size
            grads = {
                "body": INPUTS.T @ output_grad @ kernels["head"].T,
                "head": (INPUTS @ kernels["body"]).T @ output_grad,
            }
            for group, learning_rate in phase.rates.items():
                velocities[group] = 0.9 * velocities[group] + grads[group] + 0.1 * kernels[group]
                kernels[group] = kernels[group] - learning_rate * scales[group] * velocities[group]
    np.testing.assert_allclose(jax.tree.leaves(trained_params), [kernels["body"], kernels["head"]], atol=1e-6)


def compute_loss(params, x):
    return jnp.mean((x @ params["body"]["kernel"] @ params["head"]["kernel"]) ** 2)


def run_train_step(tx, params, state, x, reduce_fn=lambda grads: grads):
    updates, state = tx.update(reduce_fn(jax.grad(compute_loss)(params, x)), state, params)
    return optax.apply_updates(params, updates), state


@nnx.jit
def run_nnx_train_step(model, optimizer):
    optimizer.update(model, nnx.grad(lambda model: model(INPUTS))(model))


def train_per_phase(params, loss_fn):
    state = None
    for phase in SCHEDULE.phases:
        tx = ft.optimizer(create_sgd, LABELS, phase.rates, relative=phase.relative)
        state = ft.carry_state(state, tx.init(params))
        grad_fn = ft.value_and_grad(loss_fn, LABELS, phase.rates)

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def train_step(params, state, tx=tx, grad_fn=grad_fn):
            updates, state = tx.update(grad_fn(params)[1], state, params)
            return optax.apply_updates(params, updates), state

        for _ in range(phase.steps):
            params, state = train_step(params, state)
    return params


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        for name, kernel in [("body", BODY_KERNEL), ("head", HEAD_KERNEL)]:
            kernel_init = nn.with_partitioning(lambda *_, kernel=kernel: jnp.array(kernel), (None, None))
            x = nn.Dense(4, use_bias=False, kernel_init=kernel_init, name=name)(x)
        return jnp.mean(x**2)


class NnxModel(nnx.Module):
    def __init__(self):
        self.body = nnx.Dict(kernel=nnx.Param(jnp.array(BODY_KERNEL)))
        self.head = nnx.Dict(kernel=nnx.Param(jnp.array(HEAD_KERNEL)))

    def __call__(self, x):
        return jnp.mean((x @ self.body.kernel[...] @ self.head.kernel[...]) ** 2)


class EquinoxModel(eqx.Module):
    body: jax.Array
    head: jax.Array
    reduce_fn: object = jnp.mean

    def __call__(self, x):
        return self.reduce_fn((x @ self.body @ self.head) ** 2)


def make_equinox_model():
    return EquinoxModel(jnp.array(BODY_KERNEL), jnp.array(HEAD_KERNEL))


@pytest.mark.parametrize("container_type", [dict, FrozenDict])
def test_scheduled_trains_a_linen_train_state_with_partitioned_params(container_type):
    variables = container_type(LinenModel().init(jax.random.key(0), INPUTS))
    state = TrainState.create(apply_fn=LinenModel().apply, params=variables, tx=create_scheduled_optimizer())

    @jax.jit
    def train_step(state):
        return state.apply_gradients(grads=jax.grad(state.apply_fn)(state.params, INPUTS))

    for _ in range(4):
        state = train_step(state)
    assert_matches_reference(state.params)


def test_state_round_trips_through_flax_serialization():
    tx = create_scheduled_optimizer()
    train_step = jax.jit(functools.partial(run_train_step, tx))
    params = PARAMS
    state = tx.init(params)
    for _ in range(4):
        restored_state = serialization.from_bytes(tx.init(PARAMS), serialization.to_bytes(state))
        params, state = train_step(params, restored_state, INPUTS)
    assert_matches_reference(params)


def test_scheduled_works_in_nnx_optimizer():
    model = NnxModel()
    optimizer = nnx.Optimizer(model, create_scheduled_optimizer(), wrt=nnx.Param)
    for _ in range(4):
        run_nnx_train_step(model, optimizer)
    assert_matches_reference(nnx.state(model))
    assert ft.current_rates(optimizer.opt_state) == {"body": np.float32(0.2), "head": np.float32(0.3)}


def test_carry_state_connects_one_nnx_optimizer_per_phase():
    model = NnxModel()
    state = None
    for phase in SCHEDULE.phases:
        tx = ft.optimizer(create_sgd, LABELS, phase.rates, relative=phase.relative)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        optimizer.opt_state = ft.carry_state(state, optimizer.opt_state)
        for _ in range(phase.steps):
            run_nnx_train_step(model, optimizer)
        state = optimizer.opt_state
    assert_matches_reference(nnx.state(model))


def test_optimizer_trains_a_split_nnx_module():
    graphdef, params = nnx.split(NnxModel())
    assert_matches_reference(train_per_phase(params, lambda params: nnx.merge(graphdef, params)(INPUTS)))


def test_optimizer_trains_a_partitioned_equinox_module():
    params, static = eqx.partition(make_equinox_model(), eqx.is_array)
    assert_matches_reference(train_per_phase(params, lambda params: eqx.combine(params, static)(INPUTS)))


def test_optimizer_trains_a_masked_equinox_module():
    masked_model = ft.tree_mask(make_equinox_model())
    assert_matches_reference(train_per_phase(masked_model, lambda model: ft.tree_unmask(model)(INPUTS)))


def test_scheduled_works_under_pmap():
    tx = create_scheduled_optimizer()
    device_count = jax.local_device_count()
    average_grads = functools.partial(jax.lax.pmean, axis_name="batch")
    train_step = jax.pmap(functools.partial(run_train_step, tx, reduce_fn=average_grads), axis_name="batch")
    params, state = jax.tree.map(lambda leaf: np.stack([leaf] * device_count), (PARAMS, tx.init(PARAMS)))
    for _ in range(4):
        params, state = train_step(params, state, INPUTS.reshape(device_count, -1, 4))
    assert_matches_reference(jax.tree.map(lambda leaf: np.asarray(leaf)[-1], params))
    np.testing.assert_allclose(ft.current_rates(state)["body"], [0.2] * device_count)


def test_sharded_parameters_and_moments_stay_sharded():
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("model",)), PartitionSpec("model"))
    tx = create_scheduled_optimizer()
    train_step = jax.jit(functools.partial(run_train_step, tx))
    params = jax.device_put(PARAMS, sharding)
    state = tx.init(params)
    for _ in range(4):
        params, state = train_step(params, state, INPUTS)
    assert_matches_reference(params)
    matrices = [leaf for leaf in jax.tree.leaves((params, state)) if leaf.ndim == 2]
    assert [leaf.sharding.is_equivalent_to(sharding, 2) for leaf in matrices] == [True] * 4
