"""Hashed n-grams of words and punctuation marks.

A change to the hashes changes the scores of every stored n-gram model.
"""

from collections.abc import Sequence

import numpy as np

from tda.features.cpu.jit import as_input, as_int, kernel, kernel_helper

_FEATURES_PER_TOKEN = 6
_FNV_OFFSET, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
_MIX_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HIGH_BITS = np.uint64(32)
_SHORT_WORD_BYTES = 4
_IS_WORD_BYTE = np.array([97 <= byte <= 122 or 48 <= byte <= 57 or byte >= 128 for byte in range(256)])
_HASHED_BYTES = np.array([48 if 48 <= byte <= 57 else byte for byte in range(256)], np.uint8)  # all digits hash alike


def hash_ngrams(passages: Sequence[str], bucket_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return int32 `buckets` and int64 `offsets`: passage p has the distinct `buckets[offsets[p] : offsets[p + 1]]`.

    `bucket_count` is a power of two. A token is a word or one ASCII mark. Spacing and letter case are ignored.
    Each token gives its 1-gram, 2-gram, and 2-gram across one token, and the 2-, 3- and 4-gram of token shapes. The
    shape of a long word is its suffix, so those n-grams describe grammar more than topic.
    """
    encoded = [passage.lower().encode() for passage in passages]
    ends = np.cumsum([0, *map(len, encoded)])
    text = as_input(np.frombuffer(b"".join(encoded), np.uint8), np.uint8)
    hashes = np.empty((np.diff(ends).max(initial=0), _FEATURES_PER_TOKEN), np.uint64)
    buckets, offsets = np.empty(_FEATURES_PER_TOKEN * len(text), np.int32), np.zeros(len(ends), np.int64)
    _hash_passages(text, ends, bucket_count, hashes, np.zeros(-(-bucket_count // 8), np.uint8), buckets, offsets)
    buckets.resize(offsets[-1], refcheck=False)  # releases the unused memory without a copy
    return buckets, offsets


def score_ngrams(passages: Sequence[str], weights: np.ndarray) -> np.ndarray:
    """Return float32 [passages, columns]: the sum of each passage's rows of `weights` over the root of their count.

    `weights` is int8 [buckets, columns].
    """
    buckets, offsets = hash_ngrams(passages, len(weights))
    sums = np.empty((len(passages), weights.shape[1]), np.float32)
    _sum_rows(buckets, offsets, as_input(weights, np.int8), sums)
    return sums / np.sqrt(np.maximum(np.diff(offsets), 1).astype(np.float32))[:, np.newaxis]


@kernel_helper
def _hash_byte(value: np.uint64, byte: int) -> np.uint64:
    return (value ^ np.uint64(_HASHED_BYTES[np.uint8(byte)])) * _FNV_PRIME


@kernel_helper
def _hash_token(text: np.ndarray, start: int, stop: int) -> tuple[np.uint64, np.uint64, int]:
    """Return the hash of the token at `start`, the hash of its shape, and its end."""
    word, end = _hash_byte(_FNV_OFFSET, text[np.uint64(start)]), start + 1
    if _IS_WORD_BYTE[text[np.uint64(start)]]:
        while end < stop and _IS_WORD_BYTE[text[np.uint64(end)]]:
            word, end = _hash_byte(word, text[np.uint64(end)]), end + 1
    # Computed for every token, which is faster than a mispredicted branch.
    suffix = _hash_byte(_hash_byte(_FNV_OFFSET, text[np.uint64(max(end - 2, start))]), text[np.uint64(end - 1)])
    return word, ~suffix if end - start > _SHORT_WORD_BYTES else word, end


@kernel_helper
def _combine_hashes(first: np.uint64, second: np.uint64) -> np.uint64:
    value = first * _MIX_MULTIPLIER + second
    return (value ^ (value >> _HIGH_BITS)) * _MIX_MULTIPLIER


@kernel_helper
def _write_ngram_hashes(text: np.ndarray, hashes: np.ndarray) -> int:
    """Write a row of `hashes` for each token of one passage. Return the token count."""
    word1 = word2 = shape1 = shape2 = shape3 = np.uint64(0)
    position = count = as_int(0)
    while position < len(text):
        if text[np.uint64(position)] == 32:
            position += 1
            continue
        word, shape, position = _hash_token(text, position, len(text))
        shape_pair = _combine_hashes(shape1, shape)
        shape_triple = _combine_hashes(shape2, shape_pair)
        token_hashes = hashes[np.uint64(count)]
        token_hashes[0], token_hashes[1] = word, _combine_hashes(word1, word)
        token_hashes[2], token_hashes[3] = _combine_hashes(word2, word), shape_pair
        token_hashes[4], token_hashes[5] = shape_triple, _combine_hashes(shape3, shape_triple)
        word1, word2, shape1, shape2, shape3 = word, word1, shape, shape1, shape2
        count += 1
    return count


@kernel_helper
def _write_distinct_buckets(hashes: np.ndarray, bucket_count: int, present: np.ndarray, buckets: np.ndarray) -> int:
    """Write the bucket of each of `hashes` once, and return their count. `present` is a bitset, empty between calls."""
    count = 0
    for token in range(len(hashes)):
        for ngram_type in range(_FEATURES_PER_TOKEN):
            value = _combine_hashes(hashes[token, ngram_type], np.uint64(ngram_type))
            bucket = as_int(value >> _HIGH_BITS) & (bucket_count - 1)
            bits = present[np.uint64(bucket >> 3)]
            present[np.uint64(bucket >> 3)] = bits | 1 << (bucket & 7)
            buckets[np.uint64(count)] = bucket
            count += ~bits >> (bucket & 7) & 1
    for index in range(count):
        present[np.uint64(buckets[index] >> 3)] = 0
    return count


@kernel
def _hash_passages(
    text: np.ndarray,
    ends: np.ndarray,
    bucket_count: int,
    hashes: np.ndarray,
    present: np.ndarray,
    buckets: np.ndarray,
    offsets: np.ndarray,
) -> None:
    for passage in range(len(ends) - 1):
        token_count = _write_ngram_hashes(text[ends[passage] : ends[passage + 1]], hashes)
        start = offsets[passage]
        offsets[passage + 1] = start + _write_distinct_buckets(
            hashes[:token_count], bucket_count, present, buckets[start:]
        )


@kernel
def _sum_rows(buckets: np.ndarray, offsets: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    for passage in range(len(sums)):
        passage_buckets = buckets[offsets[passage] : offsets[passage + 1]]
        for column in range(weights.shape[1]):  # the first column's short loop overlaps the cache misses
            total = 0
            for index in range(len(passage_buckets)):
                total += weights[np.uint64(passage_buckets[index]), column]
            sums[passage, column] = total
