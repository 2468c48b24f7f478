"""Metrics of several raters' verdicts on the same texts."""

import numpy as np

from tda.evaluation.metrics import ClassificationMetrics, ConfusionMatrix, IntervalEstimate, compute_wilson_interval

_RESAMPLES = 2000
# The weights of the cells of a `Confusion` in each metric's numerator and denominator.
METRIC_WEIGHTS = {
    "accuracy": ((1, 0, 1, 0), (1, 1, 1, 1)),
    "precision": ((1, 0, 0, 0), (1, 1, 0, 0)),
    "recall": ((1, 0, 0, 0), (1, 0, 0, 1)),
    "f1": ((2, 0, 0, 0), (2, 1, 0, 1)),
}


def compute_panel_metrics(
    predictions: np.ndarray, mask: np.ndarray, is_machine: np.ndarray, question_indices: np.ndarray
) -> ClassificationMetrics:
    """Return the metrics of `predictions`, bool [raters, texts], where `mask`, which broadcasts to it, is true.

    `question_indices` has each text's zero-based question. Errors are correlated within a rater and within a question,
    so the bootstrap resamples both independently.
    """
    cells = (
        np.array(
            [predictions & is_machine, predictions & ~is_machine, ~predictions & ~is_machine, ~predictions & is_machine]
        )
        & mask
    )
    generator = np.random.default_rng(0)
    rater_weights, question_weights = (
        generator.multinomial(count, np.full(count, 1 / count), _RESAMPLES).astype(np.float64)
        for count in (len(predictions), question_indices.max() + 1)
    )
    resampled = ((rater_weights @ cells) * question_weights[:, question_indices]).sum(axis=2)
    estimates = {
        name: _estimate_metric(cells, resampled, *map(np.array, ratio)) for name, ratio in METRIC_WEIGHTS.items()
    }
    verdicts = cells.sum(axis=(0, 1))
    confusion = ConfusionMatrix(*cells.sum(axis=(1, 2)).tolist())
    return ClassificationMetrics(
        int(verdicts[~is_machine].sum()), int(verdicts[is_machine].sum()), confusion, estimates
    )


def _estimate_metric(
    cells: np.ndarray, resampled: np.ndarray, numerator_weights: np.ndarray, denominator_weights: np.ndarray
) -> IntervalEstimate | None:
    """Return a metric with the union of three intervals, because a bootstrap of a few questions is too narrow.

    The second is Wilson's, as if the verdicts were independent. The third allows for texts on which every rater is
    wrong, or right, at the largest fraction that a sample of this size may have missed.
    """
    trials = cells[denominator_weights > 0].any(axis=0)
    if not trials.any():
        return None
    totals = cells.sum(axis=(1, 2))
    value = float(numerator_weights @ totals / (denominator_weights @ totals))
    defined = resampled[:, denominator_weights @ resampled > 0]
    _, missed_fraction = compute_wilson_interval(0, int(trials.any(axis=0).sum()))
    bounds = np.array(
        [
            np.quantile(numerator_weights @ defined / (denominator_weights @ defined), (0.025, 0.975)),
            compute_wilson_interval(value, int(trials.sum())),
            (value * (1 - missed_fraction), value + (1 - value) * missed_fraction),
        ]
    ).clip(0, 1)
    return IntervalEstimate(value, float(bounds.min()), float(bounds.max()))
