"""Put a recording in window order through a scratch folder, so that memory does not limit its size."""

import os
import pickle
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.inputs.recording import NOTHING_IN_PERIOD, Recording, Rest
from policy_state.errors import EarshotError
from transforms.windows.sorting import Outline, Span, as_span, by_id, by_span, reconciled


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
        for posts, rest in recording.read(index):
            rests.append(spill({0: rest}, scratch)[0])
            if len(posts):
                outline = Outline.join([outline, Outline.of(posts, window_seconds, seeds)])
                buckets.append(spill(by_id(classify(posts), recording.buckets), scratch))
    recording.check_files(place.load().brief() for place in rests)
    recording.refuse_strays(outline, window_seconds)
    if not (spans := outline.spans(window_seconds, seeds, recording.options.batch_size)):
        raise EarshotError(NOTHING_IN_PERIOD)
    distinct = (reconciled(map(Spilled.load, parts)) for _, parts in grouped(buckets))
    parts = grouped(spill(by_span(posts, spans, window_seconds), scratch) for posts in distinct)
    return SortedRecording(spans, dict(parts), rests, outline.ends[0][0], scratch)
