"""The note that goes with every export: how the data was collected, how to repeat that, and what each column means."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from pipeline.results import methods
from pipeline.results.coverage import Gaps, gaps_of, missed_of, truth_of
from pipeline.results.export.tables import Exported
from pipeline.store.manifest import Summary
from pipeline.wording import counted, moment, printable
from transforms.windows.orders import Order

_BIAS = """\
**This is not a random sample.** Earshot listened to a limited number of accounts at a time, chosen as the Methods below
say. Only the `exposure` table tells a silent account from one that was not watched."""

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
    sha256: str | None  # a run lists those of its files itself
    columns: dict[str, str]  # each with its meaning


class Description(NamedTuple):
    """A study, without the names that its export leaves out or hides."""

    protocol: methods.StudyProtocol
    gaps: Gaps
    paragraph: str


def described(exported: Exported) -> Description:
    run, summary = exported.run, exported.summary
    protocol, gaps, truth = methods.protocol_of(run, summary), gaps_of(run, summary), truth_of(run, summary)
    if exported.pseudonyms and "set" in protocol.settings:  # a policy's parameters may list accounts
        protocol.settings["set"] = dict.fromkeys(protocol.settings["set"], "[hidden]")
    protocol = protocol.with_names_hidden(exported.text)
    sentences = [methods.methods_paragraph(protocol, gaps, truth, None if truth else missed_of(run, summary))]
    sentences += [f"The data that we share leave out {exported.left_out}."] if exported.left_out else []
    sentences += ["In the data that we share, accounts, ids and links are pseudonyms."] if exported.pseudonyms else []
    if exported.only:
        sentences.append(f"The posts and sources that we share are those on “{exported.text(exported.only)}”.")
    return Description(protocol, gaps, " ".join(sentences))


def note_for(exported: Exported, description: Description, written: Sequence[Written]) -> str:
    (protocol, gaps, paragraph), pseudonyms = description, exported.pseudonyms
    facts = {"Study": protocol.summary.name, "Period": protocol.period} | methods.facts_of(protocol)
    facts |= dict(_history(protocol.summary, gaps))
    sections = ["# An export from Earshot", _BIAS]
    sections += ["## Methods", _block(textwrap.wrap(paragraph, 116, break_long_words=False, break_on_hyphens=False))]
    sections += ["## Provenance", _block(f"{label + ':':<16}{value}" for label, value in facts.items())]
    if any(file.holds.endswith("as CSV") for file in written):
        sections.append(_CSV)
    if pseudonyms:
        sections.append(_PSEUDONYMS.format(pseudonyms.fingerprint))
    if withheld := exported.withheld:
        sections.append(textwrap.fill((_WITHHELD if exported.left_out else _WITHHELD_KEPT).format(withheld), 120))
    if exported.asks_first:
        sections.append(_UNASKED)
    sections.append("## Data dictionary")
    for file in written:
        rows = "\n".join(f"| `{column}` | {meaning} |" for column, meaning in file.columns.items())
        check = f"SHA-256: `{file.sha256}`" if file.sha256 else "`earshot verify` checks them against `files.json`"
        sections += [f"### `{printable(file.name)}`", f"{file.holds}. {check}."]
        sections.append(f"| Column | Meaning |\n|---|---|\n{rows}")
    return "\n\n".join([*sections, *_repeating(exported, protocol)]) + "\n"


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
        yield _block(f"{moment(order.time)}: {order.action} {_subject(exported, order)}" for order in orders)
    if protocol.seeds:
        yield f"### `{methods.SEEDS_FILE}`"
        yield _block(exported.accounts(protocol.seeds))


def _subject(exported: Exported, order: Order) -> str:
    if order.search:
        return f"with {counted(len(order.search.hits), 'on-topic post')}"
    return ", ".join(exported.accounts(order.accounts))


def _block(lines: Iterable[str]) -> str:
    """Indented, so that nothing that a user wrote is taken for markup."""
    return "\n".join(f"    {printable(line)}".rstrip() for line in lines)
