"""Track the results of readers and encoders, and update each input file's entry in the state."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tda.io.listing.skip_rules import SkippedMembers
from tda.io.storage import StoredFile
from tda.pipeline.sharding import FileGroup, FileReadResult, ShardPlan, ShardReadResult
from tda.pipeline.state.model import OutputState, RowRange, RowSelection, Segment, SourceFileState
from tda.pipeline.state.moves import ContentIndex, OriginFinder


@dataclass(frozen=True)
class RunFailure:
    """A failure of the file `source`, or of its rows `rows[0]` to `rows[1]`. If `source` is None, the run stopped."""

    source: str | None
    message: str
    rows: tuple[int, int] | None = None

    @classmethod
    def from_damaged_source(cls, source: str) -> RunFailure:
        return cls(source, "a shard with some of its rows was deleted or damaged")

    def to_json(self) -> dict[str, Any]:
        return {"source": self.source, "message": self.message, "rows": self.rows}


class FileProgressTracker:
    """Update a file's state entry once, after the file is read and each of its shards is written or has failed.

    `stored_segments` has every segment in storage, whether the state lists it or not, so that none is scored twice.
    `replaced_segments` are rows that their files no longer have, which may have moved to one of `listed_uris`.
    A file without an entry in `selections` is read with its own sample and all kept columns. `signature_origins`, if
    set, replaces the search for origins by segment digests, of which a sample may have too few.
    """

    def __init__(
        self,
        state: OutputState,
        orphans: Iterable[Segment],
        replaced_segments: Iterable[Segment] = (),
        listed_uris: Container[str] = (),
    ) -> None:
        self.state = state
        self.stored_segments: dict[str, list[Segment]] = defaultdict(list)
        for segment in (*state.iter_segments(), *orphans):
            self.stored_segments[segment.span.source].append(segment)
        segments_by_file = {uri: segments.copy() for uri, segments in self.stored_segments.items()}
        for segment in replaced_segments:
            segments_by_file.setdefault(segment.span.source, []).append(segment)
        self._content_index = ContentIndex(segments_by_file.values())
        self._segments_by_digest = {
            segment.span.digest: segment for segments in segments_by_file.values() for segment in segments
        }
        self._origins = OriginFinder(state, listed_uris)
        self.selections: Mapping[str, RowSelection] = {}
        self.signature_origins: Mapping[str, str] | None = None
        self.failures: dict[str, list[RunFailure]] = defaultdict(list)
        self.retryable_uris: set[str] = set()
        self.skipped_members: dict[str, SkippedMembers] = {}
        self._files: dict[str, StoredFile] = {}
        self._read_results: dict[str, FileReadResult] = {}
        self._pending_span_counts: Counter[str] = Counter()
        self._current_segments: dict[str, list[Segment]] = defaultdict(list)

    def start_pass(self, files: Iterable[StoredFile]) -> None:
        self.retryable_uris.clear()
        for file in files:
            self._files[file.uri] = file
            self.failures.pop(file.uri, None)

    def create_group(self, files: list[StoredFile]) -> FileGroup:
        stored_segments = {
            file.uri: self.stored_segments[file.uri] for file in files if file.uri in self.stored_segments
        }
        failed_uris = {uri for uri in stored_segments if self.state.has_last_failure(uri, "discarded")}
        selections = {file.uri: self.get_row_selection(file.uri) for file in files}
        return FileGroup(files, stored_segments, failed_uris, self._content_index, selections)

    def get_row_selection(self, uri: str) -> RowSelection:
        return self.selections.get(uri) or RowSelection(self.state.get_row_selection(uri).sample_seed)

    def on_shard_read(self, result: ShardReadResult) -> None:
        for segment in result.unchanged_segments:
            self._current_segments[segment.span.source].append(segment)
        for span in result.copied_spans:
            # The stored rows name another source, so the empty digest schedules their rewrite.
            segment = self._segments_by_digest[span.digest]._replace(span=span, postprocess_digest="")
            self._current_segments[span.source].append(segment)
        self._pending_span_counts.update(span.source for span in result.shard.spans)
        for read_result in result.finished_files:
            self._read_results[read_result.file.uri] = read_result
            if read_result.skipped_members.counts:
                self.skipped_members[read_result.file.uri] = read_result.skipped_members
            if read_result.error:
                self._record_failure(RunFailure(read_result.file.uri, read_result.error), read_result.retryable)
            self._close_if_done(read_result.file.uri)

    def on_reader_lost(self, files: Iterable[StoredFile], message: str) -> None:
        unread = [file for file in files if file.uri in self._files and file.uri not in self._read_results]
        self.on_shard_read(
            ShardReadResult(finished_files=[FileReadResult(file, error=message, retryable=True) for file in unread])
        )

    def on_shard_written(self, segments: Iterable[Segment]) -> None:
        for segment in segments:
            source = segment.span.source
            self.stored_segments[source].append(segment)
            self._current_segments[source].append(segment)
            self._pending_span_counts[source] -= 1
            self._close_if_done(source)

    def on_shard_failed(self, shard: ShardPlan, message: str, retryable: bool) -> None:
        for span in shard.spans:
            self._record_failure(RunFailure(span.source, message, (span.first, span.last)), retryable)
            self._pending_span_counts[span.source] -= 1
            self._close_if_done(span.source)

    def close_open_files(self) -> bool:
        """Close every open file as partially read. Return False if the state then omits a written segment."""
        files = list(self._files.values())
        for file in files:
            self._close_file(FileReadResult(file, "stopped", retryable=True))
        listed = _collect_spans(self.state.iter_segments())
        return all(segment.span in listed for file in files for segment in self.stored_segments.get(file.uri, ()))

    def _record_failure(self, failure: RunFailure, retryable: bool) -> None:
        assert failure.source is not None
        self.failures[failure.source].append(failure)
        if retryable:
            self.retryable_uris.add(failure.source)

    def _close_if_done(self, source: str) -> None:
        if source in self._read_results and not self._pending_span_counts[source]:
            self._close_file(self._read_results[source])

    def _close_file(self, read_result: FileReadResult) -> None:
        source = read_result.file.uri
        del self._files[source], self._pending_span_counts[source]
        self._read_results.pop(source, None)
        entry = SourceFileState(
            None, sorted(self._current_segments.pop(source, []), key=lambda segment: segment.span.first)
        )
        sample_seed, entry.missing_column_count = self.get_row_selection(source)
        entry.sample_seed, entry.signature = None if sample_seed == source else sample_seed, read_result.signature
        stored = self.state.sources.get(source)
        if source not in self.failures and not read_result.error:
            entry.version = read_result.file.version
        elif any(failure.rows for failure in self.failures.get(source, ())):
            entry.last_failure = "given up"
        elif read_result.retryable and stored:
            entry.last_failure = stored.last_failure
        # A partially read file may add rows to its stored ones, but never replaces any.
        if read_result.error and stored and _collect_spans(stored.segments) - _collect_spans(entry.segments):
            last_failure = entry.last_failure if read_result.retryable else "discarded"
            entry = replace(stored, version=None, last_failure=last_failure)
        elif self.signature_origins is not None:
            origin = self.signature_origins.get(source)
            entry.origin = stored.origin if stored and origin == source else origin
        elif entry.segments:
            is_continued = stored and stored.version and _collect_spans(stored.segments[:1]) == {entry.segments[0].span}
            if not is_continued:
                entry.origin = self._origins.assign_origin(source, entry.segments)
            entry.origin = entry.origin or (stored.origin if stored else None)
        if entry.version or entry.segments or entry.last_failure or stored:
            self.state.sources[source] = entry


def _collect_spans(segments: Iterable[Segment]) -> set[RowRange]:
    return {segment.span for segment in segments}
