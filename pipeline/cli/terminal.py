"""Results go to standard output and progress to standard error, and neither takes text for markup."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True)


@contextmanager
def progress_bars(*stages: str) -> Iterator[Callable[[dict[str, float]], None]]:
    """Gives a function that shows the share done of each stage."""
    with Progress(console=stderr, transient=True, disable=not stderr.is_terminal) as bars:
        tasks = {stage: bars.add_task(stage.capitalize(), total=1) for stage in stages}

        def show(done: dict[str, float]) -> None:
            for stage, task in tasks.items():
                bars.update(task, completed=done.get(stage, 0))

        yield show
