"""Adding, training and merging LoRA adapters. make_lora_reference.py writes the reference values of peft."""

import functools
import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import flaxtune as ft
from flaxtune.models.layers import Dense, Head
from flaxtune.models.lora import add_adapter_labels

REFERENCE = json.loads(Path(__file__).with_name("lora_reference.json").read_text())
INPUTS = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)


class MLP(nnx.Module):
    def __init__(self, create_layer):
        self.up = create_layer(4, 5)
        self.down = create_layer(5, 3)

    def __call__(self, x):
        return self.down(jnp.tanh(self.up(x)))


class ScannedBlocks(nnx.Module):
    """Four blocks whose weights are stacked on `axis`."""

    def __init__(self, create_block, axis=0):
        self.blocks = nnx.vmap(lambda _: create_block(), out_axes=axis)(jnp.arange(4))
        self.axis = axis

    def __call__(self, x):
        apply_blocks = nnx.scan(
            lambda x, block: jnp.tanh(block(x)), in_axes=(nnx.Carry, self.axis), out_axes=nnx.Carry
        )
        return apply_blocks(x, self.blocks)


def create_linear(in_features, out_features, **options):
    return nnx.Linear(in_features, out_features, rngs=nnx.Rngs(0), **options)


def create_attention():
    return nnx.MultiHeadAttention(2, 4, decode=False, keep_rngs=False, rngs=nnx.Rngs(0))


def adapt_model(model, patterns="*", **options):
    """Call `ft.add_lora` with default arguments, and return `model`."""
    ft.add_lora(model, patterns, **{"rngs": nnx.Rngs(0)} | options)
    return model


def create_quantized_model():
    model = adapt_model(MLP(create_linear))
    model.down.kernel = nnx.Param(jnp.ones((5, 3), jnp.int8))
    return model


def convert_lists_to_arrays(tree):
    return jax.tree.map(np.float32, tree, is_leaf=lambda node: isinstance(node, list))


def assert_trees_close(actual, expected, atol=2e-6):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=atol), actual, expected)


def randomize_variables(model, variable_type):
    rng = np.random.default_rng(1)
    state = nnx.state(model, variable_type)
    nnx.update(model, jax.tree.map(lambda x: jnp.asarray(rng.normal(size=x.shape) / 2, x.dtype), state))


@pytest.mark.slow
@pytest.mark.parametrize("create_layer", [create_linear, Dense])
def test_training_steps_and_merged_weights_match_peft(create_layer):
    model = MLP(create_layer)
    x = convert_lists_to_arrays(REFERENCE["x"])
    y = convert_lists_to_arrays(REFERENCE["y"])
    nnx.update(model, convert_lists_to_arrays(REFERENCE["weights"]))
    ft.add_lora(model, ["up", "down"], REFERENCE["rank"], alpha=REFERENCE["alpha"], rngs=nnx.Rngs(0))
    initial_adapters = convert_lists_to_arrays(REFERENCE["start"])
    nnx.update(model, {name: {"lora": adapter} for name, adapter in initial_adapters.items()})
    labels = ft.by_path({"a": "**/lora_a", "b": "**/lora_b"}, default="base")
    adamw = functools.partial(optax.adamw, weight_decay=REFERENCE["weight_decay"])
    tx = ft.optimizer(adamw, labels, {"a": REFERENCE["learning_rate_a"], "b": REFERENCE["learning_rate_b"]})
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def train_step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    for expected in REFERENCE["steps"]:
        assert_trees_close(train_step(model, optimizer), expected["loss"])
        layer_states = nnx.to_pure_dict(nnx.state(model, nnx.LoRAParam))
        adapters = {name: state["lora"] for name, state in layer_states.items()}
        assert_trees_close(adapters, convert_lists_to_arrays(expected["adapters"]))
    ft.merge_lora(model)
    merged_weights = nnx.to_pure_dict(nnx.state(model))
    assert_trees_close(merged_weights, convert_lists_to_arrays(REFERENCE["merged"]), atol=5e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("create_model", "patterns"),
    [
        (lambda: MLP(Dense), "*"),
        (create_attention, ["query", "out"]),
        (lambda: nnx.LinearGeneral((2, 4), (5, 2), axis=(0, -1), rngs=nnx.Rngs(0)), "**"),
        (lambda: ScannedBlocks(create_attention), "blocks"),
        (lambda: ScannedBlocks(lambda: create_linear(4, 4), axis=1), ft.stacked("blocks", axis=1)),
    ],
    ids=["dense", "attention", "two input axes", "scanned", "scanned on axis 1"],
)
def test_adding_and_merging_preserve_the_output(create_model, patterns):
    model = create_model()
    apply_model = nnx.jit(lambda model: model(INPUTS))
    randomize_variables(model, nnx.Param)
    original_graphdef = nnx.graphdef(model)
    original_output = apply_model(model)
    ft.add_lora(model, patterns, rank=2, alpha=1, rngs=nnx.Rngs(1))
    assert_trees_close(apply_model(model), original_output, atol=1e-7)
    randomize_variables(model, nnx.LoRAParam)
    adapted_output = apply_model(model)
    assert np.abs(adapted_output - original_output).max() > 0.01
    ft.merge_lora(model)
    assert_trees_close(apply_model(model), adapted_output, atol=1e-5)
    assert nnx.graphdef(model) == original_graphdef


