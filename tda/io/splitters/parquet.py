"""Split a Parquet file in two, preserving its schema, metadata and compression."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from tda.io.readers.columnar.arrow_records import describe_arrow_error, get_range_index
from tda.io.readers.columnar.parquet import open_parquet, read_parquet, read_row_groups
from tda.io.readers.columnar.parquet_footer import ParquetFooter
from tda.io.readers.records import SourceError
from tda.io.readers.source import InputSource
from tda.io.splitters.any_format import RecordRouter
from tda.io.splitters.arrow import partition_batches

_GROUP_BYTES = 1 << 26
_CODECS = ("SNAPPY", "GZIP", "BROTLI", "LZ4", "ZSTD")


def split_parquet(source: InputSource, route: RecordRouter, streams: Sequence[IO[bytes]]) -> None:
    """Split `source` into `streams`, reading the key columns for `route` and then all columns for the copy."""
    target_indices = (route(source, record) for record in read_parquet(source))
    try:
        file = _open_without_loss(source)
        # A range index has gaps once it is split, so it becomes a column.
        index = get_range_index(file.schema_arrow, file.metadata.num_rows)
        schema = index.append_to_schema(file.schema_arrow)
        with ExitStack() as stack:
            writers = [
                stack.enter_context(pq.ParquetWriter(stream, schema, **_get_writer_options(file))) for stream in streams
            ]
            for batches in _iter_row_groups(source, file):
                parts = partition_batches(index.append_to_batches(batches), target_indices)
                index = index._replace(values=index.values[sum(map(len, batches)) :])
                for writer, part in zip(writers, parts, strict=True):
                    if part:
                        writer.write_table(pa.Table.from_batches(part, schema))
            extra_metadata = {
                key: value for key, value in (file.metadata.metadata or {}).items() if key != b"ARROW:schema"
            }
            for writer in writers:
                writer.add_key_value_metadata(extra_metadata | (schema.metadata or {}))
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise  # from the output disk: pyarrow's error for a corrupt page has no errno
        cause = describe_arrow_error(error)
        raise SourceError(f"cannot copy every column of {source.uri} ({cause}). Write it again.") from None
    # At its end, read_parquet checks that no row is missing.
    if next(target_indices, None) is not None:
        raise SourceError(f"the columns of {source.uri} differ in length. Write it again.")


def _iter_row_groups(source: InputSource, file: pq.ParquetFile) -> Iterator[list[pa.RecordBatch]]:
    """Yield the batches of each row group, dividing a large group into several lists."""
    for batches in read_row_groups(source, file, file.schema_arrow.names):
        buffered, size = [], 0
        for batch in batches:
            buffered.append(batch)
            size += batch.nbytes
            if size >= _GROUP_BYTES:
                yield buffered
                buffered, size = [], 0
        yield buffered


def _open_without_loss(source: InputSource) -> pq.ParquetFile:
    """Open the file, reading Spark's INT96 timestamps as microseconds if nanoseconds would silently overflow."""
    file = open_parquet(source)
    timestamp_columns = [column.path for column in file.schema if column.physical_type == "INT96"]
    if timestamp_columns and file.metadata.num_rows:
        microsecond_file = open_parquet(source, coerce_int96_timestamp_unit="us")
        nanosecond_batch = next(file.iter_batches(1, columns=timestamp_columns, use_threads=False))
        try:
            for batch in microsecond_file.iter_batches(columns=timestamp_columns, use_threads=False):
                batch.cast(nanosecond_batch.schema)
        except pa.ArrowInvalid:
            return microsecond_file
    return file


def _get_writer_options(file: pq.ParquetFile) -> dict[str, Any]:
    """Return the ParquetWriter options that reproduce the encoding of `file`."""
    column_types = {(column.physical_type, column.logical_type.type) for column in file.schema}
    chunks = ParquetFooter(file).get_column_chunks(0, file.schema_arrow.names) if file.num_row_groups else []
    largest = max(chunks, key=lambda chunk: chunk.total_uncompressed_size, default=None)
    return {
        "compression": largest.compression if largest and largest.compression in _CODECS else "NONE",
        "use_deprecated_int96_timestamps": any(physical == "INT96" for physical, _ in column_types),
        "store_decimal_as_integer": bool(column_types & {("INT32", "DECIMAL"), ("INT64", "DECIMAL")}),
        "use_compliant_nested_type": False,  # preserves the name of a list's element field
    }
