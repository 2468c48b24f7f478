"""The interface of storage backends, and their errors."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from io import SEEK_CUR, SEEK_END, SEEK_SET, BufferedReader, RawIOBase
from typing import IO, Any

from tda.errors import TdaError


class StorageError(TdaError):
    """A file or object could not be read or written."""


class NotFound(StorageError):
    """There is no file at that path."""


class Unreachable(StorageError):
    """A store did not respond, or kept failing, until its retries were exhausted."""


class Conflict(StorageError):
    """A conditional write failed, because the file does not have the expected version."""

    @classmethod
    def from_uri(cls, uri: str) -> Conflict:
        return cls(f"{uri} was changed by another writer. Allow only one run at a time to write it.")


class SourceChanged(StorageError):
    """A file is no longer the version that was listed."""

    @classmethod
    def from_uri(cls, uri: str) -> SourceChanged:
        return cls(f"{uri} was rewritten or removed while it was being read. Run again to read its current version.")


class DiskFull(StorageError):
    """The disk, quota or bucket has no free space."""

    @classmethod
    def from_uri(cls, uri: str) -> DiskFull:
        return cls(f"cannot write {uri}: the disk is full. Free some space and run the same command again.")


@dataclass(frozen=True)
class StoredFile:
    """One version of a file. `version` is opaque, and changes whenever the content does."""

    uri: str
    size: int
    version: str


@dataclass
class DirectoryListing:
    """The direct children of a directory.

    `failures` maps each path that could not be listed, possibly the directory itself, to an error message.
    """

    files: list[StoredFile] = field(default_factory=list)
    directories: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)


class Storage(ABC):
    """Thread-safe access to files by their resolved URIs."""

    @abstractmethod
    def list_directory(self, directory: str) -> DirectoryListing:
        """Return the direct children of `directory`. A missing directory is empty."""

    @abstractmethod
    def list_files(self, prefix: str, failures: dict[str, str] | None = None) -> Iterator[StoredFile]:
        """Yield every file under the directory `prefix`, recursively.

        A path that cannot be listed is added to `failures`, or raises StorageError if `failures` is None.
        """

    @abstractmethod
    def stat(self, uri: str) -> StoredFile:
        """Return the size and version of `uri`. Raise NotFound if it is missing or is a directory."""

    @abstractmethod
    def read(self, uri: str) -> tuple[bytes, str]:
        """Return the complete content of `uri` and its version."""

    @abstractmethod
    def open(self, file: StoredFile) -> BufferedReader:
        """Return a seekable stream of `file.version`. A local file includes the data appended since it was listed.

        Reading raises SourceChanged once that version no longer exists.
        """

    @abstractmethod
    def write(self, uri: str, data: bytes) -> None:
        """Write `data` to `uri` atomically and durably."""

    @abstractmethod
    def upload_file(self, uri: str, stream: IO[bytes]) -> None:
        """Write the rest of the seekable `stream` to `uri`, like `write`. It may be larger than memory."""

    def copy_file(self, source_uri: str, uri: str) -> None:
        """Copy `source_uri` to `uri` atomically. A backend may share their data, so modify neither in place."""
        with self.open(self.stat(source_uri)) as stream:
            self.upload_file(uri, stream)

    @abstractmethod
    def write_if_version(self, uri: str, data: bytes, expected: str | None) -> str:
        """Write `data` if `uri` has the version `expected`, and return the new version. Otherwise raise Conflict.

        If `expected` is None, the file must not exist.
        """

    @abstractmethod
    def delete_files(self, uris: Iterable[str]) -> None:
        """Delete the files at `uris`, ignoring those that do not exist."""

    def delete_empty_directories(self, prefix: str) -> None:  # noqa: B027
        """Delete the empty directories at and under `prefix`, if the backend has directories."""

    @abstractmethod
    def delete_temporary_files(self, prefix: str) -> None:
        """Delete the temporary files that killed writers left under `prefix`, but not those of running writers."""


class VersionStream(RawIOBase):
    """A read-only stream of one version of a file, built on a backend's `read_at`."""

    def __init__(self, file: StoredFile) -> None:
        self.file = file
        self._position = 0

    @abstractmethod
    def read_at(self, offset: int, count: int) -> bytes | memoryview:
        """Return between 1 and `count` bytes from `offset`. The requested range lies within `file.size`."""

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self.file.size - self._position)
        if count <= 0:
            return 0
        data = self.read_at(self._position, count)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(1 << 20), b""))

    def seek(self, offset: int, whence: int = SEEK_SET) -> int:
        position = offset + {SEEK_SET: 0, SEEK_CUR: self._position, SEEK_END: self.file.size}[whence]
        if position < 0:
            raise OSError(f"cannot seek before the start of {self.file.uri}")
        self._position = position
        return position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
