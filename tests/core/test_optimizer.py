"""`optimizer` and `scheduled`, with a separate Optax optimizer for each group as the reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flaxtune as ft
from flaxtune.core.tensor_scales import compute_tensor_scale

GROUPS = ("stem", "body", "head")
LABELS = ft.by_depth(GROUPS)
ADAMW = functools.partial(optax.adamw, weight_decay=0.1)
UNFREEZE_SCHEDULE = ft.Schedule(
    [ft.Phase({"head": 0.1}, steps=2), ft.Phase({"body": 0.01, "head": 0.05}, steps=2)]
)
# One group is unfrozen late, one is frozen early, and one is frozen and then unfrozen again.
REFREEZE_SCHEDULE = ft.Schedule(
    [
        ft.Phase({"stem": 0.02, "head": 0.1}, steps=2),
        ft.Phase({"body": 0.03, "head": 0.05}, steps=3, curve=ft.curves.WarmupLinear()),
        ft.Phase({"stem": 0.01, "body": 0.02}, steps=2),
    ]
)
CURVES = st.sampled_from([None, ft.curves.WarmupCosine(0.3), ft.curves.SlantedTriangle()])
PHASES = st.builds(
    ft.Phase,
    st.dictionaries(st.sampled_from(GROUPS), st.sampled_from([0.1, 0.03, 0.0]), min_size=1),
    steps=st.integers(1, 3),
    curve=CURVES,
    relative=st.booleans(),
)


def sample_tree(seed):
    """Return random parameters or gradients. By default, the gradients of step `n` have seed `n + 1`."""
    rng = np.random.default_rng(seed)
    return {group: rng.normal(size=(3, 2)).astype(np.float32) for group in GROUPS}


PARAMS = sample_tree(0)
GRADS = sample_tree(1)


def run_steps(tx, params, state, steps, sample_grads=sample_tree):
    @jax.jit
    def train_step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    for step in steps:
        params, state = train_step(params, state, sample_grads(step + 1))
    return params, state


def train_per_phase(factory, schedule, sample_grads=sample_tree, **options):
    params = PARAMS
    state = None
    for index, (phase, start_step) in enumerate(zip(schedule.phases, schedule.starts(), strict=True)):
        tx = ft.optimizer(factory, LABELS, schedule.rate_schedules(index), relative=phase.relative, **options)
        state = ft.carry_state(state, tx.init(params))
        params, state = run_steps(
            tx, params, state, range(start_step, start_step + phase.steps), sample_grads
        )
    return params


def train_scheduled(factory, schedule, sample_grads=sample_tree, **options):
    tx = ft.scheduled(factory, LABELS, schedule, **options)
    return run_steps(tx, PARAMS, tx.init(PARAMS), range(schedule.length()), sample_grads)[0]


def train_reference(factory, schedule, clip_norm=np.inf):
    """Train with a separate Optax optimizer for each group, without flaxtune's transformations."""
    params = dict(PARAMS)
    states = {}
    scales = {}
    run_step = 0
    update = jax.jit(lambda learning_rate, *args: factory(learning_rate).update(*args))
    for phase in schedule.phases:
        states = {
            group: states[group] if group in states else factory(0.1).init(params[group])
            for group in phase.rates
        }
        relative_groups = phase.rates if phase.relative else []
        scales = {group: scales.get(group, np.sqrt(np.mean(params[group] ** 2))) for group in relative_groups}
        for phase_step in range(phase.steps):
            grads = sample_tree(run_step + 1)
            clip_factor = min(1, clip_norm / np.linalg.norm([grads[group] for group in phase.rates]))
            for group, learning_rate in phase.rates.items():
                learning_rate *= float(phase.curve(phase_step / phase.steps)) if phase.curve else 1
                learning_rate *= float(schedule.curve(run_step / schedule.length())) if schedule.curve else 1
                learning_rate *= float(scales.get(group, 1))
                clipped_grad = grads[group] * clip_factor
                updates, states[group] = update(learning_rate, clipped_grad, states[group], params[group])
                params[group] = params[group] + np.asarray(updates)
            run_step += 1
    return params


def assert_trees_close(actual, expected, atol=2e-6):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol, rtol=0), actual, expected)


parametrize_train_fn = pytest.mark.parametrize("train_fn", [train_per_phase, train_scheduled])


