"""The files of a replay: read them a piece at a time, and put their posts in window order through a scratch folder."""

import hashlib
import logging
import os
import pickle
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.settings import ReplayOptions
from pipeline.inputs.inspection import FileCount
from pipeline.inputs.pieces import Piece, plan, read_piece
from pipeline.store.manifest import Input
from pipeline.wording import counted, moment
from policy_state.errors import EarshotError
from transforms.blocks import labelled
from transforms.parse.completion import cut_warnings, is_cut
from transforms.parse.problems import quoted
from transforms.posts import MICROSECONDS, POSTS, Parsed
from transforms.windows.sorting import MAX_BUCKETS, Outline, SeedIds, Span, as_span, by_id, by_span, reconciled

logger = logging.getLogger(__name__)

NOTHING_IN_PERIOD = "No post lies between --since and --until."

_BYTES_PER_BUCKET = 48 << 20  # of plain text
_PACKING = 3  # a compressed byte, or one of Parquet, counts for this many
_STRAY_SHARE = 0.01  # at most this share of the posts, at either end, can be strays
_STRAY_WINDOWS = 5000  # fewer empty windows than this take too little time to stop for


class Rest(NamedTuple):
    """What one block of a file held apart from the posts to be played."""

    name: str  # sorts in the order of reading
    file: str
    counts: FileCount
    outside: int  # posts left out by --since and --until
    block: Parsed

    def brief(self) -> tuple[str, str, FileCount]:
        """Only what `check_files` needs."""
        return self.name, self.file, self.counts


