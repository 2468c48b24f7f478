"""A float32 matrix that may be larger than memory."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from tda.errors import TdaError

BLOCK_ROWS = 256
ROUNDING_TOLERANCE = 1e-6


class Matrix(Protocol):
    """A matrix that is read and written by row slices, from any thread. An ndarray satisfies it."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...

    def __setitem__(self, rows: slice, values: np.ndarray, /) -> None: ...


@contextmanager
def open_matrix(row_count: int, column_count: int, memory_bytes: int) -> Iterator[Matrix]:
    """Yield a matrix in memory if it fits in `memory_bytes`, or else in an unlinked file, which a kill cannot leak."""
    if row_count * column_count * 4 <= memory_bytes:
        yield np.empty((row_count, column_count), np.float32)
    else:
        with tempfile.TemporaryFile() as file:
            yield _FileMatrix(file.fileno(), (row_count, column_count))


def split_row_range(start: int, stop: int, block_rows: int) -> list[slice]:
    return [slice(first, min(first + block_rows, stop)) for first in range(start, stop, block_rows)]


def find_variable_columns(mean: np.ndarray, deviation: np.ndarray, tolerance: float = ROUNDING_TOLERANCE) -> np.ndarray:
    """Return the mask of columns whose `deviation` exceeds rounding error, which is `tolerance` relative to `mean`."""
    return deviation > tolerance * np.maximum(np.abs(mean), 0.1)


class _FileMatrix:
    """Uses pread and pwrite: a memory map would count as resident memory, and raise SIGBUS on a full disk."""

    def __init__(self, descriptor: int, shape: tuple[int, int]) -> None:
        self.shape = shape
        self._descriptor = descriptor
        self._row_bytes = shape[1] * 4

    def __getitem__(self, rows: slice) -> np.ndarray:
        data = os.pread(self._descriptor, (rows.stop - rows.start) * self._row_bytes, rows.start * self._row_bytes)
        return np.frombuffer(data, np.float32).reshape(rows.stop - rows.start, self.shape[1])

    def __setitem__(self, rows: slice, values: np.ndarray) -> None:
        remaining, end = memoryview(values.tobytes()), rows.stop * self._row_bytes
        try:
            while remaining:
                remaining = remaining[os.pwrite(self._descriptor, remaining, end - len(remaining)) :]
        except OSError as error:
            raise TdaError(
                f"cannot store {self.shape[0] * self._row_bytes / 1e9:.1f} GB of features in {tempfile.gettempdir()}: "
                f"{error.strerror}. Set TMPDIR to a directory with that much free space."
            ) from error