@pytest.mark.slow
@settings(max_examples=12)
@given(st.builds(ft.Schedule, st.lists(PHASES, min_size=2, max_size=4), CURVES), st.booleans())
def test_random_schedules_match_the_reference(schedule, use_clipping):
    options = {"clip_norm": 3.0} if use_clipping else {}
    expected = train_reference(ADAMW, schedule, **options)
    assert_trees_close(train_per_phase(ADAMW, schedule, **options), expected)
    assert_trees_close(train_scheduled(ADAMW, schedule, **options), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "factory",
    [
        ADAMW,
        functools.partial(optax.sgd, momentum=0.9),
        optax.lion,
        optax.adafactor,
        optax.contrib.muon,
        optax.contrib.schedule_free_adamw,
    ],
    ids=["adamw", "momentum", "lion", "adafactor", "muon", "schedule-free"],
)
def test_each_optax_optimizer_matches_the_reference(factory):
    expected = train_reference(factory, REFREEZE_SCHEDULE)
    assert_trees_close(train_per_phase(factory, REFREEZE_SCHEDULE), expected)
    assert_trees_close(train_scheduled(factory, REFREEZE_SCHEDULE), expected)


@pytest.mark.slow
@parametrize_train_fn
def test_injected_learning_rate_follows_the_schedule(train_fn):
    actual = train_fn(optax.inject_hyperparams(optax.sgd), REFREEZE_SCHEDULE)
    assert_trees_close(actual, train_reference(optax.sgd, REFREEZE_SCHEDULE))


@parametrize_train_fn
def test_frozen_leaves_are_bitwise_unchanged_under_weight_decay_and_nan_gradients(train_fn):
    def sample_grads(seed):
        return sample_tree(seed) | {"stem": np.full((3, 2), np.nan, np.float32)}

    params = train_fn(ADAMW, ft.Schedule([ft.Phase({"head": 0.1}, steps=200)]), sample_grads, clip_norm=1.0)
    for group in ("stem", "body"):
        assert np.asarray(params[group]).tobytes() == PARAMS[group].tobytes()
    assert np.abs(params["head"] - PARAMS["head"]).min() > 0


def test_jitted_optimizer_preserves_frozen_negative_zeros_and_subnormals():
    params = PARAMS | {"stem": np.array([[-0.0, 1e-42]] * 3, np.float32)}
    tx = ft.optimizer(ADAMW, LABELS, {"head": 0.1})
    trained_params, _ = run_steps(tx, params, tx.init(params), range(2))
    assert np.asarray(trained_params["stem"]).tobytes() == params["stem"].tobytes()


@pytest.mark.slow
@parametrize_train_fn
def test_clipping_norm_excludes_frozen_gradients(train_fn):
    def sample_grads(seed):
        grads = sample_tree(seed)
        return grads | {"stem": grads["stem"] * 1e6, "body": grads["body"] * (np.nan if seed <= 2 else 1)}

    actual = train_fn(optax.sgd, UNFREEZE_SCHEDULE, sample_grads, clip_norm=0.5)
    assert_trees_close(actual, train_reference(optax.sgd, UNFREEZE_SCHEDULE, 0.5))


@pytest.mark.slow
@parametrize_train_fn
def test_first_adam_update_after_unfreezing_has_the_magnitude_of_the_learning_rate(train_fn):
    schedule = ft.Schedule(
        [ft.Phase({"head": 0.1}, steps=100), ft.Phase({"head": 0.1, "body": 0.01}, steps=1)]
    )
    update = train_fn(optax.adam, schedule)["body"] - PARAMS["body"]
    assert_trees_close(update, -0.01 * np.sign(sample_tree(101)["body"]))


@parametrize_train_fn
def test_zero_learning_rate_accumulates_momentum_but_a_frozen_group_does_not(train_fn):
    schedule = ft.Schedule([ft.Phase({"head": 0}, steps=1), ft.Phase({"head": 1, "body": 1}, steps=1)])
    params = train_fn(functools.partial(optax.sgd, momentum=0.5), schedule)
    assert_trees_close(PARAMS["head"] - params["head"], 0.5 * sample_tree(1)["head"] + sample_tree(2)["head"])
    assert_trees_close(PARAMS["body"] - params["body"], sample_tree(2)["body"])


@parametrize_train_fn
def test_scales_are_recomputed_when_a_learning_rate_becomes_relative(train_fn):
    cases = [("head", True), ("head", True), ("head", False), ("head", True), ("body", True), ("head", True)]
    schedule = ft.Schedule([ft.Phase({group: 0.3}, steps=2, relative=relative) for group, relative in cases])
    assert_trees_close(train_fn(optax.sgd, schedule), train_reference(optax.sgd, schedule))


def test_each_tensor_has_a_separate_nonzero_scale():
    params = {"head": {"large": np.full((2, 2), 30.0), "small": np.full((2, 2), 0.5), "zero": np.zeros(2)}}
    tx = ft.optimizer(optax.sgd, ft.by_depth(["head"]), {"head": 0.1}, relative=True)
    updates, _ = tx.update(jax.tree.map(np.ones_like, params), tx.init(params))
    expected = {"large": -3, "small": -0.05, "zero": -0.1 * compute_tensor_scale(np.zeros(2))}
    assert_trees_close(updates["head"], expected)
    assert updates["head"]["zero"][0] < 0


