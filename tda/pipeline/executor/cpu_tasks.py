"""The one-core task of split placement. It scores and writes a shard, and calls an encoder actor for the model only."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError

from tda.io.rows import Row
from tda.pipeline.executor.actors import EncoderLink, ShardWriteResult, SplitWork
from tda.pipeline.executor.base import ArgumentLostError, WorkerLostError
from tda.pipeline.executor.ray_executor import convert_ray_error
from tda.pipeline.sharding import ShardPlan

_MAX_PREFETCHED_BATCHES = 1  # the encoder computes it while the task finishes an earlier one
_MAX_HELD_BATCHES = _MAX_PREFETCHED_BATCHES + 2  # the task releases a finished batch after it has fetched the next

_work_by_key: dict[str, SplitWork] = {}


def score_shard(
    link: EncoderLink, max_response_bytes: float, task_id: int, shard: ShardPlan, rows: list[Row]
) -> ShardWriteResult:
    """Score and write `rows`, with the encoder of `link`, and hold up to about `max_response_bytes` of its output."""
    encoder, work_key, work_reference = link
    if work_key not in _work_by_key:
        os.environ["RAYON_NUM_THREADS"] = "1"  # the tokenizer would start one thread per core in every worker
        work: SplitWork = _fetch_result(work_reference)
        work.scorer.run_context.check_node()
        work.cpu_step.validate_runtime()
        _work_by_key.clear()
        _work_by_key[work_key] = work
    scorer, cpu_step = _work_by_key[work_key]
    encode_batches = partial(iter_encoded_batches, encoder, task_id)
    max_batch_bytes = max_response_bytes / _MAX_HELD_BATCHES
    result = scorer.score_shard(
        shard, rows, lambda texts: cpu_step.process_texts(texts, encode_batches, max_batch_bytes)
    )
    return replace(result, worker_node=ray.get_runtime_context().get_node_id())


def iter_encoded_batches(encoder: Any, task_id: int, batches: Sequence[Any]) -> Iterator[Any]:
    """Yield the result of `encoder.encode_batch` for each of `batches`, in order."""
    calls: deque[ray.ObjectRef] = deque()
    for number, batch in enumerate(batches, 1):
        calls.append(encoder.encode_batch.remote(task_id, number / len(batches), batch))
        if len(calls) > _MAX_PREFETCHED_BATCHES:
            yield _fetch_result(calls.popleft())
    while calls:
        yield _fetch_result(calls.popleft())


def _fetch_result(call: ray.ObjectRef) -> Any:
    try:
        return ray.get(call)
    except RayError as error:
        cause = convert_ray_error(error)
    # A lost result of the encoder can be computed again from the same rows.
    raise WorkerLostError(str(cause)) if isinstance(cause, ArgumentLostError) else cause
