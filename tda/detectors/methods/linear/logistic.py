"""Fit the paper's grid of logistic regressions in as many passes over the matrix as the longest single fit needs.

Each cell equals scikit-learn's `LogisticRegression(alpha=1 / C, max_iter=...)` from a cold start: the same objective,
SciPy optimiser and options. A fit with fewer iterations is a prefix of a longer one, so one run per C suffices. The
runs advance in lockstep and share each matrix product.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from tda.detectors.data.matrix import BLOCK_ROWS, Matrix, split_row_range

C_VALUES = (1e-5, 5e-5, 1e-4, 5e-4, 1e-3, 5e-3, 0.01, 0.05, 0.1, 0.5, 1.0)
MAX_ITERATIONS = (1, 2, 3, 5, 10, 100)

_LBFGS_OPTIONS = {"maxiter": max(MAX_ITERATIONS), "maxls": 50, "gtol": 1e-4, "ftol": 64 * np.finfo(float).eps}

Objective = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def fit_grid(
    matrix: Matrix, is_machine: np.ndarray, weights: np.ndarray, pool: Executor, block_rows: int = BLOCK_ROWS
) -> np.ndarray:
    """Fit the first `len(is_machine)` rows. Return float32 [C_VALUES, MAX_ITERATIONS, columns + 1], intercept last."""
    targets = is_machine.astype(np.float64)
    normalised_weights = weights / weights.sum()
    penalties = 1 / (np.array(C_VALUES) * weights.sum())

    def compute_objective(run_indices: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        slopes = points[:, :-1]
        float32_slopes = np.ascontiguousarray(slopes.T, np.float32)

        def compute_block_terms(rows: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            block = matrix[rows]
            margins = (block @ float32_slopes).T + points[:, -1:]
            errors = (expit(margins) - targets[rows]) * normalised_weights[rows]
            losses = (np.logaddexp(0, margins) - targets[rows] * margins) @ normalised_weights[rows]
            return losses, _flush_subnormals(errors) @ block, errors.sum(axis=1)

        loss = penalties[run_indices] * np.square(slopes).sum(axis=1) / 2
        gradient = np.pad(penalties[run_indices, None] * slopes, ((0, 0), (0, 1)))
        # Summed in block order, so that the result does not depend on the number of threads.
        for losses, slope_gradients, intercept_gradients in pool.map(
            compute_block_terms, split_row_range(0, len(targets), block_rows)
        ):
            loss += losses
            gradient[:, :-1] += slope_gradients
            gradient[:, -1] += intercept_gradients
        return loss, gradient

    return np.array(_run_in_lockstep(compute_objective, len(C_VALUES), matrix.shape[1] + 1), np.float32)


def _flush_subnormals(errors: np.ndarray) -> np.ndarray:
    """Return `errors` in float32 with negligible values set to 0, because subnormals slow a matrix product."""
    return np.where(np.abs(errors) < 1e-25, 0, errors).astype(np.float32)


class _LbfgsRun:
    """One L-BFGS run. SciPy calls the objective synchronously, so a run has a thread that blocks on `responses`."""

    def __init__(self) -> None:
        self.requests: SimpleQueue[np.ndarray | None] = SimpleQueue()
        self.responses: SimpleQueue[tuple[float, np.ndarray] | None] = SimpleQueue()

    def run_optimiser(self, parameter_count: int) -> list[np.ndarray]:
        """Return the point after each of `MAX_ITERATIONS`, or the final point if the run converged earlier."""
        snapshots: dict[int, np.ndarray] = {}
        iterations = 0

        def record_iteration(point: np.ndarray) -> None:
            nonlocal iterations
            iterations += 1
            if iterations in MAX_ITERATIONS:
                snapshots[iterations] = point.copy()

        try:
            result = minimize(
                self._request_objective,
                np.zeros(parameter_count),
                method="L-BFGS-B",
                jac=True,
                callback=record_iteration,
                options=_LBFGS_OPTIONS,
            )
        finally:
            self.requests.put(None)
        return [snapshots.get(limit, result.x) for limit in MAX_ITERATIONS]

    def _request_objective(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        self.requests.put(point)
        response = self.responses.get()
        if response is None:
            raise CancelledError
        return response


def _run_in_lockstep(objective: Objective, run_count: int, parameter_count: int) -> Sequence[list[np.ndarray]]:
    """Run the optimisers together. `objective(run_indices, points)` returns the active runs' losses and gradients."""
    runs = [_LbfgsRun() for _ in range(run_count)]
    with ThreadPoolExecutor(run_count) as threads:
        try:
            results = [threads.submit(run.run_optimiser, parameter_count) for run in runs]
            active_indices = list(range(run_count))
            while points := {
                index: point for index in active_indices if (point := runs[index].requests.get()) is not None
            }:
                active_indices = list(points)
                losses, gradients = objective(np.array(active_indices), np.array(list(points.values())))
                for index, loss, gradient in zip(active_indices, losses, gradients, strict=True):
                    runs[index].responses.put((loss, gradient))
        finally:
            for run in runs:
                run.responses.put(None)
    return [result.result() for result in results]
