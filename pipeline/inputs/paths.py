"""Turn what a user named (files, folders, globs, URLs, archives, runs) into plain files that can be read twice."""

import json
import logging
import lzma
import os
import re
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import IO, Any

import pyarrow.parquet as pq

from pipeline.inputs import content
from pipeline.store import files
from policy_state.errors import EarshotError
from transforms.parse import tables
from transforms.parse.platforms import feeds
from transforms.parse.problems import MAX_RECORD_BYTES, MEGABYTE, BrokenOff, Unusable, room_for_posts
from transforms.posts import POSTS

logger = logging.getLogger(__name__)

_NOT_DATA = frozenset([".md", ".html", ".pdf", ".png", ".jpg", ".py", ".r", ".ipynb", ".toml", ".log", ".crc", ".ini"])
# Not every underscore: a file may be named for an account. Excel marks an open workbook with a ~$ file.
_HIDDEN = (".", "~$", "__MACOSX", "_SUCCESS", "_temporary", "_metadata", "_common_metadata", "_committed_", "_started_")
_PERSONAL_ARCHIVES = {"data/account.js": "X (Twitter)", "actor.json": "Mastodon"}  # by a file that each has
_MAX_ARCHIVE_DEPTH = 2
_FEED_HEAD = 2048  # bytes, within which a feed says what it is


@dataclass(frozen=True)
class File:
    path: str
    name: str  # as shown to users
    size: int
    damage: str | None = None  # to the archive that held it, met at this file's end
    among: str | None = None  # the folder, glob, archive or workbook in which it was found
    workbook: bool = False  # it is a sheet of one, as CSV
    row_bytes: int = 1  # of Parquet, the mean size of a row once it is read
    room: int = sys.maxsize  # the bytes that its posts may take


def expand(paths: Iterable[str], scratch: str) -> list[File]:
    """Every file that the paths stand for. Those that had to be unpacked are in `scratch`."""
    found: list[tuple[File, float]] = []  # each with its share of what the user's file takes on the disk
    for file in (file for path in paths for file in _named(str(path), scratch)):
        members = _unpacked(file, scratch)
        packing = file.size / max(1, sum(member.size for member in members))
        found += [(member, member.size * packing) for member in members]
    return [replace(member, room=room_for_posts(size, len(found))) for member, size in found]


def _named(path: str, scratch: str) -> list[File]:
    if path == "-":
        if sys.stdin.isatty():
            raise EarshotError("- means standard input, but nothing is piped in.")
        return [_spool(content.parts(sys.stdin.buffer), "standard input", scratch)]
    if os.path.exists(path := os.path.expanduser(path)) and not (os.path.isfile(path) or os.path.isdir(path)):
        with open(path, "rb") as pipe:
            return [_spool(content.parts(pipe), path, scratch)]
    with files.located(path) as (system, inner):
        if system.isfile(inner):
            return [File(path, path, system.size(inner))]
        if run := _run_at(path):
            return [_stored_posts(run, path, scratch)]
        matches = [inner] if system.isdir(inner) else system.glob(inner)
        if not matches:
            raise EarshotError(f"{path}: there is no such file or folder.")
        # What the user spelled out is wanted, though it be hidden.
        spelled = inner if matches == [inner] else os.path.dirname(re.split(r"[*?[]", inner)[0])
        named = system.info(spelled or ".")["name"]
        entries = {name: entry for match in matches for name, entry in system.find(match, detail=True).items()}
        wanted = (entries[name] for name in sorted(entries) if not _hidden(name.removeprefix(named)))
        found = [file for entry in wanted if (file := _listed(system, entry, path))]
    _refuse_personal_archive(path, (file.name for file in found))
    if found := _data_among(found, path, scratch):
        return found
    raise EarshotError(f"{path} holds no files with data.")


def _listed(system: Any, entry: dict[str, Any], typed: str) -> File | None:
    """A file that fsspec found, named by URL or by relative path as the user did. None for a link to no file."""
    if files.is_remote(typed):
        url = system.unstrip_protocol(entry["name"])
        return File(url, url, entry["size"])
    path = entry["name"] if os.path.isabs(typed) else os.path.relpath(entry["name"])
    return File(path, path, os.path.getsize(path)) if os.path.isfile(path) else None


