import numpy as np
import pyarrow as pa
import pytest

from tda.detectors.calibration import ALL_DOMAINS, POOLED_DOMAIN, Calibration
from tda.detectors.scores import compute_prefix_scores, compute_verdicts
from tda.errors import UsageError


def fit_calibration(scores, tokens=128, domains=""):
    count = len(scores)
    columns = np.broadcast_to(tokens, count), np.broadcast_to(np.array(domains, object), count)
    return Calibration.fit(np.float32(scores), *columns, np.arange(count, dtype=np.uint64))


def fit_on_prefixes(documents):
    """Fit a calibration on `documents`, each a pair of window token counts and window scores."""
    scores, tokens = zip(
        *(compute_prefix_scores(np.array(entries), np.float32(values)) for entries, values in documents), strict=True
    )
    keys = np.repeat(np.arange(len(documents), dtype=np.uint64), [len(entries) for entries in scores])
    return Calibration.fit(np.concatenate(scores), np.concatenate(tokens), np.full(len(keys), "", object), keys)


def compute_flagged_fraction(calibration, scores, tokens):
    return np.mean(compute_verdicts(pa.array(np.float32(scores)), np.full(len(scores), tokens), calibration, 0.01)[1])


def test_p_value_is_max_of_pooled_and_half_domain_p_value():
    news, essays = np.arange(100.0), np.arange(150.0) + 50
    calibration = fit_calibration([*news, *essays], domains=["news"] * 100 + ["essays"] * 150)
    scores = np.float32([-5, 0, 50.5, 99, 150, 199, 500])
    pooled = [251, 251, 199, 103, 51, 2, 1] / np.float64(251)
    assert calibration.compute_p_values(scores, np.full(7, 128)) == pytest.approx(pooled)

    calibration = fit_calibration([*range(1000), *range(1000, 1100)], domains=["easy"] * 1000 + ["hard"] * 100)
    assert calibration.compute_p_values(np.float32([1090, 2000]), np.full(2, 128)) == pytest.approx(
        [11 / 101 / 2, 1 / 1101]
    )
    calibration.check_fpr(0.001)


def test_stored_calibration_without_tolerances_keeps_the_hardest_domain_rule():
    references = [{"band": 0, "domain": "easy", "texts": 100}, {"band": 0, "domain": "hard", "texts": 100}]
    tensors = {"keys": np.arange(200), "scores0": np.arange(100.0), "scores1": np.arange(100.0) + 100}
    calibration = Calibration.from_stored({"edges": [], "references": references}, tensors)
    assert calibration.compute_p_values(np.float32([190, 500]), np.full(2, 128)) == pytest.approx([11 / 101, 1 / 101])
    assert calibration.to_json() == {"edges": [], "references": references}


def test_tolerances_round_trip():
    calibration = fit_calibration(np.arange(300), domains=np.repeat(["a", "b"], 150))
    stored = Calibration.from_stored(calibration.to_json(), calibration.to_tensors())
    assert [reference.tolerance for reference in stored.references] == [1, 2, 2]


def test_tied_scores_are_rejected():
    with pytest.raises(UsageError, match="the scores tie: 100 human texts have 1 distinct"):
        fit_calibration(np.full(100, -3))


def test_hardest_domain_gets_twice_the_fpr_at_every_length():
    generator = np.random.default_rng(0)
    deviations, shifts = {40: 3, 128: 1, 512: 0.5}, {"easy": 0, "hard": 2}
    cells = [(tokens, domain) for tokens in deviations for domain in shifts]
    scores = np.concatenate([generator.normal(shifts[domain], deviations[tokens], 3000) for tokens, domain in cells])
    calibration = fit_calibration(scores, *(np.repeat(column, 3000) for column in zip(*cells, strict=True)))
    assert calibration.edges == (128, 512)
    for tokens, deviation in deviations.items():
        assert 0.013 < compute_flagged_fraction(calibration, generator.normal(2, deviation, 20_000), tokens) < 0.026


