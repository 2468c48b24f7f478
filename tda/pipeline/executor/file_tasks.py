"""Run a function on each of many files, in one-core tasks with limited retries."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tda.pipeline.executor.base import (
    POLL_INTERVAL_SECONDS,
    Callbacks,
    Executor,
    WorkerLostError,
    WorkerTimeoutError,
)
from tda.pipeline.executor.retries import describe_error, is_fatal, should_retry
from tda.pipeline.options import ResourceSettings


@dataclass(frozen=True)
class TaskFailure:
    """The last error of an item that is not retried again."""

    message: str


@dataclass(frozen=True)
class _AttemptFailure:
    message: str
    should_retry: bool


def run_file_tasks[Item, Result](
    executor: Executor,
    function: Callable[[Item], Result],
    groups: Iterable[Sequence[Item]],
    resources: ResourceSettings,
) -> Iterator[tuple[Item, Result | TaskFailure]]:
    """Yield each item of `groups` with its outcome, as it finishes.

    The items of a group share a task, and are retried individually. `groups` is consumed as tasks are submitted.
    """
    first_attempts = ((group, 1) for group in groups)
    retries: deque[tuple[Sequence[Item], int]] = deque()
    finished: deque[tuple[Item, Result | TaskFailure]] = deque()
    function_reference, pending_count = executor.create_reference(function), 0

    def on_result(group: Sequence[Item], attempt: int, outcomes: Sequence[Result | _AttemptFailure]) -> None:
        nonlocal pending_count
        pending_count -= 1
        for item, outcome in zip(group, outcomes, strict=True):
            if not isinstance(outcome, _AttemptFailure):
                finished.append((item, outcome))
            elif outcome.should_retry:
                retries.append(([item], attempt + 1))
            else:
                finished.append((item, TaskFailure(outcome.message)))

    def on_error(group: Sequence[Item], attempt: int, error: Exception) -> None:
        if is_fatal(error):
            raise error
        message = f"its worker stopped ({describe_error(error)})"
        failure = _AttemptFailure(message, should_retry(WorkerLostError(message), attempt))
        on_result(group, attempt, [failure] * len(group))

    cores, next_poll_time, last_cores_time = 0, 0.0, time.monotonic()
    while True:
        if (now := time.monotonic()) >= next_poll_time:
            cores = sum(node.cores for node in executor.list_nodes() if not node.is_gpu_node)
            next_poll_time, last_cores_time = now + POLL_INTERVAL_SECONDS, now if cores else last_cores_time
            if now - last_cores_time > resources.wait_seconds:
                raise WorkerTimeoutError(
                    f"the cluster had no cores outside GPU nodes for {resources.wait_seconds:g} seconds. "
                    "Add CPU workers."
                )
        # Submit more tasks than there are cores, since pending tasks trigger the autoscaler.
        max_pending_count = resources.cpus or (cores if executor.is_in_process else 2 * cores + 1)
        while pending_count < max_pending_count and (
            submission := retries.popleft() if retries else next(first_attempts, None)
        ):
            group, attempt = submission
            callbacks = Callbacks(partial(on_result, group, attempt), partial(on_error, group, attempt))
            executor.submit_task(_process_group, (function_reference, group, attempt), callbacks)
            pending_count += 1
        if not pending_count:
            return
        executor.handle_results(POLL_INTERVAL_SECONDS)
        while finished:
            yield finished.popleft()


def _process_group[Item, Result](
    function: Callable[[Item], Result], group: Sequence[Item], attempt: int
) -> list[Result | _AttemptFailure]:
    outcomes: list[Result | _AttemptFailure] = []
    for item in group:
        try:
            outcomes.append(function(item))
        except Exception as error:  # one failed item must not stop the others
            if is_fatal(error):
                raise
            outcomes.append(_AttemptFailure(describe_error(error), should_retry(error, attempt)))
    return outcomes
