"""PDF, DOCX and XLSX."""

import io
import re
import zipfile
from datetime import date

import docx
import openpyxl
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from tda.io.rows import MissingColumn, SourceError
from tests.support.datasets.sample_files import build_docx, build_pdf, build_xlsx, build_zip, collect_bytes


def test_pdf_pages_and_hyphenated_words_are_joined(read_rows):
    assert read_rows("a.pdf", build_pdf("a hyphen-\nated word", "page two"))[0].text == "a hyphenated word\npage two"


def test_pdf_without_text_or_over_page_limit_is_invalid(read_rows, monkeypatch):
    monkeypatch.setattr("tda.io.readers.documents.pdf._MAX_PAGES", 2)
    assert "OCR" in read_rows("a.pdf", build_pdf(""))[0].reason
    assert "more than 2 pages" in read_rows("a.pdf", build_pdf(*"abc"))[0].reason


def test_docx_includes_tables_and_insertions_but_not_deletions(read_rows):
    document = docx.Document()
    paragraph = document.add_paragraph("one ")
    for tag, text in (("ins", "inserted"), ("moveFrom", "moved"), ("del", "deleted")):
        paragraph._p.append(parse_xml(f"<w:{tag} {nsdecls('w')}><w:r><w:t>{text}</w:t></w:r></w:{tag}>"))
    document.add_table(1, 1).cell(0, 0).text = "cell"
    document.add_paragraph("last\tword")
    assert read_rows("a.docx", collect_bytes(document.save))[0].text == "one inserted\ncell\nlast\tword"


def test_docx_over_size_limit_raises(read_rows, monkeypatch):
    monkeypatch.setattr("tda.io.readers.documents.docx.MAX_DOCUMENT_BYTES", 1 << 20)
    with pytest.raises(SourceError, match="larger than 1 MB"):
        read_rows("a.docx", build_docx("word " * 300_000))


def test_xlsx_reads_every_worksheet_with_text_column(read_rows):
    content = build_xlsx(
        notes=[["Read me"], ["exported in March"]],
        first=[["Title"], [], ["ID", "Text", "day"], [7, "a_x000D_\nb", date(2024, 1, 2)], [], [1.5, "#N/A"]],
        empty=[],
        second=[["text", "id"], ["c", 10**12], ["id", "text"], [True, "d"]],
    )
    assert [(row.id, row.text, *row.values) for row in read_rows("a.xlsx", content, keep=("day", "sheet"))] == [
        ("7", "a\r\nb", "2024-01-02", "first"),
        ("1.5", None, "", "first"),
        ("1000000000000", "c", None, "second"),
        ("true", "d", None, "second"),
    ]


def test_xlsx_missing_column_error_lists_columns(read_rows):
    with pytest.raises(MissingColumn, match="it has: url, body"):
        read_rows("a.xlsx", build_xlsx(data=[["url", "body"], ["u", "a"]]))


def extract_parts(content):
    with zipfile.ZipFile(io.BytesIO(content)) as package:
        return {name: package.read(name) for name in package.namelist()}


def test_xlsx_oversized_cell_is_read_but_split_raises(read_rows, split_content):
    parts = extract_parts(build_xlsx(data=[["text"], ["PLACEHOLDER"]]))
    content = build_zip({name: part.replace(b"PLACEHOLDER", b"x" * 40_000) for name, part in parts.items()})
    assert len(read_rows("a.xlsx", content)[0].text) == 40_000
    with pytest.raises(SourceError, match="cell A2 exceeds"):
        split_content("a.xlsx", content)


def test_xlsx_with_wrong_dimensions_yields_all_rows(read_rows):
    parts = extract_parts(build_xlsx(data=[["text"], ["a"], ["b"]]))
    name = "xl/worksheets/sheet1.xml"
    parts[name] = re.sub(rb"(<dimension[^>]*>)?<sheetViews", b'<dimension ref="A1"/><sheetViews', parts[name])
    assert [row.text for row in read_rows("a.xlsx", build_zip(parts))] == ["a", "b"]


def test_xlsx_split_preserves_cell_types_and_number_formats(read_rows, split_content):
    workbook = openpyxl.Workbook()
    for row in (["Title"], ["id", "text"], [7, "=1+1"], [8, "machine"]):
        workbook.active.append(row)
    workbook.active["B3"].data_type, workbook.active["A3"].number_format = "s", "000"
    workbook.create_sheet("notes").append(["a note"])
    outputs = split_content("a.xlsx", collect_bytes(workbook.save))
    kept, removed = (openpyxl.load_workbook(io.BytesIO(output)) for output in outputs)
    assert (kept.sheetnames, kept.active["B3"].data_type) == (["Sheet", "notes"], "s")
    assert [(row.id, row.text) for row in read_rows("b.xlsx", outputs[0])] == [("007", "=1+1")]
    assert list(removed.active.values) == [("Title", None), ("id", "text"), (8, "machine")]
