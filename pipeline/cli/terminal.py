"""Results go to standard output, progress to standard error, and users' text stays text on both."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True)

# Control characters, the marks that reorder a line, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, keep_lines: bool = False) -> str:
    """Spell out the characters that a terminal would obey."""
    return _UNPRINTABLE.sub(lambda match: match[0] if keep_lines and match[0] == "\n" else ascii(match[0])[1:-1], text)


@contextmanager
def progress_bars(*stages: str) -> Iterator[Callable[[dict[str, float]], None]]:
    """Gives a function that shows the share done of each stage."""
    with Progress(console=stderr, transient=True, disable=not stderr.is_terminal) as bars:
        tasks = {stage: bars.add_task(stage.capitalize(), total=1) for stage in stages}

        def show(done: dict[str, float]) -> None:
            for stage, task in tasks.items():
                bars.update(task, completed=done.get(stage, 0))

        yield show