@dataclass(frozen=True)
class Recording:
    """Files of posts, recognised and cut into pieces that separate processes can read."""

    pieces: list[Piece]
    options: ReplayOptions

    @classmethod
    def open(cls, paths: Sequence[str], options: ReplayOptions, scratch: str) -> "Recording":
        options.period()
        return cls(plan(paths, options, scratch), options)

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    @property
    def buckets(self) -> int:
        """How many groups the ids are split into, so that one group's posts fit in memory."""
        packed = (piece.size for piece in self.pieces if piece.file.compression or piece.format == "parquet")
        return min(MAX_BUCKETS, 1 + (self.size + (_PACKING - 1) * sum(packed)) // _BYTES_PER_BUCKET)

    def read(self, index: int, seeds: Sequence[str] = ()) -> Iterator[tuple[pa.Table, Rest]]:
        """One piece's posts within the period, a block at a time. Even an empty piece gives a block."""
        piece, (since, until) = self.pieces[index], self.options.period()
        blocks = read_piece(piece, self.options.batch_size)
        for number, block in enumerate(chain([next(blocks, Parsed())], blocks)):
            posts = block.posts.filter(pc.field("time") >= since) if since else block.posts
            posts = posts.filter(pc.field("time") < until) if until else posts
            if seeds and (ids := SeedIds.among(block.profiles, seeds)).handles:
                posts = labelled(posts, ids)
            (counts := FileCount()).add(block)
            outside, rest = len(block.posts) - len(posts), replace(block, posts=POSTS.empty_table())
            yield posts, Rest(f"{index:06d}-{number:06d}", piece.file.name, counts, outside, rest)

    def check_files(self, briefs: Iterable[tuple[str, str, FileCount]]) -> list[str]:
        """Refuse the recording if one of its files held nothing usable. Otherwise, return what to warn of."""
        totals = {piece.file.name: FileCount() for piece in self.pieces}
        for _, file, counts in sorted(briefs, key=lambda brief: brief[0]):
            totals[file].merge(counts)
        has_posts = any(total.counts["posts"] for total in totals.values())
        checked = {file: total.check(file, among_posts=has_posts) for file, total in totals.items()}
        return [f"{file}: {warning}" for file, warnings in checked.items() for warning in warnings]

    def refuse_strays(self, outline: Outline, window_seconds: int) -> None:
        """Refuse a few posts that lie far from all the others, unless the user has chosen that end of the period."""
        windows, sizes = np.array(sorted(outline.sizes.items()), np.int64).reshape(-1, 2).T
        if sizes.sum() < 10:
            return
        ignored = max(1, int(_STRAY_SHARE * sizes.sum()))
        first, last = np.searchsorted(np.cumsum(sizes), [ignored, sizes.sum() - ignored - 1], "right")
        voids = np.flatnonzero(np.diff(windows) > max(_STRAY_WINDOWS, windows[last] - windows[first]))
        if len(early := voids[voids < first]) and not self.options.since:
            edge, flag, strays = windows[early[-1] + 1], "--since", sizes[: early[-1] + 1].sum()
            named = [end for end in outline.ends if end[0] < edge * window_seconds * MICROSECONDS]
            empty = edge - windows[0]
        elif len(late := voids[voids >= last]) and not self.options.until:
            edge, flag, strays = windows[late[0]] + 1, "--until", sizes[late[0] + 1 :].sum()
            named = [end for end in outline.ends if end[0] >= edge * window_seconds * MICROSECONDS]
            empty = windows[-1] + 1 - edge
        else:
            return
        examples = ", ".join(
            f"{quoted(id_)} of {moment(datetime.fromtimestamp(time / MICROSECONDS, UTC))}" for time, id_ in named
        )
        raise EarshotError(
            f"The dates of {counted(int(strays), 'post')} lie far from all the others: {examples}. That would add "
            f"{empty:,} almost empty windows. Leave them out with "
            f"{flag} {datetime.fromtimestamp(int(edge) * window_seconds, UTC):%Y-%m-%dT%H:%M:%S}, "
            f"or give {flag} a date that keeps them."
        )

    def inputs(self) -> list[Input]:
        """Each file's name, format and checksum."""
        inputs = []
        for piece in {piece.file.path: piece for piece in self.pieces}.values():
            with piece.file.open() as file:
                digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
            inputs.append(Input(name=piece.file.name, format=piece.format, sha256=digest.hexdigest()))
        return sorted(inputs, key=lambda entry: entry.name)


class Spilled(NamedTuple):
    """A value that waits in a scratch file."""

    path: str
    offset: int

    def load(self) -> Any:
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            return pickle.load(file)


def spill(values: Mapping[int, Any], folder: str) -> dict[int, Spilled]:
    """Write the values to one file in a private folder."""
    path, places = os.path.join(folder, uuid.uuid4().hex), {}
    with open(path, "wb") as file:
        for key, value in values.items():
            places[key] = Spilled(path, file.tell())
            pickle.dump(value, file, protocol=pickle.HIGHEST_PROTOCOL)
    return places


def grouped(spills: Iterable[Mapping[int, Spilled]]) -> list[tuple[int, list[Spilled]]]:
    """Where each key's values are, in order of key."""
    groups = defaultdict(list)
    for places in spills:
        for key, place in places.items():
            groups[key].append(place)
    return sorted(groups.items())


@dataclass(frozen=True)
class SortedRecording:
    """A recording in window order, which can be read any number of times while its scratch folder lasts."""

    spans: list[Span]
    parts: dict[int, list[Spilled]]
    spilled_rests: list[Spilled]
    first_time: int
    scratch: str
    pieces: list[Piece]

    @property
    def windows(self) -> range:
        return range(self.spans[0].start, self.spans[-1].stop)

    @property
    def seeds(self) -> list[str]:
        """As the recording spells them."""
        return self.spans[0].seeds

    def block(self, span: Span) -> pa.Table:
        return as_span(span.start, map(Spilled.load, self.parts[span.start]), self.spans)

    def rests(self) -> Iterator[Rest]:
        return map(Spilled.load, self.spilled_rests)

    def with_window(self, window_seconds: int, span_posts: int) -> "SortedRecording":
        """The same posts in windows of another length."""
        outline = Outline.join(Outline.of(self.block(span), window_seconds, self.seeds) for span in self.spans)
        spans = outline.spans(window_seconds, self.seeds, span_posts)
        parts = grouped(spill(by_span(self.block(span), spans, window_seconds), self.scratch) for span in self.spans)
        return replace(self, spans=spans, parts=dict(parts))


def put_in_order(
    recording: Recording,
    window_seconds: int,
    scratch: str,
    *,
    seeds: Sequence[str] = (),
    classify: Callable[[pa.Table], pa.Table] = lambda block: block,
) -> SortedRecording:
    """The steps of `SortByWindow` in this process, without Beam."""
    outline, buckets, rests = Outline(), [], []
    for index in range(len(recording.pieces)):
        for posts, rest in recording.read(index, seeds):
            rests.append(spill({0: rest}, scratch)[0])
            if len(posts):
                outline = Outline.join([outline, Outline.of(posts, window_seconds, seeds)])
                buckets.append(spill(by_id(classify(posts), recording.buckets), scratch))
    recording.check_files(place.load().brief() for place in rests)
    recording.refuse_strays(outline, window_seconds)
    if not (spans := outline.spans(window_seconds, seeds, recording.options.batch_size)):
        raise EarshotError(NOTHING_IN_PERIOD)
    spilled, cut = [], 0
    for _, parts in grouped(buckets):
        posts = reconciled(map(Spilled.load, parts))
        spilled.append(spill(by_span(posts, spans, window_seconds), scratch))
        cut += is_cut(posts).true_count
    for warning in cut_warnings(cut, outline.sizes.total()):
        logger.warning("%s", warning)
    return SortedRecording(spans, dict(grouped(spilled)), rests, outline.ends[0][0], scratch, recording.pieces)
