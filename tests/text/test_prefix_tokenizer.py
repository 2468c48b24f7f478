import pickle
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.normalizers import BertNormalizer
from transformers import AutoTokenizer

from tda.encoder.models.hub import from_pretrained
from tda.encoder.settings import DEFAULT_ENCODER
from tda.text.prefix_tokenizer import PrefixTokenizer, configure_backend
from tda.text.slices import TextSlices

pytestmark = pytest.mark.model

FRAGMENTS = [
    " ",
    " ",
    " ",
    "New York",
    "unbelievably",
    "Caf\u00e9",
    "e\u0301",
    "\u03a3",
    "\ufffd",
    "\u4eca",
    "[SEP]",
    "x" * 100,
    "x" * 101,
    "##ing",
    "international",  # the longest word that can be packed
    "responsibilities",
    "telecommunications",
    "\ud55c\uad6d",  # Hangul decomposes
    "\u0130",  # lowercases to two characters
    "\u2260",  # decomposes to punctuation and a mark
    "\u0cc0",  # decomposes to a removed mark and a kept one
    "\U0001d16d\U0001d165",  # kept marks that normalization reorders
    "\t\x00",
]
TEXTS = st.lists(
    st.sampled_from(FRAGMENTS) | st.text("ab,.'1 ", max_size=4) | st.characters(codec="utf-8"), max_size=30
)


@cache
def load_tokenizers(variant="uncased"):
    tokenizer = from_pretrained(AutoTokenizer, DEFAULT_ENCODER)
    if variant == "added_token":
        tokenizer.add_tokens(["new york"])
    backend = configure_backend(tokenizer)
    if variant == "unfiltered":
        backend.normalizer = BertNormalizer(clean_text=False)
    if variant == "cased":
        backend.normalizer = BertNormalizer(lowercase=False, handle_chinese_chars=False)
    return backend, PrefixTokenizer(backend)


def compute_expected_prefixes(backend, texts, count):
    encodings = backend.encode_batch(texts, add_special_tokens=False)
    return [
        (encoding.ids[:count], encoding.offsets[count - 1][1] if len(encoding) >= count else len(text))
        for text, encoding in zip(texts, encodings, strict=True)
    ]


def compute_prefixes(prefix_tokenizer, texts, count):
    slices = TextSlices.from_texts(texts)
    ids, counts, ends = prefix_tokenizer(slices, count)
    return [(ids[index, :length].tolist(), ends[index] - slices.starts[index]) for index, length in enumerate(counts)]


@pytest.mark.parametrize("variant", ["uncased", "cased", "unfiltered", "added_token"])
@given(st.lists(TEXTS.map("".join), max_size=4), st.integers(1, 20))
def test_prefixes_match_tokenizer(variant, texts, count):
    backend, prefix_tokenizer = load_tokenizers(variant)
    assert compute_prefixes(prefix_tokenizer, texts, count) == compute_expected_prefixes(backend, texts, count)


@pytest.mark.parametrize("count", [1, 2, 3, 100])
def test_every_fragment_and_vocabulary_word_matches_tokenizer(count):
    backend, prefix_tokenizer = load_tokenizers()
    texts = [f"{first}{second}" for first in FRAGMENTS for second in FRAGMENTS] + sorted(backend.get_vocab())[::10]
    assert compute_prefixes(prefix_tokenizer, texts, count) == compute_expected_prefixes(backend, texts, count)


@pytest.mark.parametrize("variant", ["uncased", "added_token"])
def test_pickled_tokenizer_omits_its_tables_and_gives_the_same_prefixes(variant):
    backend, prefix_tokenizer = load_tokenizers(variant)
    expected = compute_prefixes(prefix_tokenizer, FRAGMENTS, 8)
    pickled = pickle.dumps(prefix_tokenizer)
    assert len(pickled) < len(pickle.dumps(backend)) + 1000
    assert compute_prefixes(pickle.loads(pickled), FRAGMENTS, 8) == expected
