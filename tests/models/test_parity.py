"""Real pretrained models against the stored outputs of timm, transformers and sentence-transformers."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from flaxtune.inputs.text import Texts
from flaxtune.models.pretrained import load_pretrained
from flaxtune.models.pretrained_config import download_model, read_card
from flaxtune.models.stages import get_stage
from tests.helpers.tiny_models import make_test_images
from tests.models.make_reference import IMAGE_CASES, REFERENCE_PATH, TEXT_MODELS, TEXTS, sample_outputs

pytestmark = pytest.mark.network

REFERENCE = json.loads(REFERENCE_PATH.read_text())
# (mean, std)
IMAGENET_NORMALIZATION = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
INCEPTION_NORMALIZATION = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))


@functools.partial(jax.jit, static_argnums=0)
def apply_stage(graphdef, state, x):
    return nnx.merge(graphdef, state)(x)


def compute_sampled_outputs(model, x):
    """Return a sample of the logits, or of the features if the model has no head.

    Stages are applied one at a time, so that stages of equal structure are compiled once.
    """
    for name in model.stages if model.head.out_features else model.stages[:-1]:
        x = apply_stage(*nnx.split(get_stage(model, name)), x)
    return sample_outputs(np.asarray(x))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), IMAGE_CASES)
def test_image_outputs_match_timm_and_transformers(name, size):
    model, _ = load_pretrained(name, size)
    actual = compute_sampled_outputs(model, make_test_images(size))
    np.testing.assert_allclose(actual, REFERENCE[f"{name} {size}"], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_embeddings_match_sentence_transformers(name):
    model, card = load_pretrained(name)
    ((_, batch),) = Texts(card.tokenizer, card.max_tokens).iterate_batches(TEXTS, 2)
    np.testing.assert_allclose(compute_sampled_outputs(model, batch), REFERENCE[name], atol=1e-4)


@pytest.mark.slow
def test_vit_outputs_in_bfloat16_are_close_to_float32():
    model, _ = load_pretrained("facebook/dinov2-small")
    actual = compute_sampled_outputs(model, make_test_images(224).astype(jnp.bfloat16))
    expected = np.array(REFERENCE["facebook/dinov2-small 224"])
    assert np.linalg.norm(actual - expected) < 5e-2 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("name", "size", "interpolation", "crop_pct", "normalization", "eps"),
    [
        ("timm/resnet18.tv_in1k", 224, "bilinear", 0.875, IMAGENET_NORMALIZATION, None),
        ("timm/resnet18.a1_in1k", 224, "bicubic", 0.95, IMAGENET_NORMALIZATION, None),
        ("microsoft/resnet-50", 224, "bicubic", 0.875, IMAGENET_NORMALIZATION, None),
        ("google/vit-base-patch16-224", 224, "bilinear", 1.0, INCEPTION_NORMALIZATION, 1e-12),
        ("facebook/dinov2-small", 224, "bicubic", 224 / 256, IMAGENET_NORMALIZATION, 1e-6),
    ],
)
def test_card_has_the_published_preprocessing(name, size, interpolation, crop_pct, normalization, eps):
    card = read_card(download_model(name))
    assert (card.size, card.interpolation, card.crop_pct) == (size, interpolation, crop_pct)
    assert (card.mean, card.std) == normalization
    if eps:
        assert (card.architecture.eps, card.architecture.image_size) == (eps, size)
