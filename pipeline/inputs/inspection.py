"""Read files whole, as `earshot inspect`, `earshot convert` and a pilot do: drop duplicates, and count every record.

The posts wait on disk, so memory grows only by a few numbers for each, and by the accounts.
"""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.config.settings import ReadOptions
from pipeline.inputs.pieces import Piece, by_server, plan, read_piece, warn
from pipeline.store import files
from pipeline.store.erasure import Deleted
from pipeline.store.tables import table_of
from policy_state.arrays import Bools, Ints
from policy_state.errors import EarshotError
from transforms.parse import completion
from transforms.parse.problems import quoted
from transforms.posts import KINDS, POSTS, Deletion, Parsed, Rejected

logger = logging.getLogger(__name__)

ShowProgress = Callable[[dict[str, float]], None]  # given the share done of each stage

_REJECTS_TO_EXPLAIN = 20
_REJECTS_TO_SHOW = 5
_TEXTS_TRIED = 1000  # of each block, for letters that were lost on the way
_ACCENTED_TRIED = 100
_ESCAPED = (
    r"""(?s)^b['"].*['"]$|<U\+[0-9A-F]{4,8}>|\\u[0-9a-fA-F]{4}|(\\x[0-9a-f]{2}){2}|(<[c-f][0-9a-f]>)<[89ab][0-9a-f]>"""
)
_REPLACED = r"\x{fffd}.*\x{fffd}|\?\?+ \?\?+ \?\?"


