"""A model on disk: one NumPy `.npz` file of arrays and JSON, with a format version and a checksum."""

import hashlib
import io
import json
import zipfile
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from policy_state.errors import EarshotError
from transforms.classify.files import read_file
from transforms.classify.models.classifier import Classifier
from transforms.classify.models.contexts import ContextModel

FORMAT_VERSION = 1
_PARTS = {"classifier": Classifier, "contexts": ContextModel}


@dataclass(frozen=True)
class Model:
    """What `earshot train` makes. Either part may be absent."""

    classifier: Classifier | None = None
    contexts: ContextModel | None = None

    @cached_property
    def checksum(self) -> str:
        return _checksum(_arrays(self))

    def to_bytes(self) -> bytes:
        """The content of the model's file."""
        buffer = io.BytesIO()
        np.savez_compressed(
            buffer, allow_pickle=False, format_version=FORMAT_VERSION, checksum=self.checksum, **_arrays(self)
        )
        return buffer.getvalue()


def load_model(path: str) -> Model:
    content = read_file(path, f"There is no model file at {path}. Make one with `earshot train`.")
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as stored:
            version = stored["format_version"].item()
            if version != FORMAT_VERSION:
                raise EarshotError(
                    f"{path} is a model of format {version}, and this Earshot reads format {FORMAT_VERSION}. "
                    "Upgrade Earshot, or train the model again."
                )
            arrays = {name: stored[name] for name in stored.files if name not in ("format_version", "checksum")}
            if _checksum(arrays) != stored["checksum"].item():
                raise EarshotError(f"{path} does not match its checksum. Copy it again, or train it again.")
        parts = json.loads(arrays.pop("manifest").tobytes())
        for name, array in arrays.items():
            part, field = name.split(".")
            parts[part][field] = array
        return Model(**{name: _PARTS[name](**fields) for name, fields in parts.items()})
    except (zipfile.BadZipFile, zlib.error, AttributeError, EOFError, KeyError, TypeError, ValueError):
        raise EarshotError(f"{path} is damaged, or is not a model from `earshot train`.") from None


def _arrays(model: Model) -> dict[str, Any]:
    """Each array under the name PART.FIELD, and every other field in the JSON of `manifest`."""
    arrays: dict[str, Any] = {}
    manifest = {}
    for name in _PARTS:
        if (part := getattr(model, name)) is not None:
            fields = {field: getattr(part, field) for field in part.__dataclass_fields__}
            arrays |= {f"{name}.{field}": value for field, value in fields.items() if isinstance(value, np.ndarray)}
            manifest[name] = {field: value for field, value in fields.items() if not isinstance(value, np.ndarray)}
    return arrays | {"manifest": np.frombuffer(json.dumps(manifest, sort_keys=True).encode(), np.uint8)}


def _checksum(arrays: dict[str, Any]) -> str:
    total = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        total.update(f"{name} {array.dtype.str} {array.shape}".encode())
        total.update(array.tobytes())
    return total.hexdigest()
