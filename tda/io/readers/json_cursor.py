"""Incremental parsing of JSON text, a value at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tda.io.readers.records import MAX_ROW_BYTES, TOO_LARGE, SourceError, count_bytes
from tda.io.readers.source import InputSource

# Faster parsers reject lone surrogates and NaN, and do not preserve the original text of numbers.
DECODER = json.JSONDecoder(parse_int=str.encode, parse_float=str.encode, parse_constant=lambda _: None, strict=False)
WHITESPACE = " \t\r\n\ufeff"
_NON_WHITESPACE = re.compile(f"[^{WHITESPACE}]")
_READ_AHEAD_BYTES = 1 << 16


class JsonCursor:
    """A position in a stream of JSON text, with only the current value in memory."""

    def __init__(self, source: InputSource, chunks: Iterator[str]) -> None:
        self._source = source
        self._chunks = chunks
        self._text = ""
        self._position = 0
        self.row_count = 0

    def find_next_character(self) -> str:
        """Skip whitespace and return the next character without consuming it, or "" at the end."""
        while not (match := _NON_WHITESPACE.search(self._text, self._position)):
            self._position = len(self._text)
            if not self._read_more():
                return ""
        self._position = match.start()
        return match[0]

    def skip_character(self) -> None:
        self._position += 1

    def read_value(self) -> tuple[Any, str]:
        """Return the next value and its text."""
        self.find_next_character()
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._position)
            except (ValueError, RecursionError) as error:
                if not self._read_more_if_incomplete(error):
                    raise self.build_syntax_error(describe_json_error(error)) from None
                continue
            # A number near the end of the buffer may continue in the next chunk.
            if isinstance(value, bytes) and len(self._text) - end < 3 and self._read_more():
                continue
            raw_text, self._position = self._text[self._position : end], end
            return value, raw_text

    def _read_more_if_incomplete(self, error: Exception) -> bool:
        """Read more text if `error` may only mean that the value is incomplete. Return whether any was read."""
        if not isinstance(error, json.JSONDecodeError):
            return False
        if len(self._text) - error.pos > 16 and not error.msg.startswith("Unterminated string"):
            return False
        if count_bytes(self._text[self._position :]) > MAX_ROW_BYTES:
            raise SourceError(
                f"{self._source.uri}, row {self.row_count}: {TOO_LARGE}. Write the file as JSON Lines, or pass "
                "--records-key if the rows are a list in one object."
            )
        return self._read_more()

    def _read_more(self) -> bool:
        parts = [self._text[self._position :]]
        remaining_bytes = max(min(len(parts[0]), MAX_ROW_BYTES // 4), _READ_AHEAD_BYTES)
        for chunk in self._chunks:
            parts.append(chunk)
            remaining_bytes -= count_bytes(chunk)
            if remaining_bytes <= 0:
                break
        if len(parts) > 1:
            self._text, self._position = "".join(parts), 0
        return len(parts) > 1

    def build_syntax_error(self, cause: str) -> SourceError:
        self._source.require_complete()
        return SourceError(
            f"{self._source.uri} is truncated or corrupt at row {self.row_count} ({cause}). Repair it, "
            "or write it as JSON Lines, where an invalid row does not affect the others."
        )


def describe_json_error(error: Exception) -> str:
    cause = error.msg.removesuffix(" at").removesuffix(" starting") if isinstance(error, json.JSONDecodeError) else None
    return f"broken JSON: {cause or 'nested too deeply'}"
