"""The training path of every method: fit on train, tune on validation, and calibrate and evaluate on test."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tda.detectors.assessment import (
    EvaluationReport,
    HoldoutSet,
    apply_exclusions,
    describe_exclusions,
    find_training_overlap,
)
from tda.detectors.calibration import Calibration
from tda.detectors.data.rows import RowMetadata
from tda.detectors.data.splits import DatasetSplit, SplitSize
from tda.detectors.dataset import FeatureDataset, FeatureSource
from tda.detectors.detector import Detector
from tda.detectors.methods.fitting import FitResult, TrainingData
from tda.detectors.methods.registry import DEFAULT_METHOD, METHODS, FitProcedure
from tda.detectors.scores import compute_document_scores, compute_prefix_scores
from tda.detectors.spans.columns import fit_span_calibration
from tda.encoder.settings import STORED_FAMILIES
from tda.errors import UsageError
from tda.evaluation.labels import Split
from tda.text.cleanup import MARKUP_CLEANUP_VERSION
from tda.text.windows import Windows


@dataclass(frozen=True)
class TrainSettings:
    """The settings of `train`. If `families` is None, all extracted families that `method` reads are used.

    `extra_families` are used in addition. Features that exceed `memory_bytes` are stored in a temporary file.
    """

    families: Sequence[str] | None = None
    seed: int = 0
    memory_bytes: int = 2 << 30
    method: str = DEFAULT_METHOD
    extra_families: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.families is not None and (not self.families or set(self.families) - set(STORED_FAMILIES)):
            raise UsageError(f"choose families from {', '.join(STORED_FAMILIES)}; got {self.families!r}.")
        if self.method not in METHODS:
            raise UsageError(f"choose a method from {', '.join(METHODS)}; got {self.method!r}.")
        if self.seed < 0:
            raise UsageError(f"seed must be 0 or more; got {self.seed}.")


@dataclass(frozen=True, kw_only=True)
class TrainResult(FitResult):
    """The result of `train`. `sizes` has the keys train, validation and test, and `report` is on the test split."""

    sizes: dict[str, SplitSize]
    notes: tuple[str, ...]
    report: EvaluationReport


@dataclass(frozen=True)
class CalibrationReport:
    """The result of `calibrate`. Each row is in the calibration, or in `left_out` by a key of `EXCLUSION_REASONS`."""

    detector: Detector
    left_out: dict[str, int]


def train(sources: Sequence[FeatureSource], settings: TrainSettings | None = None) -> TrainResult:
    """Fit, calibrate and evaluate a detector on the features in `sources`."""
    settings = settings or TrainSettings()
    method = METHODS[settings.method]
    if not (procedure := method.on_features):
        raise UsageError(f"the {method.name} method learns from texts, not from features.")
    method = replace(method, required_families=method.add_required_families(settings.extra_families))
    data = procedure.load_data(sources, method, settings.families, settings.memory_bytes)
    return run_training(procedure, data, settings.seed)


def run_training(procedure: FitProcedure, data: TrainingData[Any], seed: int) -> TrainResult:
    """Split `data`, fit a detector with `procedure`, and score, calibrate and evaluate it on the test split."""
    dataset_split = DatasetSplit.from_rows(data.rows, seed, data.split_fractions)
    with data.open_inputs(dataset_split, seed) as inputs:
        fitted = procedure.fit_detector(inputs)
        fitted = replace(fitted, detector=data.fit_output_scale(fitted.detector, dataset_split))
        test_windows, window_scores = data.score_test_split(fitted.detector, dataset_split)
    return _calibrate_and_evaluate(fitted, data, dataset_split, test_windows, window_scores)


def _calibrate_and_evaluate(
    fitted: FitResult,
    data: TrainingData[Any],
    dataset_split: DatasetSplit,
    test_windows: Windows,
    window_scores: np.ndarray,
) -> TrainResult:
    """Calibrate and evaluate the `fitted` detector, from the `window_scores` of the test split's windows."""
    detector, rows = fitted.detector, data.rows
    test_indices, scores = dataset_split.get_row_indices(Split.TEST), np.full(len(rows.tokens), np.nan, np.float32)
    scores[test_indices] = compute_document_scores(test_windows, window_scores)
    notes = dataset_split.notes
    if detector.content_types is None:
        notes += (
            "These features do not record each text's language, so the detector will score text of any language or "
            "content type. Extract them into a new directory to limit it to the types in its training data.",
        )
    holdout = HoldoutSet(detector, rows)
    try:
        calibration_mask = _select_one_per_cluster(holdout.test_mask & rows.human, holdout.clusters)
        scored_batches = [(test_indices, test_windows, window_scores)]
        detector = _fit_calibration(detector, rows, calibration_mask, scored_batches, data.read_span_evidence)
    except UsageError as error:
        notes += (
            f"The detector is not calibrated, so it gives scores and flags nothing: {error} "
            "Run `tda calibrate` on more human texts.",
        )
    report = holdout.build_report(detector, scores)
    fit_fields = vars(replace(fitted, detector=detector))
    return TrainResult(**fit_fields, sizes=dataset_split.get_sizes(), notes=notes, report=report)


