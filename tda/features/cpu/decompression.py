"""Convert `CompressedMaps` to the `PackedMaps` that the topology kernels read."""

import numpy as np

from tda.features.compressed import ARC_LOW_BITS, EDGE_LOW_BITS, CompressedMaps
from tda.features.cpu.jit import as_input, as_int, kernel
from tda.features.packed import VERTEX_BITS, PackedMaps, TopologyWorkload


def decompress_maps(maps: CompressedMaps, workload: TopologyWorkload) -> PackedMaps:
    """Return the packed form of `maps`, which must have been compressed for `workload`."""
    graph_shape = (*maps.arc_counts.shape[:2], int(maps.lengths.max()), maps.row_bits // 64)
    graphs = np.zeros((*graph_shape[:2], graph_shape[2] * graph_shape[3]), np.uint64)
    _fill_graphs(as_input(maps.arcs, np.int16), as_input(maps.arc_counts, np.int32), workload.graph_heads, graphs)
    edges = np.empty(len(maps.edges), np.int64)
    row_shift = maps.row_bits.bit_length() - 1
    _fill_edges(as_input(maps.edges, np.int32), as_input(maps.edge_counts, np.int32), row_shift, edges)
    edge_counts = maps.edge_counts.sum(2, dtype=np.int32)
    return PackedMaps(maps.lengths, graphs.reshape(graph_shape).view(np.uint8), maps.radii, edge_counts, edges)


@kernel
def _fill_graphs(arcs: np.ndarray, counts: np.ndarray, heads: np.ndarray, graphs: np.ndarray) -> None:
    """Set the bits of the zeroed `graphs` [windows, graphs, words]. An arc's key is the index of its bit."""
    end = 0
    for window in range(len(graphs)):
        for graph in range(len(heads)):
            words = graphs[window, graph]
            if graph and heads[graph] == heads[graph - 1]:
                previous_words = graphs[window, graph - 1]
                for index in range(len(words)):
                    words[index] = previous_words[index]
            for bucket in range(counts.shape[2]):
                start, end = end, end + counts[window, graph, bucket]
                for low_bits in arcs[start:end]:
                    key = bucket << ARC_LOW_BITS | as_int(np.uint16(low_bits))
                    words[np.uint64(key >> 6)] |= np.uint64(1) << np.uint64(key & 63)


@kernel
def _fill_edges(compressed: np.ndarray, counts: np.ndarray, row_shift: int, edges: np.ndarray) -> None:
    """Write each edge to `edges` in the packed layout. A compressed key has `row_shift` bits for each vertex."""
    end, vertex_mask = 0, (1 << row_shift) - 1
    for window in range(counts.shape[0]):
        for filtration in range(counts.shape[1]):
            for bucket in range(counts.shape[2]):
                start, end = end, end + counts[window, filtration, bucket]
                for index in range(np.uint64(start), np.uint64(end)):
                    key = bucket << EDGE_LOW_BITS | as_int(np.uint32(compressed[index]))
                    ticks, u, v = key >> 2 * row_shift, key >> row_shift & vertex_mask, key & vertex_mask
                    edges[index] = ticks << 2 * VERTEX_BITS | u << VERTEX_BITS | v
