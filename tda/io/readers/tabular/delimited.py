"""Read CSV and TSV files, in the dialects that common programs and spreadsheets write."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain

from tda.io.readers.records import MAX_ROW_BYTES, InvalidRecord, MissingColumn, Record, is_unicode
from tda.io.readers.source import LINE_ENDS, InputSource
from tda.io.readers.tabular.headers import HeaderRow, infer_column_names, select_header
from tda.io.readers.tabular.quoting import CellReader, Quoting, TableDialect

_SEPARATORS = ",\t;|"
# A single-column file has no separator, so use a character that does not occur in valid text.
_NO_SEPARATOR = "\ud800"


def read_table(source: InputSource) -> Iterator[Record]:
    """Yield the records of a table. The header is the row that names the text column; rows above it are titles."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    header = _find_header(source)
    if header is None:
        return
    names = source.columns = [name.strip() for name in header.names]
    column_count, name_set = len(names), set(names)
    rows = CellReader(source, _detect_dialect(source, header), header.last_line)
    for cells in rows:
        source.raw_sink.row = rows.lines
        source.is_unterminated = not rows.lines[-1].endswith(LINE_ENDS)
        if cells is None:
            yield InvalidRecord(f"a quote is misplaced or never closed, in {rows.line_range}")
        elif (
            column_count > 1
            and cells
            and cells[-1].strip() in name_set
            and sorted(new_names := _strip_cells(cells)) == sorted(names)
        ):
            # Concatenated files repeat the header, possibly with another column order.
            names = new_names
            source.raw_sink.write_header(rows.lines)
        elif any(map(str.strip, cells)) or (column_count == 1 and not rows.lines[0].isspace()):
            yield _build_record(source, names, cells, rows)
        else:
            source.raw_sink.write_skipped_text(rows.lines)
    source.require_decodable()


def _strip_cells(cells: list[str]) -> list[str]:
    return [cell.strip('\ufeff" ') for cell in cells]


def _detect_dialect(source: InputSource, header: HeaderRow) -> TableDialect:
    column_count = len(header.names)
    separator = header.separator if column_count > 1 else _NO_SEPARATOR
    has_leading_space = column_count > 1 and all(name.startswith(" ") for name in header.names[1:] if name)
    # Text rarely contains a tab or a pipe, so only files with these separators may be written without quoting.
    is_rare_separator = separator in "\t|" if column_count > 1 else source.name.extension != "csv"
    may_be_unquoted = is_rare_separator and '"' not in source.head[header.last_line - 1]
    quotings = tuple(quoting for quoting in Quoting if may_be_unquoted or quoting is not Quoting.NONE)
    return TableDialect(separator, column_count, has_leading_space, quotings)


def _build_record(source: InputSource, names: list[str], cells: list[str], rows: CellReader) -> Record:
    record = dict(zip(names, cells, strict=False))
    if not all(map(is_unicode, rows.lines)):
        return source.report_undecodable(record)
    if len(cells) == len(names):
        return record
    is_truncated = len(cells) < len(names) and names[-1] and source.is_unterminated
    if is_truncated or any(map(str.strip, cells[len(names) :])):
        return InvalidRecord(f"the header has {len(names)} cells, and {rows.line_range} has {len(cells)}", record)
    return record


def _find_header(source: InputSource) -> HeaderRow | None:
    """Return the header row, or None if the file is blank. Raise MissingColumn if no row names the text column."""
    if _is_blank(source.head) and _is_blank(source.iter_chunks()):
        source.require_complete()
        return None
    parses = [_parse_head(source.head, separator) for separator in _SEPARATORS]
    if header := select_header(parses, source.keys, source.uri):
        return header
    source.require_complete()
    if not is_unicode(source.head[0]):
        cause = f'has no column "{source.keys[0]}" and is not {source.encoding.name.upper()}'
        raise MissingColumn(source.describe_encoding_error(cause))
    raise MissingColumn.from_columns(source.keys[0], source.uri, infer_column_names(chain(*parses)))


def _parse_head(lines: list[str], separator: str) -> list[HeaderRow]:
    parser = csv.reader(lines, delimiter=separator)
    return [HeaderRow(cells, parser.line_num, separator) for cells in parser]


def _is_blank(lines: Iterable[str]) -> bool:
    return not any(line.strip(_SEPARATORS + " \r\n") for line in lines)
