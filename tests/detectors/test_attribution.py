from dataclasses import replace

import numpy as np
import pytest

from tda.detectors.attribution import compute_attribution, compute_head_weights
from tda.detectors.file import SHIPPED_NAMES, load_detector, save_detector
from tda.detectors.methods.experts.detector import MAX_Z_SCORE
from tda.detectors.training import train
from tda.encoder.settings import LENGTH_COLUMN
from tests.support.datasets.synthetic_features import (
    COLUMN_NAMES,
    EXTRACTION,
    make_detector,
    make_rows,
    write_extraction,
)

TOKENS = np.array([128, 77, 33, 18])


def sample_features(detector, max_distance):
    """Return features within `max_distance` human ranges of the human medians, and those medians."""
    low, median, high = np.stack([detector.human_ranges.interpolate_quantiles(count) for count in TOKENS], axis=1)
    draws = np.random.default_rng(0).uniform(-max_distance, max_distance, median.shape)
    features = (median + draws * np.where(draws > 0, high - median, median - low)).astype("f4")
    features[:, 0] = median[:, 0] = TOKENS
    return features, median


@pytest.mark.parametrize("name", SHIPPED_NAMES)
@pytest.mark.parametrize("has_ranges", [True, False])
def test_contributions_sum_to_score_for_outliers(name, has_ranges):
    detector = load_detector(name)
    features, _ = sample_features(detector, max_distance=50)
    attribution = compute_attribution(
        detector if has_ranges else replace(detector, human_ranges=None), features, TOKENS
    )
    total = attribution.baseline + attribution.length + attribution.features.sum(axis=1)
    assert total == pytest.approx(detector.score_windows(features), abs=1e-4)
    assert attribution.length[0] == pytest.approx(0, abs=1e-5)


def test_contribution_equals_path_integral_of_gradient():
    detector = load_detector()
    features, medians = sample_features(detector, max_distance=1)
    for view in detector.views:  # the path is straight in these units only where nothing is clipped
        endpoints = view.standardiser(np.stack([features[1], medians[1]])[:, view.column_indices], TOKENS[[1, 1]])
        clipped = view.column_indices[np.abs(endpoints).max(axis=0) == MAX_Z_SCORE]
        features[1, clipped] = medians[1, clipped]
    attribution = compute_attribution(detector, features, TOKENS)
    step = features[1] - medians[1]
    path = medians[1] + np.linspace(0.002, 0.998, 250, dtype="f4")[:, None] * step
    for substring in (".hidden", "L3H0.", ".to_"):
        column_mask = np.array([substring in name for name in detector.columns])
        forward_scores, backward_scores = (
            detector.score_windows(path + epsilon * step * column_mask) for epsilon in (0.01, -0.01)
        )
        assert attribution.features[1, column_mask].sum() == pytest.approx(
            (forward_scores - backward_scores).mean() / 0.02, abs=3e-4
        )
    assert not compute_attribution(detector, medians, TOKENS).features.any()


def test_linear_contribution_is_coefficient_times_z_score():
    detector = make_detector(COLUMN_NAMES[:2])
    features = detector.standardiser.mean + np.float32([[2, -100]]) / detector.standardiser.gain
    attribution = compute_attribution(detector, features, TOKENS[:1])
    assert attribution.baseline == detector.coefficients[-1]
    assert attribution.features[0] == pytest.approx(detector.coefficients[:2] * [2, -6], rel=1e-5)


def test_head_weights_are_fractions_over_used_heads():
    extraction = replace(EXTRACTION, encoder=replace(EXTRACTION.encoder, layers=2, heads=2))
    columns = ["L0H1.h0_sum", "L1H0.h0_sum", "L1H0.to_self", "L1.hidden0"]
    detector = make_detector(columns, extraction=extraction, coefficients=np.float32([1, -2, 1, 9, 9]))
    assert compute_head_weights(detector).tolist() == [[0, 0.25], [0.75, 0]]
    assert compute_head_weights(make_detector(["L0.hidden0"])) is None
    thorough = load_detector("thorough")
    used_heads = {name.split(".")[0] for name in thorough.columns if name != LENGTH_COLUMN and "H" in name}
    assert {f"L{layer}H{head}" for layer, head in np.argwhere(compute_head_weights(thorough))} == used_heads


def test_training_stores_human_ranges_by_length(tmp_path):
    rows = make_rows(1600, shift=3, tokens=lambda index: [(40, 80, 128)[index % 3]])
    for row in rows:
        row["values"] += 10 * row["tokens"][0]
    trained = train([write_extraction(tmp_path / "features", rows)]).detector
    save_detector(trained, tmp_path / "detector")
    detector = load_detector(tmp_path / "detector")
    assert detector.weights_hash == replace(trained, human_ranges=None).weights_hash
    for tokens in (40, 60, 128):
        deviations = (detector.human_ranges.interpolate_quantiles(tokens) - 50 - 10 * tokens) / np.arange(
            1, len(COLUMN_NAMES) + 1
        )
        assert deviations.mean(axis=1) == pytest.approx([-1.645, 0, 1.645], abs=0.15)
    assert [detector.human_ranges.clip_length(tokens) for tokens in (20, 60)] == [40, 60]
    attribution = compute_attribution(detector, rows[0]["values"], np.array([40]))
    total = attribution.baseline + attribution.length + attribution.features.sum()
    assert total == pytest.approx(detector.score_windows(rows[0]["values"]), abs=1e-4)
