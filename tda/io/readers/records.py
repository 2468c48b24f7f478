"""The record type that readers yield, and the lookup of values by key.

A record is a JSON-like dictionary or an `InvalidRecord`. A number is stored as the bytes of its original text, so
`1.50` and 20-digit IDs are preserved exactly.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import orjson

from tda.errors import TdaError

MAX_ROW_BYTES = 64 * 2**20
TOO_LARGE = f"the row is larger than {MAX_ROW_BYTES >> 20} MB"
MAX_DOCUMENT_BYTES = 256 * 2**20  # of a PDF or DOCX file
NOT_UTF8 = "the row is not UTF-8"
ABSENT: Any = object()

_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_DISPLAYED_NAMES = 30
# The minus sign of a negative index is not a separator.
_SEPARATORS = re.compile(r"(?!(?<![^.])-\d)[\s_\ufeff-]")
_LIST_INDEX = re.compile(r"(0|-?[1-9][0-9]{0,17})(?:\.(.+))?", re.DOTALL)
_LIST_ADVICE = (
    " A 0 reads only a list's first item. Name a list of chat messages itself to read the assistant's turns, "
    "and pass --records-key if a list's items are the rows."
)


class InvalidRecord(NamedTuple):
    """An invalid row. `record` has the fields that could still be parsed, such as its ID."""

    reason: str
    record: dict[str, Any] | None = None


Record = dict[str, Any] | InvalidRecord


class SourceError(TdaError):
    """A file could not be read to its end."""


class UnsupportedFormat(SourceError):
    """No reader exists for a file's format."""


class MissingColumn(SourceError):
    """A file has no text column. `columns` are the ones it has."""

    columns: tuple[str, ...] = ()

    @classmethod
    def from_columns(cls, key: str, uri: str, columns: Iterable[str]) -> MissingColumn:
        columns = tuple(columns)
        error = cls(describe_missing_column(key, uri, columns, "--text-key"))
        error.columns = columns
        return error


def describe_missing_column(key: str, location: str, columns: Sequence[str], option: str) -> str:
    """Return the error message for a missing `key`, with the available `columns` and the `option` that sets it."""
    displayed_names = [as_text(name[:60]) or "" for name in columns[:_MAX_DISPLAYED_NAMES]]
    names = ", ".join(name if name.isprintable() else repr(name) for name in displayed_names) or "none"
    suffix = f" and {len(columns) - len(displayed_names)} more" if len(columns) > len(displayed_names) else ""
    list_advice = _LIST_ADVICE if any(".0." in name for name in displayed_names) else ""
    return f'no column "{key}" in {location}; it has: {names}{suffix}. Pass {option} with one of these.{list_advice}'


def describe_undecodable(encoding_name: str) -> str:
    return f"the row is not {encoding_name.upper()}"


def normalize_name(name: str) -> str:
    """Normalize `name`, so that `Full Text`, `full_text` and `fullText` are equal."""
    return _SEPARATORS.sub("", name).casefold()


def match_key(names: Sequence[str], key: str) -> tuple[str, str] | None:
    """Split the dotted `key` into the column of `names` that it starts with and the remaining path, or return None."""
    head, rest = key, ""
    while head:
        if head in names:
            return head, rest
        normalized = normalize_name(head)
        for name in names:
            if normalize_name(name) == normalized:
                return name, rest
        head = head.rpartition(".")[0]
        rest = key[len(head) + 1 :]
    return None


@lru_cache(maxsize=256)
def _match_keys(names: tuple[str, ...], keys: tuple[str, ...]) -> list[tuple[str, str] | None]:
    return [match_key(names, key) for key in keys]


def get_values(record: dict[str, Any], keys: tuple[str, ...]) -> list[Any]:
    """Return the value of each of `keys` in `record`, or ABSENT where it is missing."""
    return [
        ABSENT if match is None else _get_nested_value(record[match[0]], match[1]) if match[1] else record[match[0]]
        for match in _match_keys(tuple(record), keys)
    ]


def _get_nested_value(value: Any, key: str) -> Any:
    if isinstance(value, list) and (match := _LIST_INDEX.fullmatch(key)):
        index, rest = int(match[1]), match[2]
        if not -len(value) <= index < len(value):
            return ABSENT
        return _get_nested_value(value[index], rest) if rest else value[index]
    return get_values(value, (key,))[0] if isinstance(value, dict) else ABSENT


def iter_key_names(record: dict[str, Any], depth: int = 3) -> Iterator[str]:
    """Yield the dotted keys of `record`, through at most `depth` levels of nesting."""
    for name, value in record.items():
        if value and depth and isinstance(value, dict):
            yield from (f"{name}.{inner}" for inner in iter_key_names(value, depth - 1))
        elif value and depth and isinstance(value, list) and isinstance(value[0], dict):
            yield from (f"{name}.0.{inner}" for inner in iter_key_names(value[0], depth - 1))
        else:
            yield name


def is_unicode(text: str) -> bool:
    """Return False if `text` has a lone surrogate, which is also how undecodable bytes are represented."""
    try:
        return text.isascii() or bool(text.encode("utf-16"))  # several times as fast as UTF-8
    except UnicodeEncodeError:
        return False


def count_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def as_text(value: Any) -> str | None:
    """Convert a record value to valid Unicode text, or None. Lists and dictionaries become JSON."""
    if isinstance(value, str):
        return value if is_unicode(value) else _SURROGATE.sub("\ufffd", value)
    if value is None or value is ABSENT:
        return None
    if isinstance(value, bytes):
        return value.decode()
    return orjson.dumps(_as_json(value)).decode()


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {as_text(name): _as_json(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if isinstance(value, bytes):
        return orjson.Fragment(value)
    return as_text(value) if isinstance(value, str) else value
