"""Recognise what a file holds from its first bytes, and open workbooks and Parquet without letting them fill memory."""

import codecs
import io
import json
import pickle
import re
import subprocess
import sys
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from policy_state.errors import EarshotError
from transforms.parse.problems import (
    LEAST_RECORD_BYTES,
    MAX_KEPT_EXPANSION,
    MEGABYTE,
    check_expansion,
    expands_too_far,
    room_for_posts,
    weight,
)

Container = Literal["parquet", "delimited", "lines", "document"]

HEAD_BYTES = MEGABYTE
_OBJECT_LINE = re.compile(rb'\{\s*".*\}\s*|"\{\\".*\}"\s*')
_DOCUMENT = re.compile(rb'\s*(\[\s*[{\[\]"]|\{(.{0,150}[{\[])?[ \t]*\n)')  # an array, or an indented object
OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"

_WORKBOOK_MEMORY, _MORE_PER_BYTE = 900 * MEGABYTE, 200

_SAVE = "Save its table as CSV or Parquet."
ONE_ACCOUNT = "It holds the posts of one account, and Earshot chooses among many."
# The formats that are not read, by how their files begin.
_REFUSED = {
    rb"window\.YTD\.": f"part of a personal archive from X (Twitter). {ONE_ACCOUNT}",
    rb'\s*\{\s*"@context".{0,5000}?"orderedItems"': f"the outbox of a personal archive from Mastodon. {ONE_ACCOUNT}",
    rb".{1,3}\xa2eroots": f"a Bluesky repository (CAR). {ONE_ACCOUNT}",
    rb'\s*\{\s*"about"\s*:\s*"[^"]{0,2000}Telegram': "a whole Telegram account's export. Export each chat by itself.",
    rb'\s*\{[^\n]{0,2000}?"source_platform":\s*"(?!twitter\.com|x\.com)[^\n]{0,9000}?"data":': (
        "Zeeschuimer's capture of a site other than X. Load it into 4CAT, and download it as CSV."
    ),
    rb'\s*\{\s*"log"\s*:\s*\{\s*"version"': "a browser's HAR log. Capture the posts with Zeeschuimer.",
    rb"RD[AX][23]\n|X\n\0\0\0[\x02\x03]": f"R's own format (.rds or .RData). {_SAVE}",
    rb"\x80[\x02-\x05]": f"a Python pickle, which is not safe to open. {_SAVE}",
    rb"SQLite format 3\0": f"an SQLite database. {_SAVE}",
    rb"ARROW1\0\0|FEA1": f"a Feather (Arrow) file. {_SAVE}",
    rb"Obj\x01": f"an Avro file. {_SAVE}",
    rb"<stata_dta>|\$FL[23]@": f"a Stata or SPSS file. {_SAVE}",
    rb"WARC/\d": "a web archive (WARC). Extract its posts as JSON lines.",
    rb"%PDF-": "a PDF document.",
    rb"(?i)\s*<(!doctype html|html|\?xml)": "an HTML or XML page.",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive. Unpack it first.",
}


def refuse_by_name(head: bytes, name: str) -> None:
    """Say what a file is, if it is of a known format that is not read."""
    for start, what in _REFUSED.items():
        if re.match(start, head, re.DOTALL):
            raise EarshotError(f"{name} cannot be read: it is {what}")


def text_encoding(head: bytes, given: str | None) -> str:
    """A file's encoding: UTF-8, unless it is marked as another form of Unicode or the user names one."""
    marked = json.detect_encoding(head)
    if given is None or marked != "utf-8":
        return marked
    try:
        b"a".decode(given, "ignore")
    except (LookupError, UnicodeError):
        raise EarshotError(f"--encoding {given!r} is unknown. Windows spreadsheets usually write cp1252.") from None
    return codecs.lookup(given).name


