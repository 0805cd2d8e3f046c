"""The structure, image sizes and dtypes of the built-in image families."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from flaxtune.errors import InputError
from flaxtune.models.families.resnet import ResNetFamily
from flaxtune.models.pretrained import load_pretrained
from flaxtune.models.stages import get_stage
from tests.helpers.tiny_models import write_tiny_vit


@pytest.mark.slow
@pytest.mark.parametrize(
    ("depth", "parameter_count"),
    [(18, 11_689_512), (34, 21_797_672), (50, 25_557_032), (101, 44_549_160), (152, 60_192_808)],
)
def test_resnet_parameter_count_matches_torchvision(depth, parameter_count):
    model = ResNetFamily(depth).build(1000)
    assert sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))) == parameter_count


def test_vit_position_embeddings_are_resampled_to_the_image_size(tmp_path):
    model, card = load_pretrained(write_tiny_vit(tmp_path), 48)
    assert (card.size, card.architecture.image_size) == (48, 48)
    assert model.embed.positions.shape == card.architecture.build(5).embed.positions.shape == (1, 37, 16)


def test_vit_rejects_images_of_another_size(tmp_path):
    model, _ = load_pretrained(write_tiny_vit(tmp_path), 48)
    with pytest.raises(InputError, match="48 pixels"):
        model(np.zeros((1, 32, 32, 3), np.float32))


def test_vit_rejects_an_image_size_below_the_patch_size(tmp_path):
    with pytest.raises(InputError, match="multiple of 8"):
        load_pretrained(write_tiny_vit(tmp_path), 7)


@pytest.mark.parametrize("layer_scale", [False, True])
def test_vit_blocks_share_one_graphdef(tmp_path, layer_scale):
    model, _ = load_pretrained(write_tiny_vit(tmp_path, layer_scale=layer_scale))
    assert len({nnx.graphdef(block) for block in model.blocks}) == 1


@pytest.mark.parametrize("layer_scale", [False, True])
def test_vit_computes_in_the_input_dtype_until_the_final_norm(tmp_path, layer_scale):
    model, _ = load_pretrained(write_tiny_vit(tmp_path, layer_scale=layer_scale))
    x = jax.ShapeDtypeStruct((2, 32, 32, 3), jnp.bfloat16)
    output_specs = []
    for name in model.stages:
        x = jax.eval_shape(lambda module, x: module(x), get_stage(model, name), x)
        output_specs.append((x.shape, x.dtype))
    assert output_specs == [((2, 17, 16), jnp.bfloat16)] * 4 + [((2, 16), jnp.float32), ((2, 5), jnp.float32)]


@pytest.mark.slow
def test_vit_gradients_in_bfloat16_are_close_to_float32(tmp_path):
    model, _ = load_pretrained(write_tiny_vit(tmp_path, layer_scale=True))
    graphdef, state = nnx.split(model)
    grad_fn = jax.jit(jax.grad(lambda state, x: nnx.merge(graphdef, state)(x)[:, 0].sum()))
    x = np.random.default_rng(0).standard_normal((2, 32, 32, 3), np.float32)
    expected_gradients = map(np.asarray, jax.tree.leaves(grad_fn(state, x)))
    actual_gradients = map(np.asarray, jax.tree.leaves(grad_fn(state, x.astype(jnp.bfloat16))))
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        assert actual.dtype == np.float32
        assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)
