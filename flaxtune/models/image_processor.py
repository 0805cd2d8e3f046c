"""The image preprocessing that a timm config or a transformers preprocessor_config.json specifies."""

import math
from typing import Any, NamedTuple

from flaxtune.data.settings import Size, get_height_width, parse_size
from flaxtune.errors import InputError
from flaxtune.models.families.base import check_config_values

PILLOW_FILTERS = {2: "bilinear", 3: "bicubic"}  # the supported values of `Image.Resampling`
_CONVNEXT_MIN_UNCROPPED_SIZE = 384  # from this size, ConvNextImageProcessor resizes without cropping
# The defaults of each processor class, by the prefix of its name.
_CLASS_DEFAULTS: dict[str, dict[str, Any]] = {
    "ConvNext": {"resample": 3, "crop_pct": 0.875},
    "Bit": {"resample": 3, "do_center_crop": True, "crop_size": 224},
    "DeiT": {"resample": 3, "do_center_crop": True, "crop_size": 224},
    "CLIP": {"resample": 3, "do_center_crop": True, "crop_size": 224},
}
_SUPPORTED_STEPS = {
    "do_resize",
    "do_center_crop",
    "do_rescale",
    "do_normalize",
    # These two do not affect an RGB image.
    "do_convert_rgb",
    "do_reduce_labels",
}


class ImageConfig(NamedTuple):
    """The preprocessing fields of a `Card`, as read from a config and before validation."""

    size: Size
    interpolation: Any
    crop_pct: float
    mean: Any
    std: Any


def parse_timm_config(config: dict[str, Any]) -> ImageConfig:
    """Return the preprocessing in the `pretrained_cfg` of a timm config.json."""
    settings = config.get("pretrained_cfg", config)
    *channels, height, width = settings["input_size"]
    if channels not in ([], [3]):
        raise InputError(f"it has input_size={settings['input_size']}, and only 3 channels are supported.")
    model_arguments = config.get("model_args") or {}
    fixed_size = model_arguments.get("img_size") if settings.get("fixed_input_size") else None
    size = parse_size(fixed_size or (height, width))
    return ImageConfig(
        size, settings["interpolation"], settings["crop_pct"], settings["mean"], settings["std"]
    )


def parse_processor_config(config: dict[str, Any]) -> ImageConfig:
    """Return the preprocessing in a transformers preprocessor_config.json."""
    class_name = config.get("image_processor_type") or config.get("feature_extractor_type") or ""
    defaults = next((values for name, values in _CLASS_DEFAULTS.items() if class_name.startswith(name)), {})
    config = defaults | {key: value for key, value in config.items() if value is not None}
    check_config_values(config, do_resize=True, do_normalize=True, do_rescale=True, rescale_factor=1 / 255)
    unsupported_steps = [key for key in config if key.startswith("do_") and key not in _SUPPORTED_STEPS]
    check_config_values(config, **dict.fromkeys([*unsupported_steps, "include_top", "rescale_offset"], False))
    size = _parse_processor_size(config, "size")
    crop_pct = config.get("crop_pct") or 1.0
    if class_name.startswith("ConvNext") and min(get_height_width(size)) >= _CONVNEXT_MIN_UNCROPPED_SIZE:
        crop_pct = 1.0
    if config.get("do_center_crop"):
        resized_height, resized_width = get_height_width(size)
        size = _parse_processor_size(config, "crop_size")
        crop_height, crop_width = get_height_width(size)
        crop_pct = crop_height / resized_height
        if not math.isclose(crop_pct, crop_width / resized_width, rel_tol=0.01):
            raise InputError(
                f"it has size={config['size']} and crop_size={config['crop_size']}, and only a crop with "
                "the aspect ratio of size is supported."
            )
    resample = config.get("resample", 2)
    interpolation = PILLOW_FILTERS.get(resample, f"resample={resample}")
    return ImageConfig(size, interpolation, crop_pct, config["image_mean"], config["image_std"])


def _parse_processor_size(config: dict[str, Any], key: str) -> Size:
    if not isinstance(config[key], dict):
        return parse_size(config[key])
    lengths = {name: length for name, length in config[key].items() if length is not None}
    if lengths.keys() == {"shortest_edge"}:
        return parse_size(lengths["shortest_edge"])
    if lengths.keys() == {"height", "width"}:
        return parse_size((lengths["height"], lengths["width"]))
    raise InputError(f"it has {key}={lengths}, and only height with width, or shortest_edge, is supported.")