@pytest.mark.parametrize("means", [[0, 0, 0, 0], [2, 0, 0, 0], [-2, 0, 1, 1]], ids=["even", "hard start", "easy start"])
def test_fpr_holds_for_every_window_count(means):
    calibration_scores, test_scores = np.split(np.random.default_rng(0).normal(means, size=(25_000, 4)), [5000])
    calibration = fit_on_prefixes([([128] * 4, scores) for scores in calibration_scores])
    assert (calibration.edges, calibration.text_count, calibration.min_fpr) == ((256, 512), 5000, 1 / 5001)
    fractions = {
        count: compute_flagged_fraction(calibration, test_scores[:, :count].mean(axis=1), 128 * count)
        for count in (1, 2, 3, 4)
    }
    assert max(fractions.values()) < 0.014
    assert min(fractions[1], fractions[4]) > 0.006


def test_short_last_window_does_not_reach_lower_variance_band():
    generator = np.random.default_rng(0)
    lengths = [[128] * (total // 128) + [max(total % 128, 18)] for total in generator.integers(128, 512, 5000)]
    calibration = fit_on_prefixes(
        [(window_tokens, generator.normal(0, np.sqrt(128 / np.array(window_tokens)))) for window_tokens in lengths]
    )
    for tokens in (128, 150, 200, 256, 300, 400, 512, 2000):
        assert compute_flagged_fraction(calibration, generator.normal(0, np.sqrt(128 / tokens), 20_000), tokens) < 0.014


def test_prefixes_of_long_texts_do_not_dilute_short_texts():
    generator = np.random.default_rng(0)
    short = [([128], scores) for scores in generator.normal(2, size=(2000, 1))]
    calibration = fit_on_prefixes(short + [([128] * 4, scores) for scores in generator.normal(size=(6000, 4))])
    assert 0.005 < compute_flagged_fraction(calibration, generator.normal(2, size=20_000), 128) < 0.015


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({"a": 60, "b": 60, "c": 200}, [(ALL_DOMAINS, 320), ("c", 200), (POOLED_DOMAIN, 120)]),
        ({"a": 5, "b": 100, "c": 200}, [(ALL_DOMAINS, 305), ("b", 100), ("c", 200), (POOLED_DOMAIN, 105)]),
    ],
)
def test_small_domains_are_pooled(sizes, expected):
    domains = np.repeat(list(sizes), list(sizes.values()))
    references = fit_calibration(np.arange(len(domains)), domains=domains).references
    assert [(reference.domain, len(reference.scores)) for reference in references] == expected


def test_every_band_supports_default_fpr():
    assert fit_calibration(np.arange(1000), np.repeat([40, 128], [50, 950])).edges == ()
    assert fit_calibration(np.arange(1000), np.repeat([40, 128], [120, 880])).edges == (128,)


def test_unsupported_fpr_is_rejected():
    with pytest.raises(UsageError, match=r"requires 99 human texts.*there are 98"):
        fit_calibration(np.arange(98))
    calibration = fit_calibration(np.arange(99))
    assert compute_flagged_fraction(calibration, [98, 99], 128) == 0.5
    with pytest.raises(UsageError, match=r"0.001 requires 999 human texts.*as few as 99"):
        calibration.check_fpr(0.001)
    for rate in (0, 1, 5, float("nan")):
        with pytest.raises(UsageError, match="between 0 and 1"):
            calibration.check_fpr(rate)


def test_stored_p_value_agrees_with_flag_at_threshold():
    p_value, flagged = compute_verdicts(
        pa.array([94.5, 94, None], pa.float32()), pa.array([128, 128, 0]), fit_calibration(range(99)), 0.05
    )
    assert flagged.to_pylist() == [True, False, None]
    assert [p and p <= 0.05 for p in p_value.to_pylist()] == [True, False, None]


def test_hash_depends_on_scores_not_order():
    assert (
        fit_calibration(np.arange(99)).hash
        == fit_calibration(np.arange(99)[::-1]).hash
        != fit_calibration(np.arange(99) + 1).hash
    )


def test_fpr_holds_below_shortest_calibration_length():
    generator = np.random.default_rng(0)
    calibration = fit_calibration(generator.normal(-2, 1, 5000))
    for tokens in (32, 64, 100):
        assert (
            0.005
            < compute_flagged_fraction(calibration, generator.normal(-2, np.sqrt(128 / tokens), 20_000), tokens)
            < 0.015
        )


def test_median_tokens_uses_shortest_prefix():
    calibration = fit_on_prefixes([([128] * 3, scores) for scores in np.random.default_rng(0).normal(size=(120, 3))])
    assert (calibration.edges, calibration.median_tokens) == ((), 128)
