"""A file's content as a stream of UTF-8 chunks, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import zstandard

from pipeline.store import files
from policy_state.errors import EarshotError
from transforms.parse.problems import FREE_EXPANSION_BYTES, MAX_EXPANSION, MAX_RECORD_BYTES, MEGABYTE, Damaged

CHUNK_BYTES = MEGABYTE
_OPENERS: dict[str, Callable[[BinaryIO], Any]] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
_MAGIC = {
    "gzip": (b"\x1f\x8b",),
    "bzip2": tuple(b"BZh%d" % level for level in range(1, 10)),
    "xz": (b"\xfd7zXZ\0",),
    "zstd": (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"),  # pzstd begins with a frame to be skipped
}


def compression_of(path: str) -> str | None:
    with files.open_bytes(path) as file:
        start = file.read(8)
    return next((name for name, magic in _MAGIC.items() if start.startswith(magic)), None)


def chunks(path: str, name: str, compression: str | None, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
    """Everything up to the end or to the damage, where it raises `Damaged`. Only plain files take a range."""
    with files.open_bytes(path) as file:
        if compression is None:
            file.seek(start)
            while chunk := file.read(CHUNK_BYTES if stop is None else min(CHUNK_BYTES, stop - file.tell())):
                yield chunk
            return
        produced = 0
        try:
            for chunk in _zstd(file) if compression == "zstd" else _through(_OPENERS[compression](file)):
                produced += len(chunk)
                check_expansion(name, produced, file.tell())
                yield chunk
        except EOFError:
            raise Damaged(f"the {compression} data ends early: the file was cut off or never closed") from None
        except (OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            if isinstance(error, OSError) and error.errno is not None:
                raise  # the disk or the network, not the data
            raise Damaged(f"the {compression} data is damaged from here on ({error})") from None


def check_expansion(name: str, produced: int, consumed: int) -> None:
    if produced > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * consumed):
        raise EarshotError(
            f"{name} expands to over {MAX_EXPANSION} times its size, far more than posts do. "
            "If you trust it, save it uncompressed."
        )


def _through(stream: Any) -> Iterator[bytes]:
    # Unlike read, read1 hands over what it has before it meets the damage.
    return iter(lambda: stream.read1(CHUNK_BYTES), b"")


def _zstd(file: BinaryIO) -> Iterator[bytes]:
    """Frame by frame, because the library's stream reader takes a cut-off file for a whole one."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)  # the Reddit dumps need all of it
    frame = None
    while data := file.read(2048):  # which can expand to 64 MB at most
        while data:
            frame = frame or decompressor.decompressobj()
            if output := frame.decompress(data):
                yield output
            data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame is not None:
        raise EOFError


def as_utf8(source: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(source, encoding, "surrogateescape"):
            yield text.encode(errors="surrogateescape")
    except UnicodeError:
        raise Damaged(f"the text is not {encoding} from about here on") from None


def lines(source: Iterable[bytes], *, unfinished: bool = True) -> Iterator[tuple[int, bytes]]:
    """Each line's length, and the line with its ending. Of a line over the limit only the start is kept.

    The line that damage interrupts is given only if `unfinished`: half a row of CSV can look whole.
    """
    held: list[bytes] = []  # the parts of a line that may go on
    length = 0
    try:
        for chunk in source:
            *whole, last = chunk.splitlines(keepends=True) or [b""]
            if held and held[-1].endswith((b"\n", b"\r")) and not (held[-1].endswith(b"\r") and chunk[:1] == b"\n"):
                yield length, b"".join(held)
                held, length = [], 0
            if whole:
                yield length + len(whole[0]), b"".join([*held, whole[0]])
                yield from ((len(line), line) for line in whole[1:])
                held, length = [], 0
            if length > MAX_RECORD_BYTES:
                del held[1:]
            held.append(last)
            length += len(last)
    except Damaged:
        if length and (unfinished or held[-1].endswith((b"\n", b"\r"))):
            yield length, b"".join(held)
        raise
    if length:
        yield length, b"".join(held)
