"""Results go to standard output and progress to standard error, and neither takes text for markup."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

from pipeline.wording import duration, printable

REPORT_SECONDS = 30.0

stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(*lines: str) -> None:
    """Print results. No line is wrapped, and whatever a terminal would obey in one is spelled out."""
    for line in lines:
        stdout.print(printable(line), soft_wrap=True)


def remark(*lines: str) -> None:
    """Print like `say`, but apart from the results, which a script may be reading."""
    for line in lines:
        stderr.print(printable(line), soft_wrap=True)


def warn(*warnings: str) -> None:
    remark(*(f"Warning: {warning}" for warning in warnings))


@contextmanager
def progress_bars(*stages: str) -> Iterator[Callable[[dict[str, float]], None]]:
    """Gives a function that shows the share done of each stage: as bars or, when redirected, in a line now and then."""
    latest, is_over, began = dict.fromkeys(stages, 0.0), threading.Event(), time.monotonic()

    def report() -> None:
        while not (stderr.is_terminal or is_over.wait(REPORT_SECONDS)):
            shares = ", ".join(f"{stage} {share:.0%}" for stage, share in latest.items())
            remark(f"After {duration(time.monotonic() - began)}: {shares}")

    with Progress(console=stderr, transient=True, disable=not stderr.is_terminal) as bars:
        tasks = {stage: bars.add_task(stage.capitalize(), total=1) for stage in stages}

        def show(done: dict[str, float]) -> None:
            for stage, task in tasks.items():
                latest[stage] = done.get(stage, 0)
                bars.update(task, completed=latest[stage])

        threading.Thread(target=report, daemon=True).start()
        try:
            yield show
        finally:
            is_over.set()
