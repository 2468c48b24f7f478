"""Fixtures of the pipeline and workflow tests."""

import math

import pytest

from tests.support.pipeline_harness import PipelineHarness, prefer_in_process
from tests.support.scan_harness import CliScanHarness


@pytest.fixture(autouse=True)
def disable_timed_checkpoints(monkeypatch):
    """Disable timed checkpoints, so that the number of state writes does not depend on the machine's speed."""
    monkeypatch.setattr("tda.pipeline.state.checkpoints._MIN_INTERVAL_SECONDS", math.inf)


@pytest.fixture
def cli(tmp_path, monkeypatch):
    return CliScanHarness(tmp_path, monkeypatch)


@pytest.fixture
def use_ray(request, monkeypatch):
    """Return True in a test marked `ray`. Any other test runs in process."""
    if request.node.get_closest_marker("ray"):
        request.getfixturevalue("embedded_ray")
        return True
    prefer_in_process(monkeypatch)
    return False


@pytest.fixture
def harness(tmp_path, use_ray):
    return PipelineHarness(tmp_path, tmp_path / "logs", use_ray=use_ray)


@pytest.fixture
def s3_harness(tmp_path, use_ray, s3):
    return PipelineHarness(s3.uri, tmp_path / "logs", s3.endpoint, use_ray=use_ray)


@pytest.fixture(params=["harness", pytest.param("s3_harness", marks=pytest.mark.s3)])
def any_harness(request):
    return request.getfixturevalue(request.param)
