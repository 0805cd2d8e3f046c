"""The timm export: a directory that `timm.create_model` loads."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, cast

from flaxtune.data.settings import get_height_width
from flaxtune.errors import InputError
from flaxtune.export.files import serialize_json, serialize_safetensors, write_files
from flaxtune.export.preprocessing import PREPROCESS_FILE, create_timm_script, generate_script
from flaxtune.inference.trained_model import TrainedModel
from flaxtune.inputs.image import Images
from flaxtune.models.families.base import Family
from flaxtune.models.families.resnet import ResNetFamily
from flaxtune.models.hub import CONFIG_FILE, WEIGHTS_FILE
from flaxtune.models.pretrained_config import Card
from flaxtune.models.weight_mapping import convert_to_torch_tensors, get_calibrated_weights

TIMM_RESNET_WIDTH = 64  # the only width of timm's named ResNets


def supports_model(trained_model: TrainedModel) -> bool:
    """Return whether timm has the architecture of a run on a pretrained image model."""
    architecture = cast(Family, trained_model.model_spec.architecture)
    if isinstance(architecture, ResNetFamily) and architecture.width != TIMM_RESNET_WIDTH:
        return False
    try:
        architecture.to_timm(trained_model.create_backbone())
    except InputError:
        return False
    return True


def export_model(trained_model: TrainedModel, directory: Path, extra_config: dict[str, Any]) -> None:
    """Write a run on a pretrained image model, with a preprocess.py that decodes images as the run did."""
    model_spec = trained_model.model_spec
    architecture = cast(Family, model_spec.architecture)
    inputs = cast(Images, model_spec.inputs)
    settings = inputs.preprocess
    card = Card(
        architecture, settings.size, settings.interpolation, settings.crop_pct, inputs.mean, inputs.std
    )
    write_timm(
        trained_model.create_backbone(),
        card,
        model_spec.task.outputs,
        directory,
        settings.crop_mode,
        settings.crop_pct,
        extra=extra_config,
    )
    script = create_timm_script(settings, inputs.mean, inputs.std)
    write_files(directory, {PREPROCESS_FILE: generate_script(script)})


def write_timm(
    model: Any,
    card: Card,
    classes: Sequence[str],
    folder: str | Path,
    crop_mode: Literal["squash", "center"] = "squash",
    crop_pct: float = 1.0,
    *,
    extra: dict[str, Any] | None = None,
) -> None:
    """Write a model to a directory that timm and `load_pretrained` can load.

    Args:
        model: a model from `load_pretrained`.
        card: the card that `load_pretrained` returned with it.
        classes: the name of each output.
        folder: the output directory.
        crop_mode: "squash" resizes the whole image, and "center" crops its center.
        crop_pct: the fraction of each side of the resized image that the center crop keeps, in either mode.
        extra: additional keys for config.json.

    >>> import flaxtune as ft
    >>> model, card = ft.load_pretrained("timm/resnet18.tv_in1k")
    >>> ft.replace_head(model, classes=2)
    >>> ft.write_timm(model, card, ["cat", "dog"], "pets")
    >>> ft.load_pretrained("pets")[0].head.kernel.shape
    (512, 2)
    """
    architecture = card.architecture
    weights = get_calibrated_weights(model)
    output_count = weights["head.bias"].size
    if output_count != len(classes):
        raise InputError(f"The head has {output_count} outputs, but there are {len(classes)} class names.")
    architecture_config, input_config = architecture.to_timm(model)
    config = architecture_config | {
        "num_classes": output_count,
        "num_features": len(weights["head.kernel"]),
        "label_names": list(classes),
        "pretrained_cfg": {
            "input_size": [3, *get_height_width(card.size)],
            "interpolation": card.interpolation,
            "crop_mode": crop_mode,
            "crop_pct": crop_pct,
            "mean": card.mean,
            "std": card.std,
            "num_classes": output_count,
            **input_config,
        },
        **(extra or {}),
    }
    tensors = convert_to_torch_tensors(weights, architecture, "timm")
    write_files(folder, {CONFIG_FILE: serialize_json(config), WEIGHTS_FILE: serialize_safetensors(tensors)})
