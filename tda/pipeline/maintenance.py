"""Rewrite the shards of an output without a model, in process or on Ray."""

import time
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import partial
from itertools import batched

from tda.io.storage import StorageError
from tda.pipeline.executor.base import Executor, get_local_paths
from tda.pipeline.executor.file_tasks import TaskFailure, run_file_tasks
from tda.pipeline.executor.in_process import InProcessExecutor
from tda.pipeline.executor.selection import open_executor
from tda.pipeline.job import Job
from tda.pipeline.options import ResourceSettings
from tda.pipeline.progress import ProgressCallback, RunProgress
from tda.pipeline.state.checkpoints import CheckpointTimer
from tda.pipeline.state.model import RowRange, Segment
from tda.pipeline.state.rewriting import RewriteResult, plan_outdated_rewrites, rewrite_segments
from tda.pipeline.state.store import StateFile
from tda.pipeline.state.writer import ShardWriter

_MAX_IN_PROCESS_SHARDS = 512
_IN_PROCESS_THREADS = 4
_SHARDS_PER_TASK = 8


def rewrite_outdated_shards(
    job: Job, state_file: StateFile, resources: ResourceSettings, on_progress: ProgressCallback
) -> list[str]:
    """Replace the shards that have obsolete or outdated rows. Return the sources that lost rows to a damaged shard."""
    state = state_file.state
    if not (batches := plan_outdated_rewrites(state, job.postprocess_digest)):
        return []
    replacements: dict[RowRange, Segment] = {}
    damaged_shards: set[str] = set()

    def apply_replacements() -> None:
        for uri in {span.source for span in replacements}:
            source = state.sources[uri]
            source.segments = [replacements.pop(segment.span, segment) for segment in source.segments]

    def save_checkpoint() -> None:
        apply_replacements()
        state_file.save_state()

    checkpoint_timer = CheckpointTimer(save_checkpoint)
    try:
        with closing(run_rewrites(ShardWriter, job, state_file, batches, resources, on_progress)) as results:
            for result in results:
                replacements.update((segment.span, segment) for segment in result.segments)
                damaged_shards.update(result.damaged_shards)
                checkpoint_timer.save_if_due()
    except StorageError:
        save_checkpoint()
        raise
    apply_replacements()
    return state.drop_missing_shards(state.get_shard_names() - damaged_shards)


def run_rewrites(
    writer_type: type[ShardWriter],
    job: Job,
    state_file: StateFile,
    batches: Sequence[list[Segment]],
    resources: ResourceSettings,
    on_progress: ProgressCallback,
) -> Generator[RewriteResult]:
    """Write one shard for each of `batches`, and yield the results as they finish. The state does not change."""
    output, state = state_file.output, state_file.state
    if not (batches and state.settings):
        return
    resources = replace(resources, gpus=(0, 0))
    with _open_rewrite_executor(batches, resources, on_progress) as executor:
        executor.check_nodes(get_local_paths(output, []), resources.wait_seconds)
        worker_job = job if executor.is_in_process else job.with_weight_references(output)
        rewrite = partial(rewrite_segments, writer_type(output, state.run_id, worker_job, state.settings))
        groups = batched(batches, _SHARDS_PER_TASK, strict=False)
        started, row_count = time.monotonic(), 0
        for count, (batch, result) in enumerate(run_file_tasks(executor, rewrite, groups, resources), 1):
            if isinstance(result, TaskFailure):
                raise StorageError(f"cannot rewrite {output.get_shard_uri(batch[0].shard)}: {result.message}")
            row_count += sum(segment.span.row_count for segment in batch)
            on_progress(RunProgress("working", row_count, count / len(batches), time.monotonic() - started))
            yield result


def _open_rewrite_executor(
    batches: Sequence[list[Segment]], resources: ResourceSettings, on_progress: ProgressCallback
) -> AbstractContextManager[Executor]:
    """Use Ray only if the shards to read would take longer than its start."""
    if len({segment.shard for batch in batches for segment in batch}) <= _MAX_IN_PROCESS_SHARDS:
        return closing(InProcessExecutor(_IN_PROCESS_THREADS))
    return open_executor(resources, False, on_progress)
