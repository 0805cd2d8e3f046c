"""Time each command and Python call, for each task and input kind, on inputs that nothing was tuned to.

    python benchmarks/untuned.py [CASE ...] [--calls CALL ...] [--peer-python PYTHON]

Data is generated and weights are random, so only the times are meaningful. Each process starts with an empty
compilation cache. A command without a peer is compared with a process that only imports Flax and Orbax.
"""

import argparse
import csv
import functools
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import synthetic_data
import time_to_accuracy
from processes import FLAXTUNE_COMMAND, time_process
from random_models import write_random_model, write_random_text_model
from workers import BENCHMARK_DIRECTORY, Worker, measure_median_throughputs


class Case(NamedTuple):
    task: str
    model: str  # An architecture name, "text" or "arrays".
    example_count: int
    output_count: int = 3
    image_size: int | str = "text"
    batch_size: int = 32


class CaseFiles(NamedTuple):
    data: Path
    model: Path
    run: Path
    examples: list  # Image paths or texts.
    first_example: Path  # An image, or a table with one text.
    task: str | None = None
    target: str | None = None


class Baseline(NamedTuple):
    name: str
    measure_seconds: Callable[[], float]


CASES = {
    "classes-small": Case("classification", "resnet34", 200, 2, image_size=75, batch_size=7),
    "classes-deep": Case("classification", "resnet101", 600, 5, image_size=57),
    "classes-large": Case("classification", "mobilenetv3_small_050", 8000, 400, image_size=40),
    "multilabel-small": Case("multilabel", "dinov2", 200, 5, image_size=42),
    "multilabel-large": Case("multilabel", "mobilenetv3_small_050", 8000, 40, image_size=40),
    "regression-small": Case("regression", "convnext_atto", 200, 1, image_size=64),
    "regression-large": Case("regression", "mobilenetv3_small_050", 8000, 20, image_size=40),
    "text-small": Case("classification", "text", 200, 4),
    "text-large": Case("classification", "text", 10_000, 100),
    "arrays-small": Case("regression", "arrays", 500),
    "arrays-large": Case("regression", "arrays", 200_000),
}
MAX_WARM_EXAMPLES = 40


def time_cold_process(work_directory, *command):
    shutil.rmtree(work_directory / "cache", ignore_errors=True)
    return time_process(command, work_directory).seconds


def write_case_files(case, work_directory):
    directory = work_directory / "data"
    model = work_directory / "model"
    run = work_directory / "run"
    if case.model == "text":
        write_random_text_model(synthetic_data.WORDS, model, layer_count=4, width=128, max_length=128)
        data = synthetic_data.write_texts(directory, case.example_count, case.output_count)
        with open(data, encoding="utf-8") as stream:
            texts = [row["text"] for row in csv.DictReader(stream)]
        first_example = synthetic_data.write_table(work_directory / "first.csv", ["text"], [texts[:1]])
        return CaseFiles(data, model, run, texts, first_example)
    write_random_model(case.model, case.image_size, model)
    dimensions = case.example_count, case.output_count, case.image_size
    if case.task == "classification":
        data = synthetic_data.write_images(directory, *dimensions)
        task_settings = ()
    else:
        data = synthetic_data.write_image_table(directory, *dimensions, case.task)
        task_settings = case.task, ",".join(synthetic_data.get_target_columns(case.output_count))
    images = sorted(directory.rglob("*.jpg"))
    return CaseFiles(data, model, run, images, images[0], *task_settings)


