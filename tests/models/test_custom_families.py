"""A new image or text family needs only its classes and an entry in `FAMILIES`."""

import dataclasses
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from PIL import Image
from safetensors.numpy import save_file

import flaxtune as ft
from flaxtune.models.families.base import Family
from flaxtune.models.families.registry import FAMILIES
from flaxtune.models.families.text import SentencePooling, TextFamily, Tokens, TokenStage
from flaxtune.models.layers import Dense, Head, create_zeros_param
from flaxtune.models.stages import run_stages
from tests.helpers.tiny_models import WORDS, create_word_tokenizer

WIDTH = 32
PROJECTION_WIDTH = 24
COLORS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}


class PixelEncoder(Dense):
    def __call__(self, images):
        return jnp.tanh(super().__call__(images)).mean((1, 2), jnp.float32)


class PixelModel(nnx.Module):
    stages = ("encoder", "head")

    def __init__(self, width, output_count):
        self.encoder = PixelEncoder(3, width)
        self.head = Head(width, output_count)

    def __call__(self, images):
        return run_stages(self, self.stages, images)


@dataclasses.dataclass(frozen=True)
class PixelFamily(Family):
    """A linear layer on each pixel, then global average pooling."""

    name = "pixel"
    members = ("pixel_mlp",)

    width: int

    @classmethod
    def from_timm(cls, config):
        return cls(config["model_args"]["width"]) if config["architecture"] in cls.members else None

    def build(self, output_count):
        return PixelModel(self.width, output_count)

    def get_tensor_rules(self, naming):
        return {r"^encoder": "pixel_proj"}


class WordEmbedding(TokenStage):
    def __init__(self, vocabulary_size, width):
        self.table = create_zeros_param(vocabulary_size, width)

    def __call__(self, batch):
        return Tokens(jnp.take(self.table[...], batch["input_ids"], 0), batch["attention_mask"] > 0)


class BagOfWordsModel(nnx.Module):
    stages = ("encoder", "pool", "head")

    def __init__(self, architecture, output_count):
        self.encoder = WordEmbedding(architecture.vocabulary_size, architecture.width)
        self.pool = SentencePooling(architecture)
        self.head = Head(architecture.feature_count, output_count)

    def __call__(self, batch):
        return run_stages(self, self.stages, batch)


