"""Timing functions for the benchmarks."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any, NamedTuple

import torch

_STEADY_SECONDS = 5


class SteadyRate(NamedTuple):
    per_second: float
    busy_cores: float  # of this process


def measure_milliseconds(function: Callable[[], Any], repeat_count: int) -> tuple[float, Any]:
    """Call `function` `repeat_count` times. Return the median time in milliseconds, and the last result."""
    times = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        result = function()
        times.append(1000 * (time.perf_counter() - start))
    return median(times), result


def measure_steady_rate(function: Callable[[int], object], count: int) -> SteadyRate:
    """Return the rate of `function(count)` after a warm-up call, doubling `count` until a call lasts 5 seconds."""
    function(count)
    while True:
        start, cpu_start = time.perf_counter(), time.process_time()
        function(count)
        if (seconds := time.perf_counter() - start) >= _STEADY_SECONDS:
            return SteadyRate(count / seconds, (time.process_time() - cpu_start) / seconds)
        count *= 2


@contextmanager
def limit_to_one_core() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
