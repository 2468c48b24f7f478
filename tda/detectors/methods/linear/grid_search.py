"""Fit the linear detector: fit the paper's grid on the train split, and select the best cell on validation."""

from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from typing import Any

import joblib
import numpy as np
from threadpoolctl import threadpool_limits

from tda.detectors.data.examples import MatrixSpan
from tda.detectors.data.matrix import BLOCK_ROWS, Matrix, split_row_range
from tda.detectors.human_ranges import HumanRanges
from tda.detectors.methods.feature_data import FeatureInputs
from tda.detectors.methods.fitting import FitResult
from tda.detectors.methods.linear.detector import LinearDetector, Standardiser
from tda.detectors.methods.linear.logistic import C_VALUES, MAX_ITERATIONS, fit_grid
from tda.detectors.scores import compute_document_scores
from tda.evaluation.metrics import compute_log_loss, compute_point_estimates
from tda.text.windows import Windows

_MAX_THREADS = 16


@dataclass(frozen=True)
class GridCell:
    """One hyperparameter setting of the grid, and its validation metrics."""

    c: float
    max_iter: int
    accuracy: float
    auroc: float
    log_loss: float

    def __str__(self) -> str:
        return f"C = {self.c:g}, max_iter = {self.max_iter}: accuracy {self.accuracy:.3f}, AUROC {self.auroc:.3f}"


def fit_linear_method(inputs: FeatureInputs) -> FitResult:
    """The fit function of the `linear` and `cls` methods."""
    train = inputs.train
    human_ranges = HumanRanges.from_examples(train, train.columns)  # before the matrix is standardised in place
    fields = {"extraction": inputs.extraction, "columns": train.columns, "human_ranges": human_ranges}
    detector, cells, best_cell = fit_linear(
        train.matrix, inputs.train_span, inputs.validation_span, inputs.is_machine, **fields, **inputs.detector_fields
    )
    return FitResult(detector, cells, best_cell)


def fit_linear(
    matrix: Matrix, train: MatrixSpan, validation: MatrixSpan, is_machine: np.ndarray, **base_fields: Any
) -> tuple[LinearDetector, tuple[GridCell, ...], GridCell]:
    """Return the detector, all cells and the best cell. `train` must start at row 0, and is standardised in place."""
    with (
        # BLAS threads gain little on such narrow products, so row blocks are processed in parallel instead.
        threadpool_limits(1, "blas"),
        ThreadPoolExecutor(min(joblib.cpu_count(), _MAX_THREADS)) as pool,
    ):
        standardiser = _standardise_rows(matrix, train.stop, pool)
        models = fit_grid(matrix, is_machine[train.window_row_indices], train.windows.token_fractions, pool).reshape(
            -1, matrix.shape[1] + 1
        )
        margins = np.concatenate([standardiser(matrix[block]) @ models[:, :-1].T for block in validation.get_blocks()])
    cells, best_cell = evaluate_grid(margins + models[:, -1], validation.windows, is_machine[validation.row_indices])
    coefficients = models[cells.index(best_cell)].copy()
    return LinearDetector(standardiser=standardiser, coefficients=coefficients, **base_fields), cells, best_cell


def _standardise_rows(matrix: Matrix, row_count: int, pool: Executor) -> Standardiser:
    """Fit a standardiser to the first `row_count` rows of `matrix`, and apply it to them in place."""
    # Shift by a data row, so that a large mean does not cancel a small variance in floating point.
    origin = matrix[0:1][0].astype(np.float64)

    def compute_sums(rows: slice) -> np.ndarray:
        shifted = matrix[rows] - origin
        return np.array([shifted.sum(axis=0), np.einsum("ij,ij->j", shifted, shifted)])

    def transform_block(rows: slice) -> None:
        matrix[rows] = standardiser(matrix[rows])

    blocks = split_row_range(0, row_count, BLOCK_ROWS)
    mean, mean_square = sum(pool.map(compute_sums, blocks), np.zeros((2, len(origin)))) / row_count
    standardiser = Standardiser.from_moments(origin + mean, np.sqrt(np.maximum(mean_square - mean**2, 0)))
    list(pool.map(transform_block, blocks))
    return standardiser


def evaluate_grid(
    margins: np.ndarray, windows: Windows, is_machine: np.ndarray
) -> tuple[tuple[GridCell, ...], GridCell]:
    """Return all cells and the best cell. `margins` is [validation windows, cells]."""
    cells = []
    for (c, max_iter), window_scores in zip(product(C_VALUES, MAX_ITERATIONS), margins.T, strict=True):
        scores = compute_document_scores(windows, window_scores)
        values = compute_point_estimates(scores, is_machine)
        cells.append(GridCell(c, max_iter, values["accuracy"], values["auroc"], compute_log_loss(scores, is_machine)))
    return tuple(cells), max(cells, key=lambda cell: (cell.accuracy, cell.auroc, -cell.log_loss))
