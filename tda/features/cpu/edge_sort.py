"""Radix-sort the edges of a filtration by distance, within a kernel."""

import numpy as np

from tda.features.cpu.jit import kernel_helper, kernel_subroutine
from tda.features.cpu.weight_rows import prefetch_value
from tda.features.packed import VERTEX_BITS

DIGIT_BITS = 8  # three digits hold a distance in ticks
DIGIT_COUNT = 3
_FIRST_DIGIT_BYTE = 2 * VERTEX_BITS // 8  # in a little-endian edge


@kernel_helper
def _get_digit(edges: np.ndarray, index: int, digit_index: int) -> int:
    return edges.view(np.uint8)[np.uint64(8 * index + _FIRST_DIGIT_BYTE + digit_index)]


@kernel_helper
def _increment_offset(offsets: np.ndarray, digit: int) -> int:
    """Increment `offsets[digit]`, and return its previous value."""
    offset = offsets[digit]
    offsets[digit] = offset + 1
    return offset


@kernel_helper
def _distribute_edges(edges: np.ndarray, digit_index: int, offsets: np.ndarray, output: np.ndarray) -> None:
    """Copy `edges` to `output`, stably sorted by one digit. `offsets` has the first index for each digit value.

    It takes four edges at a time, because a load that follows a store to a computed address often has to wait.
    """
    for group in range(len(edges) >> 2):
        index = 4 * group
        a, b = _get_digit(edges, index, digit_index), _get_digit(edges, index + 1, digit_index)
        c, d = _get_digit(edges, index + 2, digit_index), _get_digit(edges, index + 3, digit_index)
        a, b = _increment_offset(offsets, a), _increment_offset(offsets, b)
        c, d = _increment_offset(offsets, c), _increment_offset(offsets, d)
        output[a], output[b], output[c], output[d] = edges[index], edges[index + 1], edges[index + 2], edges[index + 3]
    for index in range(len(edges) & ~3, len(edges)):
        output[_increment_offset(offsets, _get_digit(edges, index, digit_index))] = edges[index]


@kernel_subroutine
def sort_edges(edges: np.ndarray, offsets: np.ndarray, temporary: np.ndarray, output: np.ndarray) -> None:
    """Radix-sort `edges` into `output`, least significant digit first. It overwrites `edges`."""
    low, middle, high = offsets[0], offsets[1], offsets[2]
    for digit in range(1 << DIGIT_BITS):
        low[digit] = middle[digit] = high[digit] = 0
    for index in range(len(edges)):
        prefetch_value(output, index)
        low_digit, middle_digit = _get_digit(edges, index, 0), _get_digit(edges, index, 1)
        high_digit = _get_digit(edges, index, 2)
        low[low_digit] += 1
        middle[middle_digit] += 1
        high[high_digit] += 1
    low_end = middle_end = high_end = 0
    for digit in range(1 << DIGIT_BITS):
        low[digit], low_end = low_end, low_end + low[digit]
        middle[digit], middle_end = middle_end, middle_end + middle[digit]
        high[digit], high_end = high_end, high_end + high[digit]
    _distribute_edges(edges, 0, low, temporary)
    _distribute_edges(temporary[: len(edges)], 1, middle, edges)
    _distribute_edges(edges, 2, high, output)
