"""Count the rows added to an output since its last summary. A row that only moved is not added."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from tda.pipeline.assembly import TEXT_DIGEST
from tda.pipeline.job import Job
from tda.pipeline.state.model import OutputState, ReportedSegment, Segment
from tda.pipeline.state.store import UNREADABLE_SHARD_ERRORS, OutputDirectory
from tda.pipeline.state.writer import count_segment_rows

_MAX_DIGESTS_PER_PASS = 1 << 21


def match_reported_rows(output: OutputDirectory, state: OutputState) -> None:
    """Update `state.reported_segments` to mark the current rows that the last summary already counted.

    A segment counts as reported if any file has lost a reported segment with the same digest, and a single row if its
    own file has lost a reported row with the same text. This reads the replaced shards, so call it before they are
    deleted.
    """

    @lru_cache(maxsize=2)
    def read_shard_digests(name: str) -> np.ndarray:
        return output.read_footer_columns(name)[TEXT_DIGEST].to_numpy()

    def read_digests(segment: Segment) -> np.ndarray:
        try:
            return read_shard_digests(segment.shard)[segment.offset : segment.offset + segment.span.row_count]
        except UNREADABLE_SHARD_ERRORS:
            return np.empty(0, np.uint64)

    current_spans = {segment.span for segment in state.iter_segments()}
    reported_bits = {}
    removed_by_digest: dict[str, list[ReportedSegment]] = defaultdict(list)
    for entries in state.reported_segments.values():
        for entry in entries:
            if (span := entry.segment.span) in current_spans:
                reported_bits[span] = entry.row_bits
            else:
                removed_by_digest[span.digest].append(entry)
    for segment in state.iter_segments() if removed_by_digest else ():
        if segment.span not in reported_bits and (moved := removed_by_digest.get(segment.span.digest)):
            reported_bits[segment.span] = moved.pop().row_bits
    removed_by_source: dict[str, list[ReportedSegment]] = defaultdict(list)
    for entries in removed_by_digest.values():
        for entry in entries:
            removed_by_source[entry.segment.span.source].append(entry)

    state.reported_segments = {}
    for uri, source in state.sources.items():
        current = [ReportedSegment(segment, reported_bits.get(segment.span, 0)) for segment in source.segments]
        removed = removed_by_source.get(uri, [])
        pass_count = -(-sum(entry.segment.span.row_count for entry in removed) // _MAX_DIGESTS_PER_PASS)
        for pass_index in range(pass_count):
            current = _match_digests(removed, current, read_digests, pass_index, pass_count)
        state.reported_segments[uri] = [entry for entry in current if entry.row_bits]


def _match_digests(
    removed: list[ReportedSegment],
    current: list[ReportedSegment],
    read_digests: Callable[[Segment], np.ndarray],
    pass_index: int,
    pass_count: int,
) -> list[ReportedSegment]:
    """Return `current` with one more row marked as reported for each row of `removed` that has the same text.

    To bound memory, a pass handles only the digests that equal `pass_index` modulo `pass_count`.
    """
    unmatched_counts: Counter[int] = Counter()
    for entry in removed:
        text_digests = read_digests(entry.segment)
        unmatched_counts.update(
            text_digests[entry.to_mask()[: len(text_digests)] & (text_digests % pass_count == pass_index)].tolist()
        )
    matched = []
    for entry in current:
        row_bits = entry.row_bits
        if not entry.is_complete:
            for row_index, text_digest in enumerate(read_digests(entry.segment).tolist()):
                if unmatched_counts.get(text_digest) and not row_bits >> row_index & 1:
                    unmatched_counts[text_digest] -= 1
                    row_bits |= 1 << row_index
        matched.append(ReportedSegment(entry.segment, row_bits))
    return matched


def count_added_rows(output: OutputDirectory, state: OutputState, job: Job) -> Counter[str]:
    """Sum the counters of the rows that no summary has reported. Call `match_reported_rows` first.

    A shard is read only for a segment that has both reported and added rows.
    """
    reported = {entry.segment.span: entry for entries in state.reported_segments.values() for entry in entries}
    counts: Counter[str] = Counter()
    for segment in state.iter_segments():
        if segment.span not in reported:
            counts.update(segment.counts)
        elif not reported[segment.span].is_complete:
            rows = output.read_shard(segment.shard).slice(segment.offset, segment.span.row_count)
            counts.update(count_segment_rows(rows.filter(~reported[segment.span].to_mask()), job))
    return counts
