"""Arrow IPC files and streams, which include Feather files and the data files of `save_to_disk`."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import pyarrow as pa

from tda.io.readers.columnar.arrow_records import RecordConverter, describe_arrow_error, get_range_index
from tda.io.readers.columnar.huggingface import get_split_name
from tda.io.readers.records import Record, SourceError, normalize_name
from tda.io.readers.source import InputSource

_MAX_BATCH_BYTES = 1 << 30
_SLICE_ROWS = 512


class ArrowInput(NamedTuple):
    """`row_count` is None for the stream format, which has no footer."""

    schema: pa.Schema
    batches: Iterator[pa.RecordBatch]
    row_count: int | None


class _BatchLimitedStream:
    """The stream that pyarrow reads. It requests each record batch with one call, so the limit applies here."""

    closed = False

    def __init__(self, source: InputSource) -> None:
        self._source = source
        self.seek, self.tell = source.content.seek, source.content.tell

    def read(self, size: int) -> bytes:
        if size > _MAX_BATCH_BYTES:
            raise SourceError(
                f"{self._source.uri} is damaged or has a record batch of {size >> 20:,} MB, and the limit is "
                f"{_MAX_BATCH_BYTES >> 20:,} MB. Write it again with smaller batches."
            )
        data = self._source.content.read(size)
        # pyarrow accepts a stream that is truncated between batches, without its end marker.
        if len(data) < size:
            self._source.require_complete()
            raise OSError("it is truncated")
        return data


def read_arrow(source: InputSource) -> Iterator[Record]:
    with open_arrow(source) as arrow_input:
        converter = RecordConverter(source, arrow_input.schema)
        for batch in arrow_input.batches:
            yield from convert_batch(converter, batch)


@contextmanager
def open_arrow(source: InputSource) -> Iterator[ArrowInput]:
    """Open the file. A named pandas range index becomes a column of the batches."""
    if not source.archive_depth and "split" in map(normalize_name, source.keys):
        source.set_default("split", get_split_name(source.uri, source.options.endpoint))
    options = pa.ipc.IpcReadOptions(use_threads=False)
    try:
        if source.content.peek().startswith(b"ARROW1"):
            source.make_seekable()
            file = pa.ipc.open_file(_BatchLimitedStream(source), options=options)
            batches = map(file.get_batch, range(file.num_record_batches))
            schema, row_count = file.schema, file.count_rows()
        else:
            batches = pa.ipc.open_stream(_BatchLimitedStream(source), options=options)
            schema, row_count = batches.schema, None
        index = get_range_index(schema, row_count)
        yield ArrowInput(
            index.append_to_schema(schema), index.append_to_batches(map(_validate_batch, batches)), row_count
        )
        has_trailing_data = row_count is None and source.content.read(1)
        source.require_complete()
        if has_trailing_data:
            raise OSError("data follows the end of the stream")
    except (pa.ArrowException, OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise  # from the caller's output file, not from the input
        cause = describe_arrow_error(error)
        raise SourceError(f"{source.uri} is not a valid Arrow file ({cause}). Fetch or write it again.") from None


def convert_batch(converter: RecordConverter, batch: pa.RecordBatch) -> Iterator[Record]:
    columns = batch.select(converter.field_indices)
    schema = pa.schema(map(_get_plain_field, columns.schema))
    for start in range(0, len(columns), _SLICE_ROWS):
        yield from converter.convert_rows(columns.slice(start, _SLICE_ROWS).cast(schema))


def _get_plain_field(field: pa.Field) -> pa.Field:
    """Replace view and dictionary types, whose slices count all shared buffers towards the row size limit."""
    data_type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if pa.types.is_struct(data_type):
        return field.with_type(pa.struct(map(_get_plain_field, data_type)))
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        return field.with_type(pa.large_list(_get_plain_field(data_type.value_field)))
    return field.with_type(pa.large_binary() if data_type in (pa.string_view(), pa.binary_view()) else data_type)


def _validate_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Validate and return `batch`. pyarrow trusts a file's offsets, so corrupt ones could crash the process."""
    batch.validate(full=True)
    return batch
