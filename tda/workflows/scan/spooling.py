"""Copy a stream to a temporary file whose name gives its format, so that the file readers can read it."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from tda.errors import TdaError, UsageError
from tda.io.readers.any_format import match_source_magic, open_source
from tda.io.readers.json_records import find_records_key
from tda.io.readers.records import MissingColumn
from tda.io.readers.source import InputSource
from tda.io.rows import ReadSettings
from tda.io.storage import StoredFile, get_storage, resolve_uri

STANDARD_INPUT = "standard input"
_BLOCK_BYTES = 1 << 20
# Stricter than the registry's pattern, since a piped text can start with a brace.
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*("|\}\s*$)', re.MULTILINE)
_DELIMITER = re.compile(r"[,;\t|]")


@contextmanager
def spool_stream(
    stream: IO[bytes], settings: ReadSettings, *, allow_document: bool, max_bytes: int | None = None
) -> Iterator[StoredFile]:
    """Yield a temporary copy of `stream`. Errors within the block name standard input instead of the copy.

    With `allow_document`, a stream in no known format is one text document. Otherwise it needs `settings.lines`.
    """
    with tempfile.TemporaryDirectory(prefix="tda-stdin-") as directory:
        uri = resolve_uri(Path(directory, "stdin"))
        _copy_stream(stream, Path(uri), max_bytes)
        storage = get_storage(uri)
        try:
            with open_source(storage.stat(uri), settings.build_options(None)) as source:
                extension = _detect_extension(source)
            if extension == "txt" and not (source.is_empty or allow_document or settings.lines):
                raise UsageError(
                    f"{STANDARD_INPUT} matches no known format, and is not CSV or TSV with a column "
                    f'"{settings.text_key}" in its first line. Pass --text-key or --encoding, '
                    "or --lines if each line is a document."
                )
            uri = str(Path(uri).rename(".".join(filter(None, (uri, extension, source.compression)))))
            yield storage.stat(uri)
        except TdaError as error:
            error.args = (str(error).replace(uri, STANDARD_INPUT),)
            raise


def _copy_stream(stream: IO[bytes], path: Path, max_bytes: int | None) -> None:
    with path.open("wb") as file:
        while block := stream.read(_BLOCK_BYTES):
            file.write(block)
            if max_bytes is not None and file.tell() > max_bytes:
                raise UsageError(
                    f"{STANDARD_INPUT} is larger than {max_bytes >> 20} MB. For many documents, use `tda scan -`."
                )


def _detect_extension(source: InputSource) -> str:
    if (file_format := match_source_magic(source)) and file_format.name != "json":
        return file_format.extensions[0]
    start = "".join(source.head)
    if match := _JSON_START.match(start):
        return "json" if match[1] or _has_wrapped_records(source) else "jsonl"
    first_line = start.lstrip("\r\n").partition("\n")[0].partition("\r")[0]
    columns = {name.strip('"').casefold() for name in _DELIMITER.split(first_line)}
    if source.options.lines or source.keys[0].casefold() not in columns:
        return "txt"
    return "tsv" if "\t" in first_line else "csv"


def _has_wrapped_records(source: InputSource) -> bool:
    """Return whether the records need the extension `.json`, under which the reader searches for their key."""
    try:
        return not source.options.records_key and find_records_key(source) is not None
    except MissingColumn:  # several keys qualify, which the reader reports
        return True
