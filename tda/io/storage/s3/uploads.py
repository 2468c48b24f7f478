"""Uploading objects. Every body has a Content-MD5, which buckets with Object Lock require."""

import base64
import hashlib
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from io import SEEK_END
from typing import IO, Any

from tda.io.storage.base import StorageError
from tda.io.storage.s3.client import RequestAttempt, RetryingClient
from tda.io.storage.s3.errors import require_fields

# A killed multipart upload leaves unlisted, billed parts, so only objects over the limit of PutObject use one.
_MULTIPART_THRESHOLD_BYTES = 5 * 10**9
_MIN_PART_BYTES = 1 << 24
_MAX_PART_COUNT = 10_000
_CONCURRENT_PARTS = 8


def build_body_parameters(data: bytes) -> dict[str, Any]:
    return {"Body": data, "ContentMD5": base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()}


def upload_stream(client: RetryingClient, uri: str, stream: IO[bytes]) -> None:
    """Store the rest of the seekable `stream` at `uri`."""
    start = stream.tell()
    size = stream.seek(0, SEEK_END) - start
    stream.seek(start)
    if size > _MULTIPART_THRESHOLD_BYTES:
        _upload_in_parts(client, uri, stream, size)
        return
    digest = hashlib.md5(usedforsecurity=False)
    for block in iter(partial(stream.read, 1 << 20), b""):
        digest.update(block)

    def put_object(attempt: RequestAttempt) -> None:
        stream.seek(start)
        attempt.call_operation("put_object", Body=stream, ContentMD5=base64.b64encode(digest.digest()).decode())

    client.send_request("write", uri, put_object, size)


def _upload_in_parts(client: RetryingClient, uri: str, stream: IO[bytes], size: int) -> None:
    def call_operation(
        operation: str, required_fields: tuple[str, ...] = (), upload_bytes: int = 0, **parameters: Any
    ) -> Any:
        def run_attempt(attempt: RequestAttempt) -> dict[str, Any]:
            return require_fields(attempt.call_operation(operation, **parameters), *required_fields)

        return client.send_request("write", uri, run_attempt, upload_bytes)

    upload_id = call_operation("create_multipart_upload", ("UploadId",))["UploadId"]

    def upload_part(part_number: int, data: bytes) -> dict[str, Any]:
        body = build_body_parameters(data)
        response = call_operation(
            "upload_part", ("ETag",), len(data), UploadId=upload_id, PartNumber=part_number, **body
        )
        return {"PartNumber": part_number, "ETag": response["ETag"]}

    part_bytes = max(_MIN_PART_BYTES, math.ceil(size / _MAX_PART_COUNT))
    part_numbers, blocks = range(1, _MAX_PART_COUNT + 1), iter(partial(stream.read, part_bytes), b"")
    try:
        with ThreadPoolExecutor(_CONCURRENT_PARTS) as pool:
            parts = list(pool.map(upload_part, part_numbers, blocks, buffersize=_CONCURRENT_PARTS))
        # The store may take minutes to join the parts, so the timeout grows with their size.
        call_operation(
            "complete_multipart_upload", upload_bytes=size, UploadId=upload_id, MultipartUpload={"Parts": parts}
        )
    except BaseException:
        with suppress(StorageError):
            call_operation("abort_multipart_upload", UploadId=upload_id)
        raise
