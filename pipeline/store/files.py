"""Files by path or by any URL that Beam knows. Local paths skip Beam, which is slow to import."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

from policy_state.errors import EarshotError


def is_remote(path: str) -> bool:
    return "://" in path


def _beam() -> Any:
    from apache_beam.io.filesystems import FileSystems

    return FileSystems


def join(folder: str, *names: str) -> str:
    return "/".join([folder.rstrip("/"), *names])


def exists(path: str) -> bool:
    return bool(_beam().exists(path)) if is_remote(path) else os.path.exists(path)


def open_bytes(path: str) -> BinaryIO:
    if is_remote(path):
        return cast(BinaryIO, _beam().open(path, compression_type="uncompressed"))
    return open(path, "rb")


def read(path: str) -> bytes:
    with open_bytes(path) as file:
        return file.read()


@contextmanager
def replacing(path: str, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Readers see the whole new file or the old one. Scratch files need not be `durable` across a power cut."""
    folder, _, name = path.rpartition("/")
    # The leading dot hides it from Parquet readers.
    partial = join(folder or ".", f".{name}.{uuid.uuid4().hex}.tmp")
    if is_remote(path):
        try:
            with _beam().create(partial, compression_type="uncompressed") as file:
                yield file
        except BaseException:
            delete(partial)
            raise
        _beam().rename([partial], [path])
        return
    try:
        os.makedirs(folder or ".", exist_ok=True)
        with open(partial, "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        with suppress(OSError):
            os.unlink(partial)


def write(path: str, data: bytes | memoryview, *, durable: bool = True) -> None:
    try:
        with replacing(path, durable=durable) as file:
            file.write(bytes(data) if is_remote(path) else data)
    except OSError as error:
        raise EarshotError(f"Cannot write {path}: {error.strerror or error}.") from error


def names(folder: str, *, hidden: bool = False) -> list[str]:
    """The sorted names directly in a folder; none if it is absent."""
    if is_remote(folder):
        prefix = join(folder, "")
        matches = _beam().match([prefix + "**"])[0].metadata_list
        found = {match.path.removeprefix(prefix).partition("/")[0] for match in matches}
    else:
        found = set(os.listdir(folder)) if os.path.isdir(folder) else set()
    return sorted(name for name in found if hidden or not name.startswith("."))


def delete(path: str) -> None:
    """Remove a file or a whole folder, if it is there."""
    if is_remote(path):
        inside = _beam().match([join(path, "**")])[0].metadata_list
        _beam().delete([match.path for match in inside] or [path] * exists(path))
    elif os.path.isdir(path):
        shutil.rmtree(path)
    else:
        Path(path).unlink(missing_ok=True)
