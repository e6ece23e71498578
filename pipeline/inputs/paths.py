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
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import IO, Any

import pyarrow.parquet as pq

from pipeline.store import files
from pipeline.wording import counted
from policy_state.errors import EarshotError
from transforms.parse.compression import bounded, parts
from transforms.parse.containers import OLD_WORKBOOK, ONE_ACCOUNT, InputFile, is_workbook, sheets_as_csv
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

_file = partial(InputFile, opener=files.open_bytes)


def expand(paths: Iterable[str], scratch: str) -> list[InputFile]:
    """Every file that the paths stand for. Those that had to be unpacked are in `scratch`."""
    found: list[tuple[InputFile, float]] = []  # each with its share of what the user's file takes on the disk
    for file in (file for path in paths for file in _named(str(path), scratch)):
        members = _unpacked(file, scratch)
        packing = file.size / max(1, sum(member.size for member in members))
        found += [(member, member.size * packing) for member in members]
    return [replace(member, room=room_for_posts(size, len(found))) for member, size in found]


def _named(path: str, scratch: str) -> list[InputFile]:
    """The files that one path names. A pipe is copied, as it can be read only once."""
    if path == "-":
        if sys.stdin.isatty():
            raise EarshotError("- means standard input, but nothing is piped in.")
        return [_spool(parts(sys.stdin.buffer), "standard input", scratch)]
    if os.path.exists(path := os.path.expanduser(path)) and not (os.path.isfile(path) or os.path.isdir(path)):
        with open(path, "rb") as pipe:
            return [_spool(parts(pipe), path, scratch)]
    with files.located(path) as (system, inner):
        if system.isfile(inner):
            return [_file(path, path, system.size(inner))]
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


def _listed(system: Any, entry: dict[str, Any], typed: str) -> InputFile | None:
    """A file that fsspec found, named by URL or by relative path as the user did. None for a link to no file."""
    if files.is_remote(typed):
        url = system.unstrip_protocol(entry["name"])
        return _file(url, url, entry["size"])
    path = entry["name"] if os.path.isabs(typed) else os.path.relpath(entry["name"])
    return _file(path, path, os.path.getsize(path)) if os.path.isfile(path) else None


def _run_at(path: str) -> str | None:
    """The run that a path is the folder of, or the posts/ folder of."""
    parent, _, last = (path if files.is_remote(path) else os.path.abspath(path)).rstrip("/").rpartition("/")
    for run in [path, parent] if last == "posts" else [path]:
        if all(files.exists(files.join(run, part)) for part in ("summary.json", "exposure")):
            return run
    return None


def _stored_posts(path: str, name: str, scratch: str) -> InputFile:
    """Copy a run's posts, less what has been removed and what must not be shown: no copy would know to withhold it."""
    # Only now, as the store loads every classifier.
    from pipeline.store.deletions import opted_out
    from pipeline.store.erasure import Deleted
    from pipeline.store.manifest import read_manifest
    from pipeline.store.run import RunDirectory, batches

    run, left_out = RunDirectory(path), 0
    summary, shy = run.summary(), Deleted(accounts=opted_out(path, read_manifest(path)))
    with _scratch_file(scratch) as copy, pq.ParquetWriter(copy.name, POSTS) as writer:
        for posts in batches(run, summary, "posts", POSTS.names):
            writer.write_table((shown := shy.removed_from(posts)).cast(POSTS))
            left_out += len(posts) - len(shown)
    if left_out:
        logger.warning("%s: left out %s whose authors ask not to be shown in public.", name, counted(left_out, "post"))
    return _file(copy.name, name, os.path.getsize(copy.name))


def _hidden(path: str) -> bool:
    """Whether this is a dot file, or something that Spark, Excel or macOS left behind."""
    return any(part.startswith(_HIDDEN) for part in PurePosixPath(path).parts)


def _refuse_personal_archive(name: str, members: Iterable[str]) -> None:
    for member in members:
        for mark, platform in _PERSONAL_ARCHIVES.items():
            if f"/{member}".endswith(f"/{mark}"):
                raise EarshotError(f"{name} cannot be read: it is a personal archive from {platform}. {ONE_ACCOUNT}")


def _data_among(found: Iterable[InputFile], among: str, scratch: str) -> list[InputFile]:
    """Those of a folder's or an archive's files that may hold posts."""
    kept = []
    for file in found:
        name = PurePosixPath(file.name.lower())
        if file.size and name.suffix not in _NOT_DATA and name.stem not in ("readme", "license", "licence"):
            kept.append(file)
        else:
            logger.warning("Passing over %r: %s.", file.name, "not a data file" if file.size else "empty")
    return [replace(file, among=among) for file in _as_pages(kept, scratch)]


def _as_pages(found: list[InputFile], scratch: str) -> list[InputFile]:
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


def _scratch_file(scratch: str) -> IO[bytes]:
    return tempfile.NamedTemporaryFile(dir=scratch, prefix="input-", delete=False)


