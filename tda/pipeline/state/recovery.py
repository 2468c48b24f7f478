"""Recover unlisted shards at the start of a run, and commit its state and snapshot at the end."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

from tda.errors import UsageError
from tda.pipeline.state.model import OutputState, Segment, SourceFileState
from tda.pipeline.state.snapshot import delete_expired_shards, publish_snapshot, retire_shards
from tda.pipeline.state.store import UNREADABLE_SHARD_ERRORS, OutputDirectory, StateFile

_FOOTER_THREADS = 16
_DELETE_BATCH_SIZE = 100


def read_orphan_segments(output: OutputDirectory, state: OutputState, existing_shards: set[str]) -> list[Segment]:
    """Return the segments that an interrupted run wrote but did not record in `state`.

    Raise UsageError if one of `existing_shards` belongs to another output.
    """
    partly_listed = {
        name for name, live_segments in state.group_by_shard().items() if _has_unlisted_rows(live_segments)
    }
    names = sorted((existing_shards - state.get_shard_names() | partly_listed) - state.reported_shards)
    if not names:
        return []
    if state.settings is None:
        raise UsageError(
            f"{output.uri} contains shards but not {output.state_uri}. Restore it, or pass a new directory as --out."
        )

    def read_segments(name: str) -> list[Segment]:
        try:
            return output.read_segments(name, state)
        except UNREADABLE_SHARD_ERRORS:
            return []

    with ThreadPoolExecutor(_FOOTER_THREADS) as pool:
        stored_segments = [segment for segments in pool.map(read_segments, names) for segment in segments]
    listed = {segment.span for segment in state.iter_segments()}
    return sorted(
        (segment for segment in stored_segments if segment.span not in listed), key=lambda orphan: orphan.span
    )


def recover_orphan_segments(output: OutputDirectory, state: OutputState, existing_shards: set[str]) -> list[Segment]:
    """Return `read_orphan_segments`, and add those of the files that `state` lacks to it.

    They then survive a run that does not read those files.
    """
    orphans = read_orphan_segments(output, state, existing_shards)
    new_sources: dict[str, list[Segment]] = defaultdict(list)
    for segment in orphans:
        if segment.span.source not in state.sources:
            recovered = new_sources[segment.span.source]
            if not recovered or not recovered[-1].span.has_overlap(segment.span):
                recovered.append(segment)
    state.sources.update((source, SourceFileState(None, segments)) for source, segments in new_sources.items())
    return orphans


def commit_state(state_file: StateFile, existing_shards: set[str]) -> None:
    """Save the state and publish its snapshot. Then delete the `existing_shards` that it does not list.

    Each step requires that this run still owns the output.
    """
    output, run_id, live_shards = state_file.output, state_file.state.run_id, state_file.state.get_shard_names()
    state_file.save_state()
    if output.has_snapshots:
        publish_snapshot(output, run_id, live_shards)
        delete_expired_shards(output)
    for batch in batched(sorted(existing_shards - live_shards), _DELETE_BATCH_SIZE, strict=False):
        if output.has_snapshots:
            retire_shards(output, batch)
        output.check_owner(run_id)
        output.storage.delete_files(map(output.get_shard_uri, batch))
    for directory in (output.kind, "state"):
        output.storage.delete_temporary_files(f"{output.uri}/{directory}")


def _has_unlisted_rows(live_segments: list[Segment]) -> bool:
    return sum(segment.span.row_count for segment in live_segments) < live_segments[0].shard_rows
