import io
import math
import random
import socket
import traceback
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tda.errors import UsageError
from tda.io.listing.inputs import list_inputs
from tda.io.rows import ReadSettings, RowReader
from tda.io.storage import Conflict, DiskFull, NotFound, StorageError, Unreachable, get_storage
from tda.io.storage.s3 import S3Storage
from tests.support.s3.s3_servers import PUBLIC_BUCKET

CONTENT = random.Random(0).randbytes(1_000_000)


@pytest.fixture
def storage(faulty_s3, monkeypatch):
    """Storage behind the fault-injecting proxy, with no delay between retries."""
    monkeypatch.setenv("TDA_S3_RETRY_SECONDS", "0")
    return get_storage(faulty_s3.uri, faulty_s3.endpoint)


@pytest.mark.parametrize("fault_type", ["throttle_requests", "reset_connections", "drop_response"])
def test_transient_faults_are_retried(faulty_s3, storage, fault_type):
    faults = [getattr(faulty_s3, fault_type)(2, method=method) for method in ("PUT", "GET", "HEAD", "DELETE")]
    uri = f"{faulty_s3.uri}/a"
    storage.write(uri, b"content")
    assert storage.read(uri) == (b"content", storage.stat(uri).version)
    storage.delete_files([uri])
    assert list(storage.list_files(faulty_s3.uri)) == []
    assert [fault.hits for fault in faults] == [2] * 4


def test_stalled_request_times_out_and_is_retried(faulty_s3, storage, monkeypatch):
    monkeypatch.setenv("TDA_S3_TIMEOUT", "0.1")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    # A listening socket that never accepts a connection never responds.
    with socket.create_server(("127.0.0.1", 0)) as silent:
        with pytest.raises(Unreachable, match=r"in 2 attempts \(ReadTimeoutError\)"):
            get_storage(faulty_s3.uri, f"http://127.0.0.1:{silent.getsockname()[1]}").read(f"{faulty_s3.uri}/a")
        for _ in range(2):
            with silent.accept()[0] as connection:
                assert connection.recv(4) == b"GET "


def test_stream_recovers_from_dropped_connections(faulty_s3, storage):
    with storage.open(storage.stat(faulty_s3.put("a", CONTENT))) as stream:
        start = stream.read(10)
        faulty_s3.drop_connections()
        fault = faulty_s3.truncate_response(2)
        assert start + stream.read() == CONTENT
    assert fault.hits == 2


@pytest.mark.parametrize(
    ("fault_type", "message"), [("throttle_requests", "throttling"), ("truncate_response", "no complete response")]
)
@pytest.mark.parametrize(("variable", "attempts"), [("", 5), ("2", 2)])
def test_retry_count_is_limited(faulty_s3, storage, monkeypatch, fault_type, message, variable, attempts):
    if variable:
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", variable)
    fault = getattr(faulty_s3, fault_type)(math.inf)
    with pytest.raises(StorageError, match=message):
        get_storage(faulty_s3.uri, faulty_s3.endpoint).read(faulty_s3.put("a", b"content"))
    assert fault.hits == attempts


def test_conditional_write_succeeds_after_lost_response(faulty_s3, storage):
    uri, version = f"{faulty_s3.uri}/state", None
    for data in (b"1", b"2"):
        faulty_s3.drop_response(method="PUT")
        version = storage.write_if_version(uri, data, version)
        assert storage.read(uri) == (data, version)


def create_hooked_storage(directory, event, hook):
    """Return a new storage for `directory`, whose client calls `hook` at the botocore `event`."""
    storage = S3Storage(directory.endpoint)
    storage._client._get_connection().client.meta.events.register(event, lambda **details: hook(**details) and None)
    return storage


@pytest.mark.usefixtures("storage")
def test_retried_write_detects_real_conflict(faulty_s3):
    throttled = faulty_s3.throttle_requests(method="PUT")
    racing_storage = create_hooked_storage(
        faulty_s3, "before-call.s3.PutObject", lambda **_: faulty_s3.put("state", b"theirs")
    )
    with pytest.raises(Conflict):
        racing_storage.write_if_version(f"{faulty_s3.uri}/state", b"ours", None)
    assert (throttled.hits, faulty_s3.get("state")) == (1, b"theirs")


def test_conflict_is_detected_if_store_ignores_conditions(s3):
    def drop_conditions(params, **_):
        for condition in ("IfMatch", "IfNoneMatch"):
            params.pop(condition, None)

    storage, uri = create_hooked_storage(s3, "before-parameter-build.s3.PutObject", drop_conditions), f"{s3.uri}/state"
    version = storage.write_if_version(uri, b"ours", None)
    s3.put("state", b"theirs")
    for expected in (version, None):
        with pytest.raises(Conflict):
            storage.write_if_version(uri, b"ours again", expected)
    assert s3.get("state") == b"theirs"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"<html><body>Sign in</body></html>",
        b"<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>",
    ],
    ids=["nothing", "a web page", "no next page named"],
)
def test_incomplete_listing_raises(s3, body):
    storage = create_hooked_storage(
        s3, "before-parse.s3.ListObjectsV2", lambda response_dict, **_: response_dict.update(body=body)
    )
    with pytest.raises(StorageError, match="incomplete, or not that of an S3 store"):
        list(storage.list_files(s3.uri))


