import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tda.errors import TdaError, UsageError
from tda.io.rows import MissingColumn
from tda.io.storage import Conflict, DiskFull, NotFound, SourceChanged, get_storage, join_uri, resolve_uri

CONTENT = random.Random(0).randbytes(1_500_000)


def test_resolve_uri_returns_canonical_form(tmp_path, monkeypatch):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    monkeypatch.chdir(tmp_path)
    assert resolve_uri("./link/../link/a") == str(tmp_path.resolve() / "real" / "a")
    assert resolve_uri("S3://bucket/a b+%20/") == "s3://bucket/a b+%20"
    assert join_uri("s3://bucket/", "a", "b") == "s3://bucket/a/b"
    assert join_uri("/", "a") == "/a"


@pytest.mark.parametrize("path", ["gs://b/k", "https://me:hunter2@host/k", "s3://me:hunter2@b/k", "s3://", "s3:/b", ""])
def test_invalid_uri_error_omits_password(path):
    with pytest.raises(UsageError, match="s3://bucket/key") as error:
        resolve_uri(path)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("name", ["a/b/c.bin", "a b+c%20d é#?.bin"])
def test_written_file_is_read_and_listed(storage_root, name):
    file = storage_root.put_file(name, b"content")
    assert storage_root.storage.read(file.uri) == (b"content", file.version)
    assert list(storage_root.storage.list_files(storage_root.uri)) == [file]
    assert (file.uri, file.size) == (storage_root.get_uri(name), 7)


def test_listing_excludes_siblings_with_same_prefix(storage_root):
    expected = [storage_root.put_file("a/1"), storage_root.put_file("a/deep/2")]
    storage_root.put_file("ab/3")
    assert list(storage_root.storage.list_files(storage_root.get_uri("a"))) == expected
    assert list(storage_root.storage.list_files(storage_root.get_uri("missing"))) == []
    children = storage_root.storage.list_directory(storage_root.get_uri("a"))
    assert (children.files, children.directories) == (expected[:1], [storage_root.get_uri("a/deep")])


def test_missing_file_or_directory_raises_not_found(storage_root):
    storage_root.put_file("directory/file")
    for name in ("missing", "directory"):
        for action in (storage_root.storage.stat, storage_root.storage.read):
            with pytest.raises(NotFound, match=name):
                action(storage_root.get_uri(name))


def test_delete_ignores_missing_files(storage_root):
    kept, deleted = storage_root.put_file("kept"), storage_root.put_file("gone")
    storage_root.storage.delete_files([deleted.uri, storage_root.get_uri("never")])
    assert list(storage_root.storage.list_files(storage_root.uri)) == [kept]


def test_conditional_write_requires_expected_version(storage_root):
    storage, uri = storage_root.storage, storage_root.get_uri("out/state.json")
    first = storage.write_if_version(uri, b"1", None)
    with pytest.raises(Conflict):
        storage.write_if_version(uri, b"1", None)
    second = storage.write_if_version(uri, b"2", first)
    with pytest.raises(Conflict, match=r"state\.json"):
        storage.write_if_version(uri, b"3", first)
    assert storage.read(uri) == (b"2", second)
    storage.delete_files([uri])
    with pytest.raises(Conflict):
        storage.write_if_version(uri, b"4", second)
    assert list(storage.list_files(storage_root.uri)) == []


def test_exactly_one_concurrent_conditional_write_succeeds(storage_root, request):
    if storage_root.endpoint and not request.getfixturevalue("s3_server").is_minio:
        pytest.skip("moto's conditional writes are not atomic")
    uri, version = storage_root.get_uri("state"), None

    def try_write(data):
        try:
            return data, storage_root.storage.write_if_version(uri, data, version)
        except Conflict:
            return None

    with ThreadPoolExecutor(6) as pool:
        for iteration in range(10):
            (winner,) = filter(None, list(pool.map(try_write, [b"%d %d" % (iteration, writer) for writer in range(6)])))
            assert storage_root.storage.read(uri) == winner
            version = winner[1]


def test_stream_supports_seek_and_read(storage_root):
    with storage_root.storage.open(storage_root.put_file("file", CONTENT)) as stream:
        assert stream.read(10) == CONTENT[:10]
        stream.seek(-5, 2)
        assert stream.read(100) == CONTENT[-5:]
        stream.seek(7)
        assert stream.read() == CONTENT[7:]
    with storage_root.storage.open(storage_root.put_file("empty", b"")) as stream:
        assert stream.read() == b""


@pytest.mark.parametrize(
    "new_content", [CONTENT[::-1], b"short", CONTENT[::-1] * 2], ids=["same size", "shorter", "longer"]
)
def test_overwrite_during_read_raises_source_changed(storage_root, new_content):
    with storage_root.storage.open(storage_root.put_file("file", CONTENT)) as stream:
        stream.read(10)
        storage_root.put_file("file", new_content)
        with pytest.raises(SourceChanged, match="file"):
            stream.read()


def test_deletion_after_listing_raises_source_changed(storage_root):
    file = storage_root.put_file("file", CONTENT)
    storage_root.storage.delete_files([file.uri])
    with pytest.raises(SourceChanged), storage_root.storage.open(file) as stream:
        stream.read()


def test_errors_round_trip_through_pickle():
    for error in (
        Conflict.from_uri("/a"),
        SourceChanged.from_uri("/a"),
        DiskFull.from_uri("/a"),
        MissingColumn.from_columns("t", "/a", ["b"]),
    ):
        copy = pickle.loads(pickle.dumps(error))
        assert isinstance(copy, TdaError)
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def test_get_storage_caches_one_backend_per_endpoint():
    first = get_storage("s3://a/b", "http://127.0.0.1:1")
    assert get_storage("s3://c", "http://127.0.0.1:1") is first
    assert get_storage("s3://c", "http://localhost:1") is not first


def test_local_input_imports_no_heavy_library(local_root):
    script = (
        "import sys; from tda.io.listing.inputs import list_inputs; from tda.io.rows import *;"
        "print(len(list(RowReader(list_inputs(sys.argv[1:]).files[0], ReadSettings()))),"
        "{'boto3', 'botocore', 'torch', 'ray'} & set(sys.modules))"
    )
    file = local_root.put_file("a.jsonl", '{"text": "a"}')
    assert subprocess.check_output([sys.executable, "-c", script, file.uri], text=True) == "1 set()\n"
