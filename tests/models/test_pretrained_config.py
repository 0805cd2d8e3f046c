"""Reading an image model's architecture from its config.json."""

import json
import re

import pytest

from flaxtune.errors import InputError
from flaxtune.models.families.resnet import ResNetFamily
from flaxtune.models.pretrained_config import read_card
from flaxtune.storage.schema import parse_fields, serialize_value
from tests.helpers.tiny_models import DINOV2_CONFIG, update_json, write_tiny_resnet, write_tiny_vit

RESNET_CONFIG = {"model_type": "resnet", "layer_type": "basic", "depths": [2, 2, 2, 2], "embedding_size": 8}


@pytest.mark.parametrize("write_model", [write_tiny_resnet, write_tiny_vit])
def test_architecture_round_trips_through_json(tmp_path, write_model):
    architecture = read_card(write_model(tmp_path)).resized("16x32").architecture
    family = type(architecture)
    restored = family(**parse_fields(family, json.loads(json.dumps(serialize_value(architecture)))))
    assert restored == architecture
    assert hash(restored) == hash(architecture)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "resnet50t"}, "resnet50t.*nearest.*resnet50"),
        ({"architecture": "resnext50_32x4d"}, "resnext50_32x4d"),
        ({"architecture": "tf_efficientnet_b0"}, "tf_efficientnet_b0"),
        ({"architecture": "vit_base_patch16_clip_224"}, "clip"),
        ({"architecture": "resnet18", "model_args": {"output_stride": 8}}, "output_stride"),
        ({"architecture": "resnet18", "model_args": {"in_chans": 1}}, "in_chans"),
        ({"architecture": "vit_base_patch16_224", "global_pool": "avg"}, "global_pool"),
        ({"architecture": "vit_base_patch16_224", "model_args": {"num_heads": 7}}, "head_count=7"),
        ({"architecture": "resnet18"}, "lacks 'input_size'"),
        ({"model_type": "swin"}, "swin"),
        (DINOV2_CONFIG | {"use_swiglu_ffn": True}, "use_swiglu_ffn"),
        (DINOV2_CONFIG | {"hidden_act": "gelu_new"}, "gelu_new"),
        (DINOV2_CONFIG, "preprocessor_config.json"),
        (RESNET_CONFIG | {"downsample_in_bottleneck": True}, "downsample_in_bottleneck"),
        (RESNET_CONFIG | {"depths": [1, 1, 1, 1]}, r"\[1, 1, 1, 1\]"),
        ({}, "lacks 'model_type'"),
        ([], "malformed"),
    ],
)
def test_unsupported_config_is_rejected_by_name(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError) as error:
        read_card(tmp_path)
    assert re.search(message, str(error.value).replace(str(tmp_path), ""))


def test_training_only_arguments_are_accepted(tmp_path):
    changes = {"architecture": "resnet101", "model_args": {"drop_path_rate": 0.1, "num_classes": 5}}
    update_json(write_tiny_resnet(tmp_path) / "config.json", changes)
    assert read_card(tmp_path).architecture == ResNetFamily(101)


def test_truncated_config_is_rejected_by_name(tmp_path):
    (tmp_path / "config.json").write_text('{"architec')
    with pytest.raises(InputError, match=r"config\.json is not valid JSON"):
        read_card(tmp_path)
