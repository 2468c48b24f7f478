"""Compute graph and barcode features on the CPU. Imports no torch, holds no state, and releases the GIL.

The columns are the graph features, then the barcode features, of `settings`. `feature_mask` is bool [heads, columns]:
work that no true entry needs is skipped, and the values of the false entries are undefined.
"""

import numpy as np

from tda.features.bar_statistics import compute_bar_statistics
from tda.features.compressed import CompressedMaps
from tda.features.cpu.decompression import decompress_maps
from tda.features.cpu.graphs import measure_graphs
from tda.features.cpu.map_sums import NO_SUMS, HostMapSums
from tda.features.cpu.persistence import find_bars
from tda.features.cpu.reduction import reduce_maps
from tda.features.packed import PackedMaps, TopologyWorkload, plan_workload
from tda.features.settings import MAX_TOKENS, FeatureSettings

_MAX_CHUNK_WEIGHTS = 144 * 128 * 128  # bounds the buffers, whatever the number of heads
_DECOMPRESSED_CHUNK_HEADS = 96  # keeps the decompressed maps in cache


def compute_topology(
    maps: np.ndarray, feature_mask: np.ndarray, settings: FeatureSettings, sums: HostMapSums = NO_SUMS
) -> np.ndarray:
    """Return float32 [heads, columns] for one window's unpadded float32 `maps` [heads, n, n], in any memory layout.

    If `sums` is given, newly allocated for `maps`, it is filled too, which saves reading `maps` from memory again.
    """
    head_count, size = len(feature_mask), maps.shape[-1]
    if maps.shape != (head_count, size, size) or not 1 <= size <= MAX_TOKENS:
        raise ValueError(f"expected maps of shape [{head_count}, n, n] with n from 1 to {MAX_TOKENS}; got {maps.shape}")
    features = np.zeros(feature_mask.shape, np.float32)
    heads_per_chunk = _MAX_CHUNK_WEIGHTS // size**2
    for start in range(0, head_count, heads_per_chunk):
        chunk = slice(start, start + heads_per_chunk)
        workload = plan_workload(feature_mask[chunk], settings)
        packed = reduce_maps(maps[chunk], workload, sums.select_heads(chunk))
        _fill_features(features[np.newaxis, chunk], packed, workload)
    return features


def compute_packed_topology(maps: CompressedMaps, feature_mask: np.ndarray, settings: FeatureSettings) -> np.ndarray:
    """Return float32 [windows, heads, columns] for maps packed with the same `feature_mask` and `settings`."""
    workload = plan_workload(feature_mask, settings)
    if (maps.arc_counts.shape[1], maps.radii.shape[1]) != (len(workload.graph_heads), len(workload.barcode_heads)):
        raise ValueError("the maps were packed for other features; pass the feature_mask and settings that packed them")
    features = np.zeros((maps.window_count, *feature_mask.shape), np.float32)
    chunk_size = max(_DECOMPRESSED_CHUNK_HEADS // len(feature_mask), 1)
    for index, chunk in enumerate(maps.split_windows(chunk_size)):
        _fill_features(features[index * chunk_size :][:chunk_size], decompress_maps(chunk, workload), workload)
    return features


def _fill_features(features: np.ndarray, packed: PackedMaps, workload: TopologyWorkload) -> None:
    """Write the features of `packed` into `features`, a contiguous [windows, heads, columns]."""
    if packed.graphs.size:
        _write_cells(features, workload.graph_cells, measure_graphs(packed, workload))
    if packed.radii.size:
        _write_cells(features, workload.barcode_cells, compute_bar_statistics(*find_bars(packed, workload)))


def _write_cells(features: np.ndarray, cells: np.ndarray, values: np.ndarray) -> None:
    for window_features, window_values in zip(features, values.reshape(len(features), -1), strict=True):
        window_features.put(cells, window_values)
