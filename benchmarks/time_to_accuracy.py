"""Measure time to accuracy: flaxtune and its peers alternately, each as a whole process with empty caches.

    python benchmarks/time_to_accuracy.py --case DATA MODEL SIZE [TASK TARGET [PEER_EPOCHS PEER_CROP]]
        [--case ...] [--run NAME:SEEDS ...]

SIZE is "text" for a text model.
The peer's learning rate for a case is read from peer_learning_rates.json, or tuned on the validation split.
The script writes time-to-accuracy.md, .png and .json in --out, and reuses results already in the JSON file.
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from processes import FLAXTUNE_COMMAND, time_process
from workers import BENCHMARK_DIRECTORY

from flaxtune.builder.arguments import parse_arguments
from flaxtune.builder.resolve import resolve_run
from flaxtune.data.scan import SINGLE_HOST
from flaxtune.data.splitting.split import split_examples, write_splits
from flaxtune.execution.process_cache import ProcessCache
from flaxtune.models.pretrained_config import download_model
from flaxtune.process import MALLOC
from flaxtune.storage.output_directories import get_data_name

TASK_METRICS = {"classification": "accuracy", "multilabel": "mean_average_precision", "regression": "r2"}
LEARNING_RATES_PATH = BENCHMARK_DIRECTORY / "peer_learning_rates.json"
LEARNING_RATES = 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2
METHODS = {
    "tuned": "PyTorch, tuned full fine-tune",
    "ours": "flaxtune, default",
    "ours-auto": "flaxtune, auto",
    "ours-quick": "flaxtune, quick",
    "ours-minutes": "flaxtune, any model, in the peer's time",
    "ours-longer": "flaxtune, epochs raised to the peer's time",
    "tuned-malloc": "PyTorch, tuned, with flaxtune's allocator settings",
    "recipe": "PyTorch, flaxtune's recipe",
    "fastai": "fastai fine_tune(4)",
}


class Case(NamedTuple):
    data: str
    model: str
    size: str
    task: str | None = None
    target: str | None = None
    peer_epochs: str | None = None
    peer_crop: str | None = None

    @property
    def title(self):
        size = self.size if self.size == "text" else f"{self.size} px"
        parts = get_data_name(self.data), self.task, self.model.split("/")[-1], size
        return ", ".join(filter(None, parts))


def format_options(**options):
    """Return command-line arguments for the options that are not None."""
    return [part for name, value in options.items() if value is not None for part in (f"--{name}", value)]


def run_flaxtune(case, seed, work_directory, *extra_arguments, minutes=None):
    run_directory = work_directory / "run"
    command = [*FLAXTUNE_COMMAND, "train", "--data", case.data, "--seed", seed, *extra_arguments]
    command += ["--minutes", round(minutes, 2)] if minutes else ["--model", case.model]
    if not minutes and case.size != "text":
        command += ["--image-size", case.size]
    command += format_options(task=case.task, target=case.target, out=run_directory)
    result = time_process(command, work_directory)
    summary = json.loads((run_directory / "summary.json").read_text())
    history = [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]
    startup_seconds = result.seconds - summary["seconds"]  # The run's clock starts after the first imports.
    metric = TASK_METRICS[summary["task"]]
    return {
        "seconds": result.seconds,
        "memory": result.peak_megabytes,
        "test": summary["test"][metric],
        "curve": [(record["seconds"] + startup_seconds, record[f"val_{metric}"]) for record in history],
        "scores": summary["test"],
        "chosen": json.loads((run_directory / "run.json").read_text())["chosen"],
    }


def write_peer_splits(case, path):
    """Write the splits that flaxtune uses, so that the peer trains and tests on the same examples."""
    settings = {"image_size": None if case.size == "text" else case.size}
    if case.task:
        settings |= {"task": case.task, "target": case.target}
    request = parse_arguments(None, settings, data=case.data, model=case.model)
    cache = ProcessCache()
    run = resolve_run(request, cache)
    scanned = run.model_spec.inputs.scan_examples(run.source.examples, cache.allowance, 0, None, SINGLE_HOST)
    write_splits(split_examples(run.source, scanned, request.config.split), path)


def run_peer(python, method, case, seed, work_directory, batch_size=32, learning_rate=1e-3):
    splits_path = work_directory / "splits.csv"
    write_peer_splits(case, splits_path)
    kind, _, allocator = method.partition("-")
    command = [python, BENCHMARK_DIRECTORY / "peer.py", kind, splits_path, case.model, case.size, seed]
    command += format_options(batch=batch_size, lr=learning_rate, task=case.task, target=case.target)
    command += format_options(epochs=case.peer_epochs, crop=case.peer_crop)
    result = time_process(command, work_directory, **({"GLIBC_TUNABLES": MALLOC} if allocator else {}))
    scores = json.loads(next(line for line in result.output.splitlines() if line.startswith('{"curve"')))
    return {
        "seconds": result.seconds,
        "memory": result.peak_megabytes,
        "test": scores["test"],
        "curve": [(timestamp - result.start_time, score) for timestamp, score in scores["curve"]],
    }


def tune_peer_learning_rate(python, case):
    """Return the peer's best learning rate, searching until both of its neighbors score worse."""
    stored = json.loads(LEARNING_RATES_PATH.read_text()) if LEARNING_RATES_PATH.exists() else {}
    scores = {float(learning_rate): score for learning_rate, score in stored.get(case.title, {}).items()}
    while True:
        best_index = LEARNING_RATES.index(max(scores, key=scores.get, default=3e-4))
        neighbors = LEARNING_RATES[max(0, best_index - 1) : best_index + 2]
        untried = [learning_rate for learning_rate in neighbors if learning_rate not in scores]
        if not untried:
            return LEARNING_RATES[best_index]
        with tempfile.TemporaryDirectory() as work_directory:
            result = run_peer(python, "tuned", case, 0, Path(work_directory), learning_rate=untried[-1])
        scores[untried[-1]] = round(max(score for _, score in result["curve"]), 4)
        stored[case.title] = dict(sorted(scores.items()))
        LEARNING_RATES_PATH.write_text(json.dumps(stored, indent=2) + "\n")


