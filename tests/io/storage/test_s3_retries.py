"""Retry deadlines and timeouts. Backoff runs on a simulated clock."""

import math
import socket

import pytest

from tda.errors import UsageError
from tda.io.storage import StorageError, Unreachable
from tda.io.storage.s3 import S3Storage
from tests.support.s3.faulty_proxy import build_error_response, start_faulty_proxy
from tests.support.simulated_clock import SimulatedClock


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr("tda.io.storage.s3.retries.time", simulated := SimulatedClock())
    return simulated


@pytest.mark.parametrize("status", [429, 500, 503])
def test_head_request_succeeds_after_59_second_outage(faulty_s3, clock, status):
    faulty_s3.intercept = lambda _: clock.seconds < 59 and build_error_response(status, "Unavailable")
    assert S3Storage(faulty_s3.endpoint).stat(faulty_s3.put("a", b"content")).size == 7


@pytest.mark.parametrize(("variable", "expected_seconds"), [("", 60), ("200", 200)])
def test_retries_end_at_deadline(faulty_s3, clock, monkeypatch, variable, expected_seconds):
    monkeypatch.setenv("TDA_S3_RETRY_SECONDS", variable)
    faulty_s3.throttle_requests(math.inf)
    with pytest.raises(Unreachable, match=r"throttling.*TDA_S3_RETRY_SECONDS"):
        S3Storage(faulty_s3.endpoint).stat(f"{faulty_s3.uri}/a")
    assert clock.seconds == pytest.approx(expected_seconds)


def test_never_reached_endpoint_fails_before_deadline(clock):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(Unreachable, match=rf"cannot connect to {host} in 5 attempts.*Check the endpoint"):
            S3Storage(f"http://{host}").stat("s3://bucket/a")
    assert clock.seconds < 2


def test_previously_reached_endpoint_is_retried_until_deadline(s3, clock):
    with start_faulty_proxy(s3) as proxy:
        storage = S3Storage(proxy.endpoint)
        file = storage.stat(s3.put("a", b"content"))
    with pytest.raises(Unreachable):
        storage.stat(file.uri)
    assert clock.seconds == pytest.approx(60)


@pytest.mark.parametrize("operation", ["read", "stream", "list"])
def test_slow_body_times_out_and_is_retried_or_reported(faulty_s3, monkeypatch, operation):
    uri = faulty_s3.put("a", b"x" * 300)
    file = S3Storage(faulty_s3.endpoint).stat(uri)
    monkeypatch.setenv("TDA_S3_TIMEOUT", "0.2")

    def run_operation():
        storage = S3Storage(faulty_s3.endpoint)
        if operation == "list":
            return list(storage.list_files(faulty_s3.uri))
        return storage.read(uri)[0] if operation == "read" else storage.open(file).read()

    faulty_s3.requests.clear()
    faulty_s3.send_body_slowly()
    assert run_operation() == ([file] if operation == "list" else b"x" * 300)
    assert len(faulty_s3.requests) >= 2

    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    faulty_s3.send_body_slowly()
    with pytest.raises(StorageError, match=rf"{faulty_s3.uri}.*Timeout"):
        run_operation()


@pytest.mark.parametrize(
    ("name", "value"),
    [("TDA_S3_RETRY_SECONDS", "-1"), ("TDA_S3_TIMEOUT", "0"), ("TDA_S3_TIMEOUT", "inf"), ("AWS_MAX_ATTEMPTS", "many")],
)
def test_invalid_retry_setting_raises_usage_error(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=f"{name}.*{value}"):
        S3Storage("http://127.0.0.1:1")
