"""The input type for images, from files or arrays."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.typing import DTypeLike
from PIL import Image

from flaxtune.config.schema import Config
from flaxtune.data import augment
from flaxtune.data.dataset import fit_dataset_value_range
from flaxtune.data.example import Example, Source
from flaxtune.data.images.decode import crop_center, decode_image, read_image, resize_image
from flaxtune.data.images.loader import ScannedImages, check_value_ranges, decode_files, scan_images
from flaxtune.data.images.value_range import compute_pixel_range, describe_range_mismatch
from flaxtune.data.row_cache import Allowance
from flaxtune.data.scan import Hosts, ProgressCallback
from flaxtune.data.settings import Augment, Preprocess, format_size, get_height_width
from flaxtune.data.sources.prediction_inputs import iterate_images
from flaxtune.data.splitting.duplicates import is_all_grayscale
from flaxtune.data.splitting.split import Dataset
from flaxtune.errors import InputError
from flaxtune.inputs.base import Inputs
from flaxtune.inputs.specs import PreprocessScript


@dataclasses.dataclass(frozen=True)
class Images(Inputs):
    """RGB images, which the model receives as `(pixels / 255 - mean) / std`.

    Attributes:
        preprocess: how an image is converted to 8-bit RGB, resized and cropped.
        mean: the mean of each channel, on a scale of 0 to 1.
        std: the standard deviation of each channel, on the same scale.
        augment: the augmentation of training images.
        column: the column that holds the image paths in a table passed to `predict`.
        is_grayscale: whether all images of the dataset were grayscale, or None if unknown.
    """

    name = "images"
    setting_names = ("image_size", "crop_mode", "crop_pct", "value_range", "mean", "std", "augment")
    has_fixed_shape = True
    supports_occlusion = True
    native_format = "timm"

    preprocess: Preprocess
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    augment: Augment = dataclasses.field(default_factory=Augment)
    column: str = "image"
    is_grayscale: bool | None = None

    def __post_init__(self) -> None:
        if min(self.std) <= 0:
            raise InputError(f"std is {self.std}; each must be above 0.")
        if self.augment.turns and not isinstance(self.preprocess.size, int):
            raise InputError("augment.turns needs square images. Use flip and flip_vertical instead.")

    def configure(self, config: Config, source: Source) -> Self:
        """Return a copy in which the image settings of `config` override the model's defaults."""
        if source.root is None:
            image = source.examples[0].read_content()
            if isinstance(image, np.ndarray) and image.ndim not in (2, 3):
                raise InputError(
                    f"An image has the shape {image.shape}. "
                    "Give [height, width] or [height, width, channels]."
                )
        preprocess = Preprocess(
            config.image_size or self.preprocess.size,
            self.preprocess.interpolation,
            config.crop_mode or self.preprocess.crop_mode,
            self.preprocess.crop_pct if config.crop_pct is None else config.crop_pct,
            config.value_range,
        )
        mean = config.mean or self.mean
        std = config.std or self.std
        return type(self)(preprocess, mean, std, config.augment, config.reading.image_column)

    def get_example_spec(self, example: Example | None = None) -> jax.ShapeDtypeStruct:
        """Return the spec of a decoded image: uint8, of shape [height, width, 3]."""
        return jax.ShapeDtypeStruct((*get_height_width(self.preprocess.size), 3), np.uint8)

    def scan_examples(
        self,
        examples: Sequence[Example],
        allowance: Allowance,
        cache_count: int,
        progress: ProgressCallback | None,
        hosts: Hosts,
    ) -> ScannedImages:
        """Decode, hash and fingerprint every image, in threads and sharded across `hosts`."""
        return scan_images(examples, self.preprocess, allowance, cache_count, progress, hosts)

    def fit_to_dataset(self, dataset: Dataset, parent_inputs: Self | None) -> tuple[Self, Dataset]:
        """Fit the value range of high-bit-depth images, and record whether all images are grayscale."""
        fitted_dataset = fit_dataset_value_range(dataset, parent_inputs.preprocess if parent_inputs else None)
        fitted_inputs = dataclasses.replace(
            self,
            preprocess=fitted_dataset.preprocess,
            is_grayscale=is_all_grayscale(fitted_dataset.scan.fingerprints),
        )
        return fitted_inputs, fitted_dataset

    def check_compatible(self, dataset: Dataset) -> None:
        """Raise an InputError if the pixel values of `dataset` are on another scale than in training."""
        assert isinstance(dataset.scan, ScannedImages)
        check_value_ranges(dataset.names, dataset.scan.value_ranges[: len(dataset.names)], self.preprocess)

    def iterate_batches(self, data: Any, batch_size: int) -> Iterator[tuple[list[str], np.ndarray]]:
        """Yield the names and the uint8 pixels of each batch of the images in `data`."""
        return decode_files(iterate_images(data, self.is_grayscale, self.column), self.preprocess, batch_size)

    @property
    def views(self) -> int | None:
        """The number of distinct augmented views of each image, or None for a new one in every epoch."""
        return self.augment.distinct_views

    def draws(self, seed: int, indices: np.ndarray, view: int | None) -> np.ndarray:
        """Return the flip, crop and color jitter parameters of the images at `indices`."""
        if view is None:
            return augment.plain(len(indices))
        return augment.draw(self.augment, seed, indices, view)

    def prepare(self, batch: jax.Array, draws: jax.Array, dtype: DTypeLike) -> jax.Array:
        """Augment and normalize a uint8 batch of shape [n, height, width, 3]."""
        mean = 255 * np.array(self.mean, np.float32)
        std = 255 * np.array(self.std, np.float32)
        return ((augment.apply(self.augment, batch, draws) - mean) * (1 / std)).astype(dtype)

    def create_sample_batch(self, example_spec: jax.ShapeDtypeStruct) -> np.ndarray:
        """Return two fixed float32 images of uniform noise."""
        return super().create_sample_batch(example_spec.update(dtype=np.float32))

    @property
    def matches_native_preprocessing(self) -> bool:
        """Whether timm's transform preprocesses images exactly as these inputs do."""
        # A subclass may prepare its batches differently, and timm's transform reads only 8 bits.
        return type(self) is Images and not self.preprocess.value_range

    def disable_augmentation(self) -> Self:
        """Return a copy with every augmentation disabled."""
        return dataclasses.replace(self, augment=Augment())

    def create_export_batch(self) -> np.ndarray:
        """Return three fixed, smooth uint8 images."""
        height, width = get_height_width(self.preprocess.size)
        noise = np.random.default_rng(0).integers(256, size=(3, 6, 6, 3), dtype=np.uint8)
        return np.stack([np.asarray(Image.fromarray(pixels).resize((width, height))) for pixels in noise])

    def get_onnx_inputs(self, batch: np.ndarray) -> dict[str, np.ndarray]:
        """Return `batch` as the input "images"."""
        return {"images": batch}

    def get_onnx_config(self) -> dict[str, Any]:
        """Return the settings with which an image is resized and cropped."""
        height, width = get_height_width(self.preprocess.size)
        keys = ("interpolation", "crop_mode", "crop_pct", "value_range")
        return {
            "resize": {"height": height, "width": width}
            | {key: getattr(self.preprocess, key) for key in keys}
        }

    def create_onnx_script(self) -> PreprocessScript:
        """Return a function that calls `load_images` with `preprocess`."""
        return PreprocessScript(
            parameter="images",
            docstring=(
                "Return the inputs of model.onnx. "
                "`images` is a list of paths, file contents, Pillow images or arrays."
            ),
            expression=f'{{"images": load_images(images, {self.preprocess!r})}}',
            functions=[load_images],
        )

    def picture(self, batch: np.ndarray) -> np.ndarray:
        """Return the only image of `batch`."""
        return batch[0]

    def __str__(self) -> str:
        return f"{format_size(self.preprocess.size)} px"

    @property
    def feature_key(self) -> str:
        """The preprocessing settings, as text."""
        return repr(self.settings)

    @property
    def settings(self) -> dict[str, Any]:
        """The resolved image size, cropping, value range and normalization."""
        return {
            "image_size": self.preprocess.size,
            "crop_mode": self.preprocess.crop_mode,
            "crop_pct": self.preprocess.crop_pct,
            "value_range": self.preprocess.value_range,
            "mean": self.mean,
            "std": self.std,
        }


def load_images(images: Any, settings: Preprocess) -> np.ndarray:
    """Decode, resize and crop one image or several, to uint8 of shape (batch, height, width, 3)."""
    is_single_array = isinstance(images, np.ndarray) and images.ndim in (2, 3)
    if is_single_array or isinstance(images, str | bytes | os.PathLike | Image.Image):
        images = [images]
    pixels = []
    value_ranges = []
    for image in images:
        decoded = decode_image(read_image(image), settings)
        pixels.append(crop_center(resize_image(decoded, settings), settings.size))
        value_ranges.append(
            compute_pixel_range(decoded.pixels) if isinstance(decoded.pixels, np.ndarray) else None
        )
    if cause := describe_range_mismatch(value_ranges, settings):
        raise InputError(f"The images are on another scale than the training images: {cause}.")
    return np.stack(pixels)