def average_over_seeds(runs, key):
    return statistics.mean(run[key] for run in runs.values())


def count_affordable_epochs(case_results):
    """Return how many epochs of the default schedule fit in 90% of the peer's time."""
    curves = [run["curve"] for run in case_results["ours"].values()]
    epoch_seconds = statistics.mean(curve[-1][0] - curve[-2][0] for curve in curves)
    # More epochs cache a second augmented view, which takes about half the time to the first validation.
    extra_view_seconds = statistics.mean(curve[0][0] for curve in curves) / 2
    budget_seconds = 0.9 * average_over_seeds(case_results["tuned"], "seconds")
    spare_seconds = budget_seconds - average_over_seeds(case_results["ours"], "seconds") - extra_view_seconds
    return len(curves[0]) - 1 + max(0, int(spare_seconds / epoch_seconds))


def measure_method(method, case, seed, case_results, args):
    with tempfile.TemporaryDirectory() as name:
        work_directory = Path(name)
        if not method.startswith("ours"):
            learning_rate = args.peer_rate or tune_peer_learning_rate(args.peer_python, case)
            return run_peer(args.peer_python, method, case, seed, work_directory, learning_rate=learning_rate)
        if method == "ours-minutes":
            minutes = average_over_seeds(case_results["tuned"], "seconds") / 60
            return run_flaxtune(case, seed, work_directory, minutes=minutes)
        arguments = []
        if method == "ours-longer":
            arguments = ["--set", f"epochs={count_affordable_epochs(case_results)}"]
        elif method != "ours":
            arguments = ["--schedule", method.removeprefix("ours-")]
        return run_flaxtune(case, seed, work_directory, *arguments)


