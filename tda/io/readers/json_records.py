"""Read JSON Lines, JSON arrays and concatenated objects. The layout is detected from the content."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import orjson

from tda.io.readers.json_cursor import DECODER, WHITESPACE, JsonCursor, describe_json_error
from tda.io.readers.records import (
    ABSENT,
    MAX_ROW_BYTES,
    TOO_LARGE,
    InvalidRecord,
    MissingColumn,
    Record,
    SourceError,
    count_bytes,
    describe_missing_column,
    describe_undecodable,
    get_values,
    is_unicode,
    match_key,
)
from tda.io.readers.source import LINE_ENDS, InputSource

_NEXT_VALUE = re.compile(f"[^,{WHITESPACE}]")
_ARRAY_OF_SCALARS = re.compile(r"\[\s*[^\s{\]]")
_TYPE_NAMES = {list: "an array", str: "a string", bytes: "a number", bool: "true or false", type(None): "null"}
_MAX_WRAPPER_DEPTH = 3
_MAX_ORJSON_CHARACTERS = 1 << 20  # orjson allocates about 12 times the size of its input


def read_json(source: InputSource) -> Iterator[Record]:
    if source.options.part:
        source.select_part_lines()
        return _read_lines(source)
    return _select_layout(source)(source)


def is_json_lines(source: InputSource) -> bool:
    """Return whether each line of `source` is parsed on its own."""
    return _select_layout(source) is _read_lines


def _select_layout(source: InputSource) -> Callable[[InputSource], Iterator[Record]]:
    lines = [line.rstrip() for line in source.head[:20] if line.strip(WHITESPACE)]
    starts_with_object = bool(lines) and lines[0].lstrip(WHITESPACE).startswith("{")
    records_key = source.options.records_key
    if starts_with_object and not records_key and source.name.extension in ("json", ""):
        records_key = find_records_key(source)
    if starts_with_object and records_key:
        return partial(_read_wrapped_records, records_key=records_key)
    if not lines or (source.name.extension != "json" and _ARRAY_OF_SCALARS.match(lines[0])):
        return _read_lines
    return _read_values if _is_multiline_json(lines) else _read_lines


def _is_multiline_json(lines: list[str]) -> bool:
    """Return whether a file that starts with `lines` is not JSON Lines, whose first line may be invalid."""
    first, second, third = [lines[0].lstrip(), *lines[1:3], "", ""][:3]
    if first == "[":
        return True
    if second.startswith("{") and second.endswith("}") and not third.lstrip().startswith(("]", ",")):
        return False
    try:
        rest = first[DECODER.raw_decode(first)[1] :].lstrip()
    except ValueError, RecursionError:
        return first.startswith("[") or (first.startswith("{") and second.lstrip().startswith('"'))
    return not second and (first.startswith("[") or rest.startswith("{"))


def _read_lines(source: InputSource) -> Iterator[Record]:
    raw_sink, has_only_strings = source.raw_sink, True
    for line in source.iter_lines():
        if line is None:
            yield InvalidRecord(TOO_LARGE)
            continue
        raw_sink.row = (line,)
        line = line.strip(WHITESPACE)
        if not line or line.isspace():
            raw_sink.write_skipped_text(raw_sink.row)
            continue
        if has_only_strings and len(line) <= _MAX_ORJSON_CHARACTERS:
            if record := _parse_string_record(line):
                yield record
                continue
            has_only_strings = False  # later lines are probably similar, and would be parsed twice
        try:
            value, end = DECODER.raw_decode(line)
        except (ValueError, RecursionError) as error:
            source.is_unterminated = line.startswith("{") and not raw_sink.row[0].endswith(LINE_ENDS)
            yield InvalidRecord(
                describe_json_error(error) if is_unicode(line) else describe_undecodable(source.encoding.name)
            )
        else:
            if end == len(line):
                yield _build_record(source, value, line)
            elif all(isinstance(item, dict) for item, _ in _iter_line_values(line)):
                has_more_values = _NEXT_VALUE.search(line, end)
                for item, raw_text in _iter_line_values(line):
                    raw_sink.row = (raw_text, "\n") if has_more_values else raw_sink.row
                    yield _build_record(source, item, raw_text)
            else:
                yield InvalidRecord("broken JSON: more follows the line's value")


def _parse_string_record(line: str) -> dict[str, str] | None:
    """Return the object in `line` if it is valid JSON with only strings. For those, orjson agrees with `DECODER`."""
    try:
        value = orjson.loads(line)
    except orjson.JSONDecodeError:
        return None
    return value if type(value) is dict and set(map(type, value.values())) == {str} else None


def _iter_line_values(line: str) -> Iterator[tuple[Any, str]]:
    """Yield each value in `line` with its raw text, and a final None at a syntax error.

    A line has several values if files without a final newline were concatenated.
    """
    end = 0
    while match := _NEXT_VALUE.search(line, end):
        try:
            value, end = DECODER.raw_decode(line, match.start())
        except ValueError, RecursionError:
            yield None, ""
            return
        yield value, line[match.start() : end]


def _read_values(source: InputSource) -> Iterator[Record]:
    cursor = JsonCursor(source, source.iter_chunks())
    source.raw_sink.layout = "array" if cursor.find_next_character() == "[" else "values"
    while character := cursor.find_next_character():
        if character == "[":
            yield from _read_array(source, cursor)
        else:
            yield _read_record(source, cursor)
    source.require_complete()


def _read_array(source: InputSource, cursor: JsonCursor) -> Iterator[Record]:
    cursor.skip_character()
    while cursor.find_next_character() != "]":
        yield _read_record(source, cursor)
        if cursor.find_next_character() == ",":
            cursor.skip_character()
    cursor.skip_character()


def _read_record(source: InputSource, cursor: JsonCursor) -> Record:
    value, raw_text = cursor.read_value()
    cursor.row_count += 1
    source.raw_sink.row = (raw_text,)
    too_large = len(raw_text) > MAX_ROW_BYTES // 4 and count_bytes(raw_text) > MAX_ROW_BYTES
    return InvalidRecord(TOO_LARGE) if too_large else _build_record(source, value, raw_text)


def find_records_key(source: InputSource) -> str | None:
    """Return the key of the records, if the file is one object without the text key that wraps a list of them."""
    cursor = JsonCursor(source, source.iter_buffered_chunks())
    try:
        document, _ = cursor.read_value()
    except SourceError:  # reported when the file is read as rows
        return None
    if cursor.find_next_character() or get_values(document, source.keys[:1])[0] is not ABSENT:
        return None
    keys = list(_find_record_lists(document, source.keys[0], _MAX_WRAPPER_DEPTH))
    if len(keys) > 1:
        raise MissingColumn(
            f"{source.uri} has several lists of records: {', '.join(map(ascii, keys[:30]))}. Pass --records-key."
        )
    return keys[0] if keys else None


def _find_record_lists(document: dict[str, Any], text_key: str, depth: int) -> Iterator[str]:
    for name, value in document.items():
        if isinstance(value, dict) and depth > 1:
            yield from (f"{name}.{key}" for key in _find_record_lists(value, text_key, depth - 1))
        elif isinstance(value, list) and any(
            isinstance(item, dict) and get_values(item, (text_key,))[0] is not ABSENT for item in value
        ):
            yield name


def _read_wrapped_records(source: InputSource, records_key: str) -> Iterator[Record]:
    """Stream the list at `records_key` of each top-level object, such as the pages of an API."""
    cursor = JsonCursor(source, source.iter_chunks())
    source.raw_sink.layout = "nested"
    while cursor.find_next_character():
        yield from _read_wrapper(source, cursor, records_key)
        source.raw_sink.write_header(("\n",))
    source.require_complete()


def _read_wrapper(source: InputSource, cursor: JsonCursor, records_key: str) -> Iterator[Record]:
    """Stream the list at `records_key` of the object at the cursor. Its other members are header text."""

    def copy_delimiter(expected: str) -> None:
        if cursor.find_next_character() != expected:
            raise cursor.build_syntax_error(f"broken JSON: Expecting {expected!r}")
        cursor.skip_character()
        source.raw_sink.write_header((expected,))

    names: list[str] = []
    has_records = False
    copy_delimiter("{")
    while cursor.find_next_character() != "}":
        if names:
            copy_delimiter(",")
        name, raw_text = cursor.read_value()
        names.append(str(name))
        source.raw_sink.write_header((raw_text,))
        copy_delimiter(":")
        match = match_key(names[-1:], records_key)
        if match and cursor.find_next_character() == ("{" if match[1] else "["):
            has_records = True
            if match[1]:
                yield from _read_wrapper(source, cursor, match[1])
            else:
                source.raw_sink.write_header(("[",))
                yield from _read_array(source, cursor)
                source.raw_sink.write_header(("]",))
        else:
            source.raw_sink.write_header((cursor.read_value()[1],))
    copy_delimiter("}")
    if not has_records:
        message = describe_missing_column(records_key, source.uri, names, "--records-key")
        raise MissingColumn(message.replace("no column", "no list", 1))


def _build_record(source: InputSource, value: Any, raw_text: str) -> Record:
    if type(value) is not dict:
        return InvalidRecord(f"the row is {_TYPE_NAMES[type(value)]}, not a JSON object")
    return value if is_unicode(raw_text) else InvalidRecord(describe_undecodable(source.encoding.name), value)
