"""Recover a failure that the user can mend from the tracebacks in which Beam carries it."""

import logging
import re
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from pipeline.runners import patches
from policy_state.errors import EarshotError

# Where Beam logs a failed bundle. The root logger has the messages of a job server.
_LOGGERS = (*(f"apache_beam.runners.{name}" for name in ("common", "worker.sdk_worker", "worker.data_plane")), "root")
_END_OF_MESSAGE = r" \[while running '|\n+(?:\tat |Traceback |During handling |The above exception )|\s*\Z"


def mendable_cause(error: BaseException) -> str | None:
    """The message of the EarshotError or OSError behind this failure, if there is one."""
    if isinstance(error, EarshotError):
        return re.split(_END_OF_MESSAGE, str(error))[0]
    return cause_in(describe(error))


def describe(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


def was_interrupt(error: BaseException | None) -> bool:
    """Beam wraps even a KeyboardInterrupt that is raised inside a DoFn."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or was_interrupt(error.__context__))


class Reported(logging.Filter):
    """Keeps the traceback of a mendable failure or an interrupt out of the log, and remembers the first message."""

    message: str | None = None
    _silent = False

    def silence(self) -> None:
        """The job is over, and what workers say as their connections close is of no interest."""
        self._silent = True

    def filter(self, record: logging.LogRecord) -> bool:
        if self._silent:
            return False
        if record.levelno < logging.ERROR:
            return True
        text = logging.Formatter().format(record)
        cause = cause_in(text)
        self.message = self.message or cause
        # A broken data stream is only the echo of a failure that is reported by itself.
        return cause is None and "KeyboardInterrupt" not in text and "inputs in the data plane" not in text


@contextmanager
def intercepted() -> Iterator[Reported]:
    """Keep the tracebacks of mendable failures from the user while a job runs."""
    reported = Reported()
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(reported)
    report, earlier = threading.excepthook, set(threading.enumerate())
    lingering: set[threading.Thread] | None = None  # once the job is over, its threads that have yet to notice

    def report_unless_hung_up(failure: threading.ExceptHookArgs) -> None:
        is_the_jobs = lingering is None or failure.thread in lingering
        if not (is_the_jobs and isinstance(failure.exc_value, grpc.RpcError)):
            report(failure)

    threading.excepthook = report_unless_hung_up
    try:
        with patches.quiet_workers():
            yield reported
    finally:
        lingering = set(threading.enumerate()) - earlier
        if not lingering:
            threading.excepthook = report
        for name in _LOGGERS:
            logging.getLogger(name).removeFilter(reported)


def cause_in(text: str) -> str | None:
    """The message of the first EarshotError or OSError in the text of a traceback."""
    ours = "|".join(re.escape(f"{kind.__module__}.{kind.__qualname__}") for kind in _family(EarshotError))
    for start in (f"(?:{ours}): ", r"Error: (?=\[Errno \d+\])"):
        if found := re.search(f"{start}(.*?)(?:{_END_OF_MESSAGE})", text, re.DOTALL):
            return found[1]
    return None


def _family(kind: type[Exception]) -> list[type[Exception]]:
    return [kind, *(member for child in kind.__subclasses__() for member in _family(child))]
