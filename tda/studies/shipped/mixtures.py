"""Measure the prevalence estimate on mixtures that are resampled, with replacement, from pools of scored texts."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import product

import numpy as np

from tda.detectors.calibration import Calibration
from tda.detectors.prevalence import PrevalenceEstimator
from tda.studies.shipped.measure import Figures

_Pools = Mapping[str, np.ndarray]
_DOCUMENT_COUNT = 2000
_MACHINE_FRACTIONS = (0, 0.05, 0.2, 0.5)
_REPEAT_COUNT = 5
# Other machine strata are reported one by one: older instruction models, base models and edited texts.
_CHAT_STRATA = (
    *("arena-hard: chat", "cheat: chat", "ghostbuster: chat", "hart: chat"),
    *("lechmazur-2025: machine", "mirage: machine"),
)


def measure_left_out_mixtures(human: _Pools, machine: _Pools) -> Figures:
    """Estimate each pair of strata with references that exclude the sources of both."""

    def build_estimator(*strata: str) -> PrevalenceEstimator:
        excluded_sources = set(map(_get_source, strata))
        human_references, machine_references = (
            [scores for name, scores in pools.items() if _get_source(name) not in excluded_sources]
            for pools in (human, machine)
        )
        return PrevalenceEstimator(human_references, machine_references)

    return _measure_mixtures(human, machine, build_estimator)


def measure_test_mixtures(calibration: Calibration, human: _Pools, machine: _Pools) -> Figures:
    """Estimate each pair of strata as a scan with `calibration` does."""
    estimator = PrevalenceEstimator.from_calibration(calibration)
    return _measure_mixtures(human, machine, lambda *_strata: estimator)


def _measure_mixtures(
    human: _Pools, machine: _Pools, get_estimator: Callable[[str, str], PrevalenceEstimator]
) -> Figures:
    """Return the errors by machine stratum. The chat strata are also pooled, in total and by true fraction."""
    rng, results = np.random.default_rng(0), defaultdict(list)
    for human_name, machine_name in product(human, machine):
        estimator = get_estimator(human_name, machine_name)
        for fraction in _MACHINE_FRACTIONS * _REPEAT_COUNT:
            machine_count = round(fraction * _DOCUMENT_COUNT)
            scores = np.append(
                rng.choice(human[human_name], _DOCUMENT_COUNT - machine_count),
                rng.choice(machine[machine_name], machine_count),
            )
            estimate = estimator.estimate_fraction(estimator.build_histogram(scores))
            assert estimate
            pooled_names = ["chat models", f"chat models at {fraction:.0%}"] if machine_name in _CHAT_STRATA else []
            for name in (machine_name, *pooled_names):
                results[name].append((fraction, estimate.point, estimate.low, estimate.high, estimate.fits_references))
    return {name: _summarize_errors(np.array(results[name])) for name in sorted(results)}


def _summarize_errors(results: np.ndarray) -> Figures:
    fractions, points, lows, highs, fits_references = results.T
    return {
        "mixtures": len(results),
        "mean_error": float(np.abs(points - fractions).mean()),
        "bias": float((points - fractions).mean()),
        "coverage": float(np.mean((lows <= fractions) & (fractions <= highs))),
        "median_width": float(np.median(highs - lows)),
        "misfit_fraction": float(1 - fits_references.mean()),
    }


def _get_source(stratum: str) -> str:
    return stratum.partition(": ")[0]
