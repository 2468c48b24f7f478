"""The job of `tda filter`, which splits each input file into its kept rows and its removed rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from tda.detectors.spans.columns import exceeds_machine_fraction
from tda.errors import UsageError
from tda.io.rows import Row
from tda.io.splitters.any_format import get_split_file_name
from tda.io.splitting import split_file
from tda.pipeline.file_job import ExportTask
from tda.pipeline.options import decode_input_settings
from tda.pipeline.state.fingerprint import hash_json
from tda.pipeline.state.store import StateFile
from tda.workflows.export.job import ScoreExportJob
from tda.workflows.scan.job import ScanJob


def check_scan_has_spans(scan: StateFile) -> None:
    """Raise UsageError, with the cause, if `machine_fraction` is missing or null in all rows of `scan`."""
    job, option = ScanJob.for_output(scan), "--max-machine-fraction"
    if not job.has_span_columns:
        raise UsageError(
            f"{option} needs spans, and {scan.output.uri} was created by a release without them. Scan into a new --out."
        )
    job.detector.check_span_support(option)


@dataclass(frozen=True)
class FilterJob(ScoreExportJob):
    """Removes flagged rows, and rows whose `machine_fraction` is above any `max_machine_fraction`."""

    kind = "filter"
    subdirectories = ("kept", "removed")
    has_snapshots = True

    max_machine_fraction: float | None = None

    def __post_init__(self) -> None:
        if self.scores.calibration is None:
            raise UsageError(
                f"the detector of {self.scores.output.uri} is not calibrated, so no row is flagged. "
                "Run `tda calibrate` on human texts, and then repeat the scan with that --detector."
            )

    def list_settings_digests(self) -> list[str]:
        digests, limit = super().list_settings_digests(), self.max_machine_fraction
        return digests if limit is None else [hash_json([digest, limit]) for digest in digests]

    def get_relative_path(self, root: str, source: str) -> str:
        return get_split_file_name(super().get_relative_path(root, source))

    def write(self, task: ExportTask, temporary_files: Sequence[IO[bytes]]) -> list[int]:
        limit = self.max_machine_fraction

        def iter_flags(rows: Iterable[Row]) -> Iterator[bool]:
            columns = ["flagged"] if limit is None else ["flagged", "machine_fraction"]
            for _, scores in self.scores.join_rows_with_scores(rows, task.file.uri, task.segments, columns):
                yield bool(
                    scores and (scores["flagged"] or exceeds_machine_fraction(scores.get("machine_fraction"), limit))
                )

        return split_file(
            task.file, decode_input_settings(self.scores.settings)[0], self.endpoint, iter_flags, temporary_files
        )
