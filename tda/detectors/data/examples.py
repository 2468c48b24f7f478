"""Labelled windows with their features: the input of the training methods."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np

from tda.detectors.data.matrix import BLOCK_ROWS, Matrix, open_matrix, split_row_range
from tda.detectors.dataset import FeatureDataset
from tda.text.windows import Windows


@dataclass(frozen=True)
class MatrixSpan:
    """The matrix rows, from `start`, that hold the windows of the documents at `row_indices` of a dataset."""

    start: int
    windows: Windows
    row_indices: np.ndarray

    @property
    def stop(self) -> int:
        return self.start + len(self.windows.tokens)

    @property
    def window_row_indices(self) -> np.ndarray:
        """The dataset row index of each window's document."""
        return np.repeat(self.row_indices, np.diff(self.windows.offsets))

    def get_blocks(self) -> list[slice]:
        return split_row_range(self.start, self.stop, BLOCK_ROWS)


@contextmanager
def open_spans(
    dataset: FeatureDataset, columns: Sequence[str], splits: Sequence[np.ndarray], memory_bytes: int
) -> Iterator[tuple[Matrix, list[MatrixSpan]]]:
    """Yield a matrix with the windows of `splits`, each an array of row indices, and one span per split."""
    window_count = int(dataset.rows.window_counts[np.concatenate(splits)].sum())
    with open_matrix(window_count, len(columns), memory_bytes) as matrix:
        yield matrix, _load_spans(dataset, columns, splits, matrix)


def _load_spans(
    dataset: FeatureDataset, columns: Sequence[str], splits: Sequence[np.ndarray], matrix: Matrix
) -> list[MatrixSpan]:
    window_counts = dataset.rows.window_counts
    order = np.concatenate(splits)
    first_matrix_rows = np.full(len(window_counts), -1)
    first_matrix_rows[order] = np.cumsum(window_counts[order]) - window_counts[order]
    spans = np.empty((3, matrix.shape[0]), np.int64)
    for row_indices, windows, features in dataset.iter_features(columns, first_matrix_rows >= 0):
        batch_spans = np.array([windows.starts, windows.ends, windows.tokens])
        for first, (start, stop) in zip(
            first_matrix_rows[row_indices].tolist(), pairwise(windows.offsets.tolist()), strict=True
        ):
            matrix[first : first + stop - start] = features[start:stop]
            spans[:, first : first + stop - start] = batch_spans[:, start:stop]
    loaded = []
    for split in splits:
        start, offsets = int(first_matrix_rows[split[0]]), np.concatenate([[0], np.cumsum(window_counts[split])])
        loaded.append(MatrixSpan(start, Windows(offsets, *spans[:, start : start + offsets[-1]]), split))
    return loaded


@dataclass(frozen=True, eq=False)
class LabelledWindows:
    """The windows at the ascending `rows` of `matrix`. The other arrays have one entry per window."""

    matrix: Matrix
    columns: tuple[str, ...]
    rows: np.ndarray
    tokens: np.ndarray
    machine: np.ndarray
    generators: np.ndarray
    domains: np.ndarray

    @classmethod
    def from_span(cls, span: MatrixSpan, dataset: FeatureDataset, matrix: Matrix, columns: Sequence[str]) -> Self:
        row_metadata = (dataset.rows.machine, dataset.rows.generators, dataset.rows.domains)
        machine, generators, domains = (array[span.window_row_indices] for array in row_metadata)
        rows = np.arange(span.start, span.stop)
        return cls(matrix, tuple(columns), rows, span.windows.tokens, machine, generators, domains)

    def __len__(self) -> int:
        return len(self.rows)

    def select_windows(self, selection: np.ndarray) -> Self:
        """Return the windows that `selection`, a mask or ascending indices, selects."""
        return replace(
            self,
            rows=self.rows[selection],
            tokens=self.tokens[selection],
            machine=self.machine[selection],
            generators=self.generators[selection],
            domains=self.domains[selection],
        )

    def iter_blocks(self, columns: Sequence[str]) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield, for each matrix block, its slice of these windows and their float32 [windows, columns] values."""
        index_by_name = {name: position for position, name in enumerate(self.columns)}
        column_indices = np.array([index_by_name[name] for name in columns])
        for block in split_row_range(self.rows[0], self.rows[-1] + 1, BLOCK_ROWS):
            window_slice = slice(*np.searchsorted(self.rows, [block.start, block.stop]))
            if window_slice.start < window_slice.stop:
                yield (
                    window_slice,
                    self.matrix[block].take(column_indices, axis=1)[self.rows[window_slice] - block.start],
                )
