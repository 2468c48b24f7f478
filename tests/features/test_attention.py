import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from tda.errors import UsageError
from tda.features import from_attention
from tda.features.device.patterns import compute_pattern_distances, mark_tokens
from tda.features.settings import FAMILIES, FeatureSettings
from tests.support.datasets.attention_maps import DEFAULT_SETTINGS, make_local_map, make_synthetic_maps

TOKENS = ["[CLS]", "yes", ",", "no", ".", "[SEP]"]


@pytest.mark.parametrize("engine", ["fast", "reference"])
def test_from_attention_matches_hand_computed_square(engine):
    """The sides of a square arrive at distances 0, 0.25, 0.5 and 0.625, and a diagonal fills it at 0.875."""
    head = [[0, 1, 0.125, 0], [0, 0, 0.75, 0], [0, 0, 0.5, 0.5], [0.375, 0, 0, 0]]
    features = {name: values[0] for name, values in from_attention(np.array([head]), engine=engine).items()}
    expected = {
        **{"edges@0.1": 6, "mean_degree@0.1": 3, "strong_components@0.1": 1, "cycles@0.1": 3, "betti1@0.1": 3},
        **{"edges@0.5": 4, "strong_components@0.5": 4, "cycles@0.5": 1, "betti0@0.5": 1, "betti1@0.5": 1},
        **{"betti0@0.75": 2, "h0_count": 2, "h0_sum": 0.75, "h0_mean": 0.375, "h0_variance": 1 / 64},
        **{"h0_entropy": np.log(3) - 2 / 3 * np.log(2), "h0_longest_death": 0.5},
        **{"h0_deaths>=0.75": 0, "h0_deaths>=0.5": 1, "h0_deaths<=0.25": 1},
        **{"h1_count": 1, "h1_sum": 0.25, "h1_entropy": 0, "h1_longest_birth": 0.625, "h1_longest_death": 0.875},
    }
    assert {name: features[name] for name in expected} == pytest.approx(expected)


def test_feature_names_are_in_stored_order():
    features = from_attention(make_synthetic_maps(6), TOKENS)
    assert list(features) == [name for family in FAMILIES for name in DEFAULT_SETTINGS.get_feature_names(family)]
    assert len(features) == 63
    assert {(values.shape, values.dtype.name) for values in features.values()} == {((9,), "float32")}


def test_from_attention_without_tokens_returns_only_diagonal_patterns():
    features = from_attention(make_synthetic_maps(6), settings=FeatureSettings(pattern_thresholds=(0.1,)))
    assert [name for name in features if name.startswith("to_")] == [
        *("to_self", "to_previous", "to_next"),
        *("to_self@0.1", "to_previous@0.1", "to_next@0.1"),
    ]


@pytest.mark.filterwarnings("error")
def test_from_attention_accepts_any_array_type():
    maps = make_synthetic_maps(6)
    expected = from_attention(maps, TOKENS)
    read_only = np.broadcast_to(maps, maps.shape)
    for variant in (torch.tensor(maps, requires_grad=True), maps.astype(float), np.asfortranarray(maps), read_only):
        assert_array_equal(list(from_attention(variant, TOKENS).values()), list(expected.values()))


@pytest.mark.parametrize(("token_count", "pattern_thresholds"), [(128, (0.1,)), (128, ()), (96, ()), (100, ())])
def test_from_attention_patterns_equal_those_of_the_encoder(token_count, pattern_thresholds):
    maps = make_synthetic_maps(token_count, generators=[make_local_map] * 30)
    tokens, settings = [",", "word"] * (token_count // 2), FeatureSettings(pattern_thresholds=pattern_thresholds)
    features = from_attention(maps, tokens, settings=settings)
    marks = mark_tokens(tokens)[None]
    expected = compute_pattern_distances(torch.from_numpy(maps)[None], [token_count], marks, settings)
    assert_array_equal([features[name] for name in settings.get_feature_names("pattern")], expected[0].T)


@pytest.mark.parametrize("token_count", [127, 128])
@pytest.mark.parametrize("head", [0, -1])
@pytest.mark.parametrize(
    ("weight", "message"),
    [(np.nan, "NaN"), (np.inf, "infinite"), (-np.inf, "infinite"), (-1e-30, "softmax"), (1 + 2**-23, "softmax")],
)
def test_from_attention_validates_every_head(token_count, head, weight, message):
    maps = np.zeros((14, token_count, token_count), np.float32)
    maps[head, -1, -2] = weight
    with pytest.raises(UsageError, match=message):
        from_attention(maps)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("weight", "edge_count"), [(-0.0, 0), (1, 32 * 32)])
def test_from_attention_accepts_weights_at_the_bounds(weight, edge_count):
    features = from_attention(np.full((2, 32, 32), weight), ["word"] * 32)
    assert features["edges@0.5"].tolist() == [edge_count] * 2
    assert features["to_cls"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"maps": np.eye(3)}, r"\[heads, n, n\]"),
        ({"maps": np.zeros((1, 2, 3, 3))}, "one text at a time"),
        ({"maps": np.zeros((1, 2, 3))}, r"got \[1, 2, 3\]"),
        ({"maps": np.zeros((0, 3, 3))}, "at least one head"),
        ({"maps": np.zeros((1, 0, 0))}, "1 to 512 tokens"),
        ({"maps": np.zeros((1, 513, 513))}, "1 to 512 tokens"),
        ({"maps": "text"}, "array of numbers"),
        ({"maps": np.full((1, 2, 2), np.nan)}, "NaN"),
        ({"maps": np.full((1, 2, 2), np.inf)}, "infinite"),
        ({"maps": np.full((1, 2, 2), -0.5)}, "after the softmax"),
        ({"maps": np.full((1, 2, 2), 1.5)}, "after the softmax"),
        ({"tokens": TOKENS[:5]}, "5 tokens for maps of 6"),
        ({"tokens": "abcdef"}, "list of strings"),
        ({"tokens": list(range(6))}, "list of strings"),
        ({"engine": "gudhi"}, "fast or reference"),
    ],
)
def test_from_attention_rejects_invalid_arguments(arguments, message):
    with pytest.raises(UsageError, match=message):
        from_attention(**{"maps": make_synthetic_maps(6), **arguments})


@pytest.mark.extended
@pytest.mark.parametrize(
    ("code", "unloaded"),
    [
        ("import tda.features.settings", {"numba", "torch"}),
        ("from tda.features.selfcheck import *; check_kernels()", {"torch", "networkx", "sklearn"}),
        ("from tda.features import from_attention", {"ripser", "pyRipser", "networkx"}),
    ],
)
def test_heavy_libraries_are_imported_lazily(code, unloaded):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    assert not unloaded & set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
