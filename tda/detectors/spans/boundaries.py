"""Convert token ranges to character ranges of the original text, at sentence boundaries."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tda.text.cleanup import LAST_VERSION_WITH_CODE, CleanText
from tda.text.sentences import iter_sentence_spans
from tda.text.windows import Windows, WindowSplitter

_SEARCH_CHARACTERS = 400
# Consecutive windows can have whitespace, markup or the end of a word between them.
_MAX_GAP_CHARACTERS = 64
_MAX_TAIL_CHARACTERS = 128  # the end of a text gets no window if it has only a few tokens
_PARAGRAPH_BREAK = re.compile(r"(?<=\S)[^\S\n]*+\n[^\S\n]*+\n\s*+(?=\S)")

type CharacterRange = tuple[int, int]


class SentenceBoundary(NamedTuple):
    previous_end: int
    next_start: int


class DocumentLocator:
    """Locates the tokens of the document at `document_index` of `windows` in its original `text`."""

    def __init__(self, text: str, windows: Windows, document_index: int, splitter: WindowSplitter) -> None:
        window_slice = slice(*windows.offsets[document_index : document_index + 2])
        self._text, self._splitter, self._passages = text, splitter, windows.passages[window_slice]
        self._starts, self._ends = windows.starts[window_slice].tolist(), windows.ends[window_slice].tolist()
        if len(text) - self._ends[-1] <= _MAX_TAIL_CHARACTERS:
            self._ends[-1] = len(text)
        self._token_offsets = np.cumsum([0, *(windows.tokens[window_slice] - 2)])
        self._boundaries: dict[int, SentenceBoundary] = {}

    @property
    def token_count(self) -> int:
        return int(self._token_offsets[-1])

    def locate_tokens(self, start: int, end: int) -> list[CharacterRange]:
        """Return the sentences that correspond to the tokens `start:end`, as one range for each run of windows."""
        ranges: list[CharacterRange] = []
        for first, last in self._iter_window_runs(start, end):
            range_start, range_end = self._get_boundary(first).next_start, self._get_boundary(last).previous_end
            if range_start >= range_end:  # the tokens are a small part of one sentence
                range_start, range_end = first, last
            if ranges and range_start - ranges[-1][1] <= _MAX_GAP_CHARACTERS:
                range_start, previous_end = ranges.pop()
                range_end = max(range_end, previous_end)
            ranges.append((range_start, range_end))
        return ranges

    def _iter_window_runs(self, start: int, end: int) -> Iterator[CharacterRange]:
        """Yield the characters of the tokens `start:end`, split wherever unscored text separates two windows."""
        first, last = (np.searchsorted(self._token_offsets, [start, end - 1], side="right") - 1).tolist()
        run_start = self._get_character_offset(first, start)
        for index in range(first, last):
            if self._starts[index + 1] - self._ends[index] > _MAX_GAP_CHARACTERS:
                yield run_start, self._ends[index]
                run_start = self._starts[index + 1]
        yield run_start, self._get_character_offset(last, end)

    def _get_character_offset(self, window_index: int, token_offset: int) -> int:
        start, end = self._starts[window_index], self._ends[window_index]
        if token_offset == self._token_offsets[window_index + 1]:
            return end
        token_count = int(token_offset - self._token_offsets[window_index])
        if not token_count:
            return start
        passage = self._passages[window_index]
        return start + self._splitter.find_window_prefix_end(self._text[start:end], passage, token_count)

    def _get_boundary(self, offset: int) -> SentenceBoundary:
        if offset not in self._boundaries:
            self._boundaries[offset] = find_nearest_boundary(self._text, offset)
        return self._boundaries[offset]


def find_nearest_boundary(text: str, offset: int) -> SentenceBoundary:
    """Return the sentence or paragraph boundary of `text` that is nearest to `offset`, or `offset` if none is near."""
    start, end = max(offset - _SEARCH_CHARACTERS, 0), min(offset + _SEARCH_CHARACTERS, len(text))
    excerpt = text[start:end]
    cleaned = CleanText(excerpt, LAST_VERSION_WITH_CODE)  # older detectors score code, so it needs boundaries too
    sentences = [cleaned.get_original_span(*span) for span in iter_sentence_spans(cleaned.text)]
    boundaries = [(previous[1], following[0]) for previous, following in pairwise(sentences)]
    boundaries += (match.span() for match in _PARAGRAPH_BREAK.finditer(excerpt))
    if sentences and start == 0:
        boundaries.append((sentences[0][0],) * 2)
    if sentences and end == len(text):
        boundaries.append((sentences[-1][1],) * 2)
    position = offset - start
    previous_end, next_start = min(
        boundaries, key=lambda pair: max(pair[0] - position, position - pair[1], 0), default=(position, position)
    )
    return SentenceBoundary(start + previous_end, start + next_start)
