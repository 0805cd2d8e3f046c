"""Downloading a pretrained model, and reading its card: its architecture and preprocessing."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from flaxtune.data.settings import Preprocess, Size, parse_size
from flaxtune.errors import InputError
from flaxtune.inputs.image import Images
from flaxtune.models.families.base import Family, TensorNaming, check_config_values
from flaxtune.models.families.registry import parse_architecture_config
from flaxtune.models.families.text import TextFamily
from flaxtune.models.hub import (
    CONFIG_FILE,
    PREPROCESSOR_FILE,
    WEIGHTS_FILE,
    Snapshot,
    download_file,
    find_cached_directory,
    find_local_directory,
    read_json,
)
from flaxtune.models.image_processor import PILLOW_FILTERS, parse_processor_config, parse_timm_config
from flaxtune.models.text_config import TextCard, download_text_files, read_text_card

Interpolation = Literal["bilinear", "bicubic"]


@dataclasses.dataclass(frozen=True)
class Card:
    """An image model's architecture, and the preprocessing that it was trained with.

    Attributes:
        architecture: the architecture for images of `size`.
        size: the side of the model's input in pixels, or its height and width.
        interpolation: the resampling filter.
        crop_pct: the side of the center crop, as a fraction of the resized image's.
        mean: for each RGB channel, subtracted from pixel values in [0, 1].
        std: for each RGB channel, the divisor after that subtraction.
        naming: the library whose tensor names the weights file uses.
        checkpoint_size: the image size of the weights file, if it differs from `size`.
    """

    architecture: Family
    size: Size
    interpolation: Interpolation
    crop_pct: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    naming: TensorNaming = "timm"
    checkpoint_size: Size | None = dataclasses.field(default=None, compare=False)

    @property
    def checkpoint_architecture(self) -> Family:
        """The architecture at the image size of the weights file."""
        return self.architecture.with_image_size(self.checkpoint_size or self.size)

    @property
    def module_directories(self) -> dict[str, str]:
        """The subdirectories with additional weights, which only text models have."""
        return {}

    def create_inputs(self, crop_mode: str | None) -> Images:
        """Return the inputs that the model was trained on. `crop_pct` applies only to a center crop."""
        crop_pct = self.crop_pct if crop_mode == "center" else 1.0
        return Images(Preprocess(self.size, self.interpolation, crop_pct=crop_pct), self.mean, self.std)

    def resized(self, size: Size | str | None) -> "Card":
        """Return the card of the same model for images of `size`. None keeps the current size."""
        size = self.size if size is None else parse_size(size)
        return dataclasses.replace(self, size=size, architecture=self.architecture.with_image_size(size))


def is_text_model(name: str | Path) -> bool:
    """Return whether the model `name` reads text. Only its config.json is downloaded."""
    architecture, _ = _read_architecture(_download_config(name), str(name))
    return isinstance(architecture, TextFamily)


def download_model(name: str | Path) -> Path:
    """Return the directory of the model `name`. For a hub name, first download the files not yet cached."""
    if directory := find_local_directory(name):
        return directory
    directory = _download_config(name)
    architecture, naming = _read_architecture(directory, str(name))
    snapshot = Snapshot(str(name), directory)
    if isinstance(architecture, TextFamily):
        with _convert_config_errors(str(name)):
            download_text_files(snapshot, architecture)
    elif naming == "transformers":
        snapshot.download_file(PREPROCESSOR_FILE)
    snapshot.download_file(WEIGHTS_FILE)  # last, so that an unsupported model fails before the long download
    return directory


def read_card(directory: str | Path) -> Card | TextCard:
    """Return the card of a model that timm, transformers, sentence-transformers or flaxtune saved."""
    directory = Path(directory)
    architecture, naming = _read_architecture(directory, str(directory))
    if isinstance(architecture, TextFamily):
        with _convert_config_errors(str(directory)):
            return read_text_card(directory, architecture)
    return _read_image_card(directory, architecture, naming)


def _read_image_card(directory: Path, architecture: Family, naming: TensorNaming) -> Card:
    preprocessing_path = directory / (CONFIG_FILE if naming == "timm" else PREPROCESSOR_FILE)
    preprocessing_config = read_json(preprocessing_path)
    parse_preprocessing = parse_timm_config if naming == "timm" else parse_processor_config
    with _convert_config_errors(str(preprocessing_path)):
        size, interpolation, crop_pct, mean, std = parse_preprocessing(preprocessing_config)
        mean = tuple(map(float, mean))
        std = tuple(map(float, std))
        model_config = read_json(directory / CONFIG_FILE)
        model_size = model_config.get("image_size") or (model_config.get("model_args") or {}).get("img_size")
        checkpoint_size = parse_size(model_size or size)
        card = Card(architecture, size, interpolation, float(crop_pct), mean, std, naming, checkpoint_size)
        if interpolation not in PILLOW_FILTERS.values():
            raise InputError(f"the interpolation is {interpolation!r}, not 'bilinear' or 'bicubic'.")
        if len(mean) != 3 or len(std) != 3 or min(std) <= 0:
            raise InputError(
                f"it has mean={mean} and std={std}. Each needs 3 values, and std must be positive."
            )
    return card.resized(size)


def _download_config(name: str | Path) -> Path:
    """Return the directory of the model `name`, after downloading its config.json if necessary."""
    return (
        find_local_directory(name)
        or find_cached_directory(str(name), CONFIG_FILE)
        or download_file(str(name), CONFIG_FILE)
    )


@contextlib.contextmanager
def _convert_config_errors(source: str) -> Iterator[None]:
    """Re-raise an error from an unsupported or malformed config as an `InputError` that names `source`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot use {source}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        cause = f"lacks {error}" if isinstance(error, KeyError) else f"has a malformed value ({error})"
        raise InputError(f"Cannot use {source}: its config {cause}. Save the model again.") from None


def _read_architecture(directory: Path, source: str) -> tuple[Family, TensorNaming]:
    config = read_json(directory / CONFIG_FILE)
    with _convert_config_errors(source):
        _check_loading_options(directory, config)
        return parse_architecture_config(config)


def _check_loading_options(directory: Path, config: dict[str, Any]) -> None:
    """Reject options with which transformers would load custom code, or weights from another file."""
    enabled_options = {key: value for key, value in config.items() if value}
    check_config_values(
        enabled_options, quantization_config=None, pruned_heads={}, transformers_weights=WEIGHTS_FILE
    )
    if "AutoModel" in enabled_options.get("auto_map", ()):
        raise InputError(f"its auto_map names the custom code {config['auto_map']['AutoModel']!r}.")
    if (directory / "adapter_config.json").is_file():
        raise InputError("it has an adapter_config.json. Merge the adapter with peft's `merge_and_unload`.")
