"""Stores that differ from AWS, simulated by the proxy."""

import base64
import gzip
import hashlib
import io
import math
import random

import pytest

from tda.io.listing.inputs import list_inputs
from tda.io.rows import ReadSettings, RowReader
from tda.io.storage import Conflict, SourceChanged, StorageError
from tda.io.storage.s3 import S3Storage
from tda.pipeline.state.store import OutputDirectory, RunSupersededError
from tests.support.s3.faulty_proxy import build_error_response

CONTENT = random.Random(0).randbytes(1_000_000)
PRECONDITION_FAILED = build_error_response(412, "PreconditionFailed")
MEBIBYTE = 1 << 20


@pytest.fixture
def storage(faulty_s3, monkeypatch):
    monkeypatch.setenv("TDA_S3_RETRY_SECONDS", "0")
    return S3Storage(faulty_s3.endpoint)


def check_unquoted_if_match(request):
    """Imitate Ceph RGW and DigitalOcean Spaces."""
    return PRECONDITION_FAILED if '"' in request.headers.get("If-Match", "") else None


def configure_ignored_range(proxy, name):
    """Respond to every GET with all of the object `name`."""
    content = proxy.get(name)
    headers = {"etag": f'"{hashlib.md5(content).hexdigest()}"'}
    proxy.intercept = lambda request: (200, headers, content) if request.method == "GET" else None


def test_conditional_write_falls_back_to_unquoted_etag(faulty_s3, storage):
    faulty_s3.intercept = check_unquoted_if_match
    uri, version = f"{faulty_s3.uri}/state", None
    for data in (b"1", b"2", b"3"):
        version = storage.write_if_version(uri, data, version)
        assert storage.open(storage.stat(uri)).read() == data
    conditions = [request.headers["If-Match"] for request in faulty_s3.requests if "If-Match" in request.headers]
    assert ['"' in condition for condition in conditions] == [True, False, False]


def test_unquoted_etag_detects_concurrent_writer(faulty_s3, storage):
    def replace_before_unquoted_write(request):
        if "If-Match" in request.headers and not check_unquoted_if_match(request):
            faulty_s3.put("state", b"theirs")
        return check_unquoted_if_match(request)

    version = storage.write_if_version(f"{faulty_s3.uri}/state", b"1", None)
    faulty_s3.intercept = replace_before_unquoted_write
    with pytest.raises(Conflict):
        storage.write_if_version(f"{faulty_s3.uri}/state", b"ours", version)
    assert faulty_s3.get("state") == b"theirs"


def test_rejected_condition_is_not_reported_as_conflict(faulty_s3, storage):
    file = storage.stat(faulty_s3.put("state", b"1"))
    faulty_s3.intercept = lambda request: PRECONDITION_FAILED if request.method == "PUT" else None
    with pytest.raises(StorageError, match="rejects a conditional write"):
        storage.write_if_version(file.uri, b"2", file.version)


def test_deletion_during_conditional_write_raises_conflict(faulty_s3, storage):
    file = storage.stat(faulty_s3.put("state", b"1"))

    def delete_before_write(request):
        if request.method != "PUT":
            return None
        S3Storage(f"http://{faulty_s3.upstream}").delete_files([file.uri])
        return build_error_response(404, "NoSuchKey")

    faulty_s3.intercept = delete_before_write
    with pytest.raises(Conflict):
        storage.write_if_version(file.uri, b"2", file.version)


def test_conditional_write_is_retried_after_409(faulty_s3, storage):
    fault = faulty_s3.report_conflict(2, method="PUT")
    version = storage.write_if_version(f"{faulty_s3.uri}/state", b"1", None)
    assert (fault.hits, storage.read(f"{faulty_s3.uri}/state")) == (2, (b"1", version))


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize("as_prefix", [True, False])
def test_gcs_gzip_encoded_object_is_read_as_stored(faulty_s3, name, as_prefix):
    texts = [CONTENT[start : start + 100_000].hex() for start in range(0, 600_000, 100_000)]
    content = "".join(f'{{"text": "{text}"}}\n' for text in texts).encode()
    uri = faulty_s3.put(name, gzip.compress(content, 1))

    def serve_decompressed(request):
        if request.path.endswith(name) and "gzip" not in request.headers.get("Accept-Encoding", ""):
            return 200, {"etag": 'W/"transcoded"', "x-goog-stored-content-encoding": "gzip"}, content
        return None

    faulty_s3.intercept = serve_decompressed
    [file] = list_inputs([faulty_s3.uri if as_prefix else uri], endpoint=faulty_s3.endpoint).files
    assert [row.text for row in RowReader(file, ReadSettings(), faulty_s3.endpoint)] == texts
    # GCS rewrites the header in transit, which would invalidate a signature that covers it.
    assert not any("accept-encoding" in request.headers["Authorization"] for request in faulty_s3.requests)


