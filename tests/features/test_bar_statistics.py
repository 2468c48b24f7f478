import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tda.features.bar_statistics import compute_bar_statistics
from tda.features.settings import BARCODE_NAMES

WEIGHTS = st.one_of(st.floats(0, 1, width=32), st.sampled_from([0.05, 0.25, 0.3, 0.5, 0.75]))


def compute_statistics(h0, h1):
    spans = np.array([[[0, len(h0)], [len(h0), len(h0) + len(h1)]]])
    return compute_bar_statistics(np.concatenate([h0, h1]), spans)[0]


def compute_expected_statistics(bars):
    births, deaths = bars.T
    lengths = (deaths - births).astype(float)
    fractions = lengths / lengths.sum()
    longest_birth, longest_death = min(bars.tolist(), key=lambda bar: (bar[0] - bar[1], bar[0]))
    return {
        **{"sum": lengths.sum(), "mean": lengths.mean(), "variance": lengths.var(), "count": len(bars)},
        **{
            "entropy": -(fractions * np.log(fractions)).sum(),
            "longest_birth": longest_birth,
            "longest_death": longest_death,
        },
        **{f"deaths>={limit}": (deaths >= limit).sum() for limit in (0.75, 0.5)},
        **{f"births<={limit}": (births <= limit).sum() for limit in (0.95, 0.7)},
        **{"deaths<=0.25": (deaths <= 0.25).sum(), "births>=0.25": (births >= 0.25).sum()},
    }


@given(*[st.lists(st.tuples(WEIGHTS, WEIGHTS), max_size=30)] * 2)
def test_statistics_match_definitions_in_any_bar_order(first, second):
    barcodes = [np.sort(1 - np.array(pairs, np.float32).reshape(-1, 2)) for pairs in (first, second)]
    h0, h1 = (bars[bars[:, 1] > bars[:, 0]] for bars in barcodes)
    actual = compute_statistics(h0, h1)
    for name, value in zip(BARCODE_NAMES, actual, strict=True):
        bars = h0 if name.startswith("h0") else h1
        assert value == pytest.approx(
            compute_expected_statistics(bars)[name[3:]] if len(bars) else 0, rel=1e-6, abs=1e-15
        ), name
    assert_array_equal(compute_statistics(h0[::-1], h1[::-1]), actual)


def test_longest_bar_tie_selects_earliest_birth():
    actual = compute_statistics(np.empty((0, 2)), np.array([[0.5, 0.75], [0.25, 0.5], [0.75, 1]]))
    assert actual[BARCODE_NAMES.index("h1_longest_birth")] == 0.25
