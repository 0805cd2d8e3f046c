"""Measure catastrophic forgetting per schedule: `python benchmarks/forgetting.py COMPARISON OTHER_DATA`.

Each fine-tuned backbone of the first seed embeds the other data set. scikit-learn fits a linear probe on 100
images per class, and the script prints its accuracy on the validation and test splits together.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import flaxtune as ft
from flaxtune.system.compilation_cache import enable_compilation_cache


def main(comparison_directory, other_data):
    with open(Path(comparison_directory, "results.csv"), encoding="utf-8") as stream:
        rows = [row for row in csv.DictReader(stream) if row["seed"] == "0"]
    runs = [ft.load(Path(comparison_directory, row["run"])) for row in rows]
    data = ft.load_data(other_data, runs[0].model_spec.inputs.preprocess.size, split={"per_class": 100})
    train_indices = data.splits["train"]
    held_out_indices = np.concatenate([data.splits["val"], data.splits["test"]])
    for row, run in zip(rows, runs, strict=True):
        probe = make_pipeline(StandardScaler(), LogisticRegression(alpha=30, max_iter=300))
        probe.fit(run.embed(data.images(train_indices)), data.labels[train_indices])
        accuracy = probe.score(run.embed(data.images(held_out_indices)), data.labels[held_out_indices])
        print(f"| {row['data']} | {row['schedule']} | {100 * accuracy:.1f} |", flush=True)


if __name__ == "__main__":
    enable_compilation_cache()
    main(*sys.argv[1:])
