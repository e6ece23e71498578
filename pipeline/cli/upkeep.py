"""The commands that change a run: `steer`, `forget`, `recheck` and `verify`."""

from typing import TYPE_CHECKING, Annotated

import typer

from pipeline.cli.results import Run, account_named
from pipeline.cli.study import Api
from pipeline.cli.terminal import say, warn
from pipeline.config.keys import seconds_in
from pipeline.store import files
from pipeline.wording import counted, duration, moment, window_start

if TYPE_CHECKING:
    from pipeline.results.lookup import Opened
    from transforms.windows.orders import Action

_DONE = {"pin": "Pinned", "unpin": "Unpinned", "exclude": "Excluded for good", "seed": "Added as seeds"}
_NAMES_SHOWN = 20


def steer(
    run: Run,
    pin: Annotated[list[str] | None, typer.Option(metavar="A,B", help="Always follow these, within the k.")] = None,
    unpin: Annotated[list[str] | None, typer.Option(metavar="A,B", help="Leave these to the policy again.")] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Never follow these again. What is stored stays.")
    ] = None,
    seed: Annotated[list[str] | None, typer.Option(metavar="A,B", help="Make these candidates.")] = None,
    seeds: Annotated[str | None, typer.Option(metavar="FILE", help="Make a file's accounts candidates.")] = None,
    pilot: Annotated[
        str | None, typer.Option(metavar="FILE", help="Show the policy the posts of a search that you ran.")
    ] = None,
) -> None:
    """Pin, unpin, exclude or add accounts while a study runs. With no option, list those pinned."""
    from pipeline.results import steering
    from pipeline.results.lookup import open_run

    opened = open_run(run)
    typed: dict[Action, list[str]] = {
        "unpin": _split(unpin),
        "exclude": _split(exclude),
        "pin": _split(pin),
        "seed": _split(seed) + (opened.read_seeds(seeds) if seeds else []),
    }
    search, warnings = steering.read_search(opened, pilot) if pilot else (None, [])
    warn(*warnings)
    orders = steering.steer(opened, typed, search)
    lines = [f"{_DONE[action]}: {_listed(accounts)}" for action, accounts in orders.items()]
    if orders:
        lines.append(_when(opened))
    if search:
        authors, end = {hit[1] for hit in search.hits}, window_start(search.stop, opened.summary.window_seconds)
        lines.append(
            f"The search has {counted(len(search.hits), 'on-topic post')} by {counted(len(authors), 'account')}."
        )
        lines.append(f"The policy is shown them at the start of its next window, and no sooner than {moment(end)}.")
    pinned = steering.pinned_accounts(opened)
    slots = f"{len(pinned):,} of the {steering.slots(opened):,} slots are pinned"
    lines.append(f"{slots}: {_listed(pinned)}" if pinned else f"{slots}.")
    say(*lines)


def forget(
    run: Run,
    accounts: Annotated[
        list[str], typer.Argument(metavar="ACCOUNT...", help="Ids, handles or profile addresses. Name each handle too.")
    ],
) -> None:
    """Remove an account from every file of a run, and never follow it again. This cannot be undone."""
    from pipeline.results.kafka_copy import erase_kafka_copy
    from pipeline.results.lookup import open_run, plain_name
    from pipeline.results.report import write_report
    from pipeline.store.forgetting import forget as erase
    from pipeline.store.forgetting import names_meant

    opened = open_run(run)
    names = names_meant(opened.run, [(plain_name(text), account_named(opened, text)) for text in accounts])
    erasure = erase(opened.run, names)
    write_report(opened.run)
    removed = ", ".join(f"{count:,} of {table}" for table, count in erasure.removed.items() if count)
    lines = [f"Forgot {_listed(erasure.names or sorted(names))}."]
    if removed or erasure.edited:
        lines.append(f"Rows removed: {removed or 'none'}. Edited {counted(erasure.edited, 'post')} by others.")
    else:
        lines.append("No table held anything of it. If you expected some, check the spelling or give its id.")
    if opened.summary.mode == "live":
        lines.append(f"It leaves the follow set too. {_when(opened)}")
        lines.append(erase_kafka_copy(opened.run, opened.study))
        lines.append("Flink's checkpoints, your study and seeds files, and earlier exports keep their copies.")
    elif opened.summary.mode == "export":
        lines.append("This is an export: the run that it was made from, and other exports, keep their copies.")
    elif not opened.summary.finished:
        lines.append("This replay has not ended. If it is still running, forget the account again afterwards.")
    else:
        lines.append("The files that were replayed, and earlier exports, keep their copies.")
    say(*lines)


