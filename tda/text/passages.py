"""Split documents into windows of five sentences, separated by [SEP]."""

from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from tda.text.sentences import PASSAGE_SENTENCES, iter_sentence_spans
from tda.text.slices import TextSlices
from tda.text.windows import WindowSplitter

if TYPE_CHECKING:
    from tda.text.window_search import TokenWindows


class PassageSplitter(WindowSplitter):
    """Split texts into passages of sentences. A passage that exceeds the window length is truncated."""

    def _find_windows(self, texts: TextSlices, max_windows: np.ndarray, is_document_start: np.ndarray) -> TokenWindows:
        from tda.text.window_search import MIN_LATER_WINDOW_TOKENS, TokenWindows

        token_budget, passages = self._window_tokens - 2, []
        min_later_tokens = min(MIN_LATER_WINDOW_TOKENS, token_budget)
        for text_index, text in enumerate(texts.to_texts()):
            min_tokens, offset = 1 if is_document_start[text_index] else min_later_tokens, texts.starts[text_index]
            for spans in _select_passages(text, max_windows[text_index], is_document_start[text_index]):
                ids, end = self._tokenize_passage(text, spans, token_budget)
                if len(ids) >= min_tokens:
                    passages.append((text_index, offset + spans[0][0], offset + end, ids))
                    min_tokens = min_later_tokens
        windows = TokenWindows.allocate(len(passages), token_budget)
        for index, (text_index, start, end, ids) in enumerate(passages):
            windows.text_indices[index], windows.starts[index], windows.ends[index] = text_index, start, end
            windows.counts[index], windows.ids[index, : len(ids)] = len(ids), ids
        return windows

    def _tokenize_passage(self, text: str, spans: list[tuple[int, int]], token_budget: int) -> tuple[list[int], int]:
        """Return the token ids that fit, and the offset after the last."""
        ids: list[int] = []
        end = spans[0][0]
        for sentence_start, sentence_end in spans:
            separator = [self._sep_token_id] if ids else []
            encoding = self._backend.encode(text[sentence_start:sentence_end], add_special_tokens=False)
            if sentence_ids := encoding.ids[: max(token_budget - len(ids) - len(separator), 0)]:
                ids += separator + sentence_ids
                end = sentence_start + encoding.token_to_chars(len(sentence_ids) - 1)[1]
        return ids, end


def _select_passages(text: str, max_windows: int, is_document_start: bool) -> list[list[tuple[int, int]]]:
    """Return the sentence spans of evenly spaced passages in `text`.

    A text that is not the start of its document starts inside a sentence, which is skipped.
    """
    spans, passages = iter_sentence_spans(text), []
    if not is_document_start:
        next(spans, None)
    while passage_spans := list(islice(spans, PASSAGE_SENTENCES)):
        passages.append(passage_spans)
        if max_windows == 1:
            break
    count = min(max_windows or len(passages), len(passages))
    return [passages[index * len(passages) // count] for index in range(count)]
