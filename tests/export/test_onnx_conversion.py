"""Converting JAX functions to ONNX."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from flax import nnx

import flaxtune as ft
from flaxtune.export.onnx import run_onnx
from flaxtune.export.onnx_conversion import convert_to_onnx
from flaxtune.models.families.convnext import ConvNeXtFamily
from flaxtune.models.families.efficientnet import EfficientNetFamily
from flaxtune.models.families.resnet import ResNetFamily
from flaxtune.models.families.vit import ViTFamily
from tests.helpers.tiny_models import create_random_model
from tests.helpers.toy_runs import assert_close

(BATCH_SIZE,) = jax.export.symbolic_shape("batch")


def convert_and_run(function, x):
    input_spec = jax.ShapeDtypeStruct((BATCH_SIZE, *x.shape[1:]), x.dtype)
    return run_onnx(convert_to_onnx(function, {"x": input_spec}, "y"), {"x": x})[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "architecture",
    [
        ResNetFamily(18, 8, is_resnet_d=True),
        ViTFamily(1, 16, 2, 32, 8, 36, layer_scale=True, register_count=4),
        ConvNeXtFamily("atto"),
        EfficientNetFamily("mobilenetv3_small_050"),
    ],
)
def test_each_image_family_converts(architecture):
    model = create_random_model(architecture)
    x = np.random.default_rng(0).random((3, 36, 36, 3), np.float32)
    assert_close(convert_and_run(model, x), jax.jit(lambda model, x: model(x))(model, x))


@pytest.mark.slow
def test_builtin_flax_layers_convert():
    rngs = nnx.Rngs(0)
    convolution = nnx.Conv(3, 4, (3, 3), 2, rngs=rngs)
    layer_norm = nnx.LayerNorm(4, rngs=rngs)
    attention = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)

    def apply_layers(x):
        x = nnx.avg_pool(nnx.silu(convolution(x)), (2, 2), (2, 2))
        return nnx.gelu(attention(layer_norm(x.reshape(x.shape[0], -1, 4))))

    x = np.random.default_rng(0).random((2, 9, 8, 3), np.float32)
    assert_close(convert_and_run(apply_layers, x), apply_layers(x))


def test_softplus_converts():
    x = np.linspace(-30, 30, 12, dtype=np.float32).reshape(3, 4)
    assert_close(convert_and_run(jax.nn.softplus, x), jax.nn.softplus(x))


def test_dead_nodes_are_eliminated():
    input_spec = jax.ShapeDtypeStruct((BATCH_SIZE, 3), np.float32)
    onnx_model = convert_to_onnx(lambda x: [jnp.exp(x + 1), jnp.tanh(x)][1], {"x": input_spec}, "y")
    graph = onnx.load_from_string(onnx_model).graph
    assert [node.op_type for node in graph.node] == ["Cast", "Tanh", "Identity"]
    assert not graph.initializer


def test_unsupported_primitive_is_named_in_the_error():
    with pytest.raises(ft.InputError, match="cumsum"):
        convert_and_run(lambda x: jnp.cumsum(x, 1), np.ones((2, 3), np.float32))
