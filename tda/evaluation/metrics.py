"""Classification metrics with confidence intervals.

Machine text is the positive class, predicted by a score above 0.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import bdtr

FPR_BY_DETECTION_METRIC = {"detection_at_1pct_fpr": 0.01, "detection_at_5pct_fpr": 0.05}
MAX_SLICES = 50
OTHERS_SLICE = "(others)"
UNNAMED_SLICE = "(none)"

_RESAMPLE_COUNT = 500
_MAX_BATCH_CELLS = 1 << 18
_Z_SQUARED = 1.96**2
_INTERVAL_QUANTILES = (0.025, 0.975)


@dataclass(frozen=True)
class IntervalEstimate:
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class ConfusionMatrix:
    true_positives: int
    false_positives: int
    true_negatives: int
    false_negatives: int

    def to_json(self) -> dict[str, int]:
        return {
            "true_positives": self.true_positives,
            "false_positives": self.false_positives,
            "true_negatives": self.true_negatives,
            "false_negatives": self.false_negatives,
        }


@dataclass(frozen=True)
class ClassificationMetrics:
    """The metrics of `human` + `machine` rows. An undefined estimate, such as the AUROC of one class, is None."""

    human: int
    machine: int
    confusion: ConfusionMatrix
    estimates: dict[str, IntervalEstimate | None]

    def to_json(self) -> dict[str, Any]:
        return {
            **{name: estimate and estimate.value for name, estimate in self.estimates.items()},
            "rows": self.human + self.machine,
            "human": self.human,
            "machine": self.machine,
            "confusion_matrix": self.confusion.to_json(),
            "intervals": {
                name: estimate and [estimate.low, estimate.high] for name, estimate in self.estimates.items()
            },
        }


def compute_point_estimates(scores: np.ndarray, is_machine: np.ndarray) -> dict[str, float]:
    """Return each metric without its interval, or NaN where it is undefined."""
    order = np.argsort(-scores, kind="stable")
    values = _compute_weighted_metrics(scores[order], is_machine[order], np.ones((1, len(scores))))
    return {name: float(value[0]) for name, value in values.items()}


def compute_log_loss(scores: np.ndarray, is_machine: np.ndarray) -> float:
    """Return the mean cross-entropy of the log-odds `scores`."""
    return float(np.logaddexp(0, np.where(is_machine, -scores, scores)).mean())


def compute_metrics(scores: np.ndarray, is_machine: np.ndarray, clusters: np.ndarray) -> ClassificationMetrics:
    """Return all metrics. Intervals come from a bootstrap of whole `clusters`, whose rows have correlated errors."""
    is_predicted_machine = scores > 0
    cells = (
        is_predicted_machine & is_machine,
        is_predicted_machine & ~is_machine,
        ~is_predicted_machine & ~is_machine,
        ~is_predicted_machine & is_machine,
    )
    confusion = ConfusionMatrix(*(int(cell.sum()) for cell in cells))
    resampled = _resample_metrics(scores, is_machine, clusters)
    trials = _count_trials(is_predicted_machine, is_machine, clusters)
    estimates = {
        name: _estimate_interval(name, value, resampled[name], trials[name])
        for name, value in compute_point_estimates(scores, is_machine).items()
    }
    for name, fpr in FPR_BY_DETECTION_METRIC.items():
        if estimate := estimates[name]:
            recall_range = _compute_recall_range(scores, is_machine, fpr, trials["false_positive_rate"])
            estimates[name] = _expand_interval(estimate, *recall_range, trials[name])
    return ClassificationMetrics(int((~is_machine).sum()), int(is_machine.sum()), confusion, estimates)


def compute_slice_metrics(
    scores: np.ndarray, is_machine: np.ndarray, clusters: np.ndarray, names: np.ndarray, is_shared: np.ndarray
) -> dict[str, ClassificationMetrics]:
    """Return metrics for each of `names`, largest slice first. Rows in `is_shared` are added to every slice."""
    unique_values, codes = np.unique(names, return_inverse=True)
    counts = np.bincount(codes[~is_shared], minlength=len(unique_values))
    ranked = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    if not any(unique_values[ranked]):
        return {}
    slices = {str(unique_values[code]) or UNNAMED_SLICE: codes == code for code in ranked[:MAX_SLICES]}
    if len(ranked) > MAX_SLICES:
        slices[OTHERS_SLICE] = np.isin(codes, ranked[MAX_SLICES:])
    return {
        name: compute_metrics(*(column[rows | is_shared] for column in (scores, is_machine, clusters)))
        for name, rows in slices.items()
    }


def _resample_metrics(scores: np.ndarray, is_machine: np.ndarray, clusters: np.ndarray) -> dict[str, np.ndarray]:
    order = np.argsort(-scores, kind="stable")
    unique_values, cluster_indices = np.unique(clusters[order], return_inverse=True)
    generator = np.random.default_rng(0)
    batch_size = max(1, _MAX_BATCH_CELLS // len(scores))
    batches = []
    for start in range(0, _RESAMPLE_COUNT, batch_size):
        draws = generator.poisson(size=(min(batch_size, _RESAMPLE_COUNT - start), len(unique_values))).astype(
            np.float64
        )
        batches.append(_compute_weighted_metrics(scores[order], is_machine[order], draws.take(cluster_indices, axis=1)))
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def _count_trials(is_predicted_machine: np.ndarray, is_machine: np.ndarray, clusters: np.ndarray) -> dict[str, int]:
    """Return the number of clusters in each metric's denominator. AUROC and MCC use the smaller class."""

    def count_clusters(rows: np.ndarray) -> int:
        return len(np.unique(clusters[rows]))

    machine_count, human_count = count_clusters(is_machine), count_clusters(~is_machine)
    return {
        "accuracy": count_clusters(np.ones_like(is_machine)),
        "precision": count_clusters(is_predicted_machine),
        "f1": count_clusters(is_predicted_machine | is_machine),
        "false_positive_rate": human_count,
        **dict.fromkeys(("recall", *FPR_BY_DETECTION_METRIC), machine_count),
        **dict.fromkeys(("auroc", "mcc"), min(machine_count, human_count)),
    }


