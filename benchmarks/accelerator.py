"""Check and time the accelerator code path in ten minutes, without network access or data sets.

    python benchmarks/accelerator.py RESULT.json [--peer-python PYTHON] [--rehearse]

Data and weights are generated. RESULT.json is rewritten after each result, so a part that fails or times
out does not lose the others. --rehearse shrinks the workloads to suit a CPU and disables the timeouts.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from accelerator_checks import CASES
from random_models import write_random_model
from workers import BENCHMARK_DIRECTORY, Worker, measure_median_throughputs

from flaxtune.system.atomic_files import write_text_atomically

TOTAL_TIMEOUT_SECONDS = 570
CHECK_TIMEOUT_SECONDS = 240
# Target speed-ups over PyTorch, with deterministic operations off.
STEP_TARGET = 1.0
SCHEDULE_TARGET = 3.0
TIMEOUT_MESSAGE = "Timed out."


def record_result(result_path, section, name, value):
    results = json.loads(result_path.read_text())
    results[section][name] = value
    write_text_atomically(result_path, json.dumps(results, indent=2) + "\n")
    print(name, value, flush=True)


def run_check(case, work_directory):
    """Check one family and task: agreement with the CPU, frozen weights, and exact resume after SIGKILL."""
    command = [sys.executable, BENCHMARK_DIRECTORY / "accelerator_checks.py", case, work_directory / case]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        return {"passed": False, "error": process.stderr[-2000:]}
    return json.loads(process.stdout.splitlines()[-1])


def record_checks(args, work_directory):
    with ThreadPoolExecutor(max(1, os.cpu_count() // 2)) as pool:
        cases = {pool.submit(run_check, case, work_directory): case for case in args.cases}
        for future in as_completed(cases):
            record_result(args.result, "checks", cases[future], future.result())


def record_timings(name, args, work_directory):
    """Time flaxtune without and with deterministic operations, and PyTorch."""
    image_size = 32 if args.rehearse else 224
    batch_size = 2 if args.rehearse else 128
    min_seconds = 0.1 if args.rehearse else 1.0
    model_directory = write_random_model(name, image_size, work_directory / name)
    settings = model_directory, "bf16", image_size, batch_size
    commands = [
        (sys.executable, "step_jax.py", *settings, 0),
        (sys.executable, "step_jax.py", *settings, 1),
        (args.peer_python, "step_torch.py", *settings),
    ]
    pool = ThreadPoolExecutor()
    workers = list(pool.map(lambda command: Worker(*command), commands))
    if name.startswith("resnet"):  # This runs first, so that it includes compilation.
        throughputs = [worker.measure_throughput("schedule") for worker in workers]
        result = compare_with_target(*throughputs, SCHEDULE_TARGET)
        result["seconds"] = [1 / throughput for throughput in throughputs]
        record_result(args.result, "timings", f"{name}, whole schedule", result)
    list(pool.map(lambda worker: worker.measure_throughput("all"), workers))  # Compile the steps.
    throughputs = measure_median_throughputs([(worker, "all") for worker in workers], min_seconds)
    result = compare_with_target(*throughputs, STEP_TARGET)
    result["images per second"] = throughputs
    result["engines"] = [worker.description for worker in workers]
    record_result(args.result, "timings", f"{name}, full step", result)


def compare_with_target(throughput, deterministic_throughput, peer_throughput, target):
    ratio = throughput / peer_throughput
    return {
        "ratio": ratio,
        "ratio when deterministic": deterministic_throughput / peer_throughput,
        "target": target,
        "target met": ratio >= target,
    }


def run_with_timeout(function, timeout, args, work_directory):
    """Run `function` in a new process group, then kill the group. Return an error message, or None."""
    process = multiprocessing.Process(target=run_in_process_group, args=(function, args, work_directory))
    process.start()
    try:
        process.join(None if args.rehearse else timeout)
        if process.exitcode is None:
            return TIMEOUT_MESSAGE
        return "Failed. See the standard error stream." if process.exitcode else None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()  # It may not have created its group yet.


def run_in_process_group(function, args, work_directory):
    os.setsid()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes share the device.
    function(args, work_directory)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("result", type=Path)
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with torch and timm")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--cases", nargs="*", default=list(CASES), choices=list(CASES))
    args = parser.parse_args()
    for signal_number in signal.SIGTERM, signal.SIGHUP:  # Exit normally, so that subprocesses are killed.
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
    deadline = time.monotonic() + TOTAL_TIMEOUT_SECONDS
    checks = {case: {"passed": False, "error": TIMEOUT_MESSAGE} for case in args.cases}
    write_text_atomically(args.result, json.dumps({"checks": checks, "timings": {}}))
    with tempfile.TemporaryDirectory() as work_directory:
        run_with_timeout(record_checks, CHECK_TIMEOUT_SECONDS, args, Path(work_directory))
        for name in ["resnet18"] if args.rehearse else ["resnet50", "vit_base"]:
            timeout = max(0, deadline - time.monotonic())
            function = functools.partial(record_timings, name)
            if error := run_with_timeout(function, timeout, args, Path(work_directory)):
                record_result(args.result, "timings", name, {"error": error})
    results = json.loads(args.result.read_text())
    checks_passed = all(result["passed"] for result in results["checks"].values())
    timings_failed = any("error" in result for result in results["timings"].values())
    sys.exit(not checks_passed or timings_failed)


if __name__ == "__main__":
    main()
