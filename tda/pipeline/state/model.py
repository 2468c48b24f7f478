"""The state of an output, which maps the rows of each input file to shards."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from tda.pipeline.sampling import Signature
from tda.pipeline.state.fingerprint import Settings
from tda.pipeline.state.journal import Records, select_table


class RowRange(NamedTuple):
    """`row_count` consecutive rows of `source`, from index `first` to `last`. `digest` covers indices and content."""

    source: str
    first: int
    last: int
    row_count: int
    digest: str

    def has_overlap(self, other: RowRange, margin: int = 0) -> bool:
        """Return whether this range, extended by `margin` rows at each end, overlaps `other`."""
        return self.first - margin <= other.last and other.first - margin <= self.last


class Segment(NamedTuple):
    """The stored results of `span`, which start at row `offset` of a shard that has `shard_rows` rows.

    `counts` has the row count of each status, and the job's counters. `postprocess_digest` is the job's, or "" if the
    stored rows need a rewrite in any case. The field order, here and in `RowRange`, is part of the stored format.
    """

    span: RowRange
    shard: str
    offset: int
    shard_rows: int
    counts: dict[str, int]
    postprocess_digest: str

    @classmethod
    def from_json(cls, data: list) -> Self:
        return cls(RowRange(*data[0]), *data[1:])


class ReportedSegment(NamedTuple):
    """A segment with rows that a summary has counted. `row_bits` has one bit per row, and is -1 for all rows."""

    segment: Segment
    row_bits: int = -1

    @property
    def is_complete(self) -> bool:
        return self.row_bits == -1 or self.row_bits.bit_count() == self.segment.span.row_count

    def to_mask(self) -> np.ndarray:
        return np.array([self.row_bits >> index & 1 for index in range(self.segment.span.row_count)], bool)


class RowSelection(NamedTuple):
    """The stored part of a file: the sample of `sample_seed`, without the last `missing_column_count` kept columns."""

    sample_seed: str
    missing_column_count: int = 0


@dataclass
class SourceFileState:
    """The stored segments of one input file. `version` is None until they cover all of its rows.

    `last_failure` is `discarded` if the last run discarded the results of a corrupt file, or `given up` if one of the
    file's shards failed permanently. `origin` is another file whose rows this one had when it first appeared.
    `missing_column_count` is the number of kept columns that were added to the output after this file was read.
    `sample_seed` is the name under which its sample was first drawn, or None for its own. `signature` may be empty.
    """

    version: str | None
    segments: list[Segment]
    last_failure: Literal["discarded", "given up"] | None = None
    origin: str | None = None
    missing_column_count: int = 0
    sample_seed: str | None = None
    signature: Signature = field(default_factory=list)
    # The last encoded segments and their JSON form, which a save reuses and the journal compares by identity.
    _encoded: tuple[list[Segment], list] | None = field(default=None, compare=False, repr=False)

    @property
    def last_known_row(self) -> int:
        """The highest row index in `segments` or `signature`, or -1."""
        return max(
            self.segments[-1].span.last if self.segments else -1, self.signature[-1][0] if self.signature else -1
        )

    def to_json(self) -> dict[str, Any]:
        optional = {
            "trouble": self.last_failure,
            "origin": self.origin,
            "missing_columns": self.missing_column_count,
            "sample_seed": self.sample_seed,
            "signature": self.signature,
        }
        if self._encoded is None or self._encoded[0] != self.segments:
            encoded = [[list(segment.span[1:]), *segment[1:]] for segment in self.segments]
            self._encoded = self.segments.copy(), encoded
        segments = self._encoded[1]
        return {"version": self.version, "segments": segments} | {
            key: value for key, value in optional.items() if value
        }

    @classmethod
    def from_json(cls, uri: str, data: dict[str, Any]) -> Self:
        segments = [Segment(RowRange(uri, *span), *rest) for span, *rest in data["segments"]]
        source = cls(data["version"], segments, data.get("trouble"), data.get("origin"), data.get("missing_columns", 0))
        source.sample_seed, source.signature = data.get("sample_seed"), data.get("signature", [])
        source._encoded = segments.copy(), data["segments"]
        return source


@dataclass
class OutputState:
    """The content of a state file.

    `settings` is None until a model has loaded. `root` is the common directory of all inputs. `reported_shards` and
    `reported_segments` (by source) describe the output at the last summary. If the run `run_id` is a compaction, which
    writes no summary, `summary_run_id` is the last run that did. `replaced_fingerprints` are those of the other
    detectors' shards that an upgrade may have left.
    """

    run_id: str = ""
    settings: Settings | None = None
    postprocess_settings: Settings = field(default_factory=dict)
    sources: dict[str, SourceFileState] = field(default_factory=dict)
    reported_shards: set[str] = field(default_factory=set)
    reported_segments: dict[str, list[ReportedSegment]] = field(default_factory=dict)
    first_run_id: str | None = None
    root: str | None = None
    summary_run_id: str | None = None
    replaced_fingerprints: list[str] = field(default_factory=list)

    def mark_reported(self) -> None:
        """Record that a summary has counted all current shards and segments."""
        self.reported_shards = self.get_shard_names()
        self.reported_segments = {
            uri: list(map(ReportedSegment, source.segments)) for uri, source in self.sources.items()
        }

    def iter_segments(self) -> Iterator[Segment]:
        return (segment for source in self.sources.values() for segment in source.segments)

    def get_shard_names(self) -> set[str]:
        return {segment.shard for segment in self.iter_segments()}

    def get_row_selection(self, uri: str) -> RowSelection:
        source = self.sources.get(uri)
        return RowSelection(source.sample_seed or uri, source.missing_column_count) if source else RowSelection(uri)

    def has_last_failure(self, uri: str, failure: str) -> bool:
        return uri in self.sources and self.sources[uri].last_failure == failure

    def group_by_shard(self) -> dict[str, list[Segment]]:
        segments_by_shard = defaultdict(list)
        for segment in self.iter_segments():
            segments_by_shard[segment.shard].append(segment)
        return segments_by_shard

    def drop_missing_shards(self, existing_shards: set[str]) -> list[str]:
        """Drop the segments whose shards are not in `existing_shards`, and return the affected sources."""
        affected = []
        for uri, source in self.sources.items():
            remaining = [segment for segment in source.segments if segment.shard in existing_shards]
            if len(remaining) < len(source.segments):
                source.version, source.segments = None, remaining
                affected.append(uri)
        return affected

    def list_replaced_segments(self, existing_shards: Container[str]) -> list[Segment]:
        """Return the segments in `existing_shards` that the last summary counted, and no source has any longer."""
        current_spans = {segment.span for segment in self.iter_segments()}
        return [
            segment
            for entries in self.reported_segments.values()
            for segment, _ in entries
            if segment.span not in current_spans and segment.shard in existing_shards
        ]

    def extend_kept_columns(self, keep: Sequence[str]) -> None:
        """Change the kept columns to `keep`, which starts with the current ones. Every stored row becomes outdated."""
        assert self.settings is not None
        added_count = len(keep) - len(self.settings["input"]["keep"])
        self.settings = self.settings | {"input": self.settings["input"] | {"keep": list(keep)}}
        for source in self.sources.values():
            source.missing_column_count += added_count
            source.segments = [segment._replace(postprocess_digest="") for segment in source.segments]

    def to_records(self) -> tuple[dict[str, Any], Records]:
        """Return the header and the records of the state file."""
        header = {"settings": self.settings, "postprocess": self.postprocess_settings}
        live_shards = self.get_shard_names()
        records: Records = {
            ("output", ""): {
                "origin": self.first_run_id,
                "root": self.root,
                "summary_run": self.summary_run_id,
                "replaced_fingerprints": self.replaced_fingerprints.copy(),
            }
        }
        records.update((("source", uri), source.to_json()) for uri, source in self.sources.items())
        records.update((("shard", name), "added") for name in live_shards - self.reported_shards)
        records.update((("shard", name), "removed") for name in self.reported_shards - live_shards)
        for uri in self.sources.keys() | self.reported_segments.keys():
            entries = self.reported_segments.get(uri, [])
            spans = [segment.span for segment in self.sources[uri].segments] if uri in self.sources else []
            if [entry.is_complete and entry.segment.span for entry in entries] != spans:
                records["reported", uri] = [
                    [[list(segment.span), *segment[1:]], hex(row_bits)] for segment, row_bits in entries
                ]
        return header, records

    @classmethod
    def from_records(cls, header: dict[str, Any], records: Records) -> Self:
        state = cls(header["run"], header["settings"], header["verdict" if "verdict" in header else "postprocess"])
        output = records["output", ""]
        state.first_run_id, state.root = output.get("origin", state.run_id), output.get("root")
        state.summary_run_id = output.get("summary_run")
        state.replaced_fingerprints = list(output.get("replaced_fingerprints", ()))
        for uri, source in select_table(records, "source").items():
            state.sources[uri] = SourceFileState.from_json(uri, source)
        state.mark_reported()
        for name, change in select_table(records, "shard").items():
            (state.reported_shards.discard if change == "added" else state.reported_shards.add)(name)
        for uri, entries in select_table(records, "reported").items():
            state.reported_segments[uri] = [
                ReportedSegment(Segment.from_json(segment), int(row_bits, 16)) for segment, row_bits in entries
            ]
        return state


def convert_state_version_1(lines: list[Any]) -> Records:
    """Return the records of a version 1 state file, given its `lines` after the header."""
    changes, *sources = lines
    return {
        ("output", ""): {key: changes[key] for key in ("origin", "root") if key in changes},
        **{("source", line["source"]): line for line in sources},
        **{("shard", name): change for change in ("added", "removed") for name in changes[change]},
        **{("reported", uri): entries for uri, entries in changes.get("earlier", {}).items()},
    }


def sum_counts(segments: Iterable[Segment]) -> Counter[str]:
    total: Counter[str] = Counter()
    for segment in segments:
        total.update(segment.counts)
    return total
