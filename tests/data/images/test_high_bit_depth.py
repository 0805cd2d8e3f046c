"""Decoding high-bit-depth images, and fitting their value range."""

import csv
import struct
import zlib
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest

import flaxtune as ft
from flaxtune.data.images.loader import decode_files
from flaxtune.data.settings import Preprocess
from flaxtune.errors import InputError
from tests.helpers.scenes import make_scene
from tests.helpers.toy_runs import StagedToyModel, train_toy_model

RGB_8_BIT = np.asarray(make_scene(0, 12))
RGB_10_BIT = RGB_8_BIT.astype(np.uint16) * 4
PREPROCESS_10_BIT = Preprocess(12, value_range=(0, 1020))
LABELS = [0, 1] * 10


def load_pixels(image, preprocess):
    _, batch = next(decode_files([image], preprocess))
    return batch[0]


def encode_png(rows, width, bit_depth, color_type, *extra_chunks):
    header_chunk = (b"IHDR", struct.pack(">IIBBBBB", width, len(rows), bit_depth, color_type, 0, 0, 0))
    pixel_chunk = (b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in (header_chunk, *extra_chunks, pixel_chunk, (b"IEND", b""))
    )


def encode_rotated_png(values):
    exif = b"MM\0*\0\0\0\x08\0\x01" + struct.pack(">HHIHH", 0x0112, 3, 1, 6, 0) + bytes(4)
    return encode_png(np.rot90(values).astype(">u2"), 12, 16, 2, (b"eXIf", exif))


def make_thermal_images(count=20, offset=7000):
    """Return 16-bit grayscale images with values from `offset` to `offset + 510`."""
    gray_images = [np.asarray(make_scene(seed, 24).convert("L")) for seed in range(count)]
    return [image.astype(np.uint16) * 2 + np.uint16(offset) for image in gray_images]


@pytest.mark.parametrize(
    "encode",
    [
        lambda values: encode_png(values.astype(">u2"), 12, 16, 2),
        lambda values: encode_png(np.dstack([values, np.full((12, 12), 65535)]).astype(">u2"), 12, 16, 6),
        encode_rotated_png,
        lambda values: imagecodecs.tiff_encode(values, photometric="rgb", compression="lzw"),
        lambda values: imagecodecs.tiff_encode(
            np.moveaxis(values, 2, 0).copy(), photometric="rgb", planarconfig="separate"
        ),
        lambda values: imagecodecs.jpeg2k_encode(values, reversible=True, resolutions=2),
        lambda values: b"P6 12 12 65535\n" + values.astype(">u2").tobytes(),
    ],
    ids=["PNG", "PNG with alpha", "rotated PNG", "TIFF", "planar TIFF", "JPEG 2000", "PPM"],
)
def test_16_bit_color_keeps_its_low_byte(encode):
    np.testing.assert_array_equal(load_pixels(bytes(encode(RGB_10_BIT)), PREPROCESS_10_BIT), RGB_8_BIT)


def test_transparent_color_of_a_16_bit_png_becomes_white():
    transparency_chunk = (b"tRNS", RGB_10_BIT[3, 4].astype(">u2").tobytes())
    content = encode_png(RGB_10_BIT.astype(">u2"), 12, 16, 2, transparency_chunk)
    assert load_pixels(content, PREPROCESS_10_BIT)[3, 4].tolist() == [255] * 3


def test_transparent_level_of_a_4_bit_png_becomes_white():
    content = encode_png(np.full((2, 1), 0x15, np.uint8), 2, 4, 0, (b"tRNS", b"\0\x05"))
    assert load_pixels(content, Preprocess(2))[0, :, 0].tolist() == [17, 255]


