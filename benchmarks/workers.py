"""Benchmark workers: subprocesses that are timed alternately, so that machine load affects them equally."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).parent
ROUND_COUNT = 3


def serve_workloads(description, workloads):
    """Run a worker's request loop: print `description`, then time each workload named on stdin.

    A workload is a function that returns the number of items it processed.
    """
    print(json.dumps(description), flush=True)
    for request in sys.stdin:
        name, min_seconds = request.split()
        workload = workloads[name]
        if float(min_seconds):
            workload()  # Warm-up: an idle worker has cold caches, and the kernel has reclaimed its pages.
        start = time.perf_counter()
        item_count = workload()
        while time.perf_counter() - start < float(min_seconds):
            item_count += workload()
        print(item_count / (time.perf_counter() - start), flush=True)


class Worker(subprocess.Popen):
    """A subprocess that runs a script which calls `serve_workloads`."""

    def __init__(self, python, script, *arguments):
        from flaxtune.process import MALLOC  # The peer's interpreter imports this module without flaxtune.

        environment = {"GLIBC_TUNABLES": MALLOC, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | os.environ
        command = [python, BENCHMARK_DIRECTORY / script, *map(str, arguments)]
        super().__init__(command, env=environment, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.description = self._read_response()

    def measure_throughput(self, workload, min_seconds=0):
        """Return items per second: of one call, or of `min_seconds` of calls after a warm-up call."""
        time.sleep(0.05)  # The previous worker's threads busy-wait briefly after its measurement.
        print(workload, min_seconds, file=self.stdin, flush=True)
        return self._read_response()

    def _read_response(self):
        line = self.stdout.readline()
        if not line:
            sys.exit(f"{self.args[1]} failed.")
        return json.loads(line)


def measure_median_throughputs(requests, min_seconds):
    """Return the median items per second of each (worker, workload) pair, measured alternately."""
    rounds = [
        [worker.measure_throughput(workload, min_seconds) for worker, workload in requests]
        for _ in range(ROUND_COUNT)
    ]
    return [statistics.median(throughputs) for throughputs in zip(*rounds, strict=True)]
