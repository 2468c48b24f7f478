import shutil
import subprocess
import tempfile

import pytest

from tests.support.autoscaler_scenario import ISOLATE, run_isolated


@pytest.mark.slow
@pytest.mark.ray
def test_commands_scale_an_empty_cluster_and_release_its_nodes(tiny_encoder):
    if not shutil.which("unshare") or subprocess.run([*ISOLATE, "true"], capture_output=True).returncode:
        pytest.skip("needs network and process namespaces")
    # Socket paths are limited to about 100 characters, which pytest's directories would exceed.
    with tempfile.TemporaryDirectory(prefix="tda-", dir="/tmp", ignore_cleanup_errors=True) as directory:
        result = run_isolated(directory, tiny_encoder)
    assert result.returncode == 0, result.stdout + result.stderr
