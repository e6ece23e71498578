"""A topic as the user's own function, and how such a function is found by its name."""

import hashlib
import importlib
import importlib.util
import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa
from cachetools import LRUCache

from policy_state.arrays import Floats
from policy_state.errors import EarshotError
from transforms.classify.spec import digest

_MAX_REMEMBERED = 200_000
_CONTRACT = "It must take a list of texts and return as many numbers, or as many of True and False."


class Scorer:
    """Scores texts by the user's function. That may be slow, so its latest scores are kept in memory."""

    threshold = 0.5

    def __init__(self, reference: str) -> None:
        self._reference = reference
        self._function, module = _find(reference, "--scorer")
        place, _, name = reference.rpartition(":")
        source = getattr(module, "__file__", None)
        self.fingerprint = digest("scorer", name, Path(source).read_bytes() if source else place)
        self._scores: LRUCache[bytes, float] = LRUCache(_MAX_REMEMBERED)
        self._lock = threading.Lock()  # a Beam worker's threads share one analyser

    def scores(self, texts: pa.Array) -> Floats:
        bodies = texts.to_pylist()
        keys = [hashlib.blake2b(text.encode(), digest_size=16).digest() for text in bodies]
        with self._lock:
            scores = {key: self._scores[key] for key in keys if key in self._scores}
            if new := {key: text for key, text in zip(keys, bodies, strict=True) if key not in scores}:
                scores.update(zip(new, self._ask(list(new.values())).tolist(), strict=True))
                self._scores.update((key, scores[key]) for key in new)
        return np.array([scores[key] for key in keys], np.float64)

    def _ask(self, texts: list[str]) -> Floats:
        try:
            returned = self._function(texts.copy())
            scores = np.asarray(list(returned) if np.iterable(returned) else returned)
        except Exception as error:
            raise EarshotError(f"--scorer {self._reference} failed: {_describe(error)}. {_CONTRACT}") from error
        if scores.shape != (len(texts),) or scores.dtype.kind not in "biuf" or np.isnan(scores).any():
            raise EarshotError(
                f"--scorer {self._reference} returned {repr(returned)[:80]} for {len(texts)} texts. {_CONTRACT}"
            )
        return scores.astype(np.float64)


def load_function(reference: str, setting: str) -> Callable[..., Any]:
    """The user's function named as FILE.py:FUNCTION or MODULE:FUNCTION. Errors name the `setting` that gave it."""
    return _find(reference, setting)[0]


def _find(reference: str, setting: str) -> tuple[Callable[..., Any], ModuleType]:
    place, _, name = reference.rpartition(":")
    if not place or not name.isidentifier():
        raise EarshotError(f"{setting} takes FILE.py:FUNCTION or MODULE:FUNCTION, not {reference!r}.")
    if place.endswith(".py") and not os.path.isfile(place):
        raise EarshotError(f"{setting} {reference}: there is no file {place}.")
    try:
        module = _import_file(place) if place.endswith(".py") else importlib.import_module(place)
    except Exception as error:
        raise EarshotError(f"{setting} {reference} could not be imported: {_describe(error)}") from error
    function = getattr(module, name, None)
    if not callable(function):
        raise EarshotError(f"{setting} {reference}: {place} has no function named {name}.")
    return function, module


def _import_file(path: str) -> ModuleType:
    # A name of its own, so that a file called `transforms.py` shadows nothing.
    spec = importlib.util.spec_from_file_location(f"earshot_scorer_{digest(os.path.abspath(path))}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(os.path.dirname(os.path.abspath(path)))  # as a script may, it can import the files beside it
    # From its source, since cached bytecode misses an edit that keeps the file's size within the same second.
    exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))
    return module


def _describe(error: Exception) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if "importlib" not in frame.filename]
    theirs = [frame for frame in frames if frame.filename != __file__]
    return f"{type(error).__name__}: {error}" + (f" ({theirs[0].filename}, line {theirs[0].lineno})" if theirs else "")
