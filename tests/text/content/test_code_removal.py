import html
import json

import pytest

from tda.detectors.scope import DetectorScope
from tda.detectors.spans.boundaries import DocumentLocator
from tda.encoder.ngram_extractor import WordSplitter
from tda.text.cleanup import CleanText

INTRODUCTION = (
    "The function below adds up the values and then divides the total by their number. "
    "It raises an error when the list is empty, because no mean exists in that case."
)
CONCLUSION = "You can call it with any sequence of numbers, and it will always return a float."
PROSE = f"{INTRODUCTION} {CONCLUSION}"
PYTHON = '''import math

def compute_mean(values):
    """Return the mean of the values, which must not be empty."""
    # An empty list would cause a division by zero below.
    if len(values) < 1:
        raise ValueError(values)
    total_value = math.fsum(values)
    return total_value / len(values)'''
JAVASCRIPT = "for (let i = 0; i < rows.length; i++) {\n  if (rows[i].done) {\n    count += 1;\n  }\n}"
VERSE = "Grey gulls wheeling,\n  cold tide turning;\nSalt wind stinging,\n  far lamps burning."
WRAPPERS = {
    "fence": lambda text: f"```python\n{text}\n```",
    "tildes": lambda text: f"~~~\n{text}\n~~~",
    "pre": lambda text: f'<pre class="a"><code>{html.escape(text)}</code></pre>',
}
parametrize_wrappers = pytest.mark.parametrize("wrap_text", WRAPPERS.values(), ids=WRAPPERS)


def embed_in_prose(block):
    return f"{INTRODUCTION}\n\n{block}\n\n{CONCLUSION}"


def split_text(text, version=5):
    return WordSplitter(None, 128, version).split_texts([text], 4)[0]


def get_status_and_reason(text, version=5):
    scope, windows = DetectorScope(32, ("en",)), split_text(text, version)
    [status] = scope.get_statuses(windows)
    return status, scope.get_reason(status, windows, 0)


@parametrize_wrappers
@pytest.mark.parametrize(
    "code", [PYTHON, JAVASCRIPT, "pip install --upgrade numpy", "server:\n  max_size: 3", '{"name": "a", "size": 3}']
)
def test_code_block_is_removed(wrap_text, code):
    assert CleanText(embed_in_prose(wrap_text(code))).text == PROSE


@pytest.mark.parametrize(
    "lines",
    [
        JAVASCRIPT,
        "$$\n\\bar{x} = \\frac{1}{n} \\sum_{i=1}^{n} x_i\n$$",
        "\\[\n\\bar{x} = \\frac{1}{n} \\sum_{i=1}^{n} x_i\n\\]",
        "m = (2 + 4 + 9) / 3\nm = 15 / 3\nm = 5",
    ],
)
def test_code_and_formulas_without_fences_are_removed(lines):
    assert split_text(embed_in_prose(lines)).passages == [PROSE]


def test_prose_after_a_fence_is_kept_if_it_starts_like_a_declaration():
    text = f"{PROSE}\n{WRAPPERS['fence'](PYTHON)}\nnote: {INTRODUCTION}\nx = 2\n{CONCLUSION}"
    assert CleanText(text).text == f"{PROSE} note: {INTRODUCTION} x = 2 {CONCLUSION}"


@pytest.mark.parametrize(
    ("introduction_count", "code"),
    [(1, WRAPPERS["fence"](PYTHON)), (4, WRAPPERS["fence"](PYTHON)), (33, JAVASCRIPT)],
    ids=["removed", "removed from a window with little prose", "kept in a long text"],
)
def test_sentence_after_code_is_located(introduction_count, code):
    text = f"{f'{INTRODUCTION} ' * introduction_count}Try this one.\n{code}\nIt is short. {CONCLUSION} That is all."
    splitter = WordSplitter(None, 128)
    locator = DocumentLocator(text, splitter.split_texts([text], 0)[0], 0, splitter)
    end_token = locator.token_count - 3
    [(start, end)] = locator.locate_tokens(end_token - len(CONCLUSION.split()), end_token)
    assert text[start:end] == CONCLUSION


