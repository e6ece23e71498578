"""The commands that read a run: `status`, `tail`, `sources`, `report`, `why` and `export`."""

import json
import os
from contextlib import suppress
from datetime import timedelta
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from pipeline.cli.flags import Only
from pipeline.cli.terminal import remark, say, warn
from pipeline.store import files
from pipeline.wording import counted, duration, moment, percent, printable, rate
from policy_state.errors import EarshotError

if TYPE_CHECKING:
    from pipeline.results.lookup import Opened
    from pipeline.results.profiles import Withheld
    from pipeline.results.status import Status
    from pipeline.results.why import Story

Run = Annotated[str, typer.Argument(metavar="RUN", help="A run directory, or the study file that names one.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
IncludeWithheld = Annotated[
    bool, typer.Option("--include-withheld", help="Include accounts that ask not to be shown, or may yet.")
]

Format = StrEnum("Format", ["csv", "jsonl", "parquet", "ids", "graphml"])
Table = StrEnum(
    "Table", ["posts", "sources", "profiles", "exposure", "windows", "accounts", "gaps", "amendments", "truth"]
)

_SPELLS_SHOWN = 5
_POLLING_DAYS = 8  # every source is asked weekly
_NOT_IN_PUBLIC = "asks not to be shown in public"


def status(
    run: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run directories, or study files that name them.")],
    as_json: AsJson = False,
    following: Annotated[bool, typer.Option("--following", help="Also list the accounts being followed.")] = False,
    grace: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="How late a window may be. Default: one window, from 30 to 300."),
    ] = None,
) -> None:
    """Say whether captures are alive and what they yield. Exits with 1 if one needs attention."""
    found, failures = [], []
    for path in run:
        try:
            found.append(_status_of(path, grace, following))
        except EarshotError as error:  # the other studies still matter
            failures.append(str(error))
    if as_json and found:
        _print_json(found if len(run) > 1 else found[0])
    for each in [] if as_json else found:
        _print_lines(f"{each.name}: {each.state}. {each.explanation}", _status_lines(each))
        if following:
            _print_following(each)
    if failures:
        raise EarshotError("\n".join(failures))
    if not all(each.healthy for each in found):
        raise typer.Exit(1)


def _status_of(path: str, grace: float | None, following: bool) -> "Status":
    from pipeline.results.coverage import polling_of
    from pipeline.results.lookup import open_run
    from pipeline.results.status import status_of

    opened = open_run(path)
    found = status_of(opened, grace)
    found.polling = polling_of(opened, last=timedelta(days=_POLLING_DAYS))
    try:
        opened.run.require_whole()
    except EarshotError as damage:
        warn(str(damage))
    if following:
        from pipeline.results.watching import follow_set_of

        found.following = follow_set_of(opened)
    return found


def tail(
    run: Run,
    lines: Annotated[int, typer.Option("--lines", "-n", min=0, metavar="N", help="Stored posts to show first.")] = 10,
    on_topic: Annotated[bool, typer.Option("--on-topic", help="Only the posts that are on topic.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON object on each line.")] = False,
) -> None:
    """Print posts as they are captured, until the study stops or Ctrl-C. A * marks those on topic."""
    from pipeline.results.lookup import open_run
    from pipeline.results.watching import captured

    with suppress(KeyboardInterrupt):
        for post in captured(open_run(run), lines, on_topic=on_topic):
            print(json.dumps(msgspec.to_builtins(post)) if as_json else printable(str(post)), flush=True)


def sources(
    run: Run,
    top: Annotated[int | None, typer.Option(min=1, metavar="N", help="How many. Default: 20, or all as JSON.")] = None,
    everyone: Annotated[
        bool, typer.Option("--all", help="All of them, and then the on-topic authors who were never followed.")
    ] = False,
    only: Only = None,
    as_json: AsJson = False,
    include_withheld: IncludeWithheld = False,
) -> None:
    """Rank the accounts followed by on-topic posts per hour watched, with a 95% interval."""
    from pipeline.results.coverage import polling_of
    from pipeline.results.lookup import open_run
    from pipeline.results.profiles import Withheld
    from pipeline.results.ranking import RANKING_COLUMNS, never_followed, ranking_of, without_withheld

    opened = open_run(run, whole=True)
    opened.require_topic(only)
    ranked = ranking_of(opened, only)
    withheld = Withheld() if include_withheld else opened.withheld()
    others = never_followed(opened, ranked, only)
    rows = without_withheld(ranked, withheld).select(list(RANKING_COLUMNS)).to_pylist()
    unranked = [dict.fromkeys(RANKING_COLUMNS) | row for row in others.to_pylist() if row["account"] not in withheld]
    shown = (rows + unranked if everyone else rows)[: top or (None if as_json or everyone else 20)]
    if as_json:
        _print_json(shown)
    else:
        headings = ["Rank", "Rate (95% interval)", "On topic", "Posts", "Hours", "Received", "Account"]
        _print_columns([headings, *map(_source_cells, shown)] if shown else [])
        among = f"{min(len(shown), len(rows)):,} of {counted(len(rows), 'account')} followed"
        say(
            f"{among}, ranked by the interval's lower end."
            if ranked
            else "No account has been watched for half a window."
        )
        if unranked:
            hint = "" if everyone else " --all lists everyone."
            say(f"{counted(len(unranked), 'more account')} wrote on topic without being followed.{hint}")
        polling = polling_of(opened)
        if polling and (failing := [each for each in polling.failing if each.account not in withheld]):
            say("", f"The last request to {counted(len(failing), 'source')} failed:")
            say(*(f"  {each.account}  {each.cause}" for each in failing[: top or (None if everyone else 20)]))
    _tell_of_withheld(withheld.among([*ranked["account"].to_pylist(), *others["account"].to_pylist()]))


