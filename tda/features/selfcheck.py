"""Verify the compiled kernels on this machine. Imports neither torch nor networkx."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from tda.errors import TdaError
from tda.features.compressed import EDGE_LOW_BITS, CompressedMaps
from tda.features.packed import TICKS, get_row_bits
from tda.features.reference import compute_barcode_features
from tda.features.settings import CYCLE_CAP, FeatureSettings
from tda.features.topology import compute_packed_topology, compute_topology

_LOCK_TIMEOUT_SECONDS = 120
_THRESHOLD = 0.5
_SETTINGS = FeatureSettings(thresholds=(_THRESHOLD,))
_FEATURE_NAMES = np.array(_SETTINGS.get_feature_names("graph") + _SETTINGS.get_feature_names("barcode"))
# Each clique's vertex indices, and its simple cycles including self-loops: the sum over k of C(n, k) (k - 1)!
_CLIQUES = (([0, 31, 63, 64, -1], 89), ([1, 2, 32, 62, 65, -4, -2], 2372))


def check_kernels(window_tokens: int = 128) -> None:
    """Compile or load the kernels for windows of up to `window_tokens`.

    Raises TdaError unless they agree with ripser, and with graphs whose measures are known.
    """
    with _serialize_first_compilation():
        for bits in sorted({get_row_bits(token_count) for token_count in range(1, window_tokens + 1)}):
            _check_example(bits // 2 + 6)
        _check_compressed_example()


@contextmanager
def _serialize_first_compilation() -> Iterator[None]:
    """Let one process per machine compile first. The others wait for it, then load its cache concurrently."""
    lock = FileLock(Path(tempfile.gettempdir(), f"tda-kernels-{os.getuid()}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        with suppress(Timeout), lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS):
            pass
    except OSError:
        pass  # without a lock file, each process compiles for itself
    try:
        yield
    finally:
        lock.release()


def _check_example(token_count: int) -> None:
    maps, expected = _build_example(token_count)
    _check_features(compute_topology(maps, np.ones(expected.shape, bool), _SETTINGS), expected)


def _check_compressed_example() -> None:
    """Decompress a map of three tokens, whose only positive weight is from the last to the second."""
    maps, row_bits = np.zeros((1, 3, 3), np.float32), get_row_bits(3)
    maps[0, 2, 1] = 0.625
    arc = 2 * row_bits + 1
    bucket, edge = divmod(int(0.375 * TICKS) * row_bits**2 + arc, 1 << EDGE_LOW_BITS)
    edge_counts = np.bincount([bucket], minlength=TICKS * row_bits**2 >> EDGE_LOW_BITS)
    compressed = CompressedMaps(*map(np.array, ([3], [[[1]]], [arc], [[TICKS]], [[edge_counts]], [edge])))
    feature_mask = np.ones((1, len(_FEATURE_NAMES)), bool)
    _check_features(
        compute_packed_topology(compressed, feature_mask, _SETTINGS)[0], compute_topology(maps, feature_mask, _SETTINGS)
    )


def _check_features(features: np.ndarray, expected: np.ndarray) -> None:
    mismatched_names = _FEATURE_NAMES[(features != expected).any(axis=0)]
    if len(mismatched_names):
        raise TdaError(
            f"the compiled kernels give wrong values for {', '.join(mismatched_names)} on a built-in example. Set "
            "NUMBA_CACHE_DIR to an empty directory to recompile them; if that fails too, reinstall numba."
        )


def _build_example(token_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return maps of noise below the threshold, each with one clique above it, and their expected features."""
    maps = np.random.default_rng(0).random((len(_CLIQUES), token_count, token_count), np.float32) ** (
        token_count // 2
    ) * np.float32(0.4)
    maps[:, :, 5] = np.linspace(0.05, 0.1, token_count)  # a hub, as in real maps; it keeps ripser quick
    expected = []
    for head, (vertices, cycles) in zip(maps, _CLIQUES, strict=True):
        head[np.ix_(vertices, vertices)] += _THRESHOLD
        size = len(vertices)
        edges, components, betti1 = size * size, token_count - size + 1, size * (size - 1) // 2 + 1
        graph = [edges, 2 * edges / token_count, components, min(cycles, CYCLE_CAP), components, betti1]
        expected.append([*graph, *compute_barcode_features(head)])
    return maps, np.array(expected, np.float32)