def list_commands(case, files, work_directory, peer_python):
    """Return the arguments and the baseline of each flaxtune command, by name."""

    def make_baseline(name, *command):
        return Baseline(name, functools.cache(lambda: time_cold_process(work_directory, *command)))

    def make_predict_baseline(table, images):
        script = "predict_transformers.py" if case.model == "text" else "predict_timm.py"
        inputs = [table] if case.model == "text" else images
        return make_baseline("PyTorch", peer_python, BENCHMARK_DIRECTORY / script, files.model, *inputs)

    def time_tuned_peer():
        peer_case = time_to_accuracy.Case(
            files.data, str(files.model), case.image_size, files.task, files.target
        )
        result = time_to_accuracy.run_peer(
            peer_python, "tuned", peer_case, 0, work_directory, case.batch_size
        )
        return result["seconds"]

    imports = make_baseline("imports", sys.executable, "-c", "import flax.nnx, orbax.checkpoint")
    predict_one = make_predict_baseline(files.first_example, [files.first_example])
    predict_all = make_predict_baseline(files.data, files.examples)
    sources = time_to_accuracy.format_options(
        data=files.data, model=files.model, task=files.task, target=files.target
    )
    training = [*sources, "--batch-size", case.batch_size, "--out"]
    grid = ["--schedules", "linear_probe,default", "--seeds", 1, "--set", "compare.rate_factors=[1]"]
    commands = {
        "train": (["train", *training, files.run], Baseline("the tuned peer", time_tuned_peer)),
        "finished": (["train", *training, files.run], imports),
        "plan": (["plan", *training, files.run], imports),
        "lr-find": (["lr-find", *training, files.run], imports),
        "compare": (["compare", *training, work_directory / "grid", *grid], imports),
        "audit": (["audit", *sources, "--out", work_directory / "audit"], predict_all),
        "evaluate": (["evaluate", files.run, files.data], predict_all),
        "predict-one": (["predict", files.run, files.first_example], predict_one),
        "predict-all": (["predict", files.run, files.data], predict_all),
        "export": (["export", files.run, work_directory / "export"], imports),
        "export-onnx": (["export", files.run, work_directory / "onnx", "--format", "onnx"], imports),
    }
    if case.model != "text":
        arguments = ["explain", files.run, files.first_example, "--out", work_directory / "maps"]
        commands["explain"] = arguments, predict_one
    return commands


def measure_warm_calls(case, files, peer_python):
    """Yield a row for each Python call, timed alternately with the closest call of timm or transformers."""
    examples = files.examples[:MAX_WARM_EXAMPLES]
    if case.model == "text":
        peer_command = "predict_transformers.py", files.model, files.data, "--serve"
    else:
        peer_command = "predict_timm.py", files.model, "--serve", *examples
    workloads = {f"run.predict of {count}": (count, count) for count in (1, 7, MAX_WARM_EXAMPLES)}
    workloads |= {name: (name, MAX_WARM_EXAMPLES) for name in ("run.outputs", "run.embed")}
    workloads |= {name: (name, "load") for name in ("run.model", "load_pretrained")}
    with (
        Worker(sys.executable, "python_calls.py", files.run, files.model, *examples) as worker,
        Worker(peer_python, *peer_command) as peer_worker,
    ):
        for call, (workload, peer_workload) in workloads.items():
            requests = [(worker, workload), (peer_worker, peer_workload)]
            throughput, peer_throughput = measure_median_throughputs(requests, 0.1)
            yield call, 1 / throughput, "PyTorch", 1 / peer_throughput


def measure_case(case, work_directory, peer_python, selected_calls):
    """Yield (call, seconds, baseline name, baseline seconds) for each selected call."""
    if case.model == "arrays":
        script = sys.executable, BENCHMARK_DIRECTORY / "custom_module.py"
        seconds, optax_seconds = (
            time_cold_process(work_directory, *script, trainer, case.example_count, work_directory / trainer)
            for trainer in ("flaxtune", "optax")
        )
        yield "fine_tune and run.outputs", seconds, "plain Optax", optax_seconds
        return
    files = write_case_files(case, work_directory)
    for call, (arguments, baseline) in list_commands(case, files, work_directory, peer_python).items():
        is_selected = not selected_calls or call in selected_calls
        if is_selected or call == "train":  # The other commands need the trained run.
            seconds = time_cold_process(work_directory, *FLAXTUNE_COMMAND, *arguments)
        if is_selected:
            yield call, seconds, baseline.name, baseline.measure_seconds()
    if not selected_calls or "warm" in selected_calls:
        yield from measure_warm_calls(case, files, peer_python)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--calls", nargs="+", help='command names, or "warm" for the Python calls')
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with the peers extra")
    args = parser.parse_args()
    print("| Case | Call | Seconds | Baseline | Baseline seconds |\n|---|---|---|---|---|")
    for name in args.cases:
        with tempfile.TemporaryDirectory() as work_directory:
            rows = measure_case(CASES[name], Path(work_directory), args.peer_python, args.calls)
            for call, seconds, baseline, baseline_seconds in rows:
                print(
                    f"| {name} | {call} | {seconds:.3g} | {baseline} | {baseline_seconds:.3g} |", flush=True
                )


if __name__ == "__main__":
    main()
