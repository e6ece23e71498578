"""Take removed posts out of the sheets of answers that `earshot label` and `earshot preview` write.

People copy these, and save them from spreadsheets. So they are looked for, and are known by their header.
"""

import csv
import io
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import pyarrow as pa

from pipeline.store import files
from pipeline.store.manifest import Summary, study_folder
from pipeline.store.tables import conform
from policy_state.errors import EarshotError
from transforms.classify.answers import load_answers
from transforms.classify.spec import FITTED
from transforms.parse.lists import TEXT_COLUMNS

_log = logging.getLogger(__name__)
_warn_once = cache(_log.warning)

_DEEPEST = 3  # folders within a study's, which may be the user's home
_HEADER_BYTES = 4096
_SHORTEST_QUOTATION = 20  # a shorter text may be part of another by chance


class Sheet(NamedTuple):
    """A table of answers, with all its cells as they were saved."""

    path: str
    header: list[str]
    rows: list[list[str]]
    delimiter: str | None  # None for a table that is the user's own, and so is never rewritten
    start: str = ""  # its byte-order mark

    def place(self, *names: str) -> int | None:
        header = [name.strip().lower() for name in self.header]
        return next((header.index(name) for name in names if name in header), None)

    def column(self, *names: str) -> list[str]:
        """The cells under the first of these names, without the apostrophe that keeps a spreadsheet off them."""
        at = self.place(*names)
        cells = (row[at] if at is not None and at < len(row) else "" for row in self.rows)
        return [cell.strip().removeprefix("'").encode(errors="replace").decode() for cell in cells]

    def save(self, rows: list[list[str]]) -> None:
        csv.writer(text := io.StringIO(), delimiter=self.delimiter or ",").writerows([self.header, *rows])
        files.write(self.path, (self.start + text.getvalue()).encode(errors="surrogateescape"))


def sheets_of(run: str, summary: Summary) -> Iterator[Sheet]:
    """The run's examples, and Earshot's sheets in the run, in its study's folder, or beside a replay."""
    folder, named = study_folder(run, summary), _examples_of(summary)
    places = [] if files.is_remote(run) else [(run, 0)]
    if folder:
        places.append((folder, _DEEPEST))
        named = [re.sub(f"^{re.escape(summary.settings['folder'])}/", lambda _: f"{folder}/", path) for path in named]
    elif summary.mode == "replay" and places:
        places.append((os.path.dirname(os.path.abspath(run)), 0))
    elif summary.mode != "replay":  # an export, or a copy of a study's run
        named = []
    examples = {_real(path) for path in named if files.exists(path)}
    found = {_real(path) for place, depth in places for path in _csv_files(place, depth)}
    for path in sorted(examples | found):
        try:
            if sheet := _read(path, is_examples=path in examples, is_inside=path in found):
                yield sheet
        except (EarshotError, OSError, csv.Error) as error:
            _warn_once(f"Removed posts cannot be taken out of {path}: {error}")


def erase_in(sheet: Sheet, cleaned: Callable[[pa.Table], pa.Table], removed_texts: Callable[[], Iterable[str]]) -> int:
    """Remove the rows that hold removed words, and return how many there were.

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
    if unsigned := {row: _plain(texts[row]) for row in kept if not (ids[row] and is_credited)}:
        gone = set(filter(None, map(_plain, removed_texts())))
        long = [text for text in gone if len(text) >= _SHORTEST_QUOTATION]
        for row in [row for row, text in unsigned.items() if text in gone or any(each in text for each in long)]:
            del kept[row]
    removed = len(ids) - len(kept)
    if sheet.delimiter is None:
        if removed:
            numbers = ", ".join(str(row + 1) for row in range(len(ids)) if row not in kept)
            _warn_once(f"{sheet.path} is your own table, so remove these examples of erased posts yourself: {numbers}.")
        return 0
    if kept != dict(enumerate(texts)):
        _save_without(sheet, kept, texts)
    return removed


def _save_without(sheet: Sheet, kept: dict[int, str], texts: list[str]) -> None:
    at = sheet.place(*TEXT_COLUMNS) or 0
    for row in (row for row, text in kept.items() if text != texts[row]):  # it named a forgotten account
        sheet.rows[row][at] = "'" * sheet.rows[row][at].lstrip().startswith("'") + kept[row]
    try:
        sheet.save([sheet.rows[row] for row in kept])
    except EarshotError as error:  # a capture matters more
        _warn_once(f"Removed posts are still in a sheet of answers. {error}")


def _examples_of(summary: Summary) -> list[str]:
    topics = [summary.settings, *(summary.settings.get("topics") or {}).values()]
    return [*filter(None, (topic.get("examples") for topic in topics)), *summary.later_examples]


def _csv_files(folder: str, depth: int) -> Iterator[str]:
    """A folder within that has a TOML file is another study's, or another program's."""
    with suppress(OSError):
        for entry in list(os.scandir(folder)):
            if entry.name.lower().endswith(".csv") and entry.is_file():
                yield entry.path
            elif depth and entry.name[0] != "." and entry.is_dir(follow_symlinks=False):
                with suppress(OSError):
                    if not any(name.endswith(".toml") for name in os.listdir(entry)):
                        yield from _csv_files(entry.path, depth - 1)


def _read(path: str, *, is_examples: bool, is_inside: bool) -> Sheet | None:
    with files.open_bytes(path) as file:
        line = file.read(_HEADER_BYTES).partition(b"\n")[0].decode(errors="replace").lower()
    names = set(re.findall(r"\w+", line)) if path.lower().endswith(".csv") else set()
    is_sheet = names >= {"label", "text"} and not names.isdisjoint(["format_version", "drawn_from"])
    if is_sheet or (is_examples and is_inside and not names.isdisjoint(TEXT_COLUMNS)):
        # Bytes that are not UTF-8 are written back as they were.
        text, delimiter = files.read(path).decode(errors="surrogateescape"), max(",;\t", key=line.count)
        header, *rows = csv.reader(io.StringIO(body := text.removeprefix("\ufeff"), newline=""), delimiter=delimiter)
        return Sheet(path, header, rows, delimiter, text.removesuffix(body))
    if not is_examples or path.endswith(FITTED):
        return None
    return Sheet(path, ["id", "author", "text"], [[row.id, row.author, row.text] for row in load_answers(path)], None)


def _real(path: str) -> str:
    return path if files.is_remote(path) else os.path.realpath(path)


def _plain(text: str | None) -> str:
    return " ".join((text or "").split())
