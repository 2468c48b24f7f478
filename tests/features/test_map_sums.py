import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from tda.features import topology
from tda.features.cpu.map_sums import HostMapSums
from tda.features.device.patterns import sum_maps
from tests.support.datasets.attention_maps import DEFAULT_SETTINGS, make_full_mask


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="torch adds in another order on this CPU"
)
@pytest.mark.parametrize("token_count", [32, 96, 128, 160, 256, 288, 512])
def test_float32_sums_equal_those_of_torch(monkeypatch, token_count):
    monkeypatch.setattr(topology, "_MAX_CHUNK_WEIGHTS", 2 * token_count**2)
    padded_maps = np.random.default_rng(token_count).random((3, token_count + 1, token_count + 1), np.float32) ** 4
    maps = padded_maps[:, :-1, :-1]
    maps[2, -1, -1] = -0.5
    sums = HostMapSums.allocate_arrays(3, token_count)
    topology.compute_topology(maps, ~make_full_mask(3), DEFAULT_SETTINGS, sums)
    expected = sum_maps(torch.tensor(maps[np.newaxis]).contiguous(), DEFAULT_SETTINGS)
    assert_array_equal(sums.row_norms, expected.row_norms[0])
    assert_array_equal(sums.column_sums[:, :token_count], expected.column_sums[0, :, 0])
    assert_allclose(sums.diagonal_sums, expected.diagonal_sums[0], rtol=1e-14)
    assert sums.has_negative_weight.tolist() == [False, False, True]


def test_unsupported_token_count_is_rejected():
    with pytest.raises(ValueError, match="multiple of 32; got 40"):
        HostMapSums.allocate_arrays(1, 40)
