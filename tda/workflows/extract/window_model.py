"""The model and the CPU step of every job that processes windows. Does not import torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import pyarrow as pa

from tda.encoder.base_extractor import WindowFeatureExtractor
from tda.encoder.packed_batch import PackedWindowBatch
from tda.encoder.remote_extractor import RemoteFeatureExtractor
from tda.encoder.window_steps import TokenBatch, WindowSteps
from tda.features.selfcheck import check_kernels
from tda.pipeline.job import BatchEncoder
from tda.pipeline.state.fingerprint import Settings

_check_kernels_once = cache(check_kernels)


@dataclass(frozen=True)
class WindowCpuStep:
    """Everything but the encoder: cleaning, the content check, tokenizing, n-grams, topology and the result table."""

    steps: WindowSteps[pa.Table]
    window_tokens: int

    def process_texts(self, texts: Sequence[str], encode_batches: BatchEncoder, max_batch_bytes: float) -> pa.Table:
        assert self.steps.plan
        return RemoteFeatureExtractor(self.steps.plan, encode_batches, max_batch_bytes).run_steps(self.steps, texts)

    def validate_runtime(self) -> None:
        _check_kernels_once(self.window_tokens)


class WindowModelAdapter:
    """Adapt a window feature extractor and its `steps`, which build the job's columns, to `SplitJobModel`."""

    def __init__(self, reader: WindowFeatureExtractor, settings: Settings, steps: WindowSteps[pa.Table]) -> None:
        self._reader, self._steps = reader, steps
        self.settings = settings
        self.device = reader.device_name
        self.cpu_step = WindowCpuStep(steps, reader.extraction.windows.tokens) if reader.plan else None

    def process_texts(self, texts: Sequence[str], on_progress: Callable[[float], None]) -> pa.Table:
        return self._reader.run_steps(self._steps, texts, on_progress)

    def encode_batch(self, batch: TokenBatch) -> list[PackedWindowBatch]:
        return list(self._reader.iter_packed_batches(batch))
