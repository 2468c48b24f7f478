"""Test whether most of a corpus can come from the distribution of the calibration texts.

If a fraction h does, in any mix of the calibration's domains and lengths, then every score range holds at least h times
its smallest fraction in any domain. This holds for any remainder, so machine text cannot trigger the notice until it is
the majority. Each range therefore bounds h, and more rows only tighten the bound.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tda.detectors.calibration import Calibration
from tda.workflows.scan.score_index import ScoreHistogram

_MIN_SIMILAR_FRACTION = 0.5
_QUANTILES = np.array([0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95])
# Error probability of each bound. Each of the 18 ranges has one bound for the corpus and one for its rarest domain.
_ALPHA = 0.001


@dataclass(frozen=True)
class ScoreDrift:
    """At most `max_similar_fraction` of the corpus matches the calibration. The rest scores `higher`, or else lower."""

    max_similar_fraction: float
    higher: bool


def build_human_histogram(calibration: Calibration) -> ScoreHistogram:
    return ScoreHistogram.from_scores(np.concatenate([reference.scores for reference in calibration.references]))


def find_drift(corpus: ScoreHistogram, calibration: Calibration) -> ScoreDrift | None:
    """Return the drift of `corpus`, or None if at least half of it can match `calibration`."""
    # Larger bounds find a superset of the drifts. They clear most corpora without SciPy, whose import takes 0.2 s.
    return _find_drift(corpus, calibration, _overestimate_lower_bound) and _find_drift(
        corpus, calibration, _compute_lower_bound
    )


def _find_drift(
    corpus: ScoreHistogram, calibration: Calibration, compute_bound: Callable[[np.ndarray, int], np.ndarray]
) -> ScoreDrift | None:
    cuts = build_human_histogram(calibration).get_quantile_bins(_QUANTILES)
    domains = (ScoreHistogram.from_scores(reference.scores) for reference in calibration.references)
    min_domain_fractions = np.min(
        [compute_bound(_count_tails(domain, cuts), domain.total) for domain in domains], axis=0
    )
    max_corpus_fractions = 1 - compute_bound(corpus.total - _count_tails(corpus, cuts), corpus.total)
    below, above = np.divide(
        max_corpus_fractions,
        min_domain_fractions,
        out=np.ones_like(max_corpus_fractions),
        where=min_domain_fractions > 0,
    ).min(axis=1)
    max_similar_fraction = float(min(below, above))
    return (
        ScoreDrift(max_similar_fraction, higher=bool(below < above))
        if max_similar_fraction < _MIN_SIMILAR_FRACTION
        else None
    )


def _count_tails(scores: ScoreHistogram, cuts: np.ndarray) -> np.ndarray:
    """Return [2, cuts]: the number of scores below each cut, and the number at or above it."""
    below = scores.count_below(cuts)
    return np.stack([below, scores.total - below])


def _compute_lower_bound(counts: np.ndarray, total: int) -> np.ndarray:
    """Return the Clopper-Pearson lower bound of the fraction `counts / total`."""
    from scipy.special import betaincinv

    return np.where(counts > 0, betaincinv(np.maximum(counts, 1), total - counts + 1, _ALPHA), 0)


def _overestimate_lower_bound(counts: np.ndarray, total: int) -> np.ndarray:
    """Return at least `_compute_lower_bound`, which is below the fraction, and largest where `counts` is `total`."""
    return np.minimum(counts / total, _ALPHA ** (1 / total)) if total else np.zeros(counts.shape)
