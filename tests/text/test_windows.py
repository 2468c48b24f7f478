import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tda.encoder.models.hub import from_pretrained
from tda.encoder.settings import DEFAULT_ENCODER
from tda.text.batch_cleanup import CleanBatch
from tda.text.cleanup import CleanText
from tda.text.windows import WindowSplitter
from tests.support import tiny_models


@pytest.fixture(scope="module")
def tokenizer():
    return from_pretrained(AutoTokenizer, DEFAULT_ENCODER)


@pytest.fixture(scope="module")
def splitter() -> WindowSplitter:
    return WindowSplitter(from_pretrained(AutoTokenizer, DEFAULT_ENCODER), 128)


@pytest.mark.model
@pytest.mark.parametrize(
    "text", [tiny_models.make_text(0, words=20), tiny_models.make_text(0, words=900), "internationalization " * 300]
)
def test_first_window_matches_tokenizer_truncation(splitter: WindowSplitter, tokenizer, text):
    windows, ids = splitter.split_texts([text], 1)
    assert ids[0, : windows.tokens[0]].tolist() == tokenizer(text, truncation=True, max_length=128)["input_ids"]


def test_windows_are_evenly_spaced(splitter: WindowSplitter):
    windows, _ = splitter.split_texts(["word " * 4000], 4)
    assert windows.starts.tolist() == [0, 5000, 10000, 15000]
    assert windows.tokens.tolist() == [128] * 4


@pytest.mark.parametrize(("words", "tokens"), [(126, [128]), (130, [128]), (200, [128, 76]), (300, [128, 128, 50])])
def test_short_document_has_no_overlapping_or_undersized_windows(splitter: WindowSplitter, words, tokens):
    assert splitter.split_texts(["word " * words], 4)[0].tokens.tolist() == tokens


def test_zero_max_windows_covers_the_whole_document(splitter: WindowSplitter):
    windows, _ = splitter.split_texts(["word " * 12_600], 0)
    assert len(windows.tokens) == 100
    assert np.array_equal(windows.starts[1:], windows.ends[:-1] + 1)


@given(
    st.lists(st.sampled_from(["river", "  old\n", "&amp; so", "\u201cwe\u201d", "\u200bran"]), max_size=60),
    st.integers(0, 5),
)
def test_window_span_contains_the_window_text(splitter: WindowSplitter, tokenizer, words, max_windows):
    text = " ".join(words * 8)
    windows, ids = splitter.split_texts([text], max_windows)
    assert (windows.starts[1:] >= windows.ends[:-1]).all()
    for start, end, length, row in zip(windows.starts, windows.ends, windows.tokens, ids, strict=True):
        assert tokenizer(CleanText(text[start:end]).text)["input_ids"] == row[:length].tolist()


def test_blank_texts_have_no_windows(splitter: WindowSplitter):
    windows, _ = splitter.split_texts(["", "one", " \u200b\n", "\ufffd", "two"], 4)
    assert windows.offsets.tolist() == [0, 0, 1, 1, 1, 2]


def test_no_texts_have_no_windows(splitter: WindowSplitter):
    windows, ids = splitter.split_texts([], 4)
    assert (windows.offsets.tolist(), windows.content_types, ids.shape) == ([0], [], (0, 128))


def test_windows_do_not_depend_on_the_batch_size(splitter: WindowSplitter, monkeypatch):
    def split_texts():
        windows, ids = splitter.split_texts(texts, 4)
        return [array.tolist() for array in (windows.offsets, windows.starts, windows.ends, ids)], windows.passages

    texts = ["word " * 300, "", "<p>river</p> " * 200, "old\n\n" * 700, "x " * 60_000]
    expected = split_texts()
    monkeypatch.setattr("tda.text.windows._BATCH_CHARACTERS", 1)
    assert split_texts() == expected


def test_special_tokens_and_lone_surrogates_in_a_text_are_plain_characters(splitter: WindowSplitter, tokenizer):
    windows, ids = splitter.split_texts(["a [SEP] b \ud83d [PAD]"], 1)
    tokens = tokenizer.convert_ids_to_tokens(ids[0, : windows.tokens[0]].tolist())
    assert tokens == ["[CLS]", "a", "[", "sep", "]", "b", "[", "pad", "]", "[SEP]"]


@pytest.mark.parametrize("unit", ["word ", "x", "\u4eca"])
def test_a_huge_document_is_cleaned_only_around_its_windows(splitter: WindowSplitter, monkeypatch, unit):
    cleaned = []
    monkeypatch.setattr(
        "tda.text.batch_cleanup.CleanBatch",
        lambda texts, versions: cleaned.extend(map(len, texts)) or CleanBatch(texts, versions),
    )
    windows, _ = splitter.split_texts([unit * 5_000_000], 4)
    assert 0 < sum(cleaned) < 100_000
    assert windows.starts[0] == 0


@pytest.mark.parametrize("blank", [" ", "\u200b", "&nbsp;"])
def test_padding_does_not_displace_text_from_windows(splitter: WindowSplitter, blank):
    for text in (blank * 200_000 + "word " * 50, "word " * 50 + blank * 200_000):
        assert splitter.split_texts([text], 4)[0].tokens.tolist() == [52], text[:20]


def test_short_text_after_long_whitespace_has_a_window(splitter: WindowSplitter):
    windows, _ = splitter.split_texts([" " * 200_000 + "two words"], 4)
    assert (windows.starts.tolist(), windows.ends.tolist()) == ([200_000], [200_009])
