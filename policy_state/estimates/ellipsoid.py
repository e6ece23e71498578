"""A Gaussian belief about the weights of a linear reward model, and the optimistic scores that it gives."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

from policy_state.arrays import Floats, in_blocks

ROWS_PER_BLOCK = 1024


class Ellipsoid:
    """The weights V^-1 y, with covariance V^-1, for a precision V and a moment y."""

    def __init__(self, precision: Floats, moment: Floats) -> None:
        # With V = LL', the width of x is the length of L^-1 x, which rounding cannot make negative.
        self.whitener: Floats = lapack.dtrtri(np.linalg.cholesky(precision), lower=True)[0]
        self.weights: Floats = (self.whitener @ moment) @ self.whitener

    @property
    def covariance(self) -> Floats:
        return self.whitener.T @ self.whitener

    def radius(self, ridge: float, delta: float, noise: float, weight_bound: float) -> float:
        """With chance 1 - delta the true weights are this near, in the norm of V (the self-normalised bound)."""
        log_volume = -2 * np.log(self.whitener.diagonal()).sum() - len(self.weights) * math.log(ridge)
        return noise * math.sqrt(max(log_volume, 0) + 2 * math.log(1 / delta)) + math.sqrt(ridge) * weight_bound

    def draw(self, scale: float, rng: np.random.Generator) -> Floats:
        return self.weights + scale * rng.standard_normal(len(self.weights)) @ self.whitener

    def predict(self, vectors: NDArray[Any]) -> tuple[Floats, Floats]:
        """Each row's mean x'w and width sqrt(x'V^-1 x), in the rows' own precision."""
        return _project(self._projection(vectors), vectors)

    def upper_bounds(self, vectors: NDArray[Any], alpha: float) -> Floats:
        """Each row's mean plus `alpha` widths."""
        projection = self._projection(vectors)

        def bound(block: slice) -> Floats:
            means, widths = _project(projection, vectors[block])
            return means + np.float64(alpha) * widths

        return in_blocks(len(vectors), ROWS_PER_BLOCK, bound)

    def _projection(self, vectors: NDArray[Any]) -> NDArray[Any]:
        return np.concatenate([self.weights[None], self.whitener], dtype=vectors.dtype)


def _project(projection: NDArray[Any], vectors: NDArray[Any]) -> tuple[Floats, Floats]:
    projected = projection @ vectors.T
    return projected[0], np.sqrt(np.einsum("dk,dk->k", projected[1:], projected[1:]))
