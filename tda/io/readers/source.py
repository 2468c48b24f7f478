"""An open input file, as decompressed bytes or as lines of text."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from io import SEEK_END, BufferedRandom, BufferedReader, RawIOBase, StringIO, TextIOWrapper
from itertools import chain
from typing import Any, Literal

import webencodings

from tda.io.listing.skip_rules import SkippedMembers
from tda.io.partitions import parse_partitions
from tda.io.readers.compression import DecompressedStream, detect_compression
from tda.io.readers.formats import READER_VERSION, FileFormat, parse_file_name
from tda.io.readers.records import (
    MAX_ROW_BYTES,
    InvalidRecord,
    Record,
    SourceError,
    count_bytes,
    describe_undecodable,
    match_key,
    normalize_name,
)
from tda.io.storage import StoredFile
from tda.io.writing import convert_temporary_file_errors

LINE_ENDS = ("\n", "\r")
_CHUNK_CHARACTERS = 1 << 20
_HEAD_CHARACTERS = 1 << 18
_HEAD_LINES = 100
_MAX_SPOOL_BYTES = 8 << 30
_BLOCK_BYTES = 1 << 20
# Excel can write 1,048,576 empty rows.
_MAX_BLANK_LINES = 1_100_000
_BLANK_LINES_PER_LINE = 10
_BLANK_LINE = re.compile(r'[\s,;|"\ufeff]*')
_ALTERNATING_NULS = re.compile(r"[^\0]\0[^\0]\0|\0[^\0]\0[^\0]")
# With these, `.gzip` in a name such as df.parquet.gzip states the codec of the pages.
_INTERNALLY_COMPRESSED = (b"PAR1", b"ARROW1")


@dataclass(frozen=True)
class ReadOptions:
    """The settings that format readers need. `keys` starts with the text key and the ID key.

    `part` is the start and stop from a `PartLayout`, and a stop of None is the end of the file.
    """

    keys: tuple[str, ...] = ("text",)
    lines: bool = False
    encoding: str = "utf-8"
    records_key: str | None = None
    labelled: bool = False
    reader_version: int = READER_VERSION
    endpoint: str | None = None
    part: tuple[int, int | None] | None = None


class RawTextSink:
    """Receives the raw text of a file, for a caller that copies it. A reader sets `row` before it yields that row.

    With the `layout` "lines", a row includes its line ending. With "array" (a JSON array), "values" (concatenated JSON
    values) and "nested" (an array inside an object) it has no delimiter. With "nested", the rest of the object is
    header text.
    """

    row: Sequence[str] = ()
    layout: Literal["lines", "array", "values", "nested"] = "lines"

    def write_header(self, parts: Sequence[str]) -> None:
        """Receive text that is required to parse the following rows."""

    def write_skipped_text(self, parts: Sequence[str]) -> None:
        """Receive blank lines, or parts of a line that exceeds the size limit."""


class _LimitedStream(RawIOBase):
    """The next `size` bytes of `stream`."""

    def __init__(self, stream: BufferedReader, size: int) -> None:
        self._stream, self._remaining_size = stream, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(memoryview(buffer)[: self._remaining_size])
        self._remaining_size -= count
        return count


class InputSource:
    """An open input file. A reader uses either `content`, or `head` and one pass of `iter_chunks` or `iter_lines`.

    A reader that knows the file's columns sets `columns`, and one that seeks updates `progress`. It sets
    `is_unterminated` before a last record that may be truncated, because its line has no line ending.
    """

    def __init__(
        self, file: StoredFile, stream: BufferedReader, options: ReadOptions | None = None, archive_depth: int = 0
    ) -> None:
        self.file = file
        self.options = options or ReadOptions()
        self.archive_depth = archive_depth
        self.raw_sink = RawTextSink()
        self.uri = file.uri
        self.name = parse_file_name(file.uri)
        self.format: FileFormat | None = None
        self.keys = self.options.keys
        self.columns: list[str] = []
        self.progress: float | None = None
        self.is_unterminated = False
        self.skipped_members = SkippedMembers()
        self._defaults: dict[str, str | None] = {}
        self._text_error: SourceError | None = None
        self._undecodable_count = 0
        self._is_at_file_start = True
        self._stream = stream
        head = stream.peek()[:16]
        self.is_empty = not head
        self.compression = detect_compression(head)
        if head and self.name.compressed and not (self.compression or head.startswith(_INTERNALLY_COMPRESSED)):
            raise SourceError(f"{self.uri} is not compressed, despite its extension. Fetch it again, or rename it.")
        self._decompressed = DecompressedStream(stream, self.compression) if self.compression else None
        self.content: BufferedReader | BufferedRandom = (
            BufferedReader(self._decompressed, 1 << 16) if self._decompressed else stream
        )
        # A byte-order mark overrides the option.
        self.encoding = webencodings.decode(self.content.peek()[:3], self.options.encoding)[1]
        for name, value in parse_partitions(file.uri).items():
            self._defaults |= dict.fromkeys(self._match_keys(name), value)

    @property
    def fraction_read(self) -> float:
        return min(self._stream.tell() / max(self.file.size, 1), 1) if self.progress is None else self.progress

    def close(self) -> None:
        self.content.close()

    def select_part_lines(self) -> None:
        """Restrict the text to the lines that start within the byte range `options.part`. Call it before reading."""
        assert self.options.part is not None
        start, stop = self.options.part
        self._is_at_file_start = start == 0
        stop_offset = None if stop is None else self._seek_line_start(stop)
        start_offset = self._seek_line_start(start)
        if stop_offset is not None:
            self.content = BufferedReader(_LimitedStream(self._stream, stop_offset - start_offset), 1 << 16)

    def _seek_line_start(self, offset: int) -> int:
        """Move to the first line that starts at `offset` or later, and return its position."""
        self._stream.seek(max(offset - 1, 0))
        while offset and (block := self._stream.readline(_BLOCK_BYTES)) and not block.endswith(b"\n"):
            pass
        return self._stream.tell()

    def set_default(self, name: str, value: str | None) -> None:
        """Give records that lack the column `name` this value, unless a partition directory supplies one."""
        if value is not None:
            self._defaults = dict.fromkeys(self._match_keys(name), value) | self._defaults

    def _match_keys(self, name: str) -> list[str]:
        return [key for key in self.keys[1:] if normalize_name(key) == normalize_name(name)]

    def add_defaults(self, record: Record) -> Record:
        if not self._defaults:
            return record
        if isinstance(record, InvalidRecord):
            # An invalid row of an archive must still identify its member.
            return (
                InvalidRecord(record.reason, self._merge_defaults(record.record or {}))
                if self.archive_depth
                else record
            )
        return self._merge_defaults(record)

    def _merge_defaults(self, record: dict[str, Any]) -> dict[str, Any]:
        names = list(record)
        return record | {key: value for key, value in self._defaults.items() if not match_key(names, key)}

    def require_complete(self) -> None:
        """Raise SourceError if the content ended early because of an error. Call this at the end of the content."""
        if self._decompressed and self._decompressed.error_reason:
            raise SourceError(
                f"{self.uri} is {self._decompressed.error_reason}. Fetch it again, or run again once it is "
                "fully written."
            )
        if self._text_error:
            raise self._text_error

    def require_size(self, size: int, max_bytes: int) -> None:
        if size > max_bytes:
            raise SourceError(
                f"{self.uri} is larger than {max_bytes >> 20:,} MB when decompressed, which is the limit for this "
                "file type. Split it into smaller files."
            )

    def read_all(self, max_bytes: int) -> bytes:
        """Return the content, or raise if it exceeds `max_bytes`."""
        stream = self.make_seekable(max_bytes)
        self.require_size(stream.seek(0, SEEK_END), max_bytes)
        stream.seek(0)
        return stream.read()

    def make_seekable(self, max_bytes: int = _MAX_SPOOL_BYTES) -> BufferedReader | BufferedRandom:
        """Return `content`. If that is compressed or in an archive, first replace it by a temporary file."""
        if not self.content.seekable():
            content = self.content
            with convert_temporary_file_errors(self.uri), content:
                self.content = tempfile.TemporaryFile()  # noqa: SIM115 (closed by close)
                while block := content.read(_BLOCK_BYTES):
                    self.require_size(self.content.tell() + len(block), max_bytes)
                    self.content.write(block)
                self.content.seek(0)
            self.require_complete()
        return self.content

    def decode_bytes(self, data: bytes) -> str:
        return self.encoding.codec_info.decode(data, "replace")[0]

    def report_undecodable(self, record: dict[str, Any] | None = None) -> InvalidRecord:
        """Return an invalid record, and count it for `require_decodable`."""
        self._undecodable_count += 1
        return InvalidRecord(describe_undecodable(self.encoding.name), record)

    def require_decodable(self) -> None:
        if count := self._undecodable_count:
            rows = "1 row" if count == 1 else f"{count:,} rows"
            raise SourceError(self.describe_encoding_error(f"is not {self.encoding.name.upper()} in {rows}"))

    def describe_encoding_error(self, cause: str, suggestion: str = "cp1252") -> str:
        return (
            f"{self.uri} {cause}. Pass the file's encoding, such as --encoding {suggestion}, with a new --out, "
            "or save the file as UTF-8."
        )

    @cached_property
    def _text(self) -> TextIOWrapper:
        return TextIOWrapper(self.content, self.encoding.codec_info.name, errors="surrogateescape", newline="\n")

    @cached_property
    def _chunks(self) -> Iterator[str]:
        return self._decode_chunks()

    def _split_text(self) -> Iterator[str]:
        """Yield lines in chunks of at most `_CHUNK_CHARACTERS`. This is twice as fast as universal newlines mode."""
        rest = ""
        while chunk := rest + self._text.readline(_CHUNK_CHARACTERS - len(rest)):
            rest = ""
            if "\r" in chunk.removesuffix("\r\n"):
                *lines, chunk = StringIO(chunk, newline="")
                yield from lines
                if lines and not chunk.endswith("\n"):
                    rest = chunk
                    continue
            yield chunk

    def _decode_chunks(self) -> Iterator[str]:
        """Yield text chunks. At an error, stop and store it for `require_complete` to raise."""
        chunks = self._split_text()
        blank_line_budget, is_blank = _MAX_BLANK_LINES, _BLANK_LINE.fullmatch
        try:
            first = next(chunks, "")
            if self._is_at_file_start and first.startswith("\ufeff"):
                self.raw_sink.write_header(("\ufeff",))
                first = first[1:]
            for index, chunk in enumerate(filter(None, chain([first], chunks))):
                # UTF-16 without a byte-order mark is often valid UTF-8, so decoding alone does not reject it.
                if index < 3 and self._is_at_file_start and _ALTERNATING_NULS.search(chunk, 0, 64):
                    message = self.describe_encoding_error("has a NUL byte after each character", "utf-16le")
                    self._text_error = SourceError(message)
                    return
                blank_line_budget += -1 if is_blank(chunk) else _BLANK_LINES_PER_LINE
                if blank_line_budget < 0:
                    self._text_error = SourceError(
                        f"{self.uri} has too many blank lines: the limit is {_MAX_BLANK_LINES:,}, plus "
                        f"{_BLANK_LINES_PER_LINE} for each other line. Remove them."
                    )
                    return
                yield chunk
        except UnicodeError:  # surrogateescape cannot represent every invalid sequence of UTF-16
            self._text_error = SourceError(self.describe_encoding_error(f"is not {self.encoding.name.upper()}"))

    @cached_property
    def head(self) -> list[str]:
        """The first chunks, from which a reader detects the layout."""
        head, size = [], 0
        for chunk in self._chunks:
            head.append(chunk)
            size += len(chunk)
            if len(head) == _HEAD_LINES or size > _HEAD_CHARACTERS:
                break
        return head

    def iter_buffered_chunks(self) -> Iterator[str]:
        """Yield the chunks and append them to `head`, so that `iter_chunks` still starts at the beginning.

        The iteration stops once `MAX_ROW_BYTES` have been appended.
        """
        yield from self.head
        size = 0
        while size <= MAX_ROW_BYTES and (chunk := next(self._chunks, None)):
            self.head.append(chunk)
            size += count_bytes(chunk)
            yield chunk

    def iter_chunks(self) -> Iterator[str]:
        """Yield lines with their endings, a very long line in several chunks. Undecodable bytes become surrogates."""
        return chain(self.head, self._chunks)

    def iter_lines(self) -> Iterator[str | None]:
        """Yield lines with their endings, or None for one over the size limit. Omit a line truncated by an error."""
        parts: list[str] = []
        size = 0
        for chunk in self.iter_chunks():
            has_line_ending = chunk.endswith(LINE_ENDS)
            if has_line_ending and not size:
                yield chunk
                continue
            if size <= MAX_ROW_BYTES:
                size += count_bytes(chunk.rstrip("\r\n"))
                parts.append(chunk)
                if size > MAX_ROW_BYTES:
                    self.raw_sink.write_skipped_text(parts)
                    self.raw_sink.row = ()
                    parts.clear()
                    yield None
            else:
                self.raw_sink.write_skipped_text((chunk,))
            if has_line_ending:
                line, parts, size = "".join(parts), [], 0
                if line:
                    yield line
        self.require_complete()
        if parts:
            yield "".join(parts)
