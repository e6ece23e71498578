"""What every runner shares: Beam's options, the way to open and run a job, and the reading of its failures."""

import argparse
import difflib
import logging
import re
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import apache_beam as beam
import grpc
from apache_beam.options.pipeline_options import PipelineOptions

from pipeline.config.kafka import KafkaSettings
from pipeline.runners import patches
from policy_state.errors import EarshotError

KeyValue = tuple[bytes, bytes]  # a record of Kafka's

# Beam carries a failure only as the text of a traceback, so one that the user can mend is recovered from there.
# These are where it logs a failed bundle. The root logger has the messages of a job server.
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


def parse_options(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The options of the Python SDK, and the arguments left over."""
    parsers: list[argparse.ArgumentParser] = []
    PipelineOptions([]).get_all_options(add_extra_args_fn=parsers.append)  # Beam hands its parser to this function
    (parser,) = parsers
    parser.exit_on_error = False
    try:
        return parser.parse_known_args(list(arguments))
    except argparse.ArgumentError as error:
        raise EarshotError(f"A Beam option is wrong: {error}") from None


def refuse_unknown(unparsed: Sequence[str], runner_options: Collection[str] = ()) -> None:
    """Refuse what is neither one of the runner's own options nor the value that follows it. Beam would only warn."""
    takes_value = False
    for argument in unparsed:
        flag, equals, _ = argument.partition("=")
        if flag.startswith("--") and flag[2:] in runner_options:
            takes_value = not equals
        elif takes_value and not flag.startswith("--"):
            takes_value = False
        else:
            close = difflib.get_close_matches(flag.lstrip("-"), [*vars(parse_options([])[0]), *runner_options], 1, 0.8)
            advice = f"Did you mean Beam's --{close[0]}?" if close else "See --help."
            raise EarshotError(f"{flag} is not an option of this command or of the Beam runner. {advice}")


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """What a runner is told of its job."""

    name: str
    streaming: bool
    workers: int
    options: PipelineOptions
    unparsed: list[str]  # arguments that the Python SDK does not know, though a runner in Java may


class Runner(ABC):
    """An empty Beam pipeline, a way for it to read and write Kafka, and a way to run it."""

    is_local = False
    streaming_defaults: tuple[str, ...] = ()  # Beam options, which the user's own override
    pipeline: beam.Pipeline

    def __init__(self, job: JobOptions, cleanup: ExitStack) -> None:
        self._job = job
        self._cleanup = cleanup

    @abstractmethod
    def read(self, kafka: KafkaSettings, topic: str, since_ms: int | None) -> beam.PTransform:
        """Endless lists of (key, value) bytes: each partition in order, from its first record since `since_ms`."""

    @abstractmethod
    def write(self, kafka: KafkaSettings, topic: str) -> beam.PTransform:
        """Writes (key, value) bytes at least once."""

    @abstractmethod
    def _execute(self, reported: Reported) -> None:
        """Run the graph to its end, and leave nothing running if interrupted."""

    def run(self) -> None:
        """Block until the job ends.

        Ctrl-C cancels it. That is how a streaming job ends, so this returns. A batch job is left unfinished,
        so there the KeyboardInterrupt goes on.
        """
        with intercepted() as reported, patches.state_weighed_alone():
            try:
                self._execute(reported)
            except (Exception, KeyboardInterrupt) as error:
                if was_interrupt(error):
                    if not self._job.streaming:
                        raise KeyboardInterrupt from None
                elif message := mendable_cause(error):
                    raise EarshotError(message) from error
                else:
                    raise

    def _new_pipeline(self, runner: beam.runners.PipelineRunner) -> beam.Pipeline:
        try:
            return beam.Pipeline(runner, self._job.options)
        except ValueError as error:
            raise EarshotError(f"Beam refuses these options. {error}") from None


@contextmanager
def open_runner(arguments: Sequence[str], *, job: str, streaming: bool, workers: int = 1) -> Iterator[Runner]:
    """A runner with an empty pipeline. `workers` is the number of processes for a local batch job."""
    known, unparsed = parse_options(arguments)
    kind = _runner_type(known.runner or "local")
    # The strictest rule for a name is Dataflow's: lower-case letters, digits and dashes, from a letter on.
    name = known.job_name or "-".join(["earshot", *re.findall("[a-z0-9]+", job.lower().removeprefix("earshot"))])
    defaults = kind.streaming_defaults if streaming else ()
    beam_options = PipelineOptions([*defaults, *arguments], streaming=streaming, job_name=name, runner=None)
    with ExitStack() as cleanup:
        yield kind(
            JobOptions(name=name, streaming=streaming, workers=workers, options=beam_options, unparsed=unparsed),
            cleanup,
        )


def _runner_type(name: str) -> type[Runner]:
    """Imports only the one asked for, so that a local replay and its workers never load Kafka's clients."""
    match name.rpartition(".")[2].lower().removesuffix("runner"):
        # Beam's DirectRunner is a switch that may download Prism. Here it always means the runner in this process.
        case "local" | "direct" | "fnapi":
            from pipeline.runners.local import LocalRunner

            return LocalRunner
        case "flink":
            from pipeline.runners.flink import FlinkRunner

            return FlinkRunner
        case "dataflow":
            from pipeline.runners.dataflow import DataflowRunner

            return DataflowRunner
    raise EarshotError(f"Earshot does not run on {name}. Use --runner local, flink or dataflow.")
