"""Decoding an image file or array as an image viewer displays it, and resizing it for a model.

Exports bundle this code as preprocess.py, so it and its imports may depend only on NumPy, Pillow and codecs.
"""

import io
import math
import os
import struct
import threading
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, UnidentifiedImageError

from flaxtune.data.images.high_bit_depth import decode_high_bit_depth
from flaxtune.data.images.value_range import (
    STANDARD_WHITE_LEVELS,
    ValueRange,
    get_dtype_range,
    quantize_to_uint8,
)
from flaxtune.data.settings import Preprocess, Size, get_height_width
from flaxtune.errors import InputError

MAX_PIXELS = 500_000_000  # pixel-shift cameras reach 406 million
MAX_ASPECT_RATIO = 1000
MIN_DRAFT_PIXELS = 1_000_000  # a JPEG of at least this size may be decoded at reduced resolution
# Formats such as EPS are excluded, because Pillow decodes them with an external program.
_ALLOWED_FORMATS = ("PNG", "GIF", "BMP", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")
_RESAMPLING_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
_PIXEL_LIMIT_LOCK = threading.Lock()  # guards Image.MAX_IMAGE_PIXELS
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_EXIF_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

ImageContent = bytes | np.ndarray  # the bytes of an image file, or an array of pixels


class DecodedImage(NamedTuple):
    """An image with its EXIF orientation applied.

    Attributes:
        pixels: an opaque 8-bit Pillow image, or a high-bit-depth array that still needs a value range.
        size: the width and height at full resolution, even if the image was decoded at a lower one.
        alpha: the 8-bit alpha channel of a high-bit-depth array, if it has one.
    """

    pixels: Image.Image | np.ndarray
    size: tuple[int, int]
    alpha: np.ndarray | None = None


def read_image(image: Any) -> ImageContent:
    """Return the content of `image`: a path, a file's bytes, a Pillow image or an array-like."""
    if isinstance(image, str | os.PathLike):
        with open(image, "rb", buffering=0) as file:
            return file.readall()
    if isinstance(image, bytes):
        return image
    return np.ascontiguousarray(_load_pillow_image(image).pixels if isinstance(image, Image.Image) else image)


def decode_image(content: ImageContent, preprocess: Preprocess) -> DecodedImage:
    """Decode `content`. A large JPEG is reduced, to no less than twice the size that `preprocess` needs."""
    if isinstance(content, np.ndarray):
        return _decode_array(content)
    image = _open_image(content)
    full_size = image.size
    if isinstance(image, JpegImagePlugin.JpegImageFile):
        if math.prod(full_size) >= MIN_DRAFT_PIXELS:
            width, height = _compute_resized_size(full_size, preprocess)
            image.draft(None, (2 * width, 2 * height))
    elif preprocess.full_color_depth and (values := decode_high_bit_depth(content, image)) is not None:
        return _decode_channels_last(_apply_orientation(values, _read_orientation(image)))
    return _load_pillow_image(image, full_size)


def convert_to_8_bit(decoded: DecodedImage, value_range: ValueRange | None) -> Image.Image:
    """Return an opaque 8-bit grayscale or RGB image. `value_range` defaults to the range of the dtype."""
    if not isinstance(decoded.pixels, np.ndarray):
        return decoded.pixels
    image = Image.fromarray(quantize_to_uint8(decoded.pixels, value_range or get_dtype_range(decoded.pixels)))
    if decoded.alpha is not None:
        image.putalpha(Image.fromarray(decoded.alpha))
    return _remove_transparency(image)


def resize_image(decoded: DecodedImage, preprocess: Preprocess) -> Image.Image:
    """Return the 8-bit image, resized for the center crop."""
    image = convert_to_8_bit(decoded, preprocess.value_range)
    size = _compute_resized_size(decoded.size, preprocess)
    return image if image.size == size else image.resize(size, _RESAMPLING_FILTERS[preprocess.interpolation])


def crop_center(image: Image.Image, size: Size) -> np.ndarray:
    """Return the center crop of a resized image, as a uint8 array of shape [height, width, 3]."""
    height, width = get_height_width(size)
    left = round((image.width - width) / 2)
    top = round((image.height - height) / 2)
    pixels = np.frombuffer(to_rgb_bytes(image), np.uint8).reshape(image.height, image.width, 3)
    return pixels[top : top + height, left : left + width]


def to_rgb_bytes(image: Image.Image) -> bytes:
    """Return the pixels of `image` as interleaved 8-bit RGB, in row-major order."""
    return (image if image.mode == "RGB" else image.convert("RGB")).tobytes()


def _open_image(data: bytes) -> Image.Image:
    """Open the bytes of an image file, and check its dimensions before any pixel is decoded."""
    # Always a file object: given a path, Pillow maps some rotated TIFFs with width and height swapped.
    file = io.BytesIO(data)
    if data.startswith(b"\xff\xd8\xff"):
        image = _open_jpeg(file)
    elif data[4:8] == b"ftyp" and data[8:12] in _HEIF_BRANDS and b"avif" not in data[12:32]:
        return _open_heif(file)
    else:
        try:
            with _PIXEL_LIMIT_LOCK:
                image = Image.open(file, formats=_ALLOWED_FORMATS)
        except UnidentifiedImageError:
            raise InputError("it is not an image in a known format" if data else "it is empty") from None
    _check_size(*image.size)
    return image


def _open_jpeg(file: io.BytesIO) -> Image.Image:
    """Open a JPEG without Pillow's process-wide pixel limit, which a 200-megapixel phone photo exceeds."""
    with _PIXEL_LIMIT_LOCK:
        original_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None
        try:
            return JpegImagePlugin.JpegImageFile(file)
        finally:
            Image.MAX_IMAGE_PIXELS = original_limit


def _open_heif(file: io.BytesIO) -> Image.Image:
    try:
        import pillow_heif  # imported by name, so that an exported preprocess.py shows the dependency
    except ImportError:
        raise InputError(
            "HEIC needs the `heic` extra, which installs pillow-heif. In flaxtune's source directory, run: "
            "pip install '.[heic]'"
        ) from None
    heif_file = pillow_heif.open_heif(file)
    _check_size(*heif_file.size)
    return heif_file.to_pillow()


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"its {width} x {height} pixels exceed the limit of {MAX_PIXELS:,}")
    if not 0 < max(width, height) <= MAX_ASPECT_RATIO * min(width, height):
        raise InputError(
            f"its {width} x {height} pixels exceed the aspect ratio limit of {MAX_ASPECT_RATIO} to 1"
        )


