"""The actors that read input and run the model. On Ray, rows pass between them and never reach the driver."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import pyarrow as pa

from tda.encoder.device import use_device
from tda.encoder.memory import configure_huge_pages, skip_garbage_collection
from tda.errors import TdaError
from tda.io.rows import Row
from tda.pipeline.assembly import assemble_table
from tda.pipeline.executor.base import WorkerLocation, WorkerLostError
from tda.pipeline.job import CpuStep, Job, SplitJobModel
from tda.pipeline.options import InputSettings, ResourceSettings
from tda.pipeline.sharding import FileGroup, ShardBuilder, ShardPlan, ShardReadResult
from tda.pipeline.state.fingerprint import Settings
from tda.pipeline.state.model import Segment
from tda.pipeline.state.moves import ContentIndex
from tda.pipeline.state.store import OutputDirectory
from tda.pipeline.state.writer import ShardWriter


@dataclass(frozen=True)
class RunContext:
    """The configuration that every worker of a run receives. `check_node` is from `Executor.create_node_check`."""

    run_id: str
    job: Job
    inputs: InputSettings
    output: OutputDirectory
    resources: ResourceSettings
    check_node: Callable[[], WorkerLocation]


@dataclass(frozen=True)
class ShardWriteResult:
    """The segments of a written shard, the count of rows copied from stored results, and the CPU task's node."""

    segments: list[Segment]
    rows_copied: int
    worker_node: str | None = None


@dataclass(frozen=True)
class ShardScorer:
    """Convert a shard's rows to results and store them: in an encoder actor, or in a CPU task with split placement."""

    run_context: RunContext
    writer: ShardWriter

    def score_shard(
        self, shard: ShardPlan, rows: list[Row], process_texts: Callable[[list[str]], pa.Table]
    ) -> ShardWriteResult:
        context = self.run_context
        table, copied_row_count = assemble_table(
            shard, rows, context.inputs.read_settings, context.job.columns, context.output, process_texts
        )
        return ShardWriteResult(self.writer.write(shard.spans, table), copied_row_count)


class SplitWork(NamedTuple):
    """What a CPU worker needs for all shards of a run."""

    scorer: ShardScorer
    cpu_step: CpuStep


class EncoderLink(NamedTuple):
    """An encoder's handle and a reference to its `SplitWork`, which a CPU worker fetches once for each `work_key`."""

    actor: Any
    work_key: str
    work_reference: Any


class ReaderActor:
    """Read one group of files at a time, and return its new rows one shard at a time."""

    def __init__(self, run_context: RunContext, shard_rows: int) -> None:
        self._run_context, self._shard_rows = run_context, shard_rows
        self._builder: ShardBuilder | None = None

    def read_next_shard(
        self, new_group: FileGroup | None = None, content_index: ContentIndex | None = None
    ) -> tuple[ShardReadResult, list[Row]]:
        """Return the first shard of `new_group`, with `content_index` if set, or else the current group's next."""
        if new_group:
            new_group = replace(new_group, content_index=content_index or new_group.content_index)
            self._builder = ShardBuilder(new_group, self._run_context.inputs, self._run_context.job, self._shard_rows)
            self._read_results = iter(self._builder)
        return next(self._read_results)

    def get_read_row_count(self) -> int:
        """Return the number of rows read from the current group, including those that need no scoring."""
        return self._builder.read_row_count if self._builder else 0

    def cancel(self) -> None:
        """Do nothing: a reader has no side effects."""


class EncoderActor:
    """Hold the job's model. Score whole shards with fused placement, and only encode batches with split placement."""

    def __init__(self, run_context: RunContext, placement: str) -> None:
        self._run_context, self._placement = run_context, placement
        self._progress_updates: dict[int, float] = {}
        self._has_stopped = False

    def check_node(self) -> WorkerLocation:
        """Check that this node can see the local paths. The call returns only after the actor has been scheduled."""
        return self._run_context.check_node()

    def load_model(
        self, stored_settings: Settings | None, threads: int, device: str | None
    ) -> tuple[tuple[Settings, str], SplitWork | None]:
        """Load the model with `use_device(device)`. Return the output's settings and the device name, then the work."""
        run_context = self._run_context
        os.environ["RAYON_NUM_THREADS"] = str(threads)
        configure_huge_pages()
        with skip_garbage_collection(), use_device(device):
            self._model = run_context.job.load_model(stored_settings, threads)
            if cpu_step := self._model.cpu_step:
                cpu_step.validate_runtime()
        settings = run_context.inputs.settings | self._model.settings
        writer = ShardWriter(run_context.output, run_context.run_id, run_context.job, settings)
        self._scorer = ShardScorer(run_context, writer)
        work = SplitWork(self._scorer, cpu_step) if cpu_step and self._placement == "split" else None
        return (settings, self._model.device), work

    def score_shard(self, task_id: int, shard: ShardPlan, rows: list[Row]) -> ShardWriteResult:
        """Compute the results of `rows`, and write them as one shard."""

        def process_texts(texts: list[str]) -> pa.Table:
            table = self._model.process_texts(texts, partial(self._set_progress, task_id))
            self._set_progress(task_id, 1)
            return table

        return self._scorer.score_shard(shard, rows, process_texts)

    def encode_batch(self, task_id: int, fraction: float, batch: Any) -> Any:
        """Run the model on `batch`, which completes `fraction` of a shard."""
        try:
            result = cast(SplitJobModel, self._model).encode_batch(batch)
        except Exception as error:
            self._has_stopped |= not isinstance(error, TdaError)  # after a CUDA error, every later call fails too
            raise
        self._set_progress(task_id, fraction)
        return result

    def pop_progress_updates(self) -> dict[int, float]:
        """Return the completed fraction of each shard that has advanced since the last call, by task id."""
        self._check_running()
        updates, self._progress_updates = self._progress_updates, {}
        return updates.copy()

    def cancel(self) -> None:
        """Make the running shards fail after their current batch, without being written."""
        self._has_stopped = True

    def _set_progress(self, task_id: int, fraction: float) -> None:
        self._check_running()
        self._progress_updates[task_id] = fraction

    def _check_running(self) -> None:
        if self._has_stopped:
            raise WorkerLostError("the encoder has stopped")
