"""Close one live window: what the policy may learn from it, and what the run directory keeps of it."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import astuple, replace

from policy_state.arrays import Bools, Ints
from policy_state.feedback import Choice
from transforms.blocks import with_column
from transforms.classify.analyser import Analyser
from transforms.loop import Found, Loop
from transforms.messages import Messages
from transforms.parse.records import profiles_in
from transforms.polling import Request
from transforms.posts import MICROSECONDS, Deletion, Rejected, latest_profiles, profile_table
from transforms.windows.arrivals import Arrivals, Note
from transforms.windows.ledger import Ledger, as_caught, stored_posts, table_from_rows, truth
from transforms.windows.sorting import without_copies
from transforms.windows.state import Step, is_recent
from transforms.windows.wire import Gap, Seal, WindowStats


@dataclass(frozen=True, kw_only=True)
class ClosedWindow:
    """A window that the policy can learn from. Its rows take longer to make, so the next set does not wait for them."""

    step: Step
    outcome: WindowStats
    choice: Choice
    length: int
    analyser: Analyser
    messages: Messages
    is_match: Bools  # which messages only a scan of everyone showed
    history: Messages  # from before their authors were followed: stored, but no part of any count
    notes: list[Note]
    seconds: dict[str, float]
    requests: list[Request] | None  # where sources are polled
    gaps: list[Gap]

    def tables(self, found: Found, *, keep_matches: bool) -> dict[str, pa.Table]:
        messages, window = self.messages, self.choice.window
        everything = np.arange(len(messages))
        on_topic = messages.on_topic(everything, self.analyser)
        delivered = np.flatnonzero(~self.is_match)
        stored = np.flatnonzero(~self.is_match | on_topic) if keep_matches else delivered
        ledger = Ledger(self.length)
        ledger.note_window(self.choice, self.step.seen, on_topic[stored], self.seconds, self.requests or ())
        ledger.note_found(window + 1, found)
        tables, gaps = ledger.tables(), table_from_rows(Gap.__struct_fields__, [astuple(gap) for gap in self.gaps])
        tables |= {
            "posts": self._posts(messages, stored),
            "profiles": self._profiles(stored),
            "gaps": pa.concat_tables([gaps, tables["gaps"]], promote_options="permissive"),
            "rejected": table_from_rows(Rejected._fields, [note.rejected for note in self.notes if note.rejected]),
            "deletions": table_from_rows(
                Deletion._fields, [deletion for note in self.notes for deletion in note.deletions]
            ),
        }
        if len(self.history):
            history = self._posts(self.history, np.arange(len(self.history)))
            tables["posts"] = pa.concat_tables([tables["posts"], history])
        if self.step.seen.scanned or self.is_match.any():
            tables["truth"] = truth(messages, everything[on_topic], delivered[on_topic[delivered]], self.analyser)
        return tables

    def _posts(self, messages: Messages, stored: Ints) -> pa.Table:
        why, length = messages.column("why", stored), self.length * MICROSECONDS
        late = messages.column("late", stored)
        posts = stored_posts(messages, stored, why, self.analyser, self.length)
        if self.requests is not None:
            return as_caught(posts, posts["window_start"].to_numpy(), messages.column("clock", stored).to_numpy())
        # A late post is filed under the window that it happened in.
        happened = pc.multiply(pc.divide(messages.column("clock", stored), length), length)
        starts = pc.coalesce(pc.if_else(late, happened, None), posts["window_start"])
        return with_column(posts, "window_start", starts)

    def _profiles(self, stored: Ints) -> pa.Table:
        """Those that the connector fetched, and those inside each author's last stored post."""
        stored = stored[self.messages.table["has_profiles"].to_numpy()[stored]]
        last_posts = dict(zip(self.messages.author[stored].tolist(), stored.tolist(), strict=True))
        payloads = self.messages.column("raw", np.fromiter(last_posts.values(), np.int64)).to_pylist()
        inside = [profile for raw in payloads for profile in profiles_in(raw.encode())]
        return latest_profiles(profile_table([*inside, *(profile for note in self.notes for profile in note.profiles)]))


