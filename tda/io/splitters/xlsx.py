"""Split an Excel workbook in two, preserving cell values and number formats."""

from collections.abc import Sequence
from io import BytesIO
from typing import IO, Any

import openpyxl
from openpyxl.cell import WriteOnlyCell

from tda.io.readers.records import SourceError
from tda.io.readers.source import InputSource
from tda.io.readers.tabular.xlsx import read_sheet_rows
from tda.io.splitters.any_format import RecordRouter

_MAX_CELL_CHARACTERS = 32_767


def split_xlsx(source: InputSource, route: RecordRouter, streams: Sequence[IO[bytes]]) -> None:
    """Headings go to both workbooks. Empty rows and worksheets without the text column go to the first."""
    workbooks = [openpyxl.Workbook(write_only=True) for _ in streams]
    sheets: dict[tuple[bool, str], Any] = {}
    try:
        for row in read_sheet_rows(source):
            target_indices = (
                (False, True) if row.is_heading else (row.record is not None and route(source, row.record),)
            )
            for target_index in target_indices:
                if (target_index, row.sheet_name) not in sheets:
                    sheets[target_index, row.sheet_name] = workbooks[target_index].create_sheet(row.sheet_name)
                sheet = sheets[target_index, row.sheet_name]
                sheet.append([_copy_cell(sheet, cell, source.uri) for cell in row.cells])
    finally:
        # Saving also deletes openpyxl's temporary files. It seeks, which a compressed stream cannot.
        for workbook, stream in zip(workbooks, streams, strict=True):
            workbook.save(buffer := BytesIO())
            stream.write(buffer.getbuffer())


def _copy_cell(sheet: Any, cell: Any, uri: str) -> Any:
    if cell.value is None:
        return None
    # Some programs write longer cells, which openpyxl would silently truncate.
    if isinstance(cell.value, str) and len(cell.value) > _MAX_CELL_CHARACTERS:
        raise SourceError(
            f"cannot copy {uri}: cell {cell.coordinate} exceeds Excel's limit of {_MAX_CELL_CHARACTERS:,} characters. "
            "Save the data as CSV, and scan again."
        )
    copy = WriteOnlyCell(sheet, cell.value)
    copy.number_format = cell.number_format
    # openpyxl would store a string that starts with "=" as a formula.
    if isinstance(cell.value, str) and cell.data_type != "e":
        copy.data_type = "s"
    return copy
