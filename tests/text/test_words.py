import re

from hypothesis import given
from hypothesis import strategies as st

from tda.text.slices import TextSlices
from tda.text.words import tokenize_word_prefixes


def compute_expected_prefix(text, count):
    word_ends = [word.end() for word in re.finditer("[^ ]+", text)]
    return min(len(word_ends), count), word_ends[count - 1] if len(word_ends) > count else len(text)


@given(st.lists(st.text("a\u00e9\U0001f600.  ", max_size=20), max_size=4), st.integers(1, 5))
def test_word_prefixes_match_regex(texts, count):
    slices = TextSlices.from_texts(texts)
    ids, counts, ends = tokenize_word_prefixes(slices, count)
    assert list(zip(counts, ends - slices.starts, strict=True)) == [
        compute_expected_prefix(text, count) for text in texts
    ]
    assert ids.tolist() == [[0] * count] * len(texts)
