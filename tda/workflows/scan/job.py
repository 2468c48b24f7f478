"""The job of `tda scan`, which computes a detector's score and verdict for every document."""

from collections import Counter
from dataclasses import asdict, dataclass, replace
from typing import Self

import pyarrow as pa

from tda.detectors.calibration import FlaggedRanges
from tda.detectors.detector import Detector
from tda.detectors.file import SUPERSEDED_HASHES, get_shipped_name, load_detector, save_detector
from tda.detectors.reference import DetectorReference
from tda.detectors.scores import RESULT_FIELDS, SCORE_FIELDS, TOKENS_COLUMN, set_verdict_columns
from tda.detectors.spans.columns import CANDIDATES_COLUMN, SPANS_VERSION
from tda.encoder.settings import WindowSettings
from tda.io.storage import join_uri
from tda.pipeline.job import Job, JobModel, resolve_precision
from tda.pipeline.state.fingerprint import Settings
from tda.pipeline.state.store import OutputDirectory, StateFile
from tda.workflows.scan.alerts import evaluate_alert
from tda.workflows.scan.counts import VerdictCounts
from tda.workflows.scan.estimate import build_estimate_field


@dataclass(frozen=True)
class ScanJob(Job):
    """Score documents with `detector`. `is_stored` is true if it was loaded from the copy in the output.

    With `alert_limit`, the summary has an alert on the flagged fraction of the added rows. `has_span_columns` is
    false for an output that was created without them.
    """

    kind = "scores"
    large_shard_rows = 4096
    tracks_added_rows = True

    detector: Detector
    fpr: float
    encoder: str
    precision: str | None
    windows: WindowSettings
    is_stored: bool = False
    alert_limit: float | None = None
    has_span_columns: bool = True

    @classmethod
    def for_output(
        cls,
        state_file: StateFile,
        detector: str | None = None,
        fpr: float | None = None,
        max_windows: int | None = None,
        encoder: str | None = None,
        precision: str | None = None,
        language_model: str | None = None,
        external_classifier: str | None = None,
    ) -> Self:
        """Create the job. A None argument takes the output's stored value, or on its first run the detector's."""
        output, stored = state_file.output, state_file.state.settings
        stored_columns = stored["extraction"]["columns"] if stored else {}
        language_model = language_model or stored_columns.get("language_model")
        external_classifier = external_classifier or stored_columns.get("external_classifier")
        superseded_hashes = SUPERSEDED_HASHES.get(get_shipped_name(detector) or "", ())
        is_stored = bool(stored and (not detector or stored["detector"] in superseded_hashes))
        uri = get_detector_uri(output) if is_stored else detector
        if is_stored and has_interrupted_upgrade(state_file):
            uri, is_stored = get_detector_uri(get_upgrade_directory(output)), False
        loaded_detector = load_detector(
            uri, output.endpoint, language_model=language_model, external_classifier=external_classifier
        )
        windows = loaded_detector.extraction.windows
        if stored:
            max_windows = stored["extraction"]["windows"]["max_windows"] if max_windows is None else max_windows
            encoder = encoder or stored["extraction"]["encoder"]["name"]
            if fpr is None and loaded_detector.calibration:
                fpr = state_file.state.postprocess_settings["fpr"]
        if max_windows is not None:
            windows = replace(windows, max_windows=max_windows)
        encoder = encoder or loaded_detector.extraction.encoder.name
        fpr, has_span_columns = loaded_detector.resolve_fpr(fpr), not stored or "spans" in stored
        return cls(loaded_detector, fpr, encoder, precision, windows, is_stored, has_span_columns=has_span_columns)

    @property
    def columns(self) -> tuple[str, ...]:  # type: ignore[override]  # constant for most jobs
        if self.has_span_columns:
            return (*RESULT_FIELDS.names, TOKENS_COLUMN, CANDIDATES_COLUMN)
        return (*SCORE_FIELDS.names, TOKENS_COLUMN)

    @property
    def span_settings(self) -> Settings:
        return {"spans": SPANS_VERSION} if self.has_span_columns else {}

    def get_upgrade_notice(self) -> str | None:
        """Return a message if the detector is one that an earlier release shipped."""
        for name, hashes in SUPERSEDED_HASHES.items():
            if self.is_stored and self.detector.weights_hash in hashes:
                return (
                    f"This scan keeps its stored detector. tda now ships a newer `{name}`. "
                    f"To use it, repeat this command with --upgrade --detector {name}."
                )
        return None

    @property
    def requested_settings(self) -> Settings:
        extraction: Settings = {"encoder": {"name": self.encoder}, "windows": self.windows.to_json()}
        extraction |= {"precision": self.precision} if self.precision else {}
        if locations := self.detector.extraction.columns.model_locations:
            extraction["columns"] = locations
        return {"detector": self.detector.weights_hash, "extraction": extraction} | self.span_settings

    @property
    def postprocess_settings(self) -> Settings:
        calibration = self.detector.calibration
        return {"calibration": calibration.hash, "fpr": self.fpr} if calibration else {"calibration": None, "fpr": None}

    @property
    def supports_split_placement(self) -> bool:
        return self.detector.supports_split_placement

    @property
    def uses_gpus(self) -> bool:
        return self.detector.uses_gpus

    def estimate_window_count(self, text: str) -> int:
        return self.windows.estimate_window_count(text)

    def postprocess_table(self, table: pa.Table) -> pa.Table:
        return set_verdict_columns(table, self.detector.calibration, self.fpr)

    def count_rows(self, rows: pa.Table) -> dict[str, int]:
        return {"flagged": rows["flagged"].to_pylist().count(True)}

    def summarize_counts(self, counts: Counter[str]) -> Settings:
        verdicts = VerdictCounts.from_counters(counts, self.detector.calibration is not None)
        return {"flagged": verdicts.flagged, "share_flagged": verdicts.share_flagged}

    def build_summary_fields(self, state_file: StateFile, total: Counter[str], added: Counter[str]) -> Settings:
        output, calibration = state_file.output, self.detector.calibration
        flagged_ranges = self.get_flagged_ranges() or FlaggedRanges(human=(0, self.fpr), machine=(0, 1))
        new = VerdictCounts.from_counters(added, calibration is not None)
        return {
            **self.summarize_counts(total),
            **self.postprocess_settings,
            "estimate": calibration and build_estimate_field(state_file, calibration, flagged_ranges),
            "added": {"rows": new.rows, "scored": added["ok"], **self.summarize_counts(added)},
            "alert": None if self.alert_limit is None else evaluate_alert(output, new, self.alert_limit).to_json(),
        }

    def get_flagged_ranges(self) -> FlaggedRanges | None:
        """Return the flagged fractions of left-out sources, if they were measured with this number of windows."""
        calibration, has_default_windows = self.detector.calibration, self.windows == self.detector.extraction.windows
        return calibration.get_flagged_ranges(self.fpr) if calibration and has_default_windows else None

    def save_artifacts(self, output: OutputDirectory) -> None:
        if not self.is_stored:
            save_detector(self.detector, get_detector_uri(output), output.endpoint)

    def with_weight_references(self, output: OutputDirectory) -> Self:
        return replace(
            self, detector=DetectorReference.from_detector(self.detector, get_detector_uri(output), output.endpoint)
        )

    def load_model(self, stored_settings: Settings | None, threads: int) -> JobModel:
        from tda.workflows.extract.window_model import WindowModelAdapter

        detector = self.detector.load_weights()
        precision = resolve_precision(stored_settings, self.precision)
        reader = detector.load_reader(self.windows, self.encoder, precision, threads)
        settings = {"detector": detector.weights_hash, "extraction": reader.extraction.to_json()} | self.span_settings
        return WindowModelAdapter(reader, settings, detector.make_scoring_steps(reader, self.fpr))


@dataclass(frozen=True)
class ScanOptions:
    """The arguments of `ScanJob.for_output`."""

    detector: str | None = None
    fpr: float | None = None
    max_windows: int | None = None
    encoder: str | None = None
    precision: str | None = None
    language_model: str | None = None
    external_classifier: str | None = None

    def create_job(self, state_file: StateFile) -> ScanJob:
        return ScanJob.for_output(state_file, **asdict(self))


def get_upgrade_directory(output: OutputDirectory) -> OutputDirectory:
    """Return the nested output that holds the scores of a new detector until they are complete."""
    return replace(output, uri=join_uri(output.uri, "state", "upgrade"))


def has_interrupted_upgrade(state_file: StateFile) -> bool:
    """Return whether the state has the upgrade's detector, whose copy the output itself may still lack."""
    state = state_file.state
    staged_settings = state.replaced_fingerprints and StateFile(get_upgrade_directory(state_file.output)).state.settings
    return bool(staged_settings and state.settings and staged_settings["detector"] == state.settings["detector"])


def get_detector_uri(output: OutputDirectory) -> str:
    """Return the location of the output's own copy of its detector."""
    return join_uri(output.uri, "state", "detector")
