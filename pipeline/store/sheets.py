"""Take removed posts out of the sheets of answers that `earshot label` and `earshot preview` write.

People copy these, and save them from spreadsheets. So they are looked for, and are known by their header.
"""

import csv
import io
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import pyarrow as pa
from cachetools import TTLCache

from pipeline.store import files
from pipeline.store.manifest import Summary, study_folder
from pipeline.store.tables import conform
from pipeline.wording import counted
from policy_state.errors import EarshotError
from transforms.classify.answers import load_answers
from transforms.classify.spec import FITTED
from transforms.parse.lists import TEXT_COLUMNS

_log = logging.getLogger(__name__)
_warn_once = cache(_log.warning)

_DEEPEST = 3  # folders within a study's
_MANY_FILES = 2000  # a folder with more, such as a home, is searched only once an hour
_found_lately: MutableMapping[tuple[str, int], list[str]] = TTLCache(8, ttl=3600)
_HEADER_BYTES = 4096
_SHORTEST_QUOTATION = 20  # a shorter text may be part of another by chance


class Sheet(NamedTuple):
    """A table of answers, with all its cells as they were saved."""

    path: str
    header: list[str]
    rows: list[list[str]]
    saved: bytes | None = None  # None for a table that is the user's own, and so is never rewritten
    delimiter: str = ","

    def place(self, *names: str) -> int | None:
        header = [name.strip().lower() for name in self.header]
        return next((header.index(name) for name in names if name in header), None)

    def column(self, *names: str) -> list[str]:
        """The cells under the first of these names, without the apostrophe that keeps a spreadsheet off them."""
        at = self.place(*names)
        cells = (row[at] if at is not None and at < len(row) else "" for row in self.rows)
        return [cell.strip().removeprefix("'").encode(errors="replace").decode() for cell in cells]


def sheets_of(run: str, summary: Summary) -> Iterator[Sheet]:
    """The run's examples, and Earshot's sheets in the run, in its study's folder, or beside a replay."""
    topics = [summary.settings, *(summary.settings.get("topics") or {}).values()]
    named = [*filter(None, (topic.get("examples") for topic in topics)), *summary.later_examples]
    places = {} if files.is_remote(run) else {run: 0}
    if folder := study_folder(run, summary):  # which may have moved
        places[folder] = _DEEPEST
        named = [re.sub(f"^{re.escape(summary.settings['folder'])}/", lambda _: f"{folder}/", path) for path in named]
    elif summary.mode != "replay":  # an export, or a copy of a study's run
        named = []
    elif places:
        places[os.path.dirname(os.path.abspath(run))] = 0
    examples = {path if files.is_remote(path) else os.path.realpath(path) for path in named}
    inside = {path for place, depth in places.items() for path in _search(place, depth, examples)}
    for path in sorted(path for path in examples | inside if not path.endswith(FITTED) and files.exists(path)):
        try:
            yield _read(path) if path in inside or _is_earshots(_first_line(path)) else _own_table(path)
        except (EarshotError, OSError, csv.Error) as error:
            _warn_once(f"Removed posts cannot be taken out of {path}: {error}")


