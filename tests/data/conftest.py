import zlib

import numpy as np
import pytest
from PIL import Image

from flaxtune.data.dataset import fit_dataset_value_range, load
from flaxtune.data.images.loader import scan_images
from flaxtune.data.row_cache import Allowance
from flaxtune.data.settings import Budget, Preprocess, Splitting
from flaxtune.data.sources import open_source
from flaxtune.data.splitting.split import split_examples


@pytest.fixture(autouse=True)
def isolate_cache_directory(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def write_images(tmp_path):
    """A function that writes an 8 x 8 PNG of noise at each relative path, and returns `tmp_path`.

    The noise is seeded by the path, or by `like` to duplicate the image of that path.
    """

    def write_noise_images(*names, like=None):
        for name in names:
            rng = np.random.default_rng(zlib.crc32((like or name).encode()))
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(tmp_path / name, "PNG")
        return tmp_path

    return write_noise_images


@pytest.fixture
def pets_directory(write_images):
    """A directory with 12 images in each of the class subdirectories cat/ and dog/."""
    names = [f"pets/{label}/{index}.png" for label in ("cat", "dog") for index in range(12)]
    return write_images(*names) / "pets"


@pytest.fixture
def load_dataset():
    """A function that loads images at 8 x 8 pixels. Its extra keywords are fields of `Splitting`."""

    def load_images(
        data, reading=None, budget=None, parent_splits_file=None, parent_preprocess=None, **splitting
    ):
        source = open_source(data, reading)
        allowance = Allowance(budget or Budget())
        if parent_preprocess:
            scan = scan_images(source.examples, Preprocess(8), allowance, len(source.examples))
            return fit_dataset_value_range(split_examples(source, scan, Splitting()), parent_preprocess)
        parent_splits_files = [parent_splits_file] if parent_splits_file else []
        return load(source, Preprocess(8), Splitting(**splitting), allowance, None, parent_splits_files)

    return load_images


@pytest.fixture
def get_splits_by_name():
    """A function that maps the name of each example of a dataset to its split, unless it is excluded."""
    return lambda dataset: {
        dataset.names[index]: split for split, indices in dataset.splits.items() for index in indices
    }
