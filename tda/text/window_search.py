"""Find evenly spaced token windows in cleaned texts, and tokenize only a short slice for each.

Each round tokenizes the next slice of every unfinished text. Numba kernels select the slices and advance the cursors.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from tda.features.cpu.jit import kernel, kernel_helper
from tda.text.prefix_tokenizer import TokenizeFunction
from tda.text.slices import TextSlices

MIN_LATER_WINDOW_TOKENS = 16
MAX_CHARACTERS_PER_TOKEN = 192
MAX_WORD_LENGTH = 48
_TYPICAL_CHARACTERS_PER_TOKEN = 6
_SPACE = ord(" ")
# The state of one text. `min_tokens` applies to its next window. It is finished once `position` reaches `end`.
_CURSOR_FIELDS = ("start", "end", "position", "max_windows", "window_count", "min_tokens", "characters_per_token")
_CURSOR = np.dtype([(name, np.int64) for name in _CURSOR_FIELDS])


class TokenWindows(NamedTuple):
    """For each window: its text, its slice of the code points, and int32 `ids`, of which `counts` are defined."""

    text_indices: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    counts: np.ndarray
    ids: np.ndarray

    @classmethod
    def allocate(cls, window_count: int, token_budget: int) -> Self:
        text_indices, starts, ends, counts = np.empty((4, window_count), np.int64)
        return cls(text_indices, starts, ends, counts, np.empty((window_count, token_budget), np.int32))

    def select_windows(self, indices: np.ndarray) -> Self:
        return type(self)(*(array[indices] for array in self))


def find_windows(
    texts: TextSlices,
    max_windows: np.ndarray,
    is_document_start: np.ndarray,
    tokenize: TokenizeFunction,
    token_budget: int,
) -> TokenWindows:
    """Return up to `max_windows` windows (0 is unlimited) of each of `texts`, ordered by text and position."""
    min_later_tokens = min(MIN_LATER_WINDOW_TOKENS, token_budget)
    cursors = np.zeros(len(texts.starts), _CURSOR)
    cursors["start"], cursors["end"], cursors["position"] = texts.starts, texts.ends, texts.starts
    cursors["max_windows"], cursors["min_tokens"] = max_windows, np.where(is_document_start, 1, min_later_tokens)
    cursors["characters_per_token"] = _TYPICAL_CHARACTERS_PER_TOKEN
    rounds, window_masks = [TokenWindows.allocate(0, token_budget)], [np.empty(0, bool)]
    while len(indices := np.flatnonzero(cursors["position"] < cursors["end"])):
        starts, slice_ends = cursors["position"][indices], np.empty_like(indices)
        is_window = np.empty(len(indices), bool)
        _find_slice_ends(texts.code_points, cursors, indices, token_budget, slice_ends)
        ids, counts, ends = tokenize(TextSlices(texts.code_points, starts, slice_ends), token_budget)
        _advance_cursors(texts.code_points, cursors, indices, slice_ends, counts, ends, token_budget, is_window)
        rounds.append(TokenWindows(indices, starts, ends, counts, ids))
        window_masks.append(is_window)
    prefixes = TokenWindows(*map(np.concatenate, zip(*rounds, strict=True)))
    order = np.argsort(prefixes.text_indices, kind="stable")
    return prefixes.select_windows(order[np.concatenate(window_masks)[order]])


@kernel
def _find_slice_ends(
    code_points: np.ndarray, cursors: np.ndarray, indices: np.ndarray, token_budget: int, slice_ends: np.ndarray
) -> None:
    """End each slice at a space, if one is near its estimated length."""
    for index in range(len(indices)):
        cursor = cursors[indices[index]]
        end = min(cursor["position"] + cursor["characters_per_token"] * token_budget, cursor["end"])
        slice_ends[index] = end
        for position in range(end, min(end + MAX_WORD_LENGTH, cursor["end"])):
            if code_points[position] == _SPACE:
                slice_ends[index] = position
                break


@kernel_helper
def _find_word_start(code_points: np.ndarray, start: int, end: int) -> int:
    """Return the next word start from `start`, or `start` itself in a script without spaces."""
    for position in range(start, min(start + MAX_WORD_LENGTH, end)):
        if code_points[position - 1] == _SPACE and code_points[position] != _SPACE:
            return position
    return start


@kernel_helper
def _find_next_position(code_points: np.ndarray, cursor: Any, prefix_end: int) -> int:
    position = max(prefix_end, cursor["position"] + 1)
    if cursor["max_windows"]:
        length = cursor["end"] - cursor["start"]
        position = max(position, cursor["start"] + cursor["window_count"] * length // cursor["max_windows"])
    return _find_word_start(code_points, position, cursor["end"])


@kernel
def _advance_cursors(
    code_points: np.ndarray,
    cursors: np.ndarray,
    indices: np.ndarray,
    slice_ends: np.ndarray,
    token_counts: np.ndarray,
    prefix_ends: np.ndarray,
    token_budget: int,
    is_window: np.ndarray,
) -> None:
    """Move each cursor past its tokenized prefix, or double its slice length if the slice was too short."""
    for index in range(len(indices)):
        cursor = cursors[indices[index]]
        is_too_short = token_counts[index] < token_budget and slice_ends[index] < cursor["end"]
        if is_too_short and cursor["characters_per_token"] < MAX_CHARACTERS_PER_TOKEN:
            cursor["characters_per_token"] *= 2
            is_window[index] = False
            continue
        is_window[index] = token_counts[index] >= cursor["min_tokens"]
        if is_window[index]:
            cursor["window_count"] += 1
            cursor["min_tokens"] = min(MIN_LATER_WINDOW_TOKENS, token_budget)
        cursor["position"] = _find_next_position(code_points, cursor, prefix_ends[index])
