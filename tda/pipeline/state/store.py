"""An output directory: its shards, and the state file that names the run that may write them."""

import json
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tda.errors import TdaError, UsageError
from tda.io.shards import read_footer_columns, read_header
from tda.io.storage import Conflict, NotFound, SourceChanged, Storage, StorageError, get_storage, join_uri
from tda.pipeline.state.fingerprint import compute_fingerprint, list_earlier_fingerprints
from tda.pipeline.state.journal import StateJournal
from tda.pipeline.state.model import OutputState, Segment, convert_state_version_1

UNREADABLE_SHARD_ERRORS = (NotFound, pa.ArrowInvalid, OSError)  # raised for a missing or corrupt shard
_SHARD_NAME = re.compile(r"[0-9a-f]{32}\.parquet")
_MAX_STATE_ATTEMPTS = 10
SEGMENTS_KEY = b"segments"
PARENTS_KEY = b"parents"


def create_run_id(started: datetime) -> str:
    """Return a unique run id that sorts by the time `started`."""
    return f"{started:%Y%m%dT%H%M%S.%f}Z-{secrets.token_hex(3)}"


class RunSupersededError(TdaError):
    """A later run now owns the output."""

    @classmethod
    def from_uri(cls, uri: str) -> RunSupersededError:
        return cls(f"another run is now writing to {uri}, so this one stopped. That run reuses the finished shards.")


class ShardFooter(NamedTuple):
    """The metadata of a shard. `parent_shards` is empty unless a rewrite or a merge copied the rows from those."""

    fingerprint: str
    segments: list[Segment]
    parent_shards: frozenset[str]


@dataclass(frozen=True)
class OutputDirectory:
    """The location of an output. `kind` is `features` or `scores`; one directory can contain both."""

    uri: str
    kind: str
    endpoint: str | None = None

    @property
    def storage(self) -> Storage:
        return get_storage(self.uri, self.endpoint)

    @property
    def state_uri(self) -> str:
        return join_uri(self.uri, "state", f"{self.kind}.jsonl")

    @property
    def has_snapshots(self) -> bool:
        """Whether each commit publishes a list of its shards, for programs that read the output during a run."""
        return self.kind == "scores"

    def get_shard_uri(self, name: str) -> str:
        return join_uri(self.uri, self.kind, name)

    def is_reserved(self, uri: str) -> bool:
        """Return whether `uri` is, or is inside, one of the directories that only runs may write to."""
        names = ("scores", "features", "state", "runs", "stdin")
        return join_uri(uri, "").startswith(tuple(join_uri(self.uri, name, "") for name in names))

    def get_summary_uri(self, run_id: str) -> str:
        return join_uri(self.uri, "runs", run_id, "summary.json")

    def read_summary(self, run_id: str) -> dict[str, Any] | None:
        """Return the summary of `run_id`, or None if that run has not finished."""
        try:
            return json.loads(self.storage.read(self.get_summary_uri(run_id))[0])
        except NotFound:
            return None
        except ValueError as error:
            raise TdaError(f"{self.get_summary_uri(run_id)} is damaged. Restore or delete it.") from error

    def list_shards(self) -> set[str]:
        return set(self.list_shard_sizes())

    def list_shard_sizes(self) -> dict[str, int]:
        """Return the size of each file whose name matches the shard name pattern. Other files are never modified."""
        directory = self.get_shard_uri("")
        files = self.storage.list_files(directory.rstrip("/"))
        return {name: file.size for file in files if _SHARD_NAME.fullmatch(name := file.uri.removeprefix(directory))}

    def check_owner(self, run_id: str) -> None:
        """Raise RunSupersededError unless `run_id` owns the state file, which may be rewritten during the read."""
        for _ in range(_MAX_STATE_ATTEMPTS):
            with suppress(SourceChanged), self.storage.open(self.storage.stat(self.state_uri)) as stream:
                if json.loads(stream.readline())["run"] != run_id:
                    raise RunSupersededError.from_uri(self.uri)
                return
        raise StorageError(
            f"cannot read {self.state_uri}: its version changed during each of {_MAX_STATE_ATTEMPTS} attempts. "
            "Check that the store, and any cache in front of it, returns the same ETag for HEAD and GET."
        )

    def replace_state(self, run_id: str, data: bytes, expected_version: str | None) -> str:
        """Replace the state file if it has `expected_version` or `run_id` still owns it. Return the new version."""
        for _ in range(_MAX_STATE_ATTEMPTS):
            with suppress(Conflict):
                return self.storage.write_if_version(self.state_uri, data, expected_version)
            # The conflicting write may be this run's own, if it succeeded but its response was lost.
            version = self.storage.stat(self.state_uri).version
            self.check_owner(run_id)
            if version == expected_version:
                break
            expected_version = version
        raise Conflict.from_uri(self.state_uri)

    def read_shard(self, name: str) -> pa.Table:
        """Return the shard `name`, with its footer columns appended."""
        file = pq.ParquetFile(pa.BufferReader(self.storage.read(self.get_shard_uri(name))[0]))
        table, footer_columns = file.read(), read_footer_columns(file)
        return pa.table(
            [*table.columns, *footer_columns.columns], names=[*table.column_names, *footer_columns.column_names]
        )

    def read_footer_columns(self, name: str) -> pa.Table:
        with self._open_shard(name) as file:
            return read_footer_columns(file)

    def read_footer(self, name: str) -> ShardFooter | None:
        """Return the footer of shard `name`, or None if tda did not write that file."""
        with self._open_shard(name) as file:
            if (header := read_header(file, self.get_shard_uri(name))) is None:
                return None
            metadata = read_footer_columns(file).schema.metadata
        segments = list(map(Segment.from_json, json.loads(metadata[SEGMENTS_KEY])))
        return ShardFooter(header.fingerprint, segments, frozenset(json.loads(metadata.get(PARENTS_KEY, "[]"))))

    def read_segments(self, name: str, state: OutputState) -> list[Segment]:
        """Return the reusable segments in the footer of shard `name`, which must belong to the output of `state`.

        A copy of other shards has none, since it could restore the rows of a moved or pruned file.
        """
        assert state.settings is not None
        if footer := self.read_footer(name):
            if footer.fingerprint == compute_fingerprint(state.settings):
                return [] if footer.parent_shards else footer.segments
            if footer.fingerprint in (*state.replaced_fingerprints, *list_earlier_fingerprints(state.settings)):
                return []
        raise UsageError(f"{self.get_shard_uri(name)} belongs to another output. Move it out of this directory.")

    @contextmanager
    def _open_shard(self, name: str) -> Iterator[pq.ParquetFile]:
        with self.storage.open(self.storage.stat(self.get_shard_uri(name))) as stream:
            yield pq.ParquetFile(stream)