def calibrate(detector: Detector, sources: Sequence[FeatureSource]) -> CalibrationReport:
    """Return `detector` with a new calibration on the human texts of `sources`. Unlabelled texts count as human."""
    dataset = FeatureDataset(sources, presume_human=True)
    dataset.check_compatibility(detector.extraction, detector.stored_columns)
    if (version := detector.extraction.windows.cleanup) < MARKUP_CLEANUP_VERSION <= dataset.extraction.windows.cleanup:
        raise UsageError(
            f"the features were extracted without markup, and this detector (clean-up version {version}) reads it, so "
            "the false-positive rate would not hold in a scan. Pass the texts instead."
        )
    rows = dataset.rows
    clusters = rows.compute_clusters(detector.min_tokens)
    reasons = {"machine": rows.machine, "other_label": ~rows.labelled, "unscored": ~rows.is_scorable(detector.scope)}
    reasons |= find_training_overlap(detector, rows, clusters)
    usable, _ = apply_exclusions(reasons)
    row_mask, left_out = apply_exclusions(reasons | {"repeated": ~_select_one_per_cluster(usable, clusters)})
    scored_batches = (
        (row_indices, windows, detector.score_stored_values(features))
        for row_indices, windows, features in dataset.iter_features(detector.stored_columns, row_mask)
    )
    try:
        calibrated = _fit_calibration(detector, rows, row_mask, scored_batches, dataset.read_span_evidence)
        return CalibrationReport(calibrated, left_out)
    except UsageError as error:
        causes = f" Rows excluded: {describe_exclusions(left_out)}." if left_out else ""
        raise UsageError(f"cannot calibrate: {error}{causes} Add human texts.") from None


def _select_one_per_cluster(candidates: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """Return a mask of the first of `candidates` in each cluster. Rows are in hash order, so that is a random draw."""
    row_indices = np.flatnonzero(candidates)
    row_mask = np.zeros_like(candidates)
    row_mask[row_indices[np.unique(clusters[row_indices], return_index=True)[1]]] = True
    return row_mask


def _fit_calibration(
    detector: Detector,
    rows: RowMetadata,
    row_mask: np.ndarray,
    scored_batches: Iterable[tuple[np.ndarray, Windows, np.ndarray]],
    read_span_evidence: Callable[[], np.ndarray],
) -> Detector:
    """Return `detector` calibrated on the rows in `row_mask`.

    Each of `scored_batches` has indices in `rows`, their windows and the windows' scores.
    """
    window_row_indices = np.repeat(np.arange(len(row_mask)), rows.window_counts * row_mask)
    scores, tokens = np.zeros(len(window_row_indices), np.float32), np.zeros(len(window_row_indices), np.int64)
    for row_indices, windows, window_scores in scored_batches:
        for index in np.flatnonzero(row_mask[row_indices]):
            window_slice = slice(*windows.offsets[index : index + 2])
            entries = slice(*np.searchsorted(window_row_indices, [row_indices[index], row_indices[index] + 1]))
            scores[entries], tokens[entries] = compute_prefix_scores(
                windows.tokens[window_slice], window_scores[window_slice]
            )
    has_min_tokens = tokens >= detector.min_tokens
    calibration = Calibration.fit(
        scores[has_min_tokens],
        tokens[has_min_tokens],
        rows.domains[window_row_indices[has_min_tokens]],
        rows.text_keys[window_row_indices[has_min_tokens]],
    )
    if detector.calibration:  # the machine references of the prevalence estimate depend only on the weights
        calibration = replace(calibration, machine_sources=detector.calibration.machine_sources)
    if detector.has_token_scores:
        columns = (read_span_evidence(), rows.tokens, rows.text_keys)
        evidence, token_counts, keys = (column[row_mask] for column in columns)
        calibration = replace(calibration, spans=fit_span_calibration(evidence, token_counts, keys))
    return replace(detector, calibration=calibration)
