"""The driver's pool of reader actors. Each reads a part of a large file or many small files, one shard per call."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tda.io.storage import StoredFile
from tda.pipeline.executor.actors import ReaderActor, RunContext
from tda.pipeline.executor.base import Callbacks, Executor
from tda.pipeline.executor.resources import ResourcePlan
from tda.pipeline.executor.retries import describe_error
from tda.pipeline.file_parts import PartScheduler
from tda.pipeline.sharding import FileGroup, FilePart, FileReadResult, ShardReadResult
from tda.pipeline.state.moves import ContentIndex
from tda.pipeline.state.tracker import FileProgressTracker

_MAX_GROUP_BYTES = 1 << 26
_PART_BYTES = 1 << 27
_STALL_TIMEOUT_SECONDS = 600
_POLLS_PER_TIMEOUT = 10


@dataclass(eq=False)
class _ReaderActorState:
    actor: Any
    files: list[StoredFile]
    part: FilePart | None
    has_started: bool = False
    is_call_pending: bool = False
    has_stalled: bool = False
    read_row_count: int = 0
    last_progress_time: float = 0
    last_poll_time: float = 0


class ReaderActorPool:
    """The reader actors of a run. `on_shard_read` receives each result and a reference to its rows."""

    def __init__(
        self,
        executor: Executor,
        run_context: RunContext,
        resource_plan: ResourcePlan,
        tracker: FileProgressTracker,
        on_shard_read: Callable[[ShardReadResult, Any], None],
    ) -> None:
        self._executor, self._actor_arguments = executor, (run_context, resource_plan.shard_rows)
        self._actor_resources = resource_plan.reader_resources
        self._tracker, self._on_shard_read = tracker, on_shard_read
        self._groups: deque[tuple[list[StoredFile], FilePart | None]] = deque()
        self._part_schedulers: dict[str, PartScheduler] = {}
        self._active_readers: list[_ReaderActorState] = []
        self._idle_actors: list[Any] = []
        self._index_reference: Any = None

    @property
    def is_busy(self) -> bool:
        return bool(self._groups or self._active_readers)

    def start_pass(self, files: Sequence[StoredFile], max_group_files: int) -> None:
        """Queue `files` for new actors. Idle actors are not reused: they may have been lost with a failed reader."""
        self.close()
        self._groups.extend(([file], None) for file in files if _is_large(file))
        small_files = [file for file in files if not _is_large(file)]
        self._groups.extend((group, None) for group in group_files(small_files, max_group_files))

    def request_shards(self, shard_count: int, max_readers: int) -> None:
        """Assign queued groups to readers, and request shards until up to `shard_count` calls are pending."""
        while self._groups and len(self._active_readers) < max_readers:
            actor = self._idle_actors.pop() if self._idle_actors else self._start_reader()
            self._active_readers.append(_ReaderActorState(actor, *self._groups.popleft()))
        waiting = [reader for reader in self._active_readers if not reader.is_call_pending]
        for reader in waiting[: max(shard_count - (len(self._active_readers) - len(waiting)), 0)]:
            arguments = () if reader.has_started else self._detach_index(self._create_group(reader, max_readers))
            reader.has_started = reader.is_call_pending = True
            reader.last_progress_time = reader.last_poll_time = time.monotonic()
            callbacks = Callbacks(partial(self._on_result, reader), partial(self._on_reader_lost, reader))
            self._executor.call_actor(reader.actor, "read_next_shard", arguments, callbacks, returns_reference=True)

    def poll_readers(self) -> None:
        """Kill each reader that has read no row within the timeout. Skipping stored rows returns no shard."""

        def on_polled(reader: _ReaderActorState, read_row_count: int) -> None:
            if read_row_count != reader.read_row_count:
                reader.read_row_count, reader.last_progress_time = read_row_count, time.monotonic()

        now = time.monotonic()
        for reader in self._active_readers:
            if not reader.is_call_pending or reader.has_stalled:
                continue
            # A suspended or blocked driver has not polled, so the time of its last poll is what counts.
            if reader.last_poll_time - reader.last_progress_time > _STALL_TIMEOUT_SECONDS:
                reader.has_stalled = True
                self._executor.kill_actor(reader.actor)
            elif now - reader.last_poll_time > _STALL_TIMEOUT_SECONDS / _POLLS_PER_TIMEOUT:
                reader.last_poll_time = now
                callbacks = Callbacks(partial(on_polled, reader), lambda _: None)
                self._executor.call_actor(reader.actor, "get_read_row_count", (), callbacks)

    def close(self) -> None:
        for actor in (*self._idle_actors, *(reader.actor for reader in self._active_readers)):
            self._executor.kill_actor(actor)
        self._idle_actors, self._active_readers = [], []

    def _create_group(self, reader: _ReaderActorState, max_readers: int) -> FileGroup:
        file = reader.files[0]
        if reader.part:
            segments = self._part_schedulers[file.uri].select_segments(reader.part)
            selections = {file.uri: self._tracker.get_row_selection(file.uri)}
            return FileGroup([file], {file.uri: segments}, set(), ContentIndex(()), selections, reader.part)
        # A cluster may gain the nodes for more readers.
        should_split = _is_large(file) and (max_readers > 1 or self._executor.is_cluster)
        return replace(self._tracker.create_group(reader.files), part_bytes=_PART_BYTES if should_split else None)

    def _detach_index(self, group: FileGroup) -> tuple[FileGroup, Any]:
        """Return `group` without the tracker's content index, which can take megabytes, and a reference to it."""
        if group.part:
            return group, None
        self._index_reference = self._index_reference or self._executor.create_reference(group.content_index)
        return replace(group, content_index=ContentIndex(())), self._index_reference

    def _schedule_parts(self, file: StoredFile, retried_parts: Sequence[FilePart] = ()) -> list[FileReadResult]:
        """Queue the parts of `file` that can start. Return the outcome of the file if its last part has finished."""
        scheduler = self._part_schedulers[file.uri]
        self._groups.extend(([file], part) for part in (*retried_parts, *scheduler.create_parts()))
        if (read_result := scheduler.final_result) is None:
            return []
        del self._part_schedulers[file.uri]
        return [read_result]

    def _start_reader(self) -> Any:
        return self._executor.start_actor(ReaderActor, self._actor_arguments, self._actor_resources, concurrency=2)

    def _on_result(self, reader: _ReaderActorState, result_and_rows: tuple[ShardReadResult, Any]) -> None:
        result, rows = result_and_rows
        reader.is_call_pending = False
        if result.is_last:
            self._active_readers.remove(reader)
            self._idle_actors += [] if reader.has_stalled else [reader.actor]
        file = reader.files[0]
        if result.split:
            stored_segments = self._tracker.stored_segments.get(file.uri, ())
            self._part_schedulers[file.uri] = PartScheduler(FileReadResult(file), result.split, stored_segments)
        elif reader.part:
            self._part_schedulers[file.uri].record_result(reader.part, result)
        if result.split or reader.part:
            result.finished_files = self._schedule_parts(file)
        self._tracker.on_shard_read(result)
        self._on_shard_read(result, rows)

    def _on_reader_lost(self, reader: _ReaderActorState, error: Exception) -> None:
        self._executor.kill_actor(reader.actor)
        self._active_readers.remove(reader)
        cause = f"it read no row in {_STALL_TIMEOUT_SECONDS:g} seconds" if reader.has_stalled else describe_error(error)
        message, file = f"its reader stopped ({cause})", reader.files[0]
        if reader.part:
            retried_parts = self._part_schedulers[file.uri].retry_part(reader.part, message)
            self._tracker.on_shard_read(ShardReadResult(finished_files=self._schedule_parts(file, retried_parts)))
        else:
            self._tracker.on_reader_lost(reader.files, message)


def _is_large(file: StoredFile) -> bool:
    return file.size >= 2 * _PART_BYTES


def group_files(files: Sequence[StoredFile], max_files: int) -> Iterator[list[StoredFile]]:
    """Yield consecutive groups of `files`. A group ends at `max_files` files or `_MAX_GROUP_BYTES` bytes."""
    group: list[StoredFile] = []
    size = 0
    for file in files:
        group.append(file)
        size += file.size
        if size >= _MAX_GROUP_BYTES or len(group) >= max_files:
            yield group
            group, size = [], 0
    if group:
        yield group
