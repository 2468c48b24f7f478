"""Open the committed scores of a scan as a pyarrow dataset."""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs
import pyarrow.parquet as pq

from tda.errors import TdaError, UsageError
from tda.io.shards import ROW_FIELDS
from tda.io.storage import NotFound, resolve_uri
from tda.pipeline.state.snapshot import list_retired_shards, read_snapshot
from tda.pipeline.state.store import OutputDirectory, StateFile

_IDLE_SECONDS_AT_EXIT = 0.5


def read_scores(directory: str | os.PathLike[str], endpoint: str | None = None) -> ds.Dataset:
    """Return the rows of a scan as of its last commit, even while another run is writing to it.

    The dataset reads shards on demand. It keeps its rows for at least six hours after a later commit.

    Args:
        directory: The `--out` of `tda scan`: a local path or an `s3://` URI.
        endpoint: The URL of an S3-compatible store other than AWS.
    """
    output = OutputDirectory(resolve_uri(directory), "scores", endpoint)
    if (shards := read_snapshot(output)) is None:
        # The first run has not committed, or the last one predates snapshots.
        state = StateFile(output).state
        if not state.run_id:
            raise UsageError(f"{output.uri} holds no scan. Pass the --out directory of `tda scan`.")
        shards = sorted(state.reported_shards)
    if not shards:
        from tda.detectors.scores import RESULT_FIELDS

        return ds.dataset(pa.schema([*ROW_FIELDS, *RESULT_FIELDS]).empty_table())
    handler = _ShardFileSystem(output)
    schema = pq.read_schema(handler.open_input_file(shards[0])).remove_metadata()
    return ds.FileSystemDataset.from_paths(shards, schema, ds.ParquetFileFormat(), pyarrow.fs.PyFileSystem(handler))


class _CallbackGuard:
    """Delay the interpreter's exit until Arrow has stopped reading ahead.

    After a partial read, Arrow's threads open further shards. One that needs the GIL during finalization blocks the
    exit forever.
    """

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._active_count = 0
        self._is_used = self._is_exiting = False

    @contextmanager
    def track_callback(self) -> Iterator[None]:
        with self._condition:
            self._active_count, self._is_used = self._active_count + 1, True
        try:
            if self._is_exiting:
                raise OSError("the interpreter is exiting")
            yield
        finally:
            with self._condition:
                self._active_count -= 1
                self._condition.notify_all()

    def wait_until_idle(self) -> None:
        with self._condition:
            self._is_exiting = True
            while self._is_used and (self._condition.wait(_IDLE_SECONDS_AT_EXIT) or self._active_count):
                pass


_CALLBACK_GUARD = _CallbackGuard()
atexit.register(_CALLBACK_GUARD.wait_until_idle)


class _ShardFileSystem(pyarrow.fs.FileSystemHandler):
    """A read-only file system whose paths are the names of current and retired shards."""

    def __init__(self, output: OutputDirectory) -> None:
        self._output = output
        self._retired_uris: dict[str, str] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ShardFileSystem) and self._output == other._output

    def __hash__(self) -> int:
        return hash(self._output)

    def get_type_name(self) -> str:
        return "tda"

    def normalize_path(self, path: str) -> str:
        return path

    def open_input_file(self, path: str) -> pa.NativeFile:
        # A copy in Arrow's memory, since its threads would need the GIL to free a Python object.
        buffer = pa.BufferOutputStream()
        with _CALLBACK_GUARD.track_callback():
            buffer.write(self._read_shard(path))
        return pa.BufferReader(buffer.getvalue())

    open_input_stream = open_input_file

    def _read_shard(self, name: str) -> bytes:
        storage = self._output.storage
        with suppress(NotFound):
            return storage.read(self._retired_uris.get(name) or self._output.get_shard_uri(name))[0]
        self._retired_uris = list_retired_shards(self._output)
        with suppress(NotFound):
            return storage.read(self._retired_uris.get(name) or self._output.get_shard_uri(name))[0]
        raise TdaError(
            f"{self._output.get_shard_uri(name)} no longer exists. Call tda.read_scores again for the current rows, "
            "or run the scan again if the shard was deleted."
        )

    def _reject_operation(self, *_arguments: Any, **_options: Any) -> NoReturn:
        raise NotImplementedError("the file system of tda.read_scores only opens shards for reading")

    get_file_info = get_file_info_selector = open_output_stream = open_append_stream = _reject_operation
    create_dir = delete_dir = delete_dir_contents = delete_root_dir_contents = _reject_operation
    delete_file = move = copy_file = _reject_operation
