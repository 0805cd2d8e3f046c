"""Time the commands around training, each as a whole process.

python benchmarks/commands.py predict RUN DIRECTORY [--peer-python PYTHON]
python benchmarks/commands.py grid DATA     `compare` against the same runs as separate processes
python benchmarks/commands.py scale         ten times the images, and 1,000 classes, with a 4 GB memory limit
python benchmarks/commands.py wide          a kernel head for 30,000 images and 1,000 classes, with that limit
python benchmarks/commands.py kills         resume after SIGKILL at 50 random times
"""

import argparse
import collections
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from processes import FLAXTUNE_COMMAND, time_process
from random_models import write_random_model
from synthetic_data import write_images
from workers import BENCHMARK_DIRECTORY

from flaxtune.data.sources.directory import find_images

MEMORY_LIMIT_PREFIX = ["prlimit", "--data=4000000000"]  # Allocations fail above 4 GB.


def report_timing(title, command, work_directory):
    """Run `command`, print its time and peak memory, and return its seconds."""
    result = time_process(command, work_directory)
    print(f"{title}: {result.seconds:.2f} s, peak {result.peak_megabytes:.0f} MB", flush=True)
    return result.seconds


def benchmark_predict(args, work_directory):
    run_directory, image_directory = args.paths
    images = list(find_images([image_directory]))
    predict_command = [*FLAXTUNE_COMMAND, "predict", run_directory]
    report_timing("--help", [*FLAXTUNE_COMMAND, "--help"], work_directory)
    for cache_state in ("cold", "warm"):
        title = f"one image, {cache_state} compilation cache"
        report_timing(title, [*predict_command, images[0]], work_directory)
    export_directory = work_directory / "export"
    time_process([*FLAXTUNE_COMMAND, "export", run_directory, export_directory], work_directory)
    seconds = report_timing(f"{len(images)} images", [*predict_command, image_directory], work_directory)
    peer_command = [args.peer_python, BENCHMARK_DIRECTORY / "predict_timm.py", export_directory, *images]
    peer_seconds = report_timing("timm, f32", peer_command, work_directory)
    print(f"ratio {peer_seconds / seconds:.2f}")


def benchmark_grid(args, work_directory):
    """Both variants start with an empty compilation cache, which their runs then share."""
    schedules = ["default", "surgical", "linear_probe", "lp_ft"]
    seed_count = 3
    options = ["--data", *args.paths, "--image-size", 64, "--set", "epochs=2", "--set", "split.per_class=20"]
    grid = ["--schedules", ",".join(schedules), "--seeds", seed_count, "--set", "compare.rate_factors=[1]"]
    compare_command = [*FLAXTUNE_COMMAND, "compare", *options, *grid, "--out", work_directory / "grid"]
    compare_seconds = report_timing("compare", compare_command, work_directory)
    shutil.rmtree(work_directory / "cache")
    separate_seconds = 0
    for schedule in schedules:
        for seed in range(seed_count):
            command = [*FLAXTUNE_COMMAND, "train", *options, "--schedule", schedule, "--seed", seed]
            command += ["--out", work_directory / f"{schedule}-{seed}"]
            separate_seconds += time_process(command, work_directory).seconds
    print(f"separate processes: {separate_seconds:.1f} s; ratio {compare_seconds / separate_seconds:.2f}")


def benchmark_scale(_, work_directory):
    for image_count, class_count, size in ((3_000, 10, 128), (30_000, 10, 128), (8_000, 1_000, 64)):
        data = write_images(work_directory / f"data-{image_count}", image_count, class_count, size)
        run_directory = work_directory / f"run-{image_count}"
        command = [*MEMORY_LIMIT_PREFIX, *FLAXTUNE_COMMAND, "train", "--data", data]
        command += ["--image-size", size, "--out", run_directory]
        report_timing(f"{image_count} images, {class_count} classes, {size} px", command, work_directory)
        print("  test accuracy", json.loads((run_directory / "summary.json").read_text())["test"]["accuracy"])
        shutil.rmtree(work_directory / "cache")


def benchmark_kernel_head(_, work_directory):
    data = write_images(work_directory / "data", 30_000, 1_000, 64)
    run_directory = work_directory / "run"
    command = [*MEMORY_LIMIT_PREFIX, *FLAXTUNE_COMMAND, "train", "--data", data]
    command += ["--image-size", 64, "--schedule", "quick", "--out", run_directory]
    report_timing("30000 images, 1000 classes, 64 px, quick", command, work_directory)
    for name in ("summary.json", "predictions.csv"):
        print(f"  {name}: {(run_directory / name).stat().st_size / 1e6} MB")


def run_until_timeout(command, timeout=None):
    """Return the seconds from the first line of output to exit, or None if killed after `timeout` of them."""
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE) as process:
        process.stderr.readline()  # A run writes no files before its first line of output.
        start = time.perf_counter()
        try:
            if process.wait(timeout):
                sys.exit(process.stderr.read().decode())
        except subprocess.TimeoutExpired:
            process.kill()
            return None
    return time.perf_counter() - start


def read_outcome(run_directory):
    """Return a run's history, without its timings, and its predictions."""
    lines = (run_directory / "metrics.jsonl").read_text().splitlines()
    history = [json.loads(line) | {"seconds": 0} for line in lines]
    return history, (run_directory / "predictions.csv").read_bytes()


def check_resume_after_kills(_, work_directory, run_count=50):
    """Kill each run once at a random time, resume it, and compare it with an uninterrupted run."""
    data = write_images(work_directory / "data", 120, 4, 32)
    model = write_random_model("resnet18", 32, work_directory / "model", width=8)
    command = [*FLAXTUNE_COMMAND, "train", "--data", data, "--model", model, "--schedule", "gradual_unfreeze"]
    command += ["--set", "epochs=3", "--set", "save_minutes=0", "--set", "dropout=0.1", "--out"]
    duration = min(run_until_timeout([*command, work_directory / name]) for name in ("warmup", "reference"))
    rng = random.Random(0)
    last_checkpoints = collections.Counter()
    while last_checkpoints.total() < run_count:
        run_directory = Path(tempfile.mkdtemp(dir=work_directory))
        if run_until_timeout([*command, run_directory], rng.uniform(0, duration)) is not None:
            continue
        manifests = run_directory.glob("checkpoints/*/seal.json")
        last_checkpoints[max((manifest.parent.name for manifest in manifests), default="")] += 1
        run_until_timeout([*command, run_directory])
        if read_outcome(run_directory) != read_outcome(work_directory / "reference"):
            sys.exit(f"Run {last_checkpoints.total()} differs from the uninterrupted run.")
    print(f"{run_count} runs resumed from {len(last_checkpoints)} different checkpoints, all exactly.")


def main():
    benchmarks = {
        "predict": benchmark_predict,
        "grid": benchmark_grid,
        "scale": benchmark_scale,
        "wide": benchmark_kernel_head,
        "kills": check_resume_after_kills,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("paths", nargs="*")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with the peers extra")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        benchmarks[args.benchmark](args, Path(work_directory))


if __name__ == "__main__":
    main()