def text_container(head: bytes, name: str) -> Container:
    """How the records of a file of text are laid out, from its first bytes in UTF-8."""
    lines = [line for line in head.splitlines()[:1000] if line.strip()][:20]
    if not lines and len(head) < HEAD_BYTES:
        raise EarshotError(f"{name} is empty.")
    start = b"\n".join(line[:200] for line in lines if not line.startswith((b"//", b"```")))
    if _DOCUMENT.match(start):
        return "document"
    if not lines or any(_OBJECT_LINE.fullmatch(line) for line in lines if len(line) < HEAD_BYTES // 2):
        return "lines"
    if start.lstrip(b"\x1e \t").startswith((b"{", b'"{\\"')):
        return "document"
    refuse_by_name(head, name)
    if len(re.findall(rb"[\0-\x08]", head[:1024])) > len(head[:1024]) / 50:
        raise EarshotError(f"{name} is not JSON, CSV or Parquet: it holds binary data of another kind.")
    return "delimited"


def is_workbook(file: IO[bytes], name: str) -> bool:
    """Whether a file is of an office program: .xls, or a zip file such as .xlsx and .ods."""
    if (start := file.read(4)) == b"PK\3\4":
        with suppress(zipfile.BadZipFile, OSError, ValueError, NotImplementedError), zipfile.ZipFile(file) as archive:
            check_expansion(name, sum(member.file_size for member in archive.infolist()), file.seek(0, io.SEEK_END))
            return not {"[Content_Types].xml", "mimetype"}.isdisjoint(archive.namelist())
    return start == OLD_WORKBOOK


def sheets_as_csv(data: bytes, name: str) -> dict[str, bytes]:
    """Each sheet of a workbook that has any cells, so that titles, headers and rounded ids are met as in any CSV."""
    memory = _WORKBOOK_MEMORY + _MORE_PER_BYTE * len(data)
    program = [sys.executable, "-P", str(Path(__file__).with_name("sheets.py")), str(memory)]
    if (done := subprocess.run(program, input=data, capture_output=True)).returncode:
        raise EarshotError(
            f"{name} cannot be read within {memory // MEGABYTE:,} MB of memory: it is damaged, repeats long texts, or "
            "has a cell far from all the others. Save its table as CSV (UTF-8)."
        )
    found: dict[str, bytes] | str = pickle.loads(done.stdout)
    if isinstance(found, str):
        raise EarshotError(f"{name} is a document, or a damaged workbook ({found}). Save it as CSV (UTF-8).")
    if not found:
        raise EarshotError(f"{name} is empty.")
    check_expansion(name, sum(map(weight, found.values())), len(data))
    return found


def parquet_bytes(file: IO[bytes], name: str) -> int:
    """At most how large a Parquet file is once it is read, or a refusal if that is far more than it is on disk.

    Its own account will not do, since that counts a text once however many rows share it.
    """
    size, about = file.seek(0, io.SEEK_END), pq.read_metadata(file)
    groups = [about.row_group(n) for n in range(about.num_row_groups)]
    chunks = [(n, group.column(c), c) for n, group in enumerate(groups) for c in range(group.num_columns)]
    total = LEAST_RECORD_BYTES * about.num_rows + sum(
        chunk.total_uncompressed_size + chunk.num_values * max(8, about.schema.column(c).length or 0)
        for _, chunk, c in chunks
    )
    check_expansion(name, total, size)
    texts = [(n, chunk, c) for n, chunk, c in chunks if chunk.physical_type == "BYTE_ARRAY"]
    by_prefix = {c for _, chunk, c in texts if any("DELTA" in encoding for encoding in chunk.encodings)}
    shared = {c for _, _, c in texts} - by_prefix
    room = room_for_posts(size)  # a batch is of so many rows, and could hold all the long texts
    table = pq.ParquetFile(file, metadata=about, read_dictionary=shared, buffer_size=MEGABYTE, pre_buffer=False)
    for n, chunk, c in texts:
        batches = partial(table.iter_batches, row_groups=[n], columns=[about.schema.column(c).path], use_threads=False)
        rows = max(16, 64 * MEGABYTE // (1 + chunk.total_uncompressed_size))  # though each be as long as the chunk
        with suppress(pa.ArrowException, OSError, StopIteration):  # damage is counted when the rows are read
            if c in shared:
                # The first row brings the whole dictionary, whose longest text usually settles the matter.
                first, rows = _leaf(next(batches(1))[0]), 65_536
                longest = pc.max(pc.binary_length(getattr(first, "dictionary", first))).as_py() or 0
                if longest * chunk.num_values < MAX_KEPT_EXPANSION * chunk.total_compressed_size:
                    total += longest * chunk.num_values
                    continue
            for batch in batches(rows):
                length = _text_bytes(_leaf(batch[0]))
                total, room = total + length, room - length
                if room < 0:
                    raise expands_too_far(name)
    return int(total)


def _leaf(values: Any) -> Any:
    """The values of a column that was read by its whole path, without the lists and structs around them."""
    while pa.types.is_nested(values.type):
        values = values.field(0) if pa.types.is_struct(values.type) else values.values
    return values


def _text_bytes(values: Any) -> int:
    if not pa.types.is_dictionary(values.type):
        return int(values.nbytes)
    return int(pc.sum(pc.binary_length(values.dictionary).take(values.indices), min_count=0).as_py())
