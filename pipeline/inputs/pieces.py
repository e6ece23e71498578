"""Recognise files, and cut them into pieces that separate processes can read."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise

from pipeline.config.settings import ReadOptions
from pipeline.inputs.containers import (
    InputFile,
    open_input,
)
from pipeline.inputs.paths import File, expand
from pipeline.inputs.roles import NoPosts, NoTexts, familiarity
from pipeline.inputs.survey import Rebuilt, Survey, as_platform, check_options, reconcile, survey
from pipeline.store import files
from policy_state.errors import EarshotError
from transforms.parse.layout import Layout
from transforms.parse.problems import MAX_RECORD_BYTES, MEGABYTE
from transforms.parse.records import platforms_in
from transforms.parse.tables import refuse_by_name

logger = logging.getLogger(__name__)

PIECE_BYTES = 32 * MEGABYTE
PARQUET_PIECE_BYTES = 4 * MEGABYTE  # about as many posts


@dataclass(frozen=True)
class Piece:
    """A part of one file, with all that is needed to read it in another process."""

    path: str
    name: str  # of the file, as shown to users
    format: str
    size: int  # bytes on disk
    opened: InputFile
    layout: Layout | Rebuilt | None = None  # tables have one
    notes: tuple[str, ...] = ()
    start: int = 0  # a byte of JSON lines, or a row group of Parquet
    stop: int | None = None


def plan(paths: Sequence[str], options: ReadOptions, scratch: str) -> list[Piece]:
    """Recognise every file and cut the large ones. Keep `scratch` until the pieces are read."""
    check_options(options)
    found, passed_over = _recognise_all(expand(paths, scratch), options)
    reconcile([known for _, known in found if isinstance(known, Survey)])
    pieces: list[Piece] = []
    for opened, known in found:
        whole = Piece(opened.file.path, opened.file.name, _format(opened, known), opened.file.size, opened)
        if isinstance(known, Rebuilt):
            whole = replace(whole, layout=known)
        elif isinstance(known, Survey):
            whole = replace(whole, layout=known.layout, notes=tuple(known.notes))
        if not pieces:
            whole = replace(whole, notes=(*passed_over, *whole.notes))
        for note in whole.notes:
            logger.warning("%s", note if note.isprintable() else ascii(note))
        pieces += _cut(whole)
    return pieces


# A file, and the platform whose records it holds or else what is known of its table.
_Recognised = tuple[InputFile, str | Rebuilt | Survey]


def _recognise_all(inputs: Sequence[File], options: ReadOptions) -> tuple[list[_Recognised], list[str]]:
    """Recognise each file, and say which were passed over: what a tool keeps beside its posts, such as its query."""
    found: list[_Recognised] = []
    refused: list[tuple[File, EarshotError]] = []
    for file in inputs:
        try:
            found.append(_recognise(file, options))
        except NoPosts as error:
            if not (file.workbook or (file.among and isinstance(error, NoTexts))):
                raise
            refused.append((file, error))
    notes = []
    for file, reason in refused:
        if not any(each.file.among == file.among for each, _ in found):
            raise reason
        sheet = f"the sheet {file.name!r}: it has no columns of posts."
        notes.append(f"Passing over {sheet}" if file.workbook else f"Passing over a file: {reason}")
    filled = [each for each in found if each[0].container != "parquet" or next(each[0].rows(each[0].columns[:1]), None)]
    return filled or found, notes


def _recognise(file: File, options: ReadOptions) -> _Recognised:
    opened = open_input(file, options.encoding, partial(familiarity, given=options.columns))
    try:
        return opened, _platform(opened, options) or as_platform(opened, options) or survey(opened, options)
    except EarshotError:
        refuse_by_name(opened.head(), file.name)
        raise


def _platform(opened: InputFile, options: ReadOptions) -> str | None:
    """The platform whose records the file holds; None if it is a table."""
    if opened.container in ("parquet", "delimited"):
        return None
    records = (raw for _, raw, problem in opened.records() if problem is None and not raw.isspace())
    votes: Counter[str] = Counter()
    size = 0
    for raw in islice(records, 1000):
        votes.update(platforms_in(raw))
        if (size := size + len(raw)) > MEGABYTE:
            break
    # A stray notice does not make a table a platform's file, nor do a few unknown objects do the reverse.
    rows = votes.pop("table", 0)
    if 3 * votes.total() <= rows:
        return None
    if any(options.columns.values()):  # naming fields that the records have asks for them to be read as a table
        first = next((row for _, row, _ in opened.rows() if isinstance(row, dict)), {})
        if all(name in first for name in options.columns.values() if name):
            return None
    return votes.most_common(1)[0][0]


def _format(opened: InputFile, known: str | Rebuilt | Survey) -> str:
    if isinstance(known, str):
        return known
    if opened.file.workbook:
        return "workbook"
    if opened.container == "delimited":
        return "tsv" if opened.dialect.separator == "\t" else "csv"
    return {"parquet": "parquet", "lines": "jsonl", "document": "json"}[opened.container]


def _cut(whole: Piece) -> list[Piece]:
    cuts = [(0, 0)]  # where a piece starts, and how many bytes lie before it
    if whole.opened.container == "parquet":
        passed = 0
        for group, size in enumerate(whole.opened.groups):
            if passed - cuts[-1][1] >= PARQUET_PIECE_BYTES:
                cuts.append((group, passed))
            passed += size
    elif whole.opened.cut_by_bytes:
        with files.open_bytes(whole.path) as file:
            for near in range(PIECE_BYTES, whole.size, PIECE_BYTES):
                file.seek(near)
                if file.readline(MAX_RECORD_BYTES).endswith(b"\n") and cuts[-1][0] < file.tell() < whole.size:
                    cuts.append((file.tell(), file.tell()))
    pieces = [replace(whole, start=a[0], stop=b[0], size=b[1] - a[1]) for a, b in pairwise(cuts)]
    return [*pieces, replace(whole, start=cuts[-1][0], size=whole.size - cuts[-1][1])]
