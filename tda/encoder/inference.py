"""Run a model on one batch, independently of the GPU's free memory and of the caller's torch settings."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import torch

from tda.errors import TdaError


class GpuMemoryError(TdaError, MemoryError):
    """The GPU has too little free memory for a batch of one."""


def run_inference[Result](compute: Callable[[np.ndarray], Result], indices: np.ndarray) -> list[Result]:
    """Return `[compute(indices)]`, or the results of consecutive parts of `indices` if the GPU runs out of memory.

    float32 products use full precision: with TF32, attention weights would cross the features' thresholds.
    """
    # The halves run after the exception is dropped, because its traceback holds the failed attempt's tensors.
    with _full_precision.enable(), suppress(torch.OutOfMemoryError):
        return [compute(indices)]
    if len(indices) <= 1:
        raise GpuMemoryError("the GPU has too little free memory for one window. Stop other processes that use it.")
    return [result for half in np.array_split(indices, 2) for result in run_inference(compute, half)]


class _FullPrecision:
    """Overrides torch's process-wide precision setting while any thread runs a model."""

    def __init__(self) -> None:
        self._lock, self._user_count, self._override = threading.Lock(), 0, ExitStack()

    @contextmanager
    def enable(self) -> Iterator[None]:
        with self._lock:
            if not self._user_count:
                self._override.enter_context(_override_matmul_precision())
            self._user_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._user_count -= 1
                if not self._user_count:
                    self._override.close()


@contextmanager
def _override_matmul_precision() -> Iterator[None]:
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    backend_precisions = [backend.fp32_precision for backend in backends]
    if set(backend_precisions) <= {"none", "ieee"}:
        yield
        return
    try:
        precision = torch.get_float32_matmul_precision()
    except RuntimeError:  # the caller has set only `fp32_precision`
        precision = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)
        for backend, backend_precision in zip(backends, backend_precisions, strict=True):
            backend.fp32_precision = backend_precision


_full_precision = _FullPrecision()
