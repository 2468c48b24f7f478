"""Read an input file of any format as a stream of indexed rows."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from tda.errors import UsageError
from tda.io.readers.any_format import RecordReader, get_format_by_name
from tda.io.readers.chat import extract_chat_text
from tda.io.readers.encodings import require_encoding_name
from tda.io.readers.formats import READER_VERSION, parse_file_name
from tda.io.readers.records import (
    ABSENT,
    TOO_LARGE,
    InvalidRecord,
    MissingColumn,
    Record,
    SourceError,
    UnsupportedFormat,
    as_text,
    describe_missing_column,
    get_values,
    iter_key_names,
    normalize_name,
)
from tda.io.readers.source import ReadOptions
from tda.io.shards import LABEL_COLUMNS
from tda.io.storage import StorageError, StoredFile

__all__ = [
    "MissingColumn",
    "ReadSettings",
    "Row",
    "RowBuilder",
    "RowReader",
    "SourceError",
    "check_inputs",
    "find_unsupported_files",
]

_MAX_CHECKED_FILES = 32
_MAX_CHECKED_ROWS = 100_000
_MAX_CHECKED_BYTES = 1 << 25
_COLUMN_SAMPLE_ROWS = 100
_NO_COLUMN = "\0"
_HUMAN_INDICATOR_COLUMN = re.compile(r"(.*\.)?(is|by)?(human(written|generated|authored)?|real|natural|authentic)")
_HUMAN_INDICATOR_LABELS = dict.fromkeys(("1", "true", "yes"), "human") | dict.fromkeys(("0", "false", "no"), "machine")
_NORMALIZABLE_LABEL = re.compile(r"(-?\d+)\.0|(true|false)", re.IGNORECASE)


@dataclass(frozen=True)
class ReadSettings:
    """The columns to read and how to parse the files.

    With `lines`, each line of a text file is a document. `labelled` adds the label columns. A key of "" reads no
    column. `encoding` applies to text without a byte-order mark, and is UTF-8 if None. `records_key` names the list of
    records in a JSON document. `reader_version` is the latest if None.
    """

    text_key: str = "text"
    id_key: str = "id"
    label_key: str = "label"
    group_key: str = "group"
    split_key: str = "split"
    generator_key: str = "generator"
    domain_key: str = "domain"
    keep: tuple[str, ...] = ()
    lines: bool = False
    labelled: bool = False
    encoding: str | None = None
    records_key: str | None = None
    reader_version: int | None = None

    def __post_init__(self) -> None:
        if self.encoding is not None:
            object.__setattr__(self, "encoding", require_encoding_name(self.encoding))

    def build_options(self, endpoint: str | None) -> ReadOptions:
        return ReadOptions(
            keys=self.keys,
            lines=self.lines,
            encoding=self.encoding or "utf-8",
            records_key=self.records_key,
            labelled=self.labelled,
            reader_version=self.reader_version or READER_VERSION,
            endpoint=endpoint,
        )

    @property
    def keys(self) -> tuple[str, ...]:
        """The text key, the ID key, then the keys of `Row.values`."""
        return (*(key or _NO_COLUMN for key in self._get_keys_by_name().values()), *self.keep)

    def get_required_keys(self) -> dict[str, str]:
        """Map each key that the input must have to the option that sets it."""
        key_options = {
            key: f"--{name}-key"
            for name, key in self._get_keys_by_name().items()
            if key not in (name, "") or name == "text"
        }
        return key_options | {key: "--keep" for key in self.keep if key not in key_options}

    def _get_keys_by_name(self) -> dict[str, str]:
        names = ("text", "id", *(LABEL_COLUMNS if self.labelled else ()))
        return {name: getattr(self, f"{name}_key") for name in names}


class Row(NamedTuple):
    """One input row. `status` is `ok`, `empty` or `invalid`. An `ok` row has `text`, and the others have `reason`."""

    row_index: int
    id: str | None
    text: str | None
    status: str
    reason: str | None
    values: tuple[str | None, ...]


class RowBuilder:
    """Converts the records of one file, in order, to rows."""

    def __init__(self, settings: ReadSettings, first_row: int = 0) -> None:
        self._row_count = first_row
        self._label_count = len(LABEL_COLUMNS) if settings.labelled else 0
        self._is_human_indicator = settings.labelled and _HUMAN_INDICATOR_COLUMN.fullmatch(
            normalize_name(settings.label_key)
        )

    def build_row(self, record: Record, keys: tuple[str, ...]) -> Row:
        row = _convert_record(self._row_count, record, keys, self._label_count)
        self._row_count += 1
        # In other label columns 1 means machine. Applied to a column such as `is_human`, that would invert the labels.
        if self._is_human_indicator and (label := _HUMAN_INDICATOR_LABELS.get((row.values[0] or "").strip().lower())):
            return row._replace(values=(label, *row.values[1:]))
        return row


class RowReader:
    """Iterates over the rows of one file. A SourceError or StorageError means that some rows were not read.

    `record` holds all parsed fields of the latest row. `stored_row_count` is the number of complete rows that an
    earlier read found. A file that now ends inside one of those has been truncated, and is not a log that is still
    growing. With `part`, as in `ReadOptions`, the rows are those of that part, and are indexed from `first_row`.
    """

    def __init__(
        self,
        file: StoredFile,
        settings: ReadSettings,
        endpoint: str | None = None,
        stored_row_count: int = 0,
        part: tuple[int, int | None] | None = None,
        first_row: int = 0,
    ) -> None:
        self.record: Record = {}
        self._open_reader = partial(RecordReader, file, replace(settings.build_options(endpoint), part=part))
        self._first_row = first_row
        self._reader = self._open_reader()
        self.skipped_members = self._reader.skipped_members
        self._settings = settings
        self._stored_row_count = stored_row_count

    @property
    def fraction_read(self) -> float:
        return self._reader.fraction_read

    def __iter__(self) -> Iterator[Row]:
        reader, builder = self._reader, RowBuilder(self._settings, self._first_row)
        with closing(reader.iter_records()) as records:
            for record in records:
                row = builder.build_row(record, reader.keys)
                if row.row_index == 0 and row.status == "invalid" and not reader.columns:
                    _require_text_key(self._open_reader())
                if reader.is_unterminated and row.row_index + (row.status != "invalid") < self._stored_row_count:
                    raise SourceError(
                        f"{reader.file.uri} is truncated: it ends inside row {row.row_index:,}, and had at least "
                        f"{self._stored_row_count:,} rows. Fetch it again, or end its last line with a line break."
                    )
                self.record = record
                yield row


def _convert_record(row_index: int, record: Record, keys: tuple[str, ...], label_count: int) -> Row:
    reason = None
    if isinstance(record, InvalidRecord):
        reason, record = record.reason, _get_fields(record)
    text, row_id, *raw_values = get_values(record, keys)
    try:
        row_id = as_text(row_id) or None
        values = tuple(map(as_text, raw_values))
    except RecursionError, TypeError:
        return Row(row_index, None, None, "invalid", "a value is nested too deeply", (None,) * len(raw_values))
    if label_count:
        values = (*map(_normalize_label, values[:label_count], LABEL_COLUMNS, strict=True), *values[label_count:])
    if reason:
        return Row(row_index, row_id, None, "invalid", reason, values)
    if isinstance(text, list | dict) and (chat_text := extract_chat_text(text)) is not None:
        if not chat_text:
            return Row(row_index, row_id, None, "empty", "the messages have no assistant text", values)
        text = chat_text
    if isinstance(text, str) and text and not text.isspace():
        return Row(row_index, row_id, as_text(text), "ok", None, values)
    return Row(row_index, row_id, None, *_classify_unusable_text(text, keys[0]), values)


def _normalize_label(value: str | None, column: str) -> str | None:
    """Normalize a label across formats: CSV has no null, and pandas writes 7 as 7.0 in a column with nulls."""
    if value and column in ("label", "group") and (match := _NORMALIZABLE_LABEL.fullmatch(value)):
        return (match[1] or match[2]).lower()
    return value or None


def _get_fields(record: Record) -> dict[str, Any]:
    return (record.record or {}) if isinstance(record, InvalidRecord) else record


def _classify_unusable_text(text: Any, key: str) -> tuple[str, str]:
    """Return the status and reason of a row whose `text` is unusable."""
    if text is ABSENT:
        return "invalid", f'the row has no "{key}"'
    if text is None:
        return "empty", "the text is null"
    return ("empty", "the text is blank") if isinstance(text, str) else ("invalid", "the text is not a string")


def _require_text_key(reader: RecordReader) -> None:
    """Read until a record has the text key, and raise if none does. This is for formats without declared columns."""
    key = reader.keys[0]
    names: dict[str, None] = {}
    invalid_reasons: list[str] = []
    with closing(reader.iter_records()) as records:
        for row_index, record in enumerate(records):
            text = get_values(_get_fields(record), reader.keys[:1])[0]
            if row_index == 0 and _is_column_oriented(text, _get_fields(record)) and next(records, None) is None:
                raise SourceError(
                    f"{reader.file.uri} stores a table by column. Write it as JSON Lines, one object per row; "
                    'in pandas: to_json(path, orient="records", lines=True).'
                )
            if text is not ABSENT:
                return
            if isinstance(record, InvalidRecord):
                invalid_reasons = [*invalid_reasons[:1], record.reason]
            if row_index < _COLUMN_SAMPLE_ROWS or not names:
                names |= dict.fromkeys(iter_key_names(_get_fields(record)))
    if names or not invalid_reasons:
        raise MissingColumn.from_columns(key, reader.file.uri, names)
    # An incomplete or oversized first line is one invalid row of a log. In a .json file it is the whole document.
    is_log = parse_file_name(reader.file.uri).extension != "json"
    if len(invalid_reasons) > 1 or not (is_log and (reader.is_unterminated or invalid_reasons[0] == TOO_LARGE)):
        raise MissingColumn(
            f'no column "{key}" in {reader.file.uri}: none of its rows can be read (the first: {invalid_reasons[0]}). '
            "Remove any comment or code fence around the JSON, fetch the file again, write it as JSON Lines, or pass "
            "--records-key if the rows are a list in one object."
        )


def _is_column_oriented(text: Any, record: dict[str, Any]) -> bool:
    return isinstance(text, dict | list) and all(type(value) is type(text) for value in record.values())


def find_unsupported_files(files: Sequence[StoredFile], settings: ReadSettings, endpoint: str | None) -> dict[str, str]:
    """Map each file that no reader supports to its error message. Raise UsageError if an extra is missing.

    Every name is checked. Of the archives and the files whose name states no format, the first 32 are opened.
    """
    failures, opened_count = {}, 0
    for file in files:
        with suppress(SourceError, StorageError):  # the run reports these
            try:
                file_format = get_format_by_name(file.uri)
                if (file_format is None or file_format.is_archive) and opened_count < _MAX_CHECKED_FILES:
                    opened_count += 1
                    with closing(RecordReader(file, settings.build_options(endpoint)).iter_records()) as records:
                        next(records, None)
            except UnsupportedFormat as error:
                failures[file.uri] = str(error)
    return failures


def check_inputs(files: Sequence[StoredFile], settings: ReadSettings, endpoint: str | None = None) -> None:
    """Raise UsageError if no file in a sample of `files` has the text column, a non-default key or a kept column.

    Unreadable files are ignored here, and the run reports them.
    """
    missing = settings.get_required_keys()
    files = [file for file in files if file.size]
    half = _MAX_CHECKED_FILES // 2
    sample = list(dict.fromkeys(files[:half] + files[half :: len(files) // half + 1] + files[-1:]))
    names: dict[str, None] = {}
    uris_without_key: list[str] = []
    column_error = None
    for file in sample:
        reader = RecordReader(file, settings.build_options(endpoint))
        file_columns: dict[str, None] = {}
        try:
            _remove_present_keys(reader, missing, file_columns, len(sample))
        except MissingColumn as error:
            file_columns, column_error = dict.fromkeys(error.columns), error
        except SourceError:
            pass
        except StorageError:
            return
        if not missing:
            return
        names |= file_columns
        uris_without_key += [file.uri] if file_columns else []
    if uris_without_key:
        key, option = next(iter(missing.items()))
        location = uris_without_key[0] + (
            f" or {len(uris_without_key) - 1} more of the files" if len(uris_without_key) > 1 else ""
        )
        raise UsageError(describe_missing_column(key, location, list(names), option))
    if column_error:
        raise UsageError(str(column_error))


def _remove_present_keys(
    reader: RecordReader, missing: dict[str, str], names: dict[str, None], file_count: int
) -> None:
    """Remove from `missing` the keys found in the file's first rows, and add its column names to `names`.

    The row and byte limits are divided among `file_count` files.
    """
    with closing(reader.iter_records()) as records:
        for row_index, record in enumerate(islice(records, _MAX_CHECKED_ROWS // file_count)):
            if row_index < _COLUMN_SAMPLE_ROWS:
                names |= dict.fromkeys([*reader.columns, *iter_key_names(_get_fields(record))])
            elif reader.fraction_read * reader.file.size > _MAX_CHECKED_BYTES / file_count:
                return
            keys = tuple(missing)
            for key, value in zip(keys, get_values(_get_fields(record), keys), strict=True):
                if value is not ABSENT or (
                    row_index == 0 and normalize_name(key) in map(normalize_name, reader.columns)
                ):
                    del missing[key]
            if not missing:
                return
