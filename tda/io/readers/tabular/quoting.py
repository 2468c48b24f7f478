"""Parse lines into rows with the csv module, detecting the file's quoting convention."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from itertools import chain
from typing import Any, NamedTuple

from tda.io.readers.records import MAX_ROW_BYTES, TOO_LARGE, SourceError, count_bytes
from tda.io.readers.source import LINE_ENDS, InputSource

_SAMPLE_CHARACTERS = 1 << 20
_ESCAPE = re.compile(r'\\(["\\])')


class Quoting(Enum):
    DOUBLED = auto()  # RFC 4180: Excel, pandas
    BACKSLASH = auto()  # Spark, R's write.table
    NONE = auto()  # most TSV


class TableDialect(NamedTuple):
    """The dialect of a delimited file. `quotings` are its possible conventions, the most likely first."""

    separator: str
    column_count: int
    has_leading_space: bool
    quotings: tuple[Quoting, ...]

    def parse_row(self, lines: Iterable[str], quoting: Quoting) -> list[str]:
        """Return the cells of the first row, consuming only that row's `lines`."""
        if quoting is Quoting.BACKSLASH:
            lines = (_ESCAPE.sub(lambda match: '""' if match[1] == '"' else "\\", line) for line in lines)
        quote: Any = csv.QUOTE_NONE if quoting is Quoting.NONE else csv.QUOTE_MINIMAL
        reader = csv.reader(
            lines, delimiter=self.separator, skipinitialspace=self.has_leading_space, quoting=quote, strict=True
        )
        return next(reader)

    def match_row_widths(self, lines: list[str]) -> list[bool]:
        """Return, for each non-blank line, whether it has enough separators to be a complete row."""
        return [line.count(self.separator) >= self.column_count - 1 for line in lines if not line.isspace()]

    def count_mismatches(self, sample: list[str], quoting: Quoting, is_truncated: bool) -> int:
        """Count the rows of `sample` that are inconsistent with `quoting`.

        With `is_truncated`, a parse error at the end of `sample` is not counted.
        """
        remaining, count = deque([*sample, ""]), 0
        while remaining:
            lines: list[str] = []
            try:
                cells = self.parse_row(_move_lines(remaining, lines), quoting)
            except csv.Error:
                count += bool(remaining) or not is_truncated
                continue
            if any(map(str.strip, cells)):
                count += len(cells) != self.column_count or not all(
                    _is_consistent(cell, lines, quoting) for cell in cells
                )
        return count


def _move_lines(source: deque[str], consumed: list[str]) -> Iterator[str]:
    """Yield lines from `source`, moving each to `consumed`."""
    while source:
        consumed.append(source.popleft())
        yield consumed[-1]


def _is_consistent(cell: str, lines: list[str], quoting: Quoting) -> bool:
    """Return whether a writer that uses `quoting` could have written `cell` as it appears in `lines`."""
    if '"' not in cell:
        return True
    if quoting is Quoting.NONE:
        return not (_is_quoted(cell) and ('""' in cell[1:-1] or '\\"' in cell[1:-1]))
    escaped_quote = '""' if quoting is Quoting.DOUBLED else '\\"'
    return sum(line.count(escaped_quote) for line in lines) >= cell.count('"')


def _is_quoted(cell: str) -> bool:
    return len(cell) > 1 and cell[0] == cell[-1] == '"'


