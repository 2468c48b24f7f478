"""Schedule the parts of one large file for many readers."""

import sys
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tda.pipeline.sharding import FilePart, FileReadResult, FileSplit, ShardReadResult
from tda.pipeline.state.model import RowRange, Segment

_MAX_PENDING_COUNTS = 32
_MAX_PART_ATTEMPTS = 3


class PartScheduler:
    """Create the parts of a file as their first row indices become known, and combine their outcomes.

    A part without `rows` only counts its rows, which later parts need. Part boundaries avoid the stored ranges, so that
    those still match.
    """

    def __init__(self, read_result: FileReadResult, split: FileSplit, stored_segments: Iterable[Segment]) -> None:
        self._read_result, self._layout = read_result, split.layout
        self._segments = sorted(stored_segments, key=lambda segment: segment.span.first)
        self._other_spans = sorted(split.other_spans)
        self._stored_ranges = _merge_overlaps([*(segment.span for segment in self._segments), *self._other_spans])
        self._row_counts = dict(enumerate(split.layout.row_counts or ()))
        self._uncounted = deque(index for index in range(len(split.layout.starts) - 1) if index not in self._row_counts)
        self._next_index = self._next_first_row = 0
        self._next_rows: dict[int, int] = {}
        self._pending_count = 0

    @property
    def final_result(self) -> FileReadResult | None:
        """The outcome for the whole file, or None while a part is pending."""
        return None if self._pending_count else self._read_result

    def create_parts(self) -> list[FilePart]:
        """Return the parts that can start now. Counting stays a bounded distance ahead of reading."""
        layout, reading_parts = self._layout, []
        while self._read_result.error is None and (index := self._next_index) < len(layout.starts):
            is_last = index == len(layout.starts) - 1
            if not is_last and index not in self._row_counts:
                break
            first_row, stop_row = self._next_first_row, self._next_first_row + self._row_counts.get(index, 0)
            rows = range(self._move_boundary(first_row), sys.maxsize if is_last else self._move_boundary(stop_row))
            fractions = (layout.fractions[index], 1.0 if is_last else layout.fractions[index + 1])
            reading_parts.append(FilePart(index, layout.starts[index], None, first_row, rows, fractions))
            self._next_index, self._next_first_row = index + 1, stop_row
        parts = []
        max_count_index = -1 if self._read_result.error else self._next_index + _MAX_PENDING_COUNTS
        while self._uncounted and self._uncounted[0] < max_count_index:
            index = self._uncounted.popleft()
            parts.append(FilePart(index, layout.starts[index], layout.starts[index + 1]))
        parts += [replace(part, other_spans=self._select_other_spans(part)) for part in reading_parts]
        self._pending_count += len(parts)
        return parts

    def select_segments(self, part: FilePart) -> list[Segment]:
        """Return the stored segments that start within the rows of `part`."""
        rows = range(0) if part.rows is None else part.rows
        start, stop = (
            bisect_left(self._segments, row, key=lambda segment: segment.span.first) for row in (rows.start, rows.stop)
        )
        return self._segments[start:stop]

    def record_result(self, part: FilePart, result: ShardReadResult) -> None:
        """Record one result of the reader of `part`, and remove its outcome, which covers only that part."""
        spans = [*result.shard.spans, *result.copied_spans, *(segment.span for segment in result.unchanged_segments)]
        if spans:
            self._next_rows[part.index] = max(span.last for span in spans) + 1
        if result.part_row_count is not None:
            self._row_counts[part.index] = result.part_row_count
        for read_result in result.finished_files:
            self._finish_part(read_result)
        result.finished_files = []

    def retry_part(self, part: FilePart, message: str) -> list[FilePart]:
        """Return the unreported remainder of `part`, whose reader was lost, or nothing after its last attempt."""
        if part.attempt == _MAX_PART_ATTEMPTS:
            self._finish_part(replace(self._read_result, error=message, retryable=True))
            return []
        if part.rows is not None:
            part = replace(part, rows=range(self._next_rows.get(part.index, part.rows.start), part.rows.stop))
        return [replace(part, attempt=part.attempt + 1)]

    def _finish_part(self, read_result: FileReadResult) -> None:
        self._pending_count -= 1
        if self._read_result.error is None:
            self._read_result = read_result

    def _move_boundary(self, row: int) -> int:
        """Return `row`, or the end of the stored ranges that it would divide."""
        index = bisect_right(self._stored_ranges, row, key=lambda rows: rows.start) - 1
        is_inside = index >= 0 and self._stored_ranges[index].start < row < self._stored_ranges[index].stop
        return self._stored_ranges[index].stop if is_inside else row

    def _select_other_spans(self, part: FilePart) -> Sequence[RowRange]:
        assert part.rows is not None
        start, stop = (
            bisect_left(self._other_spans, row, key=lambda span: span.first)
            for row in (part.rows.start, part.rows.stop)
        )
        return self._other_spans[start:stop]


def _merge_overlaps(spans: Iterable[RowRange]) -> list[range]:
    merged: list[range] = []
    for span in sorted(spans, key=lambda span: span.first):
        if merged and span.first < merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.last + 1))
        else:
            merged.append(range(span.first, span.last + 1))
    return merged
