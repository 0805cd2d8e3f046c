"""A toy model, toy data, and helpers that train them and inspect the results."""

import contextlib
import csv
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from flax import nnx
from PIL import Image

import flaxtune as ft
from flaxtune.execution.staged_model import split_module
from flaxtune.storage.checkpoints import Checkpoints
from flaxtune.training.train_step import TrainStep

ROOT = Path(__file__).parents[2]
STORED_RUNS_DIRECTORY = ROOT / "tests/storage"
SIZE = 4
PHASES = [
    {"rates": {"head": 0}, "solve": True},
    {"rates": {"head": 0.01, "middle": 0.01}, "epochs": 2, "curve": "warmup_linear", "relative": True},
    {"rates": {"head": 0.003, "middle": 0.003, "first": 0.001}, "epochs": 2},
]


class ToyBlock(nnx.Module):
    def __init__(self, in_features, out_features, dropout, rngs):
        self.linear = nnx.Linear(in_features, out_features, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(out_features, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, x):
        return self.dropout(nnx.tanh(self.norm(self.linear(x.reshape(x.shape[0], -1)))))


class ToyModel(nnx.Module):
    def __init__(self, classes=3, dropout=0.0, seed=0):
        rngs = nnx.Rngs(seed)
        self.first = ToyBlock(SIZE * SIZE * 3, 12, 0.0, rngs)
        self.middle = ToyBlock(12, 8, dropout, rngs)
        self.head = nnx.Linear(8, classes, rngs=rngs)

    def __call__(self, x):
        return self.head(self.middle(self.first(x)))


class StagedToyModel(ToyModel):
    stages = ("first", "middle", "head")


def make_image_arrays(count, seed=0, size=SIZE, classes=3):
    """Return noise images and labels. Each class is slightly brighter in one color channel."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    images = rng.integers(0, 180, (count, size, size, 3)) + 40 * np.eye(3, dtype=int)[labels % 3, None, None]
    return images.astype(np.uint8), labels


def make_toy_data():
    return {
        "train": make_image_arrays(43),
        "val": make_image_arrays(13, seed=1),
        "test": make_image_arrays(11, seed=2),
    }


def train_toy_model(out, model=None, data=None, run=ft.fine_tune, **settings):
    defaults = {"image_size": SIZE, "batch_size": 8, "schedule": PHASES, "quiet": True}
    return run(data or make_toy_data(), model=model or StagedToyModel(), out=out, **defaults | settings)


def raise_keyboard_interrupt(record):
    """Interrupt a run, as its `on_epoch` or `on_step` callback."""
    raise KeyboardInterrupt


def write_photos(
    directory, classes=("red", "green", "blue"), counts=(("train", 36), ("val", 9), ("test", 9))
):
    """Write 32 px images as split/class/index.png. `counts` has the name and image count of each split."""
    for seed, (split, count) in enumerate(counts):
        images, labels = make_image_arrays(count, seed, 32, len(classes))
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            class_directory = directory / split / classes[label]
            class_directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(class_directory / f"{index}.png")
    return directory


def load_last_weights(run_directory, model=None):
    checkpoints = Checkpoints(Path(run_directory, "checkpoints"))
    initial_weights = split_module(model or StagedToyModel())[1]
    return checkpoints.restore(checkpoints.list_names()[-1], "model", initial_weights)


@contextlib.contextmanager
def record_step_weights():
    """Collect the weights after each step. A checkpoint omits frozen ones, so it cannot show a change."""
    original_step = TrainStep.__call__
    step_weights = []

    def step_and_record(self, state, *arguments):
        totals = original_step(self, state, *arguments)
        step_weights.append(jax.tree.map(np.array, state.weights))
        return totals

    with mock.patch.object(TrainStep, "__call__", step_and_record):
        yield step_weights


def to_leaf_bytes(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]


def assert_close(actual, expected, tolerance=1e-4):
    for actual_leaf, expected_leaf in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(actual_leaf, expected_leaf, atol=tolerance, rtol=tolerance)


def drop_timings(history):
    return [{key: value for key, value in record.items() if key != "seconds"} for record in history]


def read_csv_rows(path):
    with open(path, newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def read_file_contents(directory):
    files = (file for file in Path(directory).rglob("*") if file.is_file() and file.name != ".lock")
    return {file: file.read_bytes() for file in files}


def get_subprocess_environment(devices=1):
    flags = {"XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}", "PYTHONPATH": str(ROOT)}
    return os.environ | flags


def get_caching_environment(devices=1):
    """Return an environment with a compilation cache, which only the command enables by itself."""
    return get_subprocess_environment(devices) | {
        "JAX_COMPILATION_CACHE_DIR": str(Path(os.environ["XDG_CACHE_HOME"], "script-compilation-cache")),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.02",
    }


def build_cli_command(*arguments):
    return [sys.executable, "-m", "flaxtune", *map(str, arguments)]


def run_cli(*arguments, **options):
    return subprocess.run(
        build_cli_command(*arguments),
        capture_output=True,
        text=True,
        env=get_subprocess_environment(),
        **options,
    )
