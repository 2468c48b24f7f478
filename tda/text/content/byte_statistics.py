"""Numba kernels that count patterns in the bytes of a batch of texts, for the content type and language rules.

A shape is a text in which `detection` has replaced each byte with its character class. Tables from other modules are
arguments, because Numba's cache would not notice a change to a constant in another file.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numba.cpython.unsafe import numbers

from tda.features.cpu.jit import as_input, as_int, kernel, kernel_helper

_trailing_zeros: Any = numbers.trailing_zeros

_SPACE, _TAB, _CARRIAGE_RETURN, _ZERO, _NINE, _UPPERCASE_A, _UPPERCASE_Z = b" \t\r09AZ"
_LOWERCASE_BIT = 0x20
_MAX_PACKED_WORD_BYTES = 7
_HASH_MULTIPLIER, _HASH_SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)

# The classes of a shape's bytes, as bit flags.
_LEADING_MARK, _WORD_START, _WORD_PART, _TRAILING_MARK, _ISOLATED_MARK = (1 << bit for bit in range(5))
_SHAPE_CLASSES = {
    _LEADING_MARK: b"\"'(*",
    _WORD_START: b"aAuw",
    _WORD_PART: b"aAuw'-",
    _TRAILING_MARK: b',.;:")*',
    _ISOLATED_MARK: b"-,.;:\"'",
}
_SHAPE_FLAGS = np.array(
    [sum(flag for flag, members in _SHAPE_CLASSES.items() if byte in members) for byte in range(256)], np.uint8
)
_MIN_PHRASE_WORDS = 4


class ByteSlices(NamedTuple):
    """Text t is `data[starts[t] : ends[t]]`. `data` is read-only uint8, and the offsets are int64."""

    data: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def from_texts(cls, texts: Sequence[bytes]) -> Self:
        offsets = np.cumsum([0, *map(len, texts)])
        return cls(as_input(np.frombuffer(b"".join(texts), np.uint8), np.uint8), offsets[:-1], offsets[1:])

    def select_texts(self, indices: np.ndarray) -> Self:
        return self._replace(starts=self.starts[indices], ends=self.ends[indices])

    def get_text(self, index: int) -> bytes:
        return self.data[self.starts[index] : self.ends[index]].tobytes()

    def translate(self, table: bytes) -> Self:
        return self._replace(data=np.frombuffer(self.data.tobytes().translate(table), np.uint8))


class SubstringCounter:
    """Count all of `patterns`, which have at most 63 bytes in total, in one pass of the Shift-And algorithm."""

    def __init__(self, patterns: Sequence[bytes]) -> None:
        joined = b"".join(patterns)
        if len(joined) > 63:
            raise ValueError(f"patterns must have at most 63 bytes in total; got {len(joined)}")
        self._patterns = patterns
        self._byte_masks = np.zeros(256, np.int64)
        for bit, byte in enumerate(joined):
            self._byte_masks[byte] |= 1 << bit
        self._bit_offsets = np.cumsum([0, *map(len, patterns)])

    def count_matches(self, texts: ByteSlices) -> dict[bytes, np.ndarray]:
        """Map each pattern to int64 [texts]: `text.count(pattern)`."""
        counts = np.zeros((len(texts.starts), len(self._patterns)), np.int64)
        _count_substrings(*texts, self._byte_masks, self._bit_offsets, counts)
        return dict(zip(self._patterns, counts.T, strict=True))


class WordSet:
    """A small set of lowercase `words`, each of at most 7 bytes."""

    def __init__(self, words: Iterable[bytes]) -> None:
        packed_words = {int.from_bytes(b"\x01" + word) for word in words}
        # The smallest hash table without collisions.
        size = next(
            size for size in itertools.count(1) if len({word % size for word in packed_words}) == len(packed_words)
        )
        self._table = np.zeros(size, np.int64)
        for word in packed_words:
            self._table[word % size] = word

    def has_matches(self, texts: ByteSlices, min_counts: np.ndarray) -> np.ndarray:
        """Return bool [texts]: whether `text.lower().split()` has `min_counts` members or more, not all equal."""
        results = np.empty(len(min_counts), bool)
        _find_words(*texts, self._table, min_counts, results)
        return results


def count_spaces(texts: ByteSlices) -> np.ndarray:
    """Return int64 [texts]: `text.count(b" ")`."""
    counts = np.empty(len(texts.starts), np.int64)
    _count_spaces(*texts, counts)
    return counts


def count_distinct_ngrams(texts: ByteSlices, limits: np.ndarray) -> np.ndarray:
    """Return int64 [texts]: the number of distinct 8-byte n-grams once digits are removed, but at most `limits`."""
    slot_count = 4 << int(limits.max(initial=0)).bit_length()
    counts = np.empty(len(limits), np.int64)
    _count_distinct_ngrams(*texts, limits, np.empty(slot_count, np.uint64), np.full(slot_count, -1), counts)
    return counts


def count_phrase_bytes(shapes: ByteSlices, limits: np.ndarray) -> np.ndarray:
    """Return int64 [texts]: the total length of the phrases, but at most `limits`.

    A phrase is a space and then four or more plain words.
    """
    counts = np.empty(len(limits), np.int64)
    _count_phrases(*shapes, limits, counts)
    return counts


@kernel
def _count_substrings(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    byte_masks: np.ndarray,
    bit_offsets: np.ndarray,
    counts: np.ndarray,
) -> None:
    first_bits = last_bits = 0
    pattern_indices = np.empty(64, np.int64)  # by last bit
    for index in range(counts.shape[1]):
        first_bits |= 1 << bit_offsets[index]
        last_bits |= 1 << (bit_offsets[index + 1] - 1)
        pattern_indices[bit_offsets[index + 1] - 1] = index
    for text_index in range(len(counts)):
        text, state = data[starts[text_index] : ends[text_index]], 0
        for position in range(len(text)):
            state = (state << 1 | first_bits) & byte_masks[text[position]]
            while state & last_bits:
                index = pattern_indices[_trailing_zeros(state & last_bits)]
                counts[text_index, index] += 1
                state &= ~((1 << bit_offsets[index + 1]) - (1 << bit_offsets[index]))  # matches do not overlap


@kernel
def _count_spaces(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, counts: np.ndarray) -> None:
    for index in range(len(counts)):
        text, count = data[starts[index] : ends[index]], 0
        for position in range(len(text)):
            count += text[position] == _SPACE
        counts[index] = count


@kernel_helper
def _has_words(text: np.ndarray, table: np.ndarray, min_count: int) -> bool:
    match_count = first_match = length = 0
    has_distinct_matches, word = False, 1
    for position in range(len(text) + 1):
        byte = as_int(text[position]) if position < len(text) else _SPACE
        if byte != _SPACE and not _TAB <= byte <= _CARRIAGE_RETURN:
            lowercase = byte | _LOWERCASE_BIT if _UPPERCASE_A <= byte <= _UPPERCASE_Z else byte
            word, length = word << 8 | lowercase, length + 1
            continue
        if length <= _MAX_PACKED_WORD_BYTES and table[np.uint64(word) % np.uint64(len(table))] == word:
            first_match = first_match or word
            match_count += 1
            has_distinct_matches |= word != first_match
            if match_count >= min_count and has_distinct_matches:
                return True
        word, length = 1, 0
    return False


@kernel
def _find_words(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    table: np.ndarray,
    min_counts: np.ndarray,
    results: np.ndarray,
) -> None:
    for index in range(len(results)):
        results[index] = _has_words(data[starts[index] : ends[index]], table, min_counts[index])


@kernel
def _count_distinct_ngrams(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    limits: np.ndarray,
    ngrams: np.ndarray,
    text_indices: np.ndarray,
    counts: np.ndarray,
) -> None:
    """`ngrams` is a hash table. A slot is occupied if `text_indices` has the current text's index there."""
    for text_index in range(len(counts)):
        ngram, length, count = np.uint64(0), as_int(0), as_int(0)
        for position in range(starts[text_index], ends[text_index]):
            if count >= limits[text_index]:
                break
            byte = data[np.uint64(position)]
            if _ZERO <= byte <= _NINE:
                continue
            ngram, length = ngram << np.uint64(8) | np.uint64(byte), length + 1
            if length >= 8:
                mixed = (ngram ^ ngram >> _HASH_SHIFT) * _HASH_MULTIPLIER
                slot = as_int(mixed >> _HASH_SHIFT) & (len(ngrams) - 1)
                while text_indices[slot] == text_index and ngrams[slot] != ngram:
                    slot = (slot + 1) & (len(ngrams) - 1)
                count += text_indices[slot] != text_index
                ngrams[slot], text_indices[slot] = ngram, text_index
        counts[text_index] = count


