"""The steps before and after the encoder. They import no torch, and can be pickled to run in other processes.

    prepared = steps.prepare_texts(texts)                     # clean, check, tokenise, score n-grams
    batches = extractor.iter_packed_batches(prepared.tokens)  # encode
    rows = map(steps.finish_batch, batches)                   # topology and window scores, in any order
    result = steps.finish_texts(prepared, rows)               # the result of each text

`WindowFeatureExtractor.run_steps` runs them all.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tda.encoder.early_exit import EarlyExit, find_probe_indices
from tda.encoder.packed_batch import PackedWindowBatch
from tda.encoder.plan import FeaturePlan
from tda.text.windows import Windows, WindowSplitter

SummarizeFunction = Callable[[np.ndarray], np.ndarray]


class TokenBatch(NamedTuple):
    """For each window: int32 token ids padded on the right, the token count, and the cleaned text.

    `ngram_scores` is the result of `FeaturePlan.compute_ngram_scores`.
    """

    ids: np.ndarray
    lengths: np.ndarray
    passages: Sequence[str] = ()
    ngram_scores: np.ndarray | None = None

    def select_windows(self, indices: np.ndarray) -> TokenBatch:
        passages = [self.passages[index] for index in indices.tolist()] if len(self.passages) else []
        ngram_scores = None if self.ngram_scores is None else self.ngram_scores[indices]
        return TokenBatch(self.ids[indices], self.lengths[indices], passages, ngram_scores)


class WindowRows(NamedTuple):
    """The results of the windows at `indices` of a `TokenBatch`.

    `token_scores` is float32 with the shape of their ids, undefined at padding, or None without a token head.
    """

    indices: np.ndarray
    values: np.ndarray
    token_scores: np.ndarray | None = None


@dataclass(frozen=True)
class PreparedTexts:
    """The `windows` of some texts. `tokens` has those at `selected_indices`, and is all that the encoder needs."""

    windows: Windows
    selected_indices: np.ndarray
    tokens: TokenBatch
    texts: Sequence[str] = ()

    @property
    def probe_indices(self) -> np.ndarray:
        """For each window of `tokens`, the index in `tokens` of its document's probe window."""
        return np.searchsorted(self.selected_indices, find_probe_indices(self.windows)[self.selected_indices])


@dataclass(frozen=True)
class WindowResults:
    """The `values` and `token_scores` of all `windows`, as in `WindowRows`. Unselected windows have zeros.

    The windows in `skipped_mask` were skipped by an early exit, and have the value of their document's probe window.
    """

    windows: Windows
    values: np.ndarray
    token_scores: np.ndarray | None = None
    texts: Sequence[str] = ()
    skipped_mask: np.ndarray | None = None

    def drop_skipped_windows(self) -> WindowResults:
        """Return the results of the windows that were read."""
        if self.skipped_mask is None or not self.skipped_mask.any():
            return self
        indices = np.flatnonzero(~self.skipped_mask)
        token_scores = None if self.token_scores is None else self.token_scores[indices]
        return WindowResults(self.windows.select_windows(indices), self.values[indices], token_scores, self.texts)


@dataclass(frozen=True)
class WindowSteps[Result]:
    """Converts texts to the input of an extractor with this `splitter`, `width` and `plan`, and its output to a result.

    `select_windows` returns the indices of the windows to compute; None selects all. `summarize` reduces float32
    [windows, width] features row by row. `build_result` receives the original texts only if `keeps_texts` is set.
    `early_exit` requires that `summarize` gives each window's score, and that whole documents are selected.
    """

    splitter: WindowSplitter
    width: int
    plan: FeaturePlan | None
    max_windows: int
    build_result: Callable[[WindowResults], Result]
    select_windows: Callable[[Sequence[str], Windows], np.ndarray] | None = None
    summarize: SummarizeFunction = np.asarray
    keeps_texts: bool = False
    early_exit: EarlyExit | None = None

    def prepare_texts(self, texts: Sequence[str]) -> PreparedTexts:
        """Clean `texts`, split them into windows, select the windows to encode, and score their n-grams."""
        windows, ids = self.splitter.split_texts(texts, self.max_windows)
        indices = self.select_windows(texts, windows) if self.select_windows else np.arange(len(ids))
        tokens = TokenBatch(ids, windows.tokens, windows.passages).select_windows(indices)
        if self.plan:
            tokens = tokens._replace(ngram_scores=self.plan.compute_ngram_scores(tokens.passages))
        return PreparedTexts(windows, indices, tokens, texts if self.keeps_texts else ())

    def finish_batch(self, batch: PackedWindowBatch) -> WindowRows:
        """Compute the topological features of `batch`, and summarize all its features."""
        assert self.plan
        return self.summarize_rows(compute_packed_rows(batch, self.plan))

    def summarize_rows(self, rows: WindowRows) -> WindowRows:
        return rows._replace(values=self.summarize(rows.values))

    def finish_texts(self, prepared: PreparedTexts, summarized_rows: Iterable[WindowRows]) -> Result:
        """Put `summarized_rows` in window order, and build the result. A selected window without a row was skipped."""
        window_count = len(prepared.windows.tokens)
        shape = self.summarize(np.empty((0, self.width), np.float32)).shape[1:]
        values, token_scores = np.zeros((window_count, *shape), np.float32), None
        if self.plan and self.plan.token_head:
            token_scores = np.zeros((window_count, prepared.tokens.ids.shape[1]), np.float32)
        skipped_mask = np.zeros(window_count, bool)
        skipped_mask[prepared.selected_indices] = True
        for rows in summarized_rows:
            indices = prepared.selected_indices[rows.indices]
            values[indices], skipped_mask[indices] = rows.values, False
            if token_scores is not None:
                token_scores[indices] = rows.token_scores
        if skipped_mask.any():
            values[skipped_mask] = values[find_probe_indices(prepared.windows)[skipped_mask]]
        return self.build_result(WindowResults(prepared.windows, values, token_scores, prepared.texts, skipped_mask))


def compute_packed_rows(batch: PackedWindowBatch, plan: FeaturePlan) -> WindowRows:
    """Return all columns of `plan` for the windows of `batch`."""
    return WindowRows(batch.window_indices, batch.compute_features(plan), batch.token_scores)