def test_only_a_zero_initialized_weight_matrix_gets_the_lecun_scale():
    shapes = {
        "lora_b": (4, 9),
        "bias": (4, 9),
        "scale": (9,),
        "class_token": (1, 1, 9),
        "positions": (1, 4, 9),
    }
    head = {name: np.zeros(shape) for name, shape in shapes.items()} | {"kernel": np.full((4, 9), 1e-6)}
    tx = ft.optimizer(optax.sgd, ft.by_depth(["head"]), {"head": 1.0}, relative=True)
    updates, _ = tx.update({"head": jax.tree.map(np.ones_like, head)}, tx.init({"head": head}))
    assert_trees_close(updates["head"], dict.fromkeys(head, -0.01) | {"lora_b": -0.5})


def test_update_magnitudes_follow_layer_wise_learning_rate_decay():
    tx = ft.optimizer(optax.adam, LABELS, ft.discriminative_rates(LABELS.groups(PARAMS), lr=1e-3, decay=0.1))
    updates, _ = tx.update(GRADS, tx.init(PARAMS))
    magnitudes = [np.abs(updates[group]).mean() for group in GROUPS]
    np.testing.assert_allclose(magnitudes, [1e-5, 1e-4, 1e-3], rtol=1e-4)


def test_current_rates_works_inside_chain_and_jit_and_past_the_last_step():
    tx = optax.chain(optax.zero_nans(), ft.scheduled(optax.sgd, LABELS, UNFREEZE_SCHEDULE))
    train_step = jax.jit(lambda state: (ft.current_rates(state), tx.update(GRADS, state)[1]))
    state = tx.init(PARAMS)
    for expected in [(0, 0, 0.1)] * 2 + [(0, 0.01, 0.05)] * 4:
        learning_rates, state = train_step(state)
        assert_trees_close(learning_rates, dict(zip(GROUPS, expected, strict=True)), atol=1e-8)


