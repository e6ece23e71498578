"""report.html: one page that needs no script, no network and no other file."""

import logging
import math
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.results import charts
from pipeline.results.coverage import FEWEST_HITS, gaps_of, missed_of, polling_of, truth_of
from pipeline.results.methods import facts_of, methods_paragraph
from pipeline.results.profiles import Withheld
from pipeline.results.protocol import StudyProtocol, protocol_of, topic_phrase
from pipeline.results.ranking import ranking_of, rate_phrase
from pipeline.results.snapshot import Snapshot
from pipeline.results.status import status_of
from pipeline.results.templates import render
from pipeline.store import files
from pipeline.store.erasure import without
from pipeline.store.run import RunDirectory
from pipeline.store.tables import TABLES, conform, window_numbers
from pipeline.wording import printable
from policy_state.accounts import hash_texts
from transforms.classify.spec import TopicSpec
from transforms.classify.suggestions import Suggestion, suggest
from transforms.classify.words import one_line

_log = logging.getLogger(__name__)

_TOP_ACCOUNTS = 10
_REFRESH_SECONDS, _LONGEST_WAIT = 60, 300
_RECENT_POSTS = 20_000
_QUOTE_LENGTH = 280
_COLUMNS = [name for name in TABLES["posts"].names if name != "raw"]


def write_report(run: RunDirectory) -> str:
    """Write the run's report.html, and return its path."""
    # Writers take turns, so that a page begun before `forget` cannot land after the one that `forget` writes.
    with run.lock("report"):
        files.write(run.file("report.html"), report_page(run).encode())
    return run.file("report.html")


class Refresher:
    """Keeps a live run's report current: every minute if it is quick to write, and at least every five."""

    def __init__(self, run: RunDirectory) -> None:
        self._run, self._path = run, run.file("report.html")
        self._due = time.monotonic() + _REFRESH_SECONDS
        self._written = False

    def refresh(self, *, now: bool = False) -> None:
        began = time.monotonic()
        # A deletion removes the page if that quotes the post.
        if not (now or began >= self._due or (self._written and not files.exists(self._path))):
            return
        self._written = False
        try:
            write_report(self._run)
            self._written = True
        except Exception:  # a capture matters more than its report
            _log.exception("Could not refresh the report.")
        took = time.monotonic() - began
        self._due = began + took + min(max(_REFRESH_SECONDS, 100 * took), _LONGEST_WAIT)


def report_page(run: RunDirectory) -> str:
    snapshot = Snapshot.of(run)
    protocol, ranking, totals = protocol_of(snapshot), ranking_of(snapshot), snapshot.rows("windows")
    recent = _recent_posts(snapshot, totals)
    withheld = snapshot.withheld(recent)
    productive = ranking.filter((pc.field("on_topic") > 0) | (pc.field("received") > 0))
    top = [row | {"quote": _quote(snapshot, withheld, recent, row)} for row in productive[:_TOP_ACCOUNTS].to_pylist()]
    windows = snapshot.windows
    timeline = charts.TimeAxis(windows.start, windows.stop, snapshot.summary.window_seconds) if windows else None
    page = render(
        "report.html",
        edit=withheld.unnamed,  # a withheld account may also be named in a gap's cause, a keyword or a setting
        summary=snapshot.summary,
        held=snapshot.posts_held,
        status=status_of(snapshot),
        now=datetime.now(UTC),
        protocol=protocol,
        topic=topic_phrase(protocol.settings_now),
        methods=methods_paragraph(snapshot, protocol),
        facts=facts_of(protocol),
        truth=truth_of(snapshot),
        missed=missed_of(snapshot),
        gaps=gaps_of(snapshot),
        polling=polling_of(snapshot),
        withheld=withheld,
        named=lambda accounts: withheld.named(snapshot.profiles, accounts),
        followed=len(ranking),
        productive=len(productive),
        top=top,
        rate_phrase=rate_phrase,
        fewest_hits=FEWEST_HITS,
        concentration=list(_concentration(ranking)),
        charts=charts,
        timeline=timeline,
        totals=totals,
        following=timeline and len(ranking) and charts.following_of(snapshot, timeline, ranking),
        suggestions=_suggestions(recent, protocol, withheld),
    )
    # Markup is escaped by the template; this is for whoever prints the file, and for marks that reorder a line.
    return printable(page, keep_lines=True)


def _concentration(ranking: pa.Table) -> Iterator[tuple[int, float, float]]:
    """The shares of on-topic posts and of time watched that fell to the 1, 10, 100... accounts that wrote most."""
    writers = ranking.filter(pc.field("on_topic") > 0).sort_by([("on_topic", "descending")])
    if not len(writers):
        return
    posts, hours = np.cumsum(writers["on_topic"].to_numpy()), np.cumsum(writers["hours"].to_numpy())
    for count in [*(10**power for power in range(math.ceil(math.log10(len(writers))))), len(writers)]:
        yield count, posts[count - 1] / posts[-1], hours[count - 1] / pc.sum(ranking["hours"]).as_py()


class Quote(NamedTuple):
    text: str
    time: datetime
    url: str | None
    mark: str  # the hash of its id, by which a deletion can tell that the page quotes it


def _recent_posts(snapshot: Snapshot, windows: pa.Table) -> pa.Table:
    """The latest posts, as many as are quick to go through. `windows` is the run's table of that name."""
    numbers = window_numbers(windows, snapshot.summary.window_seconds)
    later = np.cumsum(windows["posts"].to_numpy()[::-1])
    wanted = numbers[-1 - np.searchsorted(later, _RECENT_POSTS) :]
    span = range(wanted[0], wanted[-1] + 1) if len(wanted) else range(0)
    return snapshot.rows("posts", _COLUMNS, windows=span)[-_RECENT_POSTS:]


def _quote(snapshot: Snapshot, withheld: Withheld, recent: pa.Table, row: dict[str, Any]) -> Quote | None:
    """The latest on-topic post in an account's own words. A repost has someone else's."""
    account, last = row["account"], row["last_on_topic"]
    if last is None or account in withheld:
        return None
    its_own = (pc.field("author") == account) & pc.field("on_topic") & (pc.field("kind") != "repost")
    posts = recent.filter(its_own)
    if not len(posts):
        posts = snapshot.rows("posts", _COLUMNS, windows=range(last, last + 1), where=its_own)
    for post in snapshot.with_links(posts).sort_by([("time", "descending")]).to_pylist():
        # A link card or an image's description may be all there is; but a quoted post is again someone else's.
        attached = None if post["quoted"] else post["attached"]
        if text := one_line(withheld.unnamed(" — ".join(filter(None, [post["text"], attached])))):
            shown = text if len(text) <= _QUOTE_LENGTH else text[:_QUOTE_LENGTH] + "…"
            return Quote(shown, post["time"], post["url"], f"{hash_texts([post['id']])[0]:016x}")
    return None


def _suggestions(recent: pa.Table, protocol: StudyProtocol, withheld: Withheld) -> list[Suggestion]:
    """Keywords that the researcher might add. Posts judged by an earlier topic would suggest what was just changed."""
    changed = [change.start for change in protocol.amendments if change.setting in TopicSpec.__struct_fields__]
    posts = recent.filter(pc.field("window_start") >= max(changed)) if changed else recent
    posts = without("posts", conform("posts", posts), withheld.names) if withheld else posts
    settings = protocol.settings_now
    if settings.get("keywords_file") or settings.get("topics"):  # an older run did not keep its keywords
        return []
    return suggest(posts, settings.get("keywords", []), loose=settings.get("match") == "loose")
