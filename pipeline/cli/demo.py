"""`earshot demo`."""

import os
import shlex
from contextlib import nullcontext
from typing import Annotated

import typer
from rich.table import Table

from pipeline.cli.terminal import progress_bars, say, stdout
from pipeline.store import files
from pipeline.wording import duration
from policy_state.errors import EarshotError

_LIVE_FOLDER = "earshot-live-demo"


def demo(
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Keep the synthetic posts, the model and the runs here.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier demo at --out.")] = False,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="Which synthetic network.")] = 0,
    live: Annotated[
        bool,
        typer.Option(
            "--live", help=f"Run the live loop on a local Kafka, in {_LIVE_FOLDER}/. Fetches Java if need be."
        ),
    ] = False,
) -> None:
    """Watch Earshot learn whom to follow in a synthetic network. Needs no key, and no broker without --live."""
    if out and os.path.isfile(out):
        raise EarshotError(f"--out {out} is a file. Name a folder.")
    if live:
        _live_demo(out or _LIVE_FOLDER, overwrite, seed)
    else:
        _replayed_demo(out, overwrite, seed)


def _live_demo(folder: str, overwrite: bool, seed: int) -> None:
    from pipeline.experiments.demo import DAYS, STUDY, run_live_demo
    from pipeline.results.status import closing_lines

    if files.is_remote(folder):
        raise EarshotError("The live demo keeps a broker in its folder, so --out must be on this machine.")
    run = run_live_demo(folder, overwrite=overwrite, seed=seed)
    say(
        f"That was {DAYS} days of a synthetic network, through a real Kafka, the Beam pipeline and the archiver.",
        *closing_lines(run),
        f"Open {run.file('report.html')} for the report. The study's settings are in {files.join(folder, STUDY)}.",
    )


def _replayed_demo(out: str | None, overwrite: bool, seed: int) -> None:
    from pipeline.experiments.demo import REPLAYED_DAYS, RUN, TRAINING_DAYS, run_demo

    with (
        nullcontext(out) if out else files.scratch_folder() as folder,
        progress_bars("playing") as show,
    ):
        outcome = run_demo(folder, overwrite=overwrite, seed=seed, show=show)

    settings, learned, random = outcome.settings, outcome.learned, outcome.random
    stdout.print(
        f"This network is synthetic: {learned.counts.accounts:,} invented accounts and their posts. Earshot "
        f"trained its models on the first {TRAINING_DAYS} days, then replayed the next {REPLAYED_DAYS} "
        f"({learned.counts.read:,} posts). Every {duration(settings.rules.window_seconds)} it chose "
        f"{settings.rules.k} accounts to listen to, looking for posts on {settings.topic.topic}.\n"
    )
    table = Table("Policy", box=None, pad_edge=False)
    for heading in ("Posts heard", "On topic", "Reward"):
        table.add_column(heading, justify="right")
    for policy, summary in ((settings.rules.policy, learned), ("random", random)):
        counts = summary.counts
        table.add_row(policy, f"{counts.posts:,}", f"{counts.on_topic:,}", f"{summary.total_reward:,.1f}")
    stdout.print(table)
    stdout.print(
        f"\n{settings.rules.policy} caught {learned.counts.on_topic / max(random.counts.on_topic, 1):.1f} times "
        "as many on-topic posts as random choice. Real streams differ: `earshot compare` measures yours."
    )
    if out:
        run = shlex.quote(files.join(out, RUN))
        say(f"The run is in {run}. Next: earshot report {run}")
    else:
        stdout.print("To keep the posts, the model and the run's report: earshot demo --out DIR")
    stdout.print("To see the same loop run live, on a real Kafka: earshot demo --live")
