"""Read text files as one document per file or one per line."""

from collections.abc import Iterator

from tda.io.readers.records import MAX_ROW_BYTES, TOO_LARGE, InvalidRecord, Record, count_bytes, is_unicode
from tda.io.readers.source import InputSource


def read_text(source: InputSource) -> Iterator[Record]:
    if source.options.part:
        source.select_part_lines()
    yield from _read_lines(source) if source.options.lines else _read_document(source)
    source.require_decodable()


def _read_document(source: InputSource) -> Iterator[Record]:
    parts, size = [], 0
    for chunk in source.iter_chunks():
        parts.append(chunk)
        size += count_bytes(chunk)
        if size > MAX_ROW_BYTES:
            yield InvalidRecord(f"{TOO_LARGE}; pass --lines if the file has a document a line")
            return
    source.require_complete()
    yield _build_record(source, "".join(parts))


def _read_lines(source: InputSource) -> Iterator[Record]:
    for line in source.iter_lines():
        if line is None:
            yield InvalidRecord(TOO_LARGE)
        elif line.isspace():
            source.raw_sink.write_skipped_text((line,))
        else:
            source.raw_sink.row = (line,)
            yield _build_record(source, line.rstrip("\r\n"))


def _build_record(source: InputSource, text: str) -> Record:
    return {"text": text} if is_unicode(text) else source.report_undecodable()
