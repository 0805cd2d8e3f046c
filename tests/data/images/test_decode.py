import io
import struct
import sys

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageFilter, ImageOps, PngImagePlugin

from flaxtune.data.images import decode
from flaxtune.data.images.loader import decode_files
from flaxtune.data.settings import Preprocess
from flaxtune.errors import InputError

NOISE = np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)
GRAY = NOISE[..., 0]
# The pixels that a camera stores for each EXIF orientation, as a function of the upright image.
STORED_PIXELS = {
    1: lambda pixels: pixels,
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: np.rot90(pixels),
    7: lambda pixels: pixels[::-1, ::-1].swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


def encode_image(image, image_format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, image_format, **options)
    return file.getvalue()


def load_pixels(image, size=12, **settings):
    _, batch = next(decode_files([image], Preprocess(size, **settings)))
    return batch[0]


def convert_to_rgb(gray):
    return np.stack([gray] * 3, axis=-1)


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def make_smooth_image(width, height):
    return Image.fromarray(NOISE).resize((width, height), Image.Resampling.BICUBIC)


def encode_jpeg_with_header_size(width, height):
    """Return a small JPEG whose header declares `width` and `height`."""
    content = encode_image(NOISE, "JPEG")
    offset = content.index(b"\xff\xc0") + 5
    return content[:offset] + struct.pack(">HH", height, width) + content[offset + 4 :]


def encode_heic(image):
    file = io.BytesIO()
    pillow_heif.from_pillow(image).save(file, quality=95, chroma=444)
    return file.getvalue()


def compute_mean_error(actual, expected):
    return np.abs(actual.astype(int) - expected).mean()


@pytest.mark.parametrize("orientation", STORED_PIXELS)
@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_exif_orientation_is_applied_to_grayscale_files(tmp_path, orientation, image_format):
    path = tmp_path / "image"
    path.write_bytes(
        encode_image(STORED_PIXELS[orientation](GRAY[:6]), image_format, exif=make_exif(orientation))
    )
    np.testing.assert_array_equal(load_pixels(path, 6, crop_mode="center"), convert_to_rgb(GRAY[:6, 3:9]))


@pytest.mark.parametrize("orientation", STORED_PIXELS)
def test_exif_orientation_is_applied_to_jpegs(orientation):
    upright = np.asarray(make_smooth_image(96, 64))
    stored = STORED_PIXELS[orientation](upright)
    content = encode_image(stored, "JPEG", exif=make_exif(orientation), quality=98, subsampling=0)
    assert compute_mean_error(load_pixels(content, 64, crop_mode="center"), upright[:, 16:80]) < 2


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("exif", [b"Exif\0\0garbage here", b"Exif\0\0II*\0\xff\xff\0\0", b"Exif\0\0MM\0*"])
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_corrupt_exif_is_ignored(image_format, exif):
    actual = load_pixels(encode_image(NOISE, image_format, exif=exif, dpi=(72, 72)))
    np.testing.assert_array_equal(actual, load_pixels(encode_image(NOISE, image_format)))


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "BMP", "PPM", "WEBP", "JPEG2000"])
def test_lossless_formats_decode_exactly(image_format):
    np.testing.assert_array_equal(load_pixels(encode_image(NOISE, image_format, lossless=True)), NOISE)


@pytest.mark.parametrize("image_format", ["AVIF", "GIF"])
def test_lossy_formats_decode_approximately(image_format):
    image = make_smooth_image(64, 64).convert("L")
    actual = load_pixels(encode_image(image, image_format, quality=95), 64)
    assert compute_mean_error(actual, convert_to_rgb(image)) < 2


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_16_bit_values_are_scaled_not_clipped(image_format):
    content = encode_image(GRAY.astype(np.uint16) * 257, image_format)
    np.testing.assert_array_equal(load_pixels(content), convert_to_rgb(GRAY))


def test_floats_default_to_the_unit_range():
    content = encode_image(GRAY / np.float32(255), "TIFF")
    np.testing.assert_array_equal(load_pixels(content), convert_to_rgb(GRAY))


def test_floats_outside_the_unit_range_need_a_value_range():
    content = encode_image(GRAY / np.float32(5) + 273, "TIFF")  # temperatures in kelvins
    np.testing.assert_array_equal(load_pixels(content, value_range=(273, 324)), convert_to_rgb(GRAY))
    with pytest.raises(InputError, match="value_range"):
        load_pixels(content)


def test_alpha_is_composited_over_white():
    alpha = NOISE[..., 1:2]
    expected = NOISE * (alpha / 255) + 255 - alpha
    np.testing.assert_allclose(
        load_pixels(encode_image(np.concatenate([NOISE, alpha], axis=2))), expected, atol=1
    )


def test_transparent_palette_entry_becomes_white():
    image = Image.fromarray(GRAY % 2)
    image.putpalette([255, 0, 0, 0, 0, 255])
    expected = np.where(GRAY[..., None] % 2, [0, 0, 255], 255)
    np.testing.assert_array_equal(load_pixels(encode_image(image, transparency=0)), expected)


def test_cmyk_is_converted_to_rgb():
    content = encode_image(Image.new("CMYK", (12, 12), (0, 255, 255, 0)), "JPEG")
    np.testing.assert_allclose(load_pixels(content), np.broadcast_to([255, 0, 0], (12, 12, 3)), atol=2)


