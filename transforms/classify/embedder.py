"""Vectors for texts: from a sentence encoder, which is slow, and from a table of word pieces, which is fast."""

import functools
import hashlib
import importlib.metadata
import json
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from policy_state.arrays import one_thread
from policy_state.errors import EarshotError
from transforms.classify import reference
from transforms.classify.spec import ENGLISH_MODEL
from transforms.classify.words import LINK, clean

Vectors = NDArray[np.float32]

_MAX_TOKENS = 128
_LONGEST = 2000  # characters
TEXTS_REMEMBERED = 32_768
# A model's network, by preference, with the other files that it needs. The quantised one takes half the time.
_LAYOUTS: Sequence[tuple[str, ...]] = (
    ("onnx/model_quantized.onnx", "tokenizer.json"),
    ("onnx/model.onnx", "tokenizer.json"),
    ("model.onnx", "tokenizer.json"),
    ("model.safetensors", "tokenizer.json", "config.json"),
)
_WORDLLAMA = ("weights/l2_supercat_256.safetensors", "tokenizers/l2_supercat_tokenizer_config.json")
_ADDRESSEES = re.compile(r"\A(?:\s*(?:RT )?@\w+:?)+")
_TAG = re.compile(r"(?<!&)[#@](\w+)")
_JOINT = re.compile(r"_|(?<=[a-z])(?=[A-Z0-9])|(?<=[A-Z])(?=[A-Z][a-z])")
_WORD = re.compile(r"[^\W_]+")
_SMALL_WORDS = frozenset(
    """a about after all also am an and any are as at be been being but by can could d did do does for from had has have
    he her here him his how i if in into is it its just ll m me more my of on or our out re s she so some than that the
    their them then there these they this those to up us ve very was we were what when where which who will with would
    you your""".split()  # noqa: SIM905
)
_LONG_WORD = re.compile(r"[^\W\d_]{3,}")
_ENGLISH = re.compile(r"\b(?:the|and|of|to|for|with|about|on|or|from|this|that|you|is|are|my|at|it)\b", re.IGNORECASE)


def readable(text: str) -> str:
    """The text as prose. A #tag, or a name within a sentence, tells much once it is split into its words."""
    body = LINK.sub(" ", _ADDRESSEES.sub("", text))
    return " ".join(clean(_TAG.sub(lambda tag: " " + _JOINT.sub(" ", tag[1]), body)).split())[:_LONGEST]


def _gist(text: str) -> str:
    return " ".join(word for word in _WORD.findall(text.lower()) if word not in _SMALL_WORDS) or text


class Embedder:
    """Turns `readable` texts into unit vectors, whose cosines say how near they are in meaning.

    Each text runs alone, since padding to a batch's longest changes its bits. The mean of the reference texts is taken
    from every vector, so that unrelated texts have a cosine near 0 under any model. An empty text gets zeros.
    """

    def __init__(self, name: str) -> None:
        try:
            paths = find_model(name)
            self._tokenizer, states = _tokenizer(paths[1]), _network(*paths)
            # A multilingual tokeniser has a token or two for the Russian for "government". An English one spells it.
            self.is_multilingual = self._tokens_in("правительство") < 8
            table_paths = [] if self.is_multilingual else _wordllama()
            table = _Centred(_table(*table_paths)) if table_paths else None
            self._encoder = _Centred(lambda text: states(self._tokenizer.encode(text).ids).mean(axis=0))
        except ImportError:
            raise EarshotError(
                "--describe and --examples need sentence embeddings. Install Earshot with its `embeddings` extra."
            ) from None
        except EarshotError:
            raise
        except Exception as error:  # none of these libraries has a narrower class
            raise EarshotError(f"--embedding-model {name} could not be loaded: {error}") from None
        self.source = name
        self.fast = table  # WordLlama knows only English
        self.name = os.path.basename(os.path.normpath(name)) if os.path.isdir(name) else name
        self.name += " with WordLlama l2_supercat" if table else ""
        self.checksum = _checksum([*paths, *table_paths])

    def both(self, texts: Sequence[str], *, brief: bool = False) -> Vectors:
        """The encoder's vectors and, beside them, the table's. Together they rank better than either.

        Posts are read `brief`ly, without English's small words, which saves a third of the time and ranks as well.
        """
        if self.fast is None:
            return self._encoder(texts)
        encoded = self._encoder(list(map(_gist, texts)) if brief else texts)
        return np.asarray(np.hstack([encoded, self.fast(texts)]) * 0.5**0.5)

    def is_foreign(self, text: str) -> bool:
        """Whether the model knows only English and this seems to be something else, judging by its tokeniser.

        Such a model finds all texts of another language alike, whatever they say.
        """
        words = _LONG_WORD.findall(text)[:_MAX_TOKENS]
        if self.is_multilingual or not words:
            return False
        is_ascii = "".join(words).isascii()
        # English jargon is broken into pieces too, but English's small words give it away.
        if is_ascii and (len(words) <= 2 or _ENGLISH.search(text)):
            return False
        tokens = list(map(self._tokens_in, words))
        is_spelled_out = sum(map(len, words)) < 1.5 * sum(tokens)
        return is_spelled_out or (tokens.count(1) <= 0.6 * len(words) and not _ENGLISH.search(text))

    def _tokens_in(self, word: str) -> int:
        return len(self._tokenizer.encode(word, add_special_tokens=False))


