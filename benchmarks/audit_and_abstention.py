"""Measure label noise detection and abstention on real data.

    python benchmarks/audit_and_abstention.py audit DATA MODEL SIZE [--peer-python PYTHON]
    python benchmarks/audit_and_abstention.py abstain DATA MODEL SIZE --others DATA ... [--seeds 3]

`audit` corrupts 5% of the labels, and counts how many of those are among the most suspect 5%. Its peer is
cleanlab, in peer_audit.py. Both are timed as whole processes. SIZE is "text" for a text model.
"""

import argparse
import csv
import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from processes import FLAXTUNE_COMMAND, time_process
from synthetic_data import write_table
from workers import BENCHMARK_DIRECTORY

import flaxtune as ft
from flaxtune.data.sources import open_source
from flaxtune.inference.abstention import read_abstention_model
from flaxtune.inference.trained_model import TrainedModel
from flaxtune.storage.run_directory import RunDirectory

LABEL_NOISE_FRACTION = 0.05
TARGET_ACCURACY = 0.95
HELD_OUT_CLASS_COUNT = 3


class Row(NamedTuple):
    input: str  # An image path or a text.
    label: str
    split: str


def read_rows(data):
    """Return the examples of a CSV file, or of a directory of split/class/image files."""
    path = Path(data).resolve()
    if path.suffix != ".csv":
        return [
            Row(str(file), file.parent.name, file.parent.parent.name) for file in sorted(path.glob("*/*/*"))
        ]
    with open(path, encoding="utf-8") as stream:
        return [
            Row(row.get("text") or str(path.parent / row["image"]), row["label"], row["split"])
            for row in csv.DictReader(stream)
        ]


def benchmark_audit(args, work_directory):
    rows = read_rows(args.data)
    rng = np.random.default_rng(0)
    classes = sorted({row.label for row in rows})
    noisy_count = round(LABEL_NOISE_FRACTION * len(rows))
    noisy_indices = rng.choice(len(rows), noisy_count, replace=False)
    for index in noisy_indices:
        row = rows[index]
        rows[index] = Row(row.input, rng.choice([name for name in classes if name != row.label]), row.split)
    is_text = args.size == "text"
    table = write_table(
        work_directory / "noisy.csv", ["text" if is_text else "image", "label", "split"], rows
    )
    command = [*FLAXTUNE_COMMAND, "audit", "--data", table, "--model", args.model]
    command += [] if is_text else ["--image-size", args.size]
    result = time_process([*command, "--out", work_directory / "audit"], work_directory)
    with open(work_directory / "audit/audit.csv", encoding="utf-8") as stream:
        ranked_names = [row["image"] for row in csv.DictReader(stream)]
    examples = open_source(table, ft.Reading(text_column="text" if is_text else None)).examples
    noisy_names = {examples[index].name for index in noisy_indices}
    recall = len(noisy_names & set(ranked_names[:noisy_count])) / noisy_count
    print(f"flaxtune: {recall:.1%} of {noisy_count} in {result.seconds:.1f} s")

    peer_command = [args.peer_python, BENCHMARK_DIRECTORY / "peer_audit.py", table, args.model, args.size]
    result = time_process(peer_command, work_directory)
    last_line = next(line for line in result.output.splitlines() if line.startswith('{"order"'))
    recall = len(set(noisy_indices) & set(json.loads(last_line)["order"][:noisy_count])) / noisy_count
    print(f"cleanlab: {recall:.1%} of {noisy_count} in {result.seconds:.1f} s")


def compute_ood_scores(run, images):
    abstention_model = read_abstention_model(run.folder)
    trained_model = TrainedModel(RunDirectory(run.folder), None, run.model_spec)
    outputs = (output for _, output in trained_model.iterate_outputs(images))
    return np.concatenate([abstention_model.compute_ood_scores(output.pooled_features) for output in outputs])


def benchmark_abstention(args, work_directory):
    rows = read_rows(args.data)
    rng = np.random.default_rng(0)
    settings = {"model": args.model, "image_size": args.size, "quiet": True}
    shape = 100, int(args.size), int(args.size), 3
    ood_sets = {
        "blank": np.broadcast_to(rng.integers(256, size=(100, 1, 1, 3), dtype=np.uint8), shape),
        "noise": rng.integers(256, size=shape, dtype=np.uint8),
    }
    for data in args.others:
        ood_sets[data] = rng.choice([row.input for row in read_rows(data)], 100, replace=False).tolist()
    test_rows = [row for row in rows if row.split == "test"]
    test_paths = [row.input for row in test_rows]
    for seed in range(args.seeds):
        run = ft.fine_tune(args.data, out=work_directory / f"all-{seed}", seed=seed, **settings)
        print(f"seed {seed}:", run.evaluate(args.data, abstain=TARGET_ACCURACY)["abstaining"])
        for name, images in ood_sets.items():
            predictions = run.predict(images, abstain=TARGET_ACCURACY)
            print(f"  {name}: {np.mean([not prediction.label for prediction in predictions]):.0%} abstained")
        held_out_classes = set(rng.choice(run.classes, HELD_OUT_CLASS_COUNT, replace=False).tolist())
        remaining_rows = [row for row in rows if row.label not in held_out_classes]
        table = write_table(work_directory / f"{seed}.csv", ["image", "label", "split"], remaining_rows)
        run = ft.fine_tune(table, out=work_directory / f"subset-{seed}", seed=seed, **settings)
        is_held_out = np.array([row.label in held_out_classes for row in test_rows])
        detectors = {
            "the OOD score": compute_ood_scores(run, test_paths),
            "low confidence": -run.probabilities(test_paths).max(1),
        }
        for name, scores in detectors.items():
            auroc = np.mean(scores[is_held_out, None] > scores[~is_held_out])
            print(f"  without {sorted(held_out_classes)}, AUROC of {name}: {auroc:.3f}")


def main():
    benchmarks = {"audit": benchmark_audit, "abstain": benchmark_abstention}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    for argument in ("data", "model", "size"):
        parser.add_argument(argument)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--others", nargs="*", default=[], help="out-of-distribution data sets")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        benchmarks[args.benchmark](args, Path(work_directory))


if __name__ == "__main__":
    main()
