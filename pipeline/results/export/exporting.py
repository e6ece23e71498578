"""`earshot export`: write a run's tables for other tools, with a note of how they were collected and what they hold.

It only reads the run, so it is safe during a capture.
"""

import hashlib
import os
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO, NamedTuple

import pyarrow as pa

from pipeline.config.wording import counted, moment, printable
from pipeline.results import methods
from pipeline.results.coverage import Gaps, gaps_of, missed_of, truth_of
from pipeline.results.export import formats
from pipeline.results.export.tables import Exported, Pseudonyms
from pipeline.results.profiles import Withheld, profiles_of, reads_wishes, withheld_in
from pipeline.store import files
from pipeline.store.manifest import Summary
from pipeline.store.run import RunDirectory, batches
from policy_state.errors import EarshotError

_BIAS = """\
**This is not a random sample.** Earshot listened to a limited number of accounts at a time, and kept choosing those
that wrote most on its topic. Only the `exposure` table tells a silent account from one that was not watched."""

_CSV = """\
The CSV is UTF-8, and a list is a JSON array. An apostrophe is put before any value that a spreadsheet would run as a
formula, round or take for a date, and before any that starts with an apostrophe: remove one leading apostrophe to get
the value back. Control characters are spelled as codes, such as `\\x1b` and `\\u202e`. Where a text itself had such a
code, its backslash is `\\x5c`."""

_PSEUDONYMS = """\
Accounts, post ids, mentions, addresses and links are replaced by keyed pseudonyms (HMAC-SHA-256; the key's fingerprint
is `{}`). Raw payloads, handles, names, descriptions and counts of followers are left out. This is not anonymity:
searching for a text finds its author."""

_WITHHELD = """\
This export leaves out {}, with their posts, the reposts of them and their rows. Their names are erased from other
posts. The totals above still count them."""

_WITHHELD_KEPT = """\
**This export includes {}.** The `profiles` table has the labels that are known. Do not publish their names or posts."""

_UNASKED = "`accounts` lists only the seeds, and the candidates whose wish to be shown or not is known."


class Written(NamedTuple):
    name: str
    holds: str
    sha256: str
    columns: dict[str, str]  # each with its meaning


def note_for(exported: Exported, withheld: Withheld, written: Sequence[Written]) -> str:
    run, summary, pseudonyms = exported.run, exported.summary, exported.pseudonyms
    protocol, gaps, truth = _protocol(exported), gaps_of(run, summary), truth_of(run, summary)
    paragraph = methods.methods_paragraph(protocol, gaps, truth, None if truth else missed_of(run, summary))
    facts = {"Study": protocol.summary.name, "Period": protocol.period} | methods.facts_of(protocol)
    facts |= dict(_history(protocol.summary, gaps))
    sections = ["# An export from Earshot", _BIAS]
    sections += ["## Methods", _block(textwrap.wrap(paragraph, 116, break_long_words=False, break_on_hyphens=False))]
    sections += ["## Provenance", _block(f"{label + ':':<16}{value}" for label, value in facts.items())]
    if any(file.holds.endswith("as CSV") for file in written):
        sections.append(_CSV)
    if pseudonyms:
        sections.append(_PSEUDONYMS.format(pseudonyms.fingerprint))
    if withheld:
        sections.append((_WITHHELD if exported.left_out else _WITHHELD_KEPT).format(withheld))
    if exported.asks_first:
        sections.append(_UNASKED)
    sections.append("## Data dictionary")
    for file in written:
        rows = "\n".join(f"| `{column}` | {meaning} |" for column, meaning in file.columns.items())
        sections += [f"### `{printable(file.name)}`", f"{file.holds}. SHA-256: `{file.sha256}`."]
        sections.append(f"| Column | Meaning |\n|---|---|\n{rows}")
    return "\n\n".join([*sections, *_repeating(exported, protocol)]) + "\n"


def _protocol(exported: Exported) -> methods.StudyProtocol:
    """Without the names that the export leaves out or hides."""
    protocol = methods.protocol_of(exported.run, exported.summary)
    if exported.pseudonyms:
        protocol.settings.pop("set", None)  # a policy's parameters may list accounts
    return protocol.with_names_hidden(exported.text)


def _history(summary: Summary, gaps: Gaps) -> Iterator[tuple[str, str]]:
    counts = summary.counts
    yield "Exported", moment(datetime.now(UTC)) + ("" if summary.finished else ", before the run had ended")
    yield "Captured", f"{counted(counts.posts, 'post')}, {counts.on_topic:,} on topic, before any were deleted"
    yield "Gaps", str(gaps)
    yield "Left out", f"{counted(counts.rejected, 'unusable record')}, {counted(counts.duplicates, 'duplicate')}"
    yield "Deletions", f"{counts.deletions:,} reported by the platform, all applied; it may not have reported all"
    if summary.warnings:
        yield "Warnings", " ".join(summary.warnings)


def _repeating(exported: Exported, protocol: methods.StudyProtocol) -> Iterator[str]:
    yield "## Repeating the study"
    if protocol.source:
        yield "It began with this study file, less its hosts and logins. Save it and run `earshot up` on it."
        yield _block(methods.study_file(protocol).split("\n"))
    else:
        yield "Run this beside the files that it names. The checksums of the files of posts are above."
        yield _block([methods.replay_command(protocol)])
    if unchecked := methods.files_unchecked(protocol):
        yield "The run has no checksum of these, so ask its owner for the very same:"
        yield _block(unchecked)
    if protocol.amendments:
        yield "### Amendments"
        yield _block(f"{moment(change.start)}: {change}" for change in protocol.amendments)
    for given in protocol.awaited:
        yield f"The amendment given on {moment(given)} has not taken effect yet."
    if orders := protocol.orders:
        yield "### Steering"
        yield _block(
            f"{moment(order.time)}: {order.action} {', '.join(exported.accounts(order.accounts))}" for order in orders
        )
    if protocol.seeds:
        yield f"### `{methods.SEEDS_FILE}`"
        yield _block(exported.accounts(protocol.seeds))