def test_stat_uses_gcs_stored_content_length(faulty_s3, storage):
    faulty_s3.intercept = lambda _: (200, {"etag": '"abc"', "x-goog-stored-content-length": "12"}, b"")
    assert storage.stat(f"{faulty_s3.uri}/a").size == 12


def test_other_objects_are_requested_without_compression(faulty_s3, storage):
    assert storage.open(storage.stat(faulty_s3.put("a", CONTENT))).read() == CONTENT
    assert {request.headers["Accept-Encoding"] for request in faulty_s3.requests} == {"identity"}


def test_every_write_has_content_md5(faulty_s3, storage):
    storage.write(f"{faulty_s3.uri}/a", CONTENT)
    storage.upload_file(f"{faulty_s3.uri}/b", io.BytesIO(CONTENT))
    storage.write_if_version(f"{faulty_s3.uri}/c", CONTENT, None)
    checksums = [request.headers.get("Content-MD5") for request in faulty_s3.requests if request.method == "PUT"]
    assert checksums == [base64.b64encode(hashlib.md5(CONTENT).digest()).decode()] * 3


def test_multipart_upload_retries_parts_and_aborts_on_failure(faulty_s3, storage, monkeypatch):
    monkeypatch.setattr("tda.io.storage.s3.uploads._MULTIPART_THRESHOLD_BYTES", MEBIBYTE)
    monkeypatch.setattr("tda.io.storage.s3.uploads._MIN_PART_BYTES", 5 * MEBIBYTE)
    faulty_s3.throttle_requests(key="partNumber=2")
    storage.upload_file(f"{faulty_s3.uri}/a", io.BytesIO(CONTENT * 6))
    assert faulty_s3.get("a") == CONTENT * 6
    assert ["Content-MD5" in request.headers for request in faulty_s3.requests if request.method == "PUT"] == [True] * 3

    faulty_s3.deny_requests(math.inf, key="partNumber=2")
    with pytest.raises(StorageError, match="access denied"):
        storage.upload_file(f"{faulty_s3.uri}/b", io.BytesIO(CONTENT * 6))
    assert (faulty_s3.requests[-1].method, "uploadId=" in faulty_s3.requests[-1].path) == ("DELETE", True)


def test_rejected_request_fails_once_with_server_message(faulty_s3, storage):
    faulty_s3.intercept = lambda _: build_error_response(400, "InvalidRequest", "A retention period is required")
    with pytest.raises(StorageError, match="InvalidRequest: A retention period is required"):
        storage.write(f"{faulty_s3.uri}/a", b"content")
    assert len(faulty_s3.requests) == 1


def test_store_that_ignores_range_is_read_up_to_limit(faulty_s3, storage, monkeypatch):
    file = storage.stat(faulty_s3.put("a", CONTENT))
    configure_ignored_range(faulty_s3, "a")
    assert storage.read_range(file, 300_000, 400_000) == CONTENT[300_000:400_000]

    monkeypatch.setattr("tda.io.storage.s3.storage._MAX_SKIPPED_BYTES", 1000)
    with pytest.raises(StorageError, match="ignores the Range header") as error:
        storage.read_range(file, 300_000, 400_000)
    assert not isinstance(error.value, SourceChanged)


def test_owner_check_works_if_store_ignores_range(faulty_s3):
    faulty_s3.put("state/scores.jsonl", b'{"run": "first"}\n' + CONTENT)
    configure_ignored_range(faulty_s3, "state/scores.jsonl")
    faulty_s3.deny_requests(after=40)  # ends the test if the check loops
    output = OutputDirectory(faulty_s3.uri, "scores", faulty_s3.endpoint)
    output.check_owner("first")
    with pytest.raises(RunSupersededError):
        output.check_owner("second")


def test_owner_check_raises_if_head_and_get_versions_differ(faulty_s3):
    faulty_s3.put("state/scores.jsonl", b"{}")
    faulty_s3.intercept = lambda request: (200, {"etag": '"other"'}, b"{}") if request.method == "GET" else None
    faulty_s3.deny_requests(after=40)  # ends the test if the check loops
    with pytest.raises(StorageError, match="version changed"):
        OutputDirectory(faulty_s3.uri, "scores", faulty_s3.endpoint).check_owner("first")