@kernel_helper
def _has_class(shape: np.ndarray, position: int, flag: int) -> bool:
    return position < len(shape) and _SHAPE_FLAGS[shape[np.uint64(position)]] & flag != 0


@kernel_helper
def _skip_class(shape: np.ndarray, position: int, flag: int) -> int:
    while _has_class(shape, position, flag):
        position += 1
    return position


@kernel_helper
def _is_space(shape: np.ndarray, position: int) -> bool:
    return position < len(shape) and shape[np.uint64(position)] == _SPACE


@kernel_helper
def _skip_plain_word(shape: np.ndarray, start: int) -> int:
    """Return the position after a word, its punctuation and its space, or `start` if no plain word starts there."""
    position = _skip_class(shape, start, _LEADING_MARK)
    if not _has_class(shape, position, _WORD_START):
        return start
    position = _skip_class(shape, _skip_class(shape, position, _WORD_PART), _TRAILING_MARK)
    if not _is_space(shape, position):
        return start
    has_isolated_mark = _has_class(shape, position + 1, _ISOLATED_MARK) and _is_space(shape, position + 2)
    return position + (3 if has_isolated_mark else 1)


@kernel_helper
def _count_phrase_bytes(shape: np.ndarray, limit: int) -> int:
    byte_count = start = as_int(0)
    while start < len(shape):
        end, word_count = start + 1, 0
        while _is_space(shape, end - 1):
            word_end = _skip_plain_word(shape, end)
            if word_end == end:
                break
            end, word_count = word_end, word_count + 1
            if word_count >= _MIN_PHRASE_WORDS and byte_count + end - start >= limit:
                return limit
        if word_count >= _MIN_PHRASE_WORDS:
            byte_count += end - start
        start = end
    return byte_count


@kernel
def _count_phrases(
    data: np.ndarray, starts: np.ndarray, ends: np.ndarray, limits: np.ndarray, counts: np.ndarray
) -> None:
    for index in range(len(counts)):
        counts[index] = _count_phrase_bytes(data[starts[index] : ends[index]], limits[index])
