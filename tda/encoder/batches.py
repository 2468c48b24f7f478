"""Group windows into batches, and compute the batches in a thread pool."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

# Batch sizes, in windows of 128 tokens. A CPU batch keeps a layer in cache; a GPU batch amortizes kernel launches.
BATCH_WINDOWS = {"cpu": 8, "cuda": 128}
# A fine-tuned encoder stores few attention maps, so its CPU batches can be larger, which speeds up the linear layers.
FINE_TUNED_BATCH_WINDOWS = 16


def iter_batches(lengths: np.ndarray, batch_size: float, indices: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """Yield batches of window indices, longest first, that each cost about `batch_size` windows of 128 tokens.

    `indices`, if set, are the windows to batch, already in that order.
    """
    order = np.argsort(-lengths, kind="stable") if indices is None else indices
    while len(order):
        relative_length = lengths[order[0]] / 128
        size = max(int(batch_size / max(relative_length, relative_length**2)), 1)
        yield order[:size]
        order = order[size:]


class CorePool:
    """A thread pool in which each thread runs torch on one core. `threads` defaults to torch's thread count.

    Callers hold `submit_lock` while they submit, so that the first caller finishes first.
    """

    def __init__(self, threads: int | None) -> None:
        self.submit_lock = threading.RLock()
        self._default_thread_count = torch.get_num_threads()
        self.thread_count = threads or self._default_thread_count
        self._pool = ThreadPoolExecutor(self.thread_count, initializer=_limit_to_one_thread)

    def run_tasks[Result](self, tasks: Iterable[Callable[[], Result]]) -> Generator[Result]:
        """Yield the results of `tasks` in order, with at most about four tasks per thread pending."""
        pending: deque[Future[Result]] = deque()
        with self.submit_lock:
            for task in tasks:
                pending.append(self._pool.submit(task))
                if len(pending) > 4 * self.thread_count:
                    yield pending.popleft().result()
        yield from (future.result() for future in pending)
        torch.set_num_threads(self._default_thread_count)  # the pool's threads changed the default for later ones


def _limit_to_one_thread() -> None:
    torch.get_num_threads()  # a thread's first call copies the default, which would undo the next line later
    torch.set_num_threads(1)
