"""Classifying boto3's errors, and translating them into storage errors."""

from typing import Any

import urllib3.exceptions
from botocore import exceptions as boto_errors
from botocore.parsers import ResponseParserError

from tda.io.storage.base import DiskFull, NotFound, StorageError, Unreachable
from tda.io.storage.s3.connection import S3Connection, describe_configuration_error

REQUEST_ERRORS = (
    boto_errors.BotoCoreError,
    boto_errors.ClientError,
    ResponseParserError,
    urllib3.exceptions.HTTPError,
    TimeoutError,
)
_NETWORK_ERRORS = (
    boto_errors.ConnectionError,
    boto_errors.HTTPClientError,
    boto_errors.IncompleteReadError,
    urllib3.exceptions.HTTPError,
    TimeoutError,
)
_MISSING_CODES = ("404", "NoSuchKey", "NotFound")
_FULL_CODES = ("XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded", "InsufficientStorage")
_TRANSIENT_CODES = (
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "KMS.ThrottlingException",
    "OperationAborted",
    "RequestLimitExceeded",
    "RequestTimeout",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
)
_MAX_MESSAGE_LENGTH = 500
_DENIAL_ADVICE = {
    None: "Check the AWS credentials on this machine, that they are meant for this endpoint, and the bucket's policy. "
    "A requester-pays bucket needs --requester-pays.",
    "requested": "The request was unsigned. Omit --input-unsigned or --output-unsigned to sign it.",
    "no_credentials": "The request was unsigned because no AWS credentials were found. "
    "Set AWS_PROFILE or the AWS_ keys.",
    "token_withheld": "The request was unsigned because the default credentials are temporary credentials that may "
    "belong to another store. Pass --input-profile or --output-profile, or set AWS_ENDPOINT_URL if they are its own.",
}


class PreconditionFailed(StorageError):
    """The condition of a write did not hold: 412, or NoSuchKey if the object of an If-Match is gone."""


class InvalidRange(StorageError):
    """The store responded with 416: the object is shorter than the start of the range."""


def require_fields(response: dict[str, Any], *fields: str) -> dict[str, Any]:
    """Return `response`, or raise ResponseParserError if one of `fields` is missing or empty."""
    if any(response.get(field) in (None, "") for field in fields):
        raise ResponseParserError
    return response


def get_status(error: Exception) -> int:
    """Return the HTTP status of `error`, or 0 if it has none."""
    if not isinstance(error, boto_errors.ClientError):
        return 0
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def is_transient(error: Exception) -> bool:
    if not isinstance(error, boto_errors.ClientError):
        return isinstance(error, (*_NETWORK_ERRORS, boto_errors.CredentialRetrievalError))
    code, status = _get_code(error), get_status(error)
    if code in _FULL_CODES:
        return False
    return code in _TRANSIENT_CODES or status in (408, 429) or (status >= 500 and status not in (501, 507))


def convert_error(
    error: Exception, action: str, uri: str, connection: S3Connection | None, attempt_count: int
) -> StorageError:
    """boto3's own messages can quote keys and URLs with passwords, so raise the result `from None`."""
    prefix = f"cannot {action} {uri}:"
    if connection is None:
        return StorageError(f"{prefix} {describe_configuration_error(error)}")
    if isinstance(error, boto_errors.ClientError):
        if _get_code(error) in _FULL_CODES:
            return DiskFull.from_uri(uri)
        if _get_code(error) in _MISSING_CODES and action in ("read", "delete"):
            return NotFound(f"there is no object {uri}. Check the path.")
        return _get_error_type(error)(f"{prefix} {_describe_response(error, connection, attempt_count)}")
    if isinstance(error, _NETWORK_ERRORS):
        problem = "cannot connect to" if isinstance(error, boto_errors.ConnectionError) else "no complete response from"
        return Unreachable(
            f"{prefix} {problem} {connection.host} in {attempt_count} attempts ({type(error).__name__}). "
            "Check the endpoint and the network, and run again."
        )
    if isinstance(error, ResponseParserError):
        return StorageError(
            f"{prefix} the response of {connection.host} is incomplete, or not that of an S3 store. "
            "Check the endpoint, and that the store has ListObjectsV2."
        )
    if isinstance(error, boto_errors.ParamValidationError):
        return StorageError(f"{prefix} it is not a valid bucket and key. Check the path.")
    return StorageError(f"{prefix} {describe_configuration_error(error)}")


def _get_error_type(error: boto_errors.ClientError) -> type[StorageError]:
    if is_transient(error):
        return Unreachable
    if get_status(error) == 412 or _get_code(error) == "NoSuchKey":
        return PreconditionFailed
    return InvalidRange if get_status(error) == 416 else StorageError


def _describe_response(error: boto_errors.ClientError, connection: S3Connection, attempt_count: int) -> str:
    code, host = _get_code(error), connection.host
    if code == "NoSuchBucket":
        return f"{host} has no such bucket. Check its name and the endpoint, or create it."
    if code == "InvalidObjectState":
        return "the object is archived. Restore it, or skip it with --exclude."
    reason = _format_reason(error, connection)
    if get_status(error) in (401, 403) or "Token" in code:
        return f"access denied ({reason}). {_DENIAL_ADVICE[connection.unsigned_reason]}"
    if code == "NotImplemented":
        return f"{host} does not implement the request ({reason}). An output needs a store with conditional writes."
    if is_transient(error):
        return (
            f"{host} is throttling or failing after {attempt_count} attempts ({reason}). "
            "Run again, or raise TDA_S3_RETRY_SECONDS, or AWS_MAX_ATTEMPTS if that is set."
        )
    return f"{host} rejected the request ({reason}). Check the path, the endpoint and the region."


def _format_reason(error: boto_errors.ClientError, connection: S3Connection) -> str:
    """Return the server's error code and message as one printable line, without credentials."""
    parts = filter(None, (_get_code(error), error.response.get("Error", {}).get("Message")))
    text = connection.mask_credentials(": ".join(parts)) or f"HTTP {get_status(error)}"
    return "".join(filter(str.isprintable, " ".join(text.split())))[:_MAX_MESSAGE_LENGTH].rstrip(".")


def _get_code(error: boto_errors.ClientError) -> str:
    return error.response.get("Error", {}).get("Code") or ""
