"""Copy stored segments to new shards: to drop obsolete rows, update derived columns, or merge small shards."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from tda.pipeline.assembly import add_missing_kept_columns, slice_segment
from tda.pipeline.options import decode_input_settings
from tda.pipeline.state.model import OutputState, Segment
from tda.pipeline.state.store import UNREADABLE_SHARD_ERRORS
from tda.pipeline.state.writer import ShardWriter

_MAX_MERGED_BYTES = 1 << 25
_MAX_MERGED_SHARDS = 1024
_MAX_ROW_COUNT_RATIO = 2


class RewriteResult(NamedTuple):
    """The `segments` of a new shard, and the input shards that were missing or corrupt."""

    segments: list[Segment]
    damaged_shards: list[str]


def plan_outdated_rewrites(state: OutputState, postprocess_digest: str) -> list[list[Segment]]:
    """Return the segments of each shard to write, such that no shard keeps an obsolete or outdated row."""
    batches: list[list[Segment]] = []
    for segments in state.group_by_shard().values():
        shard_rows = segments[0].shard_rows
        current_row_count = sum(
            segment.span.row_count for segment in segments if segment.postprocess_digest == postprocess_digest
        )
        if current_row_count == shard_rows:
            segments = [segment for segment in segments if segment.postprocess_digest != postprocess_digest]
        # The copies of a file refer to the same rows, so a shard's segments may add up to more rows than it has.
        batches += _split_segments(sorted(segments, key=lambda segment: segment.offset), shard_rows)
    return batches


def plan_merges(
    state: OutputState, shard_sizes: Mapping[str, int], target_rows: int, postprocess_digest: str
) -> list[list[Segment]]:
    """Return the segments of each shard that merges shards with less than half of `target_rows` rows.

    Shards are merged in the order of their sources, so that pruning a range of files rewrites few shards. Those that
    `shard_sizes` lacks are skipped, and so are the outdated ones that an unfinished run has yet to rewrite.
    """
    small_shards = sorted(
        (min(segment.span for segment in segments), name, segments)
        for name, segments in state.group_by_shard().items()
        if 2 * segments[0].shard_rows < target_rows
        and 2 * shard_sizes.get(name, _MAX_MERGED_BYTES) < _MAX_MERGED_BYTES
        and all(segment.postprocess_digest == postprocess_digest for segment in segments)
        and sum(segment.span.row_count for segment in segments) == segments[0].shard_rows
    )
    groups: list[list[list[Segment]]] = [[]]
    row_count = byte_count = 0
    for _, name, segments in small_shards:
        row_count, byte_count = row_count + segments[0].shard_rows, byte_count + shard_sizes[name]
        if row_count > target_rows or byte_count > _MAX_MERGED_BYTES or len(groups[-1]) == _MAX_MERGED_SHARDS:
            groups.append([])
            row_count, byte_count = segments[0].shard_rows, shard_sizes[name]
        groups[-1].append(segments)
    return [
        sorted((segment for segments in group for segment in segments), key=lambda segment: segment.span)
        for group in map(_exclude_largest_shards, groups)
        if len(group) > 1
    ]


def rewrite_segments(writer: ShardWriter, segments: Sequence[Segment]) -> RewriteResult:
    """Write the rows of `segments` as one new shard, except those whose shard is damaged."""
    tables, damaged_shards = {}, []
    for name in dict.fromkeys(segment.shard for segment in segments):
        try:
            tables[name] = writer.output.read_shard(name)
        except UNREADABLE_SHARD_ERRORS:
            damaged_shards.append(name)
    if not (readable := [segment for segment in segments if segment.shard in tables]):
        return RewriteResult([], damaged_shards)
    rows = pa.concat_tables(
        (slice_segment(tables[segment.shard], segment) for segment in readable), promote_options="default"
    )
    rows = add_missing_kept_columns(rows, decode_input_settings(writer.settings)[0], writer.job.columns)
    new_segments = writer.write([segment.span for segment in readable], rows.combine_chunks(), sorted(tables))
    return RewriteResult(new_segments, damaged_shards)


def _exclude_largest_shards(shards: list[list[Segment]]) -> list[list[Segment]]:
    """Return `shards` without any that has over `_MAX_ROW_COUNT_RATIO` times the rows of all other returned shards.

    A merge then grows each shard by a constant factor, so a row is rewritten a logarithmic number of times.
    """
    shards = sorted(shards, key=lambda segments: segments[0].shard_rows)
    row_counts = [segments[0].shard_rows for segments in shards]
    while row_counts and row_counts.pop() > _MAX_ROW_COUNT_RATIO * sum(row_counts):
        shards.pop()
    return shards


def _split_segments(segments: Iterable[Segment], max_rows: int) -> Iterator[list[Segment]]:
    batch: list[Segment] = []
    row_count = 0
    for segment in segments:
        if batch and row_count + segment.span.row_count > max_rows:
            yield batch
            batch, row_count = [], 0
        batch.append(segment)
        row_count += segment.span.row_count
    if batch:
        yield batch
