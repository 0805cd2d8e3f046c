"""Stacked parameters, with the equivalent unrolled tree as the reference.

test_optimizer.py checks unrolled trees against Optax.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import flaxtune as ft
from flaxtune.core import members

LAYER_COUNT = 3
GROUPS = ("blocks/0", "blocks/1", "blocks/2", "head")
STACKED_LABELS = ft.by_depth([ft.stacked("blocks"), "head"])
UNROLLED_LABELS = ft.by_depth(["blocks/*", "head"])
ADAMW = functools.partial(optax.adamw, weight_decay=0.1, mask=ft.decay_mask)
FACTORIES = {
    "adamw": ADAMW,
    "lion": optax.lion,
    "adafactor": functools.partial(optax.adafactor, min_dim_size_to_factor=2),
    "lamb": optax.lamb,
    "muon": optax.contrib.muon,
}
# Layers are unfrozen late, change their index in the state, are frozen again, and are non-contiguous.
REFREEZE_SCHEDULE = ft.Schedule(
    [
        ft.Phase({"blocks/2": 0.02, "head": 0.1}, steps=2, relative=True),
        ft.Phase(
            {"blocks/0": 0.03, "blocks/2": 0.05}, steps=2, relative=True, curve=ft.curves.WarmupLinear()
        ),
        ft.Phase({"blocks/0": 0.01, "blocks/1": optax.linear_schedule(0.02, 0.01, 2)}, steps=2),
    ]
)
PHASES = st.builds(
    ft.Phase,
    st.dictionaries(st.sampled_from(GROUPS), st.sampled_from([0.1, 0.03, 0.0]), min_size=2),
    steps=st.integers(1, 3),
    curve=st.sampled_from([ft.curves.WarmupCosine(0.3), None]),
    relative=st.booleans(),
)


def sample_unrolled_tree(seed):
    """Return a random tree: the initial parameters for seed 0, and the gradients of step `n` for `n + 1`."""
    rng = np.random.default_rng(seed)

    def sample_normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    blocks = [
        {"kernel": sample_normal(4, 2) * (index + 1), "gain": sample_normal(2)}
        for index in range(LAYER_COUNT)
    ]
    return {"blocks": blocks, "head": sample_normal(2)}


def stack_blocks(tree, axis=0):
    return tree | {"blocks": jax.tree.map(lambda *layers: np.stack(layers, axis), *tree["blocks"])}


def sample_stacked_tree(seed, axis=0):
    return stack_blocks(sample_unrolled_tree(seed), axis)


PARAMS = sample_stacked_tree(0)


def run_steps(tx, params, state, steps, sample_tree):
    @jax.jit
    def train_step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    for step in steps:
        params, state = train_step(params, state, sample_tree(step + 1))
    return params, state


def train_per_phase(factory, labels, schedule, sample_tree):
    params = sample_tree(0)
    state = None
    for index, (phase, start_step) in enumerate(zip(schedule.phases, schedule.starts(), strict=True)):
        tx = ft.optimizer(factory, labels, schedule.rate_schedules(index), 3.0, phase.relative)
        state = ft.carry_state(state, tx.init(params))
        params, state = run_steps(tx, params, state, range(start_step, start_step + phase.steps), sample_tree)
    return params


def train_scheduled(factory, labels, schedule, sample_tree):
    tx = ft.scheduled(factory, labels, schedule, clip_norm=3.0)
    params = sample_tree(0)
    return run_steps(tx, params, tx.init(params), range(schedule.length()), sample_tree)[0]


def assert_matches_unrolled(
    factory, schedule, labels=STACKED_LABELS, unrolled_labels=UNROLLED_LABELS, axis=0
):
    expected = stack_blocks(train_scheduled(factory, unrolled_labels, schedule, sample_unrolled_tree), axis)
    for train_fn in (train_per_phase, train_scheduled):
        actual = train_fn(factory, labels, schedule, functools.partial(sample_stacked_tree, axis=axis))
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=5e-6), actual, expected)


@pytest.mark.slow
@settings(max_examples=2)
@given(st.builds(ft.Schedule, st.lists(PHASES, min_size=2, max_size=2)))
def test_random_schedules_match_the_unrolled_tree(schedule):
    assert_matches_unrolled(ADAMW, schedule)


@pytest.mark.slow
@pytest.mark.parametrize("name", FACTORIES)
def test_each_optax_optimizer_matches_the_unrolled_tree(name):
    assert_matches_unrolled(FACTORIES[name], REFREEZE_SCHEDULE)


@pytest.mark.slow
def test_layer_axis_may_be_nonzero():
    labels = ft.by_depth([ft.stacked("blocks", axis=1), "head"])
    assert_matches_unrolled(optax.lamb, ft.Schedule(REFREEZE_SCHEDULE.phases[:2]), labels, axis=1)


@pytest.mark.slow
def test_stacked_leaves_matched_by_an_earlier_pattern_are_updated_per_layer():
    def is_kernel(_, leaf):
        return leaf.ndim == 2

    labels = ft.by_path({"kernels": is_kernel, "blocks": ft.stacked("blocks"), "head": "head"})
    unrolled_labels = ft.Labels((("kernels", is_kernel), *UNROLLED_LABELS.rules))
    schedule = ft.Schedule([ft.Phase({"kernels": 0.1, "blocks/1": 0.1}, steps=2, relative=True)])
    assert_matches_unrolled(optax.lamb, schedule, labels, unrolled_labels)


@pytest.mark.parametrize("train_fn", [train_per_phase, train_scheduled])
def test_frozen_slices_are_bitwise_unchanged_under_nan_gradients(train_fn):
    initial_params = sample_stacked_tree(0)
    initial_params["blocks"]["gain"][0] = -0.0

    def sample_tree(seed):
        if seed == 0:
            return initial_params
        grads = sample_stacked_tree(seed)
        grads["blocks"]["kernel"][0] = np.nan
        return grads

    schedule = ft.Schedule([ft.Phase({"blocks/1": 0.1}, steps=3)])
    for name, leaf in train_fn(ADAMW, STACKED_LABELS, schedule, sample_tree)["blocks"].items():
        layer_pairs = zip(np.asarray(leaf), initial_params["blocks"][name], strict=True)
        assert [layer.tobytes() == initial.tobytes() for layer, initial in layer_pairs] == [True, False, True]
        assert np.isfinite(leaf).all()


def test_optimizer_state_contains_only_trainable_layers():
    tx = ft.optimizer(optax.adam, STACKED_LABELS, {"blocks/0": 0.5, "blocks/2": 0.25})
    state = serialization.from_bytes(tx.init(PARAMS), serialization.to_bytes(tx.init(PARAMS)))
    assert [leaf.shape for leaf in jax.tree.leaves(state) if leaf.ndim == 3] == [(2, 4, 2)] * 2
    assert ft.current_rates(state) == {"blocks/0": 0.5, "blocks/1": 0, "blocks/2": 0.25, "head": 0}


def test_jaxpr_size_is_independent_of_the_layer_count():
    def count_equations(layer_count):
        params = {"blocks": jnp.ones((layer_count, 2, 2)), "head": jnp.ones(2)}
        groups = STACKED_LABELS.groups(params)
        schedule = ft.presets.gradual_unfreeze(groups, epochs=layer_count + 1, relative=True)
        txs = [
            ft.scheduled(ADAMW, STACKED_LABELS, schedule, 2, clip_norm=1.0),
            ft.optimizer(ADAMW, STACKED_LABELS, schedule.rate_schedules(layer_count, 2)),
        ]
        jaxprs = [jax.make_jaxpr(tx.update)(params, jax.eval_shape(tx.init, params), params) for tx in txs]
        return [str(jaxpr).count(" = ") for jaxpr in jaxprs]

    assert count_equations(48) == count_equations(12)


def test_each_layer_is_a_group():
    assert STACKED_LABELS.groups(PARAMS) == GROUPS


def test_describe_matches_the_unrolled_tree():
    expected = ft.describe(sample_unrolled_tree(0), UNROLLED_LABELS, REFREEZE_SCHEDULE)
    assert ft.describe(PARAMS, STACKED_LABELS, REFREEZE_SCHEDULE) == expected


def test_decay_mask_ignores_the_layer_axis():
    assert ft.decay_mask(PARAMS, STACKED_LABELS)["blocks"] == {"kernel": True, "gain": False}


def test_frozen_slices_get_zero_gradients():
    loss_fn = functools.partial(optax.tree.norm, squared=True)
    _, grads = jax.jit(ft.value_and_grad(loss_fn, STACKED_LABELS, ["blocks/0", "blocks/2"]))(PARAMS)
    np.testing.assert_allclose(grads["blocks"]["gain"], PARAMS["blocks"]["gain"] * [[2], [0], [2]])
    assert not grads["head"].any()


@pytest.fixture
def param_labels():
    return members.label_tree(STACKED_LABELS, PARAMS)


def test_groups_in_lists_the_layers_of_a_subtree(param_labels):
    assert members.groups_in(param_labels["blocks"]) == GROUPS[:3]


def test_count_params_counts_only_the_selected_slices(param_labels):
    assert members.count_params(PARAMS, param_labels, ["blocks/1", "head"]) == 8 + 2 + 2


def test_whole_leaves_and_other_leaves_do_not_slice(param_labels):
    assert members.whole_leaves(PARAMS, param_labels, ["blocks/1"])["blocks"]["gain"].shape == (3, 2)
    assert jax.tree.leaves(members.other_leaves(PARAMS, param_labels, ["blocks/1"])) == [PARAMS["head"]]


def test_own_slices_returns_only_the_selected_layers(param_labels):
    slices = members.own_slices(PARAMS, param_labels, ["blocks/1"])
    np.testing.assert_array_equal(slices["blocks"]["gain"], [sample_unrolled_tree(0)["blocks"][1]["gain"]])
    assert slices["head"] is None


@pytest.mark.slow
@pytest.mark.parametrize(("axis_type", "spec"), [(AxisType.Auto, ("x",)), (AxisType.Explicit, (None, "x"))])
def test_parameters_and_moments_stay_sharded(axis_type, spec):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(axis_type,))
    sharding = NamedSharding(mesh, PartitionSpec(*spec))

    def flag_sharded_leaves(tree):
        leaves = [leaf for leaf in jax.tree.leaves(tree) if leaf.ndim == 3]
        return [leaf.sharding.is_equivalent_to(sharding, 3) for leaf in leaves]

    labels = ft.by_depth([ft.stacked("blocks")])
    params = {"blocks": jax.device_put(np.ones((8, 4, 2), jnp.bfloat16), sharding)}
    state = None
    with jax.set_mesh(mesh):
        for layer_indices in (range(4, 8), range(8)):
            learning_rates = {f"blocks/{index}": 0.1 for index in layer_indices}
            tx = ft.optimizer(ADAMW, labels, learning_rates, clip_norm=1.0, relative=True)
            carried_state = ft.carry_state(state, tx.init(params))
            updates, state = jax.jit(tx.update)(params, carried_state, params)
            params = optax.apply_updates(params, updates)
            assert flag_sharded_leaves((params, state)) == [True] * 4
    assert all(flag_sharded_leaves(carried_state))


def test_explicitly_sharded_layer_axis_is_rejected():
    mesh = jax.make_mesh((4,), ("x",), axis_types=(AxisType.Explicit,))
    params = {"blocks": jax.device_put(np.ones((4, 2), np.float32), NamedSharding(mesh, PartitionSpec("x")))}
    with pytest.raises(ft.InputError, match=r"AxisType\.Auto"):
        ft.optimizer(ADAMW, ft.by_depth([ft.stacked("blocks")]), {"blocks/0": 0.1}).init(params)


def test_optimizer_updates_a_linen_scan_and_keeps_its_partitioning_metadata():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.Dense(2, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, "x")))(x), None

    options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": LAYER_COUNT}
    model = nn.scan(Block, metadata_params={nn.PARTITION_NAME: None}, **options)()
    params = jax.jit(model.init)(jax.random.key(0), jnp.ones(2), None)
    tx = ft.optimizer(optax.adam, ft.by_depth([ft.stacked("Dense_0")]), {"Dense_0/1": 0.5})
    updates, state = jax.jit(tx.update)(params, tx.init(params), params)
    np.testing.assert_allclose(updates["params"]["Dense_0"]["kernel"].value[:, 0, 0], [0, -0.5, 0], atol=1e-5)
    assert jax.tree.leaves(nn.get_partition_spec(state)).count(PartitionSpec(None, None, "x")) == 2


def test_stacked_batch_norm_must_be_entirely_frozen_or_entirely_trainable():
    model = nnx.Dict(blocks=nnx.vmap(lambda _: nnx.BatchNorm(2, rngs=nnx.Rngs(0)))(jnp.arange(2)))
    labels = ft.by_depth([ft.stacked("blocks")])
    for trainable_groups, is_frozen in [([], True), (["blocks/0", "blocks/1"], False)]:
        ft.freeze_stats(model, labels, trainable_groups)
        assert model.blocks.use_running_average == is_frozen
    with pytest.raises(ft.InputError, match="only some of them are trainable"):
        ft.freeze_stats(model, labels, ["blocks/1"])


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (
            lambda: optax.multi_transform(dict.fromkeys(GROUPS, ADAMW(1)), STACKED_LABELS).init(PARAMS),
            "flaxtune.optimizer",
        ),
        (
            lambda: optax.multi_transform({"head": ADAMW(1)}, STACKED_LABELS(PARAMS)).init(PARAMS),
            "flaxtune.optimizer",
        ),
        (
            lambda: ft.by_depth([ft.stacked("blocks", 1), "head"])(PARAMS),
            r"same number of layers.*\(3, 4, 2\)",
        ),
        (lambda: ft.by_depth([ft.stacked("blocks", 2), "head"])(PARAMS), "on axis 2"),
        (lambda: ft.by_depth([ft.stacked("block"), "head"])(PARAMS), "'block' matches no leaf"),
        (lambda: ft.optimizer(ADAMW, STACKED_LABELS, {"blocks/3": 1}).init(PARAMS), "no group 'blocks/3'"),
        (lambda: ft.stacked("blocks", axis=-1), "axis"),
        (lambda: ft.by_depth([ft.stacked(["blocks"])]), "A pattern must be"),
    ],
)
def test_invalid_arguments_are_rejected(invalid_call, message):
    with pytest.raises(ft.InputError, match=message):
        invalid_call()
