"""What the report takes from the posts' own words: a quotation for each source, and keywords to suggest."""

from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.results.methods import StudyProtocol
from pipeline.results.profiles import Profiles, source_type
from pipeline.results.rows import readable, rows_of, window_numbers
from pipeline.store.run import RunDirectory
from pipeline.store.summary import Summary
from policy_state.sampling import hash_texts
from transforms.classify.spec import TopicSpec
from transforms.classify.suggestions import Suggestion, suggest

_RECENT_POSTS = 20_000
_QUOTE_LENGTH = 280
_COLUMNS = [
    "id",
    "author",
    "text",
    "time",
    "kind",
    "original",
    "quoted",
    "attached",
    "on_topic",
    "window_start",
]


class Quote(NamedTuple):
    text: str
    time: datetime
    url: str | None
    mark: str  # the hash of its id, by which a deletion can tell that the page quotes it


def recent_posts(run: RunDirectory, summary: Summary, windows: pa.Table) -> pa.Table:
    """The latest posts, as many as are quick to go through. `windows` is the run's table of that name."""
    numbers = window_numbers(windows, summary.window_seconds)
    later = np.cumsum(windows["posts"].to_numpy()[::-1])
    wanted = numbers[-1 - np.searchsorted(later, _RECENT_POSTS) :]
    span = range(wanted[0], wanted[-1] + 1) if len(wanted) else range(0)
    return rows_of(run, summary, "posts", _COLUMNS, windows=span)[-_RECENT_POSTS:]


def latest_quote(
    run: RunDirectory, summary: Summary, profiles: Profiles, source: dict[str, Any], recent: pa.Table
) -> Quote | None:
    """An on-topic post in a source's own words. A repost has someone else's, who may ask not to be quoted."""
    account, last = source["account"], source["last_on_topic"]
    # On Bluesky, an account's wish is unknown until its profile has been fetched.
    unasked = source_type(summary) == "bluesky" and account not in profiles.places
    if last is None or unasked or account in profiles.withheld:
        return None
    its_own = (pc.field("author") == account) & pc.field("on_topic") & (pc.field("kind") != "repost")
    posts = recent.filter(its_own)
    if not len(posts):
        posts = rows_of(run, summary, "posts", _COLUMNS, windows=range(last, last + 1), where=its_own)
    posts = posts.sort_by([("time", "descending")])
    for post in posts.append_column("url", profiles.post_urls(posts)).to_pylist():
        # A link card or an image's description may be all there is; but a quoted post is again someone else's.
        attached = None if post["quoted"] else post["attached"]
        if text := readable(profiles.unnamed(" — ".join(filter(None, [post["text"], attached])))):
            shown = text if len(text) <= _QUOTE_LENGTH else text[:_QUOTE_LENGTH] + "…"
            return Quote(shown, post["time"], post["url"], f"{hash_texts([post['id']])[0]:016x}")
    return None


def suggestions(recent: pa.Table, protocol: StudyProtocol, profiles: Profiles) -> list[Suggestion]:
    """Keywords that the researcher might add. Posts judged by an earlier topic would suggest what was just changed."""
    changed = [change.start for change in protocol.amendments if change.setting in TopicSpec.__struct_fields__]
    posts = recent.filter(pc.field("window_start") >= max(changed)) if changed else recent
    posts = posts.filter(~pc.field("author").isin(pa.array(profiles.withheld, pa.string())))
    settings = protocol.settings_now
    if settings.get("keywords_file"):  # an older run, which did not keep its keywords
        return []
    return suggest(posts, settings.get("keywords", []), loose=settings.get("match") == "loose")