class StateFile:
    """An output's state, and the journal that stores it."""

    def __init__(self, output: OutputDirectory) -> None:
        self.output = output
        self.reload_state()

    def reload_state(self) -> None:
        self._journal = journal = StateJournal(self.output, convert_state_version_1)
        self.state = OutputState()
        if journal.header:
            with journal.report_damage():
                self.state = OutputState.from_records(journal.header, journal.records)
            if self.state.summary_run_id is None and self.has_last_summary():
                self.state.mark_reported()

    def claim_output(self, started: datetime, writes_summary: bool = True) -> None:
        """Save the state under a new run id, which makes any other run stop.

        Without `writes_summary`, the last run must have finished.
        """
        state = self.state
        if not writes_summary and state.summary_run_id is None:
            state.mark_reported()  # it may have finished after the state was loaded
        state.summary_run_id = None if writes_summary else state.summary_run_id or state.run_id
        state.run_id = create_run_id(started)
        state.first_run_id = state.first_run_id or state.run_id
        self.save_state()

    def try_claim_output(self, started: datetime) -> bool:
        """Call `claim_output` for a run. If a compaction has changed the state, reload it and return False."""
        try:
            self.claim_output(started)
        except RunSupersededError:
            self.reload_state()
            if self.state.summary_run_id is None:
                raise
            return False
        return True

    def has_last_summary(self) -> bool:
        """Return whether the last run other than a compaction has finished."""
        try:
            self.output.storage.stat(self.output.get_summary_uri(self.state.summary_run_id or self.state.run_id))
        except NotFound:
            return False
        return True

    def read_last_summary(self) -> dict[str, Any] | None:
        """Return the summary of the last run other than a compaction, or None if it was killed or is still running."""
        return self.output.read_summary(self.state.summary_run_id or self.state.run_id)

    def is_last_run_complete(self) -> bool:
        return (self.read_last_summary() or {}).get("complete", False)

    def save_state(self) -> None:
        self._journal.save_records(self.state.run_id, *self.state.to_records())
