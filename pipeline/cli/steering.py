"""`earshot steer` and `earshot forget`."""

from typing import TYPE_CHECKING, Annotated

import typer

from pipeline.cli.results import Run, account_named
from pipeline.cli.terminal import stdout
from pipeline.config.wording import counted, duration, printable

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
) -> None:
    """Pin, unpin, exclude or add accounts while a study runs. With no option, list those pinned."""
    from pipeline.inputs.lists import read_accounts
    from pipeline.results import steering
    from pipeline.results.lookup import open_run

    opened = open_run(run)
    typed: dict[Action, list[str]] = {
        "unpin": _split(unpin),
        "exclude": _split(exclude),
        "pin": _split(pin),
        "seed": _split(seed) + (read_accounts(seeds) if seeds else []),
    }
    orders = steering.steer(opened, typed)
    lines = [f"{_DONE[action]}: {_listed(accounts)}" for action, accounts in orders.items()]
    if orders:
        lines.append(_when(opened))
    pinned = steering.pinned_accounts(opened)
    slots = f"{len(pinned):,} of the {steering.slots(opened):,} slots are pinned"
    lines.append(f"{slots}: {_listed(pinned)}" if pinned else f"{slots}.")
    stdout.print("\n".join(map(printable, lines)), soft_wrap=True)


def forget(
    run: Run,
    accounts: Annotated[
        list[str], typer.Argument(metavar="ACCOUNT...", help="Ids, handles or profile addresses. Name each handle too.")
    ],
) -> None:
    """Remove an account from every file of a run, and never follow it again. This cannot be undone."""
    from pipeline.results.forgetting import forget as erase
    from pipeline.results.lookup import open_run, plain_name

    opened = open_run(run)
    names = set()
    for text in accounts:
        found, name = account_named(opened, text), plain_name(text)
        names.update([found] if found.lower() == name else [found, name])
    erasure = erase(opened.run, names)
    removed = ", ".join(f"{count:,} of {table}" for table, count in erasure.removed.items() if count)
    lines = [f"Forgot {_listed(erasure.names or sorted(names))}."]
    if removed or erasure.edited:
        lines.append(f"Rows removed: {removed or 'none'}. Edited {counted(erasure.edited, 'post')} by others.")
    else:
        lines.append("No table held anything of it. If you expected some, check the spelling or give its id.")
    if opened.summary.mode == "live":
        lines.append(f"It leaves the follow set too. {_when(opened)}")
        lines.append("Kafka, Flink's checkpoints, your study and seeds files, and earlier exports keep their copies.")
    elif not opened.summary.finished:
        lines.append("This replay has not ended. If it is still running, forget the account again afterwards.")
    else:
        lines.append("The files that were replayed, and earlier exports, keep their copies.")
    stdout.print("\n".join(map(printable, lines)), soft_wrap=True)


def _split(values: list[str] | None) -> list[str]:
    return [name.strip() for value in values or [] for name in value.split(",") if name.strip()]


def _listed(accounts: list[str]) -> str:
    more = len(accounts) - _NAMES_SHOWN
    return ", ".join(accounts[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _when(opened: "Opened") -> str:
    return (
        f"This takes effect when the window now open ends, within {duration(opened.summary.window_seconds)}; "
        "if the study is stopped, after its first window back."
    )
