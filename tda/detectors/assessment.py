"""Evaluate a detector on labelled rows that it was not trained on."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tda.detectors.attribution import compute_head_weights
from tda.detectors.calibration import DEFAULT_FPR
from tda.detectors.data.rows import RowMetadata
from tda.detectors.dataset import FeatureDataset, FeatureSource
from tda.detectors.detector import Detector
from tda.detectors.scores import compute_document_scores, compute_flags
from tda.errors import UsageError
from tda.evaluation.labels import Split
from tda.evaluation.metrics import (
    FPR_BY_DETECTION_METRIC,
    ClassificationMetrics,
    compute_metrics,
    compute_slice_metrics,
)
from tda.io.storage import get_storage, join_uri

CHARTS_PATH = "state/charts.json"
EXCLUSION_REASONS = {
    "fitted": "they are in the detector's training data",
    "tuned": "they are in the detector's validation data",
    "linked": "they share a group with the detector's training or validation data",
    "namesake": (
        "their group has the same name as one in the detector's training or validation data "
        "(if the groups are unrelated, rename the groups or pass --group-key '')"
    ),
    "other_split": "their split is train or validation",
    "unlabelled": "they have no label",
    "machine": "their label means machine text, as 1 does (if the column holds something else, pass --label-key '')",
    "other_label": (
        "their label names a language model, or other rows are labelled human and these are not "
        "(if the column holds something else, pass --label-key '')"
    ),
    "unscored": "they are empty, too short, unsupported or invalid",
    "repeated": "only one text of a group, or one copy of a text, is used",
}
_ROC_POINT_COUNT = 300


@dataclass(frozen=True)
class FlaggedRates:
    """The fraction of each class that is flagged at `fpr`.

    The calibration's texts are excluded; `human` is None if no other human text remains.
    """

    fpr: float
    human: float | None
    machine: float

    def to_json(self) -> dict[str, Any]:
        return {"fpr": self.fpr, "human": self.human, "machine": self.machine}


@dataclass(frozen=True)
class EvaluationReport:
    """The result of `evaluate`.

    Every input row is counted in `overall`, in `unscored` by status, or in `left_out` by a key of `EXCLUSION_REASONS`.
    """

    detector: str
    overall: ClassificationMetrics
    by_generator: dict[str, ClassificationMetrics]
    by_domain: dict[str, ClassificationMetrics]
    flagged: FlaggedRates | None
    unscored: dict[str, int]
    left_out: dict[str, int]
    notes: tuple[str, ...]
    roc: tuple[tuple[float, float], ...]

    def to_json(self) -> dict[str, Any]:
        return {
            **self.overall.to_json(),
            "flagged": self.flagged and self.flagged.to_json(),
            "unscored": sum(self.unscored.values()),
            "unscored_by_status": self.unscored,
            "left_out": sum(self.left_out.values()),
            "left_out_by_reason": self.left_out,
            "notes": list(self.notes),
            "detector": self.detector,
            "by_generator": {name: metrics.to_json() for name, metrics in self.by_generator.items()},
            "by_domain": {name: metrics.to_json() for name, metrics in self.by_domain.items()},
        }


def evaluate(detector: Detector, sources: Sequence[FeatureSource]) -> EvaluationReport:
    """Return the metrics of `detector` on the labelled rows of `sources`, excluding its training data."""
    dataset = FeatureDataset(sources)
    dataset.check_compatibility(detector.extraction, detector.stored_columns)
    holdout = HoldoutSet(detector, dataset.rows)
    return holdout.build_report(detector, _score_rows(detector, dataset, holdout.test_mask))


def write_evaluation(
    report: EvaluationReport, detector: Detector, output_directory: str, endpoint: str | None = None
) -> None:
    """Write `metrics.json` and the chart data of the evaluation page to `output_directory`."""
    storage, weights = get_storage(output_directory, endpoint), compute_head_weights(detector)
    storage.write(
        join_uri(output_directory, "metrics.json"),
        f"{json.dumps(report.to_json(), indent=2, allow_nan=False)}\n".encode(),
    )
    charts = {"roc": report.roc, "heads": None if weights is None else weights.tolist()}
    storage.write(join_uri(output_directory, CHARTS_PATH), json.dumps(charts).encode())


def _compute_roc_points(scores: np.ndarray, is_machine: np.ndarray) -> tuple[tuple[float, float], ...]:
    """Return (false-positive rate, highest detection rate) pairs, with rates from 0 to 1 spaced for a log axis."""
    thresholds, machine_scores = np.append(np.sort(scores[~is_machine])[::-1], -np.inf), np.sort(scores[is_machine])
    human_count = len(thresholds) - 1
    log_spaced_counts = np.geomspace(1, human_count, _ROC_POINT_COUNT).round()
    false_positives = np.unique(
        [0, *log_spaced_counts, *(rate * human_count + 1e-9 for rate in FPR_BY_DETECTION_METRIC.values())]
    ).astype(int)
    true_positives = len(machine_scores) - np.searchsorted(machine_scores, thresholds[false_positives], side="right")
    return tuple(
        dict(
            zip((false_positives / human_count).tolist(), (true_positives / len(machine_scores)).tolist(), strict=True)
        ).items()
    )


def _score_rows(detector: Detector, dataset: FeatureDataset, row_mask: np.ndarray) -> np.ndarray:
    """Return float32 [rows] scores, with NaN where `row_mask` is false."""
    scores = np.full(len(row_mask), np.nan, np.float32)
    for row_indices, windows, features in dataset.iter_features(detector.stored_columns, row_mask):
        scores[row_indices] = compute_document_scores(windows, detector.score_stored_values(features))
    return scores


def find_training_overlap(detector: Detector, rows: RowMetadata, clusters: np.ndarray) -> dict[str, np.ndarray]:
    """Return a row mask for each way of overlapping with the training data of `detector`.

    `fitted` and `tuned` mark its training and validation texts, and `linked` marks their whole clusters. `namesake`
    marks clusters that match by group name only, as a whole article matches the passages taken from it.
    """
    keys = rows.compute_keys(detector.min_tokens)
    in_train, in_validation = np.isin(keys, detector.seen.train), np.isin(keys, detector.seen.validation)
    return {
        "fitted": in_train,
        "tuned": in_validation,
        "linked": np.isin(clusters, clusters[in_train | in_validation]),
        "namesake": np.isin(clusters, clusters[np.isin(rows.group_keys, detector.seen.groups)]),
    }


def apply_exclusions(reasons: dict[str, np.ndarray]) -> tuple[np.ndarray, dict[str, int]]:
    """Return the mask of rows that no mask in `reasons` marks, and the counts of the others by first reason."""
    remaining = np.ones_like(next(iter(reasons.values())))
    counts = {}
    for reason, excluded in reasons.items():
        if count := int((remaining & excluded).sum()):
            counts[reason] = count
        remaining &= ~excluded
    return remaining, counts


def describe_exclusions(counts: dict[str, int]) -> str:
    return "; ".join(f"{count:,} because {EXCLUSION_REASONS[reason]}" for reason, count in counts.items())


def check_classes(rows: RowMetadata, min_tokens: int) -> None:
    """Raise `UsageError` unless both classes have a text of at least `min_tokens` tokens."""
    scorable = rows.has_min_tokens(min_tokens)
    if not scorable.any():
        raise UsageError(f"none of the {len(scorable):,} rows has a text of {min_tokens} tokens or more.")
    if not (scorable & rows.labelled).any():
        raise UsageError(
            "no row has a label. Name the column with --label-key, or label whole inputs with --human and --machine."
        )
    for name, other_name, class_mask in (("human", "machine", rows.human), ("machine", "human", rows.machine)):
        if not (scorable & class_mask).any():
            qualifier = f" of {min_tokens} tokens or more" if class_mask.any() else ""
            raise UsageError(
                f"there is only one class: every labelled text{qualifier} is {other_name}. Add texts with --{name}."
            )


class HoldoutSet:
    """The rows on which a detector can be evaluated without leakage, marked by `test_mask`."""

    def __init__(self, detector: Detector, rows: RowMetadata) -> None:
        check_classes(rows, detector.min_tokens)
        self._rows = rows
        self.clusters = rows.compute_clusters(detector.min_tokens)
        scorable = rows.is_scorable(detector.scope)
        input_splits = rows.parse_splits()
        reasons = find_training_overlap(detector, rows, self.clusters) | {
            "other_split": np.isin(input_splits, (Split.TRAIN, Split.VALIDATION))
            & (input_splits[rows.is_example] == Split.TEST).any(),
            "unlabelled": scorable & ~rows.labelled,
        }
        remaining, self._exclusion_counts = apply_exclusions(reasons)
        self.test_mask = remaining & scorable
        self._unscored_mask = remaining & ~scorable
        for name, class_mask in (("human", rows.human), ("machine", rows.machine)):
            if not (self.test_mask & class_mask).any():
                unscored = {"unscored": int(self._unscored_mask.sum())} if self._unscored_mask.any() else {}
                causes = describe_exclusions(self._exclusion_counts | unscored)
                raise UsageError(
                    f"no {name} text remains for evaluation. Rows excluded: {causes}. Pass new {name} texts."
                )

    def build_report(self, detector: Detector, scores: np.ndarray) -> EvaluationReport:
        """Return the evaluation report. `scores` has one entry per row, and only those in `test_mask` are used."""
        rows, test_mask = self._rows, self.test_mask
        machine = rows.machine[test_mask]
        sample = scores[test_mask], machine, self.clusters[test_mask]
        statuses = np.where(
            rows.window_counts > 0, "too_short", np.where(rows.statuses == "ok", "empty", rows.statuses)
        )
        statuses[rows.has_min_tokens(detector.min_tokens)] = "unsupported"
        return EvaluationReport(
            detector=detector.weights_hash,
            overall=compute_metrics(*sample),
            by_generator=compute_slice_metrics(*sample, rows.generators[test_mask], is_shared=~machine),
            by_domain=compute_slice_metrics(*sample, rows.domains[test_mask], is_shared=np.zeros_like(machine)),
            flagged=self._compute_flagged_rates(detector, scores),
            unscored=dict(sorted(Counter(statuses[self._unscored_mask]).items())),
            left_out=self._exclusion_counts,
            notes=self._build_notes(),
            roc=_compute_roc_points(scores[test_mask], machine),
        )

    def _compute_flagged_rates(self, detector: Detector, scores: np.ndarray) -> FlaggedRates | None:
        rows, calibration = self._rows, detector.calibration
        if calibration is None:
            return None
        flagged = compute_flags(calibration.compute_p_values(scores, rows.tokens), DEFAULT_FPR)
        in_calibration = np.isin(self.clusters, self.clusters[np.isin(rows.text_keys, calibration.keys)])
        human, machine = flagged[self.test_mask & rows.human & ~in_calibration], flagged[self.test_mask & rows.machine]
        return FlaggedRates(DEFAULT_FPR, float(human.mean()) if len(human) else None, float(machine.mean()))

    def _build_notes(self) -> tuple[str, ...]:
        if (human_count := int((self.test_mask & self._rows.human).sum())) >= 100:
            return ()
        return (
            f"With {human_count} human texts, the detection rate at 1% false positives allows no false positive, "
            "and is likely to be lower on a larger sample.",
        )
