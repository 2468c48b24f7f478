"""Read selected columns of the rows that a scan's state references, one shard at a time."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from tda.errors import TdaError
from tda.io.storage import NotFound, SourceChanged, StoredFile, is_s3
from tda.pipeline.state.store import UNREADABLE_SHARD_ERRORS, StateFile

_LOCAL_THREADS = 2  # more threads would only contend for the GIL
_REMOTE_THREADS = 16
_SHARD_BATCH_SIZE = 128
_MAX_SINGLE_READ_BYTES = 1 << 20  # up to this size, one request is faster than separate footer and column requests


class UnreadableShardError(TdaError):
    """A shard that the state lists is missing or damaged."""


class LiveRowReader:
    """Read only committed rows. During a run or after a kill, the output can contain unreferenced rows and shards."""

    def __init__(self, file: StateFile) -> None:
        self.segments = {
            shard: sorted(segments, key=lambda segment: segment.offset)
            for shard, segments in sorted(file.state.group_by_shard().items())
        }
        self.output = file.output
        self._storage = file.output.storage
        self._files: dict[str, StoredFile] = {}

    def get_column_names(self) -> list[str]:
        for shard in self.segments:
            with self._open_shard(shard) as file:
                return file.schema_arrow.names
        return []

    def read(self, shard: str, columns: Sequence[str]) -> pa.Table:
        with self._open_shard(shard) as file:
            table = file.read(columns, use_threads=False)
        live = self.segments[shard]
        if sum(segment.span.row_count for segment in live) == len(table):
            return table
        return pa.concat_tables(table.slice(segment.offset, segment.span.row_count) for segment in live)

    def map_shards[Result](self, function: Callable[[str], Result], shards: Sequence[str]) -> Iterator[Result]:
        """Yield `function(shard)` for each of `shards` in order, at most `_SHARD_BATCH_SIZE` results ahead."""
        if len(shards) > _SHARD_BATCH_SIZE and not self._files:  # one listing replaces a request for each size
            self._files = {
                file.uri: file for file in self._storage.list_files(self.output.get_shard_uri("").rstrip("/"))
            }
        with ThreadPoolExecutor(_REMOTE_THREADS if is_s3(self.output.uri) else _LOCAL_THREADS) as pool:
            for start in range(0, len(shards), _SHARD_BATCH_SIZE):
                yield from pool.map(function, shards[start : start + _SHARD_BATCH_SIZE])

    @contextmanager
    def _open_shard(self, shard: str) -> Iterator[pq.ParquetFile]:
        uri = self.output.get_shard_uri(shard)
        try:
            stored = self._files.get(uri) or self._storage.stat(uri)
            small = stored.size <= _MAX_SINGLE_READ_BYTES
            with pa.BufferReader(self._storage.read(uri)[0]) if small else self._storage.open(stored) as stream:
                yield pq.ParquetFile(stream)
        except (NotFound, SourceChanged) as error:
            raise UnreadableShardError(
                f"{uri} no longer exists. Wait for any running scan to finish, or run the scan again."
            ) from error
        except UNREADABLE_SHARD_ERRORS as error:
            raise UnreadableShardError(f"{uri} is damaged. Delete it, and run the scan again.") from error
