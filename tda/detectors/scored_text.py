"""Score one text, and keep the windows and features behind its verdict."""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from tda.detectors.detector import Detector
from tda.detectors.scores import RESULT_FIELDS
from tda.detectors.spans.columns import SPAN_COLUMN_FIELDS
from tda.encoder.base_extractor import WindowFeatureExtractor
from tda.encoder.window_steps import WindowResults, WindowSteps
from tda.text.windows import Windows

MAX_SEARCHED_WINDOWS = 200


@dataclass(frozen=True)
class Verdict:
    """The result columns of a scan's row, and the `fpr` at which `flagged` was set.

    The field names are the keys of `tda score --json`.
    """

    status: str
    reason: str | None
    score: float | None
    p_value: float | None
    flagged: bool | None
    fpr: float
    windows: list[dict[str, float]]
    spans: list[dict[str, float]] | None
    machine_fraction: float | None


@dataclass(frozen=True, eq=False)
class ScoredText:
    """A text with its verdict, and the `reader` that scored it.

    `searched` has the scores of the windows that were searched for spans, which can be more than the verdict's.
    `window_indices` are those of the verdict's windows among the text's, which are more after an early exit.
    """

    text: str
    detector: Detector
    reader: WindowFeatureExtractor
    verdict: Verdict
    searched: WindowResults
    is_fully_searched: bool
    window_indices: np.ndarray

    @property
    def windows(self) -> Windows:
        return self._windows_and_features[0]

    @property
    def features(self) -> np.ndarray:
        """float32 [windows, detector columns]."""
        return self._windows_and_features[1]

    @cached_property
    def _windows_and_features(self) -> tuple[Windows, np.ndarray]:
        indices = self.window_indices
        windows, features = self.reader.extract_features(
            [self.text], self.reader.extraction.windows.max_windows, lambda _: indices
        )
        return windows.select_windows(indices), features[indices]

    @property
    def window_scores(self) -> np.ndarray:
        return np.array([window["score"] for window in self.verdict.windows])


def score_text(
    detector: Detector,
    text: str,
    fpr: float | None = None,
    max_windows: int | None = None,
    encoder: str | None = None,
    precision: str | None = None,
) -> ScoredText:
    """Load the models of `detector` and score `text`. None selects the detector's or the hardware's default.

    The score is that of a scan with `max_windows`. Spans are searched for in at least `MAX_SEARCHED_WINDOWS` windows.
    """
    resolved_fpr, settings = detector.resolve_fpr(fpr), detector.extraction.windows
    settings = settings if max_windows is None else replace(settings, max_windows=max_windows)
    reader = detector.load_reader(settings, encoder or detector.encoder_override, precision)

    def score_windows(steps: WindowSteps[pa.Table]) -> tuple[WindowResults, dict[str, Any]]:
        results = reader.run_steps(replace(steps, build_result=copy), [text])
        return results, steps.build_result(results).select(["status", "reason", *RESULT_FIELDS.names]).to_pylist()[0]

    scan_steps = detector.make_scoring_steps(reader, resolved_fpr)
    searched, row = score_windows(scan_steps)
    assert searched.skipped_mask is not None
    window_indices, searched = np.flatnonzero(~searched.skipped_mask), searched.drop_skipped_windows()
    window_limit = settings.max_windows
    if row["spans"] is not None and window_limit:
        window_limit = max(window_limit, MAX_SEARCHED_WINDOWS)
        if reader.splitter.split_texts([text], window_limit)[0].passages != searched.windows.passages:
            wider_results, wider_row = score_windows(replace(scan_steps, max_windows=window_limit, early_exit=None))
            if wider_row["status"] == "ok":  # the other windows can change the content type
                searched, row = wider_results, row | {name: wider_row[name] for name in SPAN_COLUMN_FIELDS.names}
            else:
                window_limit = len(searched.windows.tokens)
    is_fully_searched = not window_limit or len(searched.windows.tokens) < window_limit
    return ScoredText(
        text, detector, reader, Verdict(**row, fpr=resolved_fpr), searched, is_fully_searched, window_indices
    )
