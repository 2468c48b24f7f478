"""Read the text of `tda score` and `tda explain` from an argument, standard input or a file."""

import os
import re
import sys
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

from tda.cli.store_options import StoreArgs
from tda.errors import UsageError

if TYPE_CHECKING:
    from tda.io.rows import ReadSettings
    from tda.io.storage import StoredFile

_PATH_PATTERN = re.compile(r"s3://\S+|[\w./~-]+\.[a-z]{2,7}", re.ASCII)


@dataclass(frozen=True)
class SingleTextArgs(StoreArgs):
    text: str | None
    file: str | None
    text_key: str
    encoding: str | None
    records_key: str | None

    def build_read_settings(self) -> ReadSettings:
        from tda.io.rows import ReadSettings

        return ReadSettings(text_key=self.text_key, encoding=self.encoding, records_key=self.records_key)


def read_input_text(args: SingleTextArgs) -> str:
    """Return `args.text`, the document in `args.file`, or else the document on standard input."""
    from tda.io.readers.records import is_unicode

    text = args.text
    if args.file is not None:
        if text is not None:
            raise UsageError("pass TEXT or --file, not both.")
        return _read_file(args.file, args)
    if text is None or text == "-":
        return _read_standard_input(args, allow_terminal=text == "-")
    if os.path.isfile(text) or _PATH_PATTERN.fullmatch(text):  # noqa: PTH113 (Path raises on long names)
        raise UsageError(f"{text} is a file name, not a text. Pass it as --file.")
    if not is_unicode(text):
        raise UsageError("the text is not UTF-8. Convert it to UTF-8.")
    return text


def _read_standard_input(args: SingleTextArgs, allow_terminal: bool) -> str:
    from tda.io.readers.records import MAX_ROW_BYTES
    from tda.io.rows import SourceError
    from tda.workflows.scan.spooling import spool_stream

    if sys.stdin is None or (sys.stdin.isatty() and not allow_terminal):
        raise UsageError("no text was specified. Pass it in quotes, on standard input, or with --file.")
    settings = args.build_read_settings()
    try:
        with spool_stream(sys.stdin.buffer, settings, allow_document=True, max_bytes=MAX_ROW_BYTES) as file:
            return _read_single_document(file, args)
    except SourceError as error:
        raise UsageError(str(error)) from error


def _read_file(path: str, args: SingleTextArgs) -> str:
    from tda.io.readers.formats import parse_file_name
    from tda.io.rows import SourceError
    from tda.io.storage import NotFound, get_storage, resolve_uri

    uri = resolve_uri(path)
    try:
        return _read_single_document(get_storage(uri, args.endpoint).stat(uri), args)
    except (NotFound, SourceError) as error:
        if isinstance(error, NotFound) or parse_file_name(uri).format:
            raise UsageError(str(error)) from error
        # The reader's message suggests options that only `tda scan` has.
        raise UsageError(
            f"cannot detect the format of {uri}. Save its text as a .txt file, or pipe the text to standard input."
        ) from error


def _read_single_document(file: StoredFile, args: SingleTextArgs) -> str:
    from tda.io.rows import RowReader

    rows = list(islice(RowReader(file, args.build_read_settings(), args.endpoint), 2))
    if len(rows) > 1:
        raise UsageError(
            f"{file.uri} contains several documents. Score them with `tda scan`, and then explain one by its id."
        )
    if rows and rows[0].status == "invalid":
        raise UsageError(f"cannot read {file.uri}: {rows[0].reason}. Save it as UTF-8 text.")
    return "".join(row.text or "" for row in rows)
