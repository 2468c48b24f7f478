"""Cache the columns that a `PassageModel` computes, so that samples that overlap share them."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import batched

import numpy as np
import safetensors.numpy

from tda.detectors.data.rows import compute_key
from tda.detectors.methods.cache import StageCache
from tda.detectors.tensors import compute_content_hash
from tda.encoder.batches import CorePool
from tda.encoder.device import select_device
from tda.encoder.models.passages import PassageModel
from tda.io.storage import get_storage, join_uri

_CHUNK_WINDOWS = 256


class PassageCache:
    """Computes each passage's columns once, whichever sample it is in. `name` is that of the cached stage."""

    def __init__(self, cache: StageCache, name: str, model: PassageModel, window_tokens: int, precision: str) -> None:
        self._cache, self._name, self.model = cache, name, model
        self._directory = cache.get_uri(name, [model.weights_hash, window_tokens, precision], {})
        self._pool = CorePool(1 if select_device().type == "cuda" else None)

    @cached_property
    def _rows_by_key(self) -> dict[int, np.ndarray]:
        storage = get_storage(self._directory, self._cache.endpoint)
        uris = [file.uri for file in storage.list_files(self._directory) if file.uri.endswith(".safetensors")]
        chunks = (safetensors.numpy.load(storage.read(uri)[0]) for uri in uris)
        return {key: row for chunk in chunks for key, row in zip(chunk["keys"].tolist(), chunk["values"], strict=True)}

    def compute_values(self, passages: Sequence[str], on_step: Callable[[str], None]) -> np.ndarray:
        """Return float32 [passages, the model's columns]."""
        rows = self._rows_by_key
        missing = [passage for passage in dict.fromkeys(passages) if compute_key(passage) not in rows]
        for index, chunk in enumerate(batched(missing, _CHUNK_WINDOWS, strict=False)):
            on_step(f"{self._name} of {index * _CHUNK_WINDOWS:,} of {len(missing):,} windows")
            rows |= self._compute_chunk(chunk)
        return np.stack([rows[compute_key(passage)] for passage in passages])

    def _compute_chunk(self, passages: Sequence[str]) -> dict[int, np.ndarray]:
        keys = np.array(list(map(compute_key, passages)), np.uint64)
        uri = join_uri(self._directory, compute_content_hash(None, {"keys": keys}))
        chunk = self._cache.load_or_compute(
            uri, lambda: {"keys": keys, "values": self.model.compute_values(passages, self._pool)}
        )
        return dict(zip(keys.tolist(), chunk["values"], strict=True))
