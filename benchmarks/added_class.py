"""Measure forgetting when a warm start adds a class: `python benchmarks/added_class.py DATA MODEL SIZE`.

A parent run trains on all classes but one: --added-class, or a random one for each seed. A warm start with
default settings then sees only that class. The reference refits the parent's head on all the data. SIZE is
"text" for a text model.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from audit_and_abstention import read_rows
from synthetic_data import write_table

import flaxtune as ft


def measure_accuracies(run, test_rows, new_class):
    """Return the test accuracy in percent on the old classes, and on the new class."""
    predictions = run.predict([row.input for row in test_rows])
    labels = np.array([row.label for row in test_rows])
    is_correct = np.array([prediction.label for prediction in predictions]) == labels
    return 100 * is_correct[labels != new_class].mean(), 100 * is_correct[labels == new_class].mean()


def compare_warm_starts(args, seed, work_directory):
    rows = read_rows(args.data)
    test_rows = [row for row in rows if row.split == "test"]
    classes = sorted({row.label for row in test_rows})
    new_class = args.added_class or str(np.random.default_rng(seed).choice(classes))
    header = ["text" if args.size == "text" else "image", "label", "split"]

    def train_on(name, training_rows, model, **settings):
        table = write_table(work_directory / f"{name}.csv", header, training_rows)
        return ft.fine_tune(table, model, work_directory / name, seed=seed, quiet=True, **settings)

    size_settings = {} if args.size == "text" else {"image_size": args.size}
    parent = train_on("parent", [row for row in rows if row.label != new_class], args.model, **size_settings)
    warm_start = train_on("warm_start", [row for row in rows if row.label == new_class], parent)
    reference = train_on("reference", rows, parent, epochs=0)
    old, new = measure_accuracies(warm_start, test_rows, new_class)
    reference_old, reference_new = measure_accuracies(reference, test_rows, new_class)
    print(f"| {new_class} | {old:.1f} | {reference_old:.1f} | {new:.1f} | {reference_new:.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for argument in ("data", "model", "size"):
        parser.add_argument(argument)
    parser.add_argument("--added-class")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    print("| Added class | Old classes | Reference | New class | Reference |\n|---|---|---|---|---|")
    for seed in range(args.seeds):
        with tempfile.TemporaryDirectory() as work_directory:
            compare_warm_starts(args, seed, Path(work_directory))


if __name__ == "__main__":
    main()
