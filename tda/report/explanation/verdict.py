"""Describe a verdict for the terminal and the explanation page."""

from tda.detectors.scored_text import ScoredText, Verdict
from tda.report.text import format_percent

CAUTION = "A score is no proof about a person."
_MAX_PRINTED_SPANS = 20


def format_signed(score: float) -> str:
    return f"{score:+z.3f}"


def get_headline(verdict: Verdict) -> str:
    if verdict.score is None:
        return "No score"
    if verdict.spans and not verdict.flagged:
        return "Contains machine text"
    return {True: "Flagged as machine text", False: "Not flagged", None: "No verdict"}[verdict.flagged]


def explain_verdict(verdict: Verdict) -> str:
    if verdict.p_value is None:
        return "The detector is not calibrated, so it gives a score and flags nothing. See `tda calibrate`."
    p_value_text, rate = (f"{100 * fraction:.3g}%" for fraction in (verdict.p_value, verdict.fpr))
    return (
        f"Up to {p_value_text} of the calibration's human texts of this length score as high. "
        f"A text is flagged at {rate} or less. "
        + (CAUTION if verdict.flagged or verdict.spans else "Machine text can go unflagged too.")
    )


def describe_spans(scored_text: ScoredText) -> str | None:
    """Return a summary of the spans and of how much text was searched for them, or None if `spans` is null."""
    verdict = scored_text.verdict
    if verdict.spans is None or verdict.machine_fraction is None:
        return None
    count, percent = len(verdict.spans), format_percent(verdict.machine_fraction)
    summary = f"Machine spans: {count:,}, with {percent} of the text." if count else "No machine spans."
    if scored_text.is_fully_searched:
        return summary
    return (
        f"{summary.replace('the text', 'the searched text')} The search covered "
        f"{len(scored_text.searched.windows.tokens):,} evenly spaced windows. Pass --max-windows 0 to search all."
    )


def format_verdict_lines(scored_text: ScoredText) -> list[str]:
    verdict = scored_text.verdict
    if verdict.score is None:
        return [f"{get_headline(verdict)} ({verdict.status}): {verdict.reason}."]
    p_value = "" if verdict.p_value is None else f", p-value {verdict.p_value:.3g}"
    lines = [f"{get_headline(verdict)}: score {format_signed(verdict.score)}{p_value}.", explain_verdict(verdict)]
    lines += filter(None, [describe_spans(scored_text)])
    spans = verdict.spans or []
    lines += [format_range_line(span["start"], span["end"], span["score"]) for span in spans[:_MAX_PRINTED_SPANS]]
    if len(spans) > _MAX_PRINTED_SPANS:
        lines.append(f"and {len(spans) - _MAX_PRINTED_SPANS:,} more, which `tda score --json` lists.")
    return lines


def format_range_line(start: float, end: float, score: float) -> str:
    return f"{format_signed(score):>9}  characters {start:,} to {end:,}"