def _block(lines: Iterable[str]) -> str:
    """Indented, so that nothing that a user wrote is taken for markup."""
    return "\n".join(f"    {printable(line)}".rstrip() for line in lines)


EXPORTED_TABLES = ("posts", "sources", "profiles", "exposure", "windows", "accounts", "gaps", "amendments", "truth")
_ENCODERS = {"csv": formats.as_csv, "jsonl": formats.as_jsonl, "ids": formats.as_ids}
_SINGLE_FILES = {"ids": "ids.txt", "graphml": "graph.graphml"}
_NOTE = "README.md"


def export(
    run: RunDirectory,
    form: str,
    out: str,
    *,
    table: str | None,
    key: bytes | None,
    overwrite: bool,
    include_withheld: bool = False,
) -> tuple[list[Written], Path, Withheld]:
    """A path with an extension gets one table, and any other is a folder.

    Returns the files, their note, and the accounts that were left out.
    """
    if table and form in _SINGLE_FILES:
        raise EarshotError(f"--table goes with csv and jsonl. The format {form} is made from the posts.")
    if key and form == "ids":
        raise EarshotError("Ids are for fetching the posts again, which pseudonyms would prevent. Choose one.")
    paths, note = _destinations(form, out, table)
    require_outside(run, out)
    files.require_free(*map(str, [*paths.values(), note]), overwrite=overwrite)

    summary = run.summary()
    profiles = profiles_of(run, summary)
    pseudonyms = Pseudonyms(key, _names_to_hide(run, summary), profiles.owners) if key else None
    withheld = withheld_in(run, summary, profiles)
    left_out, asks_first = (Withheld(), False) if include_withheld else (withheld, reads_wishes(summary))
    exported = Exported(run, summary, profiles, left_out, asks_first, pseudonyms)
    with ExitStack() as together:
        note_file = together.enter_context(_unnamed_until_whole(note))  # opened first, so named last
        written = [
            _write(together.enter_context(_unnamed_until_whole(path)), path.name, exported, form, name)
            for name, path in paths.items()
        ]
        note_file.write(note_for(exported, withheld, written).encode())
    return written, note, left_out


def require_outside(run: RunDirectory, out: str) -> None:
    if Path(out).resolve().is_relative_to(Path(run.path).resolve()):
        raise EarshotError(f"{out} is inside the run, where `earshot forget` would miss it. Choose another --out.")


def _destinations(form: str, out: str, table: str | None) -> tuple[dict[str, Path], Path]:
    if files.is_remote(out) or out == "-":
        raise EarshotError(f"--out {out}: an export comes with a note, so name a file or a folder on this machine.")
    path = Path(out)
    if path.is_file() or (path.suffix and not path.is_dir() and not out.endswith("/")):
        return {table or "posts": path}, path.with_name(f"{path.name}.{_NOTE}")
    if form in _SINGLE_FILES:
        return {"posts": path / _SINGLE_FILES[form]}, path / _NOTE
    return {name: path / f"{name}.{form}" for name in ([table] if table else EXPORTED_TABLES)}, path / _NOTE


@contextmanager
def _unnamed_until_whole(path: Path) -> Iterator[BinaryIO]:
    """Write a file that a kill cannot leave behind, since `forget` would never find the posts in it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    except (AttributeError, OSError):
        descriptor = None
    if descriptor is None:  # only Linux has files without a name; elsewhere the next export clears what is left
        with files.replacing(str(path)) as file:
            yield file
        return
    with open(descriptor, "wb") as file:
        yield file
        file.flush()
        os.fsync(descriptor)
        path.unlink(missing_ok=True)
        # Given any folder's descriptor, Python asks the system to follow the link.
        os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)


def _write(file: BinaryIO, name: str, exported: Exported, form: str, table: str) -> Written:
    digest, sizes = hashlib.sha256(), []

    def counting(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        for rows in tables:
            sizes.append(len(rows))
            yield rows

    if form == "graphml":
        network = formats.graph_of(exported)
        chunks, meanings = network.as_graphml(), network.meanings
    else:
        meanings = exported.columns(table, raw=form == "jsonl")  # a payload is too long for a cell
        meanings = {"id": meanings["id"]} if form == "ids" else meanings
        chunks = _ENCODERS[form](list(meanings), counting(exported.rows(table, list(meanings))))
    for chunk in chunks:
        digest.update(chunk)
        file.write(chunk)
    if form == "graphml":
        holds = (
            f"{counted(len(network.nodes), 'account')} and {counted(len(network.edges), 'directed edge')} as GraphML"
        )
    else:
        holds = f"{counted(sum(sizes), 'row')} of {table} as {'bare ids' if form == 'ids' else form.upper()}"
    return Written(name, holds, digest.hexdigest(), meanings)


def _names_to_hide(run: RunDirectory, summary: Summary) -> set[str]:
    """Candidates and authors. An account that was only ever answered is often named by a plain word, like @senate."""
    names: set[str] = set()
    for rows in batches(run, summary, "accounts", ["account"]):
        names.update(rows["account"].to_pylist())
    for posts in batches(run, summary, "posts", ["author", "target"]):
        names.update(posts["author"].unique().to_pylist())
        names.update(name for name in posts["target"].unique().drop_null().to_pylist() if not name.isalpha())
    return names
