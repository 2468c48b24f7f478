import re
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tda.features.ngrams import hash_ngrams, score_ngrams

BUCKET_COUNT = 1 << 26


def list_ngrams(passage):
    """Return the distinct n-grams of `passage`: the reference implementation."""
    words = re.findall(rb"[a-z0\x80-\xff]+|[^ ]", re.sub(rb"\d", b"0", passage.lower().encode()))
    shapes = [("suffix", word[-2:]) if len(word) > 4 else word for word in words]
    words, shapes = [None] * 3 + words, [None] * 3 + shapes
    ngrams = set()
    for end in range(4, len(words) + 1):
        ngrams |= {("word", words[end - 1]), ("pair", *words[end - 2 : end]), ("skip", words[end - 3], words[end - 1])}
        ngrams |= {("shape", *shapes[end - size : end]) for size in (2, 3, 4)}
    return ngrams


@settings(max_examples=50)
@given(st.lists(st.text("abAB\u00e9 12,.", max_size=30), max_size=4))
def test_hash_ngrams_returns_one_bucket_per_distinct_ngram(passages):
    buckets, offsets = hash_ngrams(passages, BUCKET_COUNT)
    assert np.diff(offsets).tolist() == [len(list_ngrams(passage)) for passage in passages]
    assert len(set(buckets.tolist())) == len(set().union(*map(list_ngrams, passages)))


def test_hash_ngrams_ignores_case_spacing_and_digit_values():
    first, second = (hash_ngrams([text], BUCKET_COUNT)[0] for text in ("Well, it's 1999.", "well , it ' s 2024 ."))
    assert first.tolist() == second.tolist()


def test_score_ngrams_divides_the_sum_by_the_root_of_the_count():
    weights = np.random.default_rng(0).integers(-127, 128, (1024, 3)).astype(np.int8)
    buckets, _ = hash_ngrams(["the old river ran past"], len(weights))
    scores = score_ngrams(["", "the old river ran past"], weights)
    assert scores[0].tolist() == [0, 0, 0]
    assert scores[1] == pytest.approx(weights[buckets].sum(axis=0) / np.sqrt(len(buckets)))


def test_hash_ngrams_returns_the_buckets_that_stored_models_use():
    buckets, offsets = hash_ngrams(["Caf\u00e9s opened, 19!", "I"], 1 << 21)
    assert offsets.tolist() == [0, 30, 36]
    assert zlib.crc32(buckets.astype("<i4").tobytes()) == 2481695824
