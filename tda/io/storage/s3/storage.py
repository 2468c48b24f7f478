"""The Storage interface over S3 requests."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from http import HTTPStatus
from io import BufferedReader
from typing import IO, Any

from botocore.parsers import ResponseParserError

from tda.io.storage.base import (
    Conflict,
    DirectoryListing,
    NotFound,
    SourceChanged,
    Storage,
    StorageError,
    StoredFile,
    Unreachable,
    VersionStream,
)
from tda.io.storage.endpoint import EndpointSettings
from tda.io.storage.s3.client import CHUNK_BYTES, RequestAttempt, RetryingClient, split_uri
from tda.io.storage.s3.connection import MAX_CONNECTIONS
from tda.io.storage.s3.errors import InvalidRange, PreconditionFailed, require_fields
from tda.io.storage.s3.uploads import build_body_parameters, upload_stream

_FIRST_RANGE_BYTES = 1 << 18
_LARGEST_RANGE_BYTES = 1 << 23
# On a store that ignores Range, every range is downloaded from the start of the object, at quadratic cost.
_MAX_SKIPPED_BYTES = 1 << 26


class S3Storage(Storage):
    def __init__(self, endpoint: str | None) -> None:
        self._client = RetryingClient(EndpointSettings.from_string(endpoint))
        self._etag_formats = ('"{}"', "{}")

    def list_directory(self, directory: str) -> DirectoryListing:
        listing = DirectoryListing()
        try:
            for page in self._list_pages(directory, Delimiter="/"):
                listing.files += page.files
                listing.directories += page.directories
        except StorageError as error:
            listing.failures[directory] = str(error)
        return listing

    def list_files(self, prefix: str, failures: dict[str, str] | None = None) -> Iterator[StoredFile]:
        try:
            for page in self._list_pages(prefix):
                yield from page.files
        except StorageError as error:
            if failures is None:
                raise
            failures[prefix] = str(error)

    def stat(self, uri: str) -> StoredFile:
        if not split_uri(uri)[1]:
            raise NotFound(f"{uri} is a bucket, not a file.")

        def fetch_metadata(attempt: RequestAttempt) -> StoredFile:
            head = _request_stored_bytes(attempt, "head_object")
            # GCS omits Content-Length for large objects with a Content-Encoding.
            head.setdefault(
                "ContentLength", head["ResponseMetadata"]["HTTPHeaders"].get("x-goog-stored-content-length")
            )
            size = int(require_fields(head, "ContentLength", "ETag")["ContentLength"])
            return StoredFile(uri, size, _format_version(size, head["ETag"]))

        return self._client.send_request("read", uri, fetch_metadata)

    def read(self, uri: str) -> tuple[bytes, str]:
        def get_object(attempt: RequestAttempt) -> tuple[bytes, str]:
            response = attempt.call_operation("get_object")
            with closing(response["Body"]) as body:
                data = b"".join(_read_chunks(attempt, body))
            return data, _format_version(len(data), require_fields(response, "ETag")["ETag"])

        return self._client.send_request("read", uri, get_object)

    def open(self, file: StoredFile) -> BufferedReader:
        return BufferedReader(_S3Stream(file, self), min(file.size + 1, _FIRST_RANGE_BYTES))

    def read_range(self, file: StoredFile, start: int, stop: int) -> bytes:
        try:
            return self._client.send_request("read", file.uri, partial(_get_range, file, start, stop))
        except NotFound, InvalidRange:
            raise SourceChanged.from_uri(file.uri) from None

    def write(self, uri: str, data: bytes) -> None:
        body = build_body_parameters(data)
        self._client.send_request("write", uri, lambda attempt: attempt.call_operation("put_object", **body), len(data))

    def upload_file(self, uri: str, stream: IO[bytes]) -> None:
        upload_stream(self._client, uri, stream)

    def copy_file(self, source_uri: str, uri: str) -> None:
        source = dict(zip(("Bucket", "Key"), split_uri(source_uri), strict=True))
        try:
            self._client.send_request(
                "write", uri, lambda attempt: attempt.call_operation("copy_object", CopySource=source)
            )
        except Unreachable:
            raise
        except StorageError:  # the object exceeds 5 GB, or the store has no CopyObject
            super().copy_file(source_uri, uri)

    def write_if_version(self, uri: str, data: bytes, expected: str | None) -> str:
        # MinIO lets IfMatch pass when the object is gone, and some stores ignore both conditions.
        self._check_version(uri, expected)
        # Ceph RGW and DigitalOcean Spaces reject a quoted ETag. The format that succeeds is tried first from then on.
        etag_formats = self._etag_formats
        for etag_format in etag_formats if expected else etag_formats[:1]:
            condition = (
                {"IfMatch": etag_format.format(expected.partition("-")[2])} if expected else {"IfNoneMatch": "*"}
            )
            if version := self._put_if(uri, data, condition):
                if etag_format != etag_formats[0]:
                    self._etag_formats = etag_formats[::-1]
                return version
            self._check_version(uri, expected)
        raise StorageError(
            f"cannot write {uri}: the store rejects a conditional write although the object has not changed. "
            "An output needs a store that supports If-Match and If-None-Match on PutObject."
        )

    def delete_files(self, uris: Iterable[str]) -> None:
        # Stores disagree on the checksum that a bulk delete needs.
        def delete_object(uri: str) -> None:
            with suppress(NotFound):
                self._client.send_request("delete", uri, lambda attempt: attempt.call_operation("delete_object"))

        with ThreadPoolExecutor(MAX_CONNECTIONS // 4) as pool:
            list(pool.map(delete_object, uris))

    def delete_temporary_files(self, prefix: str) -> None:
        """Do nothing: a killed writer leaves no object, and its upload parts look like those of a running writer."""

    def _check_version(self, uri: str, expected: str | None) -> None:
        try:
            current = self.stat(uri).version
        except NotFound:
            current = None
        if current != expected:
            raise Conflict.from_uri(uri)

    def _put_if(self, uri: str, data: bytes, condition: dict[str, str]) -> str | None:
        """Return the new version, or None if the store rejects `condition`."""
        body, attempt_count = build_body_parameters(data), 0

        def put_object(attempt: RequestAttempt) -> str:
            nonlocal attempt_count
            attempt_count += 1
            response = require_fields(attempt.call_operation("put_object", **body, **condition), "ETag")
            return _format_version(len(data), response["ETag"])

        with suppress(PreconditionFailed):
            return self._client.send_request("write", uri, put_object, len(data))
        # If an attempt succeeded and its response was lost, the retry fails the condition.
        if attempt_count > 1:
            with suppress(NotFound):
                stored, version = self.read(uri)
                if stored == data:
                    return version
        return None

    def _list_pages(self, uri: str, **parameters: str) -> Iterator[DirectoryListing]:
        while True:
            page, token = self._client.send_request("list", uri, partial(_list_page, uri, parameters))
            yield page
            if token is None:
                return
            parameters = parameters | {"ContinuationToken": token}


class _S3Stream(VersionStream):
    """Buffers each range, so that no connection idles during slow processing. Sequential reads double its size."""

    def __init__(self, file: StoredFile, storage: S3Storage) -> None:
        super().__init__(file)
        self._storage = storage
        self._start = 0
        self._buffer = memoryview(b"")

    def read_at(self, offset: int, count: int) -> memoryview:
        buffer_stop = self._start + len(self._buffer)
        if not self._start <= offset < buffer_stop:
            read_ahead_bytes = 2 * len(self._buffer) if offset == buffer_stop else 0
            length = min(max(count, read_ahead_bytes, _FIRST_RANGE_BYTES), _LARGEST_RANGE_BYTES)
            self._buffer = memoryview(self._storage.read_range(self.file, offset, min(offset + length, self.file.size)))
            self._start = offset
        return self._buffer[offset - self._start :][:count]


def _list_page(uri: str, parameters: dict[str, str], attempt: RequestAttempt) -> tuple[DirectoryListing, str | None]:
    """Return one page of the listing of `uri`, and the continuation token if another page follows."""
    bucket, key = split_uri(uri)
    page = attempt.call_operation("list_objects_v2", Prefix=f"{key.removesuffix('/')}/" if key else "", **parameters)
    # boto3 parses an empty response as an empty listing.
    token = None
    if require_fields(page, "IsTruncated")["IsTruncated"]:
        token = require_fields(page, "NextContinuationToken")["NextContinuationToken"]
        if token == parameters.get("ContinuationToken"):
            raise ResponseParserError
    items = [require_fields(item, "Key", "Size", "ETag") for item in page.get("Contents", ())]
    files = [
        StoredFile(f"s3://{bucket}/{item['Key']}", item["Size"], _format_version(item["Size"], item["ETag"]))
        for item in items
        if not item["Key"].endswith("/")
    ]
    return DirectoryListing(
        files, [f"s3://{bucket}/{item['Prefix'][:-1]}" for item in page.get("CommonPrefixes", ())]
    ), token


def _get_range(file: StoredFile, start: int, stop: int, attempt: RequestAttempt) -> bytes:
    """Return bytes `start` to `stop`, and check the version by ETag. Stores disagree on the format of If-Match."""
    response = _request_stored_bytes(attempt, "get_object", Range=f"bytes={start}-{stop - 1}")
    with closing(response["Body"]) as body:
        if _format_version(file.size, require_fields(response, "ETag")["ETag"]) != file.version:
            raise SourceChanged.from_uri(file.uri)
        is_partial = response["ResponseMetadata"]["HTTPStatusCode"] == HTTPStatus.PARTIAL_CONTENT
        skipped_bytes = 0 if is_partial else start
        if skipped_bytes > _MAX_SKIPPED_BYTES:
            raise StorageError(
                f"cannot read {file.uri}: the store ignores the Range header, which an object of over "
                f"{_MAX_SKIPPED_BYTES >> 20} MiB needs. Check for a proxy in front of the store, or split the object."
            )
        data = bytearray()
        for chunk in _read_chunks(attempt, body):
            data += chunk
            if not is_partial and len(data) >= stop:
                del data[stop:]
                break
    if len(data) - skipped_bytes != stop - start:
        raise SourceChanged.from_uri(file.uri)
    return bytes(memoryview(data)[skipped_bytes:])


def _request_stored_bytes(attempt: RequestAttempt, operation: str, **parameters: str) -> dict[str, Any]:
    """Request an object as it is stored and listed.

    GCS decompresses an object with `Content-Encoding: gzip`, and ignores Range, unless the client accepts gzip.
    That is only a fallback, because other servers respond to it by compressing objects that are stored uncompressed.
    """
    response = attempt.call_operation(operation, **parameters)
    headers = response["ResponseMetadata"]["HTTPHeaders"]
    is_stored_compressed = (
        headers.get("x-goog-stored-content-encoding") == "gzip"
        or headers.get("x-guploader-response-body-transformations") == "gunzipped"
    )
    if not is_stored_compressed or response.get("ContentEncoding") == "gzip":
        return response
    if "Body" in response:
        response["Body"].close()
    return attempt.call_operation(operation, **parameters, AcceptEncoding="gzip")


def _read_chunks(attempt: RequestAttempt, body: Any) -> Iterator[bytes]:
    while chunk := body.read(CHUNK_BYTES):
        attempt.report_progress()
        yield chunk


def _format_version(size: int, etag: str) -> str:
    return f"{size}-" + etag.strip('"')
