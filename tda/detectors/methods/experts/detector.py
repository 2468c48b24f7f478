"""The detector of the `default` and `thorough` recipes: one expert for each generator family.

Machine text lies on both sides of human text: chat models are more predictable than people, and high-temperature
sampling less. So each expert gives the log-odds of its own family against human text, and the score is the log-odds of
any family. An expert sums the outputs of a few small networks, called views, each of which reads one feature family.
"""

from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any, ClassVar, Self

import numpy as np

from tda.detectors.detector import Detector
from tda.detectors.tensors import Tensors, add_prefix, select_prefix

MAX_Z_SCORE = 4.0
CONSTANT_VARIANCE = 1e30  # standardises a column that was constant to 0, whatever value it takes later


@dataclass(frozen=True, eq=False)
class LengthStandardiser:
    """Standardises features against windows of the same length, so that a model cannot use length as a shortcut.

    `mean` and `variance` are float32 [knots, columns], at the lengths `knots`, and linear in log-length between them.
    """

    knots: np.ndarray
    mean: np.ndarray
    variance: np.ndarray

    @property
    def is_variable(self) -> np.ndarray:
        return self.variance[0] < CONSTANT_VARIANCE / 2

    def __call__(self, features: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        knot_weights = compute_knot_weights(self.knots, tokens)
        standardised = features - knot_weights @ self.mean
        standardised /= np.sqrt(knot_weights @ self.variance)
        return np.clip(standardised, -MAX_Z_SCORE, MAX_Z_SCORE, out=standardised)


def compute_knot_weights(knots: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Return the float32 [windows, knots] interpolation weights of the lengths `tokens`. Each row sums to 1."""
    log_lengths = np.log(np.maximum(tokens, 1))
    return np.stack([np.interp(log_lengths, np.log(knots), basis) for basis in np.eye(len(knots))], 1).astype(
        np.float32
    )


@dataclass(frozen=True, eq=False)
class ReluNetwork:
    """One hidden ReLU layer. `hidden_weight` is float32 [columns, units], and `output_weight` [units, experts]."""

    hidden_weight: np.ndarray
    hidden_bias: np.ndarray
    output_weight: np.ndarray
    output_bias: np.ndarray

    def __call__(self, standardised: np.ndarray) -> np.ndarray:
        return (
            np.maximum(standardised @ self.hidden_weight + self.hidden_bias, 0) @ self.output_weight + self.output_bias
        )


@dataclass(frozen=True, eq=False)
class ViewModel:
    """A standardiser and the network that reads its output."""

    standardiser: LengthStandardiser
    network: ReluNetwork

    def score_values(self, values: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Return float32 [windows, experts] log-odds from the `values` of this view's own columns."""
        return self.network(self.standardiser(values, tokens))


@dataclass(frozen=True, eq=False)
class FeatureView(ViewModel):
    """A view that reads the detector's columns at `column_indices`."""

    column_indices: np.ndarray

    def __call__(self, features: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        return self.score_values(features.take(self.column_indices, axis=1), tokens)

    def to_tensors(self) -> Tensors:
        return {
            "places": self.column_indices,
            "knots": self.standardiser.knots,
            "mean": self.standardiser.mean,
            "variance": self.standardiser.variance,
            "inner": self.network.hidden_weight,
            "inner_bias": self.network.hidden_bias,
            "outer": self.network.output_weight,
            "outer_bias": self.network.output_bias,
        }

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Self:
        return cls(
            LengthStandardiser(tensors["knots"], tensors["mean"], tensors["variance"]),
            ReluNetwork(tensors["inner"], tensors["inner_bias"], tensors["outer"], tensors["outer_bias"]),
            tensors["places"],
        )


def pool_log_odds(log_odds: np.ndarray) -> np.ndarray:
    """Return the [windows] log-odds of any family from [windows, experts], with all families equally likely."""
    return (np.logaddexp.reduce(log_odds, axis=1) - np.log(log_odds.shape[1])).astype(np.float32)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ExpertsDetector(Detector):
    """Sums the log-odds of `views` and pools the experts. The first column is the window's length."""

    method: ClassVar[str] = "experts"

    views: tuple[FeatureView, ...]

    def __post_init__(self) -> None:
        if not self.views or any(view.column_indices.max() >= len(self.columns) for view in self.views):
            raise ValueError(f"its weights do not match its {len(self.columns)} columns")

    def _score_windows(self, features: np.ndarray) -> np.ndarray:
        return pool_log_odds(np.sum([view(features, features[:, 0]) for view in self.views], axis=0))

    def to_tensors(self) -> Tensors:
        return {
            name: array
            for index, view in enumerate(self.views)
            for name, array in add_prefix(view.to_tensors(), f"{index}.").items()
        }

    @classmethod
    def from_tensors(cls, tensors: Tensors, **base_fields: Any) -> Self:
        indices = takewhile(lambda index: f"{index}.places" in tensors, count())
        views = (FeatureView.from_tensors(select_prefix(tensors, f"{index}.")) for index in indices)
        return cls(views=tuple(views), **base_fields)
