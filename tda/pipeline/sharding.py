"""Read input files and split their new rows into shards, in bounded memory."""

from bisect import bisect_left
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import NamedTuple

import orjson
import xxhash

from tda.errors import TdaError
from tda.io.listing.skip_rules import SkippedMembers
from tda.io.readers.any_format import RecordReader
from tda.io.readers.parts import PartLayout, plan_parts
from tda.io.rows import Row, RowReader
from tda.io.storage import StorageError, StoredFile, is_s3
from tda.pipeline.job import Job
from tda.pipeline.options import InputSettings
from tda.pipeline.sampling import SIGNATURE_ROWS, PrefixHasher, Signature, make_row_sampler
from tda.pipeline.state.model import RowRange, RowSelection, Segment
from tda.pipeline.state.moves import ContentIndex

_MAX_SHARD_BYTES = 1 << 25
_WINDOWS_PER_ROW = 4
_SMALL_OBJECT_BYTES = 1 << 16
_PREFETCH_OBJECT_COUNT = 16


@dataclass
class ShardPlan:
    """The row ranges of a shard to score, without the rows' content.

    `cache_segments` are stored segments near those ranges, which may have results for the same texts. `input_bytes` is
    the input size that the shard accounts for in progress reports.
    """

    spans: list[RowRange] = field(default_factory=list)
    cache_segments: list[Segment] = field(default_factory=list)
    input_bytes: float = 0

    @property
    def row_count(self) -> int:
        return sum(span.row_count for span in self.spans)


@dataclass
class FileReadResult:
    """The outcome of reading one file. `retryable` is true if `error` may be transient.

    Only a sampled file that was read from its start has a `signature`.
    """

    file: StoredFile
    error: str | None = None
    retryable: bool = False
    skipped_members: SkippedMembers = field(default_factory=SkippedMembers)
    signature: Signature = field(default_factory=list)


class FileSplit(NamedTuple):
    """The parts of a large file, and the stored ranges of other files that start with the same rows."""

    layout: PartLayout
    other_spans: list[RowRange]


@dataclass(frozen=True)
class FilePart:
    """The part number `index` of a file, from `start` to `stop` as in `ReadOptions.part`.

    Its first row has the index `first_row`. The reader handles the indices in `rows`, or only counts the part's rows if
    that is None. `fractions` locate the part in the file, for progress reports.
    """

    index: int
    start: int
    stop: int | None
    first_row: int = 0
    rows: range | None = None
    fractions: tuple[float, float] = (0, 1)
    other_spans: Sequence[RowRange] = ()
    attempt: int = 1


@dataclass
class ShardReadResult:
    """One shard from a reader, possibly empty, and the reader's progress since its previous result.

    `finished_files` are the files whose last new rows are in this shard or an earlier one. `unchanged_segments` are the
    stored segments that still match the input, and `copied_spans` are ranges that another file has stored with the same
    digest. `skipped_bytes` is the input size that needs no scoring. A reader that returns `split` or `part_row_count`
    has made no shard.
    """

    shard: ShardPlan = field(default_factory=ShardPlan)
    unchanged_segments: list[Segment] = field(default_factory=list)
    copied_spans: list[RowRange] = field(default_factory=list)
    finished_files: list[FileReadResult] = field(default_factory=list)
    skipped_bytes: float = 0
    is_last: bool = False
    split: FileSplit | None = None
    part_row_count: int | None = None


@dataclass(frozen=True)
class FileGroup:
    """The files assigned to one reader.

    `stored_segments` maps a URI to its segments, which may overlap. The files in `previously_failed_uris` were corrupt
    in the last run, so each is read to its end before any of its rows is scored. `content_index` covers the stored
    rows of all files. A group of one file may be restricted to a `part`, or have `part_bytes`, which asks the reader to
    return a `FileSplit` if the format allows it. `selections` has an entry for each file.
    """

    files: list[StoredFile]
    stored_segments: dict[str, list[Segment]]
    previously_failed_uris: set[str]
    content_index: ContentIndex
    selections: Mapping[str, RowSelection]
    part: FilePart | None = None
    part_bytes: int | None = None


