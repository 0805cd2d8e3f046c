"""Models with published shapes and random weights, for timings that need no download."""

import jax
import numpy as np
from flax import nnx
from tokenizers import Tokenizer, models, pre_tokenizers

from flaxtune.export.sentence import write_sentence_transformer
from flaxtune.export.timm import write_timm
from flaxtune.inputs.text import Texts
from flaxtune.models.families.bert import BertFamily
from flaxtune.models.families.registry import parse_architecture_config
from flaxtune.models.families.vit import ViTFamily
from flaxtune.models.pretrained_config import Card

CLASS_COUNT = 10


def get_architecture(name, image_size, width=64):
    if name == "dinov2":
        return ViTFamily(12, 384, 6, 1536, 14, image_size, layer_scale=True)
    if name == "vit_base":
        return ViTFamily(12, 768, 12, 3072, 16, image_size)
    model_args = {"width": width} if name.startswith("resnet") else {}
    return parse_architecture_config({"architecture": name, "model_args": model_args})[0]


def build_random_model(architecture):
    model = architecture.build(CLASS_COUNT)
    rng = np.random.default_rng(0)
    for kernel in (leaf for leaf in jax.tree.leaves(nnx.state(model)) if leaf.ndim > 1):
        kernel[...] = rng.standard_normal(kernel.shape, np.float32) * kernel[..., 0].size ** -0.5
    return model


def write_random_model(name, image_size, directory, width=64):
    """Write "dinov2", "vit_base" or a timm architecture as a directory that flaxtune and timm can load."""
    architecture = get_architecture(name, image_size, width)
    card = Card(architecture, image_size, "bilinear", 1.0, (0.5,) * 3, (0.25,) * 3)
    write_timm(build_random_model(architecture), card, list(map(str, range(CLASS_COUNT))), directory)
    return directory


def write_random_text_model(words, directory, layer_count=2, width=32, max_length=32):
    """Write a small BERT whose vocabulary is `words`."""
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    architecture = BertFamily(
        "bert", layer_count, width, 2, 2 * width, len(vocabulary), max_length, token_type_count=2
    )
    inputs = Texts(tokenizer.to_str(), max_length)
    write_sentence_transformer(build_random_model(architecture), architecture, inputs, directory, {})
