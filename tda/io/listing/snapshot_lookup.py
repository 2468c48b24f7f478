"""Find the tables and saved datasets that an input belongs to, and load their snapshots."""

import re
from collections.abc import Callable
from functools import partial

from tda.io.listing.selection import InputSpec, SelectionRules
from tda.io.listing.snapshots import SnapshotIndex
from tda.io.listing.table_logs import match_table_log
from tda.io.storage import Storage, StorageError, StoredFile

_PARTITIONS = re.compile(r"(/[^/=]+=[^/]*)+\Z")


def load_snapshots(
    snapshots: SnapshotIndex,
    input_spec: InputSpec,
    files: list[StoredFile],
    find_logs: Callable[[Storage, str], list[StoredFile]],
    storage: Storage,
    rules: SelectionRules,
    failures: dict[str, str],
) -> list[StoredFile]:
    """Load the snapshots that apply to `files`. Return the current files that were committed after the listing."""
    is_selected = partial(rules.is_selected, input_spec)
    parent_logs = [file for table in _list_possible_tables(input_spec, files) for file in find_logs(storage, table)]
    logs = {
        log
        for file in (*files, *parent_logs)
        if (log := match_table_log(file.uri))
        and not rules.exclude.match_uri(file.uri, log.table, file.uri[len(log.table) + 1 :].split("/"))
    }
    for log in sorted(logs):
        if any(file.uri.startswith(f"{log.table}/") and is_selected(file.uri) for file in files):
            snapshots.add_table(log, storage)
    snapshots.add_saved_datasets((file.uri for file in files), storage)
    if input_spec.is_file or not snapshots.snapshots:
        return []
    current = {uri for snapshot in snapshots.snapshots.values() for uri in snapshot.files}
    unlisted = []
    for uri in filter(is_selected, sorted(current - {file.uri for file in files})):
        try:
            unlisted.append(storage.stat(uri))
        except StorageError as error:
            failures[uri] = f"{snapshots.find_directory(uri)} is incomplete: {error}"
    return unlisted


def _list_possible_tables(input_spec: InputSpec, files: list[StoredFile]) -> list[str]:
    """Return the possible table roots, if the input is a table's Parquet file, partition or `data` directory."""
    if not any(file.uri.endswith(".parquet") for file in files):
        return []
    directory = _PARTITIONS.sub("", input_spec.root.rpartition("/")[0] if input_spec.is_file else input_spec.root)
    return [table for table in {directory, directory.removesuffix("/data")} if table not in (input_spec.root, "s3:/")]