@dataclass
class FileCount:
    """What some of a file's blocks held. Counts of separate pieces add up with `merge`."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: list[Rejected] = field(default_factory=list)  # the first few
    garbled: str = ""  # the first text that was decoded in the wrong encoding

    def add(self, block: Parsed) -> None:
        posts = block.posts
        tried = posts["text"][:_TEXTS_TRIED]
        accented = tried.filter(pc.invert(pc.string_is_ascii(tried)))[:_ACCENTED_TRIED].to_pylist()
        garbled = [text for text in accented if _is_garbled(text[:500])]
        self.garbled = self.garbled or next(iter(garbled), "")[:500]
        self.counts.update(accented=len(accented), garbled=len(garbled))
        written = pc.and_(pc.not_equal(posts["kind"], "repost"), posts["attached"].is_null())
        found = {
            "written": written,
            "empty": pc.and_(written, pc.equal(posts["text"], "")),
            "escaped": pc.match_substring_regex(tried, _ESCAPED),
            "replaced": pc.match_substring_regex(tried, _REPLACED),
        }
        self.counts.update({name: pc.sum(flags, min_count=0).as_py() for name, flags in found.items()})
        self.counts.update(posts=len(posts), tried=len(tried), skipped=block.skipped)
        self.counts.update(rejected=len(block.rejected), deletions=len(block.deletions), losses=len(block.losses))
        self.examples += block.rejected[: _REJECTS_TO_EXPLAIN - len(self.examples)]

    def merge(self, other: "FileCount") -> None:
        self.counts.update(other.counts)
        self.garbled = self.garbled or other.garbled
        self.examples += other.examples[: _REJECTS_TO_EXPLAIN - len(self.examples)]

    def check(self, name: str, *, among_posts: bool) -> list[str]:
        """Refuse a whole file that held nothing of use. Otherwise log, and return, what its user should be warned of.

        Notices are of use `among_posts`, that is, if another file has some.
        """
        counts, warnings = self.counts, []
        if not (counts["posts"] or (among_posts and counts["deletions"] + counts["losses"] > counts["rejected"])):
            raise EarshotError(f"{name} holds no posts{self._only()}.{self._reason(name)}")
        if 0 < counts["posts"] < 9 * counts["rejected"]:
            total = counts["rejected"] + counts["posts"]
            share = "Most of it cannot be read: " if counts["rejected"] > counts["posts"] else ""
            warnings.append(f"{share}{counts['rejected']:,} of {total:,} records were rejected.{self._reason(name)}")
        if 2 * counts["empty"] > counts["written"]:
            warnings.append(
                f"{counts['empty']:,} of {counts['posts']:,} posts have an empty text, which no topic matches. "
                "If another column holds it, name that with --columns text=NAME."
            )
        if 100 * counts["escaped"] > counts["tried"]:
            warnings.append(
                r"Texts have escapes such as \xc3\xa9 or <U+00E9> in place of letters, so keywords will miss them. "
                "Save the data again as UTF-8."
            )
        if 10 * counts["garbled"] > counts["accented"]:
            warnings.append(
                f"Texts are garbled, as in {quoted(self.garbled)}, so keywords will miss them. A program read UTF-8 as "
                "another encoding: use the file as it was before that, and leave out any --encoding."
            )
        if 20 * counts["replaced"] > counts["tried"]:
            warnings.append(
                "Texts have ? or \ufffd in place of letters, so keywords will miss them. Save the data again as UTF-8."
            )
        return _warned(name, warnings)

    def _only(self) -> str:
        words = {
            "deletions": "deletion" + "s" * (self.counts["deletions"] > 1),
            "losses": "notices of lost posts",
            "skipped": "skipped (empty rows, keep-alives, likes, errors)",
        }
        held = [f"{self.counts[key]:,} {what}" for key, what in words.items() if self.counts[key]]
        return f", only {' and '.join(held)}" if held else ""

    def _reason(self, name: str) -> str:
        """The commonest reason among the first rejected records, with its place."""
        if not self.examples:
            return ""
        reason = Counter(record.reason for record in self.examples).most_common(1)[0][0]
        place = next(record.place for record in self.examples if record.reason == reason)
        return f" At {place.removeprefix(f'{name}, ')}: {reason}."


def _is_garbled(text: str) -> bool:
    from ftfy import fix_encoding  # only now, as it is slow to import and plain English never needs it

    return fix_encoding(text) != text


def _warned(name: str, warnings: list[str]) -> list[str]:
    warn([f"{name}: {warning}" for warning in warnings])
    return warnings


class FileReport(msgspec.Struct):
    name: str
    format: str
    columns: dict[str, str]  # for a table, the column taken for each part of a post
    notes: list[str]
    posts: int = 0  # duplicates included
    rejected: int = 0
    layout: str | None = None  # for a table, the tool that wrote it or the platform whose records it flattens


class Rejection(msgspec.Struct):
    place: str
    reason: str


class Inspection(msgspec.Struct):
    """What some files hold, as `earshot inspect --json` prints it."""

    format_version: int = 1
    format: str = ""  # several are joined by commas
    posts: int = 0  # distinct
    accounts: int = 0  # that wrote one
    duplicates: int = 0
    rejected: int = 0
    first: datetime | None = None
    last: datetime | None = None
    kinds: dict[str, int] = msgspec.field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    without_target: int = 0  # reposts and replies that do not say of whom
    cut_texts: int = 0  # cut short by Twitter, with no whole copy in the files
    profiles: int = 0  # accounts that the files give a handle or a name for
    deletions: int = 0
    deleted_posts: int = 0  # of `posts`, those that a deletion names, and reposts of them
    losses: int = 0
    skipped: int = 0
    first_rejected: list[Rejection] = []
    files: list[FileReport] = []


def inspect(paths: Sequence[str], options: ReadOptions, show: ShowProgress = lambda done: None) -> Inspection:
    report = Inspection()
    for _ in _distinct(paths, options, report, show):
        pass
    return report


def distinct_posts(paths: Sequence[str], options: ReadOptions) -> Iterator[pa.Table]:
    """The posts that `convert` would write with --drop-deleted."""
    report = Inspection()
    yield from (left for _, left in _distinct(paths, options, report))
    if report.duplicates or report.rejected:
        left_out = f"{report.duplicates:,} duplicates and {report.rejected:,} unusable records"
        logger.warning("Left out %s; see `earshot inspect`.", left_out)


def convert(
    paths: Sequence[str],
    options: ReadOptions,
    out: str,
    *,
    overwrite: bool = False,
    drop_deleted: bool = False,
    show: ShowProgress = lambda done: None,
) -> Inspection:
    """Write the distinct posts, in the order read, as canonical Parquet or JSON lines."""
    if not out.lower().endswith((".parquet", ".jsonl")):
        raise EarshotError(f"--out {out}: name a file that ends in .parquet or .jsonl.")
    files.require_free(out, overwrite=overwrite)
    report = Inspection()
    tables = (left if drop_deleted else posts for posts, left in _distinct(paths, options, report, show))
    with files.replacing(out) as file:
        if out.lower().endswith(".jsonl"):
            file.writelines(msgspec.json.Encoder().encode_lines(table.to_pylist()) for table in tables)
        else:
            with pq.ParquetWriter(file, POSTS, compression="zstd") as writer:
                for table in tables:
                    writer.write_table(table)
    return report


def _distinct(
    paths: Sequence[str], options: ReadOptions, report: Inspection, show: ShowProgress = lambda done: None
) -> Iterator[tuple[pa.Table, pa.Table]]:
    with files.scratch_folder() as scratch:
        yield from read_whole(plan(paths, options, scratch), scratch, report, show)


def read_whole(
    pieces: Sequence[Piece], scratch: str, report: Inspection, show: ShowProgress = lambda done: None
) -> Iterator[tuple[pa.Table, pa.Table]]:
    """The earliest copy of each post, with what other posts lend it, and counted in `report` on the way.

    Each block comes twice: with the deleted posts, and without them.
    """
    keys, wanted, named = [], [], set()
    deletions: list[Deletion] = []
    with pa.ipc.new_stream(spill := os.path.join(scratch, "posts.arrow"), POSTS) as writer:
        for block in _counted(pieces, report, show):
            writer.write_table(block.posts.combine_chunks())
            keys.append(_keys(block.posts))
            wanted.append(completion.lender_of(block.posts).drop_null().unique())
            named.update(block.profiles["account"].to_pylist())
            deletions += block.deletions
    keep = _earliest(keys)
    report.duplicates, report.profiles = int(len(keep) - keep.sum()), len(named)
    deleted = Deleted.named_in(table_of("deletions", by_server(deletions, pieces)))
    lenders = _lenders(_kept(spill, keep), pa.concat_arrays(wanted).unique())
    authors: set[str] = set()
    ends, cut = np.cumsum([file.posts for file in report.files]), [0] * len(report.files)
    for start, posts in _kept(spill, keep):
        rows = pc.index_in(completion.lender_of(posts), lenders["id"].combine_chunks())
        posts = completion.completed(posts, lenders.take(rows))
        left = deleted.removed_from(posts)
        authors.update(posts["author"].unique().to_pylist())
        cut[np.searchsorted(ends, start, "right")] += completion.is_cut(posts).true_count
        _add_up(report, posts, left)
        yield posts, left
    report.accounts, report.cut_texts = len(authors), sum(cut)
    for file, count in zip(report.files, cut, strict=True):
        file.notes += _warned(file.name, completion.cut_warnings(count, file.posts))


def _kept(spill: str, keep: Bools) -> Iterator[tuple[int, pa.Table]]:
    """The posts to keep of each block that has any, after the place in the input at which the block began."""
    start = 0
    with pa.OSFile(spill) as file:
        for batch in pa.ipc.open_stream(file):
            if (kept := keep[start : start + len(batch)]).any():
                yield start, pa.Table.from_batches([batch]).filter(kept)
            start += len(batch)


def _lenders(blocks: Iterator[tuple[int, pa.Table]], ids: pa.Array) -> pa.Table:
    """Those of the posts that others need something from."""
    named = (posts.filter(pc.is_in(posts["id"], ids)) for _, posts in (blocks if len(ids) else ()))
    found = (posts.filter(pc.not_equal(posts["kind"], "repost")) for posts in named)
    return completion.unambiguous(pa.concat_tables([POSTS.empty_table(), *found]).select(completion.LENT))


def _counted(pieces: Sequence[Piece], report: Inspection, show: ShowProgress) -> Iterator[Parsed]:
    """The pieces' blocks. When they end, each file has been checked and is in the report."""
    report.format = ",".join(sorted({piece.format for piece in pieces}))
    done, total, counted = 0, sum(piece.size for piece in pieces), list[tuple[Piece, FileCount]]()
    for piece in pieces:
        if not counted or counted[-1][0].file.name != piece.file.name:
            counted.append((piece, FileCount()))
        show({"reading": done / max(total, 1)})
        done += piece.size
        for block in read_piece(piece):
            counted[-1][1].add(block)
            yield block
    has_posts = any(count.counts["posts"] for _, count in counted)
    for first, count in counted:
        name, counts = first.file.name, count.counts
        columns, layout = (dict(first.layout.columns), first.layout.name) if first.layout else ({}, None)
        notes = [*first.notes, *count.check(name, among_posts=has_posts)]
        report.files.append(FileReport(name, first.format, columns, notes, counts["posts"], counts["rejected"], layout))
        report.rejected += counts["rejected"]
        report.deletions += counts["deletions"]
        report.losses += counts["losses"]
        report.skipped += counts["skipped"]
        room = _REJECTS_TO_SHOW - len(report.first_rejected)
        report.first_rejected += [Rejection(record.place, record.reason) for record in count.examples[:room]]


