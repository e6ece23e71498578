"""Turn a column of texts into numbers for their words, quickly."""

from array import array
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from transforms.classify.cleaning import words_of

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MAX_REMEMBERED = 300_000
_LONGEST_REMEMBERED = 60
# Most occur once, so they would crowd the cache only to be cleaned away.
_JUST_A_LINK_OR_MENTION = r"^(?:https?://[!-~]+|@\w+)$"
_PUNCTUATION = ".,:!?\"'()#"  # at either end of a piece, these change none of its words


class Bags(NamedTuple):
    """The words of many texts, as numbers. Text i has the numbers `ids[offsets[i]:offsets[i + 1]]`."""

    offsets: NDArray[np.int32]
    ids: NDArray[np.int32]

    def where(self, wanted: NDArray[np.bool_]) -> Self:
        kept = np.flatnonzero(wanted)
        return type(self)(np.searchsorted(kept, self.offsets).astype(np.int32), self.ids[kept])

    def counts(self, width: int) -> "csr_array":
        """A row for each text, with its columns in order, so that sums over a row have a fixed order too."""
        from scipy.sparse import csr_array  # slow to import, and keywords have no need of it

        ones = np.ones(len(self.ids), np.float32)
        matrix = csr_array((ones, self.ids.copy(), self.offsets.copy()), shape=(len(self.offsets) - 1, width))
        matrix.sum_duplicates()
        return matrix


class _Memo(dict[str, bytes]):
    def __init__(self, compute: Callable[[str], bytes]) -> None:
        self._compute = compute

    def __missing__(self, key: str) -> bytes:
        value = self._compute(key)
        if len(self) >= _MAX_REMEMBERED:
            self.clear()
        if len(key) <= _LONGEST_REMEMBERED:
            self[key] = value
        return value


class Encoder:
    """Turns texts into numbers: what `ids_of` says for each of `words_of(text)`.

    No word, link, mention or entity spans a space. So Arrow splits at spaces and finds the distinct pieces, and
    Python cleans only the pieces that it has not met before.
    """

    def __init__(self, ids_of: Callable[[str], Sequence[int]]) -> None:
        by_word = _Memo(lambda word: array("i", ids_of(word)).tobytes())
        self._by_piece = _Memo(lambda piece: b"".join(map(by_word.__getitem__, words_of(piece))))

    def encode(self, texts: pa.Array) -> Bags:
        split = pc.ascii_split_whitespace(texts)
        pieces = split.values.dictionary_encode()
        distinct = pc.ascii_trim(pieces.dictionary, _PUNCTUATION)
        distinct = pc.if_else(pc.match_substring_regex(distinct, _JUST_A_LINK_OR_MENTION), "", distinct)
        packed = pa.array(list(map(self._by_piece.__getitem__, distinct.to_pylist())), pa.binary()).take(pieces.indices)
        # Arrow lays binary values end to end, so its buffer is already the ids of every text in order.
        _, starts, ids = packed.buffers()
        offsets = np.frombuffer(starts, np.int32, len(packed) + 1)[split.offsets.to_numpy()] // 4
        return Bags(offsets, np.frombuffer(ids, np.int32, offsets[-1]))
