"""Split texts into windows of words and score their n-grams, with no tokenizer, no encoder and no torch."""

from collections.abc import Generator, Sequence
from itertools import batched

import numpy as np

from tda.encoder.base_extractor import BatchCallback, WindowFeatureExtractor
from tda.encoder.plan import FeaturePlan
from tda.encoder.settings import EncoderIdentity, ExtractionConfig
from tda.encoder.window_steps import TokenBatch, WindowRows
from tda.text.windows import WindowSplitter

WORD_TOKENIZER = EncoderIdentity("words", "words", layers=0, heads=0, width=0)
_BATCH_WINDOWS = 2048


class WordSplitter(WindowSplitter):
    """Split texts into windows whose tokens are the words between spaces. All token ids are 0."""

    def _load_tokenizer(self, tokenizer: None) -> None:
        from tda.text.words import tokenize_word_prefixes  # imports Numba

        self._tokenize_prefixes = tokenize_word_prefixes
        self._cls_token_id = self._sep_token_id = self._pad_token_id = 0


class NgramExtractor(WindowFeatureExtractor):
    """Compute `columns`: the window's length, then one n-gram score for each column of `ngram_weights`."""

    device_name = "cpu"

    def __init__(self, extraction: ExtractionConfig, columns: Sequence[str], ngram_weights: np.ndarray) -> None:
        self.extraction, self.width = extraction, len(columns)
        self.splitter = WordSplitter(None, extraction.windows.tokens, extraction.windows.cleanup)
        self._plan = FeaturePlan(columns, WORD_TOKENIZER, extraction.columns.features, ngram_weights)

    def iter_features(self, tokens: TokenBatch, on_first_pass: BatchCallback | None = None) -> Generator[WindowRows]:
        for batch in batched(range(len(tokens.lengths)), _BATCH_WINDOWS, strict=False):
            indices = np.array(batch)
            values = np.empty((len(indices), self.width), np.float32)
            values[:, self._plan.length.columns] = tokens.lengths[indices, None]
            passages = tokens.passages[batch[0] : batch[-1] + 1]
            values[:, self._plan.ngram.columns] = self._plan.compute_ngram_scores(passages)
            yield WindowRows(indices, values)
