"""The current data files of tables and saved datasets, whose directories also hold files of earlier versions."""

from collections.abc import Iterable
from typing import NamedTuple

from tda.extras import require_modules
from tda.io.listing.table_logs import DELTA_LOG, TABLE_FORMATS, TableLog
from tda.io.readers.columnar.huggingface import STATE_FILE_NAME, list_data_files
from tda.io.readers.records import SourceError
from tda.io.storage import Storage, StorageError


class DirectorySnapshot(NamedTuple):
    """The current `files` of a directory, among those whose name ends in `suffix`. `error` means they are unknown."""

    suffix: str
    files: frozenset[str] = frozenset()
    error: str | None = None


class SnapshotIndex:
    """Maps directories to their snapshots. Each is loaded once."""

    def __init__(self) -> None:
        self.snapshots: dict[str, DirectorySnapshot] = {}
        self._checked_directories: set[str] = set()

    def add_table(self, log: TableLog, storage: Storage) -> None:
        if log.table in self.snapshots:
            return
        try:
            self.snapshots[log.table] = DirectorySnapshot("", _list_table_files(log, storage))
        except (SourceError, StorageError) as error:
            advice = f"To read the rows of every version, pass --exclude {log.name}."
            self.snapshots[log.table] = DirectorySnapshot("", error=f"{error} {advice}")

    def add_saved_datasets(self, uris: Iterable[str], storage: Storage) -> None:
        """Add the `save_to_disk` directories that contain any of these files."""
        directories = {uri.rpartition("/")[0] for uri in uris if uri.endswith((".arrow", f"/{STATE_FILE_NAME}"))}
        for directory in directories - self._checked_directories:
            try:
                if (files := list_data_files(directory, storage)) is not None:
                    self.snapshots[directory] = DirectorySnapshot(".arrow", files)
            except StorageError as error:
                self.snapshots[directory] = DirectorySnapshot(".arrow", error=str(error))
        self._checked_directories |= directories

    def find_directory(self, uri: str) -> str | None:
        """Return the directory whose snapshot decides whether `uri` is current."""
        directory = uri
        while self.snapshots and (directory := directory.rpartition("/")[0]):
            if directory in self.snapshots and uri.endswith(self.snapshots[directory].suffix):
                return directory
        return None

    def is_superseded(self, uri: str) -> bool:
        directory = self.find_directory(uri)
        return directory is not None and not (self.snapshots[directory].error or uri in self.snapshots[directory].files)

    def get_skip_reason(self, uri: str) -> str | None:
        directory, _, name = uri.rpartition("/")
        if name == STATE_FILE_NAME and directory in self.snapshots:
            return "marker"
        if self.is_superseded(uri):
            return "earlier version" if name.endswith((".parquet", ".arrow")) else "not part of the table"
        return None


def _list_table_files(log: TableLog, storage: Storage) -> frozenset[str]:
    if log.name != DELTA_LOG:
        raise SourceError(
            f"the {TABLE_FORMATS[log.name]} table {log.table} has files with deleted and replaced rows too. "
            "Export it as plain Parquet."
        )
    require_modules(f"reading the Delta table {log.table}", "deltalake")
    from tda.io.listing.delta import list_delta_files

    return list_delta_files(log.table, storage)
