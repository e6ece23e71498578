"""A BERT encoder in NumPy, for a sentence model that its makers publish as safetensors and not as ONNX."""

import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from policy_state.arrays import one_thread

Matrix = NDArray[np.float32]


class Bert:
    """Gives the last layer's state for each token of one text (Devlin et al., 2019)."""

    def __init__(self, weights: str, config: str) -> None:
        self._config = json.loads(Path(config).read_bytes())
        kind = [self._config.get(key) for key in ("model_type", "hidden_act")]
        if kind != ["bert", "gelu"]:
            raise ValueError(f"its architecture is {kind[0]}, and any but BERT needs an ONNX file")
        with safe_open(weights, "np") as file:
            names = file.keys()
            self._weights = {name: file.get_tensor(name).astype(np.float32, copy=False) for name in names}

    def __call__(self, ids: list[int]) -> Matrix:
        words, places, types = (
            self._weights[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
        )
        states = self._norm("embeddings", words[ids] + places[: len(ids)] + types[0])
        with one_thread(self):  # with more, the sums would round differently from one machine to the next
            for number in range(self._config["num_hidden_layers"]):
                states = self._layer(f"encoder.layer.{number}", states)
        return states

    def _layer(self, name: str, states: Matrix) -> Matrix:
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

    def _dense(self, name: str, states: Matrix) -> Matrix:
        return np.asarray((self._weights[f"{name}.weight"] @ states.T).T + self._weights[f"{name}.bias"])

    def _norm(self, name: str, states: Matrix) -> Matrix:
        states = states - states.mean(axis=-1, keepdims=True)
        states /= np.sqrt(np.square(states).mean(axis=-1, keepdims=True) + self._config["layer_norm_eps"])
        return np.asarray(states * self._weights[f"{name}.LayerNorm.weight"] + self._weights[f"{name}.LayerNorm.bias"])
