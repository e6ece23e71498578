"""report.html: one page that needs no script, no network and no other file."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline import wording
from pipeline.results import methods
from pipeline.results.coverage import FEWEST_HITS, Truth, gaps_of, missed_of, truth_of
from pipeline.results.methods import StudyProtocol
from pipeline.results.pages import render
from pipeline.results.profiles import Profiles, Withheld, profiles_of, withheld_in
from pipeline.results.ranking import ranking_of, rate_phrase
from pipeline.results.report import charts
from pipeline.results.report.charts import following_of
from pipeline.results.requests import polling_of
from pipeline.results.snapshot import readable, rows_of, stored_windows
from pipeline.results.status import status_of
from pipeline.store import files
from pipeline.store.erasure import without
from pipeline.store.manifest import Summary
from pipeline.store.run import RunDirectory
from pipeline.store.tables import TABLES, conform, window_numbers
from policy_state.accounts import hash_texts
from transforms.classify.spec import TopicSpec
from transforms.classify.suggestions import Suggestion, suggest

_log = logging.getLogger(__name__)

_TOP_ACCOUNTS, _GAPS_LISTED = 10, 15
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
    summary = run.summary()
    profiles, protocol = profiles_of(run, summary), methods.protocol_of(run, summary)
    gaps, truth, ranking = gaps_of(run, summary), truth_of(run, summary), ranking_of(run, summary, profiles)
    totals = rows_of(run, summary, "windows")
    recent = _recent_posts(run, summary, totals)
    withheld = withheld_in(run, summary, profiles, recent)
    missed = None if truth else missed_of(run, summary)
    longest = sorted(range(len(gaps.faults)), key=lambda index: -gaps.faults[index].seconds)[:_GAPS_LISTED]
    values: dict[str, Any] = {
        "summary": summary,
        "status": status_of(run, summary, gaps=gaps),
        "now": datetime.now(UTC),
        "protocol": protocol,
        "topic": methods.topic_phrase(protocol.settings_now),
        "methods": methods.methods_paragraph(protocol, gaps, truth, missed),
        "facts": methods.facts_of(protocol),
        "delivered": _delivered(summary, truth),
        "truth": truth,
        "by_day": truth and _by_day(truth),
        "missed": missed,
        "gaps": gaps,
        "polling": polling_of(run, summary),
        "longest_gaps": [gaps.faults[index] for index in sorted(longest)],
        "named": lambda accounts: withheld.named(profiles, accounts),
        "withheld": withheld,
        "followed": len(ranking),
        "rate_phrase": rate_phrase,
        "fewest_hits": FEWEST_HITS,
        "timeline": None,
        "suggestions": _suggestions(recent, protocol, withheld),
    }
    if windows := stored_windows(summary):
        timeline = charts.TimeAxis(windows.start, windows.stop, summary.window_seconds)
        quote = partial(_quote, run, summary, profiles, withheld, recent)
        values |= _over_time(run, summary, timeline, totals, ranking, quote)
        values |= {
            "gap_path": charts.gap_path(gaps.faults, timeline),
            "pause_path": charts.gap_path(gaps.pauses, timeline),
        }
    # A withheld account may also be named in a gap's cause, a keyword or a setting.
    page = render(__package__, "report.html", edit=withheld.unnamed, **values, wording=wording)
    # Markup is escaped by the template; this is for whoever prints the file, and for marks that reorder a line.
    return wording.printable(page, keep_lines=True)


def _delivered(summary: Summary, truth: Truth | None) -> tuple[int, int]:
    """The posts that following brought in, and those of them on topic. Kept matches cost no slot and no budget."""
    posts, on_topic = summary.counts.posts, summary.counts.on_topic
    if not (truth and summary.settings.get("keep_matches")):
        return posts, on_topic
    # The totals are as captured, so the matches are not counted in `posts`, from which deletions take rows.
    matched = truth.total.on_topic - truth.total.caught
    return posts - matched, on_topic - matched


def _by_day(truth: Truth) -> charts.Chart:
    days = truth.days()
    return charts.areas(np.array([day.on_topic for day in days], float), np.array([day.caught for day in days], float))


def _over_time(
    run: RunDirectory,
    summary: Summary,
    timeline: charts.TimeAxis,
    windows: pa.Table,
    ranking: pa.Table,
    quote: Callable[[dict[str, Any]], "Quote | None"],
) -> dict[str, Any]:
    numbers = window_numbers(windows, summary.window_seconds)
    posts, on_topic = (
        timeline.total(numbers, windows[name].to_numpy()) / timeline.sizes for name in ("posts", "on_topic")
    )
    values = {
        "timeline": timeline,
        "time_labels": charts.time_labels(timeline),
        "yield_chart": charts.areas(posts, on_topic),
    }
    if not len(ranking):
        return values
    following = following_of(run, summary, timeline, ranking)
    productive = ranking.filter((pc.field("on_topic") > 0) | (pc.field("received") > 0))
    top = productive[:_TOP_ACCOUNTS].to_pylist()
    return values | {
        "following": following,
        "picture": charts.picture(band.shares for band in following.bands),
        "turnover_chart": charts.areas(100 * following.turnover),
        "concentration": list(_concentration(ranking)),
        "productive": len(productive),
        "top": [row | {"quote": quote(row)} for row in top],
    }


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


def _recent_posts(run: RunDirectory, summary: Summary, windows: pa.Table) -> pa.Table:
    """The latest posts, as many as are quick to go through. `windows` is the run's table of that name."""
    numbers = window_numbers(windows, summary.window_seconds)
    later = np.cumsum(windows["posts"].to_numpy()[::-1])
    wanted = numbers[-1 - np.searchsorted(later, _RECENT_POSTS) :]
    span = range(wanted[0], wanted[-1] + 1) if len(wanted) else range(0)
    return rows_of(run, summary, "posts", _COLUMNS, windows=span)[-_RECENT_POSTS:]


def _quote(
    run: RunDirectory,
    summary: Summary,
    profiles: Profiles,
    withheld: Withheld,
    recent: pa.Table,
    row: dict[str, Any],
) -> Quote | None:
    """The latest on-topic post in an account's own words. A repost has someone else's."""
    account, last = row["account"], row["last_on_topic"]
    if last is None or account in withheld:
        return None
    its_own = (pc.field("author") == account) & pc.field("on_topic") & (pc.field("kind") != "repost")
    posts = recent.filter(its_own)
    if not len(posts):
        posts = rows_of(run, summary, "posts", _COLUMNS, windows=range(last, last + 1), where=its_own)
    posts = posts.sort_by([("time", "descending")])
    for post in posts.append_column("url", profiles.post_urls(posts)).to_pylist():
        # A link card or an image's description may be all there is; but a quoted post is again someone else's.
        attached = None if post["quoted"] else post["attached"]
        if text := readable(withheld.unnamed(" — ".join(filter(None, [post["text"], attached])))):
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
