"""Compute the H0 and H1 barcodes, over Z/2, of the clique filtration of a sorted list of edges.

Every edge carries a label: the sum of H1 classes that a loop picks up by crossing it. The invariant is that the labels
around any triangle sum to zero. A new edge whose ends have no common neighbour joins two components (label zero) or
gives birth to a class (its label). Otherwise each common neighbour offers a two-step path whose label the edge must
share. Where two paths disagree, their sum is a new relation, and the youngest class in it dies.

Adjacent common neighbours already agree, so one path is read for each component that they form. A dead class is
replaced by the rest of its relation whenever a label is read.

Edges labelled zero cost almost nothing, so labels are also updated eagerly, to detect those that have become zero. Each
labelled edge is listed under the youngest class of its label, and is updated when that class dies. No result depends on
these updates, so each filtration has a fixed budget for them, which bounds their time and memory.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe import numbers

from tda.features.cpu.jit import as_input, as_int, kernel, kernel_helper, kernel_subroutine
from tda.features.cpu.vertex_sets import (
    Vertices,
    add_vertex,
    get_lowest_vertex,
    get_set,
    get_set_dtype,
    make_empty_set,
    remove_vertex,
    store_set,
    with_vertex,
    without_vertex,
)
from tda.features.packed import TICKS, VERTEX_BITS, PackedMaps, TopologyWorkload

_leading_zeros: Any = numbers.leading_zeros

_ZERO_LABEL = 0  # the label of the empty sum
_POOL_FULL = -1  # returned instead of a count when the pool is full
_END_OF_LIST = -1
_INITIAL_POOL_SIZE = 1 << 14
_UPDATE_BUDGET_PER_VERTEX = 32  # in label words
# A label is a bitset of classes, stored as a run of its non-zero 64-bit words, the youngest first. It is identified by
# the index of its first word in the pool.
_WORD_DTYPE = np.dtype([("classes", np.uint64), ("offset", np.uint32), ("is_last", np.uint32)])
# `first_edge` starts the list of a live class. Once the class is dead, the label `replacement` replaces it.
_CLASS_DTYPE = np.dtype([("birth", "i4"), ("death", "i4"), ("replacement", "u4"), ("first_edge", "i4")])
_LIST_NODE_DTYPE = np.dtype([("next_edge", "i4"), ("u", "u2"), ("v", "u2")])


class Filtrations(NamedTuple):
    edges: np.ndarray
    edge_counts: np.ndarray  # [windows * heads]
    radii: np.ndarray  # [windows * heads]
    lengths: np.ndarray  # [windows]
    with_h1: np.ndarray  # [heads]


class PersistenceBuffers(NamedTuple):
    """Work arrays. Classes are numbered by birth, and an edge creates at most one, so one entry per edge suffices."""

    neighbours: np.ndarray  # sets, by vertex
    labelled: np.ndarray  # sets, by vertex: neighbours across an edge whose label may not be zero
    labels: np.ndarray  # [vertex, vertex]; valid only for the pairs in `labelled`
    components: np.ndarray  # by vertex
    classes: np.ndarray
    list_nodes: np.ndarray  # by edge index
    dead: np.ndarray  # one bit per class
    total: np.ndarray  # one bit per class: the sum being built, all zeros between uses
    pool: np.ndarray
    update_budget: int  # the number of label words that eager updates may process in one filtration
    remaining_budget: np.ndarray  # one element


def find_bars(packed: PackedMaps, workload: TopologyWorkload) -> tuple[np.ndarray, np.ndarray]:
    """Return the finite bars of positive length, as float32 [bars, 2], and their index ranges.

    The ranges are int64 [windows * filtrations, 2, 2]: the start and end for H0 and H1 of each filtration.
    """
    tokens, row_bytes = packed.graphs.shape[2:]
    count, max_edge_count = packed.radii.size, int(packed.edge_counts.max())
    filtrations = Filtrations(
        as_input(packed.edges, np.int64),
        as_input(packed.edge_counts.ravel(), np.int32),
        as_input(packed.radii.ravel(), np.int32),
        as_input(packed.lengths, np.int32),
        workload.with_h1,
    )
    bars = np.empty((count * tokens + len(packed.edges), 2), np.float32)  # H0 per vertex, H1 per edge
    spans = np.empty((count, 2, 2), np.int64)
    sets, words = get_set_dtype(8 * row_bytes), max_edge_count // 64 + 1
    update_budget = _UPDATE_BUDGET_PER_VERTEX * tokens
    # The worst-case total size of the labels is far above the typical one. So the kernel checks capacity before each
    # write, and returns at the filtration that overflows the pool.
    pool_size, completed_count = _INITIAL_POOL_SIZE, 0
    while completed_count < count:
        buffers = PersistenceBuffers(
            neighbours=np.empty(tokens, sets),
            labelled=np.empty(tokens, sets),
            labels=np.empty((tokens, tokens), np.uint32),
            components=np.empty(tokens, np.min_scalar_type(8 * row_bytes - 1)),
            classes=np.empty(max_edge_count, _CLASS_DTYPE),
            list_nodes=np.empty(max_edge_count, _LIST_NODE_DTYPE),
            dead=np.empty(words, np.uint64),
            total=np.zeros(words, np.uint64),
            pool=np.empty(pool_size + update_budget, _WORD_DTYPE),
            update_budget=update_budget,
            remaining_budget=np.empty(1, np.int64),
        )
        completed_count = _find_remaining_bars(filtrations, completed_count, buffers, bars, spans)
        pool_size *= 8
    return bars, spans


@kernel_helper
def _make_bit(position: int) -> np.uint64:
    return np.uint64(1) << np.uint64(position & 63)


@kernel_helper
def _find_highest_bit(bits: np.uint64) -> int:
    return 63 - as_int(_leading_zeros(bits))


@kernel_helper
def _write_word(pool: np.ndarray, index: int, word_index: int, classes: np.uint64, is_last: bool) -> None:
    word = pool[np.uint64(index)]
    word.offset, word.classes, word.is_last = word_index, classes, is_last


@kernel_helper
def _add_label(label: int, buffers: PersistenceBuffers) -> None:
    """Add a label to the running total."""
    while True:
        word = buffers.pool[np.uint64(label)]
        buffers.total[word.offset] ^= word.classes
        if word.is_last:
            return
        label += 1


@kernel_helper
def _write_sum(terms: tuple[int, ...], start: int, buffers: PersistenceBuffers) -> int:
    """Write the sum of the labels `terms`, in live classes only, to the pool at `start`. Return its word count.

    A replacement holds only older classes, so one pass from the youngest to the oldest suffices.
    """
    total, youngest, end = buffers.total, 0, start
    for label in terms:
        _add_label(label, buffers)
        youngest = max(youngest, as_int(buffers.pool[np.uint64(label)].offset))
    for word_index in range(youngest, -1, -1):
        if not total[word_index]:
            continue
        while total[word_index] & buffers.dead[word_index]:
            position = _find_highest_bit(total[word_index] & buffers.dead[word_index])
            total[word_index] ^= _make_bit(position)
            _add_label(as_int(buffers.classes[np.uint64(64 * word_index + position)].replacement), buffers)
        _write_word(buffers.pool, end, word_index, total[word_index], False)
        end += total[word_index] != 0
        total[word_index] = 0
    buffers.pool[np.uint64(end - 1)].is_last = True  # already true if the sum is empty
    return end - start


@kernel_helper
def _write_path_sum(terms: tuple[int, int, int], start: int, buffers: PersistenceBuffers) -> int:
    """Do what `_write_sum` does, with one branch in the usual case: all classes are in one word, and none is dead."""
    offset, classes, is_one_word = 0, np.uint64(0), True
    for label in terms:
        offset |= as_int(buffers.pool[np.uint64(label)].offset)
    for label in terms:
        word = buffers.pool[np.uint64(label)]
        classes ^= word.classes
        is_one_word &= (word.is_last != 0) & ((word.offset == offset) | (label == _ZERO_LABEL))
    if not is_one_word or classes & buffers.dead[np.uint64(offset)]:
        return _write_sum(terms, start, buffers)
    _write_word(buffers.pool, start, offset, classes, True)
    return as_int(classes != 0)


@kernel_helper
def _get_label(u: int, v: int, buffers: PersistenceBuffers) -> int:
    """Return the label of an edge. A product gives _ZERO_LABEL without a branch, which would often mispredict."""
    return as_int(buffers.labels[np.uint64(u), np.uint64(v)]) * (v in get_set(buffers.labelled, u))


@kernel_helper
def _get_youngest_class(label: int, buffers: PersistenceBuffers) -> int:
    word = buffers.pool[np.uint64(label)]
    return 64 * as_int(word.offset) + _find_highest_bit(word.classes)


@kernel_helper
def _store_label(edge_index: int, label: int, buffers: PersistenceBuffers) -> None:
    """Store a non-zero `label` of live classes, and list the edge under its youngest class."""
    node = buffers.list_nodes[np.uint64(edge_index)]
    youngest = buffers.classes[np.uint64(_get_youngest_class(label, buffers))]
    buffers.labels[node.u, node.v] = buffers.labels[node.v, node.u] = label
    node.next_edge, youngest.first_edge = youngest.first_edge, edge_index


@kernel_helper
def _label_new_edge(edge_index: int, u: int, v: int, label: int, buffers: PersistenceBuffers) -> None:
    node = buffers.list_nodes[np.uint64(edge_index)]
    node.u, node.v = u, v
    _store_label(edge_index, label, buffers)
    add_vertex(buffers.labelled, u, v)
    add_vertex(buffers.labelled, v, u)


@kernel_helper
def _update_listed_edges(dead_class: int, pool_end: int, buffers: PersistenceBuffers) -> int:
    """Replace `dead_class` in the labels of the edges in its list, and return the new `pool_end`.

    An edge that the budget does not cover keeps its label, which is still valid, and is not listed again.
    """
    record = buffers.classes[np.uint64(dead_class)]
    next_edge, budget = as_int(record.first_edge), buffers.remaining_budget[0]
    while next_edge != _END_OF_LIST:
        edge_index, node = next_edge, buffers.list_nodes[np.uint64(next_edge)]
        next_edge, label = as_int(node.next_edge), as_int(buffers.labels[node.u, node.v])
        word = buffers.pool[np.uint64(label)]
        max_word_count = as_int(word.offset) + 1
        if (word.is_last != 0) & (word.classes == _make_bit(dead_class)):  # the usual case: `dead_class` alone
            label, budget = as_int(record.replacement), budget - 1
        elif max_word_count <= min(budget, len(buffers.pool) - pool_end):
            word_count = _write_sum((label,), pool_end, buffers)
            label = pool_end if word_count else _ZERO_LABEL
            pool_end, budget = pool_end + word_count, budget - max_word_count
        else:
            continue
        if label == _ZERO_LABEL:
            remove_vertex(buffers.labelled, node.u, node.v)
            remove_vertex(buffers.labelled, node.v, node.u)
        elif budget > 0:
            _store_label(edge_index, label, buffers)
    buffers.remaining_budget[0] = budget
    return pool_end


@kernel_helper
def _kill_youngest(relation: int, distance: int, buffers: PersistenceBuffers) -> int:
    """Mark the youngest class of `relation` as dead, and return it. The rest of `relation` becomes its replacement."""
    dead_class, word = _get_youngest_class(relation, buffers), buffers.pool[np.uint64(relation)]
    word.classes ^= _make_bit(dead_class)
    buffers.dead[word.offset] |= _make_bit(dead_class)
    record = buffers.classes[np.uint64(dead_class)]
    record.death = distance
    if word.classes:
        record.replacement = relation
    else:  # a label must start with a non-zero word
        record.replacement = _ZERO_LABEL if word.is_last else relation + 1
    return dead_class


@kernel_helper
def _find_unreachable(reached: Vertices, unseen: Vertices, neighbours: np.ndarray) -> Vertices:
    """Return the vertices of `unseen` that no path through `unseen` connects to `reached`."""
    while unseen and reached:
        before = unseen
        for vertex in reached:
            unseen -= get_set(neighbours, vertex)
            if not unseen:
                break
        reached = before - unseen
    return unseen


@kernel_helper
def _fill_triangles(
    edge_index: int, edge: int, common: Vertices, pool_end: int, buffers: PersistenceBuffers
) -> tuple[int, int]:
    """Label a new edge whose endpoints have `common` neighbours. Return the new `pool_end` and the death count."""
    distance, u, v = _unpack_edge(edge)
    unseen = common & (get_set(buffers.labelled, u) | get_set(buffers.labelled, v))
    if not unseen:
        return pool_end, 0
    unlabelled = common - unseen
    unseen = _find_unreachable(unlabelled, unseen, buffers.neighbours)
    label, has_label, deaths = as_int(_ZERO_LABEL), bool(unlabelled), 0
    while unseen:
        if pool_end + len(buffers.total) > len(buffers.pool):
            return _POOL_FULL, deaths
        via = get_lowest_vertex(unseen)
        unseen = _find_unreachable(
            with_vertex(make_empty_set(buffers.neighbours), via), without_vertex(unseen, via), buffers.neighbours
        )
        path_sum = pool_end
        terms = _get_label(u, via, buffers), _get_label(v, via, buffers), label
        pool_end += _write_path_sum(terms, path_sum, buffers)
        is_nonzero = pool_end > path_sum
        if is_nonzero and has_label:
            pool_end = _update_listed_edges(_kill_youngest(path_sum, distance, buffers), pool_end, buffers)
            deaths += 1
        elif is_nonzero:
            label = path_sum
            _label_new_edge(edge_index, u, v, label, buffers)
        has_label = True
    return pool_end, deaths


@kernel_helper
def _merge_components(components: np.ndarray, u: int, v: int) -> None:
    """Relabel every member of one component. That vectorizes, and is faster here than a branching union-find."""
    kept, merged = components[u], components[v]
    for vertex in range(len(components)):
        components[vertex] = kept if components[vertex] == merged else components[vertex]


@kernel_helper
def _append_bar(bars: np.ndarray, end: int, birth: int, death: int) -> int:
    """Append a bar unless its length is zero. Return the new `end`."""
    bars[np.uint64(end), 0], bars[np.uint64(end), 1] = birth / TICKS, death / TICKS
    return end + (death != birth)


@kernel_helper
def _unpack_edge(edge: int) -> tuple[int, int, int]:
    mask = (1 << VERTEX_BITS) - 1
    return edge >> 2 * VERTEX_BITS, edge >> VERTEX_BITS & mask, edge & mask


@kernel_helper
def _reset_labels(size: int, buffers: PersistenceBuffers) -> None:
    """Set all labels to zero, which is valid while no class is alive."""
    for vertex in range(size):
        store_set(buffers.labelled, vertex, make_empty_set(buffers.labelled))


@kernel_helper
def _reset_buffers(size: int, buffers: PersistenceBuffers) -> None:
    _reset_labels(size, buffers)
    for vertex in range(size):
        store_set(buffers.neighbours, vertex, make_empty_set(buffers.neighbours))
        buffers.components[vertex] = vertex
    for word_index in range(len(buffers.dead)):
        buffers.dead[word_index] = 0
    _write_word(buffers.pool, _ZERO_LABEL, 0, np.uint64(0), True)
    buffers.remaining_budget[0] = buffers.update_budget


@kernel_subroutine
def _find_filtration_bars(
    edges: np.ndarray, size: int, radius: int, with_h1: bool, buffers: PersistenceBuffers, bars: np.ndarray
) -> tuple[int, int]:
    """Write one filtration's H0 bars, then its H1 bars. Return the end index of each, or _POOL_FULL."""
    _reset_buffers(size, buffers)
    components, birth_count, live_count, pool_end, end = size, 0, 0, as_int(1), as_int(0)
    for index in range(len(edges)):
        edge = edges[index]
        distance, u, v = _unpack_edge(edge)
        common = get_set(buffers.neighbours, u) & get_set(buffers.neighbours, v)
        add_vertex(buffers.neighbours, u, v)
        add_vertex(buffers.neighbours, v, u)
        if common:
            if live_count:
                pool_end, deaths = _fill_triangles(index, edge, common, pool_end, buffers)
                if pool_end == _POOL_FULL:
                    return _POOL_FULL, _POOL_FULL
                live_count -= deaths
                if not live_count:
                    _reset_labels(size, buffers)
        elif buffers.components[u] != buffers.components[v]:
            _merge_components(buffers.components, u, v)
            components -= 1
            end = _append_bar(bars, end, as_int(0), distance)
        elif with_h1:
            if pool_end == len(buffers.pool):
                return _POOL_FULL, _POOL_FULL
            new_class = buffers.classes[birth_count]
            new_class.birth, new_class.death, new_class.first_edge = distance, radius, _END_OF_LIST
            _write_word(buffers.pool, pool_end, birth_count >> 6, _make_bit(birth_count), True)
            _label_new_edge(index, u, v, pool_end, buffers)
            birth_count, live_count, pool_end = birth_count + 1, live_count + 1, pool_end + 1
    for _ in range(components - 1):
        end = _append_bar(bars, end, as_int(0), radius)
    h0_end = end
    for index in range(birth_count):
        end = _append_bar(bars, end, buffers.classes[index].birth, buffers.classes[index].death)
    return h0_end, end


@kernel
def _find_remaining_bars(
    filtrations: Filtrations, completed_count: int, buffers: PersistenceBuffers, bars: np.ndarray, spans: np.ndarray
) -> int:
    """Process the filtrations from `completed_count` until the pool is full. Return the new `completed_count`."""
    edge_end = 0
    for index in range(len(spans)):
        edge_start, edge_end = edge_end, edge_end + filtrations.edge_counts[index]
        if index >= completed_count:
            edges, start = filtrations.edges[edge_start:edge_end], spans[index - 1, 1, 1] if index else 0
            window, head = divmod(index, len(filtrations.with_h1))
            size, radius = as_int(filtrations.lengths[window]), as_int(filtrations.radii[index])
            h0_end, h1_end = _find_filtration_bars(
                edges, size, radius, filtrations.with_h1[head], buffers, bars[start:]
            )
            if h0_end == _POOL_FULL:
                return index
            spans[index, 0, 0], spans[index, 0, 1] = start, start + h0_end
            spans[index, 1, 0], spans[index, 1, 1] = start + h0_end, start + h1_end
    return len(spans)
