import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from tda.detectors.data.matrix import open_matrix
from tda.detectors.methods.linear.logistic import C_VALUES, MAX_ITERATIONS, fit_grid


def make_problem():
    generator = np.random.default_rng(0)
    is_machine = generator.random(600) < 0.35
    shared = generator.normal(size=(600, 3)) @ generator.normal(size=(3, 40))
    matrix = generator.normal(size=(600, 40)) + shared / 2 + np.outer(is_machine, generator.normal(size=40)) / 4
    return matrix.astype("f4"), is_machine, generator.choice([1, 0.5, 0.25], 600)


def fit_with_threads(matrix, is_machine, weights, thread_count=1):
    with ThreadPoolExecutor(thread_count) as pool:
        return fit_grid(matrix, is_machine, weights, pool)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_grid_cells_match_cold_start_scikit_learn():
    matrix, is_machine, weights = make_problem()
    for c, cells in zip(C_VALUES, fit_with_threads(matrix, is_machine, weights), strict=True):
        for max_iter, cell in zip(MAX_ITERATIONS, cells, strict=True):
            model = LogisticRegression(alpha=1 / c, max_iter=max_iter).fit(matrix.astype(float), is_machine, weights)
            assert cell == pytest.approx(np.append(model.coef_, model.intercept_), rel=1e-3, abs=1e-6), (c, max_iter)


def test_result_is_independent_of_threads_and_matrix_storage():
    matrix, is_machine, weights = make_problem()
    with open_matrix(*matrix.shape, memory_bytes=0) as on_disk:
        on_disk[0:600] = matrix
        assert not isinstance(on_disk, np.ndarray)
        assert (
            fit_with_threads(on_disk, is_machine, weights, thread_count=3)
            == fit_with_threads(matrix, is_machine, weights)
        ).all()


def test_interrupt_leaks_no_threads():
    class Interrupted:
        shape = (600, 40)

        def __getitem__(self, rows):
            raise KeyboardInterrupt

    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        fit_with_threads(Interrupted(), *make_problem()[1:])
    assert set(threading.enumerate()) <= before
