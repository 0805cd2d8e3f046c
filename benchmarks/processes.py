"""Timing of whole processes with empty caches."""

import os
import subprocess
import sys
import time
from typing import NamedTuple

import matplotlib
from huggingface_hub.constants import HF_HOME

FLAXTUNE_COMMAND = [sys.executable, "-m", "flaxtune"]


class ProcessResult(NamedTuple):
    seconds: float
    peak_megabytes: float
    start_time: float
    output: str


def time_process(command, work_directory, **environment_overrides):
    """Run `command` with its caches in `work_directory`/cache. Exit with its output if it fails."""
    environment = os.environ | {
        "HF_HOME": HF_HOME,
        "HF_HUB_OFFLINE": "1",
        "XDG_CACHE_HOME": str(work_directory / "cache"),
        "MPLCONFIGDIR": matplotlib.get_cachedir(),  # The font cache is built once per machine.
    }
    log_path = work_directory / "log"
    with open(log_path, "w") as log:
        start_time = time.time()
        process = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, env=environment | environment_overrides
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.time() - start_time
    output = log_path.read_text()
    if status:
        sys.exit(output)
    return ProcessResult(seconds, usage.ru_maxrss / 1024, start_time, output)
