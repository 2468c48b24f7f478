"""Decide which documents are settled by one window. Imports no torch."""

from dataclasses import dataclass

import numpy as np

from tda.text.windows import Windows


@dataclass(frozen=True, eq=False)
class EarlyExit:
    """Skips all but the probe window of a document that is clearly human throughout.

    That takes a probe window with a score below `max_probe_score`, which checks for the generators that n-grams miss,
    and `ngram_scores @ ngram_weights` below `max_ngram_score` in every other window, which finds a machine passage.
    """

    max_probe_score: float
    ngram_weights: np.ndarray
    max_ngram_score: float

    def find_deferred_windows(self, probe_indices: np.ndarray, ngram_scores: np.ndarray) -> np.ndarray:
        """Return bool [windows]: all but the probe window of each document that passes the n-gram check.

        `probe_indices` is the result of `find_probe_indices`, and `ngram_scores` is [windows, generator families].
        """
        is_other = probe_indices != np.arange(len(probe_indices))
        # Summed row by row, because a matrix product's rounding depends on the other rows.
        is_suspect = is_other & ((ngram_scores * self.ngram_weights).sum(axis=1) >= self.max_ngram_score)
        return is_other & ~np.isin(probe_indices, probe_indices[is_suspect])

    def find_skipped_windows(
        self, probe_indices: np.ndarray, is_deferred: np.ndarray, scores: np.ndarray
    ) -> np.ndarray:
        """Return bool [windows]. Only the `scores` of probe windows are read."""
        return is_deferred & (scores[probe_indices] < self.max_probe_score)

    def to_tensors(self) -> dict[str, np.ndarray]:
        limits = np.array([self.max_probe_score, self.max_ngram_score])
        return {"limits": limits, "ngram_weights": self.ngram_weights}

    @classmethod
    def from_tensors(cls, tensors: dict[str, np.ndarray]) -> EarlyExit:
        max_probe_score, max_ngram_score = tensors["limits"].tolist()
        return cls(max_probe_score, tensors["ngram_weights"], max_ngram_score)


def find_probe_indices(windows: Windows) -> np.ndarray:
    """Return int64 [windows]: the index of the probe window of each window's document.

    The probe is the last of the document's longest windows. A base model's text is least human at its end, and a model
    often continues a human opening.
    """
    window_counts = np.diff(windows.offsets)
    order = np.lexsort((windows.tokens, np.repeat(np.arange(len(window_counts)), window_counts)))
    return order[np.repeat(windows.offsets[1:] - 1, window_counts)]