def test_prose_with_code_is_scored_from_version_5():
    text = embed_in_prose(WRAPPERS["fence"](f"{PYTHON}\n{JAVASCRIPT}"))
    assert get_status_and_reason(text) == ("ok", None)
    assert get_status_and_reason(text, version=4)[0] == "unsupported"


def test_offsets_index_the_original():
    text = embed_in_prose(WRAPPERS["pre"](PYTHON))
    cleaned = CleanText(text)
    for passage in (INTRODUCTION, CONCLUSION):
        start = cleaned.text.index(passage)
        assert text[slice(*cleaned.get_original_span(start, start + len(passage)))] == passage


@parametrize_wrappers
@pytest.mark.parametrize(
    "text",
    [
        embed_in_prose(VERSE),
        embed_in_prose(JAVASCRIPT),
        embed_in_prose(WRAPPERS["fence"](PYTHON)),
        f"{INTRODUCTION}\n```python\n{PYTHON}",
        PYTHON,
    ],
)
def test_enclosing_delimiters_do_not_change_the_result(wrap_text, text):
    assert CleanText(wrap_text(text)).text == CleanText(text).text


def test_homoglyphs_do_not_hide_code():
    text = embed_in_prose(WRAPPERS["fence"]("from statistics import mean, median, mode"))
    assert CleanText(text.replace("o", "\u043e")).text == PROSE


@pytest.mark.parametrize(
    "text",
    [
        embed_in_prose(WRAPPERS["fence"](VERSE)),
        embed_in_prose(WRAPPERS["pre"](INTRODUCTION)),
        embed_in_prose("If we set n = 3 and call `compute_mean(values)`, the result is 5."),
        embed_in_prose("E = mc^2 says that mass and energy are equivalent.\nThe == sign tests if they are equal."),
        embed_in_prose("RAM = random access memory = a temporary store for files. More of it usually helps"),
        embed_in_prose("- 2 eggs\n- 1 cup = 240 ml\n- 3 apple(s)"),
        embed_in_prose("https://example.com/a_long/path_name?page=2&order=ascending\n\nNow let n = 3."),
    ],
)
def test_prose_is_cleaned_as_in_version_4(text):
    assert CleanText(text).text == CleanText(text, version=4).text


@pytest.mark.parametrize(
    "text",
    [
        WRAPPERS["fence"](f"{PYTHON}\n{JAVASCRIPT}"),
        f"Here it is:\n{WRAPPERS['pre'](PYTHON + JAVASCRIPT)}",
        f"# {INTRODUCTION}\n# {CONCLUSION}\n{PYTHON}\n{JAVASCRIPT}",
        f'{PYTHON}\n{JAVASCRIPT}\n"""\n```\n{PROSE}\n```\n"""',
        f"package Mean;\n{JAVASCRIPT}\n{PROSE}\n{JAVASCRIPT}",
        json.dumps({f"key_{index}": {"size": index} for index in range(12)} | {"help": f"Usage.\n{PROSE}\n"}, indent=1),
    ],
)
def test_source_code_is_reported_as_code(text):
    assert CleanText(text).text == CleanText(text, version=4).text
    assert get_status_and_reason(text) == ("unsupported", "code; the detector was trained on English text")


def test_code_block_is_removed_from_a_page_with_a_long_script():
    text = f"<script>{'run(); ' * 20_000}</script>{embed_in_prose(WRAPPERS['pre'](PYTHON))}"
    assert split_text(text).passages == [PROSE]


def test_slices_of_a_long_document_keep_their_code():
    text = embed_in_prose(f"{JAVASCRIPT}\n" * 5) * 200
    assert split_text(text).passages == split_text(text, version=4).passages
