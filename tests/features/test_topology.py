import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_array_equal

from tda.features.cpu import persistence
from tda.features.cpu.reduction import reduce_maps
from tda.features.packed import plan_workload
from tda.features.reference import compute_reference_topology
from tda.features.settings import FeatureSettings
from tda.features.topology import compute_topology
from tests.support.datasets import attention_maps
from tests.support.datasets.attention_maps import (
    DEFAULT_SETTINGS,
    compute_directly,
    compute_through_packing,
    make_full_mask,
    make_padded_batch,
    make_synthetic_maps,
)

PROSE = (
    "The ferry left an hour late, because fog had settled on the estuary overnight. Most passengers stayed below, "
    "where the coffee was, but a retired surveyor stood at the rail and named each buoy as it appeared. He had charted "
    "this channel in his twenties, he said, and the sandbanks had moved twice since. Nobody contradicted him. By noon "
    "the sun had burned through, the island lay ahead, and the crew began, without hurry, to uncoil the ropes. A dog "
    "that belonged to no one on board was the first ashore, followed by the post, two bicycles and a crate of lemons."
)


def assert_engines_agree(maps, settings=DEFAULT_SETTINGS):
    expected = compute_reference_topology(maps, settings)
    assert_array_equal(compute_directly(maps, settings), expected)
    batch, lengths = make_padded_batch([maps], min(maps.shape[-1] + 3, 512))
    assert_array_equal(compute_through_packing(batch, lengths, settings=settings)[0], expected)


@pytest.fixture(scope="module")
def compute_attention():
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    model = AutoModel.from_pretrained("google-bert/bert-base-uncased", attn_implementation="eager")

    def compute_maps(text, tokens):
        with torch.no_grad():
            inputs = tokenizer(text, truncation=True, max_length=tokens, return_tensors="pt")
            return torch.cat(model(**inputs, output_attentions=True).attentions, 1)[0]

    return compute_maps


@pytest.mark.model
@pytest.mark.parametrize(
    ("text", "tokens", "head_stride"),
    [(PROSE, 128, 1), ("Hi.", 128, 1), ("12:30:45 " * 40, 128, 3), ("a b " * 70, 128, 5), (PROSE * 5, 512, 37)],
    ids=["prose", "short", "timestamps", "alternating", "long"],
)
def test_engines_agree_on_bert(compute_attention, text, tokens, head_stride):
    assert_engines_agree(compute_attention(text, tokens)[::head_stride].numpy())


@pytest.mark.model
def test_engines_agree_on_bert_rounded_to_bfloat16(compute_attention):
    assert_engines_agree(compute_attention(PROSE, 128)[::5].bfloat16().float().numpy())


@pytest.mark.extended
@pytest.mark.parametrize("n", [1, 2, 3, 7, 8, 9, 31, 32, 33, 63, 64, 65, 127, 128, 129])
def test_synthetic_maps_at_bitset_word_boundaries(n):
    assert_engines_agree(make_synthetic_maps(n, seed=n))


@pytest.mark.parametrize("n", [255, 256, 257, 511, 512])
def test_synthetic_maps_of_long_windows(n):
    maps = make_synthetic_maps(
        n, n, [attention_maps.make_tied_map, attention_maps.make_one_hot_map, attention_maps.make_boundary_map]
    )
    maps[:, :, -1] = np.random.default_rng(n).uniform(0.002, 0.02, n)  # without a hub, ripser takes minutes
    assert_engines_agree(maps)


@hypothesis_settings(max_examples=150)
@given(
    st.integers(2, 48),
    st.sampled_from(attention_maps.MAP_GENERATORS),
    st.integers(0, 2**32),
    st.sets(st.floats(1e-3, 1), max_size=3),
)
def test_synthetic_maps_at_any_thresholds(n, generate_map, seed, thresholds):
    assert_engines_agree(make_synthetic_maps(n, seed, [generate_map]), FeatureSettings(thresholds=tuple(thresholds)))


@hypothesis_settings(max_examples=150)
@given(st.integers(2, 9).flatmap(lambda n: arrays(np.float32, (1, n, n), elements=st.floats(0, 1, width=32))))
def test_synthetic_small_matrices(maps):
    assert_engines_agree(maps)


@pytest.mark.parametrize("token_count", [64, 90, 129])
def test_synthetic_maps_with_broad_attention_are_pruned_exactly(token_count):
    generator = np.random.default_rng(token_count)
    logits = generator.normal(0, 0.3, (6, token_count, token_count)) + generator.normal(0, 0.1, (6, 1, token_count))
    logits[:3, :, :4] -= 0.5  # with the next line: vertices that stay outside the core
    logits[:3, :4, 4] += 4
    maps = torch.from_numpy(logits).softmax(-1).float().numpy()
    maps[::2] = torch.from_numpy(maps[::2]).bfloat16().float().numpy()  # many equal weights
    edge_counts = reduce_maps(maps, plan_workload(make_full_mask(len(maps)), DEFAULT_SETTINGS)).edge_counts
    assert edge_counts[0, 3:].mean() < 0.75 * token_count * (token_count - 1) / 2
    assert_engines_agree(maps)


