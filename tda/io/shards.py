"""The Parquet format of one output shard, including its footer metadata."""

import base64
import json
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tda.errors import TdaError

FORMAT_VERSION = 1
STATUSES = ("ok", "empty", "too_short", "unsupported", "invalid")
ROW_FIELDS = pa.schema(
    [
        ("id", pa.string()),
        ("source", pa.string()),
        ("row", pa.int64()),
        ("status", pa.string()),
        ("reason", pa.string()),
    ]
)
LABEL_COLUMNS = ("label", "group", "split", "generator", "domain")

FOOTER_COLUMN_PREFIX = "tda:"  # internal columns have this prefix, and are stored in a shard's footer

_HEADER_KEY = b"tda"
_FOOTER_COLUMNS_KEY = b"tda.notes"
_FOOTER_WRITE_OPTIONS = pa.ipc.IpcWriteOptions(compression="zstd")


@dataclass(frozen=True)
class ShardHeader:
    """The metadata of a shard. Its field names are stored keys.

    `kind` is the output type, such as `features` or `scores`. `settings` has every setting that affects the values, and
    `fingerprint` is its hash.
    """

    kind: str
    fingerprint: str
    settings: dict[str, Any]
    format_version: int = FORMAT_VERSION


def encode_shard(table: pa.Table, header: ShardHeader, footer_columns: pa.Table | None = None) -> bytes:
    """Serialize `table` as a Parquet shard.

    `footer_columns` has internal values for each row of `table`. It is stored in the footer, outside the schema.
    """
    sink = pa.BufferOutputStream()
    schema = table.schema.with_metadata({_HEADER_KEY: json.dumps(asdict(header))})
    with pq.ParquetWriter(sink, schema, compression="zstd", use_dictionary=["source", "status", "reason"]) as writer:
        writer.write_table(table)
        if footer_columns is not None:
            buffer = pa.BufferOutputStream()
            with pa.ipc.new_stream(buffer, footer_columns.schema, options=_FOOTER_WRITE_OPTIONS) as stream:
                stream.write_table(footer_columns)
            writer.add_key_value_metadata({_FOOTER_COLUMNS_KEY: base64.b64encode(buffer.getvalue())})
    return sink.getvalue().to_pybytes()


def read_header(file: pq.ParquetFile, uri: str) -> ShardHeader | None:
    """Return the header of `file`, or None if it is not a tda shard."""
    header_json = (file.metadata.metadata or {}).get(_HEADER_KEY)
    if header_json is None:
        return None
    header = json.loads(header_json)
    check_format_version(header["format_version"], uri)
    return ShardHeader(**header)


def read_footer_columns(file: pq.ParquetFile) -> pa.Table:
    """Return the internal columns that are stored in the footer of `file`."""
    return pa.ipc.open_stream(base64.b64decode(file.metadata.metadata[_FOOTER_COLUMNS_KEY])).read_all()


def read_footer_column(file: pq.ParquetFile, name: str, data_type: pa.DataType) -> pa.Array | pa.ChunkedArray:
    """Return the footer column `name`, or nulls of `data_type` if the shard was written without it."""
    if (
        _FOOTER_COLUMNS_KEY in file.metadata.metadata
        and name in (footer_columns := read_footer_columns(file)).column_names
    ):
        return footer_columns[name]
    return pa.nulls(file.metadata.num_rows, data_type)


def check_format_version(version: int, uri: str, max_version: int = FORMAT_VERSION) -> None:
    """Raise TdaError if the format `version` of `uri` is above `max_version`."""
    if version > max_version:
        raise TdaError(f"{uri} has format {version}, and this tda reads up to {max_version}. Upgrade tda.")