class _HashedRow(NamedTuple):
    row: Row
    digest: bytes
    size: int


def hash_row(row: Row, missing_column_count: int = 0) -> _HashedRow:
    """Hash `row` without its last `missing_column_count` values, which are null in the returned row."""
    if missing_column_count:
        hashed = hash_row(row._replace(values=row.values[:-missing_column_count]))
        return hashed._replace(row=row._replace(values=hashed.row.values + (None,) * missing_column_count))
    content = orjson.dumps(tuple(row))
    return _HashedRow(row, xxhash.xxh3_128_digest(content), len(content))


def combine_row_digests(digests: Iterable[bytes]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(digests))


class ShardBuilder:
    """Iterate over the shards of a file group, as pairs of a `ShardReadResult` and the shard's rows."""

    def __init__(self, group: FileGroup, inputs: InputSettings, job: Job, shard_rows: int) -> None:
        self._group, self._inputs, self._job, self._shard_rows = group, inputs, job, shard_rows
        self._result = ShardReadResult()
        self._rows: list[Row] = []
        self._span_rows: list[_HashedRow] = []
        self._byte_count = self._window_count = 0
        self.read_row_count = 0  # the driver polls it to detect a stalled reader

    def __iter__(self) -> Iterator[tuple[ShardReadResult, list[Row]]]:
        part = self._group.part
        if part and part.rows is None:
            self._count_part_rows(part)
        elif not (self._group.part_bytes and self._plan_split(self._group.part_bytes)):
            yield from self._read_files()
        self._result.is_last = True
        yield self._close_shard()

    def _plan_split(self, part_bytes: int) -> bool:
        """Set the result's `split` and return True, unless the group's file needs a single reader."""
        [file] = self._group.files
        if file.uri in self._group.previously_failed_uris:
            return False
        read_result, layout = FileReadResult(file), None
        with _record_errors(read_result):
            layout = plan_parts(file, self._inputs.read_settings.build_options(self._inputs.endpoint), part_bytes)
        if layout is None:
            return False
        with closing(self._hash_sampled_rows(self._create_reader(file), read_result)) as rows:
            other_spans, first_rows = self._find_other_spans(file.uri, rows)
            next(first_rows, None)  # a file without the text column fails here, and not in each part
        self._result.split = None if read_result.error else FileSplit(layout, other_spans)
        return self._result.split is not None

    def _count_part_rows(self, part: FilePart) -> None:
        [file] = self._group.files
        options = replace(self._inputs.read_settings.build_options(self._inputs.endpoint), part=(part.start, part.stop))
        self._result.finished_files.append(read_result := FileReadResult(file))
        with _record_errors(read_result):
            for _ in RecordReader(file, options).iter_records():
                self.read_row_count += 1
            self._result.part_row_count = self.read_row_count

    def _read_files(self) -> Iterator[tuple[ShardReadResult, list[Row]]]:
        for file, reader, rows in self._open_files():
            read_result = FileReadResult(file, skipped_members=reader.skipped_members)
            if file.uri in self._group.previously_failed_uris:
                deque(self._hash_sampled_rows(self._create_reader(file), read_result), maxlen=0)
            yield from self._split_file(read_result, reader, () if read_result.error else rows)

    def _split_file(
        self, read_result: FileReadResult, reader: RowReader, rows: Iterable[Row]
    ) -> Iterator[tuple[ShardReadResult, list[Row]]]:
        source = read_result.file.uri
        stored_segments = sorted(self._group.stored_segments.get(source, []), key=lambda segment: segment.span.first)
        part = self._group.part
        position, end_position = (fraction * read_result.file.size for fraction in (part.fractions if part else (0, 1)))
        new_row_count = unchanged_row_count = 0
        segments_by_span = {segment.span: segment for segment in stored_segments}
        if part and part.rows is not None:
            rows = islice(rows, part.rows.start - part.first_row, part.rows.stop - part.first_row)
        hashed_rows: Iterator[_HashedRow] = self._hash_sampled_rows(rows, read_result)
        other_spans, hashed_rows = (
            (part.other_spans, hashed_rows) if part else self._find_other_spans(source, hashed_rows)
        )
        for item in _match_spans(hashed_rows, [*_sort_by_length(segments_by_span), *_sort_by_length(other_spans)]):
            if isinstance(item, RowRange):
                if item in segments_by_span:
                    self._result.unchanged_segments.append(segments_by_span[item])
                else:
                    self._result.copied_spans.append(item)
                unchanged_row_count += item.row_count
                self._close_span(source, stored_segments)
                continue
            new_row_count += 1
            self._span_rows.append(item)
            self._rows.append(item.row)
            self._byte_count += item.size
            self._window_count += self._job.estimate_window_count(item.row.text or "")
            if self._is_shard_full():
                self._close_span(source, stored_segments)
                next_position = min(max(reader.fraction_read * read_result.file.size, position), end_position)
                self._add_input_bytes(next_position - position, new_row_count, unchanged_row_count)
                position, new_row_count, unchanged_row_count = next_position, 0, 0
                yield self._close_shard()
        self._close_span(source, stored_segments)
        self._add_input_bytes(end_position - position, new_row_count, unchanged_row_count)
        self._result.finished_files.append(read_result)

    def _find_other_spans(self, source: str, rows: Iterator[_HashedRow]) -> tuple[list[RowRange], Iterator[_HashedRow]]:
        """Return the stored ranges of the files that start with the same `rows`, and an iterator over all `rows`."""
        index, first_rows, size = self._group.content_index, list[_HashedRow](), 0
        while len(first_rows) < index.max_prefix_rows and size < _MAX_SHARD_BYTES and (row := next(rows, None)):
            first_rows.append(row)
            size += row.size
        spans = index.find_spans(source, (row.digest for row in first_rows)) if first_rows else []
        return spans, chain(iter(first_rows), rows)

    def _add_input_bytes(self, size: float, new_row_count: int, unchanged_row_count: int) -> None:
        """Divide `size` input bytes between the current shard and the skipped bytes, in proportion to the rows."""
        new_bytes = size * new_row_count / max(new_row_count + unchanged_row_count, 1)
        self._result.shard.input_bytes += new_bytes
        self._result.skipped_bytes += size - new_bytes

    def _is_shard_full(self) -> bool:
        return (
            len(self._rows) >= self._shard_rows
            or self._window_count >= _WINDOWS_PER_ROW * self._shard_rows
            or self._byte_count >= _MAX_SHARD_BYTES
        )

    def _close_span(self, source: str, stored_segments: list[Segment]) -> None:
        rows, self._span_rows = self._span_rows, []
        # An invalid last row may be a partially written line. As a span of its own, it leaves the others reusable.
        split_index = -1 if rows and rows[-1].row.status == "invalid" else len(rows)
        for span_rows in filter(None, (rows[:split_index], rows[split_index:])):
            self._add_span(source, span_rows, stored_segments)

    def _add_span(self, source: str, rows: list[_HashedRow], stored_segments: list[Segment]) -> None:
        span = RowRange(source, rows[0].row.row_index, rows[-1].row.row_index, len(rows), _compute_span_digest(rows))
        start, end = (
            bisect_left(stored_segments, row, key=lambda segment: segment.span.first)
            for row in (span.first, span.last + 1)
        )
        nearby = stored_segments[max(start - 2, 0) : end + 1]
        self._result.shard.spans.append(span)
        self._result.shard.cache_segments += [
            segment for segment in nearby if segment.span.has_overlap(span, self._shard_rows)
        ]

    def _close_shard(self) -> tuple[ShardReadResult, list[Row]]:
        closed = self._result, self._rows
        self._result, self._rows, self._byte_count, self._window_count = ShardReadResult(), [], 0, 0
        return closed

    def _hash_sampled_rows(self, rows: Iterable[Row], read_result: FileReadResult) -> Generator[_HashedRow]:
        """Yield the sampled `rows` with their digests. An exception ends them, and is recorded in `read_result`."""
        sample_seed, missing_column_count = self._group.selections[read_result.file.uri]
        is_sampled, hasher = make_row_sampler(sample_seed, self._inputs.sample), PrefixHasher()
        remaining_signature_rows = SIGNATURE_ROWS if self._inputs.sample < 1 and not self._group.part else 0
        with _record_errors(read_result):
            for row in rows:
                self.read_row_count += 1
                if remaining_signature_rows > 0:
                    hasher.add_row(row)
                if is_sampled(row.row_index):
                    remaining_signature_rows -= 1
                    yield hash_row(row, missing_column_count)
        read_result.signature = hasher.get_signature()

    def _create_reader(self, file: StoredFile) -> RowReader:
        last_segment = max(
            self._group.stored_segments.get(file.uri, ()), key=lambda segment: segment.span.last, default=None
        )
        # An invalid row in the last segment may be a partially written last line.
        stored_row_count = last_segment.span.last + (not last_segment.counts.get("invalid")) if last_segment else 0
        part = self._group.part
        location = ((part.start, part.stop), part.first_row) if part else (None, 0)
        return RowReader(file, self._inputs.read_settings, self._inputs.endpoint, stored_row_count, *location)

    def _open_files(self) -> Iterator[tuple[StoredFile, RowReader, Iterable[Row]]]:
        """Yield each file with its reader and rows. Small S3 objects are prefetched to hide the request latency."""
        lookahead: deque[tuple[StoredFile, RowReader, Iterable[Row]]] = deque()
        with ThreadPoolExecutor(_PREFETCH_OBJECT_COUNT) as pool:
            for file in self._group.files:
                reader = self._create_reader(file)
                is_small = is_s3(file.uri) and file.size <= _SMALL_OBJECT_BYTES
                lookahead.append((file, reader, _prefetch_rows(reader, pool) if is_small else reader))
                if len(lookahead) > _PREFETCH_OBJECT_COUNT:
                    yield lookahead.popleft()
            yield from lookahead


