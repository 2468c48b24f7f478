"""Measure directed graphs whose adjacency rows are vertex bitsets."""

from functools import cache
from typing import NamedTuple

import numpy as np

from tda.features.cpu.jit import as_input, as_int, kernel, kernel_helper
from tda.features.cpu.vertex_sets import (
    Vertices,
    compute_union,
    count_members,
    get_lowest_vertex,
    get_set,
    get_set_bits,
    get_set_dtype,
    make_empty_set,
    make_vertex_range,
    store_set,
    subtract_sets,
    transpose_sets,
    unite_sets,
    with_vertex,
    without_lowest_vertex,
    without_vertex,
    without_vertex_if,
)
from tda.features.cpu.weight_rows import prefetch_value
from tda.features.packed import PackedMaps, TopologyWorkload
from tda.features.settings import CYCLE_CAP, GRAPH_MEASURES

EDGES, MEAN_DEGREE, STRONG_COMPONENTS, CYCLES, BETTI0, BETTI1 = range(len(GRAPH_MEASURES))

_CACHE_LINE_BITS = 512


class GraphBuffers(NamedTuple):
    """Work arrays with one entry per vertex, which suffices: no path, order or partition repeats a vertex."""

    self_loops: np.ndarray  # constant sets: each vertex alone
    successors: np.ndarray  # sets, without self-loops
    predecessors: np.ndarray  # sets, without self-loops
    pending: np.ndarray  # sets: strong components whose cycles are not yet counted
    untried: np.ndarray  # sets, by depth: successors that the search has yet to follow
    examined: np.ndarray  # sets: the successors of all vertices that the last search from this vertex reached
    available: np.ndarray  # sets: the vertices that this search was allowed to visit
    path: np.ndarray  # by depth
    path_counts: np.ndarray  # the number of paths from this vertex to the root


def measure_graphs(packed: PackedMaps, workload: TopologyWorkload) -> np.ndarray:
    """Return float32 [windows, graphs, 6], in the order of GRAPH_MEASURES. Unrequested measures may be 0."""
    windows, count, tokens, row_bytes = packed.graphs.shape
    bits = 8 * row_bytes
    sets = get_set_dtype(bits)
    graphs = as_input(packed.graphs, np.uint8).view(sets).reshape(windows, count, tokens)
    buffers = GraphBuffers(_make_self_loops(bits), *np.empty((6, bits), sets), *np.empty((2, tokens), np.int64))
    measures = np.zeros((windows, count, len(GRAPH_MEASURES)), np.float32)
    _measure_window_graphs(
        graphs, as_input(packed.lengths, np.int32), workload.graph_heads, workload.graph_measures, buffers, measures
    )
    return measures


@cache
def _make_self_loops(bits: int) -> np.ndarray:
    return np.packbits(np.eye(bits, dtype=bool), bitorder="little").view(get_set_dtype(bits))


@kernel_helper
def _find_reachable(arcs: np.ndarray, reversed_arcs: np.ndarray, start: int, allowed: Vertices) -> Vertices:
    """Return `start` and the vertices reachable from it through `allowed`, which contains `start`.

    Each step iterates over the frontier or over the unreached vertices, whichever set is smaller.
    """
    frontier = get_set(arcs, start) & allowed
    unreached = without_vertex(allowed - frontier, start)
    while frontier and unreached:
        before = unreached
        if len(frontier) <= len(unreached):
            for vertex in frontier:
                unreached -= get_set(arcs, vertex)
        else:
            for vertex in before:
                unreached = without_vertex_if(unreached, vertex, bool(get_set(reversed_arcs, vertex) & frontier))
        frontier = before - unreached
    return allowed - unreached


@kernel_helper
def _load_adjacency(rows: np.ndarray, buffers: GraphBuffers) -> None:
    """Fill `successors` and `predecessors`."""
    subtract_sets(rows, buffers.self_loops, buffers.successors)
    for vertex in range(len(rows), len(buffers.successors)):
        store_set(buffers.successors, vertex, make_empty_set(rows))
    transpose_sets(buffers.successors, buffers.predecessors)


