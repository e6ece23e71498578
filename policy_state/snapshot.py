"""The stored form of state: NumPy arrays and a JSON header in one .npz archive. Nothing is pickled."""

import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from policy_state.errors import EarshotError

FORMAT_VERSION = 3


class DamagedState(EarshotError):
    """The bytes are no stored state at all, as against one that this Earshot cannot use."""


def pack(header: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]) -> bytes:
    encoded = json.dumps({"format_version": FORMAT_VERSION, **header}).encode()
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, header=np.frombuffer(encoded, np.uint8), **arrays)
    return buffer.getvalue()


def unpack(data: bytes) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    return _read(io.BytesIO(data), None)


def header_in(file: BinaryIO) -> dict[str, Any]:
    """The header alone. The arrays, which may be hundreds of megabytes, are not read."""
    return _read(file, ["header"])[0]


def _read(file: BinaryIO, names: list[str] | None) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    try:
        with np.load(file, allow_pickle=False) as archive:
            arrays = {name: archive[name] for name in names or archive}
        header = json.loads(arrays.pop("header").tobytes())
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError, zlib.error, NotImplementedError) as error:
        raise DamagedState(f"The stored policy state is damaged ({error}).") from None
    version = header.pop("format_version")
    if version > FORMAT_VERSION:
        raise EarshotError(f"The stored policy state has format {version}. Upgrade Earshot to open it.")
    return header, arrays
