"""Estimate the fraction of machine text in a corpus from the histogram of its scores.

The histogram is modelled as (1 - f) * human + f * machine. The two distributions vary between sources, so each is drawn
from a prior: a random mixture of reference sources, randomly shifted and scaled. The estimate is the posterior of f.
Scores are used rather than p-values, which tie above the top calibration score, where most machine text lies.

Constants are in standard units: the reference human median is 0, and its 90th percentile is a standard normal's. They
were selected by leave-one-source-out tests on the left-out sources of the shipped detectors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

from tda.detectors.calibration import Calibration

_STANDARD_EDGES = np.array([0.25, 1, 2, 3.2, 5.5])
BIN_COUNT = len(_STANDARD_EDGES) + 1
_ALPHA = 0.05
# A histogram counts as at most this many rows, because the references are finite and no draw matches a corpus exactly.
_MAX_EFFECTIVE_ROWS = 500
_MAX_DEVIANCE = 12.8  # the 97.5th percentile of chi-squared with BIN_COUNT - 1 degrees of freedom
_MIN_REFERENCE_AUROC = 0.9  # a harder machine source cannot be distinguished from a shifted human source
_MIN_DRAW_COUNT, _MAX_DRAW_COUNT = 128, 2048
_MIN_BIN_PROBABILITY = 1e-5
_MAX_BATCH_CELLS = 1 << 20
_QUANTILE_LEVELS = (np.arange(200) + 0.5) / 200
_CDF_GRID = np.linspace(-8, 24, 321)

# The grid of f is finest near 0 and 1. Its two ends are point masses, so that an interval can include them.
_FRACTIONS = np.sin(np.linspace(0, np.pi / 2, 49)) ** 2
_FRACTION_PRIOR = np.array([5, *np.ones(len(_FRACTIONS) - 2), 5])
_FRACTION_EDGES = np.array([0, 0, *(_FRACTIONS[1:-2] + _FRACTIONS[2:-1]) / 2, 1, 1])


class SourceVariation(NamedTuple):
    """How a corpus may differ from the references. `shift` and `log_scale` are normal: (mean, standard deviation)."""

    shift: tuple[float, float]
    log_scale: tuple[float, float]
    bandwidth: float


_HUMAN_VARIATION = SourceVariation(shift=(0, 0.3), log_scale=(0.1, 0.3), bandwidth=0.3)
_WIDE_HUMAN_VARIATION = SourceVariation(shift=(0, 0.8), log_scale=(0, 0.35), bandwidth=0.3)
# The mean shift is positive because the references are scored by an earlier, weaker round of training.
_MACHINE_VARIATION = SourceVariation(shift=(1, 1), log_scale=(0, 0.2), bandwidth=0.6)
_ASSUMED_MACHINE_VARIATION = SourceVariation(shift=(0, 0), log_scale=(0.15, 0.25), bandwidth=0.6)
_ASSUMED_MACHINE_MEANS = (1.5, 2.5, 4, 7)


class PrevalenceEstimate(NamedTuple):
    """The posterior median and 95% interval of the machine fraction.

    `adjusted_low` is a lower bound that holds for all histograms of one call together (Bonferroni). If
    `fits_references` is false, no mixture of the references explains the histogram, and the interval was widened.
    """

    point: float
    low: float
    high: float
    adjusted_low: float
    fits_references: bool


@dataclass(frozen=True, eq=False)
class PrevalenceEstimator:
    """`human` and `machine` have the scores of each reference source. Without `machine`, distributions are assumed."""

    human: Sequence[np.ndarray]
    machine: Sequence[np.ndarray]

    @classmethod
    def from_calibration(cls, calibration: Calibration) -> Self:
        """Use the reference sources of `calibration`. If it has no human ones, use its own texts."""
        human = calibration.human_sources.values() or (reference.scores for reference in calibration.references)
        return cls(list(human), list(calibration.machine_sources.values()))

    @cached_property
    def edges(self) -> np.ndarray:
        """The `BIN_COUNT` - 1 scores that separate the bins."""
        median, unit = self._standard_units
        return median + unit * _STANDARD_EDGES

    @property
    def has_machine_references(self) -> bool:
        return bool(self._detectable_machine_sources)

    def to_bins(self, scores: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges, scores)

    def build_histogram(self, scores: np.ndarray) -> np.ndarray:
        """Return int64 [BIN_COUNT] from `scores` without NaN."""
        return np.bincount(self.to_bins(scores), minlength=BIN_COUNT)

    def estimate_fractions(self, histograms: np.ndarray) -> list[PrevalenceEstimate | None]:
        """Return an estimate for each row of [groups, BIN_COUNT] `histograms`, or None if the row is all zeros."""
        distinct, inverse = np.unique(histograms, axis=0, return_inverse=True)
        levels = np.array([0.5, _ALPHA / 2, 1 - _ALPHA / 2, _ALPHA / 2 / max(int(histograms.any(axis=1).sum()), 1)])
        quantiles, deviances = _compute_posterior_quantiles(distinct, self._log_probabilities, levels)
        is_misfit = deviances > _MAX_DEVIANCE
        if is_misfit.any():
            wide, _ = _compute_posterior_quantiles(distinct[is_misfit], self._wide_log_probabilities, levels)
            both = np.stack([quantiles[is_misfit], wide])
            quantiles[is_misfit] = np.stack([wide[:, 0], both.min(0)[:, 1], both.max(0)[:, 2], both.min(0)[:, 3]], 1)
        estimates = [
            PrevalenceEstimate._make((*values, not misfit)) if has_rows else None
            for values, misfit, has_rows in zip(
                quantiles.round(5).tolist(), is_misfit.tolist(), distinct.any(axis=1).tolist(), strict=True
            )
        ]
        return [estimates[index] for index in inverse.tolist()]

    def estimate_fraction(self, histogram: np.ndarray) -> PrevalenceEstimate | None:
        return self.estimate_fractions(histogram[None])[0]

    @cached_property
    def _human_quantiles(self) -> np.ndarray:
        return np.stack(list(map(_compute_quantiles, self.human)))

    @cached_property
    def _standard_units(self) -> tuple[float, float]:
        median, upper = np.quantile(self._human_quantiles, [0.5, 0.9])
        return median, max((upper - median) / NormalDist().inv_cdf(0.9), 1e-6)

    def _standardize_scores(self, scores: np.ndarray) -> np.ndarray:
        median, unit = self._standard_units
        return (scores - median) / unit

    @cached_property
    def _detectable_machine_sources(self) -> list[np.ndarray]:
        human = np.sort(self._human_quantiles, axis=None)
        return [
            self._standardize_scores(quantiles)
            for quantiles in map(_compute_quantiles, self.machine)
            if np.searchsorted(human, quantiles).mean() >= _MIN_REFERENCE_AUROC * len(human)
        ]

    @cached_property
    def _log_probabilities(self) -> np.ndarray:
        return self._draw_mixtures(_HUMAN_VARIATION, self._detectable_machine_sources)

    @cached_property
    def _wide_log_probabilities(self) -> np.ndarray:
        return self._draw_mixtures(_WIDE_HUMAN_VARIATION, [])

    def _draw_mixtures(self, human_variation: SourceVariation, machine_sources: list[np.ndarray]) -> np.ndarray:
        """Return float32 [BIN_COUNT, fractions, draws]: each bin's log-probability under each mixture.

        If `machine_sources` is empty, use the assumed ones.
        """
        rng = np.random.default_rng(0)
        human = _draw_distributions(list(self._standardize_scores(self._human_quantiles)), human_variation, rng)
        machine_variation = _MACHINE_VARIATION if machine_sources else _ASSUMED_MACHINE_VARIATION
        machine = _draw_distributions(machine_sources or _make_assumed_sources(), machine_variation, rng)
        mixtures = human[:, None] + _FRACTIONS[:, None] * (machine - human)[:, None]
        return np.log(np.maximum(mixtures, _MIN_BIN_PROBABILITY)).astype(np.float32)


def _compute_quantiles(scores: np.ndarray) -> np.ndarray:
    return np.quantile(np.nan_to_num(scores), _QUANTILE_LEVELS, method="inverted_cdf").astype(np.float64)


def _make_assumed_sources() -> list[np.ndarray]:
    """Return the quantiles of normal machine sources, from barely detectable to fully separated."""
    deviates = np.array(list(map(NormalDist().inv_cdf, _QUANTILE_LEVELS)))
    return [mean + max(1, 0.4 * mean) * deviates for mean in _ASSUMED_MACHINE_MEANS]


def _draw_distributions(sources: list[np.ndarray], variation: SourceVariation, rng: np.random.Generator) -> np.ndarray:
    """Return [BIN_COUNT, draws]: the bin probabilities of random mixtures of `sources`, shifted and scaled."""
    # The total concentration is bounded, or a mixture of many sources would always be near their mean.
    weights = rng.dirichlet(np.full(len(sources), min(0.5, 3.5 / len(sources))), _MAX_DRAW_COUNT)
    shifts = rng.normal(*variation.shift, _MAX_DRAW_COUNT)
    scales = rng.lognormal(*variation.log_scale, _MAX_DRAW_COUNT)
    edges = (_STANDARD_EDGES[:, None] - shifts) / scales
    cumulative = np.zeros_like(edges)
    for scores, weight in zip(sources, weights.T, strict=True):
        # The kernel is the logistic distribution whose standard deviation is the bandwidth.
        smoothed_cdf = (1 + np.tanh(0.9 * (_CDF_GRID[:, None] - scores) / variation.bandwidth)).mean(axis=1) / 2
        cumulative += weight * np.interp(edges, _CDF_GRID, smoothed_cdf)
    return np.diff(cumulative, axis=0, prepend=0, append=1)


def _compute_posterior_quantiles(
    histograms: np.ndarray, log_probabilities: np.ndarray, levels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the [groups, levels] quantiles of the machine fraction, and the deviance of each group's best mixture."""
    row_counts = np.maximum(histograms.sum(axis=1, keepdims=True), 1)
    effective_counts = histograms / (1 + row_counts / _MAX_EFFECTIVE_ROWS)
    saturated = (effective_counts * np.log(np.maximum(histograms, 1) / row_counts)).sum(axis=1)
    # A small group has a broad likelihood, so fewer draws suffice. The total cost is then at most linear in the rows.
    draw_counts = np.clip(2 ** np.ceil(np.log2(row_counts[:, 0])), _MIN_DRAW_COUNT, _MAX_DRAW_COUNT).astype(int)
    posterior, deviances = np.empty((len(histograms), len(_FRACTIONS))), np.empty(len(histograms))
    for draw_count in np.unique(draw_counts):
        mixtures = log_probabilities[:, :, :draw_count].reshape(BIN_COUNT, -1)
        indices, batch_size = np.flatnonzero(draw_counts == draw_count), _MAX_BATCH_CELLS // mixtures.shape[1]
        for batch in np.split(indices, range(batch_size, len(indices), batch_size)):
            log_likelihoods = effective_counts[batch].astype(np.float32) @ mixtures
            maxima = log_likelihoods.max(axis=1)
            deviances[batch] = 2 * (saturated[batch] - maxima)
            log_likelihoods -= maxima[:, None]
            # Quasi-likelihood: a histogram that no mixture explains is weaker evidence for the nearest one.
            log_likelihoods /= np.maximum(deviances[batch, None] / _MAX_DEVIANCE, 1).astype(np.float32)
            np.maximum(log_likelihoods, -60, out=log_likelihoods)  # subnormal results would slow exp down
            likelihoods = np.exp(log_likelihoods, out=log_likelihoods).reshape(len(batch), -1, draw_count)
            posterior[batch] = likelihoods.sum(axis=2) * _FRACTION_PRIOR
    return _interpolate_quantiles(posterior / posterior.sum(axis=1, keepdims=True), levels), deviances


def _interpolate_quantiles(posterior: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return [groups, levels] from [groups, fractions] `posterior`, whose mass is uniform within each grid cell."""
    cumulative, rows = np.cumsum(posterior, axis=1), np.arange(len(posterior))[:, None]
    cells = (cumulative[:, None, :-1] < levels[:, None]).sum(axis=2)
    offsets = 1 - (cumulative[rows, cells] - levels) / posterior[rows, cells]
    return _FRACTION_EDGES[cells] + np.diff(_FRACTION_EDGES)[cells] * offsets.clip(0, 1)