def _keys(posts: pa.Table) -> Ints:
    """For each post: its rank among its copies, a hash of its id, one of its author, and `is_by_handle`."""
    authors = posts["author"].combine_chunks().dictionary_encode()
    ids, names = (
        np.fromiter(map(hash, texts.to_numpy(zero_copy_only=False)), np.int64, len(texts))
        for texts in (posts["id"], authors.dictionary)
    )
    # Of copies with one time, the one that says most about whom it answers or reposts comes first.
    says_less = np.asarray(pc.equal(posts["kind"], "post")).astype(np.int64) + np.asarray(posts["target"].is_null())
    ranks = 4 * posts["time"].cast(pa.int64()).to_numpy() + says_less
    return np.vstack([ranks, ids, names[authors.indices.to_numpy()], completion.is_by_handle(posts)])


def _earliest(parts: list[Ints]) -> Bools:
    """Which posts to keep, given each block's `_keys`."""
    ranks, ids, authors, by_handle = np.hstack(parts)
    parts.clear()
    order, keep = np.argsort(ranks, kind="stable"), np.empty(len(ranks), bool)
    keep[order] = completion.first_copies(ids[order], authors[order], by_handle[order] > 0)
    return keep


def _add_up(report: Inspection, posts: pa.Table, undeleted: pa.Table) -> None:
    report.posts += len(posts)
    report.deleted_posts += len(posts) - len(undeleted)
    for kind in pc.value_counts(posts["kind"]).to_pylist():
        report.kinds[kind["values"]] += kind["counts"]
    report.without_target += posts["target"].filter(pc.not_equal(posts["kind"], "post")).null_count
    span = pc.min_max(posts["time"]).as_py()
    report.first = min(report.first or span["min"], span["min"])
    report.last = max(report.last or span["max"], span["max"])