def _run_at(path: str) -> str | None:
    """The run that a path is the folder of, or the posts/ folder of."""
    parent, _, last = (path if files.is_remote(path) else os.path.abspath(path)).rstrip("/").rpartition("/")
    for run in [path, parent] if last == "posts" else [path]:
        if all(files.exists(files.join(run, part)) for part in ("summary.json", "exposure")):
            return run
    return None


def _stored_posts(path: str, name: str, scratch: str) -> File:
    """Copy a run's posts as the store gives them, which is without those that were deleted or forgotten."""
    from pipeline.store.run import RunDirectory, batches  # only now, as the store loads every classifier

    run = RunDirectory(path)
    with _scratch_file(name, scratch) as copy, pq.ParquetWriter(copy.name, POSTS) as writer:
        for posts in batches(run, run.summary(), "posts", POSTS.names):
            writer.write_table(posts.cast(POSTS))
    return File(copy.name, name, os.path.getsize(copy.name))


def _hidden(path: str) -> bool:
    """Whether this is a dot file, or something that Spark, Excel or macOS left behind."""
    return any(part.startswith(_HIDDEN) for part in PurePosixPath(path).parts)


def _refuse_personal_archive(name: str, members: Iterable[str]) -> None:
    for member in members:
        for mark, platform in _PERSONAL_ARCHIVES.items():
            if f"/{member}".endswith(f"/{mark}"):
                raise EarshotError(
                    f"{name} cannot be read: it is a personal archive from {platform}. {tables.ONE_ACCOUNT}"
                )


def _data_among(found: Iterable[File], among: str, scratch: str) -> list[File]:
    kept = []
    for file in found:
        name = PurePosixPath(file.name.lower())
        if file.size and name.suffix not in _NOT_DATA and name.stem not in ("readme", "license", "licence"):
            kept.append(file)
        else:
            logger.warning("Passing over %r: %s.", file.name, "not a data file" if file.size else "empty")
    return [replace(file, among=among) for file in _as_pages(kept, scratch)]


def _as_pages(found: list[File], scratch: str) -> list[File]:
    """academictwitteR saves each of X's pages in two files, data_N.json and users_N.json. Join them again."""
    by_name, joined, used = {file.name: file for file in found}, {}, set()
    for file in found:
        other = by_name.get(re.sub(r"\bdata(_\d+\.json)$", r"users\1", file.name), file)
        if other is not file and file.size + other.size < MAX_RECORD_BYTES // 2:
            data, includes = files.read(file.path), files.read(other.path)
            with suppress(ValueError, RecursionError):
                page = {"data": json.loads(data), "includes": json.loads(includes)}
                if isinstance(page["includes"], dict) and "users" in page["includes"]:
                    joined[file] = _spool([json.dumps(page).encode()], file.name, scratch)
                    used.add(other)
    return [joined.get(file, file) for file in found if file not in used]


def _scratch_file(name: str, scratch: str) -> IO[bytes]:
    if files.is_remote(scratch):
        raise EarshotError(f"{name} needs unpacking to a local folder; save it as a plain or gzipped file.")
    os.makedirs(scratch, exist_ok=True)
    return tempfile.NamedTemporaryFile(dir=scratch, prefix="input-", delete=False)


