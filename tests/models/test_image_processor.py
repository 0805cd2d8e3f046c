"""Image sizes and preprocessing settings, compared with transformers and timm."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

import flaxtune as ft
from flaxtune.data.images.decode import crop_center, decode_image, resize_image
from flaxtune.data.settings import Preprocess
from flaxtune.models.pretrained_config import read_card
from tests.helpers.tiny_models import DINOV2_CONFIG, update_json, write_tiny_vit

NORMALIZATION = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4]}


def write_processor_config(directory, config):
    (directory / "config.json").write_text(json.dumps(DINOV2_CONFIG))
    (directory / "preprocessor_config.json").write_text(json.dumps(NORMALIZATION | config))
    return directory


@pytest.mark.parametrize(
    ("class_name", "config", "crop_mode"),
    [
        ("ViT", {"size": {"height": 56, "width": 28}}, "squash"),
        ("Bit", {"size": {"shortest_edge": 64}, "crop_size": {"height": 32, "width": 32}}, "center"),
        ("DeiT", {"size": {"height": 64, "width": 32}, "crop_size": {"height": 48, "width": 24}}, "squash"),
        ("ConvNext", {"size": 56}, "center"),
        ("ConvNext", {"size": 384, "crop_pct": 0.875}, "squash"),
    ],
)
def test_card_preprocessing_matches_the_transformers_processor(class_name, config, crop_mode, tmp_path):
    write_processor_config(tmp_path, config | {"image_processor_type": f"{class_name}ImageProcessor"})
    pixels = np.random.default_rng(0).integers(256, size=(80, 120, 3), dtype=np.uint8)
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    expected = np.moveaxis(processor(Image.fromarray(pixels))["pixel_values"][0], 0, 2)
    card = read_card(tmp_path)
    preprocess = Preprocess(card.size, card.interpolation, crop_mode, card.crop_pct)
    resized = crop_center(resize_image(decode_image(pixels, preprocess), preprocess), card.size)
    np.testing.assert_allclose((resized / 255 - card.mean) / card.std, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"size": {"shortest_edge": 32, "longest_edge": 64}}, "longest_edge"),
        ({"size": 64, "do_center_crop": True, "crop_size": {"height": 56, "width": 28}}, "crop_size"),
        ({"size": 32, "do_resize": False}, "do_resize"),
        ({"size": 32, "do_flip_channel_order": True}, "do_flip_channel_order"),
        ({"size": 32, "do_pad": True}, "do_pad"),
        ({"size": 32, "resample": 0}, "resample=0"),
    ],
)
def test_unsupported_processor_setting_is_rejected_by_name(config, key, tmp_path):
    with pytest.raises(ft.InputError, match=key):
        read_card(write_processor_config(tmp_path, config))


@pytest.mark.slow
@pytest.mark.parametrize("processor_size", [{"height": 64, "width": 16}, {"height": 32, "width": 32}])
def test_non_square_vit_matches_transformers(processor_size, tmp_path):
    dimensions = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(image_size=[64, 16], patch_size=8, initializer_range=0.5, **dimensions)
    torch.manual_seed(0)
    reference = transformers.ViTForImageClassification(config).eval()
    reference.save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size=processor_size).save_pretrained(tmp_path)
    images = np.random.default_rng(0).standard_normal((2, 64, 16, 3), np.float32)
    expected = reference(torch.from_numpy(images).permute(0, 3, 1, 2)).logits.detach().numpy()
    np.testing.assert_allclose(ft.load_pretrained(tmp_path, (64, 16))[0](images), expected, atol=1e-4)


def test_img_size_takes_precedence_over_input_size_as_in_timm(tmp_path):
    config = json.loads((write_tiny_vit(tmp_path) / "config.json").read_text())
    update_json(tmp_path / "config.json", {"model_args": config["model_args"] | {"img_size": [64, 16]}})
    reference = timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
    model, card = ft.load_pretrained(tmp_path)
    assert (3, *card.size) == tuple(reference.pretrained_cfg["input_size"]) == (3, 64, 16)
    np.testing.assert_array_equal(model.embed.positions[...], reference.pos_embed.detach().numpy())
