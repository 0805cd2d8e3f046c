"""Compare models and image sizes by score and time.

    python benchmarks/models.py DATA... [--pair MODEL SIZE]

Each measurement is a whole `flaxtune train --schedule quick` process with empty caches. Scores come from the
validation split, because they decide which model `minutes` selects.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from processes import FLAXTUNE_COMMAND, time_process

from flaxtune.models.pretrained_config import download_model

CANDIDATES = [
    ("timm/resnet18.tv_in1k", 64),
    ("timm/resnet18.tv_in1k", 128),
    ("timm/mobilenetv3_large_100.ra_in1k", 128),
    ("timm/efficientnet_b0.ra_in1k", 128),
    ("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", 128),
    ("timm/convnext_tiny.fb_in22k_ft_in1k", 64),
    ("facebook/dinov2-small", 84),
    ("facebook/dinov2-small", 126),
]


def measure_candidate(data, model, image_size):
    """Return the seconds and the validation accuracy of one run."""
    with tempfile.TemporaryDirectory() as work_directory:
        run_directory = Path(work_directory, "run")
        command = [*FLAXTUNE_COMMAND, "train", "--data", data, "--model", model, "--image-size", image_size]
        result = time_process([*command, "--schedule", "quick", "--out", run_directory], Path(work_directory))
        return result.seconds, json.loads((run_directory / "summary.json").read_text())["val"]["accuracy"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--pair", nargs=2, action="append")
    args = parser.parse_args()
    for model, image_size in args.pair or CANDIDATES:
        download_model(model)
        seconds, scores = zip(
            *(measure_candidate(data, model, image_size) for data in args.data), strict=True
        )
        cells = " | ".join(f"{100 * score:.1f}" for score in (*scores, statistics.mean(scores)))
        print(f"| `{model}` | {image_size} | {cells} | {statistics.mean(seconds):.0f} |", flush=True)


if __name__ == "__main__":
    main()
