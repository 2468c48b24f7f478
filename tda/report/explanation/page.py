"""Explain a text's score as console lines and as an HTML page."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from tda.detectors.attribution import compute_attribution
from tda.detectors.human_ranges import COVERAGE
from tda.detectors.scored_text import ScoredText
from tda.report.explanation.breakdown import FeatureContribution, ScoreBreakdown, ScoreComponent
from tda.report.explanation.text_view import layout_chart, split_segments
from tda.report.explanation.verdict import (
    describe_spans,
    explain_verdict,
    format_range_line,
    format_signed,
    get_headline,
)
from tda.report.explanation.words import WordEffect, compute_word_effects
from tda.report.page import render_page, render_template
from tda.report.text import escape_unprintable

# These limits keep a page within a few megabytes.
_QUOTED_CHARACTERS, _NAME_CHARACTERS = 4000, 300
_MAX_DETAILED_WINDOWS, _MAP_CELLS = 8, 1_600_000
_PRINTED_WINDOWS = 8
_MAX_WORD_WINDOWS, _SHOWN_WORD_COUNT = 60, 8


@dataclass(frozen=True)
class _ScoredWindow:
    number: int
    start: int
    end: int
    tokens: int
    score: float


class Explanation:
    """The explanation of a text that has a score. `notes` are sentences to show with the verdict."""

    def __init__(self, scored_text: ScoredText, name: str, notes: list[str]) -> None:
        self._scored_text, self._name, self._notes = scored_text, escape_unprintable(name[-_NAME_CHARACTERS:]), notes
        windows, scores = scored_text.windows, scored_text.window_scores
        spans = zip(windows.starts.tolist(), windows.ends.tolist(), windows.tokens.tolist(), scores, strict=True)
        self._windows = [_ScoredWindow(number, *span) for number, span in enumerate(spans, 1)]
        attribution = compute_attribution(scored_text.detector, scored_text.features, windows.tokens)
        self._breakdown = attribution and ScoreBreakdown(scored_text, attribution)
        if not attribution:
            method = scored_text.detector.method
            self._notes = [*notes, f"The {method} method has a model of its own, so it gives window scores only."]

    def format_lines(self) -> list[str]:
        shown = self._get_top_windows(_PRINTED_WINDOWS)
        title = "Windows:" if shown == self._windows else f"The {len(shown)} highest of {len(self._windows):,} windows:"
        lines = [*self._notes, "", title]
        lines += [format_range_line(window.start, window.end, window.score) for window in shown]
        if self._breakdown:
            lines += ["", "The score is the sum of:"]
            lines += [
                f"{_format_amount(component.amount):>9}  {component.name}"
                for component in self._breakdown.get_components()
            ]
        return lines

    def render_html(self) -> bytes:
        scored_text, breakdown = self._scored_text, self._breakdown
        window_details = self._build_window_details(breakdown) if breakdown else []
        figures = self._build_figures(breakdown.heads, [window for window, _ in window_details]) if breakdown else None
        body = render_template(
            "explanation.html",
            name=self._name,
            notes=self._notes,
            verdict=scored_text.verdict,
            headline=get_headline(scored_text.verdict),
            verdict_description=explain_verdict(scored_text.verdict).replace("`", ""),
            detector=scored_text.detector,
            character_count=len(scored_text.text),
            scored_character_count=sum(window.end - window.start for window in self._windows),
            span_summary=describe_spans(scored_text),
            chart=layout_chart(scored_text),
            segments=split_segments(scored_text),
            word_lists=self._build_word_lists(),
            steps=_layout_waterfall(breakdown.get_components()) if breakdown else None,
            windows=self._windows,
            window_details=window_details,
            get_excerpt=self._get_excerpt,
            figures=figures,
            coverage=COVERAGE,
            format_signed=format_signed,
            format_amount=_format_amount,
            layout_gauge=_layout_gauge,
        )
        return render_page(
            f"Explanation of {self._name}", body, ["explanation.css"], ["explanation.js"] * bool(window_details)
        )

    def _get_top_windows(self, count: int) -> list[_ScoredWindow]:
        """Return the `count` highest-scoring windows, in text order."""
        return sorted(
            sorted(self._windows, key=lambda scored_window: -scored_window.score)[:count],
            key=lambda scored_window: scored_window.number,
        )

    def _build_word_lists(self) -> dict[str, list[WordEffect]]:
        """Return the words with the largest effects towards `machine` and towards `human`, or {} without n-grams."""
        indices = [window.number - 1 for window in self._get_top_windows(_MAX_WORD_WINDOWS)]
        effects = [effect for effect in compute_word_effects(self._scored_text, indices) if round(effect.amount, 3)]
        word_lists = {
            "machine": [effect for effect in effects[:_SHOWN_WORD_COUNT] if effect.amount > 0],
            "human": [effect for effect in effects[::-1][:_SHOWN_WORD_COUNT] if effect.amount < 0],
        }
        return word_lists if effects else {}

    def _get_excerpt(self, window: _ScoredWindow) -> str:
        end = min(window.end, window.start + _QUOTED_CHARACTERS)
        return self._scored_text.text[window.start : end] + "\u2026" * (end < window.end)

    def _build_window_details(
        self, breakdown: ScoreBreakdown
    ) -> list[tuple[_ScoredWindow, list[tuple[ScoreComponent, list[FeatureContribution], int]]]]:
        cells = max(len(breakdown.heads), 1) * max(scored_window.tokens for scored_window in self._windows) ** 2
        window_details = []
        for window in self._get_top_windows(min(max(_MAP_CELLS // cells, 1), _MAX_DETAILED_WINDOWS)):
            index, components = window.number - 1, []
            for component in breakdown.get_components(index):
                features, others = (
                    breakdown.get_top_features(index, component)
                    if component.columns and not component.pooled
                    else ([], 0)
                )
                components.append((component, features, others))
            window_details.append((window, components))
        return window_details

    def _build_figures(self, components: list[ScoreComponent], windows: list[_ScoredWindow]) -> dict[str, Any] | None:
        reader, heads = self._scored_text.reader, [component.head for component in components if component.head]
        if not heads:
            return None
        # These import torch, which a detector without attention heads does not need.
        from tda.encoder.extractor import EncoderFeatureExtractor
        from tda.report.explanation.head_figure import THRESHOLDS, build_head_figures, decode_tokens

        assert isinstance(reader, EncoderFeatureExtractor)
        _, ids = reader.splitter.split_texts([self._scored_text.text], reader.extraction.windows.max_windows)
        window_figures = {}
        for window in windows:
            token_ids = ids[self._scored_text.window_indices[window.number - 1], : window.tokens]
            figures = zip(components, build_head_figures(reader.encoder, token_ids, heads), strict=True)
            by_name = {component.name: figure for component, figure in figures}
            window_figures[window.number] = {"tokens": decode_tokens(reader.encoder, token_ids), "heads": by_name}
        return {"thresholds": THRESHOLDS, "windows": window_figures}


def _format_amount(thousandths: int) -> str:
    return format_signed(thousandths / 1000)


def _layout_waterfall(components: list[ScoreComponent]) -> dict[str, Any]:
    """Return a waterfall chart's positions in percent. Each component's bar starts where the previous one ends."""
    positions = np.array([0, *accumulate(component.amount for component in components)])
    positions = (1 + 98 * (positions - positions.min()) / max(np.ptp(positions), 1)).round(2).tolist()
    return {
        "zero": positions[0],
        "end": positions[-1],
        "parts": list(zip(components, positions, positions[1:], strict=False)),
    }


def _layout_gauge(feature: FeatureContribution) -> list[float]:
    """Return the positions in percent of the human low, median and high, and of the value, clipped to the gauge."""
    assert feature.human
    low, _, high = feature.human
    spread = high - low or abs(feature.value - low) or 1
    positions = 50 + 40 * (np.array([*feature.human, feature.value]) - (low + high) / 2) / spread
    return positions.clip(3, 97).round(2).tolist()
