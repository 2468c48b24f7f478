"""Compare the respondents' verdicts with a detector's, on the same texts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tda.detectors.detector import Detector
from tda.evaluation.metrics import ClassificationMetrics, IntervalEstimate
from tda.report.plots import plot_confusion_matrices
from tda.report.tables import Table
from tda.studies.results import StudyResult, format_percent_interval
from tda.studies.survey.answers import SurveyResponses
from tda.studies.survey.panel import METRIC_WEIGHTS, compute_panel_metrics
from tda.studies.survey.questionnaire import MACHINE, UNSURE, Questionnaire, SurveyText
from tda.studies.survey.sampling import is_training_text

STUDY_NAME = "survey"

_RATER_TITLES = {
    "respondents": "Respondents",
    "respondents_without_unsure": "Respondents, without the 3s",
    "respondents_on_scored_texts": "Respondents, on the detector's texts",
    "detector": "Detector",
}


def score_survey(questionnaire: Questionnaire, responses: SurveyResponses, detector: Detector | None) -> StudyResult:
    """Return the metrics of `responses` and, if there is one, of `detector`, overall and by question."""
    texts, verdicts = questionnaire.texts, responses.verdicts
    is_machine = np.array([text.machine for text in texts])
    sizes = [len(question.texts) for question in questionnaire.questions]
    question_indices = np.repeat(np.arange(len(sizes)), sizes)
    scores, reasons = _score_texts(detector, texts) if detector else (np.full(len(texts), np.nan), [None] * len(texts))
    predictions, is_sure, is_scored = verdicts == MACHINE, verdicts != UNSURE, ~np.isnan(scores)

    panels = {"respondents": (predictions, np.ones_like(is_scored))}
    if not is_sure.all():
        panels["respondents_without_unsure"] = predictions, is_sure
    if is_scored.any():
        if not is_scored.all():
            panels["respondents_on_scored_texts"] = predictions, is_scored
        panels["detector"] = scores[None] > 0, is_scored
    metrics = {name: compute_panel_metrics(*panel, is_machine, question_indices) for name, panel in panels.items()}

    text_results = [
        {
            "id": text.id,
            "label": "machine" if text.machine else "human",
            "generator": text.generator,
            "share_said_machine": float(predictions[:, index].mean()),
            "score": float(scores[index]) if is_scored[index] else None,
            "unscored_because": reasons[index],
        }
        for index, text in enumerate(texts)
    ]
    questions = [
        {
            "number": question_index + 1,
            "share_right": float((predictions == is_machine)[:, text_indices].all(axis=1).mean()),
            "unsure": int((~is_sure[:, text_indices]).sum()),
            "detector_right": bool(((scores > 0) == is_machine)[text_indices].all())
            if is_scored[text_indices].all()
            else None,
            "texts": [text_results[index] for index in text_indices],
        }
        for question_index, text_indices in enumerate(np.split(np.arange(len(texts)), np.cumsum(sizes)[:-1]))
    ]
    skipped_files = responses.rejected | responses.duplicates
    results = {
        "questionnaire": questionnaire.name,
        "respondents": len(verdicts),
        "detector": detector and {"method": detector.method, "weights": detector.weights_hash},
        "metrics": {name: panel_metrics.to_json() for name, panel_metrics in metrics.items()},
        "questions": questions,
        "files_left_out": skipped_files,
    }
    unscored = [
        (str(question_index + 1), text.id, reason)
        for question_index, text, reason in zip(question_indices, texts, reasons, strict=True)
        if reason
    ]
    tables = [
        _build_metrics_table(metrics, len(verdicts), len(texts)),
        _build_question_table(questions, "detector" in metrics),
        Table("Texts excluded from the detector's metrics", ("question", "id", "reason"), unscored),
        Table("Skipped files", ("file", "reason"), list(skipped_files.items())),
    ]
    plotted = {
        _RATER_TITLES[name]: panel_metrics.confusion
        for name, panel_metrics in metrics.items()
        if name != "respondents_without_unsure"
    }
    return StudyResult(STUDY_NAME, results, [table for table in tables if table.rows], plot_confusion_matrices(plotted))


def _score_texts(detector: Detector, texts: Sequence[SurveyText]) -> tuple[np.ndarray, list[str | None]]:
    """Return each text's score, or NaN and a reason. All windows count, because respondents read the whole text."""
    table = detector.score([text.shown for text in texts], max_windows=0)
    scores, reasons = np.array(table["score"].to_pylist(), np.float64), table["reason"].to_pylist()
    for index, text in enumerate(texts):
        if is_training_text(text.hashes, detector.seen).any():
            scores[index], reasons[index] = np.nan, "the detector learnt from this text, or from another of its group"
    return scores, reasons


def _build_metrics_table(metrics: dict[str, ClassificationMetrics], respondent_count: int, text_count: int) -> Table:
    rows = [
        (
            _RATER_TITLES[name],
            f"{panel_metrics.human + panel_metrics.machine:,}",
            *map(_format_estimate, panel_metrics.estimates.values()),
        )
        for name, panel_metrics in metrics.items()
    ]
    note = (
        f"Respondents: {respondent_count:,}. Texts: {text_count:,}. In percent, with 95% intervals over "
        "both respondents and "
        "questions. Generated is the positive class, and an answer on a pair is a verdict on each of its texts. On the "
        "scale, 4 and 5 say generated; 1, 2 and 3 (unsure) do not. A detector is scored at the 0.5 boundary."
    )
    return Table("Detection of generated text", ("rater", "verdicts", *METRIC_WEIGHTS), rows, note)


def _format_estimate(estimate: IntervalEstimate | None) -> str:
    return format_percent_interval(estimate.value, estimate.low, estimate.high) if estimate else "none"


def _build_question_table(questions: Sequence[dict[str, Any]], with_detector: bool) -> Table:
    header = ["question", "texts", "respondents right, %", "unsure", *["detector"] * with_detector]
    rows = [
        (
            str(question["number"]),
            ", ".join(text["label"] for text in question["texts"]),
            f"{100 * question['share_right']:.1f}",
            str(question["unsure"]),
            {True: "right", False: "wrong", None: "not scored"}[question["detector_right"]],
        )[: len(header)]
        for question in questions
    ]
    return Table("By question", header, rows, "A pair is right when both of its texts are. A 3 is right on human text.")
