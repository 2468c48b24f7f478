"""Read a scan's scores in input row order, with verdicts at any false-positive rate."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import pyarrow as pa

from tda.detectors.calibration import Calibration
from tda.detectors.scores import set_verdict_columns
from tda.detectors.spans.columns import CANDIDATES_COLUMN
from tda.errors import TdaError, UsageError
from tda.io.rows import Row
from tda.io.shards import FOOTER_COLUMN_PREFIX
from tda.pipeline.assembly import add_missing_kept_columns, slice_segment
from tda.pipeline.options import decode_input_settings
from tda.pipeline.sampling import make_row_sampler
from tda.pipeline.sharding import combine_row_digests, hash_row
from tda.pipeline.state.fingerprint import Settings, compute_fingerprint, hash_json, list_earlier_fingerprints
from tda.pipeline.state.model import RowSelection, Segment
from tda.pipeline.state.store import UNREADABLE_SHARD_ERRORS, OutputDirectory, StateFile
from tda.pipeline.state.tracker import RunFailure
from tda.workflows.scan.job import ScanJob

_SCAN_AGAIN = "Run the scan again first."
_MAX_CACHED_SHARDS = 32


@dataclass
class StoredScores:
    """A reader of a scan's shards that is cheap to send to a worker.

    It recomputes the verdicts, since a killed scan may have left stale ones. `selections` omits the sources that
    have the default one.
    """

    output: OutputDirectory
    settings: Settings
    calibration: Calibration | None
    fpr: float
    job_columns: tuple[str, ...]
    selections: dict[str, RowSelection]
    _cache: dict[str, pa.Table] = field(default_factory=dict)

    @classmethod
    def from_state_file(cls, state_file: StateFile, fpr: float | None) -> Self:
        """Open the scan of `state_file`. If `fpr` is None, use the scan's false-positive rate."""
        if state_file.state.settings is None:
            raise UsageError(f"{state_file.output.uri} holds no scan. Pass the --out directory of `tda scan`.")
        job = ScanJob.for_output(state_file, fpr=fpr)
        state = state_file.state
        selections = {
            uri: selection for uri in state.sources if (selection := state.get_row_selection(uri)) != RowSelection(uri)
        }
        return cls(
            state_file.output,
            state_file.state.settings,
            job.detector.calibration,
            job.fpr,
            job.columns,
            selections,
        )

    @property
    def has_span_columns(self) -> bool:
        return CANDIDATES_COLUMN in self.job_columns

    def list_settings_digests(self) -> list[str]:
        """Hash all settings that determine a row's exported values.

        The first digest is the current one. The others date from before kept columns were added, which no per-file
        export contains.
        """
        fingerprints = [compute_fingerprint(self.settings), *list_earlier_fingerprints(self.settings)]
        calibration_hash = self.calibration and self.calibration.hash
        return [hash_json([fingerprint, calibration_hash, self.fpr]) for fingerprint in fingerprints]

    def read_segment(self, segment: Segment) -> pa.Table:
        """Return the rows of `segment`. Recent shards are cached, since small files share a shard."""
        if segment.shard not in self._cache:
            try:
                table = set_verdict_columns(self.output.read_shard(segment.shard), self.calibration, self.fpr)
            except UNREADABLE_SHARD_ERRORS:
                raise TdaError(f"the scores of {segment.span.source} were deleted or damaged. {_SCAN_AGAIN}") from None
            table = add_missing_kept_columns(table, decode_input_settings(self.settings)[0], self.job_columns)
            footer_columns = [name for name in table.column_names if name.startswith(FOOTER_COLUMN_PREFIX)]
            self._cache = dict(list(self._cache.items())[-_MAX_CACHED_SHARDS:])
            self._cache[segment.shard] = table.drop_columns(footer_columns)
        return slice_segment(self._cache[segment.shard], segment)

    def join_rows_with_scores(
        self, rows: Iterable[Row], source: str, segments: Sequence[Segment], columns: Sequence[str]
    ) -> Iterator[tuple[Row, dict[str, Any] | None]]:
        """Yield each of `rows` with its stored `columns`, or with None if the row is outside the sample.

        Raise TdaError if `rows` differ from the scanned rows. Commit no output until the iterator is exhausted.
        """
        changed_error = TdaError(f"{source} has changed since the scan. {_SCAN_AGAIN}")
        sample_seed, missing_column_count = self.selections.get(source, RowSelection(source))
        is_sampled = make_row_sampler(sample_seed, decode_input_settings(self.settings)[1])
        stored = (
            (segment.span, row)
            for segment in segments
            for row in self.read_segment(segment).select(columns).to_pylist()
        )
        digests = []
        for row in rows:
            if not is_sampled(row.row_index):
                yield row, None
                continue
            span, scores = next(stored, (None, None))
            if span is None:
                raise changed_error
            digests.append(hash_row(row, missing_column_count).digest)
            if len(digests) == span.row_count:
                if combine_row_digests(digests) != span.digest:
                    raise changed_error
                digests = []
            yield row, scores
        if next(stored, None):
            raise changed_error


def list_scan_failures(state_file: StateFile) -> list[RunFailure]:
    """Return a failure for each incomplete part of the scan. Wholly unreadable files appear only in its summary."""
    unfinished = [uri for uri, source in state_file.state.sources.items() if source.version is None]
    summary = state_file.read_last_summary()
    failed = [failure["source"] for failure in summary["failures"]] if summary else [None]
    incomplete_uris = dict.fromkeys([*unfinished, *failed])
    failures = [RunFailure(uri, f"the scan did not finish {uri}. {_SCAN_AGAIN}") for uri in incomplete_uris if uri]
    if None in incomplete_uris:
        failures.append(
            RunFailure(None, f"the last scan stopped or is still running, so it may lack files. {_SCAN_AGAIN}")
        )
    return failures
