"""The body text of Word documents."""

from collections.abc import Iterator

import docx
from docx.oxml.ns import qn

from tda.io.readers.office import convert_parser_errors, open_package
from tda.io.readers.records import MAX_DOCUMENT_BYTES, MAX_ROW_BYTES, TOO_LARGE, InvalidRecord, Record, count_bytes
from tda.io.readers.source import InputSource

_PARAGRAPH, _RUN = qn("w:p"), qn("w:r")
# Tracked deletions, and text boxes, which Word stores twice.
_OMITTED_ANCESTORS = (qn("w:del"), qn("w:moveFrom"), qn("w:txbxContent"))


def read_docx(source: InputSource) -> Iterator[Record]:
    """Yield one record with a line for each paragraph, including those of tables."""
    parts = []
    with convert_parser_errors(source):
        body = docx.Document(open_package(source, MAX_DOCUMENT_BYTES)).element.body
        # Document.paragraphs would omit tables, content controls and tracked insertions.
        for element in body.iter(_PARAGRAPH, _RUN):
            if next(element.iterancestors(*_OMITTED_ANCESTORS), None) is None:
                parts.append("\n" if element.tag == _PARAGRAPH else element.text)
    text = "".join(parts).strip("\n")
    yield {"text": text} if count_bytes(text) <= MAX_ROW_BYTES else InvalidRecord(TOO_LARGE)