def _estimate_interval(name: str, value: float, resampled: np.ndarray, trials: int) -> IntervalEstimate | None:
    if np.isnan(value):
        return None
    low, high = np.nanquantile(resampled, _INTERVAL_QUANTILES)
    if high - low < 1e-12:
        # Resampling cannot show errors that the sample lacks.
        _, margin = compute_wilson_interval(0, trials)
        low, high = max(low - margin, -1.0 if name == "mcc" else 0.0), min(high + margin, 1.0)
    return IntervalEstimate(value, float(min(low, value)), float(max(high, value)))


def compute_wilson_interval(proportion: float, trials: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval of a `proportion` observed in `trials` trials."""
    centre = proportion * trials + _Z_SQUARED / 2
    margin = (_Z_SQUARED * (trials * proportion * (1 - proportion) + _Z_SQUARED / 4)) ** 0.5
    return (centre - margin) / (trials + _Z_SQUARED), (centre + margin) / (trials + _Z_SQUARED)


def _compute_recall_range(scores: np.ndarray, is_machine: np.ndarray, fpr: float, trials: int) -> tuple[float, float]:
    """Return the recall at both ends of the 95% interval of the threshold whose true false-positive rate is `fpr`.

    The number of sampled human texts above that threshold is binomial. If 0 is plausible, the threshold may lie
    anywhere above them, which resampling cannot show.
    """
    human_scores = np.sort(scores[~is_machine])[::-1]
    min_rank, max_rank = np.searchsorted(bdtr(np.arange(trials + 1), trials, fpr), _INTERVAL_QUANTILES)
    thresholds = np.concatenate([[np.inf], human_scores, [-np.inf]])
    strict, lenient = (
        thresholds[min(rank * len(human_scores) // trials, len(human_scores) + 1)] for rank in (min_rank, max_rank + 1)
    )
    return float((scores[is_machine] > strict).mean()), float((scores[is_machine] > lenient).mean())


def _expand_interval(estimate: IntervalEstimate, strict: float, lenient: float, trials: int) -> IntervalEstimate:
    """Widen `estimate` by the threshold's and the recall's errors, which are independent and add in quadrature."""
    value = estimate.value
    low = value - np.hypot(value - strict, strict - compute_wilson_interval(strict, trials)[0])
    high = value + np.hypot(lenient - value, compute_wilson_interval(lenient, trials)[1] - lenient)
    return IntervalEstimate(value, float(np.clip(low, 0, estimate.low)), float(np.clip(high, estimate.high, 1)))


def _compute_weighted_metrics(
    descending_scores: np.ndarray, is_machine: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """Return each metric for each row of `weights` [resamples, rows]."""
    last_of_ties = np.flatnonzero(np.append(descending_scores[1:] != descending_scores[:-1], True))
    # The ROC curve in counts, from its origin: the texts of each class that score at least each distinct score.
    true_positives, false_positives = (
        np.pad(np.cumsum(weights * class_mask, axis=1).take(last_of_ties, axis=1), ((0, 0), (1, 0)))
        for class_mask in (is_machine, ~is_machine)
    )
    positives, negatives = true_positives[:, -1], false_positives[:, -1]
    boundary = np.count_nonzero(descending_scores[last_of_ties] > 0)
    tp, fp = true_positives[:, boundary], false_positives[:, boundary]
    tn, fn = negatives - fp, positives - tp
    one_or_nan = np.where(positives * negatives > 0, 1.0, np.nan)
    area = np.einsum("ij,ij->i", np.diff(false_positives, axis=1), true_positives[:, 1:] + true_positives[:, :-1]) / 2
    with np.errstate(invalid="ignore", divide="ignore"):
        values = {
            "accuracy": (tp + tn) / (positives + negatives),
            "auroc": area / (positives * negatives),
            "precision": one_or_nan * tp / (tp + fp),
            "recall": tp / positives,
            "f1": one_or_nan * 2 * tp / (2 * tp + fp + fn),
            "mcc": one_or_nan
            * np.nan_to_num((tp * tn - fp * fn) / np.sqrt((tp + fp) * (tn + fn) * positives * negatives)),
            "false_positive_rate": fp / negatives,
        }
        for name, fpr in FPR_BY_DETECTION_METRIC.items():
            last_allowed = np.count_nonzero(false_positives <= fpr * negatives[:, None] + 1e-9, axis=1) - 1
            values[name] = one_or_nan * true_positives[np.arange(len(true_positives)), last_allowed] / positives
    return values
