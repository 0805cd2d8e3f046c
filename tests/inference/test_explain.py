"""`Run.explain`: occlusion sensitivity maps."""

import numpy as np
import pytest
from flax import nnx

import flaxtune as ft
from tests.helpers.toy_runs import train_toy_model

FIT_HEAD_ONLY = [{"rates": {"head": 0}, "solve": True}]


class MaxPoolClassifier(nnx.Module):
    stages = ("body", "head")

    def __init__(self):
        self.body = nnx.Sequential(lambda x: x.max((1, 2)))
        self.head = nnx.Linear(3, 3, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.head(self.body(x))


@pytest.fixture(scope="module")
def marked_images():
    """Dark images, their labels, and the position of a 2x2 marker whose colour channel is the label."""
    rng = np.random.default_rng(0)
    labels = np.arange(60) % 3
    images = rng.integers(100, size=(60, 20, 40, 3), dtype=np.uint8)
    positions = rng.integers([18, 38], size=(60, 2))
    for image, label, (row, column) in zip(images, labels, positions, strict=True):
        image[row : row + 2, column : column + 2, label] = 255
    return images, labels, positions


@pytest.fixture(scope="module")
def run(tmp_path_factory, marked_images):
    directory = tmp_path_factory.mktemp("run")
    data = marked_images[:2]
    return train_toy_model(directory, MaxPoolClassifier(), data, image_size="20x40", schedule=FIT_HEAD_ONLY)


@pytest.mark.slow
def test_heat_map_peaks_at_the_marker(run, marked_images):
    images, labels, positions = (array[:6] for array in marked_images)
    for explanation, label, position in zip(run.explain(images), labels, positions, strict=True):
        peak = np.unravel_index(explanation.heat.argmax(), (20, 40))
        assert explanation.label == str(label)
        assert (np.abs(peak - position) <= [3, 5]).all()


def test_existing_overlay_is_not_overwritten(run, marked_images, tmp_path):
    images = marked_images[0][:1]
    (first,) = run.explain(images, tmp_path / "maps")
    (second,) = run.explain(images, tmp_path / "maps")
    assert first.file.is_file()
    assert second.file.name == "0-heat-2.png"


def test_inputs_without_occlusion_support_are_rejected(tmp_path):
    features = np.random.default_rng(0).random((30, 4), np.float32)
    model = nnx.Sequential(nnx.Linear(4, 3, rngs=nnx.Rngs(0)))
    run = ft.fine_tune((features, np.arange(30) % 3), model, tmp_path, schedule="full", epochs=1, quiet=True)
    with pytest.raises(ft.InputError, match="explain needs a run on images"):
        run.explain(features)
