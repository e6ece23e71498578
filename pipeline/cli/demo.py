"""`earshot demo`."""

import os
import shlex
import tempfile
from contextlib import nullcontext
from typing import Annotated

import typer
from rich.table import Table

from pipeline.cli.terminal import progress_bars, stdout
from pipeline.config.wording import printable
from pipeline.store import files
from policy_state.errors import EarshotError


def demo(
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Keep the synthetic posts, the model and the runs here.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier demo at --out.")] = False,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="Which synthetic network.")] = 0,
) -> None:
    """Watch Earshot learn whom to follow in a synthetic network. Needs no broker, key or connection."""
    if out and os.path.isfile(out):
        raise EarshotError(f"--out {out} is a file. Name a folder.")
    from pipeline.experiments.demo.run import REPLAYED_DAYS, RUN, TRAINING_DAYS, run_demo

    with (
        nullcontext(out) if out else tempfile.TemporaryDirectory(prefix="earshot-demo-") as folder,
        progress_bars("playing") as show,
    ):
        outcome = run_demo(folder, overwrite=overwrite, seed=seed, show=show)

    settings, learned, random = outcome.settings, outcome.learned, outcome.random
    stdout.print(
        f"This network is synthetic: {learned.counts.accounts:,} invented accounts, posting word salad. Earshot "
        f"trained its models on the first {TRAINING_DAYS} days, then replayed the next {REPLAYED_DAYS} "
        f"({learned.counts.read:,} posts). Every {settings.window} it chose {settings.k} accounts to listen to, "
        f"looking for posts on {settings.topic}.\n"
    )
    table = Table("Policy", box=None, pad_edge=False)
    for heading in ("Posts heard", "On topic", "Reward"):
        table.add_column(heading, justify="right")
    for policy, summary in ((settings.policy, learned), ("random", random)):
        counts = summary.counts
        table.add_row(policy, f"{counts.posts:,}", f"{counts.on_topic:,}", f"{summary.total_reward:,.1f}")
    stdout.print(table)
    stdout.print(
        f"\n{settings.policy} caught {learned.counts.on_topic / max(random.counts.on_topic, 1):.1f} times as many "
        "on-topic posts as random choice. Real streams differ: `earshot compare` measures yours."
    )
    if out:
        run = printable(shlex.quote(files.join(out, RUN)))
        stdout.print(f"The run is in {run}. Next: earshot report {run}", soft_wrap=True)
    else:
        stdout.print("To keep the posts, the model and the run's report: earshot demo --out DIR")
