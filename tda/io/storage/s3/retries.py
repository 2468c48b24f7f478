"""Retry deadlines and timeouts of S3 requests."""

import math
import os
import random
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from tda.errors import UsageError

_MIN_ATTEMPTS = 5
_RETRY_SECONDS = 60
_TIMEOUT_SECONDS = 30
_FIRST_DELAY_SECONDS = 0.1
_MAX_DELAY_SECONDS = 5


@dataclass(frozen=True)
class RetryPolicy:
    """A request is retried until it has had `min_attempts` and `retry_seconds` have passed since its first failure."""

    min_attempts: int
    retry_seconds: float | None
    timeout_seconds: float

    @classmethod
    def from_config(cls, aws_config: Mapping[str, Any]) -> RetryPolicy:
        """Read the environment and the AWS profile. An explicit AWS_MAX_ATTEMPTS replaces the deadline."""
        timeout_seconds = _read_number("TDA_S3_TIMEOUT", _TIMEOUT_SECONDS, minimum=0.001)
        retry_seconds = _read_number("TDA_S3_RETRY_SECONDS", _RETRY_SECONDS, minimum=0)
        if not (os.environ.get("AWS_MAX_ATTEMPTS") or aws_config.get("max_attempts")):
            return cls(_MIN_ATTEMPTS, retry_seconds, timeout_seconds)
        max_attempts = _read_number("AWS_MAX_ATTEMPTS", aws_config.get("max_attempts"), minimum=1)
        return cls(int(max_attempts), None, timeout_seconds)


class Backoff:
    """The retry state of one request: exponential delays with jitter."""

    def __init__(self, policy: RetryPolicy) -> None:
        self.failure_count = 0
        self._policy = policy
        self._deadline = math.inf
        self._delay_seconds = _FIRST_DELAY_SECONDS

    def wait_for_retry(self, until_deadline: bool) -> bool:
        """Record a failure and sleep, or return False if no attempt is left.

        Without `until_deadline`, the request gets only the policy's `min_attempts`.
        """
        self.failure_count += 1
        delay_seconds = self._delay_seconds * random.uniform(0.5, 1)
        self._delay_seconds = min(2 * self._delay_seconds, _MAX_DELAY_SECONDS)
        remaining_seconds = 0.0
        if self._policy.retry_seconds is not None:
            self._deadline = min(self._deadline, time.monotonic() + self._policy.retry_seconds)
            remaining_seconds = max(self._deadline - time.monotonic(), 0)
            delay_seconds = min(delay_seconds, remaining_seconds)
        if self.failure_count >= self._policy.min_attempts and not (until_deadline and remaining_seconds):
            return False
        time.sleep(delay_seconds)
        return True


def run_with_watchdog[Result](function: Callable[[Callable[[], None]], Result], timeout_seconds: float) -> Result:
    """Run `function(report_progress)` in a thread. Raise TimeoutError if it reports nothing for `timeout_seconds`.

    A socket timeout restarts with every byte, so it cannot bound a slow response. A thread that timed out is
    abandoned, and ends at its next report.
    """
    future: Future[Result] = Future()
    progressed, abandoned = threading.Event(), threading.Event()

    def report_progress() -> None:
        if abandoned.is_set():
            raise TimeoutError
        progressed.set()

    def run() -> None:
        try:
            future.set_result(function(report_progress))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="tda-s3-request", daemon=True).start()
    try:
        while not wait([future], min(timeout_seconds, threading.TIMEOUT_MAX)).done:
            if not progressed.is_set():
                raise TimeoutError
            progressed.clear()
    finally:
        abandoned.set()
    return future.result()


def _read_number(name: str, default: Any, minimum: float) -> float:
    text = os.environ.get(name) or default
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not minimum <= value < math.inf:
        raise UsageError(f"{name} must be a number of at least {minimum}; got {text}.")
    return value
