"""A file's content as a stream of UTF-8 chunks or lines, whatever its compression and encoding.

The libraries' file objects read bzip2 and xz. Gzip and zstd are what collectors write while they run, so these two
are read piece by piece, to keep everything that lies before the place where a collector died.
"""

import codecs
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import zstandard
from fsspec.compression import compr

from pipeline.store import files
from transforms.parse.problems import MAX_RECORD_BYTES, MEGABYTE, BrokenOff, check_expansion, weight

CHUNK_BYTES = MEGABYTE
_MAGIC = {
    "gzip": (b"\x1f\x8b",),
    "bz2": tuple(b"BZh%d" % level for level in range(1, 10)),
    "xz": (b"\xfd7zXZ\0",),
    "zstd": (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"),  # pzstd begins with a frame to be skipped
}
_USUAL_EXPANSION = 20  # below this, counting a file's lines is not worth the time
_GZIP_HEADER = re.compile(rb"\x1f\x8b\x08[\0-\x1f].{4}[\0\x02\x04][\0-\x13\xff]", re.DOTALL)
_GZIP_STEP = 32 * 1024  # which can expand to 32 MB at most
_GZIP_LOOKAHEAD = 8 * _GZIP_STEP


def compression_of(path: str) -> str | None:
    with files.open_bytes(path) as file:
        start = file.read(8)
    return next((name for name, magic in _MAGIC.items() if start.startswith(magic)), None)


def chunks(path: str, name: str, compression: str | None, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
    """Everything up to the end or to the damage, where it raises `BrokenOff`. Only plain files take a range."""
    with files.open_bytes(path) as file:
        if compression is None:
            file.seek(start)
            while chunk := file.read(CHUNK_BYTES if stop is None else min(CHUNK_BYTES, stop - file.tell())):
                yield chunk
            return
        readers = {"gzip": _gzip, "zstd": _zstd}
        try:
            found = readers[compression](file) if compression in readers else parts(compr[compression](file))
            yield from bounded(found, name, file.tell)
        except EOFError:
            raise BrokenOff(f"the {compression} data ends early: the file was cut off or never closed") from None
        except (OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            if isinstance(error, OSError) and error.errno is not None:
                raise  # the disk or the network, not the data
            raise BrokenOff(f"the {compression} data is damaged from here on ({error})") from None


def bounded(unpacked: Iterable[bytes], name: str, consumed: Callable[[], int]) -> Iterator[bytes]:
    """What a decompressor gives, in chunks of the usual size, until that is far more than it has `consumed`."""
    produced = 0
    for output in unpacked:
        packed = consumed()
        produced += weight(output) if produced + len(output) > _USUAL_EXPANSION * packed else len(output)
        check_expansion(name, produced, packed)
        yield from (output[start : start + CHUNK_BYTES] for start in range(0, len(output), CHUNK_BYTES))


def parts(stream: Any) -> Iterator[bytes]:
    """A file object's content. Unlike `read`, `read1` hands over what it has before it meets any damage."""
    return iter(lambda: stream.read1(CHUNK_BYTES), b"")


def _gzip(file: BinaryIO) -> Iterator[bytes]:
    """Read gzip, also past the places where a writer died and the next one appended to its unfinished member."""
    unfinished, breaks = b"", 0  # the line in progress is held back, so that a break can cost just that line
    try:
        for output in _gzip_members(file):
            if output is None:
                unfinished, breaks = b"", breaks + 1
            elif end := output.rfind(b"\n") + 1 or (len(output) if len(unfinished) > CHUNK_BYTES else 0):
                yield unfinished + output[:end]
                unfinished = output[end:]
            else:
                unfinished += output
    except (EOFError, zlib.error):
        yield from filter(None, [unfinished])
        raise
    yield from filter(None, [unfinished])
    if breaks:
        raise BrokenOff(
            f"the gzip data was cut off and then appended to, in {breaks:,} place{'s' * (breaks > 1)}; both sides were "
            "read, but what the writer had not saved there is lost"
        )


def _gzip_members(file: BinaryIO) -> Iterator[bytes | None]:
    """The members' content, with None where one breaks off and another begins."""
    member, ahead, sound = None, b"", 1  # `sound` bytes of what lies ahead are known to belong to the member
    while ahead := ahead + (file.read(_GZIP_LOOKAHEAD) if len(ahead) < _GZIP_LOOKAHEAD + _GZIP_STEP else b""):
        if member is None:
            if ahead.startswith(b"\0"):  # padding
                ahead = ahead.lstrip(b"\0")
                continue
            member, sound = zlib.decompressobj(31), 1
        header = _GZIP_HEADER.search(ahead, sound, _GZIP_STEP + 9)
        if header and header.start() == 0:
            # Either a new member, or bytes within this one, as in an archive of gzip files.
            if (sound := _sound_length(member.copy(), ahead)) == 0:
                yield None
                member = None
            continue
        step, before = ahead[: header.start() if header else _GZIP_STEP], member.copy()
        try:
            yield member.decompress(step)
        except zlib.error:
            yield from (before.decompress(step[at : at + 1]) for at in range(len(step)))  # up to the damage
            raise
        used = len(step) - len(member.unused_data)
        member, ahead, sound = None if member.eof else member, ahead[used:], max(sound - used, 0)
    if member is not None:
        raise EOFError


def _sound_length(member: Any, ahead: bytes) -> int:
    """How many of the bytes ahead surely continue a gzip member; 0 if they break it."""
    with suppress(zlib.error):
        for start in range(0, min(len(ahead), _GZIP_LOOKAHEAD), _GZIP_STEP):
            member.decompress(ahead[start : start + _GZIP_STEP])
            if member.eof:
                return min(start + _GZIP_STEP, len(ahead)) - len(member.unused_data)
        return _GZIP_LOOKAHEAD // 2 if len(ahead) >= _GZIP_LOOKAHEAD else 0
    return 0


def _zstd(file: BinaryIO) -> Iterator[bytes]:
    """Read zstd frame by frame, because the library's stream reader takes a cut-off file for a whole one."""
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


def as_utf8(stream: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(stream, encoding, "surrogateescape"):
            yield text.encode(errors="surrogateescape")
    except UnicodeError:
        raise BrokenOff(f"the text is not {encoding} from about here on") from None


def lines(stream: Iterable[bytes], *, unfinished: bool = True) -> Iterator[tuple[int, bytes]]:
    """Each line's length, and the line with its ending. Of a line over the limit only the start is kept.

    The line that damage interrupts is given only if `unfinished`: half a row of CSV can look whole.
    """
    for lengths, found in line_batches(stream, unfinished=unfinished):
        yield from zip(lengths, found, strict=True)


def line_batches(stream: Iterable[bytes], *, unfinished: bool = True) -> Iterator[tuple[list[int], list[bytes]]]:
    """Like `lines`, but a chunk's worth at a time."""
    held: list[bytes] = []  # the parts of a line that may go on
    length = 0
    try:
        for chunk in filter(None, stream):
            # `readlines` is faster, but knows only line feeds.
            *whole, last = chunk.splitlines(keepends=True) if b"\r" in chunk else io.BytesIO(chunk).readlines()
            if held and held[-1].endswith((b"\n", b"\r")) and not (held[-1].endswith(b"\r") and chunk[:1] == b"\n"):
                yield [length], [b"".join(held)]
                held, length = [], 0
            if whole:
                lengths = list(map(len, whole))
                lengths[0], whole[0] = length + lengths[0], b"".join([*held, whole[0]])
                yield lengths, whole
                held, length = [], 0
            if length > MAX_RECORD_BYTES:
                del held[1:]
            held.append(last)
            length += len(last)
    except BrokenOff:
        if length and (unfinished or held[-1].endswith((b"\n", b"\r"))):
            yield [length], [b"".join(held)]
        raise
    if length:
        yield [length], [b"".join(held)]
