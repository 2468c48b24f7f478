"""Print the results of training, evaluation and calibration as terminal tables."""

import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.table import Table

from tda.cli.console import write_stdout
from tda.detectors.assessment import EXCLUSION_REASONS, EvaluationReport
from tda.detectors.calibration import DEFAULT_FPR
from tda.detectors.training import CalibrationReport, TrainResult
from tda.evaluation.metrics import ClassificationMetrics, IntervalEstimate
from tda.report.text import escape_unprintable

_METRIC_TITLES = {
    "accuracy": "Accuracy",
    "auroc": "AUROC",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "mcc": "MCC",
    "false_positive_rate": "False-positive rate",
    "detection_at_1pct_fpr": "Detection at 1% false positives",
    "detection_at_5pct_fpr": "Detection at 5% false positives",
}
_DETECTION_COLUMNS = {"detection_at_1pct_fpr": "At 1%", "detection_at_5pct_fpr": "At 5%"}
_GENERATOR_COLUMNS = {"recall": "Recall", "auroc": "AUROC", **_DETECTION_COLUMNS}
_DOMAIN_COLUMNS = {"accuracy": "Accuracy", "auroc": "AUROC", **_DETECTION_COLUMNS}
_NAME_WIDTH = 28


def print_training(result: TrainResult) -> None:
    with _open_console() as console:
        _print_fit_summary(console, result)
        _print_metrics(console, result.report)


def _print_fit_summary(console: Console, result: TrainResult) -> None:
    detector, best_setting = result.detector, result.best_cell
    splits = _make_table("Split", "Human", "Machine")
    for name, size in result.sizes.items():
        splits.add_row(name, f"{size.human:,}", f"{size.machine:,}")
    console.print(splits, "")
    if best_setting:
        console.print(
            f"Fitted {len(result.grid)} settings on {len(detector.columns):,} features. "
            f"Best setting on validation: {best_setting}."
        )
    elif result.experts:
        console.print(f"Selected {len(detector.columns):,} features.")
    for expert_number, generators in enumerate(result.experts, 1):
        names = "; ".join(name or "texts with no generator" for name in generators)
        console.print(escape_unprintable(f"Expert {expert_number}: {textwrap.shorten(names, 300)}"))
    if calibration := detector.calibration:
        console.print(
            f"Calibrated on {calibration.text_count:,} human texts of the test split. The lowest "
            "false-positive rate that "
            f"they support is {calibration.recommended_min_fpr:g}; the default is {DEFAULT_FPR:g}."
        )
    _print_notes(console, result.notes)
    console.print()


def print_report(report: EvaluationReport) -> None:
    with _open_console() as console:
        _print_metrics(console, report)
        _print_exclusions(console, report.left_out)


def print_calibration(report: CalibrationReport) -> None:
    calibration = report.detector.calibration
    assert calibration
    with _open_console() as console:
        console.print(
            f"Calibrated on {calibration.text_count:,} human texts, which support false-positive rates down to "
            f"{calibration.recommended_min_fpr:g}."
        )
        _print_exclusions(console, report.left_out)


def _print_exclusions(console: Console, excluded_counts: dict[str, int]) -> None:
    for reason, count in excluded_counts.items():
        console.print(f"Excluded: {count:,}, because {EXCLUSION_REASONS[reason]}.")


def _print_metrics(console: Console, report: EvaluationReport) -> None:
    overall, counts = report.overall, report.overall.confusion
    table = _make_table(f"Test on {overall.human + overall.machine:,} texts", "Value", "95% interval")
    for name, title in _METRIC_TITLES.items():
        estimate = overall.estimates[name]
        table.add_row(
            title, _format_estimate(estimate), f"{estimate.low:.3f} to {estimate.high:.3f}" if estimate else ""
        )
    confusion = _make_table("Label", "Predicted human", "Predicted machine")
    confusion.add_row("human", f"{counts.true_negatives:,}", f"{counts.false_positives:,}")
    confusion.add_row("machine", f"{counts.false_negatives:,}", f"{counts.true_positives:,}")
    console.print(table, "", confusion, "")
    for title, slices, columns in (
        ("Generator", report.by_generator, _GENERATOR_COLUMNS),
        ("Domain", report.by_domain, _DOMAIN_COLUMNS),
    ):
        if slices:
            console.print(_build_slice_table(title, slices, columns), "")
    console.print(
        "Accuracy, precision, recall, F1, MCC, false-positive rate and the confusion matrix use a score threshold "
        "of 0, not the threshold for flagging."
    )
    if flagged := report.flagged:
        human = "" if flagged.human is None else f" and {flagged.human:.1%} of human texts"
        console.print(f"Flagged at --fpr {flagged.fpr:g}: {flagged.machine:.1%} of machine texts{human}.")
    if report.unscored:
        console.print(f"Unscored: {', '.join(f'{count:,} {status}' for status, count in report.unscored.items())}.")
    _print_notes(console, report.notes)


def _build_slice_table(title: str, slices: dict[str, ClassificationMetrics], columns: dict[str, str]) -> Table:
    table = _make_table(title, "Human", "Machine", *columns.values())
    table.columns[0].max_width = _NAME_WIDTH
    for name, metrics in slices.items():
        values = (_format_estimate(metrics.estimates[column]) for column in columns)
        table.add_row(escape_unprintable(name), f"{metrics.human:,}", f"{metrics.machine:,}", *values)
    return table


def _print_notes(console: Console, notes: Iterable[str]) -> None:
    for note in notes:
        console.print(f"Note: {note}")


@contextmanager
def _open_console() -> Iterator[Console]:
    console = Console(markup=False, emoji=False, highlight=False)
    with console.capture() as captured:
        yield console
    write_stdout(captured.get())


def _make_table(label_title: str, *value_titles: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(label_title, overflow="fold")
    for title in value_titles:
        table.add_column(title, justify="right", no_wrap=True)
    return table


def _format_estimate(estimate: IntervalEstimate | None) -> str:
    return f"{estimate.value:.3f}" if estimate else "-"
