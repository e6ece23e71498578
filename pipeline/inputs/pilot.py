"""Read what a study starts from: its seeds, and its pilot, which is earlier posts that show who writes on the topic."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from pipeline.config.settings import ReplayOptions, Settings
from pipeline.inputs.inspection import Inspection, read_whole
from pipeline.inputs.recording import Recording
from pipeline.store import files
from pipeline.store.manifest import Input
from pipeline.wording import counted, moment
from policy_state.errors import EarshotError
from transforms.blocks import Classification, classify_posts
from transforms.classify.analyser import frozen, load_analyser
from transforms.loop import Loop
from transforms.messages import Messages
from transforms.parse.lists import read_accounts
from transforms.posts import MICROSECONDS
from transforms.windows.sorting import in_time_order, with_windows

_EVIDENCE = ["id", "author", "time", "kind", "target", "on_topic"]  # texts are dropped once they are classified


def read_seeds(settings: Settings, read: Callable[[str], list[str]] | None = None) -> list[str]:
    """The accounts that a study starts from. A live source may have its own way to `read` their file."""
    if settings.seeds is None:
        if settings.rules.discover == "interactions" and not settings.rules.sample_rate and not settings.pilot:
            raise EarshotError(
                "Discovery by interactions needs somewhere to start: give seeds (a file of accounts) or a pilot."
            )
        return []
    return (read or read_accounts)(settings.seeds)


class PilotPosts(NamedTuple):
    """A pilot's distinct posts in time order, with what a run should record of it."""

    posts: pa.Table
    inputs: list[Input]
    warnings: list[str]

    def messages(self, window_seconds: int) -> Messages:
        return Messages(with_windows(self.posts, window_seconds))


def read_pilot(settings: Settings, reading: ReplayOptions) -> PilotPosts | None:
    """The study's pilot, judged by the study's topic; None if it has none."""
    if settings.pilot is None:
        return None
    how, report = Classification(topic=frozen(settings.topic)), Inspection()
    with files.scratch_folder() as scratch:
        recording = _opened(settings.pilot, reading, scratch)
        blocks = read_whole(recording.pieces, scratch, report)
        posts = in_time_order(pa.concat_tables(classify_posts(posts, how).select(_EVIDENCE) for posts, _ in blocks))
        inputs = recording.inputs()
    notes = ((file.name, note.removeprefix(f"{file.name}: ")) for file in report.files for note in file.notes)
    warnings = [f"In the pilot, {name}: {note}" for name, note in notes]
    warnings += [f"{counted(report.rejected, 'record')} of the pilot could not be used."] if report.rejected else []
    if load_analyser(how.topic).has_topic and not pc.any(posts["on_topic"]).as_py():
        warnings.append("No post of the pilot is on topic, so it gives little more than names.")
    return PilotPosts(posts, inputs, warnings)


def prime(loop: Loop, settings: Settings, reading: ReplayOptions | None = None) -> PilotPosts | None:
    """Teach a new loop what the study's pilot shows. The pilot that is returned keeps only its last post."""
    if (pilot := read_pilot(settings, reading or ReplayOptions())) is None:
        return None
    loop.unlisted += loop.prime(pilot.messages(settings.rules.window_seconds), load_analyser(settings.topic))
    return pilot._replace(posts=pilot.posts.take([len(pilot.posts) - 1]))


def refuse_overlap(pilot: PilotPosts | None, first_time: int) -> None:
    """A pilot that reaches into the replayed stream would tell the policy the future."""
    if pilot and (last_time := pilot.posts["time"][-1].value) >= first_time:
        last, first = (datetime.fromtimestamp(time / MICROSECONDS, UTC) for time in (last_time, first_time))
        raise EarshotError(
            f"The pilot overlaps the stream: its last post is of {moment(last)}, and the stream begins at "
            f"{moment(first)}. Use an earlier pilot, or --since {last + timedelta(seconds=1):%Y-%m-%dT%H:%M:%S}."
        )


def _opened(path: str, reading: ReplayOptions, scratch: str) -> Recording:
    """The pilot often comes from the same tool as the stream, but it may lack the columns that were named for that."""
    options = ReplayOptions(date_order=reading.date_order, timezone=reading.timezone, encoding=reading.encoding)
    if reading.columns:
        with suppress(EarshotError):
            return Recording.open([path], replace(options, columns=reading.columns), scratch)
    return Recording.open([path], options, scratch)
