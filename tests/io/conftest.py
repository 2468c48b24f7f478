import io
from dataclasses import dataclass

import pytest

from tda.io.rows import ReadSettings, RowReader
from tda.io.splitting import split_file
from tda.io.storage import Storage, get_storage, join_uri, resolve_uri


@dataclass
class StorageRoot:
    """An empty directory, on disk or on S3."""

    uri: str
    endpoint: str | None = None

    @property
    def storage(self) -> Storage:
        return get_storage(self.uri, self.endpoint)

    def get_uri(self, name):
        return join_uri(self.uri, name)

    def put_file(self, name, data=b"{}"):
        self.storage.write(self.get_uri(name), data.encode() if isinstance(data, str) else data)
        return self.storage.stat(self.get_uri(name))

    def create_reader(self, name, data, **settings):
        return RowReader(self.put_file(name, data), ReadSettings(**settings), self.endpoint)


@pytest.fixture
def local_root(tmp_path):
    return StorageRoot(resolve_uri(tmp_path))


@pytest.fixture
def s3_root(s3):
    return StorageRoot(s3.uri, s3.endpoint)


@pytest.fixture(params=["local_root", pytest.param("s3_root", marks=pytest.mark.s3)])
def storage_root(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def read_rows(local_root):
    return lambda name, data, **settings: list(local_root.create_reader(name, data, **settings))


@pytest.fixture
def split_content(local_root):
    """Return a function that splits a file into two contents. Texts that start with `m` go to the second."""

    def select_rows(rows):
        return ((row.text or "")[:1] == "m" for row in rows)

    def write_and_split(name, data, **settings):
        targets = [io.BytesIO(), io.BytesIO()]
        split_file(local_root.put_file(name, data), ReadSettings(**settings), None, select_rows, targets)
        return [target.getvalue() for target in targets]

    return write_and_split
