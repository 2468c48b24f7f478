import html
import time

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tda.encoder.models.hub import from_pretrained
from tda.encoder.settings import DEFAULT_ENCODER
from tda.text.cleanup import CleanText, hash_text
from tda.text.content.detection import detect_content_types
from tda.text.windows import WindowSplitter

PLAIN = "The river rose. We left early."
PROSE = " ".join(f"On day {day} the river rose again, and we left the old house early." for day in range(40))
SCRIPT = "<script>" + "if (a < b) { draw('<p>x</p>'); }\n" * 6000 + "</script>"


@pytest.fixture(scope="module")
def tokenizer():
    return from_pretrained(AutoTokenizer, DEFAULT_ENCODER)


@pytest.mark.parametrize(
    "text",
    [
        "<p class=\"a>b\" hidden>The <b>ri</b>ver rose.<br/>We <a href='/x?a=1&amp;b'>left</a> early.</P>",
        "<!DOCTYPE html><html><head><title>No</title><body>The river<!-- <p>no</p> --> rose. We left early.",
        "<script>write('<script>')</script>The river rose.<svg><text>no</text></svg>We left early.<style>a{}</style>",
        '<?xml version="1.0"?><doc:item><![CDATA[The river rose.]]></doc:item>We left early.',
        "## The river rose. ##\n\nWe left early.\n===",
        "> 1. **The *river* rose.**\n> - [x] __We__ ~~left~~ _early_.\n\n* * *",
        "**1. The ri**ver rose.\r\n\u2022 We left early\\.",
        '[The river](http://a.example/b_(c) "title") [![rose](a.png)](b). [We][1] left early.[^2]\n\n[1]: /a/b',
        "```python\nThe `river` rose.\n```\n~~~\nWe ``left`` early.\n~~~",
        "| The | river |\n|:--|--:|\n| rose. | We |\n\nleft | early.\n--- | ---",
        "The river rose.\\n\\nWe <newline> left early.",
        f"\ufeff---\r\ntitle: A\r\ntags:\r\n  - b\r\n---\r\n{PLAIN}",
        f'+++\ntitle = "A"\n[extra]\nb = 1\n+++\n{PLAIN}',
        "---\nThe river rose.\n\n---\nWe left early.",
    ],
)
def test_markup_is_removed(text):
    assert CleanText(text).text == PLAIN


@pytest.mark.parametrize(
    "text",
    [
        "a < b and c > d, a<b and c>d, x<3, <name@host>",
        "snake_case, 2 * 3, 2*3, a*b, x**2, a | b",
        "#tag a[i][j] f[i](x) [1][2] [sic]",
        "1999. It was -5 in C:\\new, and \\(x_{i} = \\nu\\).",
        "``Go,'' he said, ``now.'' It`s `odd' and `rare'.",
    ],
)
def test_text_that_resembles_markup_is_unchanged(text):
    assert CleanText(text).text == CleanText(text, version=2).text


@pytest.mark.parametrize("text", ['a < b & "c" isn\'t', "> quote\n- <b>item</b>", "an <script> tag", "&lt;i&gt;x"])
def test_escaped_text_equals_plain_text(text):
    assert CleanText(f"<p>{html.escape(text)}</p>").text == CleanText(text).text != ""


@pytest.mark.parametrize(
    "text",
    [
        "<st\u043er\u0443>The river rose.</st\u043er\u0443>We left early.",
        "<\u0440 \u0441lass='a'>The river rose.&nb\u0455p;We left early.",
        "<s\u0441rip\u0442>no</s\u0441rip\u0442>The river rose.&lt;b\u043edy&gt;We left early.",
    ],
)
def test_markup_with_homoglyphs_is_removed_from_version_4(text):
    assert CleanText(text).text == PLAIN != CleanText(text, version=3).text


def test_latin_markup_does_not_fold_cyrillic_words():
    russian = "\u041e\u043d\u0430 \u0436\u0438\u043b\u0430 \u0443 \u043c\u043e\u0440\u044f."
    assert CleanText(f'<p class="first paragraph">{russian}</p>').text == russian


def test_earlier_versions_and_the_hash_keep_markup():
    text = "# A\n<b>`b`</b> **c**"
    assert CleanText(text, 1).text == CleanText(text, 2).text == "# A <b>'b'</b> **c**"
    assert hash_text(text) != hash_text("A b c")


