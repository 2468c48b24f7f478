"""Quantiles of a detector's features in human windows, by window length."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from tda.detectors.tensors import Tensors

if TYPE_CHECKING:
    from tda.detectors.data.examples import LabelledWindows

COVERAGE = 0.9
_KNOT_COUNT = 8
_MIN_WINDOW_COUNT, _MAX_WINDOW_COUNT = 60, 600  # per knot


@dataclass(frozen=True, eq=False)
class HumanRanges:
    """`quantiles` is float32 [knots, 3, columns]: lower bound, median and upper bound, at the lengths `knots`.

    The bounds enclose the fraction `COVERAGE` of the human windows.
    """

    knots: np.ndarray
    quantiles: np.ndarray

    @classmethod
    def from_examples(cls, examples: LabelledWindows, columns: Sequence[str]) -> Self:
        """Compute each knot from the human windows nearest in length.

        Their order, by hash, breaks ties without bias.
        """
        human = examples.select_windows(~examples.machine)
        window_count = np.clip(len(human) // (2 * _KNOT_COUNT), _MIN_WINDOW_COUNT, _MAX_WINDOW_COUNT)
        targets = np.linspace(human.tokens.min(), human.tokens.max(), _KNOT_COUNT)
        nearest = np.argsort(np.abs(human.tokens - targets[:, None]), axis=1, kind="stable")[:, :window_count]
        knots, unique_indices = np.unique(human.tokens[nearest].mean(axis=1).astype(np.float32), return_index=True)
        used_indices = np.unique(nearest)
        values = np.vstack([block for _, block in human.select_windows(used_indices).iter_blocks(columns)])
        last = nearest.shape[1] - 1
        tail = int((1 - COVERAGE) / 2 * last)
        indices_by_knot = np.searchsorted(used_indices, nearest[unique_indices])
        return cls(
            knots,
            np.stack([np.sort(values[indices], axis=0)[[tail, last // 2, last - tail]] for indices in indices_by_knot]),
        )

    def to_tensors(self) -> Tensors:
        return {"knots": self.knots, "quantiles": self.quantiles}

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Self:
        return cls(tensors["knots"], tensors["quantiles"])

    def interpolate_quantiles(self, tokens: int) -> np.ndarray:
        """Return float32 [3, columns] at the length `tokens`: linear between the knots, and constant beyond them."""
        knot_weights = [np.interp(tokens, self.knots, basis) for basis in np.eye(len(self.knots))]
        return np.tensordot(knot_weights, self.quantiles, 1).astype(np.float32)

    def clip_length(self, tokens: int) -> int:
        """Return `tokens` clipped to the range of the knots: the length that `interpolate_quantiles` describes."""
        return round(float(np.clip(tokens, self.knots[0], self.knots[-1])))
