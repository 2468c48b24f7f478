"""Aggregate window scores into document scores, and threshold those."""

import numpy as np
import pyarrow as pa

from tda.detectors.calibration import Calibration
from tda.detectors.scope import DetectorScope
from tda.detectors.spans.columns import (
    CANDIDATES_COLUMN,
    RANGE_TYPE,
    SPAN_COLUMN_FIELDS,
    build_candidates_column,
    compute_span_columns,
)
from tda.encoder.window_steps import WindowResults
from tda.io.shards import FOOTER_COLUMN_PREFIX
from tda.text.windows import Windows, WindowSplitter

TOKENS_COLUMN = f"{FOOTER_COLUMN_PREFIX}tokens"
SCORE_FIELDS = pa.schema(
    [("score", pa.float32()), ("p_value", pa.float32()), ("flagged", pa.bool_()), ("windows", pa.list_(RANGE_TYPE))]
)
RESULT_FIELDS = pa.schema([*SCORE_FIELDS, *SPAN_COLUMN_FIELDS])


def compute_document_scores(windows: Windows, window_scores: np.ndarray) -> np.ndarray:
    """Return float32 [documents]: the mean of `window_scores` weighted by tokens, or 0 without windows."""
    window_counts = np.diff(windows.offsets)
    document_indices = np.repeat(np.arange(len(window_counts)), window_counts)
    sums = np.bincount(document_indices, window_scores.astype(np.float64) * windows.tokens, len(window_counts))
    return (sums / np.maximum(windows.document_tokens, 1)).astype(np.float32)


def compute_prefix_scores(tokens: np.ndarray, window_scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores and token counts of one document's prefixes: its first window, its first two, and so on."""
    lengths = np.cumsum(tokens, dtype=np.int64)
    return (np.cumsum(window_scores.astype(np.float64) * tokens) / lengths).astype(np.float32), lengths


def build_score_table(
    results: WindowResults, splitter: WindowSplitter, scope: DetectorScope, calibration: Calibration | None, fpr: float
) -> pa.Table:
    """Return one row per document: status, reason, `RESULT_FIELDS`, `TOKENS_COLUMN` and `CANDIDATES_COLUMN`.

    `results.values` are window scores. Unless the status is `ok`, the score is null and the list of windows is empty.
    """
    windows, read_results = results.windows, results.drop_skipped_windows()
    statuses = scope.get_statuses(windows)
    is_scored = statuses == "ok"
    reasons = [scope.get_reason(status, windows, row) for row, status in enumerate(statuses.tolist())]
    table = pa.table(
        {
            "status": pa.array(statuses, pa.string()),
            "reason": pa.array(reasons, pa.string()),
            "score": pa.array(compute_document_scores(windows, results.values), mask=~is_scored),
            "windows": _build_windows_column(read_results, is_scored),
            TOKENS_COLUMN: pa.array(windows.document_tokens, pa.int32()),
            CANDIDATES_COLUMN: build_candidates_column(read_results, is_scored, splitter),
        }
    )
    return set_verdict_columns(table, calibration, fpr)


def _build_windows_column(results: WindowResults, is_scored: np.ndarray) -> pa.Array:
    windows, window_counts = results.windows, np.diff(results.windows.offsets)
    mask = np.repeat(is_scored, window_counts)
    scored_windows = pa.StructArray.from_arrays(
        [windows.starts[mask], windows.ends[mask], results.values[mask].astype(np.float32)], fields=list(RANGE_TYPE)
    )
    offsets = np.concatenate([[0], np.cumsum(window_counts * is_scored)])
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), scored_windows)


def set_verdict_columns(table: pa.Table, calibration: Calibration | None, fpr: float) -> pa.Table:
    """Return `table` with `p_value` and `flagged` at the rate `fpr`, and with the span columns if it has candidates."""
    p_values, flags = compute_verdicts(table["score"], table[TOKENS_COLUMN], calibration, fpr)
    columns = {"p_value": p_values, "flagged": flags}
    if CANDIDATES_COLUMN in table.column_names:
        span_columns = compute_span_columns(table[CANDIDATES_COLUMN], calibration and calibration.spans, fpr)
        columns |= zip(SPAN_COLUMN_FIELDS.names, span_columns, strict=True)
    for name, column in columns.items():
        names = table.column_names
        table = (
            table.set_column(names.index(name), name, column) if name in names else table.append_column(name, column)
        )
    return table


def compute_flags(p_values: np.ndarray, fpr: float) -> np.ndarray:
    """Return the mask of `p_values` that are flagged at the rate `fpr`, compared in float64."""
    return p_values.astype(np.float64) <= fpr


def compute_verdicts(
    score: pa.Array | pa.ChunkedArray,
    tokens: pa.Array | pa.ChunkedArray | np.ndarray,
    calibration: Calibration | None,
    fpr: float,
) -> tuple[pa.Array, pa.Array]:
    """Return `p_value` and `flagged`. Both are null where `score` is null, and everywhere without a calibration."""
    if calibration is None:
        return pa.nulls(len(score), pa.float32()), pa.nulls(len(score), pa.bool_())
    calibration.check_fpr(fpr)
    scores = np.asarray(score)
    is_unscored = np.isnan(scores)
    p_values = calibration.compute_p_values(scores, np.asarray(tokens))
    return pa.array(p_values, mask=is_unscored), pa.array(compute_flags(p_values, fpr), mask=is_unscored)