def close_window(loop: Loop, arrivals: Arrivals, analyser: Analyser) -> ClosedWindow:
    """Sum up all that arrived for the loop's open window. This changes nothing."""
    assert loop.choice is not None
    window, length = loop.choice.window, loop.rules.window_seconds
    seal = seal_of(arrivals)
    notes = sorted({note.serial: note for note in arrivals.notices.notes}.values(), key=lambda note: note.serial)
    shortfall = _shortfall(seal, arrivals.records()[window])
    seconds = _seconds_watched(seal) if seal else {}
    requests = _requests(seal, loop.choice, shortfall) if seal else []

    is_history = pc.equal(arrivals.posts["why"], "history").to_numpy()
    heard = arrivals.posts.filter(~is_history) if is_history.any() else arrivals.posts
    posts = without_copies(heard)
    again = is_recent(loop, posts["id_hash"].to_numpy())
    messages = Messages(posts.filter(~again) if again.any() else posts)
    on_time = np.flatnonzero(~messages.table["late"].to_numpy())
    is_match = pc.equal(messages.table["why"], "matched").to_numpy()

    trusted = seal is not None and shortfall is None
    lost = [gap for gap in seal.gaps if gap.lost] if seal else []
    deaf = [gap for gap in lost if not gap.paused]  # matches come even then
    followed = [account for account, watched in seconds.items() if trusted and 2 * watched >= length]
    seen = loop.summarise(
        messages,
        on_time[~is_match[on_time]],
        analyser,
        window=window,
        followed=followed + [request.account for request in requests if not request.failure],
        active=[*messages.authors(on_time), *(account for note in notes for account in note.active)],
        sample_rate=seal.sample_rate if seal and trusted and not _is_most_of(length, lost) else 0.0,
        matched=on_time[is_match[on_time]],
        complete=trusted and not _is_most_of(length, deaf),
        requests=requests,
    )
    step = Step(seen, messages.table["id_hash"].to_numpy(), seal.sealed_at if seal else loop.sealed_at)
    outcome = WindowStats(
        final=bool(seal and seal.final),
        sealed_at=step.sealed_at,
        requested=len(loop.choice.accounts),
        applied=len(seen.followed),
        duplicates=len(heard) - len(messages),
        skipped=sum(note.is_empty for note in notes),
        last_event=pc.max(arrivals.posts["clock"]).as_py(),
    )
    return ClosedWindow(
        step=step,
        outcome=outcome,
        choice=loop.choice,
        length=length,
        analyser=analyser,
        messages=messages,
        is_match=is_match,
        history=Messages(without_copies(arrivals.posts.filter(is_history))),
        notes=notes,
        seconds=seconds,
        requests=requests if loop.rules.page else None,
        gaps=_gaps(window * length * MICROSECONDS, length * MICROSECONDS, seal, notes, shortfall),
    )


def seal_of(arrivals: Arrivals) -> Seal | None:
    """One window's seal. Its copies should agree; if they do not, the earliest counts, whichever arrived first."""
    return min(arrivals.notices.seals, key=lambda seal: (seal.sealed_at, seal.partition), default=None)


def _requests(seal: Seal, choice: Choice, shortfall: str | None) -> list[Request]:
    """In the order of the choice, as a replay has them. If records were lost, none of them can be learned from."""
    place = {account: index for index, account in enumerate(choice.accounts)}
    ordered = sorted(seal.requests, key=lambda request: place.get(request.account, len(place)))
    return [replace(request, failure=request.failure or shortfall) for request in ordered]


def _is_most_of(length: int, gaps: list[Gap]) -> bool:
    return 2 * sum(gap.end - gap.start for gap in gaps) > length * MICROSECONDS


def _gaps(start: int, length: int, seal: Seal | None, notes: list[Note], shortfall: str | None) -> list[Gap]:
    gaps = [Gap(loss.time or start, loss.time or start, loss.cause) for note in notes for loss in note.losses]
    if shortfall:
        gaps.append(Gap(start, start + length, shortfall))
    return sorted([*gaps, *(seal.gaps if seal else [])], key=lambda gap: gap.start)


def _shortfall(seal: Seal | None, records: int) -> str | None:
    if seal is None:
        return "incomplete: the window's seal never reached the pipeline"
    if records < seal.count:
        return f"incomplete: {records} of the window's {seal.count} records reached the pipeline"
    return None


def _seconds_watched(seal: Seal) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for group in seal.watched:
        length = sum(max(0, end - start) for start, end in group.spans) / MICROSECONDS
        for account in group.accounts:
            seconds[account] = min(seconds[account] + length, seal.window_seconds)
    return dict(seconds)