def test_adapter_is_float32_and_initialized_as_in_peft():
    layer = adapt_model(create_linear(100, 4, param_dtype=jnp.bfloat16), "**")
    assert isinstance(layer.lora, nnx.LoRA)
    assert layer.lora.lora_a.dtype == jnp.float32
    assert 0.099 < np.abs(layer.lora.lora_a[...]).max() <= 0.1


def test_bfloat16_layer_keeps_its_output_and_kernel_dtype():
    layer = create_linear(100, 4, param_dtype=jnp.bfloat16)
    x = jnp.ones(100, jnp.bfloat16)
    expected = layer(x)
    adapt_model(layer, "**")
    assert np.asarray(layer(x)).tobytes() == np.asarray(expected).tobytes()
    ft.merge_lora(layer)
    assert layer.kernel.dtype == jnp.bfloat16


def test_adapted_class_can_be_pickled():
    adapted_class = type(adapt_model(create_linear(2, 2), "**"))
    assert pickle.loads(pickle.dumps(adapted_class)) is adapted_class


def test_merging_nnx_lora_linear_leaves_a_tied_weight_unchanged():
    model = nnx.Dict(first=nnx.LoRALinear(4, 4, lora_rank=2, rngs=nnx.Rngs(0)), second=create_linear(4, 4))
    model.second.kernel = model.first.kernel
    randomize_variables(model, nnx.LoRAParam)
    expected = (model.first(INPUTS), model.second(INPUTS))
    ft.merge_lora(model)
    assert_trees_close((model.first(INPUTS), model.second(INPUTS)), expected)
    assert type(model.first) is nnx.Linear


def test_relative_learning_rate_trains_adapters_at_least_as_fast_as_an_absolute_one():
    model = create_linear(32, 32)
    x = np.random.default_rng(0).normal(size=(64, 32)).astype(np.float32)
    y = model(x) + x[:, :2] @ x[:2]
    ft.add_lora(model, "**", rank=4, rngs=nnx.Rngs(1))
    graphdef, initial_params = nnx.split(model)
    grad_fn = jax.value_and_grad(lambda params: jnp.mean((nnx.merge(graphdef, params)(x) - y) ** 2))

    def compute_loss_curve(learning_rate, relative):
        labels = add_adapter_labels(ft.by_depth(["*"]))
        tx = ft.optimizer(optax.adam, labels, {"adapters": learning_rate}, relative=relative)

        def train_step(carry, _):
            params, optimizer_state = carry
            loss, grads = grad_fn(params)
            updates, optimizer_state = tx.update(grads, optimizer_state, params)
            return (optax.apply_updates(params, updates), optimizer_state), loss

        _, losses = jax.lax.scan(train_step, (initial_params, tx.init(initial_params)), length=40)
        return losses

    relative_losses = compute_loss_curve(ft.presets.DEFAULT_RELATIVE_LR, relative=True)
    absolute_losses = compute_loss_curve(0.005, relative=False)
    assert relative_losses[-1] < absolute_losses[-1] < 0.7 * absolute_losses[0]


def test_add_adapter_labels_accepts_any_label_function():
    params = {"body": {"kernel": 0.0, "lora": {"lora_a": 0.0}}}
    labels = add_adapter_labels(lambda _: "all")(params)
    assert labels == {"body": {"kernel": "all", "lora": {"lora_a": "adapters"}}}


@pytest.mark.parametrize(
    ("patterns", "options", "message"),
    [
        (["up", "dwon"], {}, "'dwon' matches no linear layer. The nearest are 'down'"),
        ([], {}, "at least one pattern"),
        (nnx.Linear, {}, "takes globs"),
        (ft.stacked("up", axis=1), {}, "Specify the layer axis"),
        ("*", {"rank": 0}, "rank"),
        ("*", {"alpha": 0}, "alpha"),
        ("*", {"rngs": 0}, "rngs"),
    ],
)
def test_add_lora_rejects_invalid_arguments(patterns, options, message):
    with pytest.raises(ft.InputError, match=message):
        adapt_model(MLP(create_linear), patterns, **options)


@pytest.mark.parametrize(
    ("create_model", "message"),
    [
        (lambda: {"kernel": INPUTS}, "NNX module"),
        (lambda: adapt_model(MLP(create_linear)), "already has an adapter"),
        (lambda: MLP(Head), "overrides __call__"),
        (lambda: ScannedBlocks(lambda: create_linear(3, 3), axis=1), "Specify the layer axis"),
    ],
)
def test_add_lora_rejects_unsupported_models(create_model, message):
    model = create_model()
    with pytest.raises(ft.InputError, match=message):
        adapt_model(model)


@pytest.mark.parametrize(
    ("create_model", "message"),
    [
        (create_quantized_model, "int8"),
        (lambda: nnx.Dict(adapter=nnx.LoRA(2, 1, 2, rngs=nnx.Rngs(0))), "cannot be merged"),
    ],
)
def test_merge_lora_rejects_unsupported_models(create_model, message):
    model = create_model()
    with pytest.raises(ft.InputError, match=message):
        ft.merge_lora(model)


def test_failed_add_lora_leaves_the_model_unchanged():
    model = nnx.Dict(body=create_linear(2, 2), head=Head(2, 2))
    with pytest.raises(ft.InputError):
        adapt_model(model)
    assert not nnx.state(model, nnx.LoRAParam)