def _spool(parts: Iterable[bytes], name: str, scratch: str) -> File:
    damage = None
    with _scratch_file(name, scratch) as copy:
        try:
            for part in parts:
                copy.write(part)
        except (BrokenOff, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
            damage = f"the archive is damaged or cut off from here on ({error})"
        return File(copy.name, name, copy.tell(), damage)


def _unpacked(file: File, scratch: str, depth: int = 0) -> list[File]:
    compression, start = content.compression_of(file.path), b""
    with suppress(BrokenOff):
        for chunk in content.chunks(file.path, file.name, compression):
            if len(start := start + chunk) > _FEED_HEAD:
                break
    is_zip, is_tar = start.startswith(b"PK\3\4"), start[257:263] in (b"ustar\0", b"ustar ")
    is_old_workbook = start.startswith(tables.OLD_WORKBOOK)
    if compression and (is_zip or is_tar or is_old_workbook or start.startswith(b"PAR1")):  # read out of order
        file = replace(_spool(content.chunks(file.path, file.name, compression), file.name, scratch), among=file.among)
    if not (is_zip or is_tar or is_old_workbook):
        return [_feed_items(file, compression, scratch) if feeds.is_feed(start[:_FEED_HEAD]) else file]
    with files.open_bytes(file.path) as stream:
        if tables.is_workbook(stream, file.name):  # which also refuses a zip file that expands too far
            return _sheets(file, scratch)
        if depth == _MAX_ARCHIVE_DEPTH:
            raise EarshotError(f"{file.name}: archives are nested too deeply. Unpack them first.")
        stream.seek(0)
        found = (_zip_members if is_zip else _tar_members)(file, stream, scratch)
    if not (members := _data_among(found, file.name, scratch)):
        raise EarshotError(f"{file.name} is an archive that holds no files with data.")
    members[-1] = replace(members[-1], damage=members[-1].damage or file.damage)
    return [inner for member in members for inner in _unpacked(member, scratch, depth + 1)]


def _feed_items(file: File, compression: str | None, scratch: str) -> File:
    """A saved feed, as a file of Earshot's own records."""
    body = b""
    try:
        for chunk in content.chunks(file.path, file.name, compression):
            if len(body := body + chunk) > MAX_RECORD_BYTES:
                raise Unusable(f"it is over {MAX_RECORD_BYTES // MEGABYTE} MB, the limit for a feed")
        records = feeds.saved_records(body, PurePosixPath(file.name).name)
    except (BrokenOff, Unusable) as problem:
        raise EarshotError(f"{file.name} cannot be read: {problem}.") from None
    return replace(_spool((record + b"\n" for record in records), file.name, scratch), among=file.among)


def _sheets(file: File, scratch: str) -> list[File]:
    sheets = tables.sheets_as_csv(files.read(file.path), file.name)
    names = [f"{file.name}/{sheet}" for sheet in sheets] if len(sheets) > 1 else [file.name]
    copies = (_spool([data], name, scratch) for data, name in zip(sheets.values(), names, strict=True))
    return [replace(copy, among=file.name, workbook=True) for copy in copies]


def _zip_members(file: File, stream: IO[bytes], scratch: str) -> list[File]:
    """Copy each member. fsspec's view of a zip file has only one of the members that share a name."""
    try:
        with zipfile.ZipFile(stream) as archive:
            _refuse_personal_archive(file.name, archive.namelist())
            wanted = (each for each in archive.infolist() if not each.is_dir() and not _hidden(each.filename))
            members = []
            for each in wanted:
                name = f"{file.name}/{each.filename}"
                data = content.bounded(content.parts(archive.open(each)), name, lambda: file.size)
                members.append(_spool(data, name, scratch))
            return members
    except (zipfile.BadZipFile, OSError, ValueError, RuntimeError) as error:  # the last for a password
        raise EarshotError(f"{file.name} cannot be unzipped; it may be cut off, damaged or locked: {error}.") from None


def _tar_members(file: File, stream: IO[bytes], scratch: str) -> list[File]:
    """Copy each member by its position, since fsspec and tarfile withhold the readable part of a cut-off archive."""
    members: list[File] = []
    try:
        with tarfile.open(fileobj=stream, mode="r:") as archive:
            for member in archive:
                _refuse_personal_archive(file.name, [member.name])
                if member.isfile() and not _hidden(member.name):
                    start, stop = member.offset_data, member.offset_data + member.size
                    data = content.chunks(file.path, file.name, None, start, stop)
                    members.append(_spool(data, f"{file.name}/{member.name}", scratch))
    except tarfile.TarError as error:
        members[-1:] = [replace(last, damage=f"the archive is damaged or cut off ({error})") for last in members[-1:]]
    return members
