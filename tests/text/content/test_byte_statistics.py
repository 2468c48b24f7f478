import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tda.text.content.byte_statistics import (
    ByteSlices,
    SubstringCounter,
    WordSet,
    count_distinct_ngrams,
    count_phrase_bytes,
    count_spaces,
)

PHRASE = re.compile(rb""" (?:["'(*]*+[aAuw][aAuw'-]*+[,.;:")*]*+ (?:[-,.;:"'] )?){4,}+""")
PATTERNS = (b"a", b"::", b"a:a", b"a: a", b":a", b"\xff\x00")
WORDS = (b"the", b"of", b"because")


def make_batches(*fragments, min_size=0):
    return st.lists(st.lists(st.sampled_from(fragments), min_size=min_size, max_size=60).map(b"".join), max_size=3)


def count_matches(patterns, texts):
    counts = SubstringCounter(patterns).count_matches(ByteSlices.from_texts(texts))
    return {pattern: values.tolist() for pattern, values in counts.items()}


@given(make_batches(*PATTERNS, b":", b" "))
def test_substring_counts_match_bytes_count(texts):
    assert count_matches(PATTERNS, texts) == {pattern: [text.count(pattern) for text in texts] for pattern in PATTERNS}


def test_substring_counter_has_a_limit_of_63_bytes():
    assert count_matches([b"a" * 61, b"bb"], [b"a" * 130 + b"bbb"]) == {b"a" * 61: [2], b"bb": [1]}
    with pytest.raises(ValueError, match="got 64"):
        SubstringCounter([b"a" * 64])


@given(make_batches(b" ", b"a", b"\t"))
def test_space_counts_match_bytes_count(texts):
    assert count_spaces(ByteSlices.from_texts(texts)).tolist() == [text.count(b" ") for text in texts]


@given(make_batches(*WORDS, b" The ", b" OF\n", b" because\t", b" ", b"\x00", b"\x01", b"\xa0"), st.integers(0, 6))
def test_word_set_matches_split(texts, min_count):
    matches = [[word for word in text.lower().split() if word in WORDS] for text in texts]
    results = WordSet(WORDS).has_matches(ByteSlices.from_texts(texts), np.full(len(texts), min_count))
    assert results.tolist() == [len(words) >= min_count and len(set(words)) > 1 for words in matches]


@given(make_batches(b"\x00" * 5, b"\xff", b"ab", b"abababab", b"09"), st.integers(0, 80))
def test_distinct_ngram_count_matches_set(texts, limit):
    without_digits = [text.translate(None, b"09") for text in texts]
    ngrams = [{text[start : start + 8] for start in range(len(text) - 7)} for text in without_digits]
    counts = count_distinct_ngrams(ByteSlices.from_texts(texts), np.full(len(texts), limit))
    assert counts.tolist() == [min(len(distinct), limit) for distinct in ngrams]


@given(
    make_batches(b" a Aa uu ", b"aa a ", b"w ", b"a", *(bytes([mark]) for mark in b"   \"'(*),.;:-0="), min_size=9),
    st.sampled_from([0, 12, 25, 1000]),
)
def test_phrase_bytes_match_regex(shapes, limit):
    expected = [min(sum(map(len, PHRASE.findall(shape))), limit) for shape in shapes]
    assert count_phrase_bytes(ByteSlices.from_texts(shapes), np.full(len(shapes), limit)).tolist() == expected
