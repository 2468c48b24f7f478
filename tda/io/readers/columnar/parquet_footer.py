"""Column chunk metadata of a Parquet file, read so that a damaged footer raises an exception.

`RowGroupMetaData.column` lets C++ exceptions escape, which aborts the process. pyarrow's readers build the same
metadata and do translate those exceptions. So a reader is started first, on a stream that stops it at its first read.
"""

from contextlib import suppress
from io import RawIOBase
from typing import NoReturn

import pyarrow.parquet as pq


class _DataRequested(Exception):
    """The reader has accepted the metadata."""


class _UnreadableStream(RawIOBase):
    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.tell()

    def tell(self) -> int:
        return 1 << 62  # as the file size, this admits every offset

    def read(self, size: int = -1) -> NoReturn:
        raise _DataRequested


class ParquetFooter:
    def __init__(self, file: pq.ParquetFile) -> None:
        self._metadata = file.metadata
        self._paths = [column.path for column in file.schema]
        self._probe = pq.ParquetFile(_UnreadableStream(), metadata=file.metadata, buffer_size=1, pre_buffer=False)

    def get_column_chunks(self, group_index: int, columns: list[str]) -> list[pq.ColumnChunkMetaData]:
        """Return a row group's chunks for `columns`, which are names or dotted paths."""
        with suppress(_DataRequested):
            next(self._probe.iter_batches(1, [group_index], columns, use_threads=False), None)
        group, prefixes = self._metadata.row_group(group_index), tuple(f"{column}." for column in columns)
        return [group.column(index) for index, path in enumerate(self._paths) if f"{path}.".startswith(prefixes)]
