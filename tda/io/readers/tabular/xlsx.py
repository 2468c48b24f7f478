"""Excel workbooks, streamed a row at a time."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import datetime, time
from itertools import chain, islice
from typing import Any, NamedTuple

import openpyxl
from openpyxl.utils.escape import unescape

from tda.io.readers.office import convert_parser_errors, open_package
from tda.io.readers.records import MissingColumn, Record, SourceError
from tda.io.readers.source import InputSource
from tda.io.readers.tabular.headers import MAX_HEADER_LINE, HeaderRow, infer_column_names, select_header

_MAX_WORKBOOK_BYTES = 1 << 30
_MAX_SHEET_ROWS = 1 << 20  # Excel's own limit
_ZERO_PADDED_FORMAT = re.compile("00+")


class SheetRow(NamedTuple):
    """`record` is None for a row that is not data. A heading is the header, a repeat of it, or a title above it."""

    sheet_name: str
    cells: Sequence[Any]
    record: Record | None = None
    is_heading: bool = False


def read_xlsx(source: InputSource) -> Iterator[Record]:
    return (row.record for row in read_sheet_rows(source) if row.record is not None)


def read_sheet_rows(source: InputSource) -> Iterator[SheetRow]:
    """Yield every row of every worksheet. Only worksheets with the text column have records."""
    other_columns: dict[str, None] = {}
    with convert_parser_errors(source), closing(_load_workbook(source)) as workbook:
        for sheet in workbook.worksheets:
            rows = _iterate_rows(sheet, source.uri)
            head = list(islice(rows, MAX_HEADER_LINE))
            candidates = [HeaderRow(list(map(_format_cell, cells)), line) for line, cells in enumerate(head, 1)]
            if header := select_header([candidates], source.keys, source.uri):
                source.columns = [name.strip() for name in header.names]
                yield from (SheetRow(sheet.title, cells, is_heading=True) for cells in head[: header.last_line])
                yield from _parse_data_rows(sheet.title, source.columns, chain(head[header.last_line :], rows))
            else:
                other_columns |= dict.fromkeys(infer_column_names(candidates) if candidates else ())
                yield from (SheetRow(sheet.title, cells) for cells in chain(head, rows))
    if other_columns and not source.columns:
        raise MissingColumn.from_columns(source.keys[0], source.uri, other_columns)


def _load_workbook(source: InputSource) -> openpyxl.Workbook:
    stream = open_package(source, _MAX_WORKBOOK_BYTES)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about styles and extensions
        return openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)


def _iterate_rows(sheet: Any, uri: str) -> Iterator[Sequence[Any]]:
    # Some writers store wrong dimensions, at which openpyxl would stop.
    sheet.reset_dimensions()
    for index, cells in enumerate(sheet.iter_rows()):
        if index == _MAX_SHEET_ROWS:
            raise SourceError(f'{uri}: sheet "{sheet.title}" has more than {_MAX_SHEET_ROWS:,} rows. Save it as CSV.')
        yield cells


def _parse_data_rows(sheet_name: str, names: list[str], rows: Iterator[Sequence[Any]]) -> Iterator[SheetRow]:
    column_names = set(filter(None, names))
    for cells in rows:
        values = list(map(_format_cell, cells))
        distinct_values = set(filter(None, map(str.strip, values)))
        if not distinct_values:
            yield SheetRow(sheet_name, cells)
        elif len(column_names) > 1 and distinct_values == column_names:
            names = [value.strip() for value in values]
            yield SheetRow(sheet_name, cells, is_heading=True)
        else:
            record = {"sheet": sheet_name} | dict.fromkeys(names, "") | dict(zip(names, values, strict=False))
            yield SheetRow(sheet_name, cells, record)


def _format_cell(cell: Any) -> str:
    """Return the value as a CSV file would have it. An error value, such as #N/A, is empty."""
    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, str):
        return unescape(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime) and value.time() == time.min:
        return value.date().isoformat()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, int) and _ZERO_PADDED_FORMAT.fullmatch(cell.number_format or ""):
        return str(value).zfill(len(cell.number_format))
    return str(value)