@functools.lru_cache(maxsize=2)
def load_embedder(name: str) -> Embedder:
    """One for each process, so that topics share the model and each text's vectors."""
    return Embedder(name)


class _Centred:
    """One model's vectors, with the latest kept in memory."""

    def __init__(self, compute: Callable[[str], Vectors]) -> None:
        self._compute = compute
        self._raw = {text: unit(compute(text)) for text in (*reference.SUBJECTS, *reference.EVENTS, *reference.POSTS)}
        self._mean = np.mean(list(self._raw.values()), axis=0)
        self._remembered = functools.lru_cache(TEXTS_REMEMBERED)(self._vector)

    def __call__(self, texts: Sequence[str]) -> Vectors:
        return np.array(list(map(self._remembered, texts)), np.float32).reshape(-1, len(self._mean))

    def _vector(self, text: str) -> Vectors:
        if not text:
            return np.zeros(len(self._mean), np.float32)
        return unit((self._raw[text] if text in self._raw else unit(self._compute(text))) - self._mean)


def unit(vector: NDArray[Any]) -> NDArray[Any]:
    """By a plain sum, since BLAS may round the same numbers differently at another address."""
    return np.asarray(vector / (math.sqrt((vector * vector).sum()) or 1))


def find_model(name: str) -> list[str]:
    """The paths of a model's network, its tokeniser and any other file that it needs."""
    if os.path.isdir(name):
        for layout in _LAYOUTS:
            if all(Path(name, file).exists() for file in layout):
                return [os.path.join(name, file) for file in layout]
        raise EarshotError(
            f"--embedding-model {name} must hold tokenizer.json, and model.onnx, onnx/model.onnx, or model.safetensors "
            "with config.json."
        )
    from huggingface_hub import hf_hub_download, model_info, try_to_load_from_cache

    layouts = _LAYOUTS[:1] if name == ENGLISH_MODEL else _LAYOUTS
    try:
        # A copy already here wins, so that a study's model does not change under it and a restart needs no network.
        for layout in layouts:
            cached = [try_to_load_from_cache(name, file) for file in layout]
            if all(isinstance(path, str) for path in cached):
                return cached
        offered = {file.rfilename for file in model_info(name).siblings}
        for layout in filter(offered.issuperset, layouts):
            return [hf_hub_download(name, file) for file in layout]
        cause = "it has no ONNX or safetensors file"
    except Exception as error:  # the hub raises its own, its HTTP client's and the system's
        cause = str(error).strip().partition("\n")[0]
    raise EarshotError(f"--embedding-model {name} is not a folder, and could not be had from Hugging Face: {cause}")