def recheck(
    run: Run,
    older_than: Annotated[
        str, typer.Option(metavar="LENGTH", help="Leave newer posts alone; one not yet indexed would seem gone.")
    ] = "1h",
    unavailable: Annotated[
        bool, typer.Option("--unavailable", help="Also remove the posts of deactivated and suspended accounts.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and change nothing.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Go on even if every post seems gone.")] = False,
    source: Annotated[str | None, typer.Option(metavar="TYPE", help="The platform, for a run made from files.")] = None,
    api: Api = None,
) -> None:
    """Ask the platform which stored posts are gone, and remove them. This cannot be undone."""
    from pipeline.results import recheck as checking
    from pipeline.results.kafka_copy import erase_kafka_copy
    from pipeline.results.lookup import open_run

    options = checking.RecheckOptions(
        older_than=seconds_in(older_than, "--older-than"),
        unavailable=unavailable,
        dry_run=dry_run,
        force=force,
        source=source,
        api=api,
    )
    counts = checking.recheck(opened := open_run(run), options)
    removal = "would be removed" if dry_run else "removed"
    say(f"Checked {counted(counts.stored - counts.too_recent, 'post')}: {counts.removed:,} {removal}.")
    if opened.summary.mode == "live" and not dry_run:
        say(erase_kafka_copy(opened.run, opened.study))
    if counts.unavailable and not unavailable:
        say(
            f"Kept {counted(counts.unavailable, 'post')} of accounts that are deactivated or suspended, and may come "
            "back. Pass --unavailable to remove those too before you share the data."
        )
    if counts.too_recent:
        say(f"Left {counted(counts.too_recent, 'post')} newer than {older_than} unchecked; see --older-than.")


def verify(
    run: Run,
    repair: Annotated[
        bool, typer.Option("--repair", help="Set damaged files aside as gaps, and rebuild what can be rebuilt.")
    ] = False,
) -> None:
    """Check every file of a run. Exits with 1 if one is damaged or missing, unless it is repaired."""
    from pipeline.connectors.registry import load_study
    from pipeline.results.report import write_report
    from pipeline.store import verifying
    from pipeline.store.forgetting import finish_forgetting
    from pipeline.store.run import RunDirectory

    study = load_study(run) if run.lower().endswith(".toml") and not files.names(run) else None
    directory = RunDirectory(study.out if study else run)
    found = verifying.verify(directory)
    lines = [f"{fault.path} {fault.fault}." for fault in found.faults]
    for table, spans in found.absent.items():
        lines.append(f"{table}/ lacks {counted(sum(map(len, spans)), 'window')}, so some of its files are missing.")
    say(*lines or [f"All {counted(found.checked, 'file')} are whole."])
    if lines and not repair:
        say("Restore them from a backup if you have one. Otherwise run this again with --repair.")
        raise typer.Exit(1)
    done = verifying.repair(directory, found, study) if repair else []
    say(*done)
    finish_forgetting(directory, then=write_report)
    if done:
        write_report(directory)


def _split(values: list[str] | None) -> list[str]:
    return [name.strip() for value in values or [] for name in value.split(",") if name.strip()]


def _listed(accounts: list[str]) -> str:
    """With commas alone, as the options take them."""
    more = len(accounts) - _NAMES_SHOWN
    return ", ".join(accounts[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _when(opened: "Opened") -> str:
    return (
        f"This takes effect when the window now open ends, within {duration(opened.summary.window_seconds)}; "
        "if the study is stopped, after its first window back."
    )
