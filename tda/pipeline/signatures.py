"""Match changed files to stored ones by their first rows, if the sample or the kept columns differ between files.

A segment's digest depends on both. So a moved file matches its stored rows only under its origin's `RowSelection`.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import islice

from tda.io.rows import RowReader, SourceError
from tda.io.storage import StoredFile
from tda.pipeline.assembly import TEXT_DIGEST, hash_text
from tda.pipeline.executor.base import Executor, get_local_paths
from tda.pipeline.executor.file_tasks import TaskFailure, run_file_tasks
from tda.pipeline.executor.in_process import InProcessExecutor
from tda.pipeline.executor.reader_pool import group_files
from tda.pipeline.options import InputSettings, ResourceSettings
from tda.pipeline.sampling import SIGNATURE_ROWS, PrefixHasher, make_row_sampler
from tda.pipeline.state.model import OutputState, RowSelection
from tda.pipeline.state.moves import omit_partial_line
from tda.pipeline.state.store import UNREADABLE_SHARD_ERRORS, StateFile
from tda.pipeline.state.tracker import RunFailure

_FOOTER_THREADS = 16
_IN_PROCESS_THREADS = 4
_MAX_GROUP_FILES = 64

_RowDigests = set[tuple[int, ...]]  # pairs as in a signature


@dataclass
class SignatureMatches:
    """The stored file that each matched file starts like, possibly itself, and that file's selection."""

    origins: dict[str, str] = field(default_factory=dict)
    selections: dict[str, RowSelection] = field(default_factory=dict)
    failures: dict[str, RunFailure] = field(default_factory=dict)


def match_signatures(
    executor: Executor,
    files: Sequence[StoredFile],
    inputs: InputSettings,
    state_file: StateFile,
    listed_uris: Container[str],
    resources: ResourceSettings,
) -> SignatureMatches:
    """Read the first rows of `files`, and match them with the stored files. Do not read a file that fails here."""
    state, matches = state_file.state, SignatureMatches()
    if not files or (inputs.sample == 1 and not any(source.missing_column_count for source in state.sources.values())):
        return matches
    _add_missing_signatures(state_file, inputs.sample)
    row_indices = frozenset(index for source in state.sources.values() for index, _ in source.signature)
    if not row_indices:
        return matches
    index = _SignatureIndex(state, listed_uris, {file.uri for file in files})
    executor.check_nodes(get_local_paths(state_file.output, files), resources.wait_seconds)
    read_digests = partial(_read_row_digests, inputs, row_indices, max(row_indices) + 1)
    # Tasks never run on GPU nodes, and a cluster may have no others.
    has_task_cores = any(node.cores and not node.is_gpu_node for node in executor.list_nodes())
    with nullcontext(executor) if has_task_cores else closing(InProcessExecutor(_IN_PROCESS_THREADS)) as task_executor:
        for file, digests in run_file_tasks(
            task_executor, read_digests, group_files(files, _MAX_GROUP_FILES), resources
        ):
            if isinstance(digests, TaskFailure):
                matches.failures[file.uri] = RunFailure(file.uri, digests.message)
            elif origin := index.assign_origin(file.uri, digests):
                sample_seed, missing_column_count = state.get_row_selection(origin)
                matches.origins[file.uri] = origin
                matches.selections[file.uri] = RowSelection(
                    sample_seed if inputs.sample < 1 else file.uri, missing_column_count
                )
    return matches


class _SignatureIndex:
    """The stored files by the first pair of their signatures. Deleted files are preferred, and then changed ones."""

    def __init__(self, state: OutputState, listed_uris: Container[str], changed_uris: Container[str]) -> None:
        self._sources = sources = state.sources
        assigned = {source.origin for source in sources.values()}
        self._ranks = {
            uri: (
                uri in listed_uris,
                uri not in changed_uris,
                source.version is None,
                uri in assigned,
                -source.last_known_row,
            )
            for uri, source in sources.items()
            if source.signature
        }
        self._uris_by_pair: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for uri in sorted(self._ranks, key=self._ranks.__getitem__):
            self._uris_by_pair[tuple(sources[uri].signature[0])].append(uri)

    def assign_origin(self, uri: str, digests: _RowDigests) -> str | None:
        """Return a stored file whose signature is in `digests`. Each is assigned to at most one other file."""

        def is_match(stored_uri: str) -> bool:
            return digests.issuperset(map(tuple, self._sources[stored_uri].signature))

        is_continued = uri in self._ranks and is_match(uri)
        # The entry of an unfinished file may have been recovered from shards, which do not record a selection.
        if is_continued and self._sources[uri].version:
            return uri
        first_matches = (
            next((other for other in self._uris_by_pair.get(pair, ()) if other != uri and is_match(other)), None)
            for pair in digests
        )
        origin = min(filter(None, first_matches), key=lambda other: (self._ranks[other], other), default=None)
        if origin is None:
            return uri if is_continued else None
        self._uris_by_pair[tuple(self._sources[origin].signature[0])].remove(origin)
        return origin


def _read_row_digests(
    inputs: InputSettings, row_indices: Container[int], row_count: int, file: StoredFile
) -> _RowDigests:
    """Return every pair that a signature of `file` can have at `row_indices`, which are below `row_count`."""
    digests: _RowDigests = set()
    hasher = PrefixHasher()
    with suppress(SourceError):  # the file's reader reports it
        for row in islice(RowReader(file, inputs.read_settings, inputs.endpoint), row_count):
            hasher.add_row(row)
            if row.row_index in row_indices:
                digests.update([(row.row_index, hash_text(row.text or "")), *map(tuple, hasher.get_signature())])
    return digests


def _add_missing_signatures(state_file: StateFile, sample: float) -> None:
    """Give each stored file without a signature one of its first stored rows, from the footers of their shards."""
    state = state_file.state

    @lru_cache(maxsize=_FOOTER_THREADS)
    def read_text_digests(shard: str) -> list[int]:
        return state_file.output.read_footer_columns(shard)[TEXT_DIGEST].to_pylist()

    def add_signature(uri: str) -> None:
        is_sampled = make_row_sampler(state.get_row_selection(uri).sample_seed, sample)
        pairs = (
            [row_index, digest]
            for span, shard, offset, *_ in omit_partial_line(state.sources[uri].segments)
            for row_index, digest in zip(
                filter(is_sampled, range(span.first, span.last + 1)),
                read_text_digests(shard)[offset : offset + span.row_count],
                strict=False,
            )
        )
        with suppress(*UNREADABLE_SHARD_ERRORS):
            state.sources[uri].signature = list(islice(pairs, SIGNATURE_ROWS))

    uris = [uri for uri, source in state.sources.items() if source.segments and not source.signature]
    with ThreadPoolExecutor(_FOOTER_THREADS) as pool:
        list(pool.map(add_signature, sorted(uris, key=lambda uri: state.sources[uri].segments[0].shard)))
