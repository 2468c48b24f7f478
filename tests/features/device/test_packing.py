import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from tda.features.cpu import decompression, graphs, persistence
from tda.features.device.packing import pack_maps
from tda.features.topology import compute_packed_topology
from tests.support.datasets.attention_maps import (
    DEFAULT_SETTINGS,
    MAP_GENERATORS,
    compute_directly,
    compute_through_packing,
    get_topology_names,
    make_full_mask,
    make_local_map,
    make_padded_batch,
    make_synthetic_maps,
)

FULL_MASK = make_full_mask(len(MAP_GENERATORS))


def pack_to_host(batch, lengths, feature_mask=FULL_MASK):
    return pack_maps(batch, lengths, feature_mask, DEFAULT_SETTINGS).to_host()()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lengths", [[128, 1, 2, 65], [70, 33], [200, 20], [260], [1]])
def test_packed_features_equal_direct_features(device, dtype, lengths):
    batch, _ = make_padded_batch([make_synthetic_maps(n, seed=n) for n in lengths])
    batch = batch.to(dtype)
    expected = [compute_directly(maps[:, :n, :n].float().numpy()) for maps, n in zip(batch, lengths, strict=True)]
    assert_array_equal(compute_through_packing(batch.to(device), torch.tensor(lengths, device=device)), expected)


def test_concurrent_host_copies_are_independent(device):
    windows = [make_synthetic_maps(100, seed) for seed in range(6)]
    copy_waiters = [
        pack_maps(torch.from_numpy(maps)[None].to(device), [100], FULL_MASK, DEFAULT_SETTINGS).to_host()
        for maps in windows
    ]
    for wait_for_copy, maps in zip(copy_waiters, windows, strict=True):
        assert_array_equal(
            compute_packed_topology(wait_for_copy(), FULL_MASK, DEFAULT_SETTINGS)[0], compute_directly(maps)
        )


def test_packing_accepts_any_layout_without_mutating_maps(device):
    maps = make_synthetic_maps(128)
    batch = torch.from_numpy(maps.transpose(0, 2, 1).copy())[None].to(device).mT
    assert_array_equal(compute_through_packing(batch, [128])[0], compute_directly(maps))
    assert_array_equal(batch[0].cpu(), maps)


def test_packing_includes_only_requested_features(device):
    maps = make_synthetic_maps(128, generators=[make_local_map] * 4)
    batch = torch.from_numpy(maps)[None].to(device)
    fully_packed = pack_to_host(batch, [128], make_full_mask(4))
    assert fully_packed.nbytes < maps.nbytes / 2
    feature_mask = ~make_full_mask(4)
    assert pack_to_host(batch, [128], feature_mask).nbytes == 4
    feature_mask[1, get_topology_names().index("cycles@0.1")] = feature_mask[
        2, get_topology_names().index("h0_sum")
    ] = True
    part = pack_to_host(batch, [128], feature_mask)
    assert part.arc_counts.shape == (1, 1, 1)
    assert part.edge_counts.shape == (1, 1, 64)
    assert_array_equal(
        compute_packed_topology(part, feature_mask, DEFAULT_SETTINGS)[0][feature_mask],
        compute_directly(maps)[feature_mask],
    )


def test_heads_may_request_different_thresholds(device):
    windows = [make_synthetic_maps(n, seed=n) for n in (40, 25)]
    batch, lengths = make_padded_batch(windows)
    feature_mask = np.random.default_rng(0).random(FULL_MASK.shape) < 0.1
    assert_array_equal(
        compute_through_packing(batch.to(device), lengths, feature_mask)[:, feature_mask],
        [compute_directly(maps)[feature_mask] for maps in windows],
    )


def test_split_returns_views_of_the_same_windows():
    packed = pack_to_host(*make_padded_batch([make_synthetic_maps(n) for n in (30, 1, 44, 17, 25)]))
    parts = packed.split_windows(2)
    assert [part.window_count for part in parts] == [2, 2, 1]
    assert sum(part.nbytes for part in parts) == packed.nbytes
    assert all(np.shares_memory(part.edges, packed.edges) for part in parts)
    joined = np.concatenate([compute_packed_topology(part, FULL_MASK, DEFAULT_SETTINGS) for part in parts])
    assert_array_equal(joined, compute_packed_topology(packed, FULL_MASK, DEFAULT_SETTINGS))


def test_read_only_arrays_need_no_second_compilation():
    maps = make_synthetic_maps(30)
    expected = compute_through_packing(*make_padded_batch([maps]))[0]
    kernels = (
        graphs._measure_window_graphs,
        persistence._find_remaining_bars,
        decompression._fill_graphs,
        decompression._fill_edges,
    )
    compiled = [list(kernel.signatures) for kernel in kernels]
    buffers = []
    stream = pickle.dumps(pack_to_host(*make_padded_batch([maps])), protocol=5, buffer_callback=buffers.append)
    packed = pickle.loads(stream, buffers=[bytes(buffer) for buffer in buffers])
    assert not packed.edges.flags.writeable
    assert_array_equal(compute_packed_topology(packed, FULL_MASK, DEFAULT_SETTINGS)[0], expected)
    assert [kernel.signatures for kernel in kernels] == compiled


def test_mismatched_feature_mask_is_rejected():
    feature_mask = FULL_MASK.copy()
    feature_mask[0] = False
    with pytest.raises(ValueError, match="packed for other features"):
        compute_packed_topology(
            pack_to_host(*make_padded_batch([make_synthetic_maps(9)]), feature_mask), FULL_MASK, DEFAULT_SETTINGS
        )
