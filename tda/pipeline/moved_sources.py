"""Drop the state entry of a deleted file once another file has all of its rows."""

from collections.abc import Callable, Container, Iterator, Sequence
from itertools import chain, repeat

from tda.pipeline.assembly import TEXT_DIGEST, slice_segment
from tda.pipeline.state.model import Segment, SourceFileState
from tda.pipeline.state.moves import has_spans_of, omit_partial_line
from tda.pipeline.state.store import UNREADABLE_SHARD_ERRORS, OutputDirectory, StateFile


def drop_moved_sources(
    state_file: StateFile, listed_uris: Container[str], is_deleted: Callable[[str], bool]
) -> dict[str, str]:
    """Drop each file whose rows have moved to one of `listed_uris`. Map its URI to the new one."""
    state, moved = state_file.state, {}

    def is_replaced(uri: str) -> bool:
        # The file that replaces a rotated log may look like a truncated version of it.
        return state.has_last_failure(uri, "discarded") if uri in listed_uris else is_deleted(uri)

    for uri, source in list(state.sources.items()):
        origin = source.origin if uri in listed_uris and source.version else None
        while origin is not None and origin in state.sources and is_replaced(origin):
            if not _has_rows_of(state_file.output, source, state.sources[origin]):
                source.origin = None if origin == source.origin else source.origin
                break
            moved[origin] = uri
            origin = state.sources.pop(origin).origin
    return moved


def _has_rows_of(output: OutputDirectory, source: SourceFileState, origin: SourceFileState) -> bool:
    """Return whether `source`, which once started like `origin`, has all of its rows."""
    if not origin.segments:  # no row is in the sample, so its signature covers the whole file
        return bool(origin.version) and 0 <= origin.last_known_row <= source.last_known_row
    if has_spans_of(source.segments, origin.segments):
        return True
    # The digests of equal rows differ once either file was read again, for a new column or another detector.
    rows = chain(_iter_row_keys(output, source.segments), repeat(None))
    try:
        return all(row == next(rows) for row in _iter_row_keys(output, omit_partial_line(origin.segments)))
    except UNREADABLE_SHARD_ERRORS:
        return False


def _iter_row_keys(output: OutputDirectory, segments: Sequence[Segment]) -> Iterator[dict]:
    """Yield the index, id and text digest of each row. Default ids omit the file's name."""
    for segment in segments:
        rows = slice_segment(output.read_shard(segment.shard), segment._replace(span=segment.span._replace(source="")))
        yield from rows.select(["row", "id", TEXT_DIGEST]).to_pylist()