def _load_pillow_image(image: Image.Image, full_size: tuple[int, int] | None = None) -> DecodedImage:
    """Load the pixels of `image`, apply its EXIF orientation, and make transparent pixels white."""
    image.load()
    width, height = full_size or image.size
    orientation = _read_orientation(image)  # `load` has already applied the orientation of a TIFF
    if orientation in _EXIF_TRANSPOSITIONS:
        image = image.transpose(_EXIF_TRANSPOSITIONS[orientation])
    size = (height, width) if orientation in (5, 6, 7, 8) else (width, height)
    if not image.mode.startswith(("I", "F")):
        return DecodedImage(_remove_transparency(image), size)
    values = np.asarray(image)
    if "transparency" in image.info:
        values = np.where(values == image.info["transparency"], values.dtype.type(65535), values)
    return DecodedImage(values, size)


def _read_orientation(image: Image.Image) -> int:
    with suppress(SyntaxError, struct.error):  # image viewers ignore corrupt EXIF data too
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    return 1


def _apply_orientation(values: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF orientation to an array of shape [height, width, channels]."""
    if orientation not in _EXIF_TRANSPOSITIONS:
        return values
    transposition = _EXIF_TRANSPOSITIONS[orientation]
    channels = [Image.fromarray(channel) for channel in np.moveaxis(values, 2, 0)]
    return np.stack([np.asarray(channel.transpose(transposition)) for channel in channels], axis=2)


def _remove_transparency(image: Image.Image) -> Image.Image:
    """Return `image` as grayscale or RGB, composited over a white background."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _decode_array(array: np.ndarray) -> DecodedImage:
    """Decode an array of pixels with its channel axis first, last or absent."""
    if array.ndim == 3 and array.shape[0] <= 4 < array.shape[2]:
        array = np.moveaxis(array, 0, 2)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)) or array.dtype.kind not in "buif":
        raise InputError(f"it is {array.dtype} {array.shape}, not a numeric image with 1, 3 or 4 channels")
    return _decode_channels_last(array)


def _decode_channels_last(array: np.ndarray) -> DecodedImage:
    """Decode a grayscale or RGB array, with or without an alpha channel."""
    height, width = array.shape[:2]
    _check_size(width, height)
    if array.dtype in (np.uint8, np.bool_):
        return DecodedImage(_remove_transparency(Image.fromarray(array)), (width, height))
    if array.shape[2:] not in ((2,), (4,)):
        return DecodedImage(array, (width, height))
    alpha = array[..., -1]
    opaque_level = next((level for level in STANDARD_WHITE_LEVELS if alpha.max() <= level), alpha.max())
    colors = array[..., :3] if array.shape[2] == 4 else array[..., 0]
    return DecodedImage(colors, (width, height), quantize_to_uint8(alpha, (0, opaque_level)))


def _compute_resized_size(size: tuple[int, int], preprocess: Preprocess) -> tuple[int, int]:
    """Return the width and height before the center crop, rounded as torchvision rounds them."""
    crop_height, crop_width = get_height_width(preprocess.size)
    height = math.floor(crop_height / preprocess.crop_pct)
    width = math.floor(crop_width / preprocess.crop_pct)
    if preprocess.crop_mode == "squash":
        return width, height
    if width == height:
        return width * size[0] // min(size), height * size[1] // min(size)
    downscale_factor = min(size[0] / width, size[1] / height)
    return round(size[0] / downscale_factor), round(size[1] / downscale_factor)