def _spool(chunks: Iterable[bytes], name: str, scratch: str) -> InputFile:
    """Copy a stream to a scratch file, as far as any damage."""
    damage = None
    with _scratch_file(scratch) as copy:
        try:
            copy.writelines(chunks)
        except (BrokenOff, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
            damage = f"the archive is damaged or cut off from here on ({error})"
        return _file(copy.name, name, copy.tell(), damage=damage)


def _rewritten(file: InputFile, chunks: Iterable[bytes], scratch: str) -> InputFile:
    """The same file in another form."""
    copy = _spool(chunks, file.name, scratch)
    return replace(copy, among=file.among, damage=copy.damage or file.damage)


def _unpacked(file: InputFile, scratch: str, depth: int = 0) -> list[InputFile]:
    """The files in an archive, the sheets of a workbook, or else the file itself."""
    start = file.head(_FEED_HEAD)[:_FEED_HEAD]
    is_zip, is_tar = start.startswith(b"PK\3\4"), start[257:263] in (b"ustar\0", b"ustar ")
    is_old_workbook = start.startswith(OLD_WORKBOOK)
    if (is_zip or is_tar or is_old_workbook or start.startswith(b"PAR1")) and file.compression:  # read out of order
        file = _rewritten(file, file.chunks(), scratch)
    if not (is_zip or is_tar or is_old_workbook):
        return [_feed_items(file, scratch) if feeds.is_feed(start) else file]
    with file.open() as stream:
        if is_workbook(stream, file.name):  # which also refuses a zip file that expands too far
            return _sheets(file, scratch)
        if depth == _MAX_ARCHIVE_DEPTH:
            raise EarshotError(f"{file.name}: archives are nested too deeply. Unpack them first.")
        stream.seek(0)
        found = (_zip_members if is_zip else _tar_members)(file, stream, scratch)
    if not (members := _data_among(found, file.name, scratch)):
        raise EarshotError(f"{file.name} is an archive that holds no files with data.")
    *others, last = (inner for member in members for inner in _unpacked(member, scratch, depth + 1))
    return [*others, replace(last, damage=last.damage or found[-1].damage or file.damage)]


def _feed_items(file: InputFile, scratch: str) -> InputFile:
    """A saved feed, as a file of Earshot's own records."""
    body = b""
    try:
        for chunk in file.chunks():
            if len(body := body + chunk) > MAX_RECORD_BYTES:
                raise Unusable(f"it is over {MAX_RECORD_BYTES // MEGABYTE} MB, the limit for a feed")
        records = feeds.saved_records(body, PurePosixPath(file.name).name)
    except (BrokenOff, Unusable) as problem:
        raise EarshotError(f"{file.name} cannot be read: {problem}.") from None
    return _rewritten(file, (record + b"\n" for record in records), scratch)


def _sheets(file: InputFile, scratch: str) -> list[InputFile]:
    sheets = sheets_as_csv(files.read(file.path), file.name)
    names = [f"{file.name}/{sheet}" for sheet in sheets] if len(sheets) > 1 else [file.name]
    copies = (_spool([data], name, scratch) for data, name in zip(sheets.values(), names, strict=True))
    return [replace(copy, among=file.name, workbook=True) for copy in copies]


def _zip_members(file: InputFile, stream: IO[bytes], scratch: str) -> list[InputFile]:
    """Copy each member. fsspec's view of a zip file has only one of the members that share a name."""
    try:
        with zipfile.ZipFile(stream) as archive:
            _refuse_personal_archive(file.name, archive.namelist())
            wanted = (each for each in archive.infolist() if not each.is_dir() and not _hidden(each.filename))
            members = []
            for each in wanted:
                name = f"{file.name}/{each.filename}"
                data = bounded(parts(archive.open(each)), name, lambda: file.size)
                members.append(_spool(data, name, scratch))
            return members
    except (zipfile.BadZipFile, OSError, ValueError, RuntimeError) as error:  # the last for a password
        raise EarshotError(f"{file.name} cannot be unzipped; it may be cut off, damaged or locked: {error}.") from None


def _tar_members(file: InputFile, stream: IO[bytes], scratch: str) -> list[InputFile]:
    """Copy each member by its position, since fsspec and tarfile withhold the readable part of a cut-off archive."""
    members: list[InputFile] = []
    try:
        with tarfile.open(fileobj=stream, mode="r:") as archive:
            for member in archive:
                _refuse_personal_archive(file.name, [member.name])
                if member.isfile() and not _hidden(member.name):
                    data = file.chunks(member.offset_data, member.offset_data + member.size)
                    members.append(_spool(data, f"{file.name}/{member.name}", scratch))
            stream.seek(archive.offset)
            if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes a bad header for the end
                raise tarfile.ReadError("it lacks its end mark")
    except tarfile.TarError as error:
        members[-1:] = [replace(last, damage=f"the archive is damaged or cut off ({error})") for last in members[-1:]]
    return members
