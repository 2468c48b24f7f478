import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from tda.detectors.calibration import LeftOutSource
from tda.detectors.file import load_detector, save_detector
from tda.detectors.prevalence import BIN_COUNT, PrevalenceEstimator
from tests.support.datasets.synthetic_scans import make_calibrated_detector, make_calibration


def draw_scores(mean, deviation=1.0, count=2000, seed=0):
    return np.random.default_rng(seed).normal(mean, deviation, count).astype(np.float32)


HUMAN = [draw_scores(mean, seed=seed) for seed, mean in enumerate((-0.3, 0, 0.3))]
MACHINE = [draw_scores(mean, 2, seed=seed) for seed, mean in enumerate((3, 4.5, 7))]
ESTIMATOR = PrevalenceEstimator(HUMAN, MACHINE)


def build_mixture_histogram(fraction, estimator=ESTIMATOR, human_mean=0.15, machine_mean=5.5, count=2000):
    machine_count = round(fraction * count)
    human = draw_scores(human_mean, count=count - machine_count, seed=7)
    return estimator.build_histogram(np.append(human, draw_scores(machine_mean, 2, machine_count, seed=8)))


@pytest.mark.parametrize("fraction", [0, 0.05, 0.2, 0.5, 1])
@pytest.mark.parametrize(("human_mean", "machine_mean"), [(0.15, 5.5), (-0.5, 9), (0.4, 6)])
def test_estimate_is_accurate_for_sources_outside_the_references(fraction, human_mean, machine_mean):
    estimate = ESTIMATOR.estimate_fraction(build_mixture_histogram(fraction, ESTIMATOR, human_mean, machine_mean))
    assert estimate.low <= fraction <= estimate.high < estimate.low + 0.16
    assert estimate.point == pytest.approx(fraction, abs=0.03)
    assert estimate.fits_references


def test_estimate_includes_machine_text_below_the_threshold():
    machine = draw_scores(3, 2, seed=9)
    assert np.mean(machine > np.quantile(HUMAN, 0.99)) < 0.65
    estimate = ESTIMATOR.estimate_fraction(ESTIMATOR.build_histogram(np.append(HUMAN[1], machine)))
    assert estimate.point == pytest.approx(0.5, abs=0.07)


def test_interval_narrows_with_rows_but_keeps_source_variation():
    histogram = build_mixture_histogram(0.2, count=100)
    small, large, huge = (
        estimate.high - estimate.low
        for estimate in ESTIMATOR.estimate_fractions(histogram * np.array([[1], [100], [10**9]]))
    )
    assert small > 1.5 * large
    assert huge == pytest.approx(large, rel=0.1)
    assert huge > 0.05


def test_misfit_is_reported_and_widens_interval():
    scores = np.append(draw_scores(1.6, 0.6, 1600), draw_scores(7, 1, 400))
    fit, misfit = ESTIMATOR.estimate_fractions(
        np.stack([build_mixture_histogram(0.2), ESTIMATOR.build_histogram(scores)])
    )
    assert (fit.fits_references, misfit.fits_references) == (True, False)
    assert misfit.high - misfit.low > 1.5 * (fit.high - fit.low)
    assert misfit.low <= 0.2 <= misfit.high


@pytest.mark.parametrize("scale", [0.05, 1, 30])
@pytest.mark.parametrize("fraction", [0, 0.3])
@pytest.mark.parametrize("machine_mean", [2.5, 8])
def test_calibration_without_reference_sources_gives_covering_interval(scale, fraction, machine_mean):
    estimator = PrevalenceEstimator.from_calibration(make_calibration(news=scale * HUMAN[1][:300]))
    machine_count = round(2000 * fraction)
    scores = np.append(draw_scores(0, 1, 2000 - machine_count, 7), draw_scores(machine_mean, 1.3, machine_count, 8))
    estimate = estimator.estimate_fraction(estimator.build_histogram(scale * scores))
    assert not estimator.has_machine_references
    assert estimate.low <= fraction <= estimate.high < estimate.low + 0.4


def test_undetectable_machine_source_is_not_a_reference():
    histogram = build_mixture_histogram(0.2)
    estimator = PrevalenceEstimator(HUMAN, [*MACHINE, draw_scores(0.5)])
    assert estimator.estimate_fraction(histogram) == ESTIMATOR.estimate_fraction(histogram)


def test_estimate_does_not_depend_on_other_groups_except_for_adjusted_bound():
    single_row, empty = np.eye(BIN_COUNT, dtype=int)[-1], np.zeros(BIN_COUNT, int)
    alone = ESTIMATOR.estimate_fraction(single_row)
    first, *_, last = ESTIMATOR.estimate_fractions(np.stack([*[single_row] * 10_000, empty]))
    assert first[:3] == pytest.approx(alone[:3], abs=1e-4)
    assert first.adjusted_low == 0 < alone.adjusted_low == alone.low
    assert last is None


def test_reference_sources_are_stored_and_optional(tmp_path):
    detector = make_calibrated_detector()
    assert set(detector.calibration.to_json()) <= {"edges", "references", "usual_tokens"}
    calibration = replace(
        detector.calibration, human_sources={"z": HUMAN[0], "a": HUMAN[1]}, machine_sources={"m": MACHINE[0]}
    )
    save_detector(replace(detector, calibration=calibration), tmp_path)
    loaded = load_detector(tmp_path).calibration
    assert loaded.hash == calibration.hash != detector.calibration.hash
    estimator = PrevalenceEstimator.from_calibration(loaded)
    assert np.array_equal(estimator.human, HUMAN[:2])
    assert np.array_equal(estimator.machine, MACHINE[:1])


def test_flagged_ranges_span_left_out_sources():
    calibration = make_calibration(news=HUMAN[0])
    assert calibration.get_flagged_ranges(0.01) is None
    sources = (
        LeftOutSource("a", np.float32([0.001, 0.5, 0.6, 0.7]), np.float32([0.001, 0.5])),
        LeftOutSource("b", np.float32([0.5]), np.float32([])),
    )
    assert replace(calibration, left_out=sources).get_flagged_ranges(0.01) == ((0, 0.25), (0.5, 0.5))


def test_summary_estimate_imports_no_scipy():
    code = "import sys, tda.workflows.scan.estimate; sys.exit('scipy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
