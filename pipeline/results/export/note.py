"""The note that goes with every export: where the data came from, what was done to it, and what each column means."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from pipeline.config.wording import counted, moment, printable, window_start
from pipeline.results.export.pseudonyms import Pseudonyms
from pipeline.results.gaps import gaps_of
from pipeline.results.methods import facts_of
from pipeline.store.orders import read_orders
from pipeline.store.run import RunDirectory
from pipeline.store.summary import Summary

_BIAS = """\
**This is not a random sample.** Earshot listened to a limited number of accounts at a time, and kept choosing those
that earned most. The posts are those written by, reposting or replying to an account while it was followed or sampled.
Only the `exposure` table tells an account that was silent from one that was not watched."""

_CSV = """\
The CSV is UTF-8. An apostrophe is put before any value that a spreadsheet would run as a formula, round or take for a
date, and before any that starts with an apostrophe: remove one leading apostrophe to get the value back. Control
characters are spelled out, as in `\\x1b`."""

_PSEUDONYMS = """\
Accounts, post ids, mentions, addresses and links are replaced by keyed pseudonyms (HMAC-SHA-256; the key's fingerprint
is `{}`), and raw payloads are left out. This is not anonymity: searching for a text finds its author."""

_NAMING_FACTS = ("Topic", "Source", "Study")


class Written(NamedTuple):
    name: str
    holds: str
    sha256: str
    columns: dict[str, str]  # each with its meaning


def note_for(run: RunDirectory, summary: Summary, written: Sequence[Written], pseudonyms: Pseudonyms | None) -> str:
    facts = {"Study": summary.name} | facts_of(summary) | dict(_history(run, summary))
    if pseudonyms:
        facts |= {label: pseudonyms.text(facts[label]) for label in _NAMING_FACTS}
        facts.pop("Parameters", None)  # a policy's may list accounts
    # Indented, so that nothing in a setting is taken for markup.
    provenance = "\n".join(f"    {label + ':':<16}{printable(value)}" for label, value in facts.items())
    sections = ["# An export from Earshot", _BIAS, "## Provenance", provenance]
    if any(file.holds.endswith("as CSV") for file in written):
        sections.append(_CSV)
    if pseudonyms:
        sections.append(_PSEUDONYMS.format(pseudonyms.fingerprint))
    sections.append("## Data dictionary")
    for file in written:
        rows = "\n".join(f"| `{column}` | {meaning} |" for column, meaning in file.columns.items())
        sections += [f"### `{printable(file.name)}`", f"{file.holds}. SHA-256: `{file.sha256}`."]
        sections.append(f"| Column | Meaning |\n|---|---|\n{rows}")
    return "\n\n".join(sections) + "\n"


def _history(run: RunDirectory, summary: Summary) -> Iterator[tuple[str, str]]:
    counts, gaps, orders = summary.counts, gaps_of(run, summary), read_orders(run.path).values()
    if counts.windows and summary.first_window is not None:
        edges = (summary.first_window, summary.first_window + counts.windows)
        start, end = (moment(window_start(window, summary.window_seconds)) for window in edges)
        yield "Period", f"{start} to {end}, {counted(counts.windows, 'window')}"
    yield "Exported", moment(datetime.now(UTC)) + ("" if summary.finished else ", before the run had ended")
    yield "Captured", f"{counted(counts.posts, 'post')}, {counts.on_topic:,} on topic, before any were deleted"
    yield "Gaps", str(gaps)
    yield "Left out", f"{counted(counts.rejected, 'unusable record')}, {counted(counts.duplicates, 'duplicate')}"
    yield "Deletions", f"{counts.deletions:,} reported by the platform, all applied; it may not have reported all"
    forgetting = sum(order.action == "forget" for order in orders)
    yield "Steering", f"{counted(len(orders), 'order')}, {forgetting:,} of them to forget accounts"
    if summary.warnings:
        yield "Warnings", " ".join(summary.warnings)