@pytest.mark.parametrize(
    ("image_count", "region", "value"),
    [(1, np.s_[5, 5], 65535), (20, np.s_[5, 5], 65535), (20, np.s_[:, 7], 0), (1, np.s_[:9, :9], 65535)],
    ids=["hot pixel", "hot pixel in every image", "dead column", "glare in one image"],
)
def test_outlier_pixels_do_not_change_the_value_range(load_dataset, image_count, region, value):
    def fit_range(train_images):
        data = {"train": (train_images, LABELS), "val": (make_thermal_images(22)[20:], [0, 1])}
        return load_dataset(data).preprocess.value_range

    images = make_thermal_images()
    for image in images[:image_count]:
        image[region] = value
    np.testing.assert_allclose(fit_range(images), fit_range(make_thermal_images()), atol=30)


@pytest.mark.parametrize(("train_divisor", "other_divisor"), [(255, 1), (1, 255)])
def test_floats_are_accepted_only_on_the_training_scale(load_dataset, train_divisor, other_divisor):
    images = np.stack([np.asarray(make_scene(seed, 12)) for seed in range(20)])
    preprocess = load_dataset((images / train_divisor, LABELS)).preprocess
    expected = load_pixels(images[0], preprocess)
    np.testing.assert_array_equal(load_pixels(images[0] / train_divisor, preprocess), expected)
    with pytest.raises(InputError, match="another scale"):
        load_pixels(images[0] / other_divisor, preprocess)


@pytest.mark.parametrize(
    "image",
    [RGB_8_BIT, make_thermal_images(1, offset=100)[0], make_thermal_images(1, offset=9000)[0]],
    ids=["8-bit", "darker", "brighter"],
)
def test_image_outside_the_fitted_range_is_rejected(load_dataset, image):
    preprocess = load_dataset((make_thermal_images(), LABELS)).preprocess
    with pytest.raises(InputError, match="another scale"):
        load_pixels(image, preprocess)


def test_10_bit_image_needs_a_value_range():
    with pytest.raises(InputError, match="does not fit 0 to 65535"):
        load_pixels(RGB_10_BIT, Preprocess(12))


def test_image_of_a_dark_class_is_accepted_alone(load_dataset):
    images = [
        image // 100 if index % 2 else image * 4 for index, image in enumerate(make_thermal_images(offset=0))
    ]
    preprocess = load_dataset((images, LABELS)).preprocess
    assert load_pixels(images[1], preprocess).max() < 3


def test_parent_value_range_is_reused_only_if_it_overlaps(load_dataset):
    parent_preprocess = load_dataset((make_thermal_images(), LABELS)).preprocess

    def fit_range(offset):
        images = make_thermal_images(40, offset)[20:]
        return load_dataset((images, LABELS), parent_preprocess=parent_preprocess).preprocess.value_range

    assert fit_range(7010) == parent_preprocess.value_range
    np.testing.assert_allclose(fit_range(20000), np.add(parent_preprocess.value_range, 13000), atol=50)


def test_format_1_preprocessing_reads_only_the_upper_byte():
    content = encode_png((RGB_8_BIT.astype(np.uint16) * 256 + 255).astype(">u2"), 12, 16, 2)
    preprocess = replace(Preprocess(12, value_range=(0, 1023)), full_color_depth=False)
    np.testing.assert_array_equal(load_pixels(content, preprocess), RGB_8_BIT)


@pytest.mark.slow
def test_run_stores_its_value_range_and_predicts_with_it(tmp_path):
    images = make_thermal_images()
    train_toy_model(
        tmp_path, StagedToyModel(2), (images, LABELS), schedule=[{"rates": {"head": 0}, "solve": True}]
    )
    run = ft.load(tmp_path, StagedToyModel(2))
    low, high = run.model_spec.inputs.preprocess.value_range
    assert 7000 <= low < high <= 7510
    with open(tmp_path / "predictions.csv", newline="") as stream:
        rows = list(csv.DictReader(stream))
    assert rows
    actual = [run.probabilities([images[int(row["image"])]])[0, 1] for row in rows]
    assert actual == pytest.approx([float(row["p_1"]) for row in rows], abs=1e-4)