def format_results(results):
    lines = ["| Case | Method | Seeds | Test score | Seconds | Speed-up | Peak MB |", "|---" * 7 + "|"]
    speedups = {method: [] for method in METHODS}
    for title, case_results in results.items():
        for method in filter(case_results.get, METHODS):
            runs = case_results[method]
            seconds = average_over_seeds(runs, "seconds")
            speedup = average_over_seeds(case_results["tuned"], "seconds") / seconds
            speedups[method].append(speedup)
            score = 100 * average_over_seeds(runs, "test")
            cells = f"{score:.1f} | {seconds:.1f} | {speedup:.2f} | {average_over_seeds(runs, 'memory'):.0f}"
            lines.append(f"| {title} | {METHODS[method]} | {len(runs)} | {cells} |")
    means = [
        f"{METHODS[method]} {statistics.geometric_mean(values):.2f}"
        for method, values in speedups.items()
        if values
    ]
    return "\n".join([*lines, "", f"Geometric mean of the speed-ups: {'; '.join(means)}.", ""])


def plot_results(results, path):
    column_count = min(3, len(results))
    row_count = math.ceil(len(results) / column_count)
    figure = Figure((4 * max(2, column_count), 3.4 * row_count), layout="constrained")
    lines = {}
    for index, (title, case_results) in enumerate(results.items(), 1):
        axes = figure.add_subplot(row_count, column_count, index)
        for color_index, method in enumerate(["ours", "tuned", "ours-auto", "recipe", "fastai"]):
            color = f"C{color_index}"
            for run in case_results.get(method, {}).values():
                seconds, scores = zip(*run["curve"], strict=True)
                percentages = [100 * score for score in scores]
                (lines[method],) = axes.plot(seconds, percentages, ".-", c=color, lw=1, alpha=0.6)
                axes.plot(run["seconds"], 100 * run["test"], "*", c=color, ms=11)
        axes.set(xlabel="seconds since the process started", xlim=0)
        axes.set_title(title, fontsize=10)
        axes.grid(alpha=0.3)
    figure.supylabel("score: validation (lines), test (stars)", fontsize=9)
    figure.legend(lines.values(), map(METHODS.get, lines), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)


def parse_command_line():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--case", nargs="+", action="append", required=True)
    all_runs = [f"{method}:3" for method in METHODS]
    parser.add_argument("--run", nargs="+", default=all_runs, metavar="NAME:SEEDS", help=", ".join(METHODS))
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with the peers extra")
    parser.add_argument("--peer-rate", type=float, help="the peer's learning rate; skips the search")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=BENCHMARK_DIRECTORY / "out")
    return parser.parse_args()


def main():
    args = parse_command_line()
    args.out.mkdir(parents=True, exist_ok=True)
    results_path = args.out / "time-to-accuracy.json"
    results = json.loads(results_path.read_text()) if results_path.exists() else {}
    seed_counts = {"tuned": 1, "ours": 1}
    for run in args.run:
        method, seed_count = run.split(":")
        seed_counts[method] = int(seed_count)
    for repetition in range(max(seed_counts.values())):
        seed = args.first_seed + repetition
        for case in (Case(*fields) for fields in args.case):
            download_model(case.model)
            case_results = results.setdefault(case.title, {})
            for method, seed_count in seed_counts.items():
                if repetition >= seed_count or str(seed) in case_results.get(method, {}):
                    continue
                result = measure_method(method, case, seed, case_results, args)
                case_results.setdefault(method, {})[str(seed)] = result
                print(
                    f"{case.data} {method} {seed} {result['seconds']:.1f} s {result['test']:.3f}", flush=True
                )
                results_path.write_text(json.dumps(results))
    table = format_results(results)
    results_path.with_suffix(".md").write_text(table)
    plot_results(results, results_path.with_suffix(".png"))
    print(table)


if __name__ == "__main__":
    main()
