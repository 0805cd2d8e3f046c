"""The preprocess.py of an export prepares raw inputs exactly as the run does."""

import ast
import io
import runpy
import sys

import imagecodecs
import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import flaxtune as ft
from flaxtune.data.images.loader import decode_files
from flaxtune.data.settings import Preprocess, get_height_width
from flaxtune.export.preprocessing import create_timm_script, generate_script
from flaxtune.inputs.image import Images, load_images
from flaxtune.inputs.text import Texts
from tests.helpers.tiny_models import WORDS, write_tiny_bert, write_tiny_vit
from tests.helpers.toy_runs import StagedToyModel, make_image_arrays, train_toy_model

HEAD_ONLY = {"schedule": [{"rates": {"head": 0}, "solve": True}], "quiet": True}


def make_image(width=53, height=38):
    pixels = np.random.default_rng(0).integers(256, size=(5, 5, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((width, height))


def encode_image(image, image_format, **options):
    stream = io.BytesIO()
    image.save(stream, image_format, **options)
    return stream.getvalue()


def make_exif(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


def write_onnx_script(directory, preprocess):
    (directory / "preprocess.py").write_bytes(generate_script(Images(preprocess).create_onnx_script()))


def load_preprocess(directory):
    return runpy.run_path(str(directory / "preprocess.py"))["preprocess"]


def run_export(directory, inputs):
    session = onnxruntime.InferenceSession(directory / "model.onnx")
    return session.run(None, load_preprocess(directory)(inputs))[0]


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    """Files that `Image.open(path).convert("RGB")` decodes differently from the run, and ordinary ones."""
    source_image = make_image()
    transparent = source_image.copy()
    transparent.putalpha(source_image.convert("L"))
    high_bit_depth = np.asarray(source_image).astype(np.uint16) * 257
    contents = {
        f"exif{code}.jpg": encode_image(source_image, "JPEG", exif=make_exif(code)) for code in range(1, 9)
    }
    contents |= {
        "large.jpg": encode_image(make_image(1300, 900), "JPEG"),
        "cmyk.jpg": encode_image(source_image.convert("CMYK"), "JPEG"),
        "alpha.png": encode_image(transparent, "PNG"),
        "palette.gif": encode_image(source_image.quantize(8), "GIF", transparency=0),
        "grey.png": encode_image(source_image.convert("L"), "PNG"),
        "grey16.png": encode_image(Image.fromarray(high_bit_depth[..., 0]), "PNG"),
        "colour16.png": imagecodecs.png_encode(high_bit_depth),
    }
    directory = tmp_path_factory.mktemp("images")
    for name, content in contents.items():
        (directory / name).write_bytes(content)
    return [directory / name for name in contents]


@pytest.fixture(scope="module")
def vit_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("vit_run")
    model = write_tiny_vit(directory / "vit")
    return ft.fine_tune(
        make_image_arrays(30, size=16), model, directory / "run", image_size=16, crop_pct=0.7, **HEAD_ONLY
    )


@pytest.mark.parametrize(
    "preprocess",
    [
        Preprocess(32, "bilinear", "squash", 0.7),
        Preprocess((24, 33), "bicubic", "center", 0.875),
        Preprocess(16, value_range=(1000, 50000), peak_range=(40000, 60000)),
        Preprocess(16, full_color_depth=False),
    ],
)
def test_script_reproduces_the_runs_pixels(preprocess, image_paths, tmp_path):
    write_onnx_script(tmp_path, preprocess)
    ((_, expected),) = decode_files(image_paths, preprocess)
    preprocess_images = load_preprocess(tmp_path)
    np.testing.assert_array_equal(preprocess_images(image_paths)["images"], expected)
    rotated_path = image_paths[5]
    for image in (
        rotated_path,
        str(rotated_path),
        rotated_path.read_bytes(),
        Image.open(io.BytesIO(rotated_path.read_bytes())),
    ):
        np.testing.assert_array_equal(preprocess_images(image)["images"], expected[5:6])


def test_script_rejects_images_with_another_value_range(tmp_path):
    preprocess = Preprocess(16, value_range=(0, 1000), accepts_8_bit=False)
    write_onnx_script(tmp_path, preprocess)
    with pytest.raises(ValueError, match="trained on no 8-bit image"):
        load_preprocess(tmp_path)([make_image()])


def test_scripts_import_only_the_documented_packages():
    def list_packages(script):
        nodes = list(ast.walk(ast.parse(script, feature_version=(3, 12))))
        modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        return {module.split(".")[0] for module in modules} - sys.stdlib_module_names

    image_script = generate_script(create_timm_script(Preprocess(8), (0, 0, 0), (1, 1, 1)))
    assert list_packages(image_script) == {"numpy", "PIL", "imagecodecs", "pillow_heif"}
    assert list_packages(generate_script(Texts().create_onnx_script())) == {"numpy", "tokenizers"}


def test_resizing_and_cropping_equal_timms_transform():
    import timm.data

    sides = st.integers(8, 90)

    @settings(max_examples=200, derandomize=True, deadline=None)
    @given(
        st.tuples(sides, sides),
        sides | st.tuples(sides, sides),
        st.sampled_from(["bilinear", "bicubic"]),
        st.sampled_from(["squash", "center"]),
        st.sampled_from([0.7, 0.875, 0.9, 0.95, 1.0]),
    )
    def check_pixels(source_size, size, interpolation, crop_mode, crop_pct):
        source_image = make_image(*source_size)
        options = {"interpolation": interpolation, "crop_mode": crop_mode, "crop_pct": crop_pct}
        transform = timm.data.create_transform((3, *get_height_width(size)), normalize=False, **options)
        actual = load_images(source_image, Preprocess(size, **options))[0]
        np.testing.assert_array_equal(actual, transform(source_image).permute(1, 2, 0))

    check_pixels()


@pytest.mark.slow
def test_onnx_export_agrees_with_the_run_on_raw_files(vit_run, image_paths, tmp_path):
    vit_run.export(tmp_path, "onnx")
    expected = vit_run.probabilities(image_paths)
    assert np.ptp(expected, axis=0).max() > 0.01
    np.testing.assert_allclose(run_export(tmp_path, image_paths), expected, atol=1e-4)


def test_timm_export_agrees_with_the_run_on_raw_files(vit_run, image_paths, tmp_path):
    import timm
    import torch

    assert vit_run.export(tmp_path) == "timm"
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    actual = model(torch.from_numpy(load_preprocess(tmp_path)(image_paths))).softmax(-1).detach()
    np.testing.assert_allclose(actual, vit_run.probabilities(image_paths), atol=1e-4)


@pytest.mark.slow
def test_onnx_export_agrees_with_the_run_on_raw_texts(tmp_path):
    texts = [f"{first} {second}" for first in WORDS[:3] for second in WORDS[3:]]
    labels = [text.split()[0] for text in texts]
    run = ft.fine_tune((texts, labels), write_tiny_bert(tmp_path / "bert"), tmp_path / "run", **HEAD_ONLY)
    run.export(tmp_path / "export", "onnx")
    raw_texts = [f" \t{texts[0]}\r\n", WORDS[1], " ".join(texts)]
    actual = run_export(tmp_path / "export", raw_texts)
    np.testing.assert_allclose(actual, run.probabilities(raw_texts), atol=1e-4)
    with pytest.raises(ValueError, match=r"texts\[1\]"):
        load_preprocess(tmp_path / "export")(["red", " "])


@pytest.mark.slow
def test_custom_module_is_exported_as_onnx_by_default(tmp_path):
    run = train_toy_model(tmp_path / "run", StagedToyModel(3), make_image_arrays(30), **HEAD_ONLY)
    assert run.export(tmp_path / "export") == "onnx"
    images = make_image_arrays(4, seed=1)[0]
    np.testing.assert_allclose(run_export(tmp_path / "export", images), run.probabilities(images), atol=1e-4)


@pytest.mark.slow
def test_high_bit_depth_run_is_exported_as_onnx_by_default(tmp_path):
    images, labels = make_image_arrays(30, size=16)
    images = images.astype(np.uint16) * 16
    run = ft.fine_tune(
        (images, labels), write_tiny_vit(tmp_path / "vit"), tmp_path / "run", image_size=16, **HEAD_ONLY
    )
    assert run.export(tmp_path / "export") == "onnx"
    np.testing.assert_allclose(run_export(tmp_path / "export", images), run.probabilities(images), atol=1e-4)


def test_existing_script_is_not_overwritten(vit_run, tmp_path):
    (tmp_path / "preprocess.py").write_text("# custom")
    with pytest.raises(ft.InputError, match=r"already has preprocess\.py"):
        vit_run.export(tmp_path)


def test_url_is_not_used_as_a_local_path(vit_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, card = ft.load_pretrained(vit_run.folder.parent / "vit")
    for call in (
        ft.load,
        vit_run.export,
        lambda url: vit_run.explain(make_image(), url),
        lambda url: ft.write_timm(model, card, list("abcde"), url),
    ):
        with pytest.raises(ft.InputError, match="is a URL"):
            call("gs://bucket/x")
    assert not list(tmp_path.iterdir())