def report(
    run: Run,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Write the page here, not in the run.")] = None,
) -> None:
    """Write one self-contained page about a run, during or after it."""
    from pipeline.results.export import require_outside
    from pipeline.results.lookup import open_run
    from pipeline.results.report import report_page, write_report

    directory = open_run(run, whole=True).run
    if out is None or os.path.abspath(out) == os.path.abspath(directory.file("report.html")):
        out = write_report(directory)
    else:
        require_outside(directory, out)
        files.write(out, report_page(directory).encode())
    say(f"The report is in {out}")


def why(
    run: Run,
    account: Annotated[str, typer.Argument(metavar="ACCOUNT", help="An id, a handle or a profile's address.")],
    as_json: AsJson = False,
) -> None:
    """Tell how an account was found, when it was watched, what it earned, and why it is in or out."""
    from pipeline.results.lookup import open_run
    from pipeline.results.why import story_of

    opened = open_run(run, whole=True)
    story = story_of(opened, account_named(opened, account))
    if as_json:
        _print_json(story)
    else:
        who = f"@{story.handle} ({story.account})" if story.handle not in (None, story.account) else story.account
        verdict = f"{who} is {'in' if story.followed else 'not in'} the last follow set. {story.explanation}"
        _print_lines(verdict, _story_lines(story))


def export(
    run: Run,
    out: Annotated[
        str, typer.Option(metavar="PATH", help="A file, for one table; or a folder, for all. In Parquet that is a run.")
    ],
    form: Annotated[
        Format | None, typer.Option("--format", help="Default: the extension of --out, or else csv.")
    ] = None,
    table: Annotated[Table | None, typer.Option(help="Only this table. Default for a file: posts.")] = None,
    only: Only = None,
    pseudonyms: Annotated[
        bool, typer.Option("--pseudonyms", help="Hide accounts, ids and links, keyed by $EARSHOT_PSEUDONYM_KEY.")
    ] = False,
    key_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="Use pseudonyms, with the key in this file.")
    ] = None,
    include_withheld: IncludeWithheld = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier export at --out.")] = False,
) -> None:
    """Copy a run's tables for other tools, with a note of its methods and a data dictionary."""
    from pipeline.results.export import Exported, write_export
    from pipeline.results.lookup import open_run
    from pipeline.results.pseudonyms import read_key

    opened, extension = open_run(run, whole=True), out.rpartition(".")[2].lower()
    chosen = str(form or (extension if extension in Format.__members__ else "csv"))
    exported = Exported(opened, read_key(key_file) if pseudonyms or key_file else None, include_withheld, only)
    written, note = write_export(exported, chosen, out, table=table, overwrite=overwrite)
    lines = [f"{note.with_name(file.name)}: {file.holds}" for file in written]
    say(*lines, f"{note}: provenance and data dictionary")
    _tell_of_withheld(exported.left_out)
    if not opened.summary.counts.posts:
        warn("the run has captured no posts. `earshot status` and `earshot report` say why.")


def account_named(opened: "Opened", text: str) -> str:
    """The id of the account that was typed, or else the name itself: a deleted account no longer resolves."""
    from pipeline.results.lookup import plain_name

    name = plain_name(text)
    try:
        found = opened.accounts([text])  # a recording may hold the name in several cases
        return text if text in found else found[0]
    except EarshotError as error:
        warn(f"{error} Going by the name alone.")
        return name


def _tell_of_withheld(withheld: "Withheld") -> None:
    if withheld:
        mend = "`earshot recheck` asks the platform again, and " if withheld.unknown else ""
        remark(f"Left out {withheld}; {mend}--include-withheld keeps them in.")


