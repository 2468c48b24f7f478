"""Convert Arrow record batches to records, for the Parquet and Arrow readers."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from tda.io.readers.columnar.huggingface import decode_class_labels, parse_class_names
from tda.io.readers.records import (
    MAX_ROW_BYTES,
    NOT_UTF8,
    TOO_LARGE,
    InvalidRecord,
    MissingColumn,
    Record,
    get_values,
    is_unicode,
    match_key,
)
from tda.io.readers.source import InputSource

_STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())


class RecordConverter:
    """Selects the columns of `schema` that the source's keys need, and converts batches of them.

    `column_paths` are dotted paths into structs, and `field_indices` the top-level fields that contain them.
    """

    def __init__(self, source: InputSource, schema: pa.Schema) -> None:
        fields = list(schema)
        source.columns = list(_iter_column_names(fields))
        paths = [_find_column_path(fields, key) for key in source.keys]
        if paths[0] is None:
            raise MissingColumn.from_columns(source.keys[0], source.uri, source.columns)
        self.column_paths = list(dict.fromkeys(path for path in paths if path))
        names = {match[0] for key in source.keys if (match := match_key(schema.names, key))}
        self.field_indices = [index for index, name in enumerate(schema.names) if name in names]
        self._text_key = source.keys[0]
        decodes_classes = source.options.labelled or source.options.reader_version >= 2
        self._class_names = parse_class_names(schema, source.uri) if decodes_classes else {}

    def convert_rows(self, batch: pa.RecordBatch) -> Iterator[Record]:
        for record in _convert_rows(batch.to_struct_array(), self._text_key):
            yield decode_class_labels(record, self._class_names) if self._class_names else record


class RangeIndex(NamedTuple):
    """A named pandas index of evenly spaced numbers, such as ids, which is stored only in the schema's metadata."""

    name: str | None = None
    values: range = range(0)

    def append_to_batches(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Append the index as a column."""
        start = 0
        for batch in batches:
            values = self.values[start : (start := start + len(batch))]
            yield batch.append_column(self.name, pa.array(values, pa.int64())) if self.name else batch

    def append_to_schema(self, schema: pa.Schema) -> pa.Schema:
        """Return the schema of the extended batches, with metadata that makes pandas restore the index."""
        if self.name is None:
            return schema
        metadata = schema.pandas_metadata
        metadata["index_columns"] = [self.name]
        column = dict.fromkeys(("name", "field_name"), self.name) | dict.fromkeys(
            ("pandas_type", "numpy_type"), "int64"
        )
        metadata["columns"].append(column | {"metadata": None})
        extended = schema.append(pa.field(self.name, pa.int64()))
        return extended.with_metadata(schema.metadata | {b"pandas": json.dumps(metadata)})


def get_range_index(schema: pa.Schema, row_count: int | None) -> RangeIndex:
    try:
        for index in (schema.pandas_metadata or {}).get("index_columns", ()):
            name = index["name"] if isinstance(index, dict) else None
            if isinstance(name, str) and name not in schema.names:
                values = range(index["start"], index["stop"], index["step"])
                # A tool that filters the rows may leave the metadata as it was.
                if len(values) == row_count:
                    return RangeIndex(name, values)
    except KeyError, TypeError, ValueError:
        raise OSError("the pandas metadata in its footer is corrupt") from None
    return RangeIndex()


def describe_arrow_error(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(". ")


def _iter_column_names(fields: list[pa.Field]) -> Iterator[str]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from (f"{field.name}.{inner}" for inner in _iter_column_names(list(field.type)))
        else:
            yield field.name


def _find_column_path(fields: list[pa.Field], key: str) -> str | None:
    """Return the dotted path of the column to read for `key`, or None. A list or a map is read entirely."""
    by_name = {field.name: field.type for field in fields}
    match = match_key(list(by_name), key)
    if match is None:
        return None
    name, rest = match
    if rest and pa.types.is_struct(by_name[name]):
        inner = _find_column_path(list(by_name[name]), rest)
        return inner and f"{name}.{inner}"
    return name if not rest or pa.types.is_nested(by_name[name]) else None


def _convert_rows(rows: pa.StructArray, text_key: str) -> Iterator[Record]:
    """Convert `rows` in slices of at most MAX_ROW_BYTES. A single larger row becomes an invalid record."""
    if rows.nbytes <= MAX_ROW_BYTES:
        yield from _decode_rows(rows, text_key)
    elif half := len(rows) // 2:
        yield from _convert_rows(rows[:half], text_key)
        yield from _convert_rows(rows[half:], text_key)
    else:
        yield InvalidRecord(TOO_LARGE)


def _decode_rows(rows: pa.StructArray, text_key: str) -> list[Record]:
    try:
        return _convert_values(rows, "strict")
    except UnicodeDecodeError:
        # An ID or a kept column may contain raw bytes, so only undecodable text makes a row invalid.
        texts = (get_values(record, (text_key,))[0] for record in _convert_values(rows, "surrogateescape"))
        return [
            InvalidRecord(NOT_UTF8, record) if isinstance(text, str) and not is_unicode(text) else record
            for text, record in zip(texts, _convert_values(rows, "backslashreplace"), strict=True)
        ]


def _convert_values(array: pa.Array, errors: str) -> list[Any]:
    """Return the values of `array` as the JSON reader would. `errors` is the error handler for decoding."""
    data_type = array.type
    if isinstance(array, pa.ExtensionArray):
        if data_type.extension_name == "arrow.uuid":
            return [value and str(value) for value in array.to_pylist()]
        return _convert_values(array.storage, errors)
    if pa.types.is_dictionary(data_type):
        return _convert_values(array.dictionary_decode(), errors)
    if pa.types.is_nested(data_type):
        validity = array.is_valid().to_pylist()
        return [
            value if valid else None
            for value, valid in zip(_convert_nested_values(array, errors), validity, strict=True)
        ]
    if data_type in _STRING_TYPES:
        return [None if raw is None else raw.decode(errors=errors) for raw in array.cast(pa.large_binary()).to_pylist()]
    if pa.types.is_fixed_size_binary(data_type):
        return [raw and raw.hex() for raw in array.to_pylist()]
    texts = array.cast(pa.string()).to_pylist()
    if pa.types.is_temporal(data_type):
        return texts
    if pa.types.is_floating(data_type):
        # Use Python's float format, as in CSV and JSON files. Arrow would write 1e+10 for a ten-digit ID.
        texts = [text and repr(float(text)) for text in texts]
    return [None if text in (None, "nan", "inf", "-inf") else text.encode() for text in texts]


def _convert_nested_values(array: pa.Array, errors: str) -> list[Any]:
    data_type = array.type
    if pa.types.is_struct(data_type):
        names = [field.name for field in data_type]
        columns = [_convert_values(child, errors) for child in array.flatten()]
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
    if pa.types.is_map(data_type):
        pairs = _convert_nested_values(
            array.cast(pa.list_(pa.struct([data_type.key_field, data_type.item_field]))), errors
        )
        return [{_decode_key(key): item for key, item in map(dict.values, row)} for row in pairs]
    items = iter(_convert_values(array.flatten(), errors))
    return [list(islice(items, length or 0)) for length in array.value_lengths().to_pylist()]


def _decode_key(key: str | bytes) -> str:
    return key.decode() if isinstance(key, bytes) else key
