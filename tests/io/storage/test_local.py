import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tda.io.storage import DiskFull, SourceChanged, StorageError

CONTENT = bytes(range(256)) * 5000

# Blocks inside a conditional write, after it has taken the lock and written the temporary file.
BLOCKED_WRITER_SCRIPT = """
import pathlib, sys
from tda.io.storage.local import LocalStorage
pathlib.Path.replace = lambda *_: (print("holding", flush=True), sys.stdin.read())
LocalStorage().write_if_version(sys.argv[1], b"lost", sys.argv[2])
"""
INCREMENT_SCRIPT = """
import sys
from tda.io.storage.base import Conflict
from tda.io.storage.local import LocalStorage
storage, done = LocalStorage(), 0
sys.stdin.read()
while done < 40:
    data, version = storage.read(sys.argv[1])
    try:
        storage.write_if_version(sys.argv[1], b"%03d" % (int(data) + 1), version)
        done += 1
    except Conflict:
        pass
"""


def make_failing_call(error_code):
    def raise_error(*_):
        raise OSError(error_code, os.strerror(error_code))

    return raise_error


def test_rewrite_with_same_size_and_mtime_changes_version(local_root):
    before = local_root.put_file("file", b"aaaa")
    status = Path(before.uri).stat()
    Path(before.uri).write_bytes(b"bbbb")
    os.utime(before.uri, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert local_root.storage.stat(before.uri).version != before.version
    with pytest.raises(SourceChanged), local_root.storage.open(before) as stream:
        stream.read()


def test_growing_file_is_read_to_its_size_at_open(local_root):
    file = local_root.put_file("file", CONTENT)
    with Path(file.uri).open("ab", buffering=0) as writer:
        writer.write(b"before")
        with local_root.storage.open(file) as stream:
            start = stream.read(10)
            writer.write(b"during")
            assert start + stream.read() == CONTENT + b"before"


@pytest.mark.parametrize("changed_at", [0, 300_000])
def test_longer_rewrite_raises_source_changed(local_root, changed_at):
    file = local_root.put_file("file", CONTENT)
    with local_root.storage.open(file) as stream:
        for _ in range(10):
            stream.read(100_000)
        Path(file.uri).write_bytes(CONTENT[:changed_at] + b"X" + CONTENT[changed_at + 1 :] + b"more")
        with pytest.raises(SourceChanged):
            stream.read()


def test_concurrent_conditional_writes_lose_no_update(local_root):
    uri = local_root.put_file("counter", b"000").uri
    writers = [subprocess.Popen([sys.executable, "-c", INCREMENT_SCRIPT, uri], stdin=subprocess.PIPE) for _ in range(3)]
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert local_root.storage.read(uri)[0] == b"120"


def test_killed_writer_leaves_no_lock_and_one_temporary_file(local_root, tmp_path):
    file = local_root.put_file("out/state", b"old")
    command = [sys.executable, "-c", BLOCKED_WRITER_SCRIPT, file.uri, file.version]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline() == b"holding\n"
        local_root.storage.delete_temporary_files(local_root.uri)
        assert len(list((tmp_path / "out").glob(".*"))) == 1
        writer.kill()
    assert local_root.storage.read(file.uri)[0] == b"old"
    local_root.storage.write_if_version(file.uri, b"new", file.version)
    local_root.storage.delete_temporary_files(local_root.uri)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["state"]


def test_write_to_full_disk_preserves_old_file(local_root, monkeypatch):
    file = local_root.put_file("file", b"old")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", make_failing_call(errno.ENOSPC))
        with pytest.raises(DiskFull, match="Free some space"):
            local_root.storage.write(file.uri, b"new")
    assert list(local_root.storage.list_files(local_root.uri)) == [file]


def test_write_under_regular_file_raises(local_root):
    local_root.put_file("out")
    with pytest.raises(StorageError, match="a parent path is a file, not a directory"):
        local_root.storage.write(local_root.get_uri("out/scores/a"), b"")


def test_listing_unreadable_directory_raises(local_root, monkeypatch):
    # Containers run tests as root, which ignores file permissions.
    monkeypatch.setattr(os, "scandir", make_failing_call(errno.EACCES))
    with pytest.raises(StorageError, match="Permission denied"):
        list(local_root.storage.list_files(local_root.uri))
