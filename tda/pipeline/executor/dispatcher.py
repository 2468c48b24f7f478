"""The driver's event loop: dispatch shards from readers to encoders, with a bounded queue and limited retries."""

import time
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from tda.errors import TdaError
from tda.io.storage import StorageError, StoredFile, get_storage
from tda.pipeline.executor.actors import RunContext, ShardWriteResult
from tda.pipeline.executor.base import (
    POLL_INTERVAL_SECONDS,
    ArgumentLostError,
    Callbacks,
    Executor,
    WorkerLostError,
    get_local_paths,
)
from tda.pipeline.executor.encoder_pool import EncoderActorPool, EncoderActorState
from tda.pipeline.executor.reader_pool import ReaderActorPool
from tda.pipeline.executor.resources import ResourcePlan, plan_resources
from tda.pipeline.executor.retries import MAX_ATTEMPTS, describe_error, is_fatal, should_retry
from tda.pipeline.job import Job
from tda.pipeline.options import InputSettings, ResourceSettings
from tda.pipeline.progress import ProgressCallback, RunProgress
from tda.pipeline.sharding import ShardPlan, ShardReadResult
from tda.pipeline.state.checkpoints import CheckpointTimer
from tda.pipeline.state.fingerprint import Settings, check_settings_match
from tda.pipeline.state.store import RunSupersededError, StateFile
from tda.pipeline.state.summary import RunStats
from tda.pipeline.state.tracker import FileProgressTracker

_MAX_GROUP_FILES_BY_PASS = (8192, 90, 1)  # groups shrink to isolate a file that crashes its reader
_MAX_CONSECUTIVE_FAILURES = 8  # this many indicate a systemic fault, so further scoring would be wasted
_MIN_REMAINING_SECONDS_TO_GROW = 60  # about the time that a new node takes to start


def score_files(
    executor: Executor,
    files: Sequence[StoredFile],
    job: Job,
    inputs: InputSettings,
    state_file: StateFile,
    tracker: FileProgressTracker,
    resources: ResourceSettings,
    stats: RunStats,
    on_progress: ProgressCallback,
) -> None:
    """Score the new rows of `files`. Record each file's outcome in `tracker`, and the run's counters in `stats`.

    If `files` is empty, only load the model and check its settings.
    """
    output, paths = state_file.output, get_local_paths(state_file.output, files)
    executor.check_nodes(paths, resources.wait_seconds)
    worker_job = job if executor.is_in_process else job.with_weight_references(output)
    node_check = executor.create_node_check(paths)
    run_context = RunContext(state_file.state.run_id, worker_job, inputs, output, resources, node_check)
    resource_plan = plan_resources(executor, resources, job, sum(input_file.size for input_file in files))
    dispatcher = _Dispatcher(executor, run_context, resource_plan, state_file, tracker, stats, on_progress)
    try:
        for max_group_files in _MAX_GROUP_FILES_BY_PASS:
            dispatcher.process_files(files, max_group_files)
            files = [
                _refresh_file_metadata(input_file, inputs)
                for input_file in files
                if input_file.uri in tracker.retryable_uris
            ]
            if not files:
                break
    except RunSupersededError:
        raise  # no need to wait: the encoders of a superseded run cannot write
    except TdaError:
        dispatcher.wait_for_running_tasks()
        raise
    finally:
        dispatcher.close()


@dataclass(eq=False)
class _ShardTask:
    task_id: int
    shard: ShardPlan
    rows: Any  # the executor's reference
    attempts: int = 0
    is_local: bool = False


