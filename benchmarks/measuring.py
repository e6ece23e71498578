"""Measure a command together with every process that it starts."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

HERE = Path(__file__).resolve().parent.parent
_PARTS = {"kafka.Kafka": "broker", "capture": "connector", "run": "pipeline", "archive": "archiver"}


class Cost(NamedTuple):
    wall: float
    cpu: float
    peak_gb: float
    parts: dict[str, float]  # the CPU seconds of a live study's processes, as last seen
    printed: str

    def __str__(self) -> str:
        parts = "".join(f", {name} {seconds:.1f}" for name, seconds in sorted(self.parts.items()))
        return f"{self.wall:.1f} s, {self.peak_gb:.2f} GB, {self.cpu:.1f} CPU s{parts}"


def python_of(checkout: Path) -> list[object]:
    """The start of a command that runs Python with this checkout's Earshot, in its own .venv if it has one."""
    python = own if (own := checkout / ".venv" / "bin" / "python").exists() else sys.executable
    # Its children must not find another Earshot in the current folder either.
    return ["env", "PYTHONSAFEPATH=1", f"PYTHONPATH={checkout}{os.pathsep}{checkout / 'benchmarks'}", python]


def family(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


def memory_gb(pid: int) -> float:
    """Resident memory, summed over a process and its descendants. Shared pages count once for each."""
    total = 0
    for process in family(pid):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total / 1e9


def measure(command: list[object], cores: int) -> Cost:
    allowed, parts = sorted(os.sched_getaffinity(0))[:cores], {}
    before, began, peak = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic(), 0.0
    with tempfile.TemporaryFile("w+") as output:
        with subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, preexec_fn=lambda: os.sched_setaffinity(0, allowed)
        ) as process:
            while process.poll() is None:
                peak = max(peak, memory_gb(process.pid))
                for child in family(process.pid)[1:]:
                    with suppress(psutil.Error):
                        parts |= {_PARTS[word]: sum(child.cpu_times()[:2]) for word in _PARTS.keys() & child.cmdline()}
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.3)
        output.seek(0)
        printed = output.read()
    if process.returncode:
        raise SystemExit(f"{printed}\n{command} failed")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return Cost(time.monotonic() - began, cpu, peak, parts, printed)
