"""`earshot recheck`: ask the platform which stored posts are gone, remove them, and learn their authors' wishes."""

import logging
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.connectors.registry import settings_in
from pipeline.connectors.remote import present, span
from pipeline.connectors.source import Findings, SourceSettings
from pipeline.results.lookup import Opened
from pipeline.results.report import write_report
from pipeline.store.changes import changing
from pipeline.store.deletions import erase_in_sheets, record_deletions
from pipeline.store.erasure import distinct, words_in
from pipeline.store.payloads import post_in
from pipeline.store.run import accounts_heard, batches
from pipeline.store.sheets import sheets_of
from pipeline.store.tables import table_of
from policy_state.errors import EarshotError
from transforms.parse.completion import LONG_ID
from transforms.posts import Deletion, Profile, profile_table

_log = logging.getLogger(__name__)

_TOO_MANY = 100  # if this many are asked about and all seem gone, the answer is more likely wrong


@dataclass(frozen=True, kw_only=True)
class RecheckOptions:
    older_than: int  # seconds; a post that the platform has not yet indexed would seem gone
    unavailable: bool = False  # also remove the posts of deactivated and suspended accounts
    dry_run: bool = False
    force: bool = False
    source: str | None = None  # these two replace what the study says
    api: str | None = None


@dataclass
class RecheckCounts:
    """How many stored posts fared in each way."""

    stored: int = 0
    too_recent: int = 0
    asked: int = 0  # with the posts that they repost or quote
    removed: int = 0
    unavailable: int = 0


def recheck(opened: Opened, options: RecheckOptions) -> RecheckCounts:
    """Check every stored post that is old enough. Only what the platform has confirmed is ever removed."""
    (platform, folder), counts, run = _platform(opened, options), RecheckCounts(), opened.run
    until, described = present() - span(options.older_than), set[str]()
    ended = None

    def store(profiles: Sequence[Profile]) -> None:
        if (new := [each for each in profiles if each.account not in described]) and not options.dry_run:
            described.update(each.account for each in new)
            run.append_once(f"recheck-{uuid.uuid4().hex}", {"profiles": profile_table(new)})

    try:
        for posts in batches(run, opened.summary, "posts"):
            due = posts.filter(pc.less(posts["time"].cast(pa.int64()), until))
            counts.stored += len(posts)
            counts.too_recent += len(posts) - len(due)
            carried, _ = words_in("posts", due)
            for findings in platform.recheck(list({*distinct(due["id"]), *carried}), folder):
                _act_on(findings, due, opened, options, counts)
                store(findings.profiles)
        for ids in () if options.dry_run else _other_posts(opened):
            for findings in platform.recheck(list(filter(None, ids)), folder):
                store(findings.profiles)
                if findings.gone:
                    counts.removed += record_deletions(run, table_of("deletions", findings.gone))
        if not options.dry_run:  # the authors of recent posts too, and those who were only answered or followed
            for profiles in platform.profiles(sorted(accounts_heard(run, opened.summary) - described)):
                store(profiles)
        ended = datetime.now(UTC)
    except EarshotError as error:
        earlier = counts.removed and not options.dry_run
        done = f"{counts.removed:,} posts confirmed gone before that were removed" if earlier else "Nothing was removed"
        raise EarshotError(f"The check stopped: {str(error).rstrip('.')}. {done}.") from None
    finally:
        if (counts.asked or described) and not options.dry_run:
            with changing(run.path) as change:
                erase_in_sheets(change)
                change.summary.counts.rechecked += counts.removed  # for the Methods paragraph
                change.summary.rechecked = (counts.asked and ended) or change.summary.rechecked
            write_report(run)
    if counts.stored > counts.too_recent and not counts.asked:
        raise EarshotError("None of the run's posts has an id of that platform. Check --source.")
    return counts


def _other_posts(opened: Opened) -> Iterator[set[str | None]]:
    """The ids of posts whose words are kept outside `posts`: in rejected records, and in sheets of answers."""
    for rejected in batches(opened.run, opened.summary, "rejected", ["record"]):
        yield {post_in(record) for record in distinct(rejected["record"])}
    for sheet in sheets_of(opened.run.path, opened.summary):
        # A short id is from some other table, and the platform would say that its post is gone.
        named = [*sheet.column("id"), *"\n".join(sheet.column("credits")).splitlines()]
        ids = {name for name in named if len(name) >= LONG_ID and name[0] != "@"}
        yield {*ids.difference(opened.run.posts_by_id(ids)["id"].to_pylist())}


def _act_on(findings: Findings, due: pa.Table, opened: Opened, options: RecheckOptions, counts: RecheckCounts) -> None:
    if sum(bool(each.id) for each in findings.gone) == findings.asked >= _TOO_MANY and not options.force:
        raise EarshotError(f"all of {findings.asked:,} posts seem gone. If that can be right, pass --force")
    deletions = [*findings.gone, *(findings.unavailable if options.unavailable else ())]
    counts.asked += findings.asked
    counts.unavailable += _rows_of(findings.unavailable, due)
    if options.dry_run:
        counts.removed += _rows_of(deletions, due)
    elif deletions:
        counts.removed += record_deletions(opened.run, table_of("deletions", deletions))
    _log.info("Asked about %d posts so far.", counts.asked)


def _rows_of(deletions: Sequence[Deletion], posts: pa.Table) -> int:
    """How many of the posts are among the deleted, or repost one of them."""
    ids = pa.array([each.id for each in deletions if each.id], pa.string())
    return len(posts.filter(pc.field("id").isin(ids) | pc.field("original").isin(ids)))


def _platform(opened: Opened, options: RecheckOptions) -> tuple[SourceSettings, str]:
    """The platform to ask, and the folder that its settings' paths start from."""
    stored = opened.summary.settings
    table, folder = (opened.study.source, opened.study.folder) if opened.study else (stored.get("source"), None)
    if options.source and options.source != (table or {}).get("type"):
        table = {"type": options.source}
    if not table:
        raise EarshotError("This run was made from files. Say with --source which platform its posts are from.")
    settings = settings_in(table | ({"api": options.api} if options.api else {}))
    return settings, folder or stored.get("folder", ".")
