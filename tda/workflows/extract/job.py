"""The job of `tda extract`, which computes the features of every window."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from tda.defaults import get_or_default
from tda.detectors.data.feature_table import CONTENT_TYPE_COLUMN, build_windows_column
from tda.detectors.data.rows import compute_text_keys
from tda.detectors.detector import Detector
from tda.detectors.file import save_detector
from tda.detectors.methods.registry import TrainingMethod
from tda.detectors.reference import DetectorReference
from tda.detectors.spans.columns import EVIDENCE_COLUMN
from tda.detectors.spans.segmentation import compute_document_evidence
from tda.encoder.settings import DEFAULT_ENCODER, OUTPUT, ColumnSettings, ExtractionConfig, WindowSettings
from tda.encoder.window_steps import SummarizeFunction, WindowResults
from tda.features.settings import FeatureSettings
from tda.pipeline.job import Job, JobModel, resolve_precision
from tda.pipeline.state.fingerprint import Settings
from tda.pipeline.state.store import OutputDirectory, StateFile
from tda.text.cleanup import hash_text
from tda.text.windows import Windows
from tda.workflows.scan.job import get_detector_uri


@dataclass(frozen=True)
class ExtractJob(Job):
    """Extract window features.

    If `precision` is None, the output's stored precision is used, or on its first run the best for the hardware. With a
    `model`, the only column is that detector's output. It is 0 for the detector's training texts, whose values are
    never read.
    """

    kind = "features"
    columns = ("text_hash", "windows", CONTENT_TYPE_COLUMN, EVIDENCE_COLUMN)
    large_shard_rows = 1024

    encoder: str
    precision: str | None
    windows: WindowSettings
    features: ColumnSettings
    engine: str = "fast"
    model: Detector | None = None

    @property
    def requested_settings(self) -> Settings:
        extraction = {
            "encoder": {"name": self.encoder},
            "windows": self.windows.to_json(),
            "columns": self.features.to_json(),
        }
        weights = self.model.extraction.model_weights if self.model else None
        return {"extraction": extraction | _drop_none_values(precision=self.precision, model_weights=weights)}

    @property
    def supports_split_placement(self) -> bool:
        return self.model.supports_split_placement if self.model else self.engine == "fast"

    @property
    def uses_gpus(self) -> bool:
        return not self.model or self.model.uses_gpus

    def estimate_window_count(self, text: str) -> int:
        return self.windows.estimate_window_count(text)

    def summarize_counts(self, counts: Counter[str]) -> Settings:
        return dict.fromkeys(("flagged", "share_flagged"))

    def build_summary_fields(self, state_file: StateFile, total: Counter[str], added: Counter[str]) -> Settings:
        """Return null for each key of a scan, so that every `summary.json` has the same keys."""
        return self.summarize_counts(total) | dict.fromkeys(("fpr", "calibration", "estimate", "added", "alert"))

    def save_artifacts(self, output: OutputDirectory) -> None:
        if self.model:
            save_detector(self.model, get_detector_uri(output), output.endpoint)

    def with_weight_references(self, output: OutputDirectory) -> Self:
        uri = get_detector_uri(output)
        return replace(self, model=self.model and DetectorReference.from_detector(self.model, uri, output.endpoint))

    def load_model(self, stored_settings: Settings | None, threads: int) -> JobModel:
        from tda.workflows.extract.window_model import WindowModelAdapter

        precision = resolve_precision(stored_settings, self.precision)
        summarize: SummarizeFunction = np.asarray
        select_windows = None
        if self.model:
            model = self.model.load_weights()
            reader = model.load_reader(self.windows, self.encoder, precision, threads)
            extraction = replace(reader.extraction, columns=self.features, language_weights=None, external_weights=None)
            select_windows = partial(_select_held_out_windows, model.get_skipped_text_keys())
            summarize = model.get_stored_value_function()
        else:
            from tda.encoder.extractor import EncoderFeatureExtractor
            from tda.encoder.models.bert import Encoder

            encoder = Encoder(self.encoder, precision)
            reader = EncoderFeatureExtractor(encoder, self.windows, self.features, None, threads, self.engine)
            extraction = reader.extraction
        steps = reader.make_steps(partial(_build_table, extraction))
        steps = replace(steps, select_windows=select_windows, summarize=summarize, keeps_texts=True)
        return WindowModelAdapter(reader, {"extraction": extraction.to_json()}, steps)


@dataclass(frozen=True)
class ExtractOptions:
    """The user's extraction options. A None field takes the value of an earlier extraction, or else the default."""

    encoder: str | None = None
    precision: str | None = None
    window_tokens: int | None = None
    max_windows: int | None = None
    cleanup: int | None = None
    families: tuple[str, ...] | None = None
    thresholds: tuple[float, ...] | None = None
    pattern_thresholds: tuple[float, ...] | None = None
    hidden_layers: tuple[int, ...] | None = None
    depth: int | None = None
    language_model: str | None = None
    external_classifier: str | None = None
    engine: str = "fast"
    model: Detector | None = None

    @classmethod
    def for_detector(cls, detector: Detector) -> Self:
        """Return the options that extract the columns that `detector` reads."""
        if not detector.has_embedded_model:
            return cls.from_extraction(detector.extraction)
        return replace(
            cls.from_extraction(replace(detector.extraction, columns=ColumnSettings((OUTPUT,)))), model=detector
        )

    @classmethod
    def from_extraction(cls, extraction: ExtractionConfig) -> Self:
        """Return the options that reproduce `extraction`, except its precision, which depends on the hardware."""
        return cls(
            encoder=extraction.encoder.name,
            window_tokens=extraction.windows.tokens,
            max_windows=extraction.windows.max_windows,
            cleanup=extraction.windows.cleanup,
            families=extraction.columns.families,
            thresholds=extraction.columns.features.thresholds,
            pattern_thresholds=extraction.columns.features.pattern_thresholds,
            hidden_layers=extraction.columns.hidden_layers,
            depth=extraction.columns.depth,
            language_model=extraction.columns.language_model,
            external_classifier=extraction.columns.external_classifier,
        )

    @classmethod
    def for_method(cls, method: TrainingMethod) -> Self:
        """Return the default options of the training `method`."""
        defaults = method.extraction
        return cls(
            defaults.encoder, window_tokens=defaults.window_tokens, families=defaults.families, depth=defaults.depth
        )

    def with_defaults(self, defaults: ExtractOptions) -> ExtractOptions:
        """Return these options with each None field taken from `defaults`."""
        return ExtractOptions(
            encoder=get_or_default(self.encoder, defaults.encoder),
            precision=get_or_default(self.precision, defaults.precision),
            window_tokens=get_or_default(self.window_tokens, defaults.window_tokens),
            max_windows=get_or_default(self.max_windows, defaults.max_windows),
            cleanup=get_or_default(self.cleanup, defaults.cleanup),
            families=get_or_default(self.families, defaults.families),
            thresholds=get_or_default(self.thresholds, defaults.thresholds),
            pattern_thresholds=get_or_default(self.pattern_thresholds, defaults.pattern_thresholds),
            hidden_layers=get_or_default(self.hidden_layers, defaults.hidden_layers),
            depth=get_or_default(self.depth, defaults.depth),
            language_model=get_or_default(self.language_model, defaults.language_model),
            external_classifier=get_or_default(self.external_classifier, defaults.external_classifier),
            engine=self.engine,
            model=get_or_default(self.model, defaults.model),
        )

    def create_job(self, stored_settings: Settings | None) -> ExtractJob:
        """Create the job, taking unset options from an output's `stored_settings` and then from the defaults."""
        stored_options = (
            self.from_extraction(ExtractionConfig.from_json(stored_settings["extraction"]))
            if stored_settings
            else ExtractOptions()
        )
        options = self.with_defaults(stored_options)
        windows = WindowSettings(
            tokens=get_or_default(options.window_tokens, WindowSettings.tokens),
            max_windows=get_or_default(options.max_windows, WindowSettings.max_windows),
            cleanup=get_or_default(options.cleanup, WindowSettings.cleanup),
        )
        features = FeatureSettings(
            thresholds=get_or_default(options.thresholds, FeatureSettings.thresholds),
            pattern_thresholds=get_or_default(options.pattern_thresholds, FeatureSettings.pattern_thresholds),
        )
        if options.model:
            columns = ColumnSettings((OUTPUT,))
        else:
            columns = ColumnSettings(
                families=get_or_default(options.families, ColumnSettings.families),
                features=features,
                hidden_layers=get_or_default(options.hidden_layers, ColumnSettings.hidden_layers),
                depth=options.depth,
                language_model=options.language_model,
                external_classifier=options.external_classifier,
            )
        return ExtractJob(
            options.encoder or DEFAULT_ENCODER, options.precision, windows, columns, options.engine, options.model
        )


