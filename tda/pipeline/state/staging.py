"""Merged shards that a compaction has written outside the output, and that the output's next commit adopts.

Staging needs no ownership of the output, so it can overlap a run. Only the owner changes the state.
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from tda.io.storage import StorageError, join_uri
from tda.pipeline.state.fingerprint import compute_fingerprint
from tda.pipeline.state.model import RowRange, Segment
from tda.pipeline.state.store import UNREADABLE_SHARD_ERRORS, OutputDirectory, StateFile
from tda.pipeline.state.writer import ShardWriter

_THREADS = 16


class StagedShard(NamedTuple):
    """`replacements` maps the shard and range of each current segment that `name` has merged to its new segment."""

    name: str
    replacements: dict[tuple[str, RowRange], Segment]


class StagingWriter(ShardWriter):
    """Write shards to the staging directory of `output`, whichever run owns it."""

    def store_shard(self, name: str, data: bytes) -> None:
        self.output.storage.write(_get_staging_directory(self.output).get_shard_uri(name), data)


def read_staged_shards(state_file: StateFile) -> list[StagedShard]:
    """Return all staged shards. One that is unreadable, or has other settings than the state, replaces nothing."""
    directory, state = _get_staging_directory(state_file.output), state_file.state
    if not (state.settings and (names := sorted(directory.list_shards()))):
        return []
    fingerprint = compute_fingerprint(state.settings)
    current_shards = {segment.span: segment.shard for segment in state.iter_segments()}

    def read_shard(name: str) -> StagedShard:
        with suppress(StorageError, *UNREADABLE_SHARD_ERRORS):
            if (footer := directory.read_footer(name)) and footer.fingerprint == fingerprint:
                replacements = {
                    (shard, segment.span): segment
                    for segment in footer.segments
                    if (shard := current_shards.get(segment.span, "")) in footer.parent_shards
                }
                return StagedShard(name, replacements)
        return StagedShard(name, {})

    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(read_shard, names))


def adopt_staged_shards(state_file: StateFile) -> list[str]:
    """Copy the staged shards to the output, and point the state's segments to them. Return all staged names.

    A shard may have rows that changed since it was merged, so rewrite the outdated shards before the commit.
    """
    output, state = state_file.output, state_file.state
    directory, staged_shards = _get_staging_directory(output), read_staged_shards(state_file)

    def copy_shard(shard: StagedShard) -> dict[tuple[str, RowRange], Segment]:
        with suppress(StorageError):  # the rows remain in their shards
            output.check_owner(state.run_id)
            output.storage.copy_file(directory.get_shard_uri(shard.name), output.get_shard_uri(shard.name))
            return shard.replacements
        return {}

    with ThreadPoolExecutor(_THREADS) as pool:
        copied = pool.map(copy_shard, [shard for shard in staged_shards if shard.replacements])
        replacements = {key: segment for shard_replacements in copied for key, segment in shard_replacements.items()}
    for uri in {span.source for _, span in replacements}:
        source = state.sources[uri]
        source.segments = [replacements.get((segment.shard, segment.span), segment) for segment in source.segments]
    return [shard.name for shard in staged_shards]


def delete_staged_shards(output: OutputDirectory, names: Iterable[str]) -> None:
    with suppress(StorageError):  # a later commit deletes them
        output.storage.delete_files(map(_get_staging_directory(output).get_shard_uri, names))


def _get_staging_directory(output: OutputDirectory) -> OutputDirectory:
    return replace(output, uri=join_uri(output.uri, "state", "merged"))
