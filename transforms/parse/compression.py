"""Decompress a stream, keeping all that lies before any damage, and refusing one that expands without end.

The libraries' file objects read bzip2 and xz. Gzip and zstd are what collectors write while they run, so these two
are read piece by piece, to keep everything that lies before the place where a collector died.
"""

import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import zstandard
from fsspec.compression import compr

from transforms.parse.problems import MEGABYTE, BrokenOff, check_expansion, weight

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


def compression_of(file: BinaryIO) -> str | None:
    start = file.read(8)
    return next((name for name, magic in _MAGIC.items() if start.startswith(magic)), None)


def decompressed(file: BinaryIO, name: str, compression: str) -> Iterator[bytes]:
    """Everything up to the end or to the damage, where it raises `BrokenOff`."""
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
    """Pass on a decompressor's output in small chunks. Refuse it once it is far more than the bytes `consumed`."""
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
