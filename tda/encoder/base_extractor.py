"""The base class of extractors, which compute the columns of token windows. Imports no torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np

from tda.encoder.packed_batch import PackedWindowBatch
from tda.encoder.plan import FeaturePlan
from tda.encoder.settings import ExtractionConfig
from tda.encoder.window_steps import PreparedTexts, TokenBatch, WindowResults, WindowRows, WindowSteps
from tda.text.windows import Windows, WindowSplitter

BatchCallback = Callable[[np.ndarray], None]  # receives window indices


class WindowFeatureExtractor(ABC):
    """Compute `width` columns per window. Only an extractor with a `plan` can offload work to CPU workers."""

    extraction: ExtractionConfig
    splitter: WindowSplitter
    width: int
    device_name: str
    plan: FeaturePlan | None = None

    @abstractmethod
    def iter_features(self, tokens: TokenBatch, on_first_pass: BatchCallback | None = None) -> Generator[WindowRows]:
        """Yield the float32 [windows, width] features of `tokens` in batches, in any order, computed in this process.

        `on_first_pass` receives the indices of the windows that a `PassageModel` has read, once for each model.
        """

    def iter_packed_batches(
        self, tokens: TokenBatch, on_first_pass: BatchCallback | None = None
    ) -> Generator[PackedWindowBatch]:
        """Run only the models, and yield their output for `WindowSteps.finish_batch`. Requires a `plan`."""
        raise NotImplementedError

    def make_steps[Result](
        self, build_result: Callable[[WindowResults], Result], max_windows: int | None = None
    ) -> WindowSteps[Result]:
        """Return steps that pass all features of all windows to `build_result`. `max_windows` has a stored default."""
        max_windows = self.extraction.windows.max_windows if max_windows is None else max_windows
        return WindowSteps(self.splitter, self.width, self.plan, max_windows, build_result)

    def run_steps[Result](
        self,
        steps: WindowSteps[Result],
        texts: Sequence[str],
        on_progress: Callable[[float], None] | None = None,
    ) -> Result:
        """Prepare, encode and finish `texts`. `on_progress` receives the completed fraction."""
        prepared = steps.prepare_texts(texts)
        with closing(self._iter_summaries(steps, prepared, on_progress)) as rows:
            return steps.finish_texts(prepared, rows)

    def _iter_summaries(
        self, steps: WindowSteps[Any], prepared: PreparedTexts, on_progress: Callable[[float], None] | None
    ) -> Generator[WindowRows]:
        """Yield the rows of all windows, or with an early exit those that it does not skip."""
        tokens, pass_count = prepared.tokens, 1 + (self.plan.passage_model_count if self.plan else 0)
        completed_tokens, total_tokens = 0, int(tokens.lengths.sum()) * pass_count

        def report_progress(indices: np.ndarray) -> None:
            nonlocal completed_tokens
            completed_tokens += int(tokens.lengths[indices].sum())
            if on_progress and len(indices):
                on_progress(completed_tokens / total_tokens)

        def iter_rows(mask: np.ndarray) -> Generator[WindowRows]:
            indices = np.flatnonzero(mask)
            selected = tokens if mask.all() else tokens.select_windows(indices)
            with closing(self.iter_features(selected, lambda part: report_progress(indices[part]))) as batches:
                for rows in map(steps.summarize_rows, batches):
                    report_progress(indices[rows.indices])
                    yield rows._replace(indices=indices[rows.indices])

        if not steps.early_exit:
            yield from iter_rows(np.ones(len(tokens.ids), bool))
            return
        assert tokens.ngram_scores is not None
        probe_indices, scores = prepared.probe_indices, np.zeros(len(tokens.ids), np.float32)
        is_deferred = steps.early_exit.find_deferred_windows(probe_indices, tokens.ngram_scores)
        with closing(iter_rows(~is_deferred)) as batches:
            for rows in batches:
                scores[rows.indices] = rows.values.ravel()
                yield rows
        is_skipped = steps.early_exit.find_skipped_windows(probe_indices, is_deferred, scores)
        report_progress(np.tile(np.flatnonzero(is_skipped), pass_count))
        yield from iter_rows(is_deferred & ~is_skipped)

    def extract_features(
        self, texts: Sequence[str], max_windows: int, select_windows: Callable[[Windows], np.ndarray] | None = None
    ) -> tuple[Windows, np.ndarray]:
        """Return the windows of `texts` and their float32 [windows, width] features.

        `select_windows` returns the indices of the windows to compute; the others get zeros.
        """
        steps = self.make_steps(attrgetter("windows", "values"), max_windows)
        if select_windows:
            steps = replace(steps, select_windows=lambda _texts, windows: select_windows(windows))
        return self.run_steps(steps, texts)
