"""WARC files: crawled pages as HTTP responses, or as plain text in Common Crawl's WET files."""

import re
from collections.abc import Iterator
from io import BytesIO
from typing import Any, NamedTuple

import webencodings
from urllib3 import HTTPResponse
from urllib3.exceptions import DecodeError
from warcio.archiveiterator import WARCIterator
from warcio.bufferedreaders import ChunkedDataReader
from warcio.exceptions import ArchiveLoadFailed
from warcio.recordloader import ArcWarcRecord
from warcio.statusandheaders import StatusAndHeadersParser

from tda.io.readers.documents.html import HTML_TOO_LARGE, MAX_HTML_BYTES, extract_main_content, get_declared_encoding
from tda.io.readers.documents.navigation import remove_navigation
from tda.io.readers.encodings import get_encoding_name
from tda.io.readers.records import (
    MAX_ROW_BYTES,
    NOT_UTF8,
    TOO_LARGE,
    InvalidRecord,
    Record,
    SourceError,
    UnsupportedFormat,
    describe_undecodable,
    is_unicode,
)
from tda.io.readers.source import InputSource

_SHORT_NAMES = {
    "id": "WARC-Record-ID",
    "url": "WARC-Target-URI",
    "date": "WARC-Date",
    "language": "WARC-Identified-Content-Language",
}
_HTML_TYPES = ("text/html", "application/xhtml+xml", "")
_CHARSET = re.compile(r"""charset\s*=\s*["']?([\w:.-]+)""", re.IGNORECASE)
_HTTP_PARSER = StatusAndHeadersParser([], verify=False)


class WarcPage(NamedTuple):
    """`record` has the text to score. `fields` has the headers and the text for a copy: in WET, the complete text."""

    record: Record
    fields: dict[str, Any]


def read_warc(source: InputSource) -> Iterator[Record]:
    return (page.record for page in read_pages(source))


def read_pages(source: InputSource) -> Iterator[WarcPage]:
    """Yield each response, resource and conversion record. Requests and metadata are not rows."""
    has_pages = has_metadata = False
    try:
        records = WARCIterator(source.content, no_record_parse=True)
        for record in records:
            if not record.rec_headers.get_header("Content-Length", "").isdigit():
                raise _build_corruption_error(source)
            page = _parse_page(record, source)
            # warcio accepts a record that ends early, and only warns about one that exceeds its length.
            records.read_to_end()
            if record.raw_stream.limit or records.err_count:
                raise _build_corruption_error(source)
            has_metadata |= record.rec_type == "metadata"
            if page:
                has_pages = True
                yield page
    except ArchiveLoadFailed:
        raise _build_corruption_error(source) from None
    source.require_complete()
    if has_metadata and not has_pages:
        raise UnsupportedFormat(f"{source.uri} has WARC metadata and no pages. Use the crawl's WARC or WET files.")


def _parse_page(record: ArcWarcRecord, source: InputSource) -> WarcPage | None:
    headers = record.rec_headers
    fields = {name: headers.get_header(header) for name, header in _SHORT_NAMES.items()} | dict(headers.headers)
    if record.rec_type == "conversion":
        return _parse_conversion(record, fields, source.options.reader_version)
    # Crawlers store their DNS lookups and logs as responses and resources too.
    if record.rec_type not in ("response", "resource") or (fields["url"] or "").startswith(("dns:", "metadata:")):
        return None
    result = _parse_payload(record, (fields["url"] or "").lower().startswith("http"), source.options.encoding)
    if isinstance(result, InvalidRecord):
        return WarcPage(InvalidRecord(result.reason, fields), fields)
    return WarcPage(fields | result, fields | result)


def _parse_conversion(record: ArcWarcRecord, fields: dict[str, Any], reader_version: int) -> WarcPage:
    if record.length > MAX_ROW_BYTES:
        return WarcPage(InvalidRecord(TOO_LARGE, fields), fields)
    content = record.raw_stream.read()
    text = fields["text"] = content.decode(errors="surrogateescape")
    if not is_unicode(text):
        return WarcPage(InvalidRecord(NOT_UTF8, fields), fields | {"text": content.decode(errors="replace")})
    return WarcPage(fields | {"text": remove_navigation(text)} if reader_version >= 2 else fields, fields)


def _parse_payload(record: ArcWarcRecord, is_http: bool, default_encoding: str) -> Record:
    content_type = record.content_type or ""
    if record.rec_type == "response" and is_http:
        try:
            record.http_headers = _HTTP_PARSER.parse(record.raw_stream)
        except EOFError:
            return InvalidRecord("the HTTP response is empty")
        if not (status := record.http_headers.get_statuscode()).startswith("2"):
            return InvalidRecord(f"the HTTP status is {status[:20]}")
        content_type = record.http_headers.get_header("Content-Type", "")
    media_type = content_type.partition(";")[0].strip().lower()
    if media_type not in (*_HTML_TYPES, "text/plain"):
        return InvalidRecord(f"the content type is {media_type[:100]}")
    if record.length > MAX_HTML_BYTES or len(content := _read_body(record)) > MAX_HTML_BYTES:
        return InvalidRecord(HTML_TOO_LARGE)
    charset = _CHARSET.search(content_type)
    encoding = (charset and get_encoding_name(charset[1])) or get_declared_encoding(content) or default_encoding
    try:
        # Without final=True, a character that the crawler's size limit cut in half is dropped.
        text = webencodings.IncrementalDecoder(encoding, "strict").decode(content)
    except UnicodeDecodeError:
        return InvalidRecord(describe_undecodable(encoding))
    return extract_main_content(text) if media_type in _HTML_TYPES else {"text": text}


def _read_body(record: ArcWarcRecord) -> bytes:
    """Return at most one byte over the limit. urllib3 bounds the decompressed size, and warcio does not."""
    if not record.http_headers:
        return record.raw_stream.read()
    get_header = record.http_headers.get_header
    is_chunked = get_header("Transfer-Encoding", "").lower() == "chunked"
    stream = BytesIO(record.raw_stream.read())
    body = ChunkedDataReader(stream).read() if is_chunked else stream.getvalue()
    headers = {"Content-Encoding": get_header("Content-Encoding", "")}
    try:
        return HTTPResponse(BytesIO(body), headers, preload_content=False).read(MAX_HTML_BYTES + 1, decode_content=True)
    except DecodeError:  # some crawlers store the decoded body and keep the header
        return body


def _build_corruption_error(source: InputSource) -> SourceError:
    source.require_complete()
    return SourceError(f"{source.uri} has a WARC record that is truncated or corrupt. Fetch it again.")
