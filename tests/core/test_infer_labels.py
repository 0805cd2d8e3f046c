"""Groups inferred from execution, for models in each framework."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import flaxtune as ft
from tests.helpers.custom_modules import WIDTH, Chain, LanguageModel, make_backbone, make_block, make_linear

INPUTS = jax.ShapeDtypeStruct((2, WIDTH), np.float32)
TOKENS = jax.ShapeDtypeStruct((2, 5), np.int32)


def make_matrix(*shape):
    return np.ones(shape or (WIDTH, WIDTH), np.float32)


def infer_module_groups(model, inputs=INPUTS):
    return ft.infer_labels(model, inputs).groups(nnx.state(model, nnx.Param))


def infer_groups(apply_fn, params, *arguments):
    return ft.infer_labels(apply_fn, params, *(arguments or [INPUTS])).groups(params)


@pytest.mark.parametrize(
    "copy_fn", [lambda model: model, nnx.clone, lambda model: nnx.eval_shape(lambda: model)]
)
def test_copy_of_a_module_has_the_same_groups(copy_fn):
    assert infer_module_groups(copy_fn(make_backbone())) == ("stem", "blocks/0", "blocks/1", "fc")


@pytest.mark.parametrize(
    ("make_model", "expected"),
    [
        (lambda: make_backbone(1), "stem blocks/0 fc"),
        (lambda: Chain(net=Chain(model=make_backbone(1))), "net/model/stem net/model/blocks/0 net/model/fc"),
        (lambda: Chain(classifier=Chain(z=make_linear(), a=make_linear())), "classifier/z classifier/a"),
        (lambda: Chain(pre=make_linear(), net=Chain(z=make_linear(), a=make_linear())), "pre net/z net/a"),
        (lambda: nnx.Sequential(make_linear(), nnx.relu, make_linear()), "layers/0 layers/2"),
        (lambda: nnx.Sequential(make_block(), make_block(), make_linear()), "layers/0 layers/1 layers/2"),
        (
            lambda: nnx.Sequential(make_backbone()),
            "layers/0/stem layers/0/blocks/0 layers/0/blocks/1 layers/0/fc",
        ),
        (
            lambda: Chain(body=nnx.Sequential(make_linear(), make_linear()), head=make_block()),
            "body/layers/0 body/layers/1 head",
        ),
        (
            lambda: Chain(stage1=[make_block(), make_block()], stage2=[make_block()], fc=make_linear()),
            "stage1/0 stage1/1 stage2 fc",
        ),
        (
            lambda: Chain(stem=make_linear(), fc=make_linear(), bn=nnx.BatchNorm(WIDTH, rngs=nnx.Rngs(0))),
            "stem fc",
        ),
        (
            lambda: Chain(norm=nnx.RMSNorm(WIDTH, rngs=nnx.Rngs(0)), classifier=make_backbone(0)),
            "norm classifier/stem classifier/fc",
        ),
        (make_linear, "kernel"),
    ],
)
def test_nnx_modules_are_split_into_blocks(make_model, expected):
    assert infer_module_groups(make_model()) == tuple(expected.split())


@pytest.mark.slow
@pytest.mark.parametrize(("axis", "reverse"), [(0, False), (1, False), (0, True)])
def test_language_model_has_a_group_per_scanned_layer_and_one_for_its_embeddings(axis, reverse):
    model = LanguageModel(axis, reverse)
    params = nnx.state(model, nnx.Param)
    labels = ft.infer_labels(model, TOKENS)
    blocks = sorted((f"blocks/{index}" for index in range(3)), reverse=reverse)
    assert labels.groups(params) == ("unused", "token", *blocks, "norm")
    assert set(jax.tree.leaves([labels(params)[name] for name in ("position", "segment")])) == {"token"}
    assert labels(params)["blocks"]["norm"]["scale"].axis == axis


def test_scheduled_applies_layer_wise_learning_rate_decay_to_inferred_groups():
    params = nnx.state(LanguageModel(), nnx.Param)
    labels = ft.infer_labels(LanguageModel(), TOKENS)
    learning_rates = ft.discriminative_rates(labels.groups(params)[-3:], lr=1.0, decay=0.5)
    tx = ft.scheduled(optax.sgd, labels, ft.Schedule([ft.Phase(learning_rates, steps=1)]))
    updates, _ = tx.update(optax.tree.ones_like(params), tx.init(params), params)
    np.testing.assert_array_equal(updates["blocks"]["norm"]["scale"][:, 0], [0, -0.25, -0.5])
    np.testing.assert_array_equal(updates["norm"]["scale"][...], -np.ones(WIDTH))
    assert not updates["token"]["embedding"][...].any()


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x = x + nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
        return x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(WIDTH)(nn.LayerNorm()(x)))), None


class LinenEncoder(nn.Module):
    scanned: bool

    @nn.compact
    def __call__(self, x):
        x = x + self.param("positions", nn.initializers.zeros, (1, *x.shape[1:]))
        if self.scanned:
            stack = nn.scan(LinenBlock, variable_axes={"params": 0}, split_rngs={"params": True}, length=11)
            x, _ = stack(name="block")(x, None)
        else:
            for index in range(11):
                x, _ = LinenBlock(name=f"block_{index}")(x)
        return nn.LayerNorm(name="norm")(x)


class LinenViT(nn.Module):
    scanned: bool

    @nn.compact
    def __call__(self, images, train):
        x = nn.Conv(WIDTH, (2, 2), 2, name="patches")(images).reshape(len(images), -1, WIDTH)
        x = nn.BatchNorm(use_running_average=not train, name="bn")(x)
        token = self.param("cls", nn.initializers.zeros, (1, 1, WIDTH))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], axis=1)
        return nn.Dense(3, name="logits")(LinenEncoder(self.scanned, name="encoder")(x)[:, 0])


@pytest.mark.parametrize(("scanned", "separator"), [(False, "_"), (True, "/")])
def test_linen_vision_transformer_is_labeled_from_shapes(scanned, separator):
    module = LinenViT(scanned)
    images = jax.ShapeDtypeStruct((2, 4, 4, 3), np.float32)
    variables = jax.eval_shape(lambda x: module.init(jax.random.key(0), x, False), images)
    labels = ft.infer_labels(module.apply, variables, images, False)
    blocks = [f"encoder/block{separator}{index}" for index in range(11)]
    assert labels.groups(variables["params"]) == ("patches", "bn", *blocks, "encoder/norm", "logits")
    param_labels = labels(variables["params"])
    assert param_labels["cls"] == param_labels["encoder"]["positions"] == "patches"


def test_equinox_module_may_have_non_array_leaves():
    model = eqx.nn.MLP(WIDTH, 2, WIDTH, depth=2, key=jax.random.key(0))
    labels = ft.infer_labels(lambda model, x: jax.vmap(model)(x), model, INPUTS)
    assert labels.groups(eqx.filter(model, eqx.is_array)) == ("layers/0", "layers/1", "layers/2")


def test_parallel_towers_keep_their_position_embeddings_and_the_temperature_is_not_the_head():
    tower = {"embed": make_matrix(), "position": make_matrix(2, WIDTH), "layers": [make_matrix()] * 2}
    params = {"text": tower, "image": tower, "temperature": np.float32(1)}

    def apply_tower(tower, x):
        return (x @ tower["embed"] + tower["position"]) @ tower["layers"][0] @ tower["layers"][1]

    def apply_fn(params, inputs):
        text_features = apply_tower(params["text"], inputs["text"])
        image_features = apply_tower(params["image"], inputs["image"])
        return text_features @ image_features.T * jnp.exp(params["temperature"])

    labels = ft.infer_labels(apply_fn, params, {"text": INPUTS, "image": INPUTS})
    blocks = ("embed", "layers/0", "layers/1")
    assert labels.groups(params) == tuple(f"{name}/{block}" for name in ("text", "image") for block in blocks)
    assert labels(params)["image"]["position"] == "image/embed"


def test_each_bias_joins_its_matrix():
    params = {"weights": [make_matrix()] * 3, "biases": [make_matrix(1, WIDTH)] * 3}

    def apply_fn(params, x, key):
        for weight, bias in zip(params["weights"], params["biases"], strict=True):
            x = (x @ weight + bias) * jax.random.bernoulli(key, shape=x.shape)
        return x

    param_labels = ft.infer_labels(apply_fn, params, INPUTS, jax.random.key(0))(params)
    assert param_labels["biases"] == param_labels["weights"] == ["weights/0", "weights/1", "weights/2"]


def test_flat_keys_may_contain_dots_and_glob_characters():
    names = ["in[0]", *(f"h.{index}.{suffix}" for index in (0, 1) for suffix in ("up.w", "down.w")), "fc.w"]

    def apply_fn(params, x):
        for name in names:
            x = x @ params[name]
        return x

    assert infer_groups(apply_fn, dict.fromkeys(names, make_matrix())) == ("in[0]", "h.0", "h.1", "fc")


def test_recurrent_cell_is_one_group():
    params = {"cell": {"state": make_matrix(), "input": make_matrix()}, "a": make_matrix(WIDTH, 12)}

    def apply_fn(params, sequence):
        def apply_cell(state, x):
            return jnp.tanh(state @ params["cell"]["state"] + x @ params["cell"]["input"]), None

        return jax.lax.scan(apply_cell, jnp.zeros(WIDTH), sequence)[0] @ params["a"]

    assert infer_groups(apply_fn, params) == ("cell", "a")


def wrap_in_custom_jvp(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return wrapped


def wrap_in_custom_vjp(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda *arguments: jax.vjp(function, *arguments), lambda pullback, grad: pullback(grad))
    return wrapped


TRANSFORMS = [
    jax.jit,
    jax.checkpoint,
    wrap_in_custom_jvp,
    wrap_in_custom_vjp,
    lambda function: jax.vmap(function, (None, 0)),
    lambda function: lambda p, x: jax.lax.cond(x.sum() > 0, function, lambda _, x: x, p, x),
    lambda function: lambda p, x: jax.lax.fori_loop(0, 2, lambda _, x: function(p, x), x),
    lambda function: lambda p, x: jax.lax.while_loop(lambda x: x.sum() < 1, lambda x: function(p, x), x),
]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.permutations("abcde"), st.lists(st.sampled_from(TRANSFORMS), max_size=3, unique=True))
def test_groups_follow_execution_through_nested_transforms(order, transforms):
    params = {name: {"kernel": make_matrix(), "bias": make_matrix(WIDTH)} for name in "abcde"}

    def apply_fn(params, x):
        params = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), params)  # in alphabetical order
        for name in order[1:]:
            x = jax.nn.relu(x @ params[name]["kernel"] + params[name]["bias"])
        return x

    for transform in transforms:
        apply_fn = transform(apply_fn)
    assert infer_groups(apply_fn, params) == ("unused", *order[1:])


def test_missing_arguments_are_rejected():
    with pytest.raises(ft.InputError, match=r"infer_labels\(apply_fn, params, inputs"):
        ft.infer_labels(lambda x: x, INPUTS)


def test_function_that_ignores_its_parameters_is_rejected():
    with pytest.raises(ft.InputError, match="None of the 1 parameter arrays"):
        ft.infer_labels(lambda _, x: x, {"w": make_matrix()}, INPUTS)


def test_depth_labels_rejects_a_cloned_module_whose_layer_order_is_unknown():
    def get_head(model):
        groups = ft.depth_labels(model).groups(nnx.state(model, nnx.Param))
        return list(ft.presets.linear_probe(groups).phases[0].rates)

    assert get_head(make_backbone()) == ["fc"]
    assert get_head(Chain(a=make_linear(), b=make_linear())) == ["b"]
    assert get_head(nnx.clone(Chain(stem=make_linear(), neck=make_linear(), head=make_linear()))) == ["head"]
    with pytest.raises(ft.InputError, match="infer_labels"):
        get_head(nnx.clone(make_backbone()))
