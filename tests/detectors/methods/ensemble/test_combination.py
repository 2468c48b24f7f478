import numpy as np
import pytest

from tda.detectors.methods.ensemble.combination import (
    MIN_LOG_ODDS,
    combine_views,
    compute_balanced_weights,
    make_linear_view,
)
from tda.detectors.methods.experts.detector import pool_log_odds


def apply_view(view, features):
    return view.network(view.standardiser(features.astype(np.float32), np.full(len(features), 100)))


def test_linear_view_is_exact_within_its_range():
    random = np.random.default_rng(0)
    weights, bias, features = random.normal(size=(3, 2)), random.normal(size=2), random.uniform(-50, 50, (20, 3))
    view = make_linear_view("abc", weights, bias, max_value=50)
    assert apply_view(view, features) == pytest.approx(features @ weights + bias, abs=1e-3)


def test_balanced_weights_boost_rare_family():
    classes = np.repeat([0, 1, 3], [50, 90, 10])
    assert np.bincount(classes, compute_balanced_weights(classes)) == pytest.approx(
        [75, 75 * 0.9 / 1.1, 0, 75 * 0.2 / 1.1]
    )


def test_expert_weights_favour_signal_that_detects_its_family():
    random = np.random.default_rng(0)
    classes = np.repeat([0, 1, 2], [1000, 500, 500])
    log_odds = random.normal(size=(2000, 2, 2))
    log_odds[classes == 1, 0, 0] += 5
    log_odds[classes == 2, 1, 1] += 5
    identity = make_linear_view("ab", np.eye(2), np.zeros(2), max_value=1000)
    views = combine_views([identity, identity], log_odds, classes, penalties=[0.001, 0.001])

    def score_windows(inputs):
        return pool_log_odds(sum(apply_view(view, inputs[..., index]) for index, view in enumerate(views)))

    assert np.mean((score_windows(log_odds) > 0) == (classes > 0)) > 0.97
    gains = np.array([np.diag(view.network.output_weight)[:2] for view in views])
    assert np.diag(gains).min() > 5 * np.diag(gains[::-1]).max()
    assert score_windows(np.full((1, 2, 2), -100)) == pytest.approx([MIN_LOG_ODDS], abs=1e-3)
