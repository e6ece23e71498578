"""Measure a command together with every process that it starts."""

import os
import resource
import subprocess
import time
from contextlib import suppress
from typing import NamedTuple

import psutil


class Cost(NamedTuple):
    wall: float
    cpu: float
    peak_gb: float


def memory_gb(pid: int) -> float:
    """Resident memory, summed over a process and its descendants. Shared pages count once for each."""
    total = 0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                total += process.memory_info().rss
    return total / 1e9


def measure(command: list[object], cores: int) -> Cost:
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    before, began, peak = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic(), 0.0
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, preexec_fn=lambda: os.sched_setaffinity(0, allowed)
    ) as process:
        while process.poll() is None:
            peak = max(peak, memory_gb(process.pid))
            time.sleep(0.2)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return Cost(time.monotonic() - began, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, peak)
