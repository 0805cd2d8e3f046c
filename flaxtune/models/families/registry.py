"""The registry of pretrained model families."""

from typing import Any

from flaxtune.errors import InputError, format_close_matches
from flaxtune.models.families.base import Family, TensorNaming
from flaxtune.models.families.bert import BertFamily
from flaxtune.models.families.convnext import ConvNeXtFamily
from flaxtune.models.families.efficientnet import EfficientNetFamily
from flaxtune.models.families.resnet import ResNetFamily
from flaxtune.models.families.vit import ViTFamily

FAMILIES: list[type[Family]] = [ResNetFamily, ViTFamily, ConvNeXtFamily, EfficientNetFamily, BertFamily]


def parse_architecture_config(config: dict[str, Any]) -> tuple[Family, TensorNaming]:
    """Return the architecture that a config.json describes, and the library that wrote it."""
    is_timm = "architecture" in config
    for family in FAMILIES:
        architecture = family.from_timm(config) if is_timm else family.from_transformers(config)
        if architecture is not None:
            return architecture, "timm" if is_timm else "transformers"
    key = "architecture" if is_timm else "model_type"
    supported_names = [member for family in FAMILIES for member in family.members]
    raise InputError(
        f"its {key} is {config[key]!r}, which flaxtune does not support. "
        f"The nearest supported values are {format_close_matches(str(config[key]), supported_names)}."
    )
