from itertools import product

import numpy as np
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from tda.text.batch_cleanup import CleanBatch
from tda.text.cleanup import PLAIN_FOLDS, CleanText
from tda.text.versions import CLEANUP_VERSIONS

PLAIN_FRAGMENTS = st.sampled_from([*"  \n\n\r\t\xa0'-\u2019\u2014.#>1)\u00e9\u2026&;[]|~={", "word", "a: b", "\r\n"])
OTHER_FRAGMENTS = st.sampled_from([*"*_`\u200b\u043e\u0301\ud800", "<b>", "&amp;", "](a)", "---\n"])
TEXTS = (st.lists(PLAIN_FRAGMENTS, max_size=8) | st.lists(PLAIN_FRAGMENTS | OTHER_FRAGMENTS, max_size=8)).map("".join)


def assert_batch_matches_clean_text(originals, version):
    batch, expected = (
        CleanBatch(originals, [version] * len(originals)),
        [CleanText(text, version) for text in originals],
    )
    assert batch.texts.to_texts() == [cleaned.text for cleaned in expected]
    characters = [(index, start) for index, cleaned in enumerate(expected) for start in range(len(cleaned.text))]
    text_indices, offsets = np.array(characters, np.int64).reshape(-1, 2).T
    starts = batch.texts.starts[text_indices] + offsets
    assert batch.get_original_spans(text_indices, starts, starts + 1).tolist() == [
        list(expected[index].get_original_span(start, start + 1)) for index, start in characters
    ]


@seed(1)
@given(st.lists(TEXTS, max_size=8), st.sampled_from(CLEANUP_VERSIONS))
def test_batch_matches_clean_text(originals, version):
    assert_batch_matches_clean_text(originals, version)


@pytest.mark.parametrize("version", CLEANUP_VERSIONS)
def test_every_plain_character_matches_clean_text(version):
    templates = ["{0}", "a{0}b", "a{0}{0}{0}", "a \n {0} b{0}", "{0}. a", "{0}{0}{0}\na: b\n{0}{0}{0}\nc"]
    originals = [template.format(character) for character in PLAIN_FOLDS for template in templates]
    assert_batch_matches_clean_text(originals, version)


@pytest.mark.parametrize(
    "fragments",
    [
        ("&", "#", "amp", "65", ";", " "),
        ("[", "]", "(", ")", "^", "a"),
        ("\n", " ", "1", ".", "+", "a"),
        ("\n", "|", ":", "-", "~", "a"),
        ("\u2026", ".", "-", "\u2014", " ", "'"),
    ],
)
def test_fragment_combinations_match_clean_text(fragments):
    originals = [f"x {''.join(parts)}" for parts in product(fragments, repeat=5)]
    assert_batch_matches_clean_text(originals, CLEANUP_VERSIONS[-1])


def test_ellipses_do_not_overflow_into_the_next_text():
    assert_batch_matches_clean_text(["a" + "\u2026" * count for count in range(40)], CLEANUP_VERSIONS[-1])


def test_plain_texts_skip_the_rules(monkeypatch):
    monkeypatch.setattr("tda.text.batch_cleanup.CleanText", pytest.fail)
    batch = CleanBatch(
        [" It\u2019s a caf\u00e9.\n\n\u201cNo. 1\u201d\n", "", "Q&A -- [sic]\u2026\n1990 a | b"],
        [CLEANUP_VERSIONS[-1]] * 3,
    )
    assert batch.texts.to_texts() == ['It\'s a caf\u00e9. "No. 1"', "", "Q&A - [sic]... 1990 a | b"]


def test_text_above_the_kernel_limit_is_cleaned(monkeypatch):
    monkeypatch.setattr("tda.text.batch_cleanup._MAX_PLAIN_CHARACTERS", 4)
    assert_batch_matches_clean_text(["a  b", "a long  text", "c"], CLEANUP_VERSIONS[-1])
