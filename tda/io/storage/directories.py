"""Temporary local copies of directories, for libraries that accept only local paths."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tda.io.storage import NotFound, StorageError, get_storage, is_s3, join_uri
from tda.io.writing import convert_temporary_file_errors


@contextmanager
def open_local_directory(name: str, endpoint: str | None) -> Iterator[str]:
    """Yield a temporary copy of the files directly in the s3:// directory `name`, or any other `name` unchanged."""
    if not is_s3(name):
        yield name
        return
    storage = get_storage(name, endpoint)
    listing = storage.list_directory(name.rstrip("/"))
    if listing.failures:
        raise StorageError(" ".join(listing.failures.values()))
    if not listing.files:
        raise NotFound(f"the directory {name} has no files. Check the path.")
    with tempfile.TemporaryDirectory() as directory:
        for file in listing.files:
            path = Path(directory, file.uri.rpartition("/")[2])
            with convert_temporary_file_errors(name), storage.open(file) as source, path.open("wb") as target:
                shutil.copyfileobj(source, target)
        yield directory


@contextmanager
def stage_directory(uri: str, endpoint: str | None) -> Iterator[str]:
    """Yield a temporary directory, and upload its files under `uri` if the block raises no exception."""
    with convert_temporary_file_errors(uri), tempfile.TemporaryDirectory() as directory:
        yield directory
        for path in sorted(filter(Path.is_file, Path(directory).rglob("*"))):
            with path.open("rb") as stream:
                get_storage(uri, endpoint).upload_file(join_uri(uri, *path.relative_to(directory).parts), stream)
