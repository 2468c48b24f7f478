"""Dispatch to the reader that a file's extension or magic bytes select."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pkgutil import resolve_name

from tda.extras import require_modules
from tda.io.listing.skip_rules import SkippedMembers
from tda.io.readers.formats import FORMATS, UNSUPPORTED_FORMATS, FileFormat, match_magic, parse_file_name
from tda.io.readers.records import Record, SourceError, UnsupportedFormat
from tda.io.readers.source import InputSource, ReadOptions
from tda.io.storage import StoredFile, get_storage

_PROGRESS_ROWS = 16


class RecordReader:
    """Reads one stored file. `keys`, `columns` and `is_unterminated` describe the latest record.

    `keys[0]` is the text key. `columns` stays empty for JSON, which declares none.
    """

    def __init__(self, file: StoredFile, options: ReadOptions) -> None:
        self.file = file
        self.keys = options.keys
        self.columns: list[str] = []
        self.fraction_read = 0.0
        self.is_unterminated = False
        self.skipped_members = SkippedMembers()
        self._options = options

    def iter_records(self) -> Generator[Record]:
        with open_source(self.file, self._options) as source:
            source.skipped_members = self.skipped_members
            for index, record in enumerate(read_records(source)):
                if index % _PROGRESS_ROWS == 0:
                    self.fraction_read = source.fraction_read
                self.keys, self.columns, self.is_unterminated = source.keys, source.columns, source.is_unterminated
                yield record
        self.fraction_read = 1.0


@contextmanager
def open_source(file: StoredFile, options: ReadOptions) -> Iterator[InputSource]:
    with (
        get_storage(file.uri, options.endpoint).open(file) as stream,
        closing(InputSource(file, stream, options)) as source,
    ):
        yield source


def read_records(source: InputSource) -> Iterator[Record]:
    """Yield the records of a file or an archive member, with the values that its path supplies."""
    return map(source.add_defaults, parse_records(source))


def parse_records(source: InputSource) -> Iterator[Record]:
    """Yield the records as the file stores them."""
    return resolve_name(f"tda.io.readers.{select_format(source).read}")(source)


def select_format(source: InputSource) -> FileFormat:
    """Determine the format of `source` once, and set its keys accordingly."""
    if source.format is None:
        source.format = get_format_by_name(source.uri) or _detect_format(source)
        if source.is_empty and (source.name.compressed or not source.format.may_be_empty):
            raise SourceError(f"{source.uri} has 0 bytes, which is invalid in its format. Fetch or write it again.")
        if source.format.has_single_text:
            source.keys, source.columns = ("text", *source.keys[1:]), ["text"]
    return source.format


def get_format_by_name(uri: str) -> FileFormat | None:
    """Return the format that the extension states. Raise if it is unsupported or its extra is not installed."""
    name = parse_file_name(uri)
    if name.extension in UNSUPPORTED_FORMATS:
        raise UnsupportedFormat(
            f"{uri} is a .{name.extension} file, which tda does not read. {UNSUPPORTED_FORMATS[name.extension]}, "
            f"or skip it with --exclude '*.{name.extension}'."
        )
    return _require_modules(FORMATS[name.format], uri) if name.format else None


def match_source_magic(source: InputSource) -> FileFormat | None:
    """Return the format that the first bytes of `source` match, as they are or after decoding."""
    head = source.content.peek()[:1024]
    file_format = match_magic(head) or match_magic(source.decode_bytes(head).encode(errors="replace"))
    # With --lines, a first line of HTML is one document among several.
    return None if source.options.lines and file_format is FORMATS["html"] else file_format


def _detect_format(source: InputSource) -> FileFormat:
    if file_format := match_source_magic(source):
        return _require_modules(file_format, source.uri)
    if source.options.lines:
        return FORMATS["text"]
    raise UnsupportedFormat(
        f"cannot detect the format of {source.uri}. Add the extension .jsonl, .csv, .tsv or .txt, "
        "pass --lines if it has one document per line, or skip it with --exclude."
    )


def _require_modules(file_format: FileFormat, uri: str) -> FileFormat:
    require_modules(f"reading {uri}", *file_format.modules)
    return file_format
