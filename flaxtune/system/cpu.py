"""Detecting the CPU's instruction sets."""

import platform
from pathlib import Path


def get_cpu_features() -> str:
    """Return the line of /proc/cpuinfo that lists the instruction sets, or else the processor's name."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    return next((line for line in lines if line.startswith(("flags", "Features"))), platform.processor())
