"""The timm export, compared with published checkpoints and loaded by timm."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from flaxtune.data.images.loader import decode_files
from flaxtune.data.settings import Preprocess
from flaxtune.errors import InputError
from flaxtune.export.timm import write_timm
from flaxtune.models.families.registry import parse_architecture_config
from flaxtune.models.pretrained import load_pretrained, replace_head
from flaxtune.models.pretrained_config import Card, download_model
from flaxtune.models.weight_mapping import get_weight_variables
from tests.helpers.tiny_models import (
    CLASSES,
    create_random_model,
    make_test_images,
    write_tiny_resnet,
    write_tiny_vit,
)


def read_config(directory):
    return json.loads((directory / "config.json").read_text())


def get_weights(model):
    return {path: variable[...] for path, variable in get_weight_variables(model).items()}


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize(
    ("name", "timm_name"),
    [
        ("microsoft/resnet-50", "timm/resnet50.a1_in1k"),  # the same weights under other names
        ("timm/resnet50d.ra2_in1k", None),
        ("timm/convnext_tiny.fb_in22k_ft_in1k", None),
        ("timm/efficientnet_b0.ra_in1k", None),
        ("timm/mobilenetv3_large_100.ra_in1k", None),
        ("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", None),
    ],
)
def test_export_equals_the_published_timm_checkpoint(tmp_path, name, timm_name):
    write_timm(*load_pretrained(name), [str(i) for i in range(1000)], tmp_path)
    published_directory = download_model(timm_name or name)
    assert read_config(tmp_path)["architecture"] == read_config(published_directory)["architecture"]
    actual = load_file(tmp_path / "model.safetensors")
    expected = load_file(published_directory / "model.safetensors")
    assert actual.keys() == {name for name in expected if not name.endswith("num_batches_tracked")}
    assert all(np.array_equal(tensor, expected[name]) for name, tensor in actual.items())


@pytest.mark.parametrize(
    "write_model", [write_tiny_resnet, write_tiny_vit, lambda path: write_tiny_vit(path, layer_scale=True)]
)
def test_export_round_trips_with_its_preprocessing(tmp_path, write_model):
    model, card = load_pretrained(write_model(tmp_path / "first"), 48)
    replace_head(model, 2, dropout=0.5)
    directory = tmp_path / "new" / "export"
    write_timm(model, card, ["007", "écrou"], directory, "center", 0.9)
    loaded_model, loaded_card = load_pretrained(directory)
    assert loaded_card == dataclasses.replace(card, crop_pct=0.9)
    np.testing.assert_equal(get_weights(loaded_model), get_weights(model))
    config = read_config(directory)
    assert config["label_names"] == ["007", "écrou"]
    assert config["pretrained_cfg"]["crop_mode"] == "center"


def test_model_that_timm_cannot_reproduce_is_rejected(tmp_path):
    model, card = load_pretrained(write_tiny_vit(tmp_path))
    directory = tmp_path / "export"
    with pytest.raises(InputError, match="5 outputs, but there are 2"):
        write_timm(model, card, ["a", "b"], directory)
    with pytest.raises(InputError, match="not built for 64"):
        write_timm(model, card.resized(64), CLASSES, directory)
    card_with_other_eps = dataclasses.replace(
        card, architecture=dataclasses.replace(card.architecture, eps=1e-3)
    )
    with pytest.raises(InputError, match=r"eps is 0\.001"):
        write_timm(model, card_with_other_eps, CLASSES, directory)
    assert not directory.exists()


def test_exported_files_have_the_same_permissions(tmp_path):
    write_tiny_vit(tmp_path)
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1


def test_file_is_rejected_as_the_output_directory(tmp_path):
    model, card = load_pretrained(write_tiny_vit(tmp_path))
    with pytest.raises(InputError, match="Cannot write"):
        write_timm(model, card, CLASSES, tmp_path / "config.json")


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize(
    ("name", "size", "crop_mode", "crop_pct"),
    [
        ("timm/resnet18.tv_in1k", 64, "squash", 1.0),
        ("microsoft/resnet-50", 96, "center", 0.875),
        ("google/vit-base-patch16-224", 224, "squash", 1.0),
        ("google/vit-base-patch16-224", 96, "center", 0.9),
        ("facebook/dinov2-small", 224, "center", 0.875),
        ("facebook/dinov2-small", 64, "squash", 1.0),
        ("facebook/dinov2-small", (56, 112), "squash", 1.0),
        ("timm/resnet18.tv_in1k", (96, 48), "center", 0.9),
        ("timm/resnet50d.ra2_in1k", 64, "squash", 1.0),
        ("timm/convnext_tiny.fb_in22k_ft_in1k", 64, "squash", 1.0),
        ("timm/efficientnet_b0.ra_in1k", 64, "squash", 1.0),
        ("timm/mobilenetv3_large_100.ra_in1k", 64, "squash", 1.0),
        ("facebook/dinov2-with-registers-small", 56, "squash", 1.0),
    ],
)
def test_timm_computes_the_same_probabilities_from_a_jpeg(tmp_path, name, size, crop_mode, crop_pct):
    import timm

    image_path = tmp_path / "image.jpg"
    Image.fromarray((make_test_images(330)[0, :251] * 60 + 128).astype(np.uint8)).save(image_path)
    model, card = load_pretrained(name, size)
    replace_head(model, len(CLASSES))
    write_timm(model, card, CLASSES, tmp_path, crop_mode, crop_pct)

    ((_, pixels),) = decode_files([image_path], Preprocess(size, card.interpolation, crop_mode, crop_pct))
    x = ((pixels / 255 - card.mean) / card.std).astype(np.float32)
    expected = jax.jit(lambda model, x: jax.nn.softmax(model(x)))(model, x)

    timm_model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(timm_model))
    with Image.open(image_path) as image:
        actual = timm_model(transform(image)[None]).softmax(-1).detach().numpy()
    np.testing.assert_allclose(expected, actual, atol=1e-4)
    assert timm_model.pretrained_cfg["label_names"] == CLASSES


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "resnet26d",
        "convnext_atto",
        "convnext_nano",
        "efficientnet_b2",
        "mobilenetv3_small_050",
        "mobilenetv3_large_075",
    ],
)
def test_timm_computes_the_same_logits_for_other_variants(tmp_path, name):
    import timm
    import torch

    architecture = parse_architecture_config({"architecture": name})[0]
    model = create_random_model(architecture)
    write_timm(model, Card(architecture, 64, "bilinear", 1.0, (0.5,) * 3, (0.25,) * 3), CLASSES, tmp_path)
    timm_model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    actual = timm_model(torch.from_numpy(make_test_images(64)).permute(0, 3, 1, 2)).detach().numpy()
    expected = jax.jit(lambda model, x: model(x))(model, make_test_images(64))
    np.testing.assert_allclose(expected, actual, atol=1e-3, rtol=1e-3)


def test_non_square_vit_keeps_the_axes_of_its_position_embeddings(tmp_path):
    square_model, _ = load_pretrained(write_tiny_vit(tmp_path / "first"))
    model, card = load_pretrained(tmp_path / "first", "32x64")
    write_timm(model, card, CLASSES, tmp_path / "landscape")
    assert load_pretrained(tmp_path / "landscape")[1].size == (32, 64)
    square_grid = square_model.embed.positions[...][0, 1:].reshape(4, 4, 16)
    landscape_grid = model.embed.positions[...][0, 1:].reshape(4, 8, 16)
    np.testing.assert_allclose(
        landscape_grid.mean(1), square_grid.mean(1), atol=0.02
    )  # each row is only stretched
    portrait_grid = (
        load_pretrained(tmp_path / "landscape", (64, 32))[0].embed.positions[...][0, 1:].reshape(8, 4, 16)
    )
    np.testing.assert_allclose(portrait_grid.mean(0), square_grid.mean(0), atol=0.05)