def erase_in(sheet: Sheet, cleaned: Callable[[pa.Table], pa.Table], removed_texts: Callable[[], Iterable[str]]) -> None:
    """Remove the rows that hold removed words, and say so.

    `cleaned` gives what may be kept of some posts. A row that does not say whose words it holds is known by its text.
    """
    ids, texts = sheet.column("id"), sheet.column(*TEXT_COLUMNS)
    posts = {
        "id": ids,
        "author": sheet.column("author"),
        "text": texts,
        "kind": ["post"] * len(ids),
        "attached": [""] * len(ids),  # is emptied if any of the credits has gone
        "attached_from": [cell.splitlines() for cell in sheet.column("credits")],
    }
    rows = conform("posts", pa.table(posts)).append_column("row", pa.arange(0, len(ids)))
    kept = {row["row"]: row["text"] for row in cleaned(rows).to_pylist() if row["attached"] is not None}
    is_credited = sheet.place("credits") is not None
    if unsigned := {row: " ".join(texts[row].split()) for row in kept if not (ids[row] and is_credited)}:
        gone = {" ".join(text.split()) for text in removed_texts() if text} - {""}
        long = [text for text in gone if len(text) >= _SHORTEST_QUOTATION]
        for row in [row for row, text in unsigned.items() if text in gone or any(each in text for each in long)]:
            del kept[row]

    if sheet.saved is None:
        if numbers := ", ".join(str(row + 1) for row in range(len(ids)) if row not in kept):
            _warn_once(f"{sheet.path} is your own table, so remove these examples of erased posts yourself: {numbers}.")
    elif kept != dict(enumerate(texts)):
        at, edited = sheet.place(*TEXT_COLUMNS) or 0, [row for row, text in kept.items() if text != texts[row]]
        for row in edited:
            sheet.rows[row][at] = "'" * sheet.rows[row][at].lstrip().startswith("'") + kept[row]
        try:
            _save(sheet, [sheet.rows[row] for row in kept])
        except files.ChangedMeanwhile:  # by `earshot label`, or by a spreadsheet
            erase_in(_read(sheet.path), cleaned, removed_texts)
        except EarshotError as error:  # a capture matters more
            _warn_once(f"Removed posts are still in a sheet of answers. {error}")
        else:
            names = f", and a forgotten name from {len(edited):,} more" if edited else ""
            _log.warning("Removed %s from %s%s.", counted(len(ids) - len(kept), "answer"), sheet.path, names)


def _search(folder: str, depth: int, examples: set[str]) -> list[str]:
    """The CSV files in a folder that are Earshot's sheets, or the run's examples."""
    if (folder, depth) in _found_lately:
        return _found_lately[folder, depth]
    paths, seen = list[str](), 0
    for place, within, names in os.walk(folder):
        level, seen = place.removeprefix(folder).count(os.sep), seen + len(within) + len(names)
        is_ours = not (level and any(name.endswith(".toml") for name in names))  # or it is another study's
        within[:] = [name for name in within if is_ours and level < depth and name[0] != "."]
        for name in (name for name in names if is_ours and name.lower().endswith(".csv")):
            with suppress(OSError):
                if os.path.isfile(path := os.path.realpath(os.path.join(place, name))):
                    paths += [path] if path in examples or _is_earshots(_first_line(path)) else []
    if seen > _MANY_FILES:
        _found_lately[folder, depth] = paths
    return paths


def _first_line(path: str) -> str:
    with files.open_bytes(path) as file:
        return file.read(_HEADER_BYTES).partition(b"\n")[0].decode(errors="replace").lower()


def _is_earshots(header: str) -> bool:
    names = set(re.findall(r"\w+", header))
    return names >= {"label", "text"} and not names.isdisjoint(["format_version", "drawn_from"])


def _own_table(path: str) -> Sheet:
    return Sheet(path, ["id", "author", "text"], [[row.id, row.author, row.text] for row in load_answers(path)])


def _read(path: str) -> Sheet:
    """Bytes that are not UTF-8 are kept, to be written back as they were."""
    saved, delimiter = files.read(path), max(",;\t", key=_first_line(path).count)
    lines = io.StringIO(saved.decode("utf-8-sig", "surrogateescape"), newline="")
    header, *rows = list(csv.reader(lines, delimiter=delimiter)) or [[]]
    sheet = Sheet(path, header, rows, saved, delimiter)
    return _own_table(path) if sheet.place(*TEXT_COLUMNS) is None else sheet


def _save(sheet: Sheet, rows: list[list[str]]) -> None:
    csv.writer(text := io.StringIO(), delimiter=sheet.delimiter).writerows([sheet.header, *rows])
    codec = "utf-8-sig" if (sheet.saved or b"").startswith(b"\xef\xbb\xbf") else "utf-8"
    files.write(sheet.path, text.getvalue().encode(codec, "surrogateescape"), in_place_of=sheet.saved)
