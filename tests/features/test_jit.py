import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.extended

_PROGRAM = """
import sys
import numpy as np
from tda.features.cpu.jit import kernel

@kernel
def increment(values):
    values[0] += 1
    return values

for dtype in sys.argv[1:]:
    print(increment(np.ones(1, dtype))[0], increment.stats.cache_hits.total(), "numba.np.linalg" in sys.modules)
"""


def run_kernel(directory, dtypes, **environment):
    """Return a line for each dtype: the result, the cache hits, and whether the compiler's registries are loaded."""
    (path := directory / "program.py").write_text(_PROGRAM)
    environment = os.environ | {"NUMBA_CACHE_DIR": ""} | environment
    return subprocess.check_output([sys.executable, path, *dtypes], env=environment, text=True).splitlines()


def test_cached_kernel_loads_without_the_compiler_which_still_works_afterwards(tmp_path):
    assert run_kernel(tmp_path, ["int64"]) == ["2 0 True"]
    assert run_kernel(tmp_path, ["int64", "float32"]) == ["2 1 False", "2.0 1 True"]


def test_kernel_runs_without_a_cache_directory(tmp_path):
    assert run_kernel(tmp_path, ["int64"], NUMBA_CACHE_LOCATOR_CLASSES="UserProvidedCacheLocator") == ["2 0 True"]
    assert not list(tmp_path.rglob("*.nbi"))
