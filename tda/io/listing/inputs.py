"""Expand input paths, directories and globs into the list of files that a run reads."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from tda.io.listing.globs import GlobPattern, has_magic
from tda.io.listing.links import LinkResolver
from tda.io.listing.selection import InputSpec, PathFilter, SelectionRules, get_basename, split_glob
from tda.io.listing.skip_rules import SkippedMembers
from tda.io.listing.snapshot_lookup import load_snapshots
from tda.io.listing.snapshots import SnapshotIndex
from tda.io.listing.table_logs import TABLE_FORMATS, find_log_file, find_log_files
from tda.io.readers.formats import READER_VERSION
from tda.io.readers.records import as_text, is_unicode
from tda.io.storage import (
    NotFound,
    Storage,
    StorageError,
    StoredFile,
    Unreachable,
    get_storage,
    is_s3,
    join_uri,
    resolve_uri,
)
from tda.io.storage.local import describe_special_file

_RUN_MARKER = re.compile(r"(.*/)state/(scores|features|texts|states)\.jsonl")
_EVALUATION_MARKER = re.compile(r"(.*/)state/charts\.json")
_DETECTOR_MARKER = re.compile(r"(.*/)weights-[0-9a-f]{16}\.safetensors")
_EXPORT_MARKER = re.compile(r"(.*/)\.tda-(filter|dolma)\.jsonl")
_MAX_DISPLAYED_NAMES = 8
_EXPECTED_REASONS = ("the run's own output", "written by tda", "excluded")


@dataclass
class InputListing:
    """The files to read, and the paths that were skipped or could not be listed.

    `skipped` maps a file to its skip reason. `failures` maps a path, and `unmatched` an input, to an error message. A
    run adds `skipped_members` for the archives that it has read.
    """

    _inputs: list[InputSpec]
    _rules: SelectionRules
    _snapshots: SnapshotIndex = field(default_factory=SnapshotIndex)
    files: list[StoredFile] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    unmatched: dict[str, str] = field(default_factory=dict)
    skipped_members: list[SkippedMembers] = field(default_factory=list)

    @property
    def skip_counts(self) -> dict[str, int]:
        """The number of skipped files and archive members by reason."""
        return dict(sum((members.counts for members in self.skipped_members), Counter(self.skipped.values())))

    def get_reported_skips(self) -> dict[str, str]:
        """Return `skipped` and the named archive members, without the files that tda wrote or the user excluded."""
        skipped = self.skipped | {
            uri: reason for members in self.skipped_members for uri, reason in members.reasons.items()
        }
        return {
            as_text(uri) or "": reason for uri, reason in sorted(skipped.items()) if reason not in _EXPECTED_REASONS
        }

    def is_superseded(self, uri: str) -> bool:
        """Return whether `uri` belongs only to an earlier version of a listed table or saved dataset."""
        return self._snapshots.is_superseded(uri) and self.is_selected(uri)

    @property
    def roots(self) -> list[str]:
        """The directory of each input."""
        return [
            input_spec.root.rpartition("/")[0] if input_spec.is_file else input_spec.root for input_spec in self._inputs
        ]

    def is_selected(self, uri: str) -> bool:
        """Return whether the inputs and filters select the resolved `uri`, whether or not the file exists."""
        return any(self._rules.is_selected(input_spec, uri) for input_spec in self._inputs)


def list_inputs(
    inputs: Sequence[str | os.PathLike[str]],
    *,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    output: str | None = None,
    endpoint: str | None = None,
    reader_version: int | None = None,
) -> InputListing:
    """List the files that `inputs` match, filtered by the globs in `include` and `exclude`.

    Files that a run writes under the directory `output` are skipped. `reader_version` defaults to the latest.
    """
    rules = SelectionRules(
        PathFilter(include),
        PathFilter(exclude),
        resolve_uri(output) if output else None,
        reader_version or READER_VERSION,
    )
    listing = InputListing([], rules)
    snapshots, links = listing._snapshots, LinkResolver(keeps_partitions=rules.reader_version >= 2)
    selected: dict[str, StoredFile] = {}
    skipped: dict[str, str] = {}
    skipped_arguments: dict[str, str] = {}
    log_files = cache(find_log_files)
    for argument in dict.fromkeys(os.fspath(path) for path in inputs):
        storage = get_storage(resolve_uri(argument), endpoint)
        failures: dict[str, str] = {}
        input_spec, files = _expand_input(argument, storage, failures, links)
        listing._inputs.append(input_spec)
        reasons: Counter[str | None] = Counter()
        output_prefixes = _find_output_prefixes(files)
        files += load_snapshots(snapshots, input_spec, files, log_files, storage, rules, failures)
        for file in files:
            names = input_spec.split_relative_path(file.uri) or []
            if not input_spec.glob.match_path(names):
                continue
            reason = rules.get_skip_reason(file.uri, input_spec, names)
            reason = reason or ("written by tda" if file.uri.startswith(output_prefixes) else None)
            reason = reason or snapshots.get_skip_reason(file.uri)
            reasons[reason] += 1
            if reason:
                skipped[file.uri] = reason
            elif (table := snapshots.find_directory(file.uri)) and (error := snapshots.snapshots[table].error):
                listing.failures[table] = error
            elif not is_unicode(uri := links.resolve_file(file.uri)):
                listing.failures[ascii(uri)[1:-1]] = f"the name {uri!a} is not UTF-8. Rename the file."
            else:
                selected[uri] = file if uri == file.uri else StoredFile(uri, file.size, file.version)
        for uri in [
            uri for uri, message in failures.items() if uri != input_spec.root and message == describe_special_file(uri)
        ]:
            del failures[uri]
            if input_spec.glob.match_path(input_spec.split_relative_path(uri) or []):
                skipped[uri] = "pipe or device"
                reasons[skipped[uri]] += 1
        failures = {uri: message for uri, message in failures.items() if _can_contain_input(uri, input_spec, rules)}
        listing.failures |= failures
        if not reasons[None] and not failures:
            (skipped_arguments if input_spec.is_file else listing.unmatched)[argument] = _describe_unmatched_input(
                argument, input_spec, reasons, storage
            )
    # The shell expands `dump/*` to names such as `_SUCCESS`. Those are an error only if no file is selected.
    if not selected:
        listing.unmatched |= skipped_arguments
    listing.files = [selected[uri] for uri in links.remove_duplicates(selected)]
    listing.skipped = {uri: reason for uri, reason in skipped.items() if uri not in selected}
    return listing


def _expand_input(
    argument: str, storage: Storage, failures: dict[str, str], links: LinkResolver
) -> tuple[InputSpec, list[StoredFile]]:
    """Parse the input `argument` and list its candidate files. A path that exists literally is not a glob."""
    uri = links.resolve_input(argument)
    literal_input = InputSpec(uri, GlobPattern(""))
    stat_error = None
    try:
        file = storage.stat(uri)
    except NotFound:
        pass
    except Unreachable as error:
        failures[uri] = str(error)
        return literal_input, []
    except StorageError as error:
        stat_error = str(error)
    else:
        # On S3 a prefix can share its name with an empty object.
        if file.size or not is_s3(uri) or not any(storage.list_files(uri, failures)):
            name = (
                uri
                if is_s3(uri)
                else links.resolve_file(join_uri(links.resolve_input(Path(argument).parent), Path(argument).name))
            )
            return InputSpec(name, literal_input.glob, is_file=True), [StoredFile(name, file.size, file.version)]
    if has_magic(argument):
        literal_failures: dict[str, str] = {}
        if (literal_files := list(storage.list_files(uri, literal_failures))) or literal_failures.keys() - {uri}:
            failures |= literal_failures
            return literal_input, literal_files
        input_spec = split_glob(argument, links.resolve_input)
        return input_spec, list(_walk_glob(storage, input_spec.root, input_spec.glob, 0, failures))
    files = list(storage.list_files(uri, failures))
    if stat_error and not files:
        failures.setdefault(uri, stat_error)
    return literal_input, files


def _find_output_prefixes(files: list[StoredFile]) -> tuple[str, ...]:
    """Return the path prefixes of the run outputs, exports and detectors that are among `files`."""
    prefixes: list[str] = []
    for file in files:
        if "/state/" in file.uri and (run := _RUN_MARKER.fullmatch(file.uri)):
            prefixes += (f"{run[1]}{name}" for name in (f"{run[2]}/", "state/", "runs/", "stdin/", "report.html"))
        elif "/state/" in file.uri and (evaluation := _EVALUATION_MARKER.fullmatch(file.uri)):
            prefixes += (f"{evaluation[1]}{name}" for name in ("state/charts.json", "metrics.json", "report.html"))
        elif file.uri.endswith(".safetensors") and (detector := _DETECTOR_MARKER.fullmatch(file.uri)):
            prefixes.append(f"{detector[1]}detector.json")
        elif "/.tda-" in file.uri and (export := _EXPORT_MARKER.fullmatch(file.uri)):
            prefixes += (f"{export[1]}kept/", f"{export[1]}removed/") if export[2] == "filter" else (export[1],)
    return tuple(prefixes)


def _walk_glob(
    storage: Storage, directory: str, glob: GlobPattern, index: int, failures: dict[str, str]
) -> Iterator[StoredFile]:
    """Yield candidate files, listing only directories that `glob` can match: a bucket may be much larger."""
    if index == len(glob.parts) or glob.parts[index] == "**":
        yield from storage.list_files(directory, failures)
        return
    children = storage.list_directory(directory)
    failures |= {
        uri: message
        for uri, message in children.failures.items()
        if uri == directory or glob.match_part(index, get_basename(uri))
    }
    yield from children.files
    for child in children.directories:
        if glob.match_part(index, get_basename(child)):
            yield from _walk_glob(storage, child, glob, index + 1, failures)
        elif get_basename(child) in TABLE_FORMATS:
            yield from find_log_file(storage, child)  # not an input, but it identifies a table


def _can_contain_input(uri: str, input_spec: InputSpec, rules: SelectionRules) -> bool:
    """Return whether `uri`, which could not be listed, might contain input files."""
    names = None if uri == input_spec.root else input_spec.split_relative_path(uri)
    return not (names and rules.get_path_skip_reason(join_uri(uri, ""), input_spec, names))


def _describe_unmatched_input(
    argument: str, input_spec: InputSpec, reasons: Counter[str | None], storage: Storage
) -> str:
    """Return the error message for an input `argument` that selects no file."""
    if reasons:
        counts = ", ".join(f"{count} {reason}" for reason, count in reasons.items())
        return f"{argument} has no file to read; skipped: {counts}. Check the path, --include and --exclude."
    directory = input_spec.root
    while True:
        children = storage.list_directory(directory)
        names = sorted(
            [get_basename(file.uri) for file in children.files]
            + [f"{get_basename(child)}/" for child in children.directories]
        )
        parent = directory.rpartition("/")[0] or "/"
        if names or parent in (directory, "s3:/") or (not is_s3(directory) and Path(directory).is_dir()):
            break
        directory = parent
    suffix = f" and {len(names) - _MAX_DISPLAYED_NAMES} more" if len(names) > _MAX_DISPLAYED_NAMES else ""
    content = f"has: {', '.join(names[:_MAX_DISPLAYED_NAMES])}{suffix}" if names else "is empty"
    return f"{argument} matches no file; {directory} {content}. Check the path."
