import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn import metrics as reference

from tda.evaluation.metrics import (
    FPR_BY_DETECTION_METRIC,
    MAX_SLICES,
    OTHERS_SLICE,
    compute_metrics,
    compute_point_estimates,
    compute_slice_metrics,
)


def sample_scores(count, seed=0, gap=2.0):
    is_machine = np.arange(count) % 2 == 1
    return np.random.default_rng(seed).normal(size=count) + gap * (is_machine - 0.5), is_machine, np.arange(count)


@settings(max_examples=25)
@given(st.integers(20, 600), st.integers(0, 99), st.integers(0, 3))
def test_values_equal_scikit_learn(count, seed, decimals):
    scores, is_machine, _ = sample_scores(count, seed)
    scores = scores.round(decimals)
    false_positive_rates, true_positive_rates, _ = reference.roc_curve(is_machine, scores, drop_intermediate=False)
    assert compute_point_estimates(scores, is_machine) == pytest.approx(
        {
            "accuracy": reference.accuracy_score(is_machine, scores > 0),
            "precision": reference.precision_score(is_machine, scores > 0),
            "recall": reference.recall_score(is_machine, scores > 0),
            "f1": reference.f1_score(is_machine, scores > 0),
            "mcc": reference.matthews_corrcoef(is_machine, scores > 0),
            "auroc": reference.roc_auc_score(is_machine, scores),
            "false_positive_rate": (scores[~is_machine] > 0).mean(),
            "detection_at_1pct_fpr": true_positive_rates[false_positive_rates <= 0.01].max(),
            "detection_at_5pct_fpr": true_positive_rates[false_positive_rates <= 0.05].max(),
        }
    )


def test_interval_has_binomial_width_despite_duplicates():
    columns = sample_scores(800)
    accuracy = compute_metrics(*columns).estimates["accuracy"]
    width = 2 * 1.96 * np.sqrt(accuracy.value * (1 - accuracy.value) / 800)
    copied = compute_metrics(*(np.repeat(column, 4) for column in columns)).estimates["accuracy"]
    assert [accuracy.high - accuracy.low, copied.high - copied.low] == pytest.approx([width] * 2, rel=0.15)


def test_perfect_small_sample_has_nonzero_interval_width():
    estimates = compute_metrics(*sample_scores(40, gap=100)).estimates
    assert all(estimate.high - estimate.low > 0.08 for estimate in estimates.values())
    assert (estimates["auroc"].value, estimates["auroc"].high, estimates["false_positive_rate"].low) == (1, 1, 0)


@pytest.mark.parametrize(("human_count", "machine_count"), [(1000, 10), (10, 1000)])
def test_interval_uses_denominator_of_its_metric(human_count, machine_count):
    is_machine = np.repeat([False, True], [human_count, machine_count])
    estimates = compute_metrics(is_machine - 0.5, is_machine, np.arange(len(is_machine))).estimates
    trials = {
        "false_positive_rate": human_count,
        "recall": machine_count,
        "precision": machine_count,
        "accuracy": 1010,
        "auroc": 10,
    }
    widths = {name: estimates[name].high - estimates[name].low for name in trials}
    assert widths == pytest.approx({name: 1.96**2 / (count + 1.96**2) for name, count in trials.items()})


@pytest.mark.extended
@pytest.mark.parametrize(("human_count", "copies"), [(30, 1), (100, 1), (400, 1), (30, 10)])
def test_detection_intervals_cover_true_rate_with_few_human_texts(human_count, copies):
    generator = np.random.default_rng(0)
    is_machine = np.repeat([False, True], [human_count, 60])
    coverage_counts = dict.fromkeys(FPR_BY_DETECTION_METRIC, 0)
    for _ in range(100):
        columns = generator.normal(2.5 * is_machine), is_machine, np.arange(len(is_machine))
        estimates = compute_metrics(*(np.repeat(column, copies) for column in columns)).estimates
        for name, rate in FPR_BY_DETECTION_METRIC.items():
            coverage_counts[name] += estimates[name].low <= norm.sf(norm.isf(rate) - 2.5) <= estimates[name].high
    assert min(coverage_counts.values()) >= 93


def test_many_texts_give_a_narrow_detection_interval():
    detection = compute_metrics(*sample_scores(10_000)).estimates["detection_at_1pct_fpr"]
    assert detection.high - detection.low < 0.11


def test_undefined_metrics_of_one_class_are_null():
    result = compute_metrics(np.array([-1.0, -2, 3, -4]), np.zeros(4, bool), np.arange(4))
    parsed = json.loads(json.dumps(result.to_json(), allow_nan=False))
    assert (parsed["accuracy"], parsed["false_positive_rate"]) == (0.75, 0.25)
    assert {parsed[name] for name in ("auroc", "precision", "recall", "f1", "mcc", "detection_at_1pct_fpr")} == {None}
    assert list(parsed["confusion_matrix"].values()) == [0, 1, 3, 0]


def test_slices_share_rows_and_are_capped():
    scores, is_machine, clusters = sample_scores(4 * (MAX_SLICES + 5))
    names = np.array([f"model{row // 4}" if is_machine[row] else "human" for row in clusters], object)
    slices = compute_slice_metrics(scores, is_machine, clusters, names, ~is_machine)
    assert len(slices) == MAX_SLICES + 1
    assert {metrics.human for metrics in slices.values()} == {(~is_machine).sum()}
    assert (slices["model0"].machine, slices[OTHERS_SLICE].machine) == (2, 10)
    assert compute_slice_metrics(scores, is_machine, clusters, np.full(len(scores), "", object), ~is_machine) == {}
