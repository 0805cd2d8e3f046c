"""Compare the quadratic head with the exact exponential kernel, on the same features.

python benchmarks/kernel_head.py DATA_DIRECTORY CACHE_DIRECTORY [SET...]

The pooled features of each set are extracted once, into CACHE_DIRECTORY. Scores are accuracy, or mean average
precision for coffee. `converted` is the exact head after its conversion for export.
"""

import contextlib
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from sklearn.metrics import average_precision_score

import flaxtune as ft
from flaxtune.data.batch_ops import take_rows
from flaxtune.heads import quadratic_fit, ridge
from flaxtune.heads.kernel_ridge import FeatureNormalizer, LandmarkHead, compute_exponential_kernel
from flaxtune.heads.kernel_search import SearchData, search_hyperparameters
from flaxtune.tasks.exemplars import HeadTrainingData
from flaxtune.training import trainer
from flaxtune.training.batching import map_examples
from flaxtune.training.kernel_fitting import MAX_SEARCH_EXAMPLES, sample_evenly

RESNET = {"model": "timm/resnet18.tv_in1k", "image_size": 64}
COFFEE = {"image_size": 96, "task": "multilabel", "target": ["miner", "rust", "phoma", "cercospora"]}
DATA_SETS = {
    "eurosat": ("eurosat", RESNET),
    "solar-ir": ("solar-ir/labels.csv", RESNET),
    "clothing": ("clothing", RESNET),
    "grocery": ("grocery", RESNET),
    "coffee": ("coffee/labels.csv", RESNET | COFFEE),
    "banking": ("banking/labels.csv", {"model": "sentence-transformers/all-MiniLM-L6-v2"}),
}
SEED_COUNT = 3  # of the basis and the noise


class FeaturesSaved(Exception):
    pass


def extract_features(name, data_directory, cache_file):
    """Start a `quick` run, and save its features instead of fitting its head."""

    def save_features(data, runner, phase, features, weights, show_progress):
        def read_chunk(chunk):
            return features.get_features(phase.frozen_depth, weights, chunk, split, None, ()).pooled_features

        arrays = {}
        for split in ("train", "val", "test"):
            indices = data.get_indices(split)[:: 3 if name == "banking" and split != "val" else 1]
            stages = map_examples(data, runner, read_chunk, indices, split, show_progress)
            arrays[f"{split}_x"] = np.concatenate(stages, axis=1)
            arrays[f"{split}_y"] = data.task.encode_targets(take_rows(data.targets, indices))
            arrays[f"{split}_groups"] = data.dataset.leakage_groups[indices]
        np.savez(cache_file, widths=[stage.shape[1] for stage in stages], **arrays)
        raise FeaturesSaved

    path, settings = DATA_SETS[name]
    with (
        mock.patch.object(trainer, "fit_kernel_head", save_features),
        tempfile.TemporaryDirectory() as output_directory,
        contextlib.suppress(FeaturesSaved),
    ):
        ft.fine_tune(data_directory / path, out=output_directory, schedule="quick", quiet=True, **settings)


def select_settings(arrays, mean):
    """Return the feature normalizer and the penalty that a run would choose."""
    indices = sample_evenly(len(arrays["train_x"]), MAX_SEARCH_EXAMPLES)
    training = SearchData(arrays["train_x"][indices], arrays["train_y"][indices] - mean)
    validation = SearchData(arrays["val_x"], arrays["val_y"] - mean)
    normalizer = FeatureNormalizer.fit(
        tuple(np.split(training.features, arrays["widths"].cumsum()[:-1], axis=1)), 0.5
    )
    weights = np.ones(len(indices), np.float32)
    best = search_hyperparameters(
        normalizer, training, validation, weights, arrays["train_groups"][indices]
    ).best_trial
    return normalizer._replace(early_stage_weight=np.float32(best.early_stage_weight)), best.penalty


def compare_heads(name, arrays):
    mean = arrays["train_y"].mean(0)
    normalizer, penalty = select_settings(arrays, mean)
    points = normalizer.normalize(arrays["train_x"])
    head_data = HeadTrainingData(points, arrays["train_y"] - mean, np.ones(len(points), np.float32))
    start = time.process_time()
    coefficients = ridge.solve_exact(
        compute_exponential_kernel(points @ points.T), head_data.targets, np.float32(penalty)
    )
    exact = LandmarkHead(normalizer, points, coefficients, np.zeros_like(mean))
    row = {"exact seconds": time.process_time() - start}
    start = time.process_time()
    heads = [
        quadratic_fit.fit_quadratic_head(normalizer, head_data, None, penalty, np.random.default_rng(seed))
        for seed in range(SEED_COUNT)
    ]
    row["quadratic seconds"] = (time.process_time() - start) / SEED_COUNT
    row["exact MB"] = sum(array.nbytes for array in exact[1:]) / 1e6
    row["quadratic MB"] = sum(array.nbytes for array in heads[0][1:]) / 1e6

    def compute_score(head, split):
        outputs = head(arrays[f"{split}_x"]) + mean
        targets = arrays[f"{split}_y"]
        if name == "coffee":
            return 100 * average_precision_score(targets, outputs)
        return 100 * (outputs.argmax(1) == targets.argmax(1)).mean()

    for split in ("val", "test"):
        row[f"exact {split}"] = compute_score(exact, split)
        row[f"quadratic {split}"] = np.mean([compute_score(head, split) for head in heads])
    converted = quadratic_fit.convert_landmark_head(exact)
    row["converted test"] = compute_score(converted, "test")
    before, after = ((head(arrays["test_x"]) + mean).argmax(1) for head in (exact, converted))
    row["converted agreement"] = 100 * (before == after).mean()
    return row


def main():
    data_directory, cache_directory = map(Path, sys.argv[1:3])
    cache_directory.mkdir(parents=True, exist_ok=True)
    rows = {}
    for name in sys.argv[3:] or DATA_SETS:
        cache_file = cache_directory / f"{name}.npz"
        if not cache_file.exists():
            extract_features(name, data_directory, cache_file)
        rows[name] = compare_heads(name, dict(np.load(cache_file)))
    print(f"{'':20}", *(f"{name:>9}" for name in (*rows, "mean")))
    for key in next(iter(rows.values())):
        values = [row[key] for row in rows.values()]
        print(f"{key:20}", *(f"{value:9.2f}" for value in (*values, np.mean(values))))


if __name__ == "__main__":
    main()
