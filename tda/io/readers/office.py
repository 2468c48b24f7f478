"""The zip container that DOCX and XLSX files share."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from tda.errors import TdaError
from tda.io.readers.records import SourceError
from tda.io.readers.source import InputSource

# The libraries raise whatever their zip and XML parsers raise. XML errors are subclasses of SyntaxError.
_PARSER_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, SyntaxError, TypeError, ValueError, OSError)


@contextmanager
def convert_parser_errors(source: InputSource) -> Iterator[None]:
    """Raise a SourceError that names the file for any parser error in the block."""
    try:
        yield
    except TdaError:
        raise
    except _PARSER_ERRORS as error:
        raise SourceError(
            f"{source.uri} is not a valid .{source.name.extension} file ({error}). Save it again without a password."
        ) from None


def open_package(source: InputSource, max_bytes: int) -> IO[bytes]:
    """Return the file as a seekable stream, unless its parts exceed `max_bytes` when decompressed."""
    stream = source.make_seekable(max_bytes)
    with zipfile.ZipFile(stream) as package:
        source.require_size(sum(part.file_size for part in package.infolist()), max_bytes)
    return stream
