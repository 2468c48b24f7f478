"""Find single documents of a scan, by rank, id or location, and excerpt their scored windows."""

import heapq
import re
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from tda.errors import UsageError
from tda.io.readers.records import as_text
from tda.pipeline.state.store import StateFile
from tda.report.text import escape_unprintable
from tda.workflows.scan.live_rows import LiveRowReader
from tda.workflows.scan.score_index import ScoreIndex, compute_rank_keys, get_scored_rows

MAX_DOCUMENTS_SHOWN = 20
_WINDOWS_SHOWN = 4
_WINDOW_CHARACTERS = 2500
_CONTEXT_CHARACTERS = 80
_GAP = " … "
_ROW_DIGITS = 19  # digits in the largest int64


class ExcerptSpan(NamedTuple):
    """A span of an excerpt. A window has a `score`; the context around it has none."""

    text: str
    score: float | None = None


@dataclass(frozen=True)
class RankedDocument:
    id: str
    source: str
    row: int
    score: float
    p_value: float | None
    flagged: bool | None
    windows: list[dict[str, Any]]

    def build_excerpts(self, text: str) -> list[ExcerptSpan]:
        """Return the highest-scoring windows of `text` and their context, in text order."""
        windows = heapq.nlargest(_WINDOWS_SHOWN, self.windows, key=lambda window: window["score"])
        spans, offset = [], 0
        for window in sorted(windows, key=lambda window: window["start"]):
            start, end = window["start"], window["end"]
            spans.append(ExcerptSpan(_elide_middle(text[offset:start], _CONTEXT_CHARACTERS)))
            spans.append(ExcerptSpan(_elide_middle(text[start:end], _WINDOW_CHARACTERS // 2), window["score"]))
            offset = end
        rest = text[offset : offset + _CONTEXT_CHARACTERS]
        spans.append(ExcerptSpan(_elide_middle(rest, _CONTEXT_CHARACTERS) + _GAP * (offset + len(rest) < len(text))))
        return [span for span in spans if span.text]


def find_top_documents(rows: LiveRowReader, index: ScoreIndex) -> list[RankedDocument]:
    def rank_shard_rows(shard: str) -> list[tuple[float, RankedDocument]]:
        table = rows.read(shard, ["id", "source", "row", "score", "p_value", "flagged", "windows"])
        row_indices, scores, flagged = get_scored_rows(table)
        ranks = compute_rank_keys(scores, flagged)
        top_indices = np.argsort(-ranks, kind="stable")[:MAX_DOCUMENTS_SHOWN]
        return list(
            zip(
                ranks[top_indices],
                (RankedDocument(**row) for row in table.take(row_indices[top_indices]).to_pylist()),
                strict=True,
            )
        )

    ranked = chain.from_iterable(rows.map_shards(rank_shard_rows, index.get_top_shards(MAX_DOCUMENTS_SHOWN)))
    return [document for _, document in heapq.nlargest(MAX_DOCUMENTS_SHOWN, ranked, key=lambda pair: pair[0])]


def find_row(file: StateFile, name: str) -> dict[str, Any]:
    """Return the stored row whose id is `name`, or else the row whose `<source>#<row>` is `name`."""
    source, _, number = name.rpartition("#")
    conditions = [pc.field("id") == as_text(name)]
    if source in file.state.sources and number.isdecimal() and len(number) < _ROW_DIGITS:
        conditions.append((pc.field("source") == source) & (pc.field("row") == int(number)))
    reader = LiveRowReader(file)
    for condition in conditions:
        rows = _find_first_two_rows(reader, condition)
        if len(rows) > 1:
            locations = " or ".join(f"{row['source']}#{row['row']}" for row in rows)
            raise UsageError(f'several rows have the id "{name}". Pass --id as <source>#<row>: {locations}.')
        if rows:
            return rows[0]
    raise UsageError(f'the scan in {file.output.uri} has no row with the id "{name}". See its column `id`.')


def _find_first_two_rows(reader: LiveRowReader, condition: pc.Expression) -> list[dict[str, Any]]:
    def find_matches(shard: str) -> list[dict[str, Any]]:
        table = reader.read(shard, ["id", "source", "row", "status", "reason", "score", "flagged"])
        return table.filter(condition)[:2].to_pylist()

    return list(islice(chain.from_iterable(reader.map_shards(find_matches, list(reader.segments))), 2))


def _elide_middle(text: str, end_length: int) -> str:
    if len(text) > 2 * end_length:
        text = f"{text[:end_length]}{_GAP}{text[-end_length:]}"
    return escape_unprintable(re.sub(r"\s+", " ", text))
