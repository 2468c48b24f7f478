import pytest


@pytest.mark.ray
@pytest.mark.usefixtures("embedded_ray")
def test_new_worker_retries_refused_connection_until_deadline():
    """An encoder's first request can be the one that stores its first scored shard."""
    import ray

    def measure_retry_seconds():
        from contextlib import suppress
        from unittest.mock import patch

        from tda.io.storage import Unreachable
        from tda.io.storage.s3 import S3Storage
        from tests.support.simulated_clock import SimulatedClock

        with patch("tda.io.storage.s3.retries.time", SimulatedClock()) as clock, suppress(Unreachable):
            S3Storage("http://127.0.0.1:1").stat("s3://bucket/a")
        return clock.seconds

    assert ray.get(ray.remote(measure_retry_seconds).remote()) == pytest.approx(60)
