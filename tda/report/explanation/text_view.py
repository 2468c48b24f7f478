"""Lay out the top of the explanation page: the chart of score against position, and the text with its spans."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise
from math import ceil

import numpy as np

from tda.detectors.scored_text import ScoredText
from tda.encoder.window_steps import WindowResults
from tda.report.charts import round_up_step

_MAX_BARS, _MIN_BAR_TOKENS = 400, 8
_MAX_SEGMENT_CHARACTERS, _MAX_SHOWN_CHARACTERS = 150_000, 300_000
_MAX_SHOWN_GAP_CHARACTERS = 200


@dataclass(frozen=True)
class TextSegment:
    """`text` is followed by `omitted_count` characters that are not shown. `span_number` is 0 outside the spans."""

    text: str
    omitted_count: int = 0
    span_number: int = 0


@dataclass(frozen=True)
class ChartBar:
    """A `score` over `left` to `left + width`, in percent of the text's length."""

    left: float
    width: float
    score: float


@dataclass(frozen=True)
class PositionChart:
    """The score axis runs from `-max_score` to `max_score`. `ticks` are (percent, character offset) pairs."""

    bars: list[ChartBar]
    spans: list[ChartBar]
    max_score: int
    ticks: list[tuple[float, int]]
    has_token_scores: bool


def split_segments(scored_text: ScoredText) -> list[TextSegment]:
    """Split the text at the edges of its spans. Long unscored ranges, and text past the size limits, are omitted."""
    text, windows, spans = scored_text.text, scored_text.searched.windows, scored_text.verdict.spans or []
    gaps = zip([0, *windows.ends.tolist()], [*windows.starts.tolist(), len(text)], strict=True)
    long_gaps = [(start, end) for start, end in gaps if end - start > _MAX_SHOWN_GAP_CHARACTERS]
    gap_edges = [edge for gap in long_gaps for edge in gap]
    span_starts = [int(span["start"]) for span in spans]
    span_edges = [int(span[name]) for span in spans for name in ("start", "end")]
    edges = {0, len(text), *span_edges, *(edge for edge in gap_edges if not _is_in_ranges(edge, span_edges))}
    segments: list[TextSegment] = []
    remaining_count = _MAX_SHOWN_CHARACTERS
    for start, end in pairwise(sorted(edges)):
        if not remaining_count:
            return [*segments, TextSegment("", len(text) - start)]
        number = bisect_right(span_starts, start)
        span_number = number if number and start < spans[number - 1]["end"] else 0
        # A span can extend into a gap, because it ends at a sentence boundary.
        is_omitted = not span_number and _is_in_ranges(start, gap_edges)
        shown_count = 0 if is_omitted else min(end - start, _MAX_SEGMENT_CHARACTERS, remaining_count)
        remaining_count -= shown_count
        segments.append(TextSegment(text[start : start + shown_count], end - start - shown_count, span_number))
    return segments


def _is_in_ranges(offset: int, edges: list[int]) -> bool:
    """Return whether `offset` is in one of the ranges whose starts and ends alternate in the sorted `edges`."""
    return bisect_right(edges, offset) % 2 == 1


def layout_chart(scored_text: ScoredText) -> PositionChart:
    """Return the chart of mean token scores or, for a detector without them, of window scores."""
    length, searched = len(scored_text.text), scored_text.searched

    def make_bar(start: float, end: float, score: float) -> ChartBar:
        return ChartBar(round(100 * start / length, 3), round(100 * (end - start) / length, 3), round(score, 2))

    ranges = _get_score_ranges(searched)
    groups = np.array_split(ranges, min(len(ranges), _MAX_BARS))
    bars = [make_bar(group[0, 0], group[-1, 1], float(group[:, 2].mean())) for group in groups]
    spans = [make_bar(span["start"], span["end"], span["score"]) for span in scored_text.verdict.spans or ()]
    offsets = range(0, int(0.95 * length), ceil(round_up_step(length / 5)))
    ticks = [(round(100 * offset / length, 2), offset) for offset in offsets]
    max_score = max(ceil(max(abs(bar.score) for bar in bars)), 1)
    return PositionChart(bars, spans, max_score, ticks, searched.token_scores is not None)


def _get_score_ranges(results: WindowResults) -> np.ndarray:
    """Return float [ranges, 3]: start, end and score. Offsets inside a window assume tokens of equal length."""
    windows = results.windows
    if results.token_scores is None:
        return np.column_stack([windows.starts, windows.ends, results.values])
    ranges: list[tuple[float, float, float]] = []
    for start, end, length, scores in zip(
        windows.starts, windows.ends, windows.tokens, results.token_scores, strict=True
    ):
        count = max(min(length // _MIN_BAR_TOKENS, _MAX_BARS // len(windows.tokens)), 1)
        edges = np.linspace(start, end, count + 1)
        means = [float(part.mean()) for part in np.array_split(scores[1 : length - 1], count)]
        ranges += zip(edges[:-1], edges[1:], means, strict=True)
    return np.array(ranges)