def test_synthetic_graph_with_exponentially_many_dead_ends():
    """A chain of 40 diamonds has 2**40 paths, which end at a vertex that a search from vertex 0 has already visited."""
    arcs = [(0, 1), (1, 0), (1, 2), *((0, leaf) for leaf in range(123, 128)), *((leaf, 0) for leaf in range(123, 128))]
    for start in range(2, 122, 3):
        arcs += [(start, start + 1), (start, start + 2), (start + 1, start + 3), (start + 2, start + 3)]
    maps = np.zeros((1, 128, 128), np.float32)
    maps[0, *np.transpose([*arcs, (122, 1)])] = 1
    features = dict(zip(attention_maps.get_topology_names(), compute_directly(maps)[0], strict=True))
    assert (features["cycles@0.5"], features["strong_components@0.5"]) == (500, 1)


def test_synthetic_graphs_around_the_cycle_cap():
    maps = np.random.default_rng(0).random((60, 14, 14), np.float32)
    settings = FeatureSettings(thresholds=(0.74, 0.77, 0.8, 0.83))
    cycles = compute_directly(maps, settings)[:, 3:24:6]
    assert (cycles == 500).sum() > 20
    assert ((cycles > 250) & (cycles < 500)).sum() > 20
    assert_engines_agree(maps, settings)


def test_synthetic_maps_at_a_threshold_that_rounds_to_zero():
    assert_engines_agree(make_synthetic_maps(5), FeatureSettings(thresholds=(1e-60,)))


@pytest.mark.parametrize("update_budget_per_vertex", [0, 1, 4])
def test_synthetic_maps_that_exhaust_the_label_pool_and_update_budget(monkeypatch, update_budget_per_vertex):
    monkeypatch.setattr(persistence, "_UPDATE_BUDGET_PER_VERTEX", update_budget_per_vertex)
    monkeypatch.setattr(persistence, "_INITIAL_POOL_SIZE", 2)
    assert_engines_agree(make_synthetic_maps(40))


def test_synthetic_map_with_maximum_class_count():
    maps = make_synthetic_maps(512, generators=[attention_maps.make_alternating_map])
    maps[0, ::2, 1::2] += 0.1
    features = dict(zip(attention_maps.get_topology_names(), compute_directly(maps)[0], strict=True))
    assert features["h1_count"] == 255 * 255  # the first Betti number of the complete bipartite graph


def test_synthetic_maps_with_nan_give_finite_features():
    batch, _ = make_padded_batch([make_synthetic_maps(3)], 40)
    features = compute_directly(batch[0].numpy())
    assert np.isfinite(features).all()
    assert_array_equal(compute_through_packing(batch, [40])[0], features)


@pytest.mark.extended
def test_kernels_stay_in_bounds(tmp_path):
    """Rerun the tests on synthetic maps with Numba's bounds checking enabled."""
    environment = {**os.environ, "NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    test_filter = "test_synthetic and not long_windows and not any_thresholds and not small and not 127 and not 129"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", test_filter]
    run = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert list(tmp_path.rglob("*.nbc"))


@hypothesis_settings(max_examples=60)
@given(st.integers(0, 2**32), st.sampled_from([0, 0.005, 0.03, 0.3]))
def test_requested_features_do_not_depend_on_the_mask(seed, mask_density):
    maps = make_synthetic_maps(40, seed)
    expected = compute_directly(maps)
    feature_mask = np.random.default_rng(seed).random(expected.shape) < mask_density
    assert_array_equal(compute_topology(maps, feature_mask, DEFAULT_SETTINGS)[feature_mask], expected[feature_mask])
    assert_array_equal(
        compute_through_packing(*make_padded_batch([maps], 45), feature_mask)[0][feature_mask], expected[feature_mask]
    )


def test_strided_slice_equals_contiguous_maps():
    maps = make_synthetic_maps(50)
    batch, _ = make_padded_batch([maps], 64)
    assert_array_equal(compute_directly(batch.numpy()[0, :, :50, :50]), compute_directly(maps))


def test_topology_is_thread_safe():
    windows = [make_synthetic_maps(90, seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(compute_directly, windows)), [compute_directly(maps) for maps in windows])


@pytest.mark.parametrize("shape", [(2, 4, 5), (3, 4, 4), (2, 0, 0), (2, 513, 513)])
def test_unsupported_shapes_are_rejected(shape):
    with pytest.raises(ValueError, match="expected maps of shape"):
        compute_topology(np.zeros(shape, np.float32), make_full_mask(2), DEFAULT_SETTINGS)
