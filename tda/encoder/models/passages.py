"""The batching of the models that read each window's text with a tokenizer of their own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import call
from typing import ClassVar, NamedTuple

import numpy as np
import torch

from tda.encoder.batches import CorePool
from tda.encoder.inference import run_inference
from tda.text.cleanup import normalize_spacing

_BATCH_TOKENS = {"cpu": 640, "cuda": 4096}


class PassageBatch(NamedTuple):
    """Window indices, and each window's token ids, longest first."""

    indices: np.ndarray
    tokens: list[list[int]]


class PassageModel(ABC):
    """Computes `columns` from passages. `weights_hash` identifies its weights and vocabulary."""

    columns: ClassVar[tuple[str, ...]]
    weights_hash: str
    _device: torch.device

    def compute_values(
        self, passages: Sequence[str], pool: CorePool, on_batch: Callable[[np.ndarray], None] | None = None
    ) -> np.ndarray:
        """Return float32 [passages, columns]. `on_batch` gets the indices of each finished batch."""
        values = np.empty((len(passages), len(self.columns)), np.float32)
        tasks = (partial(self.compute_batch, batch) for batch in self.iter_batches(passages))
        with pool.submit_lock:
            # One batch at a time on a GPU: it saturates the device, and a causal model's logits take gigabytes.
            for indices, rows in map(call, tasks) if self._device.type == "cuda" else pool.run_tasks(tasks):
                values[indices] = rows
                if on_batch:
                    on_batch(indices)
        return values

    def iter_batches(self, passages: Sequence[str]) -> Iterator[PassageBatch]:
        """Tokenize `passages`, and yield them in batches of similar length."""
        tokens = self._tokenize_passages(list(map(normalize_spacing, passages)))
        order = np.argsort([-len(token_ids) for token_ids in tokens], kind="stable")
        while len(order):
            indices, order = np.split(order, [max(_BATCH_TOKENS[self._device.type] // len(tokens[order[0]]), 1)])
            yield PassageBatch(indices, [tokens[index] for index in indices])

    def compute_batch(self, batch: PassageBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return the window indices of `batch`, and their values as float32 [windows, columns]."""
        parts = run_inference(
            lambda part: self._compute_rows([batch.tokens[index] for index in part]), np.arange(len(batch.tokens))
        )
        return batch.indices, np.vstack(parts)

    @abstractmethod
    def _tokenize_passages(self, passages: list[str]) -> list[list[int]]:
        """Return at least one token id for each of `passages`."""

    @abstractmethod
    def _compute_rows(self, window_tokens: list[list[int]]) -> np.ndarray:
        """Return float32 [windows, columns]. The first of `window_tokens` is the longest."""


def select_attention(device: torch.device, precision: str) -> str | None:
    """Return transformers' faster attention implementation, or None for its default, which is the fused kernel."""
    return "eager" if (device.type, precision) == ("cpu", "bfloat16") else None
