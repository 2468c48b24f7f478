"""The paper's detector: logistic regression on standardised features."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from tda.detectors.data.matrix import find_variable_columns
from tda.detectors.detector import Detector
from tda.detectors.tensors import Tensors

# A count that was nearly constant in training can have a z-score of hundreds on new text, and dominate the score.
MAX_Z_SCORE = 6.0
_BLOCK_ROWS = 16


@dataclass(frozen=True, eq=False)
class Standardiser:
    """`mean` and `gain` are float32 [columns]. `gain` is 1 / the standard deviation, or 0 for a constant column."""

    mean: np.ndarray
    gain: np.ndarray

    @classmethod
    def from_moments(cls, mean: np.ndarray, deviation: np.ndarray) -> Self:
        """Build a standardiser. A column whose `deviation` is within rounding error is treated as constant."""
        gain = np.divide(1, deviation, out=np.zeros_like(deviation), where=find_variable_columns(mean, deviation))
        return cls(mean.astype(np.float32), gain.astype(np.float32))

    def __call__(self, features: np.ndarray) -> np.ndarray:
        standardised = np.subtract(features, self.mean, dtype=np.float32, order="C")
        standardised *= self.gain
        return np.clip(standardised, -MAX_Z_SCORE, MAX_Z_SCORE, out=standardised)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class LinearDetector(Detector):
    """`coefficients` is float32 [columns + 1]: the weights of the standardised columns, then the intercept."""

    method: ClassVar[str] = "linear"

    standardiser: Standardiser
    coefficients: np.ndarray

    def __post_init__(self) -> None:
        arrays = (self.standardiser.mean, self.standardiser.gain, self.coefficients[:-1])
        if any(array.shape != (len(self.columns),) for array in arrays):
            raise ValueError(f"its weights do not match its {len(self.columns)} columns")

    def _score_windows(self, features: np.ndarray) -> np.ndarray:
        scores = np.empty(len(features), np.float32)
        for start in range(0, len(features), _BLOCK_ROWS):
            terms = self.standardiser(features[start : start + _BLOCK_ROWS])
            terms *= self.coefficients[:-1]
            # Summed row by row: a matrix product would round differently with the size of the batch.
            scores[start : start + _BLOCK_ROWS] = terms.sum(axis=1) + self.coefficients[-1]
        return scores

    def to_tensors(self) -> Tensors:
        return {"mean": self.standardiser.mean, "gain": self.standardiser.gain, "coefficients": self.coefficients}

    @classmethod
    def from_tensors(cls, tensors: Tensors, **fields: Any) -> Self:
        standardiser = Standardiser(tensors["mean"], tensors["gain"])
        return cls(standardiser=standardiser, coefficients=tensors["coefficients"], **fields)
