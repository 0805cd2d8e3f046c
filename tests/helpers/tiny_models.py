"""Checkpoints of very small models with random weights. The image models take 32 x 32 pixels."""

import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from flaxtune.export.sentence import write_sentence_transformer
from flaxtune.export.timm import write_timm
from flaxtune.inputs.text import Texts
from flaxtune.models.families.bert import BertFamily
from flaxtune.models.families.resnet import ResNetFamily
from flaxtune.models.families.vit import ViTFamily
from flaxtune.models.pretrained_config import Card
from flaxtune.models.weight_mapping import get_weight_variables

CLASSES = ["a", "b", "c", "d", "e"]
WORDS = ["red", "green", "blue", "the", "a", "is", "very", "not", "car", "sky"]
# The config.json of a small DINOv2, as transformers saves it.
DINOV2_CONFIG = {
    "model_type": "dinov2",
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "mlp_ratio": 4,
    "patch_size": 14,
    "layer_norm_eps": 1e-6,
}


def write_tiny_resnet(directory, seed=0, depth=18, width=8):
    """Write a ResNet in timm's format, and return `directory`."""
    return _write_image_model(ResNetFamily(depth, width), directory, seed)


def write_tiny_vit(directory, seed=0, layer_scale=False, width=16):
    """Write a ViT with three blocks in timm's format, and return `directory`."""
    architecture = ViTFamily(
        depth=3,
        width=width,
        head_count=2,
        mlp_width=2 * width,
        patch_size=8,
        image_size=32,
        layer_scale=layer_scale,
    )
    return _write_image_model(architecture, directory, seed)


def write_tiny_bert(directory, model_type="bert", seed=0, **options):
    """Write an encoder with two blocks in sentence-transformers' format, and return `directory`.

    `options` are fields of `BertFamily`.
    """
    tokenizer = create_word_tokenizer()
    architecture = BertFamily(
        model_type,
        depth=2,
        width=16,
        head_count=2,
        mlp_width=32,
        vocabulary_size=tokenizer.get_vocab_size(),
        position_count=24,
        token_type_count=0 if model_type == "distilbert" else 2,
        **options,
    )
    model = create_random_model(architecture, seed)
    model.embed.words[...] *= 10
    write_sentence_transformer(model, architecture, Texts(tokenizer.to_str(), 16), Path(directory), {})
    return Path(directory)


def create_word_tokenizer():
    """Return a lowercasing tokenizer of `WORDS` that prepends [CLS]."""
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 2)])
    return tokenizer


def create_random_model(architecture, seed=0):
    """Return a model of `architecture` with random weights and one output for each of `CLASSES`."""
    model = architecture.build(len(CLASSES))
    rng = np.random.default_rng(seed)
    for path, variable in get_weight_variables(model).items():
        value = variable.get_value()
        noise = rng.standard_normal(value.shape, np.float32)
        fan_in = value.size // value.shape[-1]
        variable.set_value(noise * fan_in**-0.5 if path.endswith("kernel") else value + 0.1 * noise)
    return model


def make_test_images(size):
    """Return two deterministic, asymmetric images in the normalized range, with shape (2, size, size, 3)."""
    number, y, x, channel = np.ogrid[1:3, 0 : 1 : size * 1j, 0 : 1 : size * 1j, 1:4]
    waves = np.sin(9 * number * x + 5 * channel * y)
    rings = 0.5 * np.cos(70 * ((x - 0.3) ** 2 + (y - 0.3 * number) ** 2) + channel)
    edges = 0.5 * np.tanh(20 * np.sin(23 * y * x + number))
    return (waves + rings + edges).astype(np.float32)


def update_json(path, changes):
    """Merge `changes` into the JSON object in the file `path`, which is created if it does not exist."""
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(content | changes))


def _write_image_model(architecture, directory, seed):
    model = create_random_model(architecture, seed)
    card = Card(architecture, 32, "bilinear", 1.0, (0.5, 0.45, 0.4), (0.25, 0.24, 0.23))
    write_timm(model, card, CLASSES, directory)
    return Path(directory)