def _drop_none_values(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _select_held_out_windows(skipped_keys: np.ndarray, texts: Sequence[str], windows: Windows) -> np.ndarray:
    return windows.get_window_indices(~np.isin(compute_text_keys(texts), skipped_keys))


def build_status_columns(windows: Windows) -> dict[str, pa.Array]:
    """Return the `status` and `reason` columns: `ok` for a text with windows, otherwise `empty`."""
    has_windows = np.diff(windows.offsets) > 0
    return {
        "status": pa.array(["ok" if is_present else "empty" for is_present in has_windows], pa.string()),
        "reason": pa.array([None if is_present else "no text" for is_present in has_windows], pa.string()),
    }


def _build_table(extraction: ExtractionConfig, results: WindowResults) -> pa.Table:
    windows, token_scores = results.windows, results.token_scores
    has_windows = np.diff(windows.offsets) > 0
    evidence = [None] * len(has_windows) if token_scores is None else compute_document_evidence(windows, token_scores)
    return pa.table(
        {
            **build_status_columns(windows),
            "text_hash": pa.array(list(map(hash_text, results.texts)), pa.string(), mask=~has_windows),
            "windows": build_windows_column(windows, results.values, extraction),
            CONTENT_TYPE_COLUMN: pa.array(windows.content_types, pa.string()),
            EVIDENCE_COLUMN: pa.array(evidence, pa.float32()),
        }
    )
