"""Local paths and s3:// URIs behind one interface."""

import os
import re
import threading
from pathlib import Path

from tda.errors import UsageError
from tda.io.storage.base import (
    Conflict,
    DiskFull,
    NotFound,
    SourceChanged,
    Storage,
    StorageError,
    StoredFile,
    Unreachable,
)
from tda.io.storage.local import LocalStorage

__all__ = [
    "Conflict",
    "DiskFull",
    "NotFound",
    "SourceChanged",
    "Storage",
    "StorageError",
    "StoredFile",
    "Unreachable",
    "is_s3",
    "join",
    "resolve",
    "storage_for",
]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_BUCKET = re.compile(r"[A-Za-z0-9._-]+")
_CLIENT_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_MAX_ATTEMPTS",
    "AWS_PROFILE",
    "AWS_SESSION_TOKEN",
    "TDA_S3_RETRY_SECONDS",
    "TDA_S3_TIMEOUT",
)

_LOCAL_STORAGE = LocalStorage()
_s3_storages: dict[tuple[object, ...], Storage] = {}
_s3_storages_lock = threading.Lock()


def resolve_uri(path: str | os.PathLike[str]) -> str:
    """Return the canonical form of `path`: absolute with links resolved, or `s3://bucket/key` with no final slash."""
    path_text = os.fspath(path)
    if not path_text:
        raise UsageError("a path is empty. Pass a local path or s3://bucket/key.")
    scheme = _SCHEME.match(path_text)
    if scheme is None:
        if path_text.startswith("s3:/"):
            raise UsageError(f"{path_text} lacks a slash. Write s3://bucket/key, in Python as a str and not a Path.")
        return os.path.realpath(Path(path_text).expanduser() if path_text.startswith("~/") else path_text)
    # The rest of a rejected URL may contain a password, so the message omits it.
    if scheme[1].lower() != "s3":
        raise UsageError(
            f"{scheme[0]} paths are not supported. Pass a local path or s3://bucket/key; "
            "for another S3-compatible store, add --input-endpoint or --output-endpoint."
        )
    location = path_text[scheme.end() :].rstrip("/")
    if not _BUCKET.fullmatch(location.partition("/")[0]):
        raise UsageError("an s3:// path must start with a valid bucket name, as in s3://bucket/key.")
    return f"s3://{location}"


def is_s3(uri: str) -> bool:
    return uri.startswith("s3://")


def join_uri(uri: str, *names: str) -> str:
    return "/".join([uri.rstrip("/"), *names]) if names else uri


def get_storage(uri: str, endpoint: str | None = None) -> Storage:
    """Return the backend for the resolved `uri`.

    `endpoint` is the URL of a store other than AWS, or the result of `EndpointSettings.to_string`.
    """
    if not is_s3(uri):
        return _LOCAL_STORAGE
    from tda.io.storage.s3 import S3Storage

    # A forked child must not share its parent's connections.
    key = (os.getpid(), endpoint, *map(os.environ.get, _CLIENT_VARIABLES))
    with _s3_storages_lock:
        if key not in _s3_storages:
            _s3_storages[key] = S3Storage(endpoint)
        return _s3_storages[key]
