"""Sentence embeddings by ONNX Runtime, remembered on disk."""

import hashlib
import os
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import platformdirs
from numpy.typing import NDArray

from policy_state.errors import EarshotError
from transforms.classify.scored import text_key
from transforms.classify.words import LINK, clean

MAX_TOKENS = 128
MAX_CACHED = 250_000  # about 500 MB
CACHE_FILE = "embeddings-v1.sqlite"
_TEXTS_PER_COMMIT = 256
_ADDRESSEES = re.compile(r"\A(?:\s*(?:RT )?@\w+:?)+")
_TAG = re.compile(r"(?<!&)[#@](\w+)")
_JOINT = re.compile(r"_|(?<=[a-z])(?=[A-Z0-9])|(?<=[A-Z])(?=[A-Z][a-z])")
_LONG_WORD = re.compile(r"[^\W\d_]{3,}")
_ENGLISH = re.compile(r"\b(?:the|and|of|to|for|with|about|on|or|from|this|that|you|is|are|my|at|it)\b", re.IGNORECASE)


def readable(text: str) -> str:
    """The text as prose. A #tag, or a name within a sentence, tells much once it is split into its words."""
    body = LINK.sub(" ", _ADDRESSEES.sub("", text))
    return " ".join(clean(_TAG.sub(lambda tag: " " + _JOINT.sub(" ", tag[1]), body)).split())


class Embedder:
    """A mean-pooled sentence encoder. Each text runs alone, since padding to a batch's longest changes its bits."""

    def __init__(self, name: str) -> None:
        # ONNX Runtime reports to its maker by default, from the moment that it is imported.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        try:
            import onnxruntime
            import tokenizers

            network, tokens = find_model(name)
        except ImportError:
            raise EarshotError(
                "--describe and --examples need sentence embeddings. Install Earshot with its `embeddings` extra."
            ) from None
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        try:
            self._session = onnxruntime.InferenceSession(network, options, providers=["CPUExecutionProvider"])
            tokenizer = tokenizers.Tokenizer.from_file(tokens)
            tokenizer.padding, tokenizer.truncation = None, tokenizers.Truncation(max_length=MAX_TOKENS)
            self._tokenizer = tokenizer.compile()
        except Exception as error:  # neither library has a narrower class
            raise EarshotError(f"--embedding-model {name} could not be loaded: {error}") from None
        self._inputs = [wanted.name for wanted in self._session.get_inputs()]
        with open(network, "rb") as file:
            total = hashlib.file_digest(file, "sha256")
        total.update(Path(tokens).read_bytes())
        self.checksum = total.hexdigest()
        self.dimensions = len(self.compute("text"))

    def embed(self, texts: list[str]) -> NDArray[np.float32]:
        """Unit vectors; zeros for a text that is only links and mentions."""
        vectors = np.zeros((len(texts), self.dimensions), np.float32)
        path = platformdirs.user_cache_path("earshot", ensure_exists=True) / CACHE_FILE
        try:
            with closing(sqlite3.connect(path, timeout=60)) as cache:
                cache.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB UNIQUE, vector BLOB)")
                for start in range(0, len(texts), _TEXTS_PER_COMMIT):
                    part = slice(start, start + _TEXTS_PER_COMMIT)
                    self._fill(vectors[part], texts[part], cache)
        except sqlite3.Error as error:
            raise EarshotError(f"The cache of embeddings at {path} failed: {error}. It is safe to delete.") from None
        return vectors

    def _fill(self, vectors: NDArray[np.float32], texts: list[str], cache: sqlite3.Connection) -> None:
        new: dict[bytes, bytes] = {}
        for row, text in enumerate(texts):
            if body := readable(text):
                key = text_key(self.checksum + body)
                found = cache.execute("SELECT vector FROM vectors WHERE key = ?", (key,)).fetchone()
                if found is None and key not in new:
                    new[key] = self.compute(body).tobytes()
                vectors[row] = np.frombuffer(found[0] if found else new[key], np.float32)
        if new:
            with cache:
                cache.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", new.items())
                cache.execute("DELETE FROM vectors WHERE rowid <= (SELECT max(rowid) FROM vectors) - ?", (MAX_CACHED,))

    def is_foreign(self, text: str) -> bool:
        """Whether the model knows only English and this seems to be something else, judging by its tokeniser."""
        body = readable(text)
        words = _LONG_WORD.findall(body)[:MAX_TOKENS]
        # A multilingual tokeniser has a token or two for the Russian for "government"; an English one spells it out.
        if not words or self._tokens_in("правительство") < 8:
            return False
        tokens = list(map(self._tokens_in, words))
        if sum(map(len, words)) < 1.5 * sum(tokens):
            return True
        # English jargon is broken into pieces too, but English's small words give it away.
        could_tell = len(words) > 2 or not "".join(words).isascii()
        return could_tell and tokens.count(1) <= 0.6 * len(words) and not _ENGLISH.search(body)

    def _tokens_in(self, word: str) -> int:
        return len(self._tokenizer.encode(word).ids) - len(self._tokenizer.encode("").ids)

    def compute(self, text: str) -> NDArray[np.float32]:
        ids = np.array([self._tokenizer.encode(text).ids], np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = self._session.run(None, {name: inputs[name] for name in self._inputs})[0][0].mean(axis=0)
        return np.asarray(mean / np.sqrt(np.square(mean).sum()), np.float32)


def find_model(name: str) -> tuple[str, str]:
    """The paths of the network and of its tokeniser."""
    if not os.path.isdir(name):
        return _download(name, "onnx/model.onnx"), _download(name, "tokenizer.json")
    networks = [path for path in (Path(name, "onnx", "model.onnx"), Path(name, "model.onnx")) if path.exists()]
    if not networks or not Path(name, "tokenizer.json").exists():
        raise EarshotError(f"--embedding-model {name} must hold tokenizer.json, and model.onnx or onnx/model.onnx.")
    return str(networks[0]), os.path.join(name, "tokenizer.json")


def _download(name: str, file: str) -> str:
    import huggingface_hub

    try:
        # A copy already here wins, so that a study's model does not change under it and a restart needs no network.
        cached = huggingface_hub.try_to_load_from_cache(name, file)
        return cached if isinstance(cached, str) else str(huggingface_hub.hf_hub_download(name, file))
    except Exception as error:  # the hub raises its own, its HTTP client's and the system's
        cause = str(error).strip().partition("\n")[0]
        raise EarshotError(
            f"--embedding-model {name} is not a folder, and its {file} could not be had from Hugging Face: {cause}"
        ) from None