def test_response_without_etag_raises(s3):
    storage = create_hooked_storage(s3, "after-call.s3", lambda parsed, **_: parsed.pop("ETag", None))
    uri = s3.put("a", b"content")
    for action in (storage.stat, storage.read, lambda uri: storage.write_if_version(f"{uri}.new", b"", None)):
        with pytest.raises(StorageError, match="not that of an S3 store"):
            action(uri)


def test_large_upload_is_retried_as_one_request(faulty_s3, storage):
    faulty_s3.drop_response(method="PUT")
    storage.upload_file(f"{faulty_s3.uri}/a", io.BytesIO(CONTENT * 9))
    assert [request.method for request in faulty_s3.requests] == ["PUT", "PUT"]
    assert faulty_s3.get("a") == CONTENT * 9


def test_access_denied_and_disk_full_are_distinct_errors(faulty_s3, storage):
    faulty_s3.deny_requests()
    with pytest.raises(StorageError, match=r"cannot list s3://.*access denied"):
        list(storage.list_files(faulty_s3.uri))
    faulty_s3.report_storage_full(math.inf)
    with pytest.raises(DiskFull):
        storage.write(f"{faulty_s3.uri}/a", b"")


def test_missing_bucket_does_not_raise_not_found(storage):
    with pytest.raises(StorageError, match="no such bucket") as error:
        storage.read("s3://no-such-bucket/state")
    assert not isinstance(error.value, NotFound)


def test_errors_contain_no_credentials(faulty_s3, storage):
    faulty_s3.drop_response(math.inf)
    endpoint = faulty_s3.endpoint.replace("//", "//me:hunter2@")
    with pytest.raises(Unreachable, match=r"127\.0\.0\.1") as unreachable:
        get_storage(faulty_s3.uri, endpoint).read(f"{faulty_s3.uri}/a")
    with pytest.raises(UsageError, match="endpoint") as invalid:
        get_storage(faulty_s3.uri, endpoint.removeprefix("http://")).read(f"{faulty_s3.uri}/a")
    for error in (unreachable, invalid):
        assert "hunter2" not in "".join(traceback.format_exception(error.value))


def test_public_bucket_needs_no_credentials(s3_server, faulty_s3, monkeypatch):
    public = s3_server.create_directory(PUBLIC_BUCKET)
    public.put("a.txt", b"open to all")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    (file,) = list_inputs([public.uri], endpoint=faulty_s3.endpoint).files
    assert [row.text for row in RowReader(file, ReadSettings(), faulty_s3.endpoint)] == ["open to all"]
    assert not any("Authorization" in request.headers for request in faulty_s3.requests)
    faulty_s3.deny_requests()
    with pytest.raises(StorageError, match="no AWS credentials were found"):
        get_storage(file.uri, faulty_s3.endpoint).read(file.uri)


def test_endpoint_is_read_from_environment(s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    assert get_storage(s3.uri).read(s3.put("a", b"content"))[0] == b"content"


def test_listing_follows_pagination(s3):
    with ThreadPoolExecutor(4) as pool:
        uris = list(pool.map(lambda index: s3.put(f"{index:04} a+b%2F.txt", b""), range(1005)))
    assert [file.uri for file in list_inputs([s3.uri], endpoint=s3.endpoint).files] == uris


def test_denied_or_failed_listing_is_reported(faulty_s3, storage):
    for fault in (faulty_s3.deny_requests, faulty_s3.drop_response):
        faulty_s3.clear_faults()
        fault(math.inf)
        listing = list_inputs([faulty_s3.uri], endpoint=faulty_s3.endpoint)
        assert (list(listing.failures), listing.unmatched) == ([faulty_s3.uri], {})


def test_glob_lists_only_matching_directories(faulty_s3):
    expected_uri = faulty_s3.put("2024/a.jsonl", b"{}")
    faulty_s3.put("archive/b.jsonl", b"{}")
    assert [file.uri for file in list_inputs([f"{faulty_s3.uri}/20*/*"], endpoint=faulty_s3.endpoint).files] == [
        expected_uri
    ]
    assert not any("archive" in request.path for request in faulty_s3.requests)


def test_unused_parquet_columns_are_not_fetched(faulty_s3, storage):
    sink = io.BytesIO()
    pq.write_table(pa.table({"text": ["a", "b", "c"], "image": [CONTENT + bytes([n]) for n in range(3)]}), sink)
    file = storage.stat(faulty_s3.put("a.parquet", sink.getvalue()))
    assert [row.text for row in RowReader(file, ReadSettings(), faulty_s3.endpoint)] == ["a", "b", "c"]
    assert sum(request.response_bytes for request in faulty_s3.requests) < file.size / 3


def test_parquet_reader_propagates_storage_error(faulty_s3, storage):
    sink = io.BytesIO()
    pq.write_table(pa.table({"text": [CONTENT.hex()]}), sink)
    file = storage.stat(faulty_s3.put("a.parquet", sink.getvalue()))
    faulty_s3.deny_requests(after=2)
    with pytest.raises(StorageError, match="access denied"):
        list(RowReader(file, ReadSettings(), faulty_s3.endpoint))
