"""Pack attention maps in host memory, in Numba on one CPU core. `packing` is the equivalent for a torch device.

Filtrations are built on weights, and only the retained edges get a distance. A map is read row by row and never made
symmetric: an edge is retained if either of its two weights reaches the limit.

A head with broad attention has no good apex, so most of its edges remain. Those are pruned again, at a cutoff weight.
Call the edges that reach it early, and the others late. The core is a set of vertices that its early edges make simply
connected, and that stays so as late edges arrive. A late edge within the core then matters only if it joins two
components of the link of a vertex outside the core.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tda.features.cpu.edge_sort import DIGIT_BITS, DIGIT_COUNT, sort_edges
from tda.features.cpu.jit import as_int, kernel, kernel_helper, kernel_subroutine
from tda.features.cpu.map_sums import NO_SUMS, HostMapSums, sum_map
from tda.features.cpu.vertex_sets import (
    Vertices,
    count_members,
    get_lowest_vertex,
    get_set,
    get_set_bits,
    get_set_dtype,
    make_empty_set,
    make_vertex_range,
    store_set,
    transpose_sets,
    unite_sets,
    with_vertex,
    without_lowest_vertex,
)
from tda.features.cpu.weight_rows import (
    WeightRow,
    add_rows,
    compare_ge,
    compare_gt,
    load_row,
    make_row,
    prefetch_value,
    reduce_max,
    reduce_min,
    select_lanes,
    store_comparison,
    store_row,
    take_maxima,
    take_minima,
)
from tda.features.packed import TICKS, VERTEX_BITS, WEIGHT_FLOOR, PackedMaps, TopologyWorkload, get_row_bits

_FLOOR, _ONE, _INFINITY = np.array([WEIGHT_FLOOR, 1, np.inf], np.float32)
_CACHE_LINE_WEIGHTS = 16
_APEX_WEIGHT_CAP = 3  # in multiples of the mean weight of a row, 1 / n
# The next five constants affect only speed.
_MIN_EDGES_TO_PRUNE = 18  # per vertex
_EARLY_EDGES_BASE, _EARLY_EDGES_SHARE = 9, 0.32  # the early edges: this many per vertex, plus this share of all edges
_CORE_PASSES = 2
_LINK_WEIGHT_FACTOR = np.float32(0.85)  # the step by which `_find_connected_link` lowers the weight
_SAMPLE_MULTIPLIER = 2654435761  # Knuth's multiplicative hash


class ReductionBuffers(NamedTuple):
    """Work arrays. The first seven have one entry per bit of a vertex set."""

    kept: np.ndarray  # sets: a vertex's neighbours across the retained edges
    early: np.ndarray  # sets: those across the early edges
    temporary_sets: np.ndarray
    temporary_row: np.ndarray
    padded_row: np.ndarray
    joins: np.ndarray  # the weight at which each vertex joins the apex
    limits: np.ndarray
    digit_offsets: np.ndarray  # [digit index, digit]
    edge_weights: np.ndarray  # this and the rest have one entry per pair of vertices
    unsorted: np.ndarray
    partly_sorted: np.ndarray


class StridedMaps(NamedTuple):
    """Maps whose rows are contiguous, such as a slice of a padded batch. Strides count values."""

    values: np.ndarray
    size: int
    head_stride: int
    row_stride: int


def reduce_maps(maps: np.ndarray, workload: TopologyWorkload, sums: HostMapSums = NO_SUMS) -> PackedMaps:
    """Pack one window's float32 [heads, n, n], and fill `sums` if it has entries."""
    size = maps.shape[1]
    count, pairs, bits = len(workload.barcode_heads), size * (size - 1) // 2, get_row_bits(size)
    sets = get_set_dtype(bits)
    buffers = ReductionBuffers(
        kept=np.zeros(bits, sets),
        early=np.zeros(bits, sets),
        temporary_sets=np.zeros(bits, sets),
        temporary_row=np.zeros(bits, np.float32),
        padded_row=np.zeros(bits, np.float32),
        joins=np.zeros(bits, np.float32),
        limits=np.zeros(bits, np.float32),
        digit_offsets=np.empty((DIGIT_COUNT, 1 << DIGIT_BITS), np.uint32),
        edge_weights=np.empty(pairs, np.float32),
        unsorted=np.empty(pairs, np.int64),
        partly_sorted=np.empty(pairs, np.int64),
    )
    graphs = np.empty((1, len(workload.graph_heads), size, bits // 8), np.uint8)
    radii, edge_counts = np.empty((2, 1, count), np.int32)
    edges = np.empty(count * pairs, np.int64)
    graph_sets = graphs.view(sets).reshape(-1, size)
    _reduce_heads(_make_strided_maps(maps), workload, buffers, graph_sets, radii[0], edge_counts[0], edges, sums)
    return PackedMaps(np.array([size], np.int32), graphs, radii, edge_counts, edges[: edge_counts.sum()])


def _make_strided_maps(maps: np.ndarray) -> StridedMaps:
    if maps.dtype != np.float32 or not maps.flags.aligned or maps.strides[2] != maps.itemsize or min(maps.strides) < 0:
        maps = np.array(maps, np.float32, order="C")
    heads, size, _ = maps.shape
    head_stride, row_stride = (stride // maps.itemsize for stride in maps.strides[:2])
    extent = (heads - 1) * head_stride + (size - 1) * row_stride + size
    return StridedMaps(as_strided(maps, (extent,), (maps.itemsize,), writeable=False), size, head_stride, row_stride)


@kernel_helper
def _load_weights(source: StridedMaps, vertex: int, buffers: ReductionBuffers) -> WeightRow:
    """Return the row of `vertex` in the first map of `source`. Lanes from `source.size` on may hold any value."""
    start = vertex * source.row_stride
    if start + len(buffers.padded_row) <= len(source.values):
        return load_row(buffers.kept, source.values, start)
    for other in range(source.size):
        buffers.padded_row[other] = source.values[np.uint64(start + other)]
    return load_row(buffers.kept, buffers.padded_row, 0)


@kernel_helper
def _prefetch_next_map(source: StridedMaps, vertex: int, quarter: int, buffers: ReductionBuffers) -> None:
    """Prefetch a quarter of a row of the next map. Each of the four passes loads one, so that none waits for memory."""
    quarter_length = get_set_bits(buffers.kept) // 4
    start = source.head_stride + vertex * source.row_stride + quarter * quarter_length
    for offset in range(0, quarter_length, _CACHE_LINE_WEIGHTS):
        prefetch_value(source.values, start + offset)


@kernel_helper
def _get_edge_weight(source: StridedMaps, u: int, v: int) -> np.float32:
    forward = source.values[np.uint64(u * source.row_stride + v)]
    backward = source.values[np.uint64(v * source.row_stride + u)]
    return forward if forward > backward else backward


@kernel_subroutine
def _build_graphs_and_find_apex(
    source: StridedMaps, thresholds: np.ndarray, buffers: ReductionBuffers, graphs: np.ndarray
) -> tuple[int, np.float32]:
    """Fill `graphs`. Return the apex and an enclosing weight: the highest minimum of a column.

    The apex has the highest column sum, with weights capped so that a few large ones cannot decide it.
    """
    vertices, cap = make_vertex_range(graphs, source.size), np.float32(_APEX_WEIGHT_CAP / source.size)
    ceilings = select_lanes(vertices, _INFINITY, -_INFINITY)  # without mask registers, a minimum is the cheapest mask
    totals, minima = make_row(graphs, 0), make_row(graphs, _ONE)
    for vertex in range(source.size):
        _prefetch_next_map(source, vertex, 0, buffers)
        weights = take_minima(ceilings, _load_weights(source, vertex, buffers))
        totals, minima = add_rows(totals, take_minima(weights, cap)), take_minima(weights, minima)
        for graph in range(len(thresholds)):
            prefetch_value(graphs, (len(thresholds) + graph) * source.size + vertex)  # the next head's output
            store_comparison(graphs[graph, vertex], weights, thresholds[graph])
    totals, minima = select_lanes(vertices, totals, -_INFINITY), select_lanes(vertices, minima, _FLOOR)
    return get_lowest_vertex(compare_ge(totals, reduce_max(totals))), reduce_max(minima)


@kernel_helper
def _find_joins(
    source: StridedMaps, apex: int, enclosing: np.float32, buffers: ReductionBuffers
) -> tuple[WeightRow, np.float32]:
    """Return the weight at which each vertex joins the apex, and `enclosing` raised to the lowest of them.

    No weight is below `enclosing`. The apex and the padding get infinity. The weights are also in `buffers.joins`.
    """
    for vertex in range(source.size):
        buffers.joins[vertex] = _get_edge_weight(source, apex, vertex)
    others = make_vertex_range(buffers.kept, source.size) - with_vertex(make_empty_set(buffers.kept), apex)
    joins = take_maxima(load_row(buffers.kept, buffers.joins, 0), max(enclosing, _FLOOR))
    joins = select_lanes(others, joins, _INFINITY)
    store_row(buffers.joins, joins)
    return joins, min(reduce_min(joins), _ONE)


@kernel_subroutine
def _lower_limits_for_h1(source: StridedMaps, joins: WeightRow, apex: int, buffers: ReductionBuffers) -> WeightRow:
    """Return each vertex's lowest join weight: its own, or that of a vertex that it reaches before the apex does."""
    column_limits = joins
    for vertex in range(source.size):
        _prefetch_next_map(source, vertex, 1, buffers)
        weights, join = _load_weights(source, vertex, buffers), buffers.joins[vertex]
        column_limits = select_lanes(compare_gt(weights, join), take_minima(column_limits, join), column_limits)
        buffers.limits[vertex] = reduce_min(select_lanes(compare_gt(weights, joins), joins, _INFINITY))
    buffers.limits[apex] = 0
    return take_minima(load_row(buffers.kept, buffers.limits, 0), column_limits)


@kernel_subroutine
def _mark_edges(
    source: StridedMaps, limits: WeightRow, with_h1: bool, buffers: ReductionBuffers, neighbours: np.ndarray
) -> None:
    """Fill the sets `neighbours`. H0 needs a weight that reaches one endpoint's limit; H1, those of both."""
    store_row(buffers.limits, limits)
    vertices = make_vertex_range(neighbours, source.size)
    for vertex in range(source.size):
        _prefetch_next_map(source, vertex, 2, buffers)
        limit = buffers.limits[vertex]
        low, high = (limit, _INFINITY) if with_h1 else (_FLOOR, limit)
        marked = compare_ge(_load_weights(source, vertex, buffers), take_maxima(take_minima(limits, high), low))
        store_set(neighbours, vertex, marked & vertices)
    transpose_sets(neighbours, buffers.temporary_sets)
    unite_sets(neighbours[: source.size], buffers.temporary_sets)


@kernel_subroutine
def _estimate_cutoff(source: StridedMaps, early_count: float, buffers: ReductionBuffers) -> np.float32:
    """Return a weight that about `early_count` retained edges reach, from a sample of one pair for each vertex."""
    samples = buffers.temporary_row
    for u in range(source.size):
        v = (u * _SAMPLE_MULTIPLIER & 0xFFFFFFFF) * source.size >> 32
        samples[u] = _get_edge_weight(source, u, v) * np.float32(v in get_set(buffers.kept, u))
    row, rank, cutoff = load_row(buffers.kept, samples, 0), 2 * early_count / source.size, _ONE
    for u in range(source.size):
        if samples[u] < cutoff and len(compare_gt(row, samples[u])) <= rank:
            cutoff = samples[u]
    return cutoff


@kernel_helper
def _is_link_connected(present: Vertices, final: Vertices, early: np.ndarray) -> bool:
    """Return whether early edges prove a link connected while it grows from the vertices `present` to `final`.

    They do if a connected part of `present` is adjacent to all other vertices of `final`.
    """
    frontier = present - without_lowest_vertex(present)
    unreached = final - frontier
    while frontier and unreached:
        reached = get_set(early, get_lowest_vertex(frontier)) & unreached
        frontier, unreached = without_lowest_vertex(frontier) | reached & present, unreached - reached
    return bool(present) and not unreached


@kernel_subroutine
def _find_core(size: int, apex: int, kept: np.ndarray, early: np.ndarray) -> Vertices:
    """Return the core: the cone of `apex`, extended by each vertex whose link in the core so far stays connected."""
    core = with_vertex(get_set(early, apex), apex)
    for _ in range(_CORE_PASSES):
        for vertex in make_vertex_range(kept, size) - core:
            if _is_link_connected(get_set(early, vertex) & core, get_set(kept, vertex) & core, early):
                core = with_vertex(core, vertex)
    return core


@kernel_helper
def _find_connected_link(
    source: StridedMaps, vertex: int, core: Vertices, cutoff: np.float32, buffers: ReductionBuffers
) -> Vertices:
    """Return the neighbours of `vertex` in `core` at a weight from which its link stays connected, or else all."""
    for other in range(source.size):
        buffers.temporary_row[other] = _get_edge_weight(source, vertex, other)
    weights, final = load_row(buffers.kept, buffers.temporary_row, 0), get_set(buffers.kept, vertex) & core
    while cutoff > _FLOOR:
        cutoff *= _LINK_WEIGHT_FACTOR
        present = compare_ge(weights, cutoff) & final
        if not final - present or _is_link_connected(present, final, buffers.early):
            return present
    return final


@kernel_subroutine
def _prune_late_edges(source: StridedMaps, apex: int, cutoff: np.float32, buffers: ReductionBuffers) -> None:
    """Remove from `kept` the late edges within the core, except those in a link that may not be connected yet."""
    core, required = _find_core(source.size, apex, buffers.kept, buffers.early), buffers.temporary_sets
    outside = make_vertex_range(required, source.size) - core
    for vertex in core:
        store_set(required, vertex, get_set(buffers.early, vertex) | outside)
    for vertex in outside:
        link = _find_connected_link(source, vertex, core, cutoff, buffers)
        for neighbour in link:
            store_set(required, neighbour, get_set(required, neighbour) | link)
    for vertex in core:
        store_set(buffers.kept, vertex, get_set(buffers.kept, vertex) & get_set(required, vertex))


@kernel_helper
def _convert_to_ticks(weight: np.float32) -> int:
    distance = _ONE - (weight if weight < _ONE else _ONE)
    return as_int(np.int32(distance * np.float32(TICKS)))  # through int32, which the compiler vectorizes


@kernel_subroutine
def _list_edges(source: StridedMaps, buffers: ReductionBuffers) -> int:
    """Write the marked edges to `buffers.unsorted`, with u > v, and return their count."""
    count, lower_vertices = 0, make_empty_set(buffers.kept)
    for u in range(source.size):
        _prefetch_next_map(source, u, 3, buffers)
        for v in get_set(buffers.kept, u) & lower_vertices:
            buffers.edge_weights[np.uint64(count)] = _get_edge_weight(source, u, v)
            buffers.unsorted[np.uint64(count)] = u << VERTEX_BITS | v
            count += 1
        lower_vertices = with_vertex(lower_vertices, u)
    for index in range(count):
        buffers.unsorted[index] |= _convert_to_ticks(buffers.edge_weights[index]) << 2 * VERTEX_BITS
    return count


@kernel_helper
def _build_filtration(
    source: StridedMaps, apex: int, enclosing: np.float32, with_h1: bool, buffers: ReductionBuffers, edges: np.ndarray
) -> tuple[int, int]:
    """Write the sorted edges of the first map of `source`. Return its radius and the edge count."""
    joins, enclosing = _find_joins(source, apex, enclosing, buffers)
    limits = _lower_limits_for_h1(source, joins, apex, buffers) if with_h1 else joins
    above_enclosing = np.int32(np.float32(enclosing).view(np.int32) + 1).view(np.float32)
    limits = take_maxima(limits, above_enclosing)
    _mark_edges(source, limits, with_h1, buffers, buffers.kept)
    count = count_members(buffers.kept) // 2
    if count > _MIN_EDGES_TO_PRUNE * source.size:
        cutoff = _estimate_cutoff(source, _EARLY_EDGES_BASE * source.size + _EARLY_EDGES_SHARE * count, buffers)
        _mark_edges(source, take_maxima(limits, cutoff), with_h1, buffers, buffers.early)
        _prune_late_edges(source, apex, cutoff, buffers)
    count = _list_edges(source, buffers)
    sort_edges(buffers.unsorted[:count], buffers.digit_offsets, buffers.partly_sorted, edges)
    return _convert_to_ticks(enclosing) if enclosing > _FLOOR else TICKS, count


@kernel
def _reduce_heads(
    maps: StridedMaps,
    workload: TopologyWorkload,
    buffers: ReductionBuffers,
    graphs: np.ndarray,
    radii: np.ndarray,
    edge_counts: np.ndarray,
    edges: np.ndarray,
    sums: HostMapSums,
) -> None:
    filtration_count = 0
    for head in range(len(workload.graph_offsets) - 1):
        source = StridedMaps(maps.values[head * maps.head_stride :], maps.size, maps.head_stride, maps.row_stride)
        if len(sums.row_norms):
            sum_map(source.values, source.row_stride, buffers.kept, head, sums)
        start, end = workload.graph_offsets[head], workload.graph_offsets[head + 1]
        has_barcode = filtration_count < len(radii) and workload.barcode_heads[filtration_count] == head
        if end == start and not has_barcode:
            continue
        apex, enclosing = _build_graphs_and_find_apex(
            source, workload.graph_thresholds[start:end], buffers, graphs[start:end]
        )
        if has_barcode:
            radii[filtration_count], edge_counts[filtration_count] = _build_filtration(
                source, apex, enclosing, workload.with_h1[filtration_count], buffers, edges
            )
            edges = edges[edge_counts[filtration_count] :]
            filtration_count += 1