class CellReader:
    """Iterates over the cells of each row, or None for a row with invalid quoting. `lines` has the row's raw lines."""

    def __init__(self, source: InputSource, dialect: TableDialect, header_line_count: int) -> None:
        self.lines: list[str] = []
        self._source, self._dialect = source, dialect
        self._unread_lines = source.iter_lines()
        self._queued_lines: deque[str] = deque()
        self._read_error: SourceError | None = None
        self._quotings = dialect.quotings
        self._last_sampled_line = self._last_single_row_line = 0
        self._first_line_number = header_line_count + 1
        for _ in range(header_line_count):
            self._read_ahead()
        source.raw_sink.write_header(tuple(self._queued_lines))
        self._queued_lines.clear()

    @property
    def line_range(self) -> str:
        last = self._first_line_number + len(self.lines) - 1
        return f"line {last}" if last == self._first_line_number else f"lines {self._first_line_number} to {last}"

    def __iter__(self) -> Iterator[list[str] | None]:
        while self._queued_lines or self._read_ahead():
            yield self._read_row()
            self._first_line_number += len(self.lines)

    def _read_row(self) -> list[str] | None:
        self.lines = []
        lines = self._iter_row_lines()
        first = next(lines)
        if '"' not in first:
            return self._dialect.parse_row([first], Quoting.NONE)
        if len(self._quotings) > 1 and self._first_line_number > self._last_sampled_line:
            self._filter_quotings(first)
        # Lines already identified as single rows are not joined again, which would take quadratic time.
        continuation_lines = () if self._first_line_number < self._last_single_row_line else lines
        try:
            cells = self._dialect.parse_row(chain([first], continuation_lines), self._quotings[0])
        except csv.Error:
            return self._parse_with_literal_quote()
        if len(self.lines) > 1 and Quoting.NONE in self._quotings and all(self._dialect.match_row_widths(self.lines)):
            raise self._build_ambiguity_error()
        return cells

    def _filter_quotings(self, first: str) -> None:
        """Keep only the quoting conventions that best match a sample that starts at the line `first`."""
        size = sum(map(len, self._queued_lines))
        while size < _SAMPLE_CHARACTERS and self._read_ahead():
            size += len(self._queued_lines[-1])
        sample = [first, *filter(None, self._queued_lines)]
        is_truncated = size >= _SAMPLE_CHARACTERS or "" in self._queued_lines
        mismatch_counts = {
            quoting: self._dialect.count_mismatches(sample, quoting, is_truncated) for quoting in self._quotings
        }
        self._quotings = tuple(
            quoting for quoting, count in mismatch_counts.items() if count == min(mismatch_counts.values())
        )
        self._last_sampled_line = self._first_line_number + len(sample) - 1

    def _parse_with_literal_quote(self) -> list[str] | None:
        """Recover from a parse error: if each consumed line is a complete row, treat the quote as literal text."""
        first, *remaining = self.lines
        if remaining:
            if not any(self._dialect.match_row_widths(remaining)):
                return None
            if not all(self._dialect.match_row_widths(self.lines)) or self._dialect.column_count == 1:
                raise self._build_ambiguity_error()
            self._queued_lines.extendleft(reversed(remaining))
            self._last_single_row_line = self._first_line_number + len(remaining)
            self.lines = [first]
        cells = self._dialect.parse_row([first], Quoting.NONE)
        is_incomplete = not first.endswith(LINE_ENDS) and first.count('"') % 2
        has_quoted_cells = any(_is_quoted(cell.strip()) for cell in cells)
        return None if is_incomplete or has_quoted_cells or len(cells) < self._dialect.column_count else cells

    def _build_ambiguity_error(self) -> SourceError:
        return SourceError(
            f"{self._source.uri}, {self.line_range}: ambiguous quote, which may join these lines "
            "into one row or be literal text. Save the file with every cell in quotes, or as JSON Lines."
        )

    def _iter_row_lines(self) -> Iterator[str]:
        size = 0
        while self._queued_lines or self._read_ahead():
            line = self._queued_lines.popleft()
            if not line and self._read_error:
                raise self._read_error
            if not line or (size := size + count_bytes(line)) > MAX_ROW_BYTES:
                raise SourceError(
                    f"{self._source.uri}, line {self._first_line_number}: {TOO_LARGE}. "
                    "Check it for an unclosed quote, or remove the row."
                )
            self.lines.append(line)
            yield line

    def _read_ahead(self) -> bool:
        """Queue one more line, or return False if there is none.

        A read error or an oversized line is queued as an empty string, so that the preceding rows are yielded first.
        """
        if self._queued_lines and not self._queued_lines[-1]:
            return False
        try:
            self._queued_lines.append(next(self._unread_lines) or "")
        except StopIteration:
            return False
        except SourceError as error:
            self._read_error = error
            self._queued_lines.append("")
        return True
