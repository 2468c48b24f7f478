"""Move a scan to another detector. The new scores accumulate in a nested output, and then replace the old ones."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime

from tda.detectors.file import load_detector
from tda.errors import TdaError, UsageError
from tda.io.listing.inputs import InputListing
from tda.pipeline.options import InputSettings
from tda.pipeline.run import check_run_settings, is_input_deleted, plan_run
from tda.pipeline.state.added_rows import match_reported_rows
from tda.pipeline.state.fingerprint import compute_fingerprint, list_earlier_fingerprints
from tda.pipeline.state.model import SourceFileState
from tda.pipeline.state.store import OutputDirectory, StateFile
from tda.pipeline.state.summary import RunSummary
from tda.workflows.scan.job import ScanJob, ScanOptions, get_upgrade_directory, has_interrupted_upgrade

_COPY_THREADS = 16


def upgrade_detector(
    state_file: StateFile,
    options: ScanOptions,
    inputs: InputSettings,
    run_scan: Callable[[ScanJob, InputSettings, StateFile], RunSummary],
) -> int | None:
    """Score `inputs` with `options.detector`, and replace the state of `state_file` with the result.

    Return the number of dropped files, or None if the output already has that detector. The next run of the scan
    publishes the new scores and deletes the old ones.
    """
    output, state = state_file.output, state_file.state
    if not state.settings:
        return None
    finish_interrupted_upgrade(state_file)
    current_job = ScanJob.for_output(state_file)
    detector = load_detector(
        options.detector,
        output.endpoint,
        language_model=options.language_model,
        external_classifier=options.external_classifier,
    )
    if detector.weights_hash == state.settings["detector"]:
        _delete_output(get_upgrade_directory(output))
        return None
    check_run_settings(current_job, inputs, state_file)
    inputs = inputs.inherit_settings(state.settings)

    staged = StateFile(get_upgrade_directory(output))
    if staged.state.settings and staged.state.settings["detector"] != detector.weights_hash:
        _delete_output(staged.output)
        staged.reload_state()
    if options.fpr is None and detector.calibration:
        options = replace(options, fpr=state.postprocess_settings["fpr"])
    if options.max_windows is None and current_job.windows != current_job.detector.extraction.windows:
        options = replace(options, max_windows=current_job.windows.max_windows)
    job = options.create_job(staged)
    listing = plan_run(job, inputs, staged).listing
    dropped_uris = _find_dropped_sources(listing, inputs, state_file, staged)
    for file in listing.files:  # a moved file keeps its sample
        if (source := state.sources.get(file.uri)) and source.sample_seed:
            staged.state.sources.setdefault(file.uri, SourceFileState(None, [], sample_seed=source.sample_seed))
    summary = run_scan(job, inputs, staged)

    state_file.reload_state()  # nightly runs may have continued
    required_uris = {
        uri
        for uri, source in state_file.state.sources.items()
        if source.segments and (source.version or source.last_failure == "discarded")
    }
    unfinished = sorted(required_uris - dropped_uris - _list_finished_sources(staged))
    if unfinished or any(failure.source is None for failure in summary.failures):
        cause = (
            f"{len(unfinished):,} of its files lack new scores, such as {unfinished[0]}" if unfinished else "it stopped"
        )
        raise TdaError(f"the upgrade is incomplete: {cause}. The old scores remain. Run the same command to continue.")
    _replace_state(state_file, staged, job)
    job.save_artifacts(output)
    _delete_output(staged.output)
    return len(dropped_uris)


def finish_interrupted_upgrade(state_file: StateFile) -> None:
    """If an upgrade was killed after it switched the state, store its detector and delete its nested output."""
    if has_interrupted_upgrade(state_file):
        ScanJob.for_output(state_file).save_artifacts(state_file.output)
        _delete_output(get_upgrade_directory(state_file.output))


def _find_dropped_sources(
    listing: InputListing, inputs: InputSettings, state_file: StateFile, staged: StateFile
) -> set[str]:
    """Return the deleted files that cannot get new scores. Raise UsageError unless `inputs.prune` covers them all."""
    listed_uris = {file.uri for file in listing.files} | listing.failures.keys()
    staged_row_counts = {uri: _count_source_rows(staged, uri) for uri in _list_finished_sources(staged)}
    # A nightly run may have stored more rows of a file than an interrupted upgrade did.
    uris = [
        uri
        for uri in state_file.state.sources
        if uri not in listed_uris and _count_source_rows(state_file, uri) > staged_row_counts.get(uri, 0)
    ]
    if existing_uri := next((uri for uri in uris if not is_input_deleted(uri, listing, inputs)), None):
        raise UsageError(f"--upgrade needs all inputs of the scan, and the given ones omit {existing_uri}. Add it.")
    if uris and not inputs.prune:
        raise UsageError(
            f"{len(uris):,} of the scan's files, such as {uris[0]}, no longer exist and cannot be scored again. "
            "Pass --prune to drop their rows, and their copies at the next `tda filter`. To keep them, scan into a new "
            "--out. If they were renamed, scan once without --upgrade first."
        )
    return set(uris)


def _count_source_rows(state_file: StateFile, uri: str) -> int:
    return sum(segment.span.row_count for segment in state_file.state.sources[uri].segments)


def _list_finished_sources(state_file: StateFile) -> set[str]:
    return {uri for uri, source in state_file.state.sources.items() if source.version}


def _replace_state(state_file: StateFile, staged: StateFile, job: ScanJob) -> None:
    """Copy the shards of `staged` to the output of `state_file`, and then switch its state to them in one save."""
    output = state_file.output
    assert staged.state.settings
    while True:
        state = state_file.state
        assert state.settings
        # After a kill, the next run deletes the shards that its settings do not match instead of rejecting them.
        fingerprints = map(compute_fingerprint, (state.settings, staged.state.settings))
        state.replaced_fingerprints = sorted(
            {*state.replaced_fingerprints, *fingerprints, *list_earlier_fingerprints(state.settings)}
        )
        if state_file.try_claim_output(datetime.now(UTC)):
            break

    def copy_shard(name: str) -> None:
        output.storage.copy_file(staged.output.get_shard_uri(name), output.get_shard_uri(name))

    with ThreadPoolExecutor(_COPY_THREADS) as pool:
        list(pool.map(copy_shard, staged.state.get_shard_names() - output.list_shards()))
    state.settings, state.postprocess_settings = staged.state.settings, job.postprocess_settings
    for uri in staged.state.sources.keys() & state.sources.keys():
        staged.state.sources[uri].origin = staged.state.sources[uri].origin or state.sources[uri].origin
    state.sources = staged.state.sources
    # This drops the last references to the old shards, whose scores the next run would reuse for moved files.
    match_reported_rows(output, state)
    state_file.save_state()


def _delete_output(output: OutputDirectory) -> None:
    """Delete the files of `output`, in an order that leaves a valid output after a kill."""
    storage = output.storage
    storage.delete_files(map(output.get_shard_uri, output.list_shards()))
    storage.delete_files([output.state_uri])
    storage.delete_files([file.uri for file in storage.list_files(output.uri)])
    storage.delete_empty_directories(output.uri)
