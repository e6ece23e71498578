"""Find the run, and the accounts in it, that a person names on the command line."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import pyarrow.compute as pc

from pipeline.config.keys import from_keys
from pipeline.config.study import Study
from pipeline.connectors.registry import load_study, platform_of, settings_in, source_of
from pipeline.connectors.source import SourceSettings
from pipeline.results.profiles import source_type
from pipeline.results.report import write_report
from pipeline.results.snapshot import Snapshot
from pipeline.store import files
from pipeline.store.forgetting import finish_forgetting
from pipeline.store.run import RunDirectory
from policy_state.errors import EarshotError
from transforms.parse.problems import Unusable
from transforms.parse.values import handle


@dataclass(frozen=True, eq=False)
class Opened(Snapshot):
    """A run as a command was given it."""

    study: Study | None = None  # if it was named by its study file

    def accounts(self, typed: Sequence[str]) -> list[str]:
        """Ids for handles, @handles, profile addresses or ids. The platform is asked only of those not in the run."""
        ids = map(platform_of(source_type(self.summary)).id_of, typed)
        spellings = [(id or text.strip(), id or plain_name(text)) for id, text in zip(ids, typed, strict=True)]
        known = self._known([name.lower() for pair in spellings for name in pair])
        owners = self.profiles.owners
        any_case = owners | {account.lower(): account for account in sorted(known)}
        known.update(owners.values())
        names = [exact if exact in known else any_case.get(plain, plain) for exact, plain in spellings]
        unknown = [name for name in names if name not in known]
        return [name for name in names if name in known] + self._resolved(unknown)

    def read_seeds(self, path: str) -> list[str]:
        """The accounts in a file, read as the run's source reads its seeds."""
        table = self.study.source if self.study else self.summary.settings.get("source")
        return (settings_in(table) if table else SourceSettings()).read_seeds(path)

    def _known(self, names: list[str]) -> set[str]:
        found = self.run.read("accounts", ["account"], pc.utf8_lower(pc.field("account")).isin(names))
        return set(found["account"].to_pylist())

    def _resolved(self, names: list[str]) -> list[str]:
        if self.summary.mode != "live" or not names:
            return names
        try:
            study = self.study or from_keys(Study, self.summary.settings)
        except EarshotError:  # `forget` may have erased a part of the stored settings
            raise EarshotError(f"To look up {names[0]}, name the study file in place of {self.run.path}.") from None
        with closing(source_of(study)) as source:
            return source.resolve(names)


def open_run(path: str, *, whole: bool = False) -> Opened:
    """Open a run directory, or the run of a study file. With `whole`, refuse one that lacks a file."""
    study = load_study(path) if path.lower().endswith(".toml") and not files.names(path) else None
    run = RunDirectory(study.out if study else path)
    if study and not run.has_summary() and not files.names(run.file("windows")):
        raise EarshotError(f"The study has not begun: there is no run in {run.path}. Start it with `earshot up`.")
    run.summary()  # says what is wrong with a folder that is no run
    finish_forgetting(run, then=write_report)
    if whole:
        run.require_whole()
    return Opened(run, run.summary(), study)


def plain_name(text: str) -> str:
    """An account as a file of seeds would give it."""
    try:
        name = text.strip() if text.strip().startswith("did:") else handle(text)
    except Unusable as problem:
        raise EarshotError(f"{problem}.") from None
    if not name:
        raise EarshotError(f"{text!r} is not an account. Give a handle, an id or a profile's address.")
    return name
