"""Run a job: find the new rows, score them, commit the state and write the summary."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial

from tda.errors import TdaError, UsageError
from tda.io.listing.inputs import InputListing, list_inputs
from tda.io.listing.skip_rules import SkippedMembers
from tda.io.output_names import find_common_directory
from tda.io.rows import check_inputs, find_unsupported_files
from tda.io.storage import NotFound, StorageError, StoredFile, get_storage, is_s3
from tda.pipeline.executor.cluster import require_absolute_paths
from tda.pipeline.executor.dispatcher import score_files
from tda.pipeline.executor.selection import is_small_input, open_executor
from tda.pipeline.job import Job
from tda.pipeline.maintenance import rewrite_outdated_shards
from tda.pipeline.moved_sources import drop_moved_sources
from tda.pipeline.options import InputSettings, ResourceSettings
from tda.pipeline.progress import ProgressCallback
from tda.pipeline.signatures import match_signatures
from tda.pipeline.state.added_rows import count_added_rows, match_reported_rows
from tda.pipeline.state.fingerprint import check_settings_match, compute_fingerprint, has_model_name_changed
from tda.pipeline.state.model import OutputState, Segment, sum_counts
from tda.pipeline.state.recovery import commit_state, recover_orphan_segments
from tda.pipeline.state.staging import adopt_staged_shards, delete_staged_shards
from tda.pipeline.state.store import RunSupersededError, StateFile
from tda.pipeline.state.summary import RowCounts, RunStats, RunSummary
from tda.pipeline.state.tracker import FileProgressTracker, RunFailure


@dataclass(frozen=True)
class RunPlan:
    """The work of one run. `shards` are the names in storage.

    `changed_files` are new, changed or incomplete. `files_to_read` are those, and the files that lack a kept column.
    """

    listing: InputListing
    changed_files: list[StoredFile]
    files_to_read: list[StoredFile]
    sources_to_prune: list[str]
    shards: set[str]


@dataclass
class _RunOutcome:
    """The results of a run so far. `moved` maps the old URI of a file to its new one."""

    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    stats: RunStats = field(default_factory=RunStats)
    moved: dict[str, str] = field(default_factory=dict)
    failures: dict[str, list[RunFailure]] = field(default_factory=dict)
    skipped_members: dict[str, SkippedMembers] = field(default_factory=dict)
    fatal_error: TdaError | None = None


def check_run_settings(job: Job, inputs: InputSettings, state_file: StateFile) -> None:
    """Raise UsageError if `job` or `inputs` contradict the stored settings. New kept columns are allowed."""
    if stored := state_file.state.settings:
        requested = inputs.inherit_settings(stored).omit_new_columns(stored).settings | job.requested_settings
        check_settings_match(stored, requested, state_file.output.uri)


def plan_run(job: Job, inputs: InputSettings, state_file: StateFile) -> RunPlan:
    """List and validate the inputs, and compare them with the state. Write nothing."""
    output, state = state_file.output, state_file.state
    require_absolute_paths(inputs.paths)
    check_run_settings(job, inputs, state_file)
    inputs = inputs.inherit_settings(state.settings)
    listing = _build_listing(inputs, output.uri)
    adds_columns = inputs != inputs.omit_new_columns(state.settings)
    if adds_columns or not state.sources:
        check_inputs(listing.files, inputs.read_settings, inputs.endpoint)

    shards = output.list_shards()
    state.drop_missing_shards(shards)
    versions = {uri: source.version for uri, source in state.sources.items()}
    changed_files = [file for file in listing.files if versions.pop(file.uri, None) != file.version]
    prunable = [] if listing.failures else versions
    sources_to_prune = {uri for uri in prunable if inputs.prune_unlisted or (inputs.prune and listing.is_selected(uri))}
    sources_to_prune.update(filter(listing.is_superseded, versions))
    if unsupported := find_unsupported_files(changed_files, inputs.read_settings, inputs.endpoint):
        listing.failures |= unsupported
        listing.files, changed_files = (
            [file for file in files if file.uri not in unsupported] for files in (listing.files, changed_files)
        )
        _require_files(listing)
    uris_to_read = {file.uri for file in (*changed_files, *_find_files_without_columns(listing.files, state))}
    files_to_read = [file for file in listing.files if adds_columns or file.uri in uris_to_read]
    return RunPlan(listing, changed_files, files_to_read, sorted(sources_to_prune), shards)


def _find_files_without_columns(files: list[StoredFile], state: OutputState) -> list[StoredFile]:
    return [file for file in files if (source := state.sources.get(file.uri)) and source.missing_column_count]


def is_input_deleted(uri: str, listing: InputListing, inputs: InputSettings) -> bool:
    """Return whether the file `uri`, which `listing` lacks, is known not to exist."""
    if not listing.failures and listing.is_selected(uri):
        return True
    if is_s3(uri) and not any(map(is_s3, listing.roots)):
        return False  # `inputs` do not determine its store
    try:
        get_storage(uri, inputs.endpoint).stat(uri)
    except StorageError as error:
        return isinstance(error, NotFound)
    return False


def list_input_files(inputs: InputSettings, output_uri: str | None) -> list[StoredFile]:
    """Return all files of `inputs`, for a caller that reads them itself. Raise TdaError on any listing failure."""
    require_absolute_paths(inputs.paths)
    listing = _build_listing(inputs, output_uri)
    if listing.failures:
        raise TdaError(" ".join(listing.failures.values()))
    return listing.files


def _build_listing(inputs: InputSettings, output_uri: str | None) -> InputListing:
    listing = list_inputs(
        inputs.paths,
        include=inputs.include,
        exclude=inputs.exclude,
        output=output_uri,
        endpoint=inputs.endpoint,
        reader_version=inputs.read_settings.reader_version,
    )
    if listing.unmatched:
        raise UsageError(" ".join(listing.unmatched.values()))
    _require_files(listing)
    return listing


def _require_files(listing: InputListing) -> None:
    if not listing.files:
        raise TdaError(" ".join(listing.failures.values()))


def run_job(
    job: Job, inputs: InputSettings, state_file: StateFile, resources: ResourceSettings, on_progress: ProgressCallback
) -> RunSummary:
    """Run `job` on `inputs`, update the output of `state_file`, and return the summary.

    Failures that leave the output consistent are listed in the summary. Other errors are raised.
    """
    outcome = _RunOutcome()
    inputs = inputs.inherit_settings(state_file.state.settings)
    resources = resources if job.uses_gpus else replace(resources, gpus=(0, 0))
    # If an input crashed the previous run's process, Ray's workers isolate it.
    allows_in_process = not _was_interrupted(state_file)
    plan, orphans = _claim_output(job, inputs, state_file, outcome.started)
    output, state = state_file.output, state_file.state
    job.save_artifacts(output)
    listed_uris = {file.uri for file in plan.listing.files}
    skipped_uris: set[str] = set()  # reading these with the wrong selection could duplicate their rows

    def process_files(files: list[StoredFile], read_inputs: InputSettings, adds_columns: bool) -> None:
        """Update the state entries of `files`, and drop those of the files that moved to them."""
        tracker = FileProgressTracker(state, orphans, state.list_replaced_segments(plan.shards), listed_uris)
        if files or (state.settings and has_model_name_changed(state.settings, job.requested_settings)):
            prefers_in_process = allows_in_process and is_small_input(files, job.max_in_process_bytes)
            with open_executor(resources, prefers_in_process, on_progress) as executor:
                try:
                    origins = {file.uri: file.uri for file in files}
                    if not adds_columns:
                        matches = match_signatures(executor, files, read_inputs, state_file, listed_uris, resources)
                        origins, tracker.selections = matches.origins, matches.selections
                        tracker.failures.update((uri, [failure]) for uri, failure in matches.failures.items())
                        skipped_uris.update(matches.failures)
                        files = [file for file in files if file.uri not in skipped_uris]
                    tracker.signature_origins = origins if inputs.sample < 1 else None
                    score_files(
                        executor, files, job, read_inputs, state_file, tracker, resources, outcome.stats, on_progress
                    )
                except UsageError, RunSupersededError:
                    raise
                except TdaError as error:
                    outcome.fatal_error = error
            if outcome.fatal_error and not tracker.close_open_files():
                # Exit as if killed, since committing now would delete finished shards.
                with suppress(StorageError):
                    state_file.save_state()
                raise outcome.fatal_error
        for file in files:
            outcome.failures.pop(file.uri, None)
        outcome.failures |= tracker.failures
        outcome.skipped_members |= tracker.skipped_members
        is_deleted = partial(is_input_deleted, listing=plan.listing, inputs=inputs)
        outcome.moved |= drop_moved_sources(state_file, listed_uris, is_deleted)

    # Row digests cover the kept columns, so moved files are recognized before any column is added to them.
    stored_inputs = inputs.omit_new_columns(state.settings)
    process_files(plan.changed_files, stored_inputs, adds_columns=False)
    readable_files = [file for file in plan.listing.files if file.uri not in skipped_uris]
    if not outcome.fatal_error and (inputs != stored_inputs or _find_files_without_columns(readable_files, state)):
        if job.tracks_added_rows:
            match_reported_rows(output, state)
        if inputs != stored_inputs:
            state.extend_kept_columns(inputs.read_settings.keep)
        state_file.save_state()
        process_files(_find_files_without_columns(readable_files, state), inputs, adds_columns=True)
    try:
        return _finish_run(job, state_file, plan, outcome, resources, on_progress)
    except StorageError as error:
        raise outcome.fatal_error or error from None


def _was_interrupted(state_file: StateFile) -> bool:
    """Return whether the last run started and wrote no summary."""
    return bool(state_file.state.run_id) and not state_file.has_last_summary()


def _claim_output(
    job: Job, inputs: InputSettings, state_file: StateFile, started: datetime
) -> tuple[RunPlan, list[Segment]]:
    """Plan the run and become the output's owner. Return the plan, and the segments of an interrupted run."""
    while True:
        state = state_file.state
        plan = plan_run(job, inputs, state_file)
        orphans = recover_orphan_segments(state_file.output, state, plan.shards)
        state.root = find_common_directory([*plan.listing.roots, *([] if state.root is None else [state.root])])
        state.postprocess_settings = job.postprocess_settings
        if state_file.try_claim_output(started):
            return plan, orphans


