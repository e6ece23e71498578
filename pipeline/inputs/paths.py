"""From what a user named (files, folders, globs, archives, standard input) to plain files that can be read twice."""

import glob
import logging
import lzma
import os
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import IO, Any

from pipeline.inputs import content
from pipeline.store import files
from policy_state.errors import EarshotError
from transforms.parse.problems import Damaged

logger = logging.getLogger(__name__)

_NOT_DATA = frozenset([".md", ".html", ".pdf", ".png", ".jpg", ".py", ".r", ".ipynb", ".toml", ".log", ".crc", ".ini"])
_HIDDEN = (".", "__MACOSX", "_SUCCESS", "_temporary", "_metadata", "_common_metadata", "_committed_", "_started_")
_MAX_ARCHIVE_DEPTH = 2


@dataclass(frozen=True)
class File:
    path: str
    name: str  # as shown to users
    size: int
    damage: str | None = None  # to the archive that held it, met at this file's end


def expand(paths: Iterable[str], scratch: str) -> list[File]:
    return [member for path in paths for file in _named(str(path), scratch) for member in _unpacked(file, scratch)]


def _named(path: str, scratch: str) -> list[File]:
    if path == "-":
        if sys.stdin.isatty():
            raise EarshotError("- means standard input, but nothing is piped in.")
        return [_spool(_parts(sys.stdin.buffer), "standard input", scratch)]
    if files.is_remote(path):
        found = _remote(path)
    elif os.path.isfile(path := os.path.expanduser(path)):
        found = [File(path, path, os.path.getsize(path))]
    elif os.path.exists(path) and not os.path.isdir(path):
        with open(path, "rb") as pipe:
            found = [_spool(_parts(pipe), path, scratch)]
    else:
        globbed = (match for match in glob.iglob(path, recursive=True) if not _hidden(os.path.basename(match)))
        matches = [path] if os.path.isdir(path) else list(globbed)
        if not matches:
            raise EarshotError(f"{path}: there is no such file or folder.")
        names = sorted({name for match in matches for name in _below(match)})
        found = _data_among(File(name, name, os.path.getsize(name)) for name in names)
    if not found:
        raise EarshotError(f"{path} holds no files with data.")
    return found


def _below(path: str) -> Iterator[str]:
    if os.path.isfile(path):
        yield path
    for folder, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not _hidden(name)]
        yield from (os.path.join(folder, name) for name in names if not _hidden(name))


def _hidden(path: str) -> bool:
    """Dot files, and what Spark and macOS leave behind. Not every underscore: a file may be named for an account."""
    return any(part.startswith(_HIDDEN) for part in PurePosixPath(path).parts)


def _remote(url: str) -> list[File]:
    from apache_beam.io.filesystems import FileSystems

    try:
        matches = FileSystems.match([url])[0].metadata_list
        if [match.path for match in matches] == [url]:
            return [File(url, url, matches[0].size_in_bytes)]
        if not matches:
            inside = FileSystems.match([files.join(url, "**")])[0].metadata_list
            matches = [match for match in inside if not _hidden(match.path.removeprefix(url))]
    except ValueError as error:
        raise EarshotError(f"{url} cannot be opened: {error}") from None
    matches = sorted((m for m in matches if not _hidden(m.path.rpartition("/")[2])), key=lambda match: match.path)
    return _data_among(File(match.path, match.path, match.size_in_bytes) for match in matches)


def _data_among(found: Iterable[File]) -> list[File]:
    kept = []
    for file in found:
        name = PurePosixPath(file.name.lower())
        if file.size and name.suffix not in _NOT_DATA and name.stem not in ("readme", "license", "licence"):
            kept.append(file)
        else:
            logger.warning("Passing over %r: %s.", file.name, "not a data file" if file.size else "empty")
    return kept


def _parts(stream: Any) -> Iterator[bytes]:
    return iter(lambda: stream.read1(content.CHUNK_BYTES), b"")


def _spool(parts: Iterable[bytes], name: str, scratch: str) -> File:
    if files.is_remote(scratch):
        raise EarshotError(f"{name} needs unpacking to a local folder; save it as a plain or gzipped file.")
    os.makedirs(scratch, exist_ok=True)
    damage = None
    with tempfile.NamedTemporaryFile(dir=scratch, prefix="input-", delete=False) as copy:
        try:
            for part in parts:
                copy.write(part)
        except (Damaged, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
            damage = f"the archive is damaged or cut off from here on ({error})"
        return File(copy.name, name, copy.tell(), damage)


def _unpacked(file: File, scratch: str, depth: int = 0) -> list[File]:
    compression, start = content.compression_of(file.path), b""
    with suppress(Damaged):
        for chunk in content.chunks(file.path, file.name, compression):
            if len(start := start + chunk) > 512:
                break
    is_zip, is_tar = start.startswith(b"PK\3\4"), start[257:263] in (b"ustar\0", b"ustar ")
    if compression and (is_zip or is_tar or start.startswith(b"PAR1")):  # these are read out of order
        file = _spool(content.chunks(file.path, file.name, compression), file.name, scratch)
    if not (is_zip or is_tar):
        return [file]
    if depth == _MAX_ARCHIVE_DEPTH:
        raise EarshotError(f"{file.name}: archives are nested too deeply. Unpack them first.")
    with files.open_bytes(file.path) as stream:
        members = _data_among((_zip_members if is_zip else _tar_members)(file, stream, scratch))
    if not members:
        raise EarshotError(f"{file.name} is an archive that holds no files with data.")
    members[-1] = replace(members[-1], damage=members[-1].damage or file.damage)
    return [inner for member in members for inner in _unpacked(member, scratch, depth + 1)]


def _zip_members(file: File, stream: IO[bytes], scratch: str) -> Iterator[File]:
    try:
        with zipfile.ZipFile(stream) as archive:
            if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
                raise EarshotError(f"{file.name} is a spreadsheet or document. Save it as CSV (UTF-8).")
            content.check_expansion(file.name, sum(member.file_size for member in archive.infolist()), file.size)
            for member in archive.infolist():
                if not member.is_dir() and not _hidden(member.filename):
                    yield _spool(_parts(archive.open(member)), f"{file.name}/{member.filename}", scratch)
    except (zipfile.BadZipFile, OSError, ValueError, RuntimeError) as error:  # the last for a password
        raise EarshotError(f"{file.name} cannot be unzipped; it may be cut off, damaged or locked: {error}.") from None


def _tar_members(file: File, stream: IO[bytes], scratch: str) -> list[File]:
    members: list[File] = []
    try:
        with tarfile.open(fileobj=stream, mode="r:") as archive:
            for member in archive:
                if member.isfile() and not _hidden(member.name):
                    # Copied by position, since tarfile withholds the readable part of a cut-off member.
                    data = content.chunks(
                        file.path, file.name, None, member.offset_data, member.offset_data + member.size
                    )
                    members.append(_spool(data, f"{file.name}/{member.name}", scratch))
    except tarfile.TarError as error:
        members[-1:] = [replace(last, damage=f"the archive is damaged or cut off ({error})") for last in members[-1:]]
    return members
