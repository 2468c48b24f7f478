"""Build the `spans` and `machine_fraction` columns.

A scan stores each document's candidates, which depend on no calibration. The spans are the candidates that are
significant at the false-positive rate, so the rate and the calibration can change without scoring a text again.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from tda.detectors.calibration import MIN_TEXTS, Calibration
from tda.detectors.spans.boundaries import DocumentLocator
from tda.detectors.spans.segmentation import (
    MAX_EVIDENCE_TOKENS,
    compute_evidence,
    find_candidates,
    get_document_token_scores,
)
from tda.encoder.window_steps import WindowResults
from tda.io.shards import FOOTER_COLUMN_PREFIX
from tda.text.windows import WindowSplitter

SPANS_VERSION = 1  # a stored setting of a scan; any change to the candidates needs a new one
CANDIDATES_COLUMN = f"{FOOTER_COLUMN_PREFIX}span_candidates"
EVIDENCE_COLUMN = f"{FOOTER_COLUMN_PREFIX}span_evidence"
RANGE_TYPE = pa.struct([("start", pa.int64()), ("end", pa.int64()), ("score", pa.float32())])
SPAN_COLUMN_FIELDS = pa.schema([("spans", pa.list_(RANGE_TYPE)), ("machine_fraction", pa.float32())])
# A candidate has one entry for each run of windows. `fraction` is the entry's part of the scored characters.
CANDIDATES_TYPE = pa.list_(
    pa.struct(
        [
            *RANGE_TYPE,
            ("relative_score", pa.float32()),
            ("tokens", pa.int32()),
            ("document_tokens", pa.int32()),
            ("fraction", pa.float64()),
        ]
    )
)
# Once a document has one significant candidate, the others cannot change whether it has any span.
_FURTHER_SPAN_RATE_FACTOR = 10
_MIN_BAND_TEXT_COUNT = 1000  # supports a rate of 0.001


def build_candidates_column(results: WindowResults, is_scored: np.ndarray, splitter: WindowSplitter) -> pa.Array:
    """Return each document's candidates. They are null outside the mask `is_scored`, and without token scores."""
    if results.token_scores is None:
        return pa.nulls(len(is_scored), CANDIDATES_TYPE)
    rows = [_locate_candidates(results, index, splitter) if is_ok else None for index, is_ok in enumerate(is_scored)]
    return pa.array(rows, CANDIDATES_TYPE)


def fit_span_calibration(evidence: np.ndarray, tokens: np.ndarray, keys: np.ndarray) -> Calibration | None:
    """Return the value of `Calibration.spans` for human texts with this `evidence`, or None if too few have any.

    Long texts get a band of their own if both bands have enough texts. Domains are pooled: a long document needs a
    p-value far below the rate, where one outlier in a small domain would set the threshold.
    """
    mask = ~np.isnan(evidence)
    if len(np.unique(keys[mask])) < MIN_TEXTS:
        return None
    band_sizes = np.bincount(tokens[mask] >= MAX_EVIDENCE_TOKENS, minlength=2)
    edges = (MAX_EVIDENCE_TOKENS,) if band_sizes.min() >= _MIN_BAND_TEXT_COUNT else ()
    return Calibration.fit(evidence[mask], tokens[mask], np.full(mask.sum(), ""), keys[mask], edges)


def compute_span_columns(
    candidates: pa.Array | pa.ChunkedArray, span_calibration: Calibration | None, fpr: float
) -> tuple[pa.Array, pa.Array]:
    """Return `spans` and `machine_fraction`. Both are null where `candidates` is, and without a calibration."""
    if span_calibration is None:
        spans_type, fraction_type = SPAN_COLUMN_FIELDS.types
        return pa.nulls(len(candidates), spans_type), pa.nulls(len(candidates), fraction_type)
    lists = candidates.combine_chunks() if isinstance(candidates, pa.ChunkedArray) else candidates
    entries, row_count = lists.flatten(), len(lists)
    row_indices = np.repeat(np.arange(row_count), lists.value_lengths().fill_null(0))
    scores, tokens, document_tokens, fractions = (
        entries.field(name).to_numpy() for name in ("relative_score", "tokens", "document_tokens", "fraction")
    )
    # The length of the calibration texts in each document's band: the first band's median, or the band's lower edge.
    band_tokens = np.array([span_calibration.median_tokens, *span_calibration.edges])
    reference_tokens = band_tokens[np.searchsorted(span_calibration.edges, document_tokens, side="right")]
    evidence = compute_evidence(scores, np.minimum(tokens, reference_tokens))
    p_values = span_calibration.compute_p_values(evidence, reference_tokens).astype(np.float64)
    # A longer document has more ranges in which to find a false positive. As in Simes' test, a candidate gets the
    # part of the rate that it covers of the document, where a calibration text's length is the smallest unit.
    test_counts = np.maximum(document_tokens / np.maximum(tokens, reference_tokens), 1)
    has_span = np.bincount(row_indices, p_values * test_counts <= fpr, row_count) > 0
    is_span = has_span[row_indices] & (p_values <= _FURTHER_SPAN_RATE_FACTOR * fpr)

    offsets = np.concatenate([[0], np.cumsum(np.bincount(row_indices[is_span], minlength=row_count))])
    fields = [entries.field(field.name).filter(is_span) for field in RANGE_TYPE]
    spans = pa.StructArray.from_arrays(fields, fields=list(RANGE_TYPE))
    machine_fractions = np.minimum(np.bincount(row_indices, fractions * is_span, row_count), 1).astype(np.float32)
    is_null = lists.is_null()
    return (
        pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), spans, mask=is_null),
        pa.array(machine_fractions, mask=np.asarray(is_null)),
    )


def exceeds_machine_fraction(machine_fraction: float | None, limit: float | None) -> bool:
    """Return whether a stored `machine_fraction` is above `limit`, compared as float32. A None gives False."""
    return machine_fraction is not None and limit is not None and machine_fraction > float(np.float32(limit))


def _locate_candidates(results: WindowResults, document_index: int, splitter: WindowSplitter) -> list[dict[str, Any]]:
    assert results.token_scores is not None
    candidates = find_candidates(get_document_token_scores(results.windows, results.token_scores, document_index))
    if not candidates:
        return []
    locator = DocumentLocator(results.texts[document_index], results.windows, document_index, splitter)
    scored_character_count = sum(end - start for start, end in locator.locate_tokens(0, locator.token_count))
    entries: list[dict[str, Any]] = []
    for candidate in candidates:
        shared_fields = {
            "score": candidate.score,
            "relative_score": candidate.relative_score,
            "tokens": candidate.end - candidate.start,
            "document_tokens": locator.token_count,
        }
        for range_start, end in locator.locate_tokens(candidate.start, candidate.end):
            start = max(range_start, entries[-1]["end"]) if entries else range_start
            if start < end:
                fraction = (end - start) / scored_character_count
                entries.append({"start": start, "end": end, "fraction": fraction} | shared_fields)
    return entries