@kernel_helper
def _compute_betti_numbers(size: int, loops: int, buffers: GraphBuffers) -> tuple[int, int]:
    """Return Betti numbers 0 and 1 of the undirected graph. It overwrites `buffers.predecessors`."""
    neighbours = buffers.predecessors
    unite_sets(neighbours, buffers.successors)
    non_isolated = compute_union(neighbours)
    components = size - len(non_isolated)
    while non_isolated:
        non_isolated -= _find_reachable(neighbours, neighbours, get_lowest_vertex(non_isolated), non_isolated)
        components += 1
    return components, count_members(neighbours) // 2 + loops - size + components


@kernel_helper
def _is_source_or_sink(vertex: int, vertices: Vertices, buffers: GraphBuffers) -> bool:
    return (not get_set(buffers.successors, vertex) & vertices) | (not get_set(buffers.predecessors, vertex) & vertices)


@kernel_helper
def _push_strong_components(vertices: Vertices, pending: int, buffers: GraphBuffers) -> int:
    """Push the strong components of two or more `vertices` on `buffers.pending[:pending]`. Return the new `pending`.

    A component is what one vertex reaches both forwards and backwards. Most single vertices are removed before that.
    """
    for vertex in vertices:
        vertices = without_vertex_if(vertices, vertex, _is_source_or_sink(vertex, vertices, buffers))
    while vertices:
        vertex = get_lowest_vertex(vertices)
        if _is_source_or_sink(vertex, vertices, buffers):
            vertices = without_vertex(vertices, vertex)
            continue
        descendants = _find_reachable(buffers.successors, buffers.predecessors, vertex, vertices)
        component = _find_reachable(buffers.predecessors, buffers.successors, vertex, descendants)
        vertices -= component
        store_set(buffers.pending, pending, component)
        pending += len(component) > 1
    return pending


@kernel_helper
def _select_root(component: Vertices, buffers: GraphBuffers) -> int:
    """Return the vertex with the largest product of in-degree and out-degree. Removing it breaks many cycles."""
    best_vertex, max_product = 0, 0
    for vertex in component:
        degree_product = len(get_set(buffers.successors, vertex) & component) * len(
            get_set(buffers.predecessors, vertex) & component
        )
        if degree_product > max_product:
            best_vertex, max_product = vertex, degree_product
    return best_vertex


@kernel_helper
def _estimate_cycles_through(root: int, component: Vertices, limit: int, buffers: GraphBuffers) -> tuple[int, bool]:
    """Return a lower bound on the number of cycles through `root`, and whether it is exact.

    It is exact if the rest of `component` is acyclic. Edges to vertices that a depth-first search finished earlier form
    an acyclic graph, whose paths are all simple and can be counted in one pass.
    """
    vertex, depth, is_exact = root, 0, True
    unvisited, finished = without_vertex(component, root), make_empty_set(buffers.successors)
    while True:
        successors = get_set(buffers.successors, vertex)
        if successors & unvisited:
            buffers.path[depth] = vertex
            vertex, depth = get_lowest_vertex(successors & unvisited), depth + 1
            unvisited = without_vertex(unvisited, vertex)
            continue
        path_count = as_int(root in successors)
        for successor in successors & finished:
            path_count += buffers.path_counts[successor]
        is_exact &= not without_vertex(successors & component, root) - finished
        if depth == 0 or path_count >= limit:  # the root reaches this vertex along the search tree
            return path_count, is_exact
        buffers.path_counts[vertex], finished = path_count, with_vertex(finished, vertex)
        depth -= 1
        vertex = buffers.path[depth]


@kernel_helper
def _count_cycles_through(root: int, component: Vertices, limit: int, buffers: GraphBuffers) -> int:
    """Count the cycles through `root` by a memoized depth-first search, which stops once it has `limit` or more.

    The number of paths from a vertex to `root` depends only on which of the vertices that its search examined were
    available, so it is reused while those are the same. A vertex without a path stays unavailable until the search
    returns from an ancestor that has one, which bounds the time per cycle.
    """
    for vertex in component:  # this invalidates each count, because `root` is never available
        store_set(buffers.examined, vertex, component)
        store_set(buffers.available, vertex, component)
    vertex, depth, cycles = root, 0, 0
    available = without_vertex(component, root)
    untried = examined = get_set(buffers.successors, root)
    while cycles < limit:
        untried &= available
        if untried:
            successor = get_lowest_vertex(untried)
            untried = without_lowest_vertex(untried)
            if not (available ^ get_set(buffers.available, successor)) & get_set(buffers.examined, successor):
                cycles += buffers.path_counts[successor]
                examined |= get_set(buffers.examined, successor)
                continue
            buffers.path[depth], buffers.path_counts[successor] = vertex, cycles
            store_set(buffers.untried, depth, untried)
            store_set(buffers.examined, vertex, examined)
            store_set(buffers.available, successor, available)
            vertex, depth, available = successor, depth + 1, without_vertex(available, successor)
            untried = examined = get_set(buffers.successors, vertex)
            cycles += root in untried
        elif depth == 0:
            break
        else:
            buffers.path_counts[vertex] = cycles - buffers.path_counts[vertex]
            store_set(buffers.examined, vertex, examined)
            if buffers.path_counts[vertex]:
                available = get_set(buffers.available, vertex)
            depth -= 1
            vertex, untried = buffers.path[depth], get_set(buffers.untried, depth)
            examined |= get_set(buffers.examined, vertex)
    return cycles


