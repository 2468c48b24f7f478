import pytest
from hypothesis import given
from hypothesis import strategies as st

from tda.text.cleanup import CleanText, hash_text, normalize_spacing

PLAIN = 'He said "it\'s fine" - R&D costs < 5... Caf\u00e9 opens soon.'


@pytest.mark.parametrize(
    "formatted",
    [
        PLAIN,
        '\ufeff  He said\r\n\r\n"it\'s\tfine"\u00a0- R&D costs < 5...\u2003Caf\u00e9 opens soon.\n',
        "He said \u201cit\u2019s fine\u201d \u2014 R&D costs < 5\u2026 Cafe\u0301 opens soon.",
        "He said ``it`s fine'' -- R&D costs < 5... Caf\u00e9 opens soon.",
        "He said &quot;it&#39;s fine&#x22;&nbsp;&ndash; R&amp;amp;D costs &amp;lt; 5&hellip; Caf&eacute; opens soon.",
        'He sa\u200bid "it\'s \ufb01ne" \u200d - R&D co\u00adsts < \uff15... Cafe\u200b\u0301 op\ud800ens\x00 soon.',
        '\u041d\u0435 s\u0430\u0456d "it\'s fin\u0435" - R&D \u0441\u03bfsts < 5... \u0421af\u00e9 opens soon.',
    ],
)
def test_cleanup_removes_formatting(formatted):
    assert CleanText(formatted).text == PLAIN
    assert hash_text(formatted) == hash_text(PLAIN) != hash_text(PLAIN + " More.")


@pytest.mark.parametrize(
    "text",
    [
        "\u041e\u043d\u0430 \u0436\u0438\u043b\u0430 \u0443 \u043c\u043e\u0440\u044f.",
        "The word \u043c\u043e\u0440\u0435 means sea in Russian.",
        "\u4eca\u65e5\u306f\u6674\u308c\u3067\u3059\u3002",
        "See page?a=1&copy=2&para=3 and &nosuchentity; too.",
    ],
)
def test_cleanup_preserves_other_scripts_and_bare_ampersands(text):
    assert CleanText(text).text == text


def test_loose_homoglyphs_are_folded_from_version_2():
    formatted = "We \u03f2an\u2800bac\u043a th\u0131s n\u03bf\u03c4e, \u03ba = 2."
    assert CleanText(formatted).text == "We can back this note, \u03ba = 2."
    assert CleanText(formatted, version=1).text == formatted.replace("\u03f2", "\u03c2")
    assert CleanText("ya\u011fmur ya\u011fd\u0131").text.endswith("\u0131")


def test_punctuation_spacing_is_normalized():
    normalized = "Well, it's a well-known (old) trick. We don't pay 3.5% more, see!"
    assert normalize_spacing("Well , it ' s a well- known ( old ) trick.We do n't pay 3.5 % more,see !") == normalized
    assert normalize_spacing(normalized) == normalized


NOISE = st.sampled_from(
    [" ", "\n\n", "  \t", "\u200b ", "&nbsp;", " \u2026 ", " -- ", " &amp;lt; ", " e\u0301 ", " \ufb01 "]
)


@given(st.lists(NOISE, min_size=1, max_size=30))
def test_spans_map_to_the_original_text(noises):
    original = "".join(f"{noise}w{index}x" for index, noise in enumerate(noises))
    clean = CleanText(original)
    for word in (f"w{index}x" for index in range(len(noises))):
        start = clean.text.index(word)
        assert original[slice(*clean.get_original_span(start, start + len(word)))] == word


@given(st.text(st.characters() | st.sampled_from(" &#;amp'-\u0301")))
def test_any_text_has_normalized_whitespace_and_sorted_spans(original):
    clean = CleanText(original)
    assert clean.text.encode().decode() == " ".join(clean.text.split())
    spans = [clean.get_original_span(index, index + 1) for index in range(len(clean.text))]
    assert spans == sorted(spans)
    assert all(0 <= start < end <= len(original) for start, end in spans)
