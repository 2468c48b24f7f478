"""Export a scan's scores as one CSV, JSON Lines or Parquet file."""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from io import StringIO
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tda.errors import TdaError, UsageError
from tda.io.readers.formats import parse_file_name
from tda.io.storage import is_s3
from tda.io.writing import encode_json_line
from tda.pipeline.state.store import StateFile
from tda.workflows.scan.stored_scores import StoredScores

_ROW_GROUP_ROWS = 16_384
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
_PLAIN_NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][+-]?\d+)?", re.ASCII)


def _write_csv(tables: Iterator[pa.Table], stream: IO[bytes]) -> None:
    """Write `tables` as CSV. Every string is quoted, so that a spreadsheet that splits at semicolons keeps it whole."""
    for index, table in enumerate(tables):
        flat = table.select([field.name for field in table.schema if not pa.types.is_nested(field.type)])
        text = StringIO()
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        if not index:
            writer.writerow(map(_escape_formula, flat.column_names))
        writer.writerows(zip(*map(_to_csv_cells, _widen_floats(flat).columns), strict=True))
        stream.write(text.getvalue().encode())


def _write_json_lines(tables: Iterator[pa.Table], stream: IO[bytes]) -> None:
    for table in tables:
        stream.write(b"".join(map(encode_json_line, _widen_floats(table).to_pylist())))


def _write_parquet(tables: Iterator[pa.Table], stream: IO[bytes]) -> None:
    first = next(tables)
    pending, pending_rows = [], 0
    with pq.ParquetWriter(stream, first.schema, compression="zstd") as writer:
        for table in chain([first], tables):
            pending.append(table.take(np.arange(len(table))))  # a copy, since a slice keeps its whole shard in memory
            pending_rows += len(table)
            if pending_rows >= _ROW_GROUP_ROWS:
                writer.write_table(pa.concat_tables(pending))
                pending, pending_rows = [], 0
        if pending:
            writer.write_table(pa.concat_tables(pending))


@dataclass(frozen=True)
class _TableFormat:
    write: Callable[[Iterator[pa.Table], IO[bytes]], None]
    extensions: tuple[str, ...]
    allows_compression: bool = True


_FORMATS = {
    "csv": _TableFormat(_write_csv, ("csv",)),
    "jsonl": _TableFormat(_write_json_lines, ("jsonl", "ndjson")),
    "parquet": _TableFormat(_write_parquet, ("parquet",), allows_compression=False),
}


def check_export_path(scan: StateFile, format_name: str, uri: str) -> None:
    """Raise UsageError if `uri` does not match the format, is an input of `scan`, or is in a reserved directory."""
    if uri in scan.state.sources:
        raise UsageError(f"--out {uri} is one of the scan's inputs. Choose another path.")
    if scan.output.is_reserved(uri):
        raise UsageError(f"--out {uri} is in a directory reserved for the scan. Choose another path.")
    table_format, name = _FORMATS[format_name], parse_file_name(uri)
    is_valid = name.extension in table_format.extensions and (table_format.allows_compression or not name.compressed)
    if not is_valid or (not is_s3(uri) and Path(uri).is_dir()):
        endings = f".{format_name}" + (f" or .{format_name}.gz" if table_format.allows_compression else "")
        raise UsageError(f"cannot write {format_name} to {uri}. Choose a file name that ends in {endings}.")


def export_table(scores: StoredScores, scan: StateFile, format_name: str, stream: IO[bytes]) -> int:
    """Write every stored row to `stream`, ordered by source and row, and return the row count."""
    sources = scan.state.sources
    segments = [segment for source in sorted(sources) for segment in sources[source].segments]
    row_count = sum(segment.span.row_count for segment in segments)
    if not row_count:
        raise TdaError(f"{scan.output.uri} contains no rows. Scan some texts first.")
    _FORMATS[format_name].write(map(scores.read_segment, segments), stream)
    return row_count


def _widen_floats(table: pa.Table) -> pa.Table:
    """Return `table` with float64 in place of float32. Floats are cast through text to keep their float32 digits."""
    row_type = pa.struct(table.schema)
    for target in (pa.string(), pa.float64()):
        table = table.cast(pa.schema(_replace_float32(row_type, target)))
    return table


def _replace_float32(data_type: pa.DataType, target: pa.DataType) -> pa.DataType:
    if pa.types.is_list(data_type):
        return pa.list_(_replace_float32(data_type.value_type, target))
    if pa.types.is_struct(data_type):
        return pa.struct([field.with_type(_replace_float32(field.type, target)) for field in data_type])
    return target if data_type == pa.float32() else data_type


def _to_csv_cells(column: pa.ChunkedArray) -> list[Any]:
    is_numeric = pa.types.is_primitive(column.type)
    if is_numeric or not pc.any(pc.match_substring_regex(column.cast(pa.large_string()), "^[^0-9A-Za-z/]")).as_py():
        return column.to_pylist()  # no cell starts with a character that `_escape_formula` acts on
    return list(map(_escape_formula, column.to_pylist()))


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to a `cell` that a spreadsheet could evaluate as a formula.

    An existing leading apostrophe is doubled, so that the escaping is reversible.
    """
    if not isinstance(cell, str) or _PLAIN_NUMBER.fullmatch(cell):
        return cell
    return f"'{cell}" if cell.startswith(("'", "\t", "\r", "\n")) or cell.lstrip().startswith(_FORMULA_STARTS) else cell
