"""`earshot policies` and `earshot simulate`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from rich.padding import Padding
from rich.progress import Progress
from rich.table import Column, Table

from pipeline.cli.terminal import remark, stderr, stdout
from pipeline.store import files
from policy_state.registry import policy_names, policy_type, summary_of

_EXPERIMENT_HELP = (
    "noisy-profiles, hidden-contexts, relational, relational-large, periodic, periodic-mixed, periodic-small, "
    "poisson or discovery."
)


def policies(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with types and bounds.")] = False,
) -> None:
    """List the policies, and the parameters that --set can change."""
    descriptions = [_describe(name) for name in policy_names()]
    if as_json:
        stdout.out(json.dumps(descriptions, indent=2))
        return
    for policy in descriptions:
        notes = " Needs --model." if policy["needs_contexts"] else ""
        notes += f" At most {policy['account_limit']:,} accounts." if policy["account_limit"] else ""
        stdout.print(policy["name"], style="bold")
        stdout.print(Padding(policy["summary"] + notes, (0, 2), expand=False))
        grid = Table.grid(Column(min_width=24, no_wrap=True), Column(), padding=(0, 1))
        for name, schema in policy["parameters"].items():
            choices = f" One of: {', '.join(map(str, schema['enum']))}." if "enum" in schema else ""
            default = json.dumps(schema.get("default", "")).strip('"')
            grid.add_row(f"    {name}={default}", schema.get("description", "") + choices)
        stdout.print(grid)


def simulate(
    experiment: Annotated[str, typer.Argument(help=_EXPERIMENT_HELP, show_default=False)],
    out: Annotated[Path, typer.Option(help="The folder for the table and the plots.", show_default=False)],
    seeds: Annotated[int | None, typer.Option(min=2, max=10_000, help="How many datasets to average over.")] = None,
    windows: Annotated[int | None, typer.Option(min=1, max=100_000, help="Play this many windows instead.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace results already in the folder.")] = False,
) -> None:
    """Run a published synthetic experiment, and write its table and plots."""
    from pipeline.experiments import simulation
    from pipeline.experiments.published import find_experiment

    chosen = find_experiment(experiment)
    files.require_free(*(str(out / name) for name in simulation.FILES), overwrite=overwrite)
    out.mkdir(parents=True, exist_ok=True)
    seeds = seeds or chosen.seeds
    settings = [replace(setting, windows=windows or setting.windows) for setting in chosen.settings]
    with Progress(console=stderr, transient=True) as progress:
        task = progress.add_task(experiment, total=seeds * sum(len(setting.players) for setting in settings))
        results = [
            simulation.run_setting(each, chosen.measure, seeds, lambda: progress.advance(task)) for each in settings
        ]
    simulation.write_results(out, chosen, results)

    stdout.print(f"{chosen.title}. Mean ± standard error over {seeds} seeds.")
    for result in results:
        stdout.print(f"\n{result.setting.label}, {result.setting.windows:,} windows", style="bold")
        figures = (Column(heading, justify="right") for heading in (chosen.measure, "lead over the next"))
        table = Table("policy", *figures, box=None)
        for line in simulation.table_lines(result):
            lead = "" if line.gap is None else f"{line.gap:,.1f} ± {line.gap_standard_error:,.1f}"
            table.add_row(line.policy, f"{line.mean:,.1f} ± {line.standard_error:,.1f}", lead)
        stdout.print(table)
    remark(f"Wrote {', '.join(simulation.FILES)} in {out}.")


def _describe(name: str) -> dict[str, Any]:
    policy = policy_type(name)
    schema = msgspec.json.schema(policy.Params)
    return {
        "name": name,
        "summary": summary_of(name),
        "needs_contexts": policy.needs_contexts,
        "account_limit": policy.account_limit,
        "parameters": schema["$defs"][schema["$ref"].rpartition("/")[2]]["properties"],
    }