class _Dispatcher:
    def __init__(
        self,
        executor: Executor,
        run_context: RunContext,
        resource_plan: ResourcePlan,
        state_file: StateFile,
        tracker: FileProgressTracker,
        stats: RunStats,
        on_progress: ProgressCallback,
    ) -> None:
        self._state_file, self._tracker, self._stats, self._on_progress = state_file, tracker, stats, on_progress
        stats.placement = resource_plan.placement
        self._executor, self._resource_plan = executor, resource_plan
        self._encoders = EncoderActorPool(
            executor, run_context, resource_plan, state_file.state.settings, self._on_model_loaded
        )
        self._readers = ReaderActorPool(executor, run_context, resource_plan, tracker, self._on_shard_read)
        self._metric_increments: Counter[str] = Counter()
        self._task_ids = count()
        self._queue: deque[_ShardTask] = deque()
        self._running: dict[_ShardTask, EncoderActorState] = {}
        self._consecutive_failures = 0
        self._stopping = False
        self._total_bytes = self._completed_bytes = 0.0
        self._next_poll_time = 0.0
        self._checkpoint_timer = CheckpointTimer(state_file.save_state)

    def process_files(self, files: Sequence[StoredFile], max_group_files: int) -> None:
        """Make one pass over `files`, with at most `max_group_files` files in each reader's group."""
        self._tracker.start_pass(files)
        self._readers.start_pass(files, max_group_files)
        self._total_bytes = self._completed_bytes + sum(file.size for file in files)
        # A new output always needs a model, so it can load while the first shard is read.
        needs_model = not files or self._state_file.state.settings is None
        while (
            self._readers.is_busy
            or self._queue
            or self._running
            or (needs_model and not self._encoders.first_load_time)
        ):
            pending_count = len(self._queue) + len(self._running)
            max_readers = self._resource_plan.get_max_readers(len(self._encoders.planned_encoders))
            self._readers.request_shards(self._encoders.max_pending_shards - pending_count, max_readers)
            self._encoders.scale_up(max(pending_count, needs_model and not self._encoders.first_load_time))
            self._assign_tasks()
            self._wait_for_event()
        self._on_progress(self._compute_progress())

    def wait_for_running_tasks(self) -> None:
        """Wait for the running shards. A killed actor does not exit at once, so it could still write."""
        self._stopping = True
        while self._running:
            with suppress(TdaError):  # only the error that stopped the run is reported
                self._wait_for_event()

    def close(self) -> None:
        progress = self._compute_progress()
        self._stats.seconds = progress.seconds
        self._encoders.close()
        self._readers.close()
        self._flush_metrics(progress)

    def _on_model_loaded(self, settings: Settings, description: dict[str, Any]) -> None:
        state = self._state_file.state
        if state.settings:
            check_settings_match(state.settings, settings, self._state_file.output.uri)
        if not self._stats.encoders:
            state.settings = settings
            self._state_file.save_state()
        self._stats.encoders.append(description)

    def _on_shard_read(self, result: ShardReadResult, rows: Any) -> None:
        self._total_bytes -= result.skipped_bytes
        self._metric_increments["failures"] += sum(file.error is not None for file in result.finished_files)
        if result.shard.spans:
            self._queue.append(_ShardTask(next(self._task_ids), result.shard, rows))

    def _assign_tasks(self) -> None:
        # A retried shard has an encoder to itself, so that another crash fails no other shard. With split placement
        # that leaves the encoder almost idle, so only the last attempt does.
        max_shared_attempts = MAX_ATTEMPTS - 1 if self._encoders.is_split else 1
        while self._queue:
            is_exclusive = self._queue[0].attempts >= max_shared_attempts
            if not (encoder := self._encoders.find_available_encoder(is_exclusive, len(self._queue))):
                return
            task = self._queue.popleft()
            encoder.shard_progress[task.task_id], encoder.exclusive = 0, is_exclusive
            self._running[task] = encoder
            self._submit_task(task, encoder)

    def _submit_task(self, task: _ShardTask, encoder: EncoderActorState) -> None:
        callbacks = Callbacks(partial(self._on_shard_written, task), partial(self._on_shard_failed, task))
        arguments = (task.task_id, task.shard, task.rows)
        if not self._encoders.is_split:
            self._executor.call_actor(encoder.actor, "score_shard", arguments, callbacks)
            return
        from tda.pipeline.executor.cpu_tasks import score_shard  # imports Ray

        task.is_local = encoder.local_shard_count < encoder.max_local_shards
        encoder.local_shard_count += task.is_local
        node_id = encoder.location.node_id if task.is_local else None
        task_arguments = (encoder.link, encoder.max_shard_response_bytes, *arguments)
        self._executor.submit_task(score_shard, task_arguments, callbacks, encoder.actor, node_id)

    def _release_encoder(self, task: _ShardTask) -> EncoderActorState:
        encoder = self._running.pop(task)
        del encoder.shard_progress[task.task_id]
        encoder.local_shard_count -= task.is_local
        encoder.exclusive, encoder.last_progress_time = False, time.monotonic()
        return encoder

    def _on_shard_written(self, task: _ShardTask, result: ShardWriteResult) -> None:
        self._release_encoder(task)
        self._tracker.on_shard_written(result.segments)
        self._consecutive_failures = 0
        self._completed_bytes += task.shard.input_bytes
        self._stats.rows_scored += task.shard.row_count - result.rows_copied
        self._stats.rows_copied += result.rows_copied
        if result.worker_node:
            self._stats.cpu_steps_by_node[result.worker_node] += 1
        self._metric_increments.update(rows=task.shard.row_count, shards=1)

    def _on_shard_failed(self, task: _ShardTask, error: Exception) -> None:
        encoder = self._release_encoder(task)
        if is_fatal(error):
            raise error
        rows_lost = isinstance(error, ArgumentLostError)
        if self._encoders.is_split:
            encoder.is_paused = True  # a poll tells whether the encoder failed, or only the CPU worker
        elif isinstance(error, WorkerLostError) or not isinstance(error, TdaError):
            self._encoders.remove_encoder(encoder)  # after a CUDA error, every later call in that process fails too
        task.attempts += 1
        if should_retry(error, task.attempts):
            self._stats.retries += 1
            self._metric_increments["shard_retries"] += 1
            self._queue.appendleft(task)
            return
        # Shards that failed in the last run arrive consecutively. Counting them would stop the run before new rows.
        failed_previously = any(
            self._state_file.state.has_last_failure(span.source, "given up") for span in task.shard.spans
        )
        self._consecutive_failures += isinstance(error, StorageError) or not (rows_lost or failed_previously)
        self._tracker.on_shard_failed(task.shard, describe_error(error), retryable=rows_lost)
        self._metric_increments["failures"] += 1
        self._total_bytes -= task.shard.input_bytes
        if self._consecutive_failures >= _MAX_CONSECUTIVE_FAILURES:
            raise TdaError(
                f"{_MAX_CONSECUTIVE_FAILURES} consecutive shards failed. Last error: {describe_error(error)}"
            )

    def _wait_for_event(self) -> None:
        self._executor.handle_results(POLL_INTERVAL_SECONDS)
        if time.monotonic() >= self._next_poll_time:
            self._run_periodic_tasks()

    def _run_periodic_tasks(self) -> None:
        self._next_poll_time = time.monotonic() + POLL_INTERVAL_SECONDS
        self._encoders.poll_encoders()
        self._readers.poll_readers()
        progress = self._compute_progress()
        self._on_progress(progress)
        self._flush_metrics(progress)
        if (progress.remaining_seconds or 0) > _MIN_REMAINING_SECONDS_TO_GROW:
            self._encoders.request_growth()
        self._checkpoint_timer.save_if_due()

    def _flush_metrics(self, progress: RunProgress) -> None:
        self._executor.record_metrics(self._state_file.output, self._metric_increments, progress.rows_per_second or 0)
        self._metric_increments.clear()

    def _compute_progress(self) -> RunProgress:
        running_shards = [(task.shard, encoder.shard_progress[task.task_id]) for task, encoder in self._running.items()]
        rows = (
            self._stats.rows_scored
            + self._stats.rows_copied
            + sum(shard.row_count * shard_fraction for shard, shard_fraction in running_shards)
        )
        size = self._completed_bytes + sum(
            shard.input_bytes * shard_fraction for shard, shard_fraction in running_shards
        )
        started = self._encoders.first_load_time
        fraction = min(size / max(self._total_bytes, 1), 1)
        stage = "stopping" if self._stopping else self._encoders.stage
        return RunProgress(stage, int(rows), fraction, time.monotonic() - started if started else 0)


def _refresh_file_metadata(file: StoredFile, inputs: InputSettings) -> StoredFile:
    """Return the current size and version of `file`, or `file` itself after a storage error."""
    try:
        return get_storage(file.uri, inputs.endpoint).stat(file.uri)
    except StorageError:
        return file
