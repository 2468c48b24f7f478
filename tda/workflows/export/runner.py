"""Run a per-file export: find the outdated files, write them, and delete the files of pruned sources."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from tda.errors import UsageError
from tda.io.output_names import find_common_directory
from tda.io.storage import NotFound, StorageError, StoredFile, get_storage, is_s3, join_uri
from tda.pipeline.executor.base import Executor, WorkerLocation, get_local_paths
from tda.pipeline.executor.file_tasks import TaskFailure, run_file_tasks
from tda.pipeline.executor.reader_pool import group_files
from tda.pipeline.executor.selection import is_small_input, open_executor
from tda.pipeline.file_job import ExportDirectory, ExportEntry, ExportState, ExportTask
from tda.pipeline.options import ResourceSettings
from tda.pipeline.progress import ProgressCallback, RunProgress
from tda.pipeline.state.checkpoints import CheckpointTimer
from tda.pipeline.state.fingerprint import hash_json
from tda.pipeline.state.store import StateFile, create_run_id
from tda.pipeline.state.tracker import RunFailure
from tda.workflows.export.job import ScoreExportJob
from tda.workflows.export.snapshot import ExportSnapshot
from tda.workflows.scan.stored_scores import list_scan_failures

_STAT_THREADS = 16
_MAX_GROUP_FILES = 64  # small files share a task, as they share a shard


@dataclass
class ExportSummary:
    """The result of an export.

    The file counts cover this run. `missing` counts deleted inputs, which `unchanged` includes. `rows` has the
    directory's total row count for each of the job's `subdirectories`.
    """

    written: int = 0
    unchanged: int = 0
    pruned: int = 0
    missing: int = 0
    rows: list[int] = field(default_factory=list)
    failures: list[RunFailure] = field(default_factory=list)


def run_export(
    job: ScoreExportJob,
    scan: StateFile,
    directory: ExportDirectory,
    resources: ResourceSettings,
    on_progress: ProgressCallback,
) -> ExportSummary:
    """Update `directory` with the output of `job` for each input of `scan`."""
    sources = scan.state.sources
    root = scan.state.root
    if root is None:
        root = find_common_directory(uri.rpartition("/")[0] for uri in sources)
    _check_no_overlap(scan, directory)
    # The first run's id identifies the scan. A recreated scan lacks expired inputs, which must not count as pruned.
    scan_id = f"{scan.output.uri}, first run {scan.state.first_run_id}"
    export_state = ExportState(directory, scan_id, root, create_run_id(datetime.now(UTC)))
    subdirectory_uris = [join_uri(directory.uri, name).rstrip("/") for name in job.subdirectories]
    for subdirectory_uri in subdirectory_uris:
        directory.storage.delete_temporary_files(subdirectory_uri)
    prefix = join_uri(directory.uri, "")
    file_sizes = {
        file.uri.removeprefix(prefix): file.size
        for subdirectory_uri in subdirectory_uris
        for file in directory.storage.list_files(subdirectory_uri)
    }
    _check_directory_owner(export_state, scan_id, has_files=directory.uri in subdirectory_uris and bool(file_sizes))
    export_state.save_state()

    result = ExportSummary(failures=list_scan_failures(scan))
    snapshot = ExportSnapshot(export_state, job.subdirectories) if job.has_snapshots else None

    def preserve_files(uris: Iterable[str]) -> None:
        if snapshot:
            snapshot.preserve_files({path for uri in uris for path in export_state.entries[uri].paths})

    def prune_sources(uris: list[str]) -> int:
        preserve_files(uris)
        return _prune_sources(export_state, uris, file_sizes)

    # The files of a renamed input remain until they are written under its new name.
    origins = {source.origin for source in sources.values()}
    result.pruned = prune_sources([uri for uri in export_state.entries if uri not in sources and uri not in origins])
    required = {uri: path for uri in sources if (path := job.get_required_path(uri))}
    prune_sources(_find_misplaced(export_state, required))
    tasks = _claim_paths(job, scan, export_state, file_sizes, required, result)
    preserve_files(task.file.uri for task in tasks)
    export_state.save_state()
    if tasks:
        with open_executor(resources, is_small_input([task.file for task in tasks]), on_progress) as executor:
            _run_tasks(executor, job, tasks, export_state, resources, result, on_progress)
    if moved_uris := _find_moved_sources(scan, export_state):
        result.pruned += prune_sources(moved_uris)
        export_state.save_state()
    if snapshot:
        snapshot.publish_files()
    for subdirectory_uri in () if is_s3(directory.uri) else subdirectory_uris:
        with suppress(FileExistsError):
            Path(subdirectory_uri).mkdir()
    row_counts = [entry.rows for entry in export_state.entries.values() if entry.rows]
    result.rows = [sum(rows[index] for rows in row_counts) for index in range(len(subdirectory_uris))]
    result.failures.sort(key=lambda failure: (failure.source is None, failure.source))
    return result


def _check_no_overlap(scan: StateFile, directory: ExportDirectory) -> None:
    prefix = join_uri(directory.uri, "")
    if source := next((uri for uri in scan.state.sources if join_uri(uri, "").startswith(prefix)), None):
        raise UsageError(f"--out {directory.uri} contains the scan's input {source}. Choose another directory.")
    if scan.output.is_reserved(directory.uri):
        raise UsageError(f"--out {directory.uri} is in a directory reserved for the scan. Choose another directory.")


def _check_directory_owner(export_state: ExportState, scan_id: str, has_files: bool) -> None:
    """Raise UsageError if the directory belongs to another scan, or is new and already contains files.

    Later scans skip a directory that an export fills entirely, so it must not contain a user's files.
    """
    uri = export_state.directory.uri
    if export_state.scan_id != scan_id:
        raise UsageError(
            f"{uri} was written from another scan ({export_state.scan_id}). Pass a new directory as --out."
        )
    if has_files and export_state.is_new:
        raise UsageError(f"{uri} already contains other files. Pass a new directory as --out.")


def _prune_sources(export_state: ExportState, sources: list[str], file_sizes: dict[str, int]) -> int:
    """Remove the entries of `sources`, delete the files that they own, and return the number of sources."""
    directory = export_state.directory
    entries = [export_state.entries.pop(uri) for uri in sources]
    tracked_paths = [
        path
        for entry in entries
        for path in entry.files
        if path in file_sizes and entry.is_owner_of(path, file_sizes[path])
    ]
    directory.storage.delete_files(join_uri(directory.uri, path) for path in tracked_paths)
    for path in tracked_paths:
        del file_sizes[path]
    return len(sources)


def _find_moved_sources(scan: StateFile, export_state: ExportState) -> list[str]:
    """Return the sources whose exported rows have moved to another input, and are now exported for that one.

    Such a source was renamed, or is a rotated log whose new content could not be exported.
    """
    sources, entries = scan.state.sources, export_state.entries

    def is_replaced(uri: str) -> bool:
        return [entries[uri].first_digest] != [segment.span.digest for segment in sources[uri].segments[:1]]

    finished = {uri for uri, entry in entries.items() if entry.key and uri in sources}
    finished_digests = {entries[uri].first_digest for uri in finished if not is_replaced(uri)}
    pending_origins = {source.origin for uri, source in sources.items() if uri not in finished}

    def has_moved(uri: str, entry: ExportEntry) -> bool:
        if uri not in sources:
            return uri not in pending_origins
        return is_replaced(uri) and entry.first_digest in finished_digests

    return [uri for uri, entry in entries.items() if has_moved(uri, entry)]


def _find_misplaced(export_state: ExportState, required: dict[str, str]) -> list[str]:
    """Return the sources that lack their required path, or have that of another source."""
    required_paths = set(required.values())
    return [
        uri
        for uri, entry in export_state.entries.items()
        if (entry.paths != [required[uri]] if uri in required else not required_paths.isdisjoint(entry.paths))
    ]


def _claim_paths(
    job: ScoreExportJob,
    scan: StateFile,
    export_state: ExportState,
    file_sizes: dict[str, int],
    required: dict[str, str],
    result: ExportSummary,
) -> list[ExportTask]:
    """Return the tasks to run, and count the other sources in `result`.

    Each task's paths are added to `export_state` first, so that the run after a kill recognizes the files.
    """
    failed = {failure.source for failure in result.failures}
    sources = sorted(uri for uri in scan.state.sources if uri not in failed)
    with ThreadPoolExecutor(_STAT_THREADS) as pool:
        files = list(pool.map(_make_stat_function(job.endpoint), sources))
    used_paths = {path for entry in export_state.entries.values() for path in entry.paths} | set(required.values())
    settings_digests, tasks = job.list_settings_digests(), []
    for uri, file in zip(sources, files, strict=True):
        segments = scan.state.sources[uri].segments
        keys = [hash_json([digest, [segment.span for segment in segments]]) for digest in settings_digests]
        entry = export_state.entries.get(uri) or ExportEntry(
            [required[uri]] if uri in required else _choose_unused_paths(job, export_state.root, uri, used_paths)
        )
        is_current = entry.key in keys and all(file_sizes.get(path) == size for path, size in entry.files.items())
        foreign_paths = [path for path in entry.paths if path in file_sizes and path not in entry.files]
        # An export stays valid after its input is deleted, as by a bucket's expiration rule.
        if is_current and (
            isinstance(file, NotFound) or (isinstance(file, StoredFile) and file.version == entry.version)
        ):
            result.unchanged += 1
            result.missing += isinstance(file, NotFound)
        elif isinstance(file, NotFound):
            result.failures.append(
                RunFailure(uri, f"{uri} no longer exists. Restore it, or run the scan with --prune.")
            )
        elif isinstance(file, StorageError):
            result.failures.append(RunFailure(uri, str(file)))
        elif foreign_paths:
            foreign_uri = join_uri(export_state.directory.uri, foreign_paths[0])
            result.failures.append(RunFailure(uri, f"{foreign_uri} already exists and tda did not write it. Move it."))
        else:
            used_paths.update(entry.paths)
            export_state.entries[uri] = ExportEntry(
                entry.paths, dict.fromkeys(entry.paths), rows=entry.rows, first_digest=entry.first_digest
            )
            tasks.append(ExportTask(file, segments, entry.paths, keys[0]))
    return sorted(tasks, key=lambda task: [segment.shard for segment in task.segments[:1]])  # small files share shards


def _make_stat_function(endpoint: str | None) -> Callable[[str], StoredFile | StorageError]:
    """Return a function that gets the metadata of a URI, and returns a StorageError instead of raising it."""

    def stat_file(uri: str) -> StoredFile | StorageError:
        try:
            return get_storage(uri, endpoint).stat(uri)
        except StorageError as error:
            return error

    return stat_file


def _choose_unused_paths(job: ScoreExportJob, root: str, source: str, used_paths: set[str]) -> list[str]:
    """Return the paths of `source`. If one is in `used_paths`, add a directory named by the hash of `source`."""
    name = job.get_relative_path(root, source)
    paths = [f"{subdirectory}/{name}".lstrip("/") for subdirectory in job.subdirectories]
    if used_paths.isdisjoint(paths):
        return paths
    return [f"{subdirectory}/{hash_json(source)[:16]}/{name}".lstrip("/") for subdirectory in job.subdirectories]


def _release_paths(export_state: ExportState, task: ExportTask) -> None:
    """Release the claimed paths of a failed `task` at which no file exists."""
    stat_file, entry = _make_stat_function(export_state.directory.endpoint), export_state.entries[task.file.uri]
    entry.files = {
        path: None
        for path in task.paths
        if not isinstance(stat_file(join_uri(export_state.directory.uri, path)), NotFound)
    }


def _export_file(
    job: ScoreExportJob,
    directory: ExportDirectory,
    run_id: str,
    check_node: Callable[[], WorkerLocation],
    task: ExportTask,
) -> ExportEntry:
    check_node()
    return job.export_file(task, directory, run_id)


def _run_tasks(
    executor: Executor,
    job: ScoreExportJob,
    tasks: list[ExportTask],
    export_state: ExportState,
    resources: ResourceSettings,
    result: ExportSummary,
    on_progress: ProgressCallback,
) -> None:
    """Run `tasks`, and record their outcomes in `export_state` and `result`."""
    tasks_by_file = {task.file: task for task in tasks}
    files, directory = list(tasks_by_file), export_state.directory
    check_node = executor.create_node_check(get_local_paths(directory, files))
    export_file = partial(_export_file, job, directory, export_state.run_id, check_node)
    started, checkpoint_timer = time.monotonic(), CheckpointTimer(export_state.save_state)
    row_count, completed_bytes, total_bytes = 0, 0, max(sum(file.size for file in files), 1)
    pending_bytes = 0

    def iter_groups() -> Iterator[list[ExportTask]]:
        nonlocal pending_bytes
        for group in group_files(files, _MAX_GROUP_FILES):
            pending_bytes += sum(file.size for file in group)
            yield [tasks_by_file[file] for file in group]

    on_progress(RunProgress("working"))
    for task, outcome in run_file_tasks(executor, export_file, iter_groups(), resources):
        if not isinstance(outcome, TaskFailure):
            export_state.entries[task.file.uri] = outcome
            result.written += 1
            row_count += sum(outcome.rows)
        else:
            result.failures.append(RunFailure(task.file.uri, outcome.message))
            _release_paths(export_state, task)
        completed_bytes += task.file.size
        pending_bytes -= task.file.size
        seconds = time.monotonic() - started
        on_progress(
            RunProgress("working", row_count, completed_bytes / total_bytes, seconds, pending_bytes / total_bytes)
        )
        checkpoint_timer.save_if_due()
    export_state.save_state()
