"""Splitters that copy raw bytes: by row for text formats, and by file for documents."""

import shutil
from collections.abc import Sequence
from typing import IO

from tda.io.readers.any_format import parse_records
from tda.io.readers.source import InputSource, RawTextSink
from tda.io.splitters.any_format import RecordRouter


def split_text(source: InputSource, route: RecordRouter, streams: Sequence[IO[bytes]]) -> None:
    (split_lines if source.options.lines else split_document)(source, route, streams)


def split_document(source: InputSource, route: RecordRouter, streams: Sequence[IO[bytes]]) -> None:
    content = source.make_seekable()
    [record] = parse_records(source)
    content.seek(0)
    shutil.copyfileobj(content, streams[route(source, record)])


def split_lines(source: InputSource, route: RecordRouter, streams: Sequence[IO[bytes]]) -> None:
    copier = source.raw_sink = _RowCopier(streams, source.encoding.codec_info.name)
    for record in parse_records(source):
        copier.copy_row(route(source, record))
    copier.finish_streams()


class _RowCopier(RawTextSink):
    """Copies header text to both streams, and other text between rows to the first."""

    def __init__(self, streams: Sequence[IO[bytes]], codec_name: str) -> None:
        self._streams = streams
        self._codec_name = codec_name
        self._has_rows = [False, False]

    def write_header(self, parts: Sequence[str]) -> None:
        self._has_rows = [False, False]
        for target_index in (False, True):
            self._write(target_index, parts)

    def write_skipped_text(self, parts: Sequence[str]) -> None:
        self._write(False, parts)

    def copy_row(self, target_index: bool) -> None:
        if self.layout in ("array", "nested"):
            self._write(
                target_index, [",\n" if self._has_rows[target_index] else "[\n" if self.layout == "array" else "\n"]
            )
            self._has_rows[target_index] = True
        self._write(target_index, self.row)
        if self.layout == "values":
            self._write(target_index, ["\n"])

    def finish_streams(self) -> None:
        for target_index in (False, True) if self.layout == "array" else ():
            self._write(target_index, ["\n]\n" if self._has_rows[target_index] else "[]\n"])

    def _write(self, target_index: bool, parts: Sequence[str]) -> None:
        for part in parts:
            self._streams[target_index].write(part.encode(self._codec_name, "surrogateescape"))
