"""Recognize renamed, rotated, compressed and copied input files by the digests of their rows."""

from collections import defaultdict, deque
from collections.abc import Container, Iterable, Sequence

import numpy as np
import xxhash

from tda.pipeline.state.model import OutputState, RowRange, Segment

_SPAN_TYPE = np.dtype([("first", "i8"), ("last", "i8"), ("row_count", "i4"), ("digest", "S32")])
_MAX_MATCHES_PER_PREFIX = 8


class ContentIndex:
    """The row ranges of stored files, found by the digest of a file's first range. Arrays make it cheap to send."""

    def __init__(self, segments_by_file: Iterable[Iterable[Segment]]) -> None:
        distinct = {tuple(sorted({segment.span[1:] for segment in segments})) for segments in segments_by_file}
        files = sorted(filter(None, distinct), key=lambda spans: (-spans[-1][1], spans))  # the longest first
        self._spans = np.array([span for spans in files for span in spans], _SPAN_TYPE)
        self._offsets = np.cumsum([0, *map(len, files)])
        first_rows = np.repeat(self._spans["first"][self._offsets[:-1]], np.diff(self._offsets))  # not 0 in a sample
        first_spans = np.flatnonzero(self._spans["first"] == first_rows)
        first_spans = first_spans[np.argsort(self._spans["digest"][first_spans], kind="stable")]
        self._prefix_digests = self._spans["digest"][first_spans]
        self._prefix_files = np.searchsorted(self._offsets, first_spans, "right") - 1
        self._prefix_lengths = frozenset(self._spans["row_count"][first_spans].tolist())
        self.max_prefix_rows = max(self._prefix_lengths, default=0)

    def find_spans(self, source: str, row_digests: Iterable[bytes]) -> list[RowRange]:
        """Return the ranges of the files that start like `source`, whose first rows have `row_digests`."""
        hasher, digests = xxhash.xxh3_128(), []
        for row_count, row_digest in enumerate(row_digests, 1):
            hasher.update(row_digest)
            if row_count in self._prefix_lengths:
                digests.append(hasher.hexdigest())
        queries = np.array(digests, "S32")
        starts, stops = (np.searchsorted(self._prefix_digests, queries, side) for side in ("left", "right"))
        is_match = starts < stops
        spans = dict.fromkeys(
            RowRange(source, first, last, row_count, digest.decode())
            for start, stop in zip(starts[is_match], stops[is_match], strict=True)
            for index in self._prefix_files[start:stop][:_MAX_MATCHES_PER_PREFIX]
            for first, last, row_count, digest in self._spans[self._offsets[index] : self._offsets[index + 1]].tolist()
        )
        return list(spans)


class OriginFinder:
    """Find the stored file that a new or replaced file continues. Files outside `listed_uris` are preferred."""

    def __init__(self, state: OutputState, listed_uris: Container[str]) -> None:
        self._state = state
        self._uris_by_first_digest: dict[str, deque[str]] = defaultdict(deque)
        assigned = {source.origin for source in state.sources.values()}
        ranked = sorted(
            (uri in listed_uris, uri in assigned, -source.segments[-1].span.last, uri, source.segments[0].span.digest)
            for uri, source in state.sources.items()
            if source.segments
        )
        for *_, uri, digest in ranked:
            self._uris_by_first_digest[digest].append(uri)

    def assign_origin(self, uri: str, segments: Sequence[Segment]) -> str | None:
        """Return another file whose stored rows are all in `segments`. Identical files are assigned in turn."""
        candidates = self._uris_by_first_digest.get(segments[0].span.digest, deque())
        for candidate in candidates:
            stored = self._state.sources.get(candidate)
            if candidate != uri and stored and has_spans_of(segments, stored.segments):
                candidates.remove(candidate)
                candidates.append(candidate)
                return candidate
        return None


def has_spans_of(segments: Sequence[Segment], original: Sequence[Segment]) -> bool:
    """Return whether `segments` have the digests of `original`, apart from a partially written last line."""
    digests = {segment.span.digest for segment in omit_partial_line(original)}
    return bool(digests) and digests <= {segment.span.digest for segment in segments}


def omit_partial_line(segments: Sequence[Segment]) -> Sequence[Segment]:
    """Return the `segments` of a file without a last row that may have been partially written."""
    is_partial = len(segments) > 1 and segments[-1].counts.get("invalid") == segments[-1].span.row_count == 1
    return segments[:-1] if is_partial else segments