@kernel_helper
def _count_cycles(loops: int, pending: int, buffers: GraphBuffers) -> int:
    """Count cycles up to CYCLE_CAP: pop a component, count those through one vertex, remove it, split the rest."""
    cycles = loops
    while pending and cycles < CYCLE_CAP:
        pending -= 1
        component = get_set(buffers.pending, pending)
        if len(component) == 2:
            cycles += 1
            continue
        root = _select_root(component, buffers)
        bound, acyclic = _estimate_cycles_through(root, component, CYCLE_CAP - cycles, buffers)
        if acyclic or cycles + bound >= CYCLE_CAP:
            cycles += bound
        else:
            cycles += _count_cycles_through(root, component, CYCLE_CAP - cycles, buffers)
            if cycles < CYCLE_CAP:
                pending = _push_strong_components(without_vertex(component, root), pending, buffers)
    return min(cycles, CYCLE_CAP)


@kernel_helper
def _measure_graph(
    rows: np.ndarray, cyclic: Vertices, measure_mask: np.ndarray, buffers: GraphBuffers, measures: np.ndarray
) -> Vertices:
    """Write the measures in `measure_mask` to `measures`.

    `cyclic` contains every vertex on a cycle that is not a self-loop. Return it, reduced to those if they were found.
    """
    size, edges = len(rows), count_members(rows)
    measures[EDGES], measures[MEAN_DEGREE] = edges, 2 * edges / size
    undirected, directed = (
        measure_mask[BETTI0] | measure_mask[BETTI1],
        measure_mask[STRONG_COMPONENTS] | measure_mask[CYCLES],
    )
    if not (undirected or directed):
        return cyclic
    _load_adjacency(rows, buffers)
    loops = edges - count_members(buffers.successors)
    if directed:
        if cyclic:
            cyclic &= compute_union(buffers.successors) & compute_union(buffers.predecessors)
        pending = _push_strong_components(cyclic, as_int(0), buffers)
        cyclic = make_empty_set(rows)
        for index in range(pending):
            cyclic |= get_set(buffers.pending, index)
        measures[STRONG_COMPONENTS] = pending + size - len(cyclic)
        if measure_mask[CYCLES]:
            measures[CYCLES] = _count_cycles(loops, pending, buffers)
    if undirected:
        measures[BETTI0], measures[BETTI1] = _compute_betti_numbers(size, loops, buffers)
    return cyclic


@kernel
def _measure_window_graphs(
    graphs: np.ndarray,
    lengths: np.ndarray,
    heads: np.ndarray,
    measure_mask: np.ndarray,
    buffers: GraphBuffers,
    measures: np.ndarray,
) -> None:
    """Measure every graph. A head's graphs are read in ascending threshold order, so each is a subgraph of the last."""
    for window in range(len(graphs)):
        size = as_int(lengths[window])
        head, cyclic = -1, make_empty_set(graphs)
        for graph in range(len(heads) - 1, -1, -1):
            if heads[graph] != head:
                head, cyclic = heads[graph], make_vertex_range(graphs, size)
            rows = graphs[window, graph][:size]
            for vertex in range(0, size, _CACHE_LINE_BITS // get_set_bits(rows)):
                prefetch_value(rows, vertex - graphs.shape[2])  # the next graph to be read
            cyclic = _measure_graph(rows, cyclic, measure_mask[graph], buffers, measures[window, graph])
