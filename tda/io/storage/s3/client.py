"""Sending S3 requests, with retries and timeouts."""

import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from botocore import exceptions as boto_errors

from tda.io.storage.endpoint import EndpointSettings
from tda.io.storage.s3.connection import S3Connection, S3Connector
from tda.io.storage.s3.errors import REQUEST_ERRORS, convert_error, get_status, is_transient
from tda.io.storage.s3.retries import Backoff, run_with_watchdog

CHUNK_BYTES = 1 << 16


class RequestAttempt:
    """One attempt at a request. Call `report_progress` after each CHUNK_BYTES of a body."""

    def __init__(self, client: Any, parameters: dict[str, str], report_progress: Callable[[], None]) -> None:
        self._client, self._parameters = client, parameters
        self.report_progress = report_progress

    def call_operation(self, operation: str, **parameters: Any) -> dict[str, Any]:
        """Call a boto3 operation, with the bucket and any key already filled in."""
        response = getattr(self._client, operation)(**self._parameters, **parameters)
        self.report_progress()
        return response


class RetryingClient:
    """The client of one store. It is thread-safe, and looks up credentials at its first request."""

    def __init__(self, settings: EndpointSettings) -> None:
        self._connector = S3Connector(settings)
        self._parameters = {"RequestPayer": "requester"} if settings.requester_pays else {}
        self._connection: S3Connection | None = None
        self._lock = threading.Lock()
        # A Ray worker gets only endpoints that the driver has reached, so there a refused connection is an outage.
        self._is_known_endpoint = "RAY_RAYLET_PID" in os.environ

    def send_request[Result](
        self, action: str, uri: str, function: Callable[[RequestAttempt], Result], upload_bytes: int = 0
    ) -> Result:
        """Run `function` until it succeeds or its retries are exhausted, and raise failures as StorageError.

        `action` is the verb for error messages. With "list", `uri` is a prefix and calls get no `Key`.
        """
        bucket, key = split_uri(uri)
        parameters = self._parameters | {"Bucket": bucket} | ({} if action == "list" else {"Key": key})
        # Twice the socket timeout, which therefore ends a silent connection first. Uploads report no progress.
        timeout_seconds = 2 * self._connector.policy.timeout_seconds * (1 + upload_bytes // CHUNK_BYTES)

        def run_attempt(client: Any, report_progress: Callable[[], None]) -> Result:
            return function(RequestAttempt(client, parameters, report_progress))

        backoff = Backoff(self._connector.policy)
        while True:
            connection = None
            try:
                connection = self._get_connection()
                result = run_with_watchdog(partial(run_attempt, connection.client), timeout_seconds)
            except REQUEST_ERRORS as error:
                if connection and not isinstance(error, boto_errors.ConnectionError):
                    self._is_known_endpoint = True
                if connection and get_status(error) in (401, 403) and self._retry_credential_lookup(connection):
                    continue
                if not (is_transient(error) and backoff.wait_for_retry(until_deadline=self._is_known_endpoint)):
                    raise convert_error(error, action, uri, connection, backoff.failure_count) from None
            else:
                self._is_known_endpoint = True
                return result

    def _get_connection(self) -> S3Connection:
        with self._lock:
            self._connection = self._connection or self._connector.open_connection()
            return self._connection

    def _retry_credential_lookup(self, denied: S3Connection) -> bool:
        """Return whether `denied` lacked credentials that exist now, in which case the next attempt reconnects."""
        if denied.unsigned_reason != "no_credentials":
            return False
        with self._lock:
            try:
                if self._connector.find_credentials() is None:
                    return False
            except REQUEST_ERRORS:
                return False
            if self._connection is denied:
                self._connection = None
            return True


def split_uri(uri: str) -> tuple[str, str]:
    """Return the bucket and the key."""
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key