def _network(path: str, _: str, config: str = "") -> Callable[[list[int]], Vectors]:
    """A function from a text's tokens to their states."""
    if config:
        return _Bert(path, config)
    # ONNX Runtime reports to its maker by default, from the moment that it is imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    wanted = [each.name for each in session.get_inputs()]

    def states(tokens: list[int]) -> Vectors:
        ids = np.array([tokens], np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        return np.asarray(session.run(None, {name: inputs[name] for name in wanted})[0][0])

    return states


class _Bert:
    """A BERT encoder in NumPy (Devlin et al., 2019), for a model that is published as safetensors and not as ONNX."""

    def __init__(self, weights: str, config: str) -> None:
        self._config = json.loads(Path(config).read_bytes())
        kind = [self._config.get(key) for key in ("model_type", "hidden_act")]
        if kind != ["bert", "gelu"]:
            raise ValueError(f"its architecture is {kind[0]}, and any but BERT needs an ONNX file")
        self._weights = _tensors(weights)

    def __call__(self, ids: list[int]) -> Vectors:
        words, places, types = (
            self._weights[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
        )
        states = self._norm("embeddings", words[ids] + places[: len(ids)] + types[0])
        with one_thread(self):  # with more, the sums would round differently from one machine to the next
            for number in range(self._config["num_hidden_layers"]):
                states = self._layer(f"encoder.layer.{number}", states)
        return states

    def _layer(self, name: str, states: Vectors) -> Vectors:
        shape = len(states), self._config["num_attention_heads"], -1
        query, key, value = (
            self._dense(f"{name}.attention.self.{part}", states).reshape(shape).transpose(1, 0, 2)
            for part in ("query", "key", "value")
        )
        attention = query @ key.transpose(0, 2, 1) / query.shape[-1] ** 0.5
        attention = np.exp(attention - attention.max(axis=-1, keepdims=True))
        mixed = (attention @ value / attention.sum(axis=-1, keepdims=True)).transpose(1, 0, 2).reshape(states.shape)
        states = self._norm(f"{name}.attention.output", states + self._dense(f"{name}.attention.output.dense", mixed))
        wide = self._dense(f"{name}.intermediate.dense", states)
        wide *= 0.5 + 0.5 * np.tanh(wide * (0.7978846 + 0.0356774 * wide * wide))  # GELU, without the slower erf
        return self._norm(f"{name}.output", states + self._dense(f"{name}.output.dense", wide))

    def _dense(self, name: str, states: Vectors) -> Vectors:
        return np.asarray((self._weights[f"{name}.weight"] @ states.T).T + self._weights[f"{name}.bias"])

    def _norm(self, name: str, states: Vectors) -> Vectors:
        states = states - states.mean(axis=-1, keepdims=True)
        states /= np.sqrt(np.square(states).mean(axis=-1, keepdims=True) + self._config["layer_norm_eps"])
        return np.asarray(states * self._weights[f"{name}.LayerNorm.weight"] + self._weights[f"{name}.LayerNorm.bias"])


def _tensors(path: str) -> dict[str, Vectors]:
    from safetensors.numpy import load_file

    return {name: tensor.astype(np.float32, copy=False) for name, tensor in load_file(path).items()}


def _wordllama() -> list[str]:
    """The files in its makers' package, which is not imported, since that would set up the process's logging."""
    return [str(importlib.metadata.distribution("wordllama").locate_file(f"wordllama/{file}")) for file in _WORDLLAMA]


def _table(weights: str, tokens: str) -> Callable[[str], Vectors]:
    table, tokenizer = _tensors(weights)["embedding.weight"], _tokenizer(tokens)
    return lambda text: table[tokenizer.encode(text.lower(), add_special_tokens=False).ids].sum(axis=0)


def _tokenizer(path: str) -> Any:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.padding, tokenizer.truncation = None, tokenizers.Truncation(max_length=_MAX_TOKENS)
    return tokenizer.compile()


def _checksum(paths: Sequence[str]) -> str:
    """The SHA-256 of the files, one after another."""
    total = hashlib.sha256()
    for path in paths:
        with open(path, "rb") as file:
            hashlib.file_digest(file, lambda: total)
    return total.hexdigest()
