"""The state file of a scan or an export: a header and keyed records, of which a save writes only the changed ones.

The file holds the header, the names of its parts and the latest changes. Earlier changes are in immutable part files,
which are merged like the levels of an LSM tree. Replacing the file commits a save.
"""

import json
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from tda.errors import TdaError
from tda.io.shards import check_format_version
from tda.io.storage import NotFound, StorageError, join_uri

if TYPE_CHECKING:
    from tda.pipeline.state.store import OutputDirectory

STATE_VERSION = 2
_MAX_INLINE_BYTES = 1 << 13
_MERGE_RATIO = 2

RecordKey = tuple[str, str]  # a table name, and a key within that table
Records = dict[RecordKey, Any]  # the values are JSON data without tuples, and never None


class _Part(NamedTuple):
    name: str
    keys: set[RecordKey]


class StateJournal:
    """The `header` and `records` of the state file of `directory`, as last read or saved.

    `header` is empty if there is no such file. `convert_version_1` returns the records of a version 1 file, given its
    lines after the header. A save is conditional on the version that was read, so no lock is needed.
    """

    def __init__(self, directory: OutputDirectory, convert_version_1: Callable[[list[Any]], Records]) -> None:
        self._directory, self._parts_uri = directory, f"{directory.state_uri}.parts"
        self.header: dict[str, Any] = {}
        self.records: Records = {}
        self._version: str | None = None
        self._sequence = 0
        self._parts: list[_Part] = []
        self._inline_keys: set[RecordKey] = set()
        while True:
            previous_version: str | None = self._version
            try:
                data, self._version = directory.storage.read(directory.state_uri)
            except NotFound:
                self._version = None
                return
            with self.report_damage():
                try:
                    self._load_records(data, convert_version_1)
                    return
                except NotFound as error:
                    # A concurrent save deletes a part only after it has replaced the state file.
                    if self._version == previous_version:
                        raise LookupError from error

    @contextmanager
    def report_damage(self) -> Iterator[None]:
        """Convert an error in decoding the state into a TdaError that names the file."""
        try:
            yield
        except (ValueError, LookupError, TypeError) as error:
            raise TdaError(
                f"{self._directory.state_uri} is damaged. Restore it with {self._parts_uri}/, or pass a new directory "
                "as --out."
            ) from error

    def save_records(self, run_id: str, header: dict[str, Any], records: Records) -> None:
        """Replace the state with `header` and `records`, as the run `run_id`. Do not modify `records` afterwards."""
        changed_keys = self._inline_keys | (self.records.keys() - records.keys())
        changed_keys.update(key for key, value in records.items() if self.records.get(key) != value)
        parts, sequence = self._parts.copy(), self._sequence + 1
        inline_data = _encode_changes(changed_keys, records, has_parts=bool(parts))
        if len(inline_data) > _MAX_INLINE_BYTES:
            while parts and len(parts[-1].keys) <= _MERGE_RATIO * len(changed_keys):
                changed_keys |= parts.pop().keys
            if len(parts) < len(self._parts):
                inline_data = _encode_changes(changed_keys, records, has_parts=bool(parts))
            name = f"{sequence}-{secrets.token_hex(8)}"
            self._directory.storage.write(join_uri(self._parts_uri, name), inline_data)
            parts.append(_Part(name, changed_keys if parts else set(records)))
            changed_keys, inline_data = set(), b""
        # The header is a line of its own, because every worker reads it for the run id.
        header = {"format_version": STATE_VERSION, "run": run_id, **header}
        head = _encode_lines([header, {"sequence": sequence, "parts": [part.name for part in parts]}])
        self._version = self._directory.replace_state(run_id, head + inline_data, self._version)
        has_new_part = parts[-1:] != self._parts[-1:]
        self.header, self.records = header, records
        self._sequence, self._parts, self._inline_keys = sequence, parts, changed_keys
        if has_new_part:
            with suppress(StorageError):  # the save has succeeded, and a later one deletes these parts
                self._delete_unused_parts()

    def _load_records(self, data: bytes, convert_version_1: Callable[[list[Any]], Records]) -> None:
        self.header = json.loads(data.partition(b"\n")[0])
        check_format_version(self.header["format_version"], self._directory.state_uri, STATE_VERSION)
        lines = _decode_lines(data)[1:]
        if self.header["format_version"] == 1:
            self.records = convert_version_1(lines)
            self._inline_keys = set(self.records)
            return
        layout, *inline_changes = lines
        self.records, self._sequence, self._parts = {}, layout["sequence"], []
        for name in layout["parts"]:
            changes = _decode_lines(self._directory.storage.read(join_uri(self._parts_uri, name))[0])
            self._parts.append(_Part(name, self._apply_changes(changes)))
        self._inline_keys = self._apply_changes(inline_changes)

    def _apply_changes(self, changes: list[Any]) -> set[RecordKey]:
        """Apply `changes` to `records`, and return their keys. A null value deletes its record."""
        keys = set()
        for table, name, value in changes:
            keys.add(key := (table, name))
            if value is None:
                self.records.pop(key, None)
            else:
                self.records[key] = value
        return keys

    def _delete_unused_parts(self) -> None:
        """Delete replaced parts and those of killed runs. A higher sequence number belongs to a save in progress."""
        storage, used_names = self._directory.storage, {part.name for part in self._parts}
        unused_uris = []
        for file in storage.list_files(self._parts_uri):
            name = file.uri.rpartition("/")[2]
            sequence = name.partition("-")[0]
            if sequence.isdecimal() and int(sequence) <= self._sequence and name not in used_names:
                unused_uris.append(file.uri)
        storage.delete_files(unused_uris)


def select_table(records: Records, table: str) -> dict[str, Any]:
    """Return the values of `table` in `records`, by key."""
    return {name: value for (record_table, name), value in records.items() if record_table == table}


def _encode_changes(keys: set[RecordKey], records: Records, has_parts: bool) -> bytes:
    """Encode the records of `keys`. A deletion is written only if an earlier part may contain its record."""
    return _encode_lines([*key, records.get(key)] for key in sorted(keys) if has_parts or key in records)


def _encode_lines(lines: Iterable[Any]) -> bytes:
    return "".join(f"{json.dumps(line)}\n" for line in lines).encode()


def _decode_lines(data: bytes) -> list[Any]:
    return json.loads(b"[" + b",".join(data.splitlines()) + b"]")
