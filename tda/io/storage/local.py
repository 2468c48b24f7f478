"""Storage on a local or mounted POSIX file system."""

import errno
import fcntl
import os
import secrets
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import IO

import xxhash

from tda.io.partitions import parse_partitions
from tda.io.storage.base import (
    Conflict,
    DirectoryListing,
    DiskFull,
    NotFound,
    SourceChanged,
    Storage,
    StorageError,
    StoredFile,
    VersionStream,
)

_TEMPORARY_SUFFIX = ".tda-tmp"
_BLOCK_BYTES = 1 << 18
# The kernel takes file timestamps from a clock that may tick only 100 times a second.
_CLOCK_TICK_SECONDS = 0.011
_MISSING_FILE_ERRORS = (FileNotFoundError, NotADirectoryError)


class LocalStorage(Storage):
    def list_directory(self, directory: str) -> DirectoryListing:
        listing = DirectoryListing()
        latest_change_time = 0.0
        try:
            with os.scandir(directory) as iterator:
                entries = sorted(iterator, key=lambda entry: entry.name)
        except OSError as error:
            if not isinstance(error, _MISSING_FILE_ERRORS):
                listing.failures[directory] = _describe_os_error("list", directory, error)
            return listing
        for entry in entries:
            try:
                status = entry.stat()
            except OSError as error:
                if entry.is_symlink():
                    listing.failures[entry.path] = f"{entry.path} is a broken symbolic link. Fix or remove it."
                elif not isinstance(error, _MISSING_FILE_ERRORS):
                    listing.failures[entry.path] = _describe_os_error("list", entry.path, error)
                continue
            if stat.S_ISDIR(status.st_mode):
                listing.directories.append(entry.path)
            elif stat.S_ISREG(status.st_mode):
                listing.files.append(StoredFile(entry.path, status.st_size, _format_version(status)))
                latest_change_time = max(latest_change_time, status.st_ctime)
            else:
                listing.failures[entry.path] = describe_special_file(entry.path)
        _wait_for_clock_tick(latest_change_time)
        return listing

    def list_files(self, prefix: str, failures: dict[str, str] | None = None) -> Iterator[StoredFile]:
        # Symbolic links are visited last, so that a directory reachable both ways is listed under its real path.
        pending = [prefix]
        visited = set()
        while pending:
            directory = pending.pop()
            # A link such as `split=train` gives the files of its target a partition value, so it is listed too.
            identity = (os.path.realpath(directory), frozenset(parse_partitions(f"{directory}/").items()))
            if identity in visited:
                continue
            visited.add(identity)
            listing = self.list_directory(directory)
            if failures is not None:
                failures.update(listing.failures)
            elif errors := [
                message for uri, message in listing.failures.items() if message != describe_special_file(uri)
            ]:
                raise StorageError(errors[0])
            yield from listing.files
            for child in reversed(listing.directories):
                pending.insert(0 if Path(child).is_symlink() else len(pending), child)

    def stat(self, uri: str) -> StoredFile:
        with _convert_os_errors("read", uri):
            status = Path(uri).stat()
        if stat.S_ISDIR(status.st_mode):
            raise NotFound(f"{uri} is a directory, not a file.")
        if not stat.S_ISREG(status.st_mode):
            raise StorageError(describe_special_file(uri))
        _wait_for_clock_tick(status.st_ctime)
        return StoredFile(uri, status.st_size, _format_version(status))

    def read(self, uri: str) -> tuple[bytes, str]:
        with _convert_os_errors("read", uri), Path(uri).open("rb") as stream:
            version = _format_version(os.fstat(stream.fileno()))
            return stream.read(), version

    def open(self, file: StoredFile) -> BufferedReader:
        stream = _LocalStream(file)
        return BufferedReader(stream, min(stream.file.size + 1, _BLOCK_BYTES))

    def write(self, uri: str, data: bytes) -> None:
        self._write_blocks(uri, [data])

    def upload_file(self, uri: str, stream: IO[bytes]) -> None:
        self._write_blocks(uri, iter(partial(stream.read, _BLOCK_BYTES), b""))

    def copy_file(self, source_uri: str, uri: str) -> None:
        try:
            Path(uri).parent.mkdir(parents=True, exist_ok=True)
            Path(uri).hardlink_to(source_uri)
        except OSError:  # `uri` exists, or the file system has no hard links
            super().copy_file(source_uri, uri)

    def _write_blocks(self, uri: str, blocks: Iterable[bytes]) -> None:
        path = Path(uri)
        with _convert_os_errors("write", uri), _stage_file(path.parent, blocks) as (temporary, _):
            temporary.replace(path)
            _flush_directory(path.parent)

    def write_if_version(self, uri: str, data: bytes, expected: str | None) -> str:
        path = Path(uri)
        staged = _stage_file(path.parent, [data])
        with _convert_os_errors("write", uri), staged as (temporary, descriptor), _lock_version(path, expected):
            # Inode numbers are reused, so consecutive writes need a finer timestamp than the kernel's to differ.
            os.utime(descriptor, ns=(time.time_ns(),) * 2)
            temporary.replace(path)
            _flush_directory(path.parent)
            return _format_version(os.fstat(descriptor))

    def delete_files(self, uris: Iterable[str]) -> None:
        for uri in uris:
            with _convert_os_errors("delete", uri), suppress(*_MISSING_FILE_ERRORS):
                Path(uri).unlink()

    def delete_empty_directories(self, prefix: str) -> None:
        for directory, _, _ in Path(prefix).walk(top_down=False):
            with suppress(OSError):
                directory.rmdir()

    def delete_temporary_files(self, prefix: str) -> None:
        for path in Path(prefix).rglob(f".*{_TEMPORARY_SUFFIX}"):
            with (
                _convert_os_errors("delete", str(path)),
                suppress(BlockingIOError, *_MISSING_FILE_ERRORS),
                _open_descriptor(path, os.O_RDWR) as descriptor,
            ):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


