"""A program that turns the workbook on its standard input into CSV: `python sheets.py BYTES_OF_MEMORY`.

The library builds each sheet whole, empty cells included, and ends its process if memory runs out. One stray cell in a
far corner is enough for that, so it gets a process of its own.
"""

import csv
import io
import pickle
import resource
import sys
from contextlib import suppress

from python_calamine import CalamineError, CalamineWorkbook


def _as_typed(cell: object) -> object:
    """A whole number without its ".0". A workbook keeps 15 digits, so a longer one is shown to be rounded."""
    if isinstance(cell, float) and cell.is_integer():
        return int(cell) if abs(cell) < 1e15 else f"{cell:.13E}"
    return cell


def _sheets(data: bytes) -> dict[str, bytes] | str:
    """Each sheet that has any cells, by name; or what is wrong with the workbook."""
    found = {}
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        for sheet in book.sheet_names:
            if rows := book.get_sheet_by_name(sheet).to_python(skip_empty_area=False):
                text = io.StringIO()
                csv.writer(text).writerows(map(_as_typed, row) for row in rows)
                found[sheet] = text.getvalue().encode()
    except CalamineError as error:
        return str(error)
    return found


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # the limit is lower already, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (int(sys.argv[1]),) * 2)
    pickle.dump(_sheets(sys.stdin.buffer.read()), sys.stdout.buffer)
