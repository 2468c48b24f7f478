"""Choose a batch size that bounds memory use, before a Parquet row group is loaded.

pyarrow loads each page entirely and does not expose its size. The footer has only the total size of a column chunk,
which is gigabytes in many valid files, so the page headers of a large chunk are read directly.
"""

from contextlib import suppress
from io import BufferedIOBase

import pyarrow.parquet as pq
from thrift.protocol.TCompactProtocol import TCompactProtocol
from thrift.Thrift import TException, TType
from thrift.transport.TTransport import TFileObjectTransport

from tda.io.readers.records import MAX_ROW_BYTES, SourceError
from tda.io.readers.source import InputSource

# Writers put up to 1,024 rows in a page regardless of size, so the page limit must exceed the row limit.
_MAX_PAGE_BYTES = 4 * MAX_ROW_BYTES
_SMALL_COLUMN_BYTES = 1 << 24
_BATCH_BYTES = 1 << 22
_BATCH_ROWS = 512
_UNCOMPRESSED_SIZE, _COMPRESSED_SIZE = 2, 3  # fields of PageHeader in parquet.thrift


class _PageHeaderProtocol(TCompactProtocol):
    # Skipping a string would decode it, and a page's statistics are raw bytes.
    readString = TCompactProtocol.readBinary


def compute_batch_size(
    source: InputSource, chunks: list[pq.ColumnChunkMetaData], first_row: int, row_count: int
) -> int:
    """Return the number of rows per batch. Raise SourceError if a page of `chunks` exceeds the size limit."""
    total_bytes = max_row_bytes = 1
    for chunk in chunks:
        page_bytes = _get_page_size_bound(source.content, chunk)
        if page_bytes > _MAX_PAGE_BYTES:
            raise SourceError(
                f"{source.uri}, rows {first_row} to {first_row + row_count - 1}: a page of the column "
                f'"{chunk.path_in_schema}" takes {page_bytes >> 20} MB, and the limit is {_MAX_PAGE_BYTES >> 20} MB. '
                f"Write the file again with smaller row groups, and without rows over {MAX_ROW_BYTES >> 20} MB."
            )
        total_bytes += chunk.total_uncompressed_size
        max_row_bytes += page_bytes
    # The average row size can hide consecutive long rows, and dictionary encoding stores a repeated text once.
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES * row_count // total_bytes, _MAX_PAGE_BYTES // max_row_bytes))


def _get_page_size_bound(stream: BufferedIOBase, chunk: pq.ColumnChunkMetaData) -> int:
    """Return an upper bound on the uncompressed size of any page of `chunk`."""
    if chunk.total_uncompressed_size <= _SMALL_COLUMN_BYTES:
        return int(chunk.total_uncompressed_size)
    position = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    end, max_page_bytes = position + chunk.total_compressed_size, 0
    while position < end:
        stream.seek(position)
        uncompressed, compressed = _read_page_sizes(stream)
        max_page_bytes, position = max(max_page_bytes, uncompressed), stream.tell() + compressed
    return max_page_bytes


def _read_page_sizes(stream: BufferedIOBase) -> tuple[int, int]:
    """Read a page header from `stream`, and return the page's uncompressed and compressed sizes."""
    protocol = _PageHeaderProtocol(TFileObjectTransport(stream), string_length_limit=MAX_ROW_BYTES)
    protocol.readStructBegin()
    integer_fields = {}
    with suppress(TException, EOFError, KeyError):
        while (field := protocol.readFieldBegin())[1] != TType.STOP:
            _, field_type, field_id = field
            if field_type == TType.I32:
                integer_fields[field_id] = protocol.readI32()
            else:
                protocol.skip(field_type)
            protocol.readFieldEnd()
        if min(sizes := (integer_fields[_UNCOMPRESSED_SIZE], integer_fields[_COMPRESSED_SIZE])) >= 0:
            return sizes
    raise OSError("a page header is corrupt")
