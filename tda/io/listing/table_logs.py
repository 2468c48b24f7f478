"""Detect Delta, Hudi and Iceberg tables, in which only a log identifies the current data files."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from tda.io.storage import Storage, StoredFile, join_uri

DELTA_LOG = "_delta_log"
TABLE_FORMATS = {DELTA_LOG: "Delta", ".hoodie": "Hudi", "metadata": "Iceberg"}
_ICEBERG_VERSION = r"(?:v\d+|\d+-[0-9a-f-]{36})(?:\.gz)?\.metadata\.json"
_LOG_FILE = re.compile(rf"(.*?)/(_delta_log|\.hoodie|metadata(?=/{_ICEBERG_VERSION}))/")
_MAX_PROBED_FILES = 1000


class TableLog(NamedTuple):
    """`table` is the table's URI. `name` is the name of its log directory, a key of `TABLE_FORMATS`."""

    table: str
    name: str


def match_table_log(uri: str) -> TableLog | None:
    """Return the log that the file at `uri` belongs to."""
    match = _LOG_FILE.match(uri)
    return TableLog(*match.groups()) if match else None


def find_log_file(storage: Storage, directory: str) -> Iterator[StoredFile]:
    """Yield one file of `directory` if that is a table's log."""
    files = islice(storage.list_files(directory, {}), _MAX_PROBED_FILES)
    return islice((file for file in files if match_table_log(file.uri)), 1)


def find_log_files(storage: Storage, table: str) -> list[StoredFile]:
    """Return one file of each log that `table` has."""
    return [file for name in TABLE_FORMATS for file in find_log_file(storage, join_uri(table, name))]
