"""The snapshot of a filter's output: the list of the files that its last finished run left."""

import json
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from tda.errors import TdaError
from tda.io.storage import NotFound, join_uri
from tda.pipeline.file_job import ExportState
from tda.pipeline.state.snapshot import replace_owned_file

_PREVIOUS_DIRECTORY = ".tda-previous"
_COPY_THREADS = 16


class _SnapshotEntry(NamedTuple):
    """A line of the snapshot file. The field names are its keys. `digest` changes whenever the content may."""

    subdirectory: str
    path: str
    source: str
    digest: str


class ExportSnapshot:
    """The snapshot of `export_state`. Before a run replaces a file, the snapshot switches to a copy of that file."""

    def __init__(self, export_state: ExportState, subdirectories: Sequence[str]) -> None:
        self._state, self._directory, self._subdirectories = export_state, export_state.directory, subdirectories
        self._uri = join_uri(self._directory.uri, ".tda-snapshot.jsonl")
        try:
            lines = self._directory.storage.read(self._uri)[0].splitlines()
            self._entries = [_SnapshotEntry(**json.loads(line)) for line in lines]
        except NotFound:
            self._entries = self._list_finished_files()
        except (ValueError, TypeError) as error:
            raise TdaError(f"{self._uri} is damaged. Delete it, and run the same command again.") from error

    def preserve_files(self, paths: Collection[str]) -> None:
        """Copy the snapshot's files among `paths`, which are about to change, and list the copies instead."""

        def preserve_file(entry: _SnapshotEntry) -> _SnapshotEntry:
            copy = entry._replace(path=f"{_PREVIOUS_DIRECTORY}/{self._state.run_id}/{entry.path}")
            with suppress(NotFound):
                self._directory.storage.copy_file(*(join_uri(self._directory.uri, item.path) for item in (entry, copy)))
                return copy
            return entry

        if affected := [entry for entry in self._entries if entry.path in paths]:
            with ThreadPoolExecutor(_COPY_THREADS) as pool:
                copies = dict(zip(affected, pool.map(preserve_file, affected), strict=True))
            self._entries = [copies.get(entry, entry) for entry in self._entries]
            self._write_entries()

    def publish_files(self) -> None:
        """List the finished files, and the earlier ones of failed sources. Then delete the unused copies."""
        failed = {uri for uri, entry in self._state.entries.items() if entry.key is None}
        self._entries = self._list_finished_files() + [entry for entry in self._entries if entry.source in failed]
        self._write_entries()
        storage, used_uris = self._directory.storage, {join_uri(self._directory.uri, e.path) for e in self._entries}
        copies = storage.list_files(join_uri(self._directory.uri, _PREVIOUS_DIRECTORY))
        if unused_uris := [file.uri for file in copies if file.uri not in used_uris]:
            self._directory.check_owner(self._state.run_id)
            storage.delete_files(unused_uris)
            storage.delete_empty_directories(join_uri(self._directory.uri, _PREVIOUS_DIRECTORY))

    def _list_finished_files(self) -> list[_SnapshotEntry]:
        return [
            _SnapshotEntry(subdirectory, path, uri, entry.key)
            for uri, entry in self._state.entries.items()
            for subdirectory, path in zip(self._subdirectories, entry.paths, strict=True)
            if entry.key and path in entry.files
        ]

    def _write_entries(self) -> None:
        data = "".join(f"{json.dumps(entry._asdict())}\n" for entry in sorted(self._entries)).encode()
        replace_owned_file(self._directory, self._state.run_id, self._uri, data)
