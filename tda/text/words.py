"""A tokenizer whose tokens are the words between spaces, as a Numba kernel."""

import numpy as np

from tda.features.cpu.jit import kernel
from tda.text.prefix_tokenizer import TokenPrefixes
from tda.text.slices import TextSlices

_SPACE = ord(" ")


def tokenize_word_prefixes(texts: TextSlices, max_tokens: int) -> TokenPrefixes:
    """Return up to `max_tokens` words from the start of each of the cleaned `texts`. All token ids are 0."""
    counts, ends = np.empty((2, len(texts.starts)), np.int64)
    _count_words(*texts, max_tokens, counts, ends)
    return TokenPrefixes(np.zeros((len(counts), max_tokens), np.int32), counts, ends)


@kernel
def _count_words(
    code_points: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    max_words: int,
    counts: np.ndarray,
    prefix_ends: np.ndarray,
) -> None:
    for index in range(len(counts)):
        count, end, follows_space = 0, ends[index], True
        for position in range(starts[index], ends[index]):
            is_space = code_points[np.uint64(position)] == _SPACE
            count += follows_space > is_space
            if count > max_words:
                count, end = max_words, position
                while code_points[end - 1] == _SPACE:
                    end -= 1
                break
            follows_space = is_space
        counts[index], prefix_ends[index] = count, end
