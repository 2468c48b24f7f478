import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tda.errors import TdaError
from tda.features import selfcheck, topology
from tda.features.reference import compute_barcodes, compute_distance_matrix
from tests.support.datasets.attention_maps import make_synthetic_maps


@pytest.mark.parametrize("n", [1, 2, 30])
def test_barcodes_match_public_ripser_function(n):
    from ripser import ripser

    for head in make_synthetic_maps(n):
        h0, h1 = ripser(compute_distance_matrix(head), distance_matrix=True)["dgms"]
        assert_array_equal(compute_barcodes(head)[0], h0[np.isfinite(h0[:, 1])])
        assert_array_equal(compute_barcodes(head)[1], h1)


def test_weights_up_to_the_floor_count_as_zero():
    floor = np.float32(0.001)
    above = np.nextafter(floor, np.float32(1))
    distances = compute_distance_matrix(np.array([[0.5, floor, 0], [0, 0, 0], [above, 0.25, 0]], np.float32))
    assert_array_equal(distances, np.array([[0, 1, 1 - above], [1, 0, 0.75], [1 - above, 0.75, 0]], np.float32))


@pytest.mark.extended
@pytest.mark.parametrize(
    ("stage", "feature_name"), [("measure_graphs", "cycles@0.5"), ("compute_bar_statistics", "h1_sum")]
)
def test_self_check_detects_incorrect_kernel(monkeypatch, stage, feature_name):
    selfcheck.check_kernels(512)
    original = getattr(topology, stage)
    monkeypatch.setattr(topology, stage, lambda *arguments: original(*arguments) + 1)
    with pytest.raises(TdaError, match=feature_name):
        selfcheck.check_kernels()


@pytest.mark.slow
def test_concurrent_workers_compile_once(tmp_path):
    command = [sys.executable, "-c", "from tda.features.selfcheck import check_kernels; check_kernels(64)"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "TMPDIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    workers = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    logs = [worker.communicate()[0] for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 0, 0]
    assert sorted("data saved" in log for log in logs) == [False, False, True]