@pytest.mark.parametrize(
    "unit",
    [
        "<",
        "<a ",
        '<a b="',
        "<!--",
        "<script>",
        "*",
        "*a",
        "[",
        "[a](",
        "_",
        "`",
        "`a ",
        "~",
        "\\",
        "\\(",
        "\n",
        "- ",
        "|-\n",
        "```\n",
        "<pre>a = b",
    ],
)
def test_malformed_input_takes_linear_time(unit):
    start = time.process_time()
    CleanText(f"---\na: b\n{unit * 50_000}x")
    assert time.process_time() - start < 3


WRAPPERS = [
    "<b>{}</b>",
    "<p a='b'>{}</p>",
    "**{}**",
    "_{}_",
    "`{}`",
    "[{}](/a)",
    "\n- {}",
    "\n# {} #\n",
    "<!-- a -->{}",
]
FRAGMENTS = [*"<>*_`[]()\\|#-!~ \n\ra\u2026", "<p>", "<!--", "-->", "&lt;", "](a)", "---\n", "a: b\n", "```"]


@seed(3)
@settings(max_examples=60)
@given(st.lists(st.sampled_from(WRAPPERS), min_size=1, max_size=12))
def test_word_spans_index_the_original(wrappers):
    words = [f"w{index}x" for index in range(len(wrappers))]
    original = " ".join(map(str.format, wrappers, words, strict=True))
    clean = CleanText(original)
    assert clean.text.split() == words
    for word in words:
        start = clean.text.index(word)
        assert original[slice(*clean.get_original_span(start, start + len(word)))] == word


@seed(3)
@settings(max_examples=200)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join))
def test_spans_are_sorted_and_in_range(original):
    clean = CleanText(original)
    spans = [clean.get_original_span(index, index + 1) for index in range(len(clean.text))]
    assert spans == sorted(spans)
    assert all(0 <= start < end <= len(original) for start, end in spans)


@pytest.mark.model
@pytest.mark.parametrize(
    "template",
    ["<p>{}</p>", "---\na: b\n---\n> **{}**", "<head>{script}</head><p>{}</p>{script}", "![](data:{padding})\n{}"],
)
def test_windows_have_identical_token_ids(tokenizer, template):
    splitter = WindowSplitter(tokenizer, 64)
    text = template.format(PROSE, script=SCRIPT, padding="A" * 200_000)
    (expected_windows, expected_ids), (windows, ids) = splitter.split_texts([PROSE], 4), splitter.split_texts([text], 4)
    assert ids.tolist() == expected_ids.tolist()
    assert windows.starts.tolist() == (expected_windows.starts + text.index(PROSE)).tolist()


def test_windows_of_a_long_page_skip_scripts(tokenizer):
    text = f"{SCRIPT}<p>{PROSE * 20}</p>" * 3
    windows, _ = WindowSplitter(tokenizer, 64).split_texts([text], 4)
    assert [text[start:end] for start, end in zip(windows.starts, windows.ends, strict=True)] == windows.passages
    assert len(windows.passages) == 4
    assert all(passage in PROSE * 2 for passage in windows.passages)


def test_an_html_page_is_classified_by_its_displayed_text():
    labels = (
        "Contact Us,About Us,Job Offers,Gift Cards,New Arrivals,Size Guide,Order Status,Sign In,Privacy Policy,Site Map"
    )
    menu = "".join(f'<li><a href="/">{label}</a></li>' for label in labels.split(","))
    article = "The ferry was late again, so we waited in the small cafe by the harbour and watched the rain."
    assert detect_content_types([[CleanText(f"{SCRIPT}<ul>{menu}</ul>").text]]) == ["table"]
    assert detect_content_types([[CleanText(f"{SCRIPT}<p>{article}</p>").text]]) == ["en"]


def test_a_markdown_table_is_classified_as_a_table():
    rows = "".join(
        f"| {city} | {len(city) * 137} | {len(city)}.5 |\n" for city in ["Oslo", "Lima", "Cairo", "Quito", "Hanoi"]
    )
    assert detect_content_types([[CleanText(f"| City | Area | Rain |\n|---|---|---|\n{rows}").text]]) == ["table"]


@pytest.mark.parametrize(
    "text", ["[Mary]: Wait...what (she laughs) and then a long speech", "The <head> holds a speech. The <body> too."]
)
def test_prose_that_resembles_markup_is_kept(text):
    assert "speech" in CleanText(text).text
