"""`earshot seeds` and `earshot recheck`, the commands that ask a platform about accounts and posts."""

from typing import Annotated

import typer

from pipeline.cli.results import Run
from pipeline.cli.terminal import say
from pipeline.config.keys import seconds_in
from pipeline.config.settings import ReadOptions
from pipeline.config.wording import counted
from pipeline.store import files
from policy_state.errors import EarshotError
from transforms.classify.spec import TopicSpec

Api = Annotated[str | None, typer.Option(metavar="URL", help="The platform's API, if not the usual one.")]


def seeds(
    topic: TopicSpec,
    options: ReadOptions,
    origins: Annotated[
        list[str] | None,
        typer.Argument(metavar="FROM...", help="Addresses of lists, starter packs or feeds; files of posts."),
    ] = None,
    search: Annotated[
        list[str] | None, typer.Option(metavar="WORDS", help="Search the platform's profiles. Repeatable.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Most accounts from a search, or from files.")] = 100,
    out: Annotated[str, typer.Option(metavar="FILE", help="The file to write.")] = "seeds.txt",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file at --out.")] = False,
    api: Api = None,
    source: Annotated[
        str | None, typer.Option(metavar="TYPE", help="The platform to ask, if not the one that `init` chooses.")
    ] = None,
) -> None:
    """Draft a seeds file to review, from a profile search, a starter pack, a list, a feed or files of posts."""
    from pipeline.connectors.registry import DEFAULT_SOURCE, settings_in
    from pipeline.connectors.seeds import authors_in, seeds_file

    if not (origins or search):
        raise EarshotError("Give the address of a list, a starter pack or a feed, a file of posts, or --search WORDS.")
    files.require_free(out, overwrite=overwrite, inputs=origins or [])
    platform = settings_in({"type": source or DEFAULT_SOURCE} | ({"api": api} if api else {}))
    groups = [origin for origin in origins or [] if platform.is_group(origin)]
    paths = [origin for origin in origins or [] if origin not in groups]
    found = [authors_in(paths, options, topic, limit)] if paths else []
    if groups or search:
        found += platform.find_accounts(groups, search or [], limit)
    text, count = seeds_file(found)
    if not count:
        raise EarshotError("No account was found, so nothing was written. Try other words or another source.")
    files.write(out, text.encode())
    say(f"Wrote {counted(count, 'account')} to {out}. Review it, then name it in the study file as `seeds`.")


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