@pytest.mark.parametrize(
    "image",
    [NOISE, NOISE.transpose(2, 0, 1), NOISE / 255, NOISE.astype(int), Image.fromarray(NOISE)],
    ids=["channels last", "channels first", "float", "int64", "Pillow"],
)
def test_in_memory_images_decode_in_any_layout_and_dtype(image):
    np.testing.assert_array_equal(load_pixels(image), NOISE)


def test_single_channel_array_is_grayscale():
    np.testing.assert_array_equal(load_pixels(GRAY[..., None]), convert_to_rgb(GRAY))


def test_array_with_an_unsupported_channel_count_is_rejected():
    with pytest.raises(InputError, match=r"\(12, 12, 7\)"):
        load_pixels(np.zeros((12, 12, 7)))


def test_heic_decodes_approximately():
    image = make_smooth_image(64, 64)
    assert compute_mean_error(load_pixels(encode_heic(image), 64), image) < 4


def test_heic_error_names_the_missing_extra(monkeypatch):
    content = encode_heic(make_smooth_image(64, 64))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match=r"\[heic\]"):
        load_pixels(content)


def test_200_megapixel_jpeg_opens_without_changing_the_pillow_limit():
    original_limit = Image.MAX_IMAGE_PIXELS
    assert decode._open_image(encode_jpeg_with_header_size(16320, 12240)).size == (16320, 12240)
    assert original_limit == Image.MAX_IMAGE_PIXELS


def test_pixel_limit_is_checked_before_decoding():
    with pytest.raises(InputError, match=r"30000 x 30000 pixels exceed the limit"):
        load_pixels(encode_jpeg_with_header_size(30000, 30000))


def test_aspect_ratio_limit_is_checked_before_decoding():
    with pytest.raises(InputError, match="1000 to 1"):
        load_pixels(encode_jpeg_with_header_size(60000, 1), crop_mode="center")


def test_png_decompression_bomb_is_rejected():
    file = io.BytesIO()
    file.write(b"\x89PNG\r\n\x1a\n")
    PngImagePlugin.putchunk(file, b"IHDR", struct.pack(">IIBBBBB", 50000, 50000, 8, 0, 0, 0, 0))
    PngImagePlugin.putchunk(file, b"IDAT", b"")
    with pytest.raises(InputError, match="limit"):
        load_pixels(file.getvalue())


@pytest.mark.parametrize("crop_mode", ["center", "squash"])
def test_large_jpeg_is_reduced_to_at_least_twice_the_target_size(crop_mode):
    content = encode_image(make_smooth_image(1603, 1201), "JPEG", exif=make_exif(6))
    assert 200 <= min(decode.decode_image(content, Preprocess(100, crop_mode=crop_mode)).pixels.size) < 400
    full_image = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    expected = load_pixels(full_image, 100, crop_mode=crop_mode)
    assert compute_mean_error(load_pixels(content, 100, crop_mode=crop_mode), expected) < 2


@pytest.mark.parametrize("crop_mode", ["center", "squash"])
def test_small_jpeg_is_decoded_at_full_resolution(crop_mode):
    content = encode_image(make_smooth_image(900, 900), "JPEG")
    assert decode.decode_image(content, Preprocess(100, crop_mode=crop_mode)).pixels.size == (900, 900)


@pytest.mark.parametrize(
    ("size", "preprocess", "resized_size", "crop_offset"),
    [
        ((500, 375), Preprocess(224, "bilinear", "center", 0.875), (341, 256), (58, 16)),
        ((333, 500), Preprocess(224, "bicubic", "center", 0.95), (235, 352), (6, 64)),
        ((24, 40), Preprocess(64, "bicubic", "squash", 0.9), (71, 71), (4, 4)),
    ],
)
def test_resize_and_crop_have_the_expected_geometry(size, preprocess, resized_size, crop_offset):
    image = make_smooth_image(*size).filter(ImageFilter.EDGE_ENHANCE_MORE)
    left, top = crop_offset
    resized = image.resize(resized_size, Image.Resampling[preprocess.interpolation.upper()])
    expected = resized.crop((left, top, left + preprocess.size, top + preprocess.size))
    _, batch = next(decode_files([encode_image(image)], preprocess))
    np.testing.assert_array_equal(batch[0], expected)


@pytest.mark.slow
def test_resize_and_crop_match_timm():
    import timm  # imports PyTorch, which would slow down test collection

    rng = np.random.default_rng(0)
    for _ in range(200):
        content = encode_image(rng.integers(0, 256, (*rng.integers(9, 400, 2), 3), np.uint8), "JPEG")
        size = int(rng.choice([33, 64, 224]))
        settings = {
            "interpolation": str(rng.choice(["bilinear", "bicubic"])),
            "crop_mode": str(rng.choice(["center", "squash"])),
            "crop_pct": float(rng.choice([0.875, 0.9, 0.95, 1.0])),
        }
        transform = timm.data.create_transform((3, size, size), normalize=False, **settings)
        expected = transform(Image.open(io.BytesIO(content))).permute(1, 2, 0).numpy()
        np.testing.assert_array_equal(load_pixels(content, size, **settings), expected)
