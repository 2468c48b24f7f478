import numpy as np
import pytest

from tda.report.scan.drift import _compute_lower_bound, _overestimate_lower_bound, find_drift
from tda.workflows.scan.score_index import ScoreHistogram
from tests.support.datasets.synthetic_scans import make_calibration


def compute_drift(calibration, *score_arrays, repeats=1):
    return find_drift(
        ScoreHistogram(ScoreHistogram.from_scores(np.concatenate(score_arrays)).counts * repeats), calibration
    )


@pytest.mark.parametrize("text_count", [100, 5000])
@pytest.mark.parametrize("machine_mean", [-4, 1, 8])
def test_machine_minority_in_any_domain_is_not_drift(text_count, machine_mean):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        calibration = make_calibration(news=rng.normal(-2, 1, text_count), health=rng.normal(0, 1, text_count))
        for mean in (-2, 0):
            score_arrays = rng.normal(mean, 1, 11_000), rng.normal(machine_mean, 1, 9_000)
            assert compute_drift(calibration, *score_arrays) is None


def test_small_shift_is_not_drift_with_billion_rows():
    rng = np.random.default_rng(0)
    calibration = make_calibration(news=rng.normal(0, 1, 20_000))
    assert compute_drift(calibration, rng.normal(0.15, 1.05, 100_000), repeats=10_000) is None


@pytest.mark.parametrize("shift", [-1, 1])
def test_shift_is_drift_with_enough_rows(shift):
    rng = np.random.default_rng(0)
    calibration = make_calibration(news=rng.normal(0, 1, 1000))
    scores = rng.normal(shift, 1, 5000)
    assert compute_drift(calibration, scores).higher == (shift > 0)
    assert compute_drift(calibration, scores[:10]) is None
    assert compute_drift(calibration, scores[:0]) is None


def test_max_similar_fraction_bounds_true_fraction():
    rng = np.random.default_rng(0)
    calibration = make_calibration(news=rng.normal(0, 1, 5000))
    assert (
        0.2 < compute_drift(calibration, rng.normal(0, 1, 20_000), rng.normal(9, 1, 80_000)).max_similar_fraction < 0.22
    )


def test_screening_bound_is_never_below_the_exact_bound():
    for total in (0, 1, 2, 7, 100, 20_000):
        counts = np.arange(total + 1)
        assert (_overestimate_lower_bound(counts, total) >= _compute_lower_bound(counts, total) - 1e-12).all()