def _finish_run(
    job: Job,
    state_file: StateFile,
    plan: RunPlan,
    outcome: _RunOutcome,
    resources: ResourceSettings,
    on_progress: ProgressCallback,
) -> RunSummary:
    """Prune sources, adopt merged shards, rewrite outdated ones, commit the state, and write and return the summary."""
    output, state = state_file.output, state_file.state
    failures = [RunFailure(uri, message) for uri, message in plan.listing.failures.items()]
    failures += [failure for file_failures in outcome.failures.values() for failure in file_failures]
    plan.listing.skipped_members = list(outcome.skipped_members.values())
    if outcome.fatal_error:
        failures.append(RunFailure(None, str(outcome.fatal_error)))
    pruned = [uri for uri in plan.sources_to_prune if state.sources.pop(uri, None)]
    staged_shards = adopt_staged_shards(state_file)
    existing_shards = output.list_shards()
    lost_sources = state.drop_missing_shards(existing_shards)
    lost_sources += rewrite_outdated_shards(job, state_file, resources, on_progress)
    failures += map(RunFailure.from_damaged_source, lost_sources)
    if job.tracks_added_rows:
        match_reported_rows(output, state)
    commit_state(state_file, existing_shards)
    delete_staged_shards(output, staged_shards)

    live_shards, total = state.get_shard_names(), sum_counts(state.iter_segments())
    added = count_added_rows(output, state, job) if job.tracks_added_rows else Counter[str]()
    source_counts = {
        file.uri: sum_counts(source.segments) for file in plan.files_to_read if (source := state.sources.get(file.uri))
    }
    summary = RunSummary(
        run=state.run_id,
        kind=output.kind,
        started=outcome.started.isoformat(timespec="seconds"),
        finished=datetime.now(UTC).isoformat(timespec="seconds"),
        fingerprint=compute_fingerprint(state.settings) if state.settings else None,
        job_fields=job.build_summary_fields(state_file, total, added),
        total=RowCounts.from_counts(total),
        work=outcome.stats,
        failures=failures,
        files_read=len(plan.files_to_read),
        files_unchanged=len(plan.listing.files) - len(plan.files_to_read),
        skip_counts=dict(plan.listing.skip_counts),
        skipped=plan.listing.get_reported_skips(),
        pruned=pruned,
        moved=outcome.moved,
        shards_added=[f"{output.kind}/{name}" for name in sorted(live_shards - state.reported_shards)],
        shards_removed=[f"{output.kind}/{name}" for name in sorted(state.reported_shards - live_shards)],
        sources={
            uri: RowCounts.from_counts(counts).to_json() | job.summarize_counts(counts)
            for uri, counts in source_counts.items()
        },
    )
    output.check_owner(state.run_id)
    output.storage.write(output.get_summary_uri(state.run_id), summary.to_bytes())
    return summary
