"""Aggregate the scores of each shard, and cache the result so that summaries and reports read only new shards."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from tda.detectors.prevalence import BIN_COUNT, PrevalenceEstimator
from tda.io.storage import NotFound, join_uri
from tda.pipeline.state.fingerprint import hash_json
from tda.pipeline.state.model import Segment
from tda.pipeline.state.store import OutputDirectory
from tda.workflows.scan.live_rows import LiveRowReader

BIN_WIDTH = 1 / 16
_GRID_SIZE = 1 << 15  # scores outside [-1024, 1024] are counted in the outermost bins
_CACHE_VERSION = 1  # seeds the checksum; increment it if `_SCHEMA` or the grid changes
_CHECKSUM_BYTES = 8
# A code is twice the bin on the grid, plus 1 if flagged. `segment_histograms` is [segments, BIN_COUNT], flattened.
_SCHEMA = pa.schema(
    [
        ("key", pa.string()),
        ("shard", pa.string()),
        ("max_rank_key", pa.float64()),
        ("codes", pa.list_(pa.int32())),
        ("counts", pa.list_(pa.int32())),
        ("segment_histograms", pa.list_(pa.int32())),
    ]
)


def to_bins(scores: np.ndarray) -> np.ndarray:
    return np.clip(np.floor(scores / BIN_WIDTH) + _GRID_SIZE // 2, 0, _GRID_SIZE - 1).astype(np.int32)


def get_lower_edge(bin_index: int) -> float:
    return (bin_index - _GRID_SIZE // 2) * BIN_WIDTH


@dataclass(frozen=True, eq=False)
class ScoreHistogram:
    """Score counts as int64 [bins] on one fixed grid, so that the histograms of shards can be summed exactly."""

    counts: np.ndarray

    @classmethod
    def from_bins(cls, bins: np.ndarray, counts: np.ndarray | None = None) -> Self:
        return cls(np.bincount(bins, counts, _GRID_SIZE).astype(np.int64))

    @classmethod
    def from_scores(cls, scores: np.ndarray) -> Self:
        return cls.from_bins(to_bins(scores))

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    def count_below(self, bins: np.ndarray) -> np.ndarray:
        """Return the number of scores below each of `bins`."""
        return np.concatenate([[0], np.cumsum(self.counts)])[np.clip(bins, 0, _GRID_SIZE)]

    def get_quantile_bins(self, quantiles: np.ndarray | list[float]) -> np.ndarray:
        return np.searchsorted(np.cumsum(self.counts), np.multiply(quantiles, self.total))


def compute_rank_keys(scores: np.ndarray, flagged: np.ndarray) -> np.ndarray:
    """Return keys that rank flagged rows first, then by score. P-values would tie above the top calibration score."""
    return np.arctan(scores, dtype=np.float64) + np.pi * flagged


def get_scored_rows(table: pa.Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the indices, scores and flags of the rows that have a score."""
    scores = table["score"].to_numpy()
    row_indices = np.flatnonzero(~np.isnan(scores))
    return row_indices, scores[row_indices], table["flagged"].fill_null(False).to_numpy()[row_indices]


class ScoreIndex:
    """Per-shard aggregates of the rows of `rows`. Only shards that the output's cache lacks are read."""

    def __init__(self, rows: LiveRowReader, estimator: PrevalenceEstimator | None) -> None:
        self._rows, self._estimator = rows, estimator
        edges = estimator.edges.tolist() if estimator else None
        shards_by_key = {_compute_key(segments, edges): shard for shard, segments in rows.segments.items()}
        cached = _read_cache(rows.output)
        parts = [cached.filter(pc.is_in(cached["key"], pa.array(list(shards_by_key), pa.string())))]
        for key in parts[0]["key"].to_pylist():
            del shards_by_key[key]
        if shards := list(shards_by_key.values()):
            columns = map(list, zip(*rows.map_shards(self._build_entry, shards), strict=True))
            parts.append(pa.table([list(shards_by_key), shards, *columns], schema=_SCHEMA))
        self._table = pa.concat_tables(parts)
        self._is_cache_current = not shards and len(self._table) == len(cached)

    def save_cache(self) -> None:
        if self._is_cache_current:
            return
        sink, output = pa.BufferOutputStream(), self._rows.output
        with pa.ipc.new_stream(sink, _SCHEMA, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write_table(self._table.combine_chunks())
        stream = sink.getvalue().to_pybytes()
        output.storage.write(_get_cache_uri(output), xxhash.xxh3_64_digest(stream, _CACHE_VERSION) + stream)

    def build_histograms(self, shards: Collection[str] | None = None) -> tuple[ScoreHistogram, ScoreHistogram]:
        """Return the histograms of scored rows and of flagged rows in `shards`, or in all shards if it is None."""
        table = self._table
        if shards is not None:
            table = table.filter(pc.is_in(table["shard"], pa.array(shards, pa.string())))
        codes, counts = (pc.list_flatten(table[name]).to_numpy() for name in ("codes", "counts"))
        return ScoreHistogram.from_bins(codes >> 1, counts), ScoreHistogram.from_bins(codes >> 1, counts * (codes & 1))

    def list_segments(self) -> list[Segment]:
        return [segment for shard in self._table["shard"].to_pylist() for segment in self._rows.segments[shard]]

    def get_segment_histograms(self) -> np.ndarray:
        """Return [segments, BIN_COUNT], in the order of `list_segments`: the counts in the estimator's bins."""
        return pc.list_flatten(self._table["segment_histograms"]).to_numpy().reshape(-1, BIN_COUNT)

    def get_top_shards(self, count: int) -> list[str]:
        """Return the shards that contain the `count` highest-ranked rows."""
        order = pc.sort_indices(self._table, [("max_rank_key", "descending"), ("shard", "ascending")])
        return self._table["shard"].take(order[:count]).to_pylist()

    def _build_entry(self, shard: str) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
        row_indices, scores, flagged = get_scored_rows(self._rows.read(shard, ["score", "flagged"]))
        codes, counts = np.unique(2 * to_bins(scores) + flagged, return_counts=True)
        segment_ends = np.cumsum([segment.span.row_count for segment in self._rows.segments[shard]])
        cells = BIN_COUNT * np.searchsorted(segment_ends, row_indices, side="right")
        cells += self._estimator.to_bins(scores) if self._estimator else 0
        histograms = np.bincount(cells, minlength=len(segment_ends) * BIN_COUNT).astype(np.int32)
        return (
            float(compute_rank_keys(scores, flagged).max(initial=-np.inf)),
            codes,
            counts.astype(np.int32),
            histograms,
        )


def _compute_key(segments: list[Segment], edges: list[float] | None) -> str:
    """Hash everything that determines the index entry of the shard whose live segments are `segments`."""
    ranges = [(segment.offset, segment.span.row_count, segment.postprocess_digest) for segment in segments]
    return hash_json([segments[0].shard, ranges, edges])


def _read_cache(output: OutputDirectory) -> pa.Table:
    """Return the cached index of `output`, or an empty one if it is missing, corrupt or of another version."""
    try:
        data = output.storage.read(_get_cache_uri(output))[0]
    except NotFound:
        data = b""
    checksum, stream = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    is_valid = checksum == xxhash.xxh3_64_digest(stream, _CACHE_VERSION)
    return pa.ipc.open_stream(stream).read_all() if is_valid else _SCHEMA.empty_table()


def _get_cache_uri(output: OutputDirectory) -> str:
    return join_uri(output.uri, "state", "scores.cache")
