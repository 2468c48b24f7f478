"""The data files of a Delta table's current version."""

import json
import re
import shutil
import tempfile
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError

from tda.io.listing.table_logs import DELTA_LOG
from tda.io.partitions import parse_partitions
from tda.io.readers.columnar.arrow_records import describe_arrow_error
from tda.io.readers.records import SourceError
from tda.io.storage import NotFound, Storage, join_uri
from tda.io.writing import convert_temporary_file_errors

_VERSIONED_NAME = re.compile(r"(\d{20})\.")
_ABSOLUTE_PATH = re.compile(r"/|[a-z][a-z0-9]*:/", re.IGNORECASE)


def list_delta_files(table: str, storage: Storage) -> frozenset[str]:
    """Return the URIs of the current data files. Raise SourceError if they alone do not give the current rows."""
    # deltalake opens a local copy of the log, so that every request uses tda's endpoint, credentials and retries.
    with convert_temporary_file_errors(table), tempfile.TemporaryDirectory() as directory:
        _copy_log(join_uri(table, DELTA_LOG), storage, Path(directory, DELTA_LOG))
        try:
            delta_table = DeltaTable(directory)
            actions = pa.table(delta_table.get_add_actions())
            metadata = delta_table.metadata()
        except (DeltaError, OSError) as error:
            cause = describe_arrow_error(error).replace(directory, table)
            raise SourceError(f"cannot read the log of the Delta table {table} ({cause}). Fetch it again.") from None
    paths = [unquote(path) for path in actions["path"].to_pylist()]
    deletion_vectors = actions["deletion_vector"].to_pylist() if "deletion_vector" in actions.column_names else []
    if any(vector and any(vector.values()) for vector in deletion_vectors):
        raise SourceError(
            f"the Delta table {table} has deletion vectors, so its files hold deleted rows. "
            "Run REORG TABLE with APPLY (PURGE), or export it as plain Parquet."
        )
    column_mapping = metadata.configuration.get("delta.columnMapping.mode", "none")
    if column_mapping != "none" or any(map(_ABSOLUTE_PATH.match, paths)):
        raise SourceError(f"the Delta table {table} uses column mapping or is a shallow clone. Export it as Parquet.")
    # Only the log has these values if a writer randomizes file prefixes, and the readers take them from the path.
    partition_columns = set(metadata.partition_columns)
    if any(partition_columns.difference(map(unquote, parse_partitions(path))) for path in paths):
        raise SourceError(
            f"the Delta table {table} has files whose paths lack the partition columns "
            f"{', '.join(metadata.partition_columns)}. Export it as Parquet."
        )
    return frozenset(join_uri(table, path) for path in paths)


def _copy_log(log: str, storage: Storage, target: Path) -> None:
    """Copy the last checkpoint and the commits after it."""
    try:
        first_version = int(json.loads(storage.read(join_uri(log, "_last_checkpoint"))[0])["version"])
    except NotFound, KeyError, TypeError, ValueError:
        first_version = 0
    for file in storage.list_files(log):
        name = file.uri.removeprefix(join_uri(log, ""))
        version = _VERSIONED_NAME.match(name)
        is_sidecar = name.startswith("_sidecars/") and name.count("/") == 1 and name.endswith(".parquet")
        if is_sidecar or (version and int(version[1]) >= first_version and "/" not in name):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            with storage.open(file) as source, (target / name).open("wb") as copy:
                shutil.copyfileobj(source, copy)