@contextmanager
def _record_errors(read_result: FileReadResult) -> Iterator[None]:
    """Record an exception in `read_result`, since one unreadable file must not stop the others."""
    try:
        yield
    except Exception as error:
        read_result.error = str(error) if isinstance(error, TdaError) else f"cannot read it: {error!r}"
        read_result.retryable = isinstance(error, StorageError)


def _prefetch_rows(reader: RowReader, pool: ThreadPoolExecutor) -> Iterator[Row]:
    """Return the rows of `reader`, and start reading the first one in `pool` now."""
    rows = iter(reader)

    def iter_rows(first: Future[Row | None]) -> Iterator[Row]:
        if (row := first.result()) is not None:
            yield row
            yield from rows

    return iter_rows(pool.submit(next, rows, None))


def _sort_by_length(spans: Iterable[RowRange]) -> list[RowRange]:
    return sorted(spans, key=lambda span: -span.row_count)


def _match_spans(rows: Iterator[_HashedRow], spans: Iterable[RowRange]) -> Iterator[_HashedRow | RowRange]:
    """Yield `rows`, replacing each range of them with the first of `spans` that has its digest."""
    spans_by_first_row: dict[int, list[RowRange]] = {}
    for span in spans:
        spans_by_first_row.setdefault(span.first, []).append(span)
    lookahead: deque[_HashedRow] = deque()
    while row := lookahead.popleft() if lookahead else next(rows, None):
        for span in spans_by_first_row.get(row.row.row_index, ()):
            # No span is larger than a shard, so rows beyond that size cannot match one.
            size = sum(item.size for item in lookahead)
            while len(lookahead) < span.row_count - 1 and size < _MAX_SHARD_BYTES and (next_row := next(rows, None)):
                lookahead.append(next_row)
                size += next_row.size
            if _compute_span_digest([row, *islice(lookahead, span.row_count - 1)]) == span.digest:
                lookahead = deque(islice(lookahead, span.row_count - 1, None))
                yield span
                break
        else:
            yield row


def _compute_span_digest(rows: list[_HashedRow]) -> str:
    return combine_row_digests(row.digest for row in rows)
