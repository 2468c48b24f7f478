"""The packed form of attention maps that the topology kernels read, and the subset of it that a run needs.

A threshold graph is one bitset per row: bit j of row i is `w[i, j] >= threshold`.

A filtration is a list of edges in ascending order of distance. A float32 `1 - w` is an integer number of ticks of
2**-24, so an edge is the integer `ticks << 32 | u << 16 | v`, and sorting the integers sorts the edges. Two types of
edge are omitted, because they cannot change a bar:

Edges at or beyond an enclosing radius. At such a radius one vertex is adjacent to all others, so every class dies.

Edges that an apex makes redundant. Any vertex can be the apex; the one nearest to all others removes the most. For H0,
an edge is redundant once both its endpoints have joined the apex. For H1, it is redundant once all neighbours of one
endpoint have joined permanently: the edge's link is then a cone, and removing the edge is a collapse.

`cpu.reduction` omits more edges from heads with broad attention.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tda.features.settings import BARCODE_NAMES, GRAPH_MEASURES, FeatureSettings

WEIGHT_FLOOR = 0.001
TICKS = 1 << 24
VERTEX_BITS = 16  # whole bytes, so that a kernel can load one field of an edge without a shift or a mask

_IS_H1_FEATURE = np.array([name.startswith("h1_") for name in BARCODE_NAMES])


def get_row_bits(tokens: int) -> int:
    """Return the bits per graph row: 128, 256 or 512. The kernels are compiled once for each width."""
    return max(128, 1 << (tokens - 1).bit_length())


class TopologyWorkload(NamedTuple):
    """The graphs and filtrations that requested features need. Graphs are sorted by head, then falling threshold."""

    graph_heads: np.ndarray  # [graphs]
    graph_thresholds: np.ndarray  # float32 [graphs]
    graph_measures: np.ndarray  # bool [graphs, 6]
    graph_offsets: np.ndarray  # [heads + 1]: the index of each head's first graph
    barcode_heads: np.ndarray  # [filtrations]
    with_h1: np.ndarray  # bool [filtrations]
    graph_cells: np.ndarray  # [graphs * 6]: each value's index in a flattened [heads, columns]
    barcode_cells: np.ndarray  # [filtrations * 19]


def plan_workload(feature_mask: np.ndarray, settings: FeatureSettings) -> TopologyWorkload:
    """Return the workload for `feature_mask`, which is bool [heads, graph features + barcode features]."""
    return _plan_cached_workload(np.asarray(feature_mask, bool).tobytes(), len(feature_mask), settings.thresholds)


@lru_cache(maxsize=256)  # a run repeats the same few masks for every window
def _plan_cached_workload(mask_bytes: bytes, head_count: int, thresholds: tuple[float, ...]) -> TopologyWorkload:
    graph_columns = len(thresholds) * len(GRAPH_MEASURES)
    feature_mask = np.frombuffer(mask_bytes, bool).reshape(head_count, graph_columns + len(BARCODE_NAMES))
    cells = np.arange(feature_mask.size).reshape(feature_mask.shape)
    graph_cells = cells[:, :graph_columns].reshape(head_count, len(thresholds), len(GRAPH_MEASURES))[:, ::-1]
    graph_heads, threshold_indices = np.nonzero(feature_mask.ravel()[graph_cells].any(axis=2))
    graph_cells = graph_cells[graph_heads, threshold_indices]
    barcode_heads = np.flatnonzero(feature_mask[:, graph_columns:].any(axis=1))
    workload = TopologyWorkload(
        graph_heads=graph_heads.copy(),
        graph_thresholds=np.array(thresholds[::-1], np.float32)[threshold_indices],
        graph_measures=feature_mask.ravel()[graph_cells],
        graph_offsets=np.searchsorted(graph_heads, np.arange(head_count + 1)),
        barcode_heads=barcode_heads,
        with_h1=(feature_mask[barcode_heads, graph_columns:] & _IS_H1_FEATURE).any(axis=1),
        graph_cells=graph_cells.ravel(),
        barcode_cells=cells[barcode_heads, graph_columns:].ravel(),
    )
    for array in workload:
        array.flags.writeable = False
    return workload


@dataclass(frozen=True)
class PackedMaps:
    """The graphs and filtrations of a `TopologyWorkload`, for each window of a batch."""

    lengths: np.ndarray  # int32 [windows], real tokens
    graphs: np.ndarray  # uint8 [windows, graphs, padded tokens, row_bits / 8]; rows past a window's length are not read
    radii: np.ndarray  # int32 [windows, filtrations], in ticks
    edge_counts: np.ndarray  # int32 [windows, filtrations]
    edges: np.ndarray  # int64 [edges], one filtration after another
