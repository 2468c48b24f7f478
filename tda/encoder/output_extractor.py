"""Extract one column: the output of a detector's built-in model for each window."""

from collections.abc import Callable, Generator
from functools import partial

import numpy as np
import torch

from tda.encoder.base_extractor import BatchCallback, WindowFeatureExtractor
from tda.encoder.batches import BATCH_WINDOWS, CorePool, iter_batches
from tda.encoder.device import get_device_name
from tda.encoder.inference import run_inference
from tda.encoder.settings import ExtractionConfig
from tda.encoder.window_steps import TokenBatch, WindowRows
from tda.text.windows import WindowSplitter


class ModelOutputExtractor(WindowFeatureExtractor):
    """`output` returns float32 [windows] for a batch, at the cost of `passes` encoder passes over each window."""

    width = 1

    def __init__(
        self,
        extraction: ExtractionConfig,
        splitter: WindowSplitter,
        output: Callable[[TokenBatch], np.ndarray],
        passes: float,
        device: torch.device,
        threads: int | None,
    ) -> None:
        self.extraction, self.splitter, self.device_name = extraction, splitter, get_device_name(device)
        self._compute_output = output
        self._batch_windows = BATCH_WINDOWS[device.type] / passes
        self._pool = CorePool(1 if device.type == "cuda" else threads)

    def iter_features(self, tokens: TokenBatch, on_first_pass: BatchCallback | None = None) -> Generator[WindowRows]:
        def compute_batch(indices: np.ndarray) -> WindowRows:
            outputs = run_inference(lambda part: self._compute_output(tokens.select_windows(part)), indices)
            return WindowRows(indices, np.concatenate(outputs)[:, None])

        size = min(self._batch_windows, -(-len(tokens.ids) // self._pool.thread_count))
        return self._pool.run_tasks(partial(compute_batch, indices) for indices in iter_batches(tokens.lengths, size))
