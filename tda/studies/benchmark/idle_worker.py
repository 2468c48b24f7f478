"""An encoder actor that takes no time, and the task that calls it. Like a real task, it does not import torch."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from tda.encoder.packed_batch import PackedWindowBatch


@dataclass(frozen=True)
class IdleEncoder:
    batches: list[PackedWindowBatch]

    def encode_batch(self, *_: object) -> list[PackedWindowBatch]:
        return self.batches


def consume_batches(encoder: Any, process_batch: Callable[[PackedWindowBatch], Any], request_count: int) -> None:
    from tda.pipeline.executor.cpu_tasks import iter_encoded_batches  # Ray reads its environment as it is imported

    for batches in iter_encoded_batches(encoder, 0, [None] * request_count):
        for batch in batches:
            process_batch(batch)


def read_batch(batch: PackedWindowBatch) -> int:
    arrays = [
        np.ascontiguousarray(batch.dense_values),
        *(getattr(maps, field.name) for maps in batch.maps.values() for field in fields(maps)),
    ]
    return sum(int(np.count_nonzero(array.view(np.uint8))) for array in arrays)
