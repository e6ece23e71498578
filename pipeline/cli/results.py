"""`earshot status`, `report`, `why` and `export`."""

import json
import os
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from pipeline.cli.terminal import stderr, stdout
from pipeline.config.wording import counted, duration, moment, printable
from pipeline.store import files
from policy_state.errors import EarshotError

if TYPE_CHECKING:
    from pipeline.results.lookup import Opened
    from pipeline.results.status import Status
    from pipeline.results.why import Story

Run = Annotated[str, typer.Argument(metavar="RUN", help="A run directory, or the study file that names one.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

Format = StrEnum("Format", ["csv", "jsonl", "ids", "graphml"])
Table = StrEnum("Table", ["posts", "exposure", "windows", "accounts", "gaps"])

_SPELLS_SHOWN = 5


def status(
    run: Run,
    as_json: AsJson = False,
    grace: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="How late a window may be. Default: one window, from 30 to 300."),
    ] = None,
) -> None:
    """Say whether a capture is alive and what it yields. Exits with 1 if it is stale or broken."""
    from pipeline.results.lookup import open_run
    from pipeline.results.status import status_of

    opened = open_run(run)
    found = status_of(opened.run, opened.summary, grace)
    if as_json:
        _print_json(found)
    else:
        _print_lines(f"{found.name}: {found.state}. {found.explanation}", _status_lines(found))
    if not found.healthy:
        raise typer.Exit(1)


def report(
    run: Run,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Write the page here, not in the run.")] = None,
) -> None:
    """Write one self-contained page about a run, during or after it."""
    from pipeline.results.export.exporting import require_outside
    from pipeline.results.lookup import open_run
    from pipeline.results.report.page import report_page, write_report

    directory = open_run(run).run
    if out is None or os.path.abspath(out) == os.path.abspath(directory.file("report.html")):
        out = write_report(directory)
    else:
        require_outside(directory, out)
        files.write(out, report_page(directory).encode())
    stdout.print(f"The report is in {printable(out)}", soft_wrap=True)


def why(
    run: Run,
    account: Annotated[str, typer.Argument(metavar="ACCOUNT", help="An id, a handle or a profile's address.")],
    as_json: AsJson = False,
) -> None:
    """Tell how an account was found, when it was watched, what it earned, and why it is in or out."""
    from pipeline.results.lookup import open_run
    from pipeline.results.why import story_of

    opened = open_run(run)
    story = story_of(opened.run, opened.summary, account_named(opened, account))
    if as_json:
        _print_json(story)
    else:
        verdict = f"{story.account} is {'in' if story.followed else 'not in'} the last follow set. {story.explanation}"
        _print_lines(verdict, _story_lines(story))


def export(
    run: Run,
    out: Annotated[str, typer.Option(metavar="PATH", help="A file, for one table; or a folder, for all of them.")],
    form: Annotated[
        Format | None, typer.Option("--format", help="Default: the extension of --out, or else csv.")
    ] = None,
    table: Annotated[Table | None, typer.Option(help="Only this table. Default for a file: posts.")] = None,
    pseudonyms: Annotated[
        bool, typer.Option("--pseudonyms", help="Hide accounts, ids and links, keyed by $EARSHOT_PSEUDONYM_KEY.")
    ] = False,
    key_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="Use pseudonyms, with the key in this file.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier export at --out.")] = False,
) -> None:
    """Copy a run's tables for other tools, with a note of provenance and a data dictionary."""
    from pipeline.results.export import exporting
    from pipeline.results.export.pseudonyms import read_key
    from pipeline.results.lookup import open_run

    opened, extension = open_run(run), out.rpartition(".")[2].lower()
    chosen = str(form or (extension if extension in Format.__members__ else "csv"))
    key = read_key(key_file) if pseudonyms or key_file else None
    written, note = exporting.export(opened.run, chosen, out, table=table, key=key, overwrite=overwrite)
    lines = [f"{note.with_name(file.name)}: {file.holds}" for file in written]
    stdout.print("\n".join(map(printable, [*lines, f"{note}: provenance and data dictionary"])), soft_wrap=True)
    if not opened.summary.counts.posts:
        stderr.print("Warning: the run has captured no posts. `earshot status` and `earshot report` say why.")


def account_named(opened: "Opened", text: str) -> str:
    """A deleted account no longer resolves, and an old run's source may be gone. Neither should stop a command."""
    from pipeline.results.lookup import plain_name

    name = plain_name(text)
    try:
        found = opened.accounts([text])  # a recording may hold the name in several cases
        return text if text in found else found[0]
    except EarshotError as error:
        stderr.print(printable(f"Warning: {error} Going by the name alone."), soft_wrap=True)
        return name


def _print_json(value: msgspec.Struct) -> None:
    print(json.dumps(msgspec.to_builtins(value), indent=2))


def _print_lines(heading: str, lines: list[tuple[str, str]]) -> None:
    body = [f"  {label:<12}{value}" for label, value in lines]
    stdout.print("\n".join(map(printable, [heading, *body])), soft_wrap=True)


def _status_lines(found: "Status") -> list[tuple[str, str]]:
    counts, recent = found.counts, found.recent
    requested = "" if found.requested is None else f"{found.requested:,} requested, "
    lines = [("Follow set", f"{requested}{found.applied:,} applied, of {counted(counts.accounts, 'known account')}")]
    lines.append(("Last window", moment(found.last_window) if found.last_window else "none yet"))
    if found.mode == "live":
        lines.append(("Last event", moment(found.last_event) if found.last_event else "none yet"))
    if found.lag_seconds is not None:
        lines.append(("Lag", duration(found.lag_seconds)))
    lines.append(("Gaps", f"{found.gaps:,}, with {duration(found.seconds_lost)} lost"))
    if gap := found.last_gap:
        lines.append(("", f"the last from {moment(gap.start)}, for {duration(gap.seconds)}: {gap.cause}"))
    lines.append(("Rejected", counted(counts.rejected, "record")))
    for label, span, reward in (("Yield", counts, found.total_reward), ("Lately", recent, recent.reward)):
        earned = f"{counted(span.posts, 'post')}, {span.on_topic:,} on topic, reward {reward:,.2f}"
        lines.append((label, f"{earned} in {counted(span.windows, 'window')}"))
    return lines


def _story_lines(story: "Story") -> list[tuple[str, str]]:
    if not (story.found or story.windows):
        return []
    missed = f"; asked for but not watched in {story.windows_missed:,} more" if story.windows_missed else ""
    lines = [("Found", f"{story.found}; a candidate from {moment(story.found_at)}")] if story.found else []
    lines.append(("Watched", f"{counted(story.windows, 'window')} in {counted(len(story.spells), 'spell')}{missed}"))
    if len(story.spells) > _SPELLS_SHOWN:
        lines.append(("", f"(--json lists the {len(story.spells) - _SPELLS_SHOWN:,} earlier ones)"))
    for spell in story.spells[-_SPELLS_SHOWN:]:
        lines.append(
            ("", f"{moment(spell.start)} for {duration((spell.end - spell.start).total_seconds())} ({spell.reason})")
        )
    if story.interval:
        low, high = story.interval
        written = f"{counted(story.messages, 'message')}, {story.on_topic:,} on topic"
        lines.append(("Heard", f"{written}; {story.received:,} on-topic reposts and replies received"))
        mean = f"{story.mean_reward:.4f} a window (95% interval: {low:.4f} to {high:.4f})"
        lines.append(("Earned", f"{story.reward:,.2f} in all, {mean}"))
    return lines
