"""Compute the sums that pattern distances need. `reduction` calls this for each map while the map is in the cache.

`sum_maps` in `device.patterns` is the equivalent in torch. A float32 sum depends on the order of its terms, so this
module adds them in the order of torch's x86 kernels, and a test compares the results bit by bit. That order is regular
only if the token count is a multiple of TOKEN_MULTIPLE.
"""

from typing import NamedTuple, Self

import numpy as np

from tda.features.cpu.jit import kernel_helper, kernel_subroutine
from tda.features.cpu.vertex_sets import make_vertex_range
from tda.features.cpu.weight_rows import add_rows, load_lanes, make_row, reduce_min, store_row, sum_squares, take_minima
from tda.features.packed import get_row_bits

TOKEN_MULTIPLE = 32

_LEVEL_TERMS = 16  # a column sum has three levels of partial sums, and each adds this many terms of the level below


class HostMapSums(NamedTuple):
    """The outputs of `sum_map`."""

    row_norms: np.ndarray  # float32 [heads, n]
    column_sums: np.ndarray  # float32 [heads, row bits]; 0 from n on
    diagonal_sums: np.ndarray  # float64 [heads, 3]: the main diagonal, and those below and above it
    has_negative_weight: np.ndarray  # bool [heads]

    @classmethod
    def allocate_arrays(cls, head_count: int, token_count: int) -> Self:
        if token_count % TOKEN_MULTIPLE:
            raise ValueError(f"token_count must be a multiple of {TOKEN_MULTIPLE}; got {token_count}")
        return cls(
            row_norms=np.empty((head_count, token_count), np.float32),
            column_sums=np.empty((head_count, get_row_bits(token_count)), np.float32),
            diagonal_sums=np.empty((head_count, 3)),
            has_negative_weight=np.empty(head_count, bool),
        )

    def select_heads(self, heads: slice) -> Self:
        return type(self)(*(output[heads] for output in self))


NO_SUMS = HostMapSums.allocate_arrays(0, 0)  # unlike None, it needs no second compilation of a kernel


@kernel_helper
def _sum_diagonals(weights: np.ndarray, size: int, row_stride: int, sums: np.ndarray) -> None:
    main, below, above = np.float64(weights[0]), 0.0, 0.0
    for row in range(1, size):
        index = row * row_stride + row
        main += weights[np.uint64(index)]
        below += weights[np.uint64(index - 1)]
        above += weights[np.uint64(index - row_stride)]
    sums[0], sums[1], sums[2] = main, below, above


@kernel_subroutine
def sum_map(weights: np.ndarray, row_stride: int, sets: np.ndarray, head: int, sums: HostMapSums) -> None:
    """Fill the entries of `sums` for `head`, from the map at the start of the flat array `weights`.

    `sets` is any array of vertex sets, and gives the width of a row.
    """
    row_norms = sums.row_norms[head]
    size = len(row_norms)
    vertices = make_vertex_range(sets, size)
    minima = top_level = make_row(sets, 0)
    for start in range(0, size, _LEVEL_TERMS**2):
        middle_level = make_row(sets, 0)
        for first_row in range(start, min(start + _LEVEL_TERMS**2, size), _LEVEL_TERMS):
            bottom_level = make_row(sets, 0)
            for row in range(first_row, first_row + _LEVEL_TERMS):
                values = load_lanes(vertices, weights, row * row_stride)
                minima, bottom_level = take_minima(minima, values), add_rows(bottom_level, values)
                row_norms[np.uint64(row)] = sum_squares(values)
            middle_level = add_rows(middle_level, bottom_level)
        top_level = add_rows(top_level, middle_level)
    store_row(sums.column_sums[head], top_level)
    for row in range(size):
        row_norms[row] = np.sqrt(row_norms[row])
    _sum_diagonals(weights, size, row_stride, sums.diagonal_sums[head])
    sums.has_negative_weight[head] = reduce_min(minima) < 0
