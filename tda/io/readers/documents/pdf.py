"""The text layer of PDF files."""

import threading
from collections.abc import Iterator
from contextlib import closing

import pypdfium2

from tda.io.readers.records import (
    MAX_DOCUMENT_BYTES,
    MAX_ROW_BYTES,
    TOO_LARGE,
    InvalidRecord,
    Record,
    SourceError,
    count_bytes,
)
from tda.io.readers.source import InputSource

_MAX_PAGES = 10_000
# PDFium marks a hyphen at the end of a line with one of these, and joins the lines.
_HYPHEN_MARKERS = str.maketrans("", "", "\x02\ufffe")
_PDFIUM_LOCK = threading.Lock()  # PDFium is not thread-safe, even across documents


def read_pdf(source: InputSource) -> Iterator[Record]:
    # PDFium reads a stream through a C callback, which would lose storage errors.
    content = source.read_all(MAX_DOCUMENT_BYTES)
    # PDFium rebuilds a truncated file and silently omits the missing pages.
    if b"%%EOF" not in content.rstrip(b"\0")[-(1 << 16) :]:
        raise SourceError(f"{source.uri} is truncated or not a PDF file: it has no %%EOF marker. Fetch it again.")
    try:
        with _PDFIUM_LOCK, closing(pypdfium2.PdfDocument(content)) as document:
            record = _extract_text(document)
    except pypdfium2.PdfiumError as error:
        raise SourceError(
            f"cannot read the PDF file {source.uri} ({str(error).rstrip('.')}). Save it again without a password."
        ) from None
    yield record


def _extract_text(document: pypdfium2.PdfDocument) -> Record:
    if len(document) > _MAX_PAGES:
        return InvalidRecord(f"the PDF file has more than {_MAX_PAGES:,} pages")
    page_texts, size = [], 0
    for page in document:
        with closing(page), closing(page.get_textpage()) as text_page:
            page_texts.append(text_page.get_text_range().replace("\r\n", "\n").translate(_HYPHEN_MARKERS))
        size += count_bytes(page_texts[-1])
        if size > MAX_ROW_BYTES:
            return InvalidRecord(TOO_LARGE)
    text = "\n".join(page_texts)
    return {"text": text} if text.strip() else InvalidRecord("the PDF file has no text layer; apply OCR first")