def test_outer_multi_steps_advances_the_schedule_once_per_accumulated_step():
    tx = optax.MultiSteps(ft.scheduled(ADAMW, LABELS, UNFREEZE_SCHEDULE), 3)
    params, _ = run_steps(tx, PARAMS, tx.init(PARAMS), range(12), lambda seed: sample_tree((seed + 2) // 3))
    assert_trees_close(params, train_reference(ADAMW, UNFREEZE_SCHEDULE))


@pytest.mark.slow
def test_carry_state_finds_the_state_inside_chain_and_multi_steps():
    params = PARAMS
    state = None
    for index, phase in enumerate(UNFREEZE_SCHEDULE.phases):
        tx = optax.MultiSteps(optax.chain(optax.zero_nans(), ft.optimizer(ADAMW, LABELS, phase.rates)), 2)
        state = ft.carry_state(state, tx.init(params))
        assert ft.current_rates(state)["head"] == np.float32(phase.rates["head"])
        microbatches = range(4 * index, 4 * index + 4)
        params, state = run_steps(tx, params, state, microbatches, lambda seed: sample_tree((seed + 1) // 2))
    assert_trees_close(params, train_reference(ADAMW, UNFREEZE_SCHEDULE))


def test_multi_steps_inside_the_factory_accumulates_only_trainable_gradients():
    tx = ft.optimizer(lambda lr: optax.MultiSteps(optax.sgd(lr), 2), LABELS, {"head": 1.0})
    params, state = run_steps(tx, PARAMS, tx.init(PARAMS), range(2))
    assert_trees_close(PARAMS["head"] - params["head"], (sample_tree(1)["head"] + sample_tree(2)["head"]) / 2)
    assert sum(leaf.shape == (3, 2) for leaf in jax.tree.leaves(state)) == 1


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_updates_and_state_keep_their_dtypes(dtype):
    def get_dtypes(tree):
        return jax.tree.map(lambda leaf: leaf.dtype, tree)

    factory = functools.partial(optax.rmsprop, eps=1e-3, momentum=0.9)
    params = jax.tree.map(lambda leaf: leaf.astype(dtype), PARAMS) | {"body": PARAMS["body"]}
    for tx in (
        ft.optimizer(factory, LABELS, REFREEZE_SCHEDULE.rate_schedules(1), clip_norm=1.0, relative=True),
        ft.scheduled(factory, LABELS, REFREEZE_SCHEDULE, clip_norm=1.0),
    ):
        state = jax.eval_shape(tx.init, params)
        assert get_dtypes(jax.eval_shape(tx.update, params, state, params)) == get_dtypes((params, state))


def test_clipping_norm_does_not_overflow_in_half_precision():
    grads = {"head": np.full(4, 1000, np.float16)}
    tx = ft.optimizer(optax.sgd, ft.by_depth(["head"]), {"head": 1.0}, clip_norm=1.0)
    assert_trees_close(tx.update(grads, tx.init(grads))[0], {"head": -0.5})


def count_traces(tx, step_count):
    trace_count = 0

    @jax.jit
    def train_step(state, params):
        nonlocal trace_count
        trace_count += 1
        return tx.update(GRADS, state, params)[1]

    state = tx.init(PARAMS)
    for _ in range(step_count):
        state = train_step(state, PARAMS)
    return trace_count


def test_scheduled_compiles_once_for_all_phases():
    assert count_traces(ft.scheduled(ADAMW, LABELS, REFREEZE_SCHEDULE), REFREEZE_SCHEDULE.length() + 1) == 1


def test_optimizer_compiles_once_per_phase():
    assert (
        count_traces(ft.optimizer(ADAMW, LABELS, REFREEZE_SCHEDULE.rate_schedules(1), relative=True), 3) == 1
    )


def test_relative_learning_rates_add_no_reductions_to_the_update():
    tx = ft.optimizer(ADAMW, LABELS, REFREEZE_SCHEDULE.rate_schedules(1), relative=True)
    assert "reduce" not in jax.jit(tx.update).lower(GRADS, tx.init(PARAMS), PARAMS).as_text()


def test_learning_rates_may_be_traced():
    def compute_first_update(learning_rate):
        tx = ft.optimizer(optax.sgd, LABELS, {"head": learning_rate})
        return tx.update(GRADS, tx.init(PARAMS))[0]["head"]

    updates = jax.vmap(compute_first_update)(jnp.array([1.0, 2.0]))
    assert_trees_close(updates, np.stack([-GRADS["head"], -2 * GRADS["head"]]))


def test_extra_arguments_are_forwarded_to_the_optimizer():
    tx = ft.optimizer(lambda lr: optax.polyak_sgd(lr), LABELS, {"head": 10.0})
    updates, _ = tx.update(GRADS, tx.init(PARAMS), PARAMS, value=0.5)
    assert_trees_close(updates["head"], -0.5 * GRADS["head"] / np.sum(GRADS["head"] ** 2))


def test_decay_mask_excludes_normalization_parameters_and_biases():
    params = {
        "head": {"kernel": np.ones((2, 2)), "bias": np.ones((2, 2)), "gain": np.ones(2)},
        "stem": np.ones((2, 2)),
    }
    factory = functools.partial(optax.adamw, weight_decay=0.5, mask=ft.decay_mask)
    tx = ft.optimizer(factory, ft.by_depth(["*"]), {"head": 1.0})
    updates, _ = tx.update(jax.tree.map(np.zeros_like, params), tx.init(params), params)
    assert_trees_close(updates, {"head": {"kernel": -0.5, "bias": 0, "gain": 0}, "stem": 0})


def init_state(factory):
    return ft.optimizer(factory, LABELS, {"head": 0.1}).init(PARAMS)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (
            lambda: ft.optimizer(ADAMW, LABELS, {"haed": 1}).init(PARAMS),
            "no group 'haed'. The nearest are 'head'",
        ),
        (
            lambda: train_scheduled(
                ADAMW, ft.Schedule([*UNFREEZE_SCHEDULE.phases, ft.Phase({"stm": 1}, steps=1)])
            ),
            "no group 'stm'",
        ),
        (lambda: ft.optimizer(optax.adamw(1e-3), LABELS, {"head": 1}), "function from a learning rate"),
        (lambda: ft.optimizer(ADAMW, LABELS(PARAMS), {"head": 1}), r"not labels\(params\)"),
        (lambda: ft.optimizer(ADAMW, LABELS, {"head": 1}, clip_norm=0), "clip_norm"),
        (lambda: ft.scheduled(ADAMW, LABELS, ft.presets.full(GROUPS)), "steps_per_epoch"),
        (lambda: ft.scheduled(ADAMW, LABELS, ft.presets.full(GROUPS, solve=True), 1), "fits the head"),
        (lambda: ft.scheduled(ADAMW, LABELS, ft.presets.gradual_unfreeze(GROUPS, patience=1), 1), "plateau"),
        (lambda: ft.current_rates(optax.adam(0.1).init(PARAMS)), "contains no state"),
        (lambda: ft.carry_state(init_state(optax.lion), init_state(optax.adam)), "'head' cannot be carried"),
    ],
)
def test_invalid_arguments_are_rejected(invalid_call, message):
    with pytest.raises(ft.InputError, match=message):
        invalid_call()
