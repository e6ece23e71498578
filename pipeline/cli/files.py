"""`earshot inspect` and `earshot convert`."""

import json
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from pipeline.cli.terminal import progress_bars, say
from pipeline.config.settings import ReadOptions

if TYPE_CHECKING:
    from pipeline.inputs.inspection import Inspection

Paths = Annotated[list[str], typer.Argument(metavar="FILE...", help="Files, folders or globs; - is standard input.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the counts as JSON.")]

_FILES_SHOWN = 10


def inspect(paths: Paths, options: ReadOptions, as_json: AsJson = False) -> None:
    """Show what files of posts hold, and how Earshot reads them."""
    from pipeline.inputs import inspection

    with progress_bars("reading") as show:
        report = inspection.inspect(paths, options, show)
    _print(report, as_json=as_json)


def convert(
    paths: Paths,
    options: ReadOptions,
    out: Annotated[str, typer.Option(metavar="FILE", help="The file to write, ending in .parquet or .jsonl.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file at --out.")] = False,
    drop_deleted: Annotated[
        bool, typer.Option("--drop-deleted", help="Leave out the posts that the files say were deleted.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Save the distinct posts of any files as one canonical table."""
    from pipeline.inputs import inspection

    with progress_bars("reading") as show:
        report = inspection.convert(paths, options, out, overwrite=overwrite, drop_deleted=drop_deleted, show=show)
    _print(report, as_json=as_json)
    if not as_json:
        left_out = report.deleted_posts if drop_deleted else 0
        say("", f"Wrote {report.posts - left_out:,} posts to {out}.")
        if report.deleted_posts > left_out:
            say("The deleted posts are among them; --drop-deleted leaves them out.")


def _print(report: "Inspection", *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(msgspec.to_builtins(report), indent=2))
        return
    kinds = ", ".join(f"{kind} {count:,}" for kind, count in report.kinds.items())
    always = {
        "Format": report.format,
        "Posts": f"{report.posts:,} ({kinds})",
        "Accounts": f"{report.accounts:,}",
        "First": f"{report.first:%Y-%m-%d %H:%M:%S} UTC",
        "Last": f"{report.last:%Y-%m-%d %H:%M:%S} UTC",
        "Duplicates": f"{report.duplicates:,}",
        "Rejected": f"{report.rejected:,}",
    }
    if_any = {
        "No target": (report.without_target, "reposts and replies do not say of whom"),
        "Cut texts": (report.cut_texts, "cut at 140 characters, with no whole copy here"),
        "Profiles": (report.profiles, "accounts with a handle or a name"),
        "Deletions": (report.deletions, f"covering {report.deleted_posts:,} of these posts"),
        "Losses": (report.losses, "notices that the platform withheld posts"),
        "Skipped": (report.skipped, "empty rows, keep-alives, likes and the like"),
    }
    lines = [f"{label:<11} {value}" for label, value in always.items()]
    lines += [f"  {example.place}: {example.reason}" for example in report.first_rejected]
    lines += [f"{label:<11} {count:,} ({what})" for label, (count, what) in if_any.items() if count]
    for file in report.files[:_FILES_SHOWN]:
        layout = f" ({file.layout})" if file.layout else ""
        lines += ["", f"{file.name}: {file.format}{layout}, {file.posts:,} read, {file.rejected:,} rejected"]
        if file.columns:
            lines.append("  columns: " + ", ".join(f"{role}={name}" for role, name in file.columns.items()))
    if len(report.files) > _FILES_SHOWN:
        lines += ["", f"--json lists all {len(report.files):,} files."]
    say(*lines)
