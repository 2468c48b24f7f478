"""Store windows' nodes in a column of Parquet shards, and load them into one memory-mapped file."""

import mmap
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import overload

import numpy as np
import pyarrow as pa
import xxhash

from tda.encoder.models.token_states import make_node_dtype
from tda.encoder.settings import ExtractionConfig
from tda.encoder.window_steps import TokenBatch
from tda.errors import TdaError

_WINDOW_TYPE = pa.struct([("key", pa.uint64()), ("nodes", pa.large_binary())])
_MAX_RESIDENT_BYTES = 1 << 30


def compute_window_keys(tokens: TokenBatch) -> list[int]:
    """Return a hash of each window's token ids, which determine its nodes."""
    return [xxhash.xxh3_64_intdigest(ids[:length]) for ids, length in zip(tokens.ids, tokens.lengths, strict=True)]


def build_nodes_column(offsets: np.ndarray, tokens: TokenBatch, nodes: Sequence[bytes]) -> pa.Array:
    children = [pa.array(compute_window_keys(tokens), pa.uint64()), pa.array(nodes, pa.large_binary())]
    return pa.ListArray.from_arrays(
        pa.array(offsets, pa.int32()), pa.StructArray.from_arrays(children, fields=list(_WINDOW_TYPE))
    )


class NodeStore:
    """Looks up a window's nodes by key. `extraction` has the settings with which they were computed."""

    def __init__(self, extraction: ExtractionConfig, mapped: mmap.mmap, spans: dict[int, tuple[int, int]]) -> None:
        self.extraction = extraction
        self._mapped, self._spans, self._node_dtype = mapped, spans, make_node_dtype(extraction.encoder.width)
        self._resident_bytes = 0

    def get_windows(self, tokens: TokenBatch) -> StoredWindows:
        keys = compute_window_keys(tokens)
        if not self._spans.keys() >= set(keys):
            raise TdaError("the texts changed while the detector was being trained. Run this again.")
        return StoredWindows(self, keys)

    def read(self, key: int) -> np.ndarray:
        start, size = self._spans[key]
        self._resident_bytes += size
        if self._resident_bytes > _MAX_RESIDENT_BYTES:  # drops the pages from the resident set, not from the page cache
            self._mapped.madvise(mmap.MADV_DONTNEED)
            self._resident_bytes = 0
        return np.frombuffer(self._mapped[start : start + size], self._node_dtype)


class StoredWindows(Sequence[np.ndarray]):
    """The nodes of a sequence of windows, read on access."""

    def __init__(self, store: NodeStore, keys: list[int]) -> None:
        self._store, self._keys = store, keys

    def __len__(self) -> int:
        return len(self._keys)

    @overload
    def __getitem__(self, index: int) -> np.ndarray: ...
    @overload
    def __getitem__(self, index: slice) -> list[np.ndarray]: ...
    def __getitem__(self, index: int | slice) -> np.ndarray | list[np.ndarray]:
        if isinstance(index, slice):
            return list(map(self._store.read, self._keys[index]))
        return self._store.read(self._keys[index])


@contextmanager
def open_node_store(extraction: ExtractionConfig, columns: Iterable[pa.ChunkedArray]) -> Iterator[NodeStore]:
    """Yield a store of `columns`, from `build_nodes_column`. Its file is unlinked, so a kill cannot leak it."""
    spans: dict[int, tuple[int, int]] = {}
    with tempfile.TemporaryFile() as file:
        for windows in (chunk.flatten() for column in columns for chunk in column.chunks):
            try:
                for key, nodes in zip(windows.field("key").to_pylist(), windows.field("nodes"), strict=True):
                    if key not in spans:
                        spans[key] = file.tell(), file.write(nodes.as_buffer())
                file.flush()
            except OSError as error:
                raise TdaError(
                    f"cannot store the token states in {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a directory with 2 kB of free space per token."
                ) from error
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            yield NodeStore(extraction, mapped, spans)