def _print_json(value: object) -> None:
    print(json.dumps(msgspec.to_builtins(value), indent=2))


def _print_lines(heading: str, lines: list[tuple[str, str]]) -> None:
    say(heading, *(f"  {label:<12}{value}" for label, value in lines))


def _print_columns(rows: list[list[str]]) -> None:
    """Aligned to the right, but for the last, which is never cut or wrapped."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *cells, last in rows:
        print(*(cell.rjust(width) for cell, width in zip(cells, widths, strict=False)), printable(last), sep="  ")


def _source_cells(row: dict[str, Any]) -> list[str]:
    from pipeline.results.ranking import rate_phrase

    written = [f"{row['on_topic']:,}", f"{row['messages']:,}"]
    who = _described(row["account"], row["handle"], row["name"], row["url"])
    if row["rank"] is None:
        return ["", "never followed", *written, "", "", who]
    hourly = rate_phrase(row["on_topic"], row["per_hour"], row["low"], row["high"])
    return [f"{row['rank']:,}", hourly, *written, rate(row["hours"]), f"{row['received']:,}", who]


def _described(account: str, handle: str | None, name: str | None, url: str | None) -> str:
    return "  ".join(filter(None, [f"@{handle}" if handle else account, name, url]))


def _print_following(found: "Status") -> None:
    assert found.following is not None
    since = found.following.window_start
    say("", f"The follow set of the window from {moment(since)}:" if since else "No set has been chosen yet.")
    for each in found.following.accounts:
        wish = f"  ({_NOT_IN_PUBLIC})" if each.withheld else ""
        say(f"  {_described(each.account, each.handle, each.name, each.url)}{wish}")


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
    if found.seconds_paused:
        lines.append(("Paused", f"{duration(found.seconds_paused)}, after the daily budget was spent"))
    lines.append(("Rejected", counted(counts.rejected, "record")))
    for label, span in (("Captured", counts), ("Lately", recent)):
        caught = f"{counted(span.posts, 'post')}, {span.on_topic:,} on topic"
        lines.append((label, f"{caught}, in {counted(span.windows, 'window')}"))
    if found.topics:
        lines.append(("Topics", ", ".join(f"{count:,} on {name}" for name, count in found.topics.items())))
    if found.recall is not None:
        posts = "posts that the model accepted" if found.scored else "on-topic posts in the stream"
        lines.append(("Recall", f"following caught {percent(found.recall)} of the {posts}"))
    if found.polling:
        (label, spent), *others = found.polling.lines()
        lines += [(label, f"{spent}, in the last {_POLLING_DAYS} days"), *others]
    if found.disk:
        lines.append(("Disk", f"{found.disk}{'. Make room soon' if found.disk.is_filling else ''}"))
    return lines


def _story_lines(story: "Story") -> list[tuple[str, str]]:
    from pipeline.results.ranking import rate_phrase

    followers = None if story.followers is None else counted(story.followers, "follower")
    profile = {
        "Name": ", ".join(filter(None, [story.name, followers])),
        "About": " ".join((story.description or "").split()),
        "Page": story.url,
        "Wish": story.withheld and f"it {_NOT_IN_PUBLIC}, so reports and exports leave it out",
    }
    lines = [(label, value) for label, value in profile.items() if value]
    if not (story.found or story.windows):
        return lines
    missed = f"; asked for but not watched in {story.windows_missed:,} more" if story.windows_missed else ""
    if story.found:
        lines.append(("Found", f"{story.found}; a candidate from {moment(story.found_at)}"))
    lines.append(("Watched", f"{counted(story.windows, 'window')} in {counted(len(story.spells), 'spell')}{missed}"))
    if len(story.spells) > _SPELLS_SHOWN:
        lines.append(("", f"(--json lists the {len(story.spells) - _SPELLS_SHOWN:,} earlier ones)"))
    for spell in story.spells[-_SPELLS_SHOWN:]:
        lines.append(
            ("", f"{moment(spell.start)} for {duration((spell.end - spell.start).total_seconds())} ({spell.reason})")
        )
    lines += story.polling.lines() if story.polling else []
    if story.interval and story.per_hour_interval:
        written = f"{counted(story.messages, 'message')}, {story.on_topic:,} on topic"
        lines.append(("Heard", f"{written}; {story.received:,} on-topic reposts and replies received"))
        hourly = rate_phrase(story.on_topic, story.per_hour or 0, *story.per_hour_interval)
        lines.append(("On topic", f"{hourly}, over {duration(3600 * story.hours)}; a 95% interval"))
        low, high = story.interval
        mean = f"{story.mean_reward:.4f} a window (95% interval: {low:.4f} to {high:.4f})"
        lines.append(("Earned", f"a reward of {story.reward:,.2f} in all, {mean}"))
    return lines