class _LocalStream(VersionStream):
    """A file that has only grown still counts as the listed version, provided the bytes already read are unchanged."""

    def __init__(self, file: StoredFile) -> None:
        super().__init__(file)
        self._descriptor = -1
        self._blocks: list[tuple[int, int, int]] = []
        try:
            with _convert_os_errors("read", file.uri):
                self._descriptor = os.open(file.uri, os.O_RDONLY)
                status = os.fstat(self._descriptor)
        except NotFound:
            raise SourceChanged.from_uri(file.uri) from None
        # Before any read, an append is indistinguishable from a longer rewrite. Reading to the new end handles both.
        if self._has_grown(status):
            self.file = StoredFile(file.uri, status.st_size, _format_version(status))
        self._verified_version = self.file.version

    def _has_grown(self, status: os.stat_result) -> bool:
        return status.st_size > self.file.size and self.file.version.startswith(f"{status.st_ino:x}-")

    def read_at(self, offset: int, count: int) -> bytes:
        with _convert_os_errors("read", self.file.uri):
            data = os.pread(self._descriptor, count, offset)
            status = os.fstat(self._descriptor)
            if not data or not self._is_intact(status, at_end=offset + len(data) == self.file.size):
                raise SourceChanged.from_uri(self.file.uri)
        self._blocks.append((offset, len(data), xxhash.xxh3_64_intdigest(data)))
        return data

    def _is_intact(self, status: os.stat_result, at_end: bool) -> bool:
        """Return whether the file is unchanged or only appended to. With `at_end`, verify every block read so far."""
        if _format_version(status) == self.file.version:
            return True
        if status.st_size == self.file.size:
            # An append updates the file's timestamps slightly before its size.
            time.sleep(_CLOCK_TICK_SECONDS)
            status = os.fstat(self._descriptor)
        if not self._has_grown(status):
            return False
        blocks = self._blocks
        if not at_end:
            blocks = [] if _format_version(status) == self._verified_version else blocks[:1] + blocks[-1:]
        self._verified_version = _format_version(status)
        return all(
            xxhash.xxh3_64_intdigest(os.pread(self._descriptor, count, offset)) == digest
            for offset, count, digest in blocks
        )

    def close(self) -> None:
        if not self.closed and self._descriptor >= 0:
            os.close(self._descriptor)
        super().close()


def describe_special_file(uri: str) -> str:
    return f"{uri} is a pipe or a device. Save its content to a file first."


def _format_version(status: os.stat_result) -> str:
    """Return the file's version string. It includes ctime, because a program can restore mtime but not ctime."""
    return f"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}-{status.st_ctime_ns:x}"


def _wait_for_clock_tick(change_time: float) -> None:
    """Wait until another write to a file that changed at `change_time` would get a later timestamp."""
    if 0 <= time.time() - change_time < _CLOCK_TICK_SECONDS:
        time.sleep(_CLOCK_TICK_SECONDS)


@contextmanager
def _open_descriptor(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _stage_file(directory: Path, blocks: Iterable[bytes]) -> Iterator[tuple[Path, int]]:
    """Write `blocks` to a hidden temporary file in `directory`, sync it, and yield its path and descriptor.

    The file stays locked, so that `delete_temporary_files` can detect that its writer is running.
    """
    directory.mkdir(parents=True, exist_ok=True)
    while True:
        temporary = directory / f".{secrets.token_hex(8)}{_TEMPORARY_SUFFIX}"
        with _open_descriptor(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL) as descriptor:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                if not temporary.exists():
                    continue
                for block in blocks:
                    remaining = memoryview(block)
                    while remaining:
                        remaining = remaining[os.write(descriptor, remaining) :]
                os.fsync(descriptor)
                yield temporary, descriptor
                return
            finally:
                temporary.unlink(missing_ok=True)


@contextmanager
def _lock_version(path: Path, expected: str | None) -> Iterator[None]:
    """Lock out other conditional writers, and raise Conflict unless `path` has the version `expected`.

    The operating system releases the lock if the process exits.
    """
    locked, flags = (path.parent, os.O_RDONLY) if expected is None else (path, os.O_RDWR)
    if not locked.exists():
        raise Conflict.from_uri(str(path))
    with _open_descriptor(locked, flags) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        if (_format_version(path.stat()) if path.exists() else None) != expected:
            raise Conflict.from_uri(str(path))
        yield


def _flush_directory(directory: Path) -> None:
    with _open_descriptor(directory, os.O_RDONLY) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some network file systems do not support fsync on a directory.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise


@contextmanager
def _convert_os_errors(action: str, uri: str) -> Iterator[None]:
    """Convert an OSError in the block to a StorageError. `action` is the verb for its message."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise DiskFull.from_uri(uri) from error
        if action == "read" and isinstance(error, (*_MISSING_FILE_ERRORS, IsADirectoryError)):
            raise NotFound(f"there is no file {uri}. Check the path.") from error
        raise StorageError(_describe_os_error(action, uri, error)) from error


def _describe_os_error(action: str, uri: str, error: OSError) -> str:
    if isinstance(error, FileExistsError | NotADirectoryError):
        return f"cannot {action} {uri}: a parent path is a file, not a directory. Choose another path."
    fix = "Check its permissions" if isinstance(error, PermissionError) else "Check the path and its disk"
    return f"cannot {action} {uri}: {error.strerror}. {fix}."