@dataclasses.dataclass(frozen=True)
class BagOfWordsFamily(TextFamily):
    """An encoder that is only an embedding table."""

    name = "bag_of_words"
    members = ("bag-of-words",)

    vocabulary_size: int
    width: int

    @property
    def hidden_size(self):
        return self.width

    @property
    def max_sequence_length(self):
        return 16

    @classmethod
    def from_transformers(cls, config):
        return cls(config["vocab_size"], config["dim"]) if config["model_type"] in cls.members else None

    def build(self, output_count):
        return BagOfWordsModel(self, output_count)

    def get_tensor_rules(self, naming):
        return {r"^encoder\.table": "embeddings.weight"}


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def write_random_tensors(directory, shapes):
    rng = np.random.default_rng(0)
    # The scale keeps tanh from saturating, which would hide errors in the loaded weights.
    tensors = {name: 0.4 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(tensors, directory / "model.safetensors")
    return tensors


def write_pixel_model(directory):
    """Write a checkpoint of `PixelFamily`, and return its tensors."""
    preprocessing = {
        "input_size": [3, 16, 16],
        "interpolation": "bilinear",
        "crop_pct": 1.0,
        "mean": [0.5] * 3,
        "std": [0.5] * 3,
    }
    config = {"architecture": "pixel_mlp", "model_args": {"width": WIDTH}, "pretrained_cfg": preprocessing}
    write_json(directory / "config.json", config)
    return write_random_tensors(directory, {"pixel_proj.weight": (WIDTH, 3), "pixel_proj.bias": (WIDTH,)})


def write_bag_of_words_model(directory):
    """Write a checkpoint of `BagOfWordsFamily` with a Dense module, and return its tensors."""
    tokenizer = create_word_tokenizer()
    vocabulary_size = tokenizer.get_vocab_size()
    write_json(
        directory / "config.json", {"model_type": "bag-of-words", "vocab_size": vocabulary_size, "dim": WIDTH}
    )
    tokenizer.save(str(directory / "tokenizer.json"))
    module_paths = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense"}
    modules = [
        {"type": f"sentence_transformers.models.{name}", "path": path} for name, path in module_paths.items()
    ]
    write_json(directory / "modules.json", modules)
    write_json(directory / "1_Pooling/config.json", {"pooling_mode": "mean"})
    write_json(directory / "2_Dense/config.json", {"in_features": WIDTH, "out_features": PROJECTION_WIDTH})
    dense_shapes = {"linear.weight": (PROJECTION_WIDTH, WIDTH), "linear.bias": (PROJECTION_WIDTH,)}
    dense_tensors = write_random_tensors(directory / "2_Dense", dense_shapes)
    return dense_tensors | write_random_tensors(directory, {"embeddings.weight": (vocabulary_size, WIDTH)})


def make_images(labels):
    noise = np.random.default_rng(0).integers(-30, 30, (len(labels), 16, 16, 3))
    return [
        Image.fromarray((COLORS[label] + noise[index]).astype(np.uint8)) for index, label in enumerate(labels)
    ]


def make_texts(labels):
    rng = np.random.default_rng(0)
    return [" ".join([label] * 8 + list(rng.choice(WORDS[3:], 4))) for label in labels]


@pytest.fixture(scope="module", autouse=True)
def register_families():
    FAMILIES.extend([PixelFamily, BagOfWordsFamily])
    yield
    FAMILIES.remove(PixelFamily)
    FAMILIES.remove(BagOfWordsFamily)


@dataclasses.dataclass
class TrainedCase:
    model_directory: Path
    run: ft.Run
    examples: list
    labels: list


@pytest.fixture(
    scope="module",
    params=[(write_pixel_model, make_images), (write_bag_of_words_model, make_texts)],
    ids=["image", "text"],
)
def trained(request, register_families, tmp_path_factory):
    """Fit the head of a custom family's model, and then fine-tune it with the encoder."""
    write_model, make_examples = request.param
    directory = tmp_path_factory.mktemp("custom_family")
    write_model(directory / "model")
    labels = list(COLORS) * 16
    examples = make_examples(labels)
    schedule = [
        {"rates": {"head": 0}, "solve": True},
        {"rates": {"encoder": 1e-3, "head": 1e-3}, "epochs": 1},
    ]
    run = ft.fine_tune(
        (examples, labels),
        directory / "model",
        directory / "run",
        schedule=schedule,
        precision="f32",
        quiet=True,
    )
    return TrainedCase(directory / "model", run, examples, labels)


def test_load_pretrained_loads_a_custom_image_family(tmp_path):
    tensors = write_pixel_model(tmp_path)
    model, card = ft.load_pretrained(tmp_path)
    images = np.random.default_rng(0).standard_normal((2, 16, 16, 3), np.float32)
    expected = np.tanh(images @ tensors["pixel_proj.weight"].T + tensors["pixel_proj.bias"]).mean((1, 2))
    assert (card.architecture, card.size) == (PixelFamily(WIDTH), 16)
    np.testing.assert_allclose(model.encoder(images), expected, atol=1e-5)


def test_load_pretrained_applies_the_sentence_modules_to_a_custom_text_family(tmp_path):
    tensors = write_bag_of_words_model(tmp_path)
    model, card = ft.load_pretrained(tmp_path)
    batch = {"input_ids": np.array([[2, 3, 4, 0]]), "attention_mask": np.array([[1, 1, 1, 0]])}
    pooled = tensors["embeddings.weight"][[2, 3, 4]].mean(0, keepdims=True)
    expected = np.tanh(pooled @ tensors["linear.weight"].T + tensors["linear.bias"])
    assert (type(card.architecture), card.max_tokens) == (BagOfWordsFamily, 16)
    np.testing.assert_allclose(run_stages(model, model.stages[:-1], batch), expected, atol=1e-5)


@pytest.mark.slow
def test_run_stores_a_custom_family_under_its_field_names(trained):
    architecture = ft.load_pretrained(trained.model_directory)[1].architecture
    stored = json.loads((trained.run.folder / "run.json").read_text())["blueprint"]["architecture"]
    expected = {"family": architecture.name} | dataclasses.asdict(architecture)
    assert stored == json.loads(json.dumps(expected))


@pytest.mark.slow
def test_loaded_run_predicts_with_a_custom_family(trained):
    run = ft.load(trained.run.folder)
    assert [prediction.label for prediction in run.predict(trained.examples)] == trained.labels
    np.testing.assert_array_equal(
        run.probabilities(trained.examples), trained.run.probabilities(trained.examples)
    )


@pytest.mark.slow
def test_custom_family_without_a_native_format_exports_to_onnx(trained, tmp_path):
    ft.load(trained.run.folder).export(tmp_path / "export")
    assert (tmp_path / "export/model.onnx").is_file()
