"""Fit the limits of an early exit on validation windows."""

import numpy as np
from sklearn.linear_model import LogisticRegression

from tda.detectors.calibration import DEFAULT_FPR
from tda.encoder.early_exit import EarlyExit

_PROBE_SCORE_QUANTILE = 0.7  # of human windows
_MISSED_FRACTION = 0.05  # of detected machine windows, which pass the n-gram check
_MIN_WINDOW_COUNT = 200  # of human windows, and of detected machine windows


def fit_early_exit(scores: np.ndarray, ngram_scores: np.ndarray, is_machine: np.ndarray) -> EarlyExit | None:
    """Return the early exit of a detector that gave windows these `scores`, or None if there are too few windows.

    `ngram_scores` is [windows, generator families].
    """
    human_scores = scores[~is_machine]
    if len(human_scores) < _MIN_WINDOW_COUNT:
        return None
    is_detected = is_machine & (scores > np.quantile(human_scores, 1 - DEFAULT_FPR))
    if is_detected.sum() < _MIN_WINDOW_COUNT:
        return None
    mask, scale = is_detected | ~is_machine, ngram_scores.std(axis=0) + 1e-6
    coefficients = LogisticRegression().fit(ngram_scores[mask] / scale, is_detected[mask]).coef_[0]
    weights = (coefficients / scale).astype(np.float32)
    return EarlyExit(
        max_probe_score=float(np.quantile(human_scores, _PROBE_SCORE_QUANTILE)),
        ngram_weights=weights,
        max_ngram_score=float(np.quantile(ngram_scores[is_detected] @ weights, _MISSED_FRACTION)),
    )
