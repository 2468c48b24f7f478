"""The header row of a CSV file or a worksheet."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tda.io.readers.records import SourceError, normalize_name

MAX_HEADER_LINE = 100
_MAX_NAME_LENGTH = 200


class HeaderRow(NamedTuple):
    """A candidate row. `last_line` counts from 1, and `separator` is empty for a worksheet."""

    names: list[str]
    last_line: int
    separator: str = ""

    @property
    def width(self) -> int:
        return sum(1 for name in self.names if name.strip())


def select_header(parses: Iterable[Sequence[HeaderRow]], keys: tuple[str, ...], uri: str) -> HeaderRow | None:
    """Return the row that names the text column, `keys[0]`, and the most other keys.

    `parses` has the first rows of the table, once for each possible separator.
    """
    folded_keys, text_key = set(map(normalize_name, keys)), normalize_name(keys[0])
    best, best_rank = None, (0, 0, 0)
    for rows in parses:
        max_width_above = 0
        for row in rows:
            matches = folded_keys.intersection(
                normalize_name(cell) for cell in row.names if len(cell) < _MAX_NAME_LENGTH
            )
            # Below a row of equal width, a cell with the value "text" is more likely data than a column name.
            if text_key in matches and (len(matches) > 1 or max_width_above < max(row.width, 2)):
                rank = (len(matches), -row.last_line, len(row.names))
                best, best_rank = (row, rank) if rank > best_rank else (best, best_rank)
                if len(matches) > 1:
                    break
            max_width_above = max(max_width_above, row.width)
    if best:
        _check_duplicate_columns(best, keys, uri)
    return best


def infer_column_names(rows: Iterable[HeaderRow]) -> list[str]:
    """Return the cells of the most probable header, for the error message about a missing text column."""
    header = min(rows, key=lambda row: (row.width < 2, not row.width, row.last_line, -row.width))
    return [name.strip() for name in header.names if name.strip()]


def _check_duplicate_columns(header: HeaderRow, keys: tuple[str, ...], uri: str) -> None:
    for key in keys:
        matches = [name.strip() for name in header.names if normalize_name(name) == normalize_name(key)]
        if len(matches) > 1 and matches.count(key) != 1:
            raise SourceError(f'{uri} has {len(matches)} columns named "{key}". Rename all but one.')
