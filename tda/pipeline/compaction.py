"""Merge the small shards of an output, even while a run is writing to it."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from tda.errors import UsageError
from tda.pipeline.job import Job
from tda.pipeline.maintenance import rewrite_outdated_shards, run_rewrites
from tda.pipeline.options import ResourceSettings
from tda.pipeline.progress import ProgressCallback
from tda.pipeline.state.recovery import commit_state, read_orphan_segments
from tda.pipeline.state.rewriting import plan_merges
from tda.pipeline.state.staging import StagingWriter, adopt_staged_shards, delete_staged_shards, read_staged_shards
from tda.pipeline.state.store import RunSupersededError, StateFile
from tda.pipeline.state.tracker import RunFailure


@dataclass(frozen=True)
class CompactionResult:
    """The number of shards before and after a compaction, and a failure for each source with a damaged shard.

    `staged_shard_count` merged shards are left for a run to commit.
    """

    old_shard_count: int
    new_shard_count: int
    staged_shard_count: int
    failures: list[RunFailure]


def compact_output(
    job: Job, state_file: StateFile, target_rows: int, resources: ResourceSettings, on_progress: ProgressCallback
) -> CompactionResult:
    """Merge the shards that have less than half of `target_rows` rows, and commit them unless a run is unfinished.

    A compaction never takes the output from a run, and a run may take it from a compaction at any time.
    """
    old_shard_count = len(state_file.state.get_shard_names())
    damaged_shards = _stage_merges(job, state_file, target_rows, resources, on_progress)
    lost_sources: list[str] = []
    state_file.reload_state()
    if state_file.has_last_summary() and state_file.state.postprocess_settings == job.postprocess_settings:
        with suppress(RunSupersededError):
            lost_sources = _commit_merges(job, state_file, damaged_shards, resources, on_progress)
        state_file.reload_state()
    return CompactionResult(
        old_shard_count,
        len(state_file.state.get_shard_names()),
        sum(bool(shard.replacements) for shard in read_staged_shards(state_file)),
        list(map(RunFailure.from_damaged_source, lost_sources)),
    )


def _stage_merges(
    job: Job, state_file: StateFile, target_rows: int, resources: ResourceSettings, on_progress: ProgressCallback
) -> set[str]:
    """Merge the shards that no staged shard replaces yet. Return those that were missing or corrupt."""
    merged_shards = {name for shard in read_staged_shards(state_file) for name, _ in shard.replacements}
    shard_sizes = {
        name: size for name, size in state_file.output.list_shard_sizes().items() if name not in merged_shards
    }
    batches = plan_merges(state_file.state, shard_sizes, target_rows, job.postprocess_digest)
    results = run_rewrites(StagingWriter, job, state_file, batches, resources, on_progress)
    return {name for result in results for name in result.damaged_shards}


def _commit_merges(
    job: Job,
    state_file: StateFile,
    damaged_shards: set[str],
    resources: ResourceSettings,
    on_progress: ProgressCallback,
) -> list[str]:
    """Claim the output and commit the staged shards. Return the sources that lost rows to a damaged shard."""
    output, state = state_file.output, state_file.state
    existing_shards = output.list_shards()
    # A shard that a run deleted during the merge is no longer in the state.
    lost_sources = state.drop_missing_shards(existing_shards - damaged_shards)
    # An interrupted compaction may have left shards to delete, or an outdated snapshot.
    if not (lost_sources or state.summary_run_id or read_staged_shards(state_file)):
        return []
    try:
        # This rejects foreign shards, which the commit would delete. A run that starts now may reuse the orphans.
        orphan_shards = {segment.shard for segment in read_orphan_segments(output, state, existing_shards)}
    except UsageError:
        output.check_owner(state.run_id)  # a later run may have changed the settings
        raise
    state_file.claim_output(datetime.now(UTC), writes_summary=False)
    staged_shards = adopt_staged_shards(state_file)
    existing_shards = output.list_shards() - orphan_shards
    lost_sources += rewrite_outdated_shards(job, state_file, resources, on_progress)
    commit_state(state_file, existing_shards)
    delete_staged_shards(output, staged_shards)
    return lost_sources
