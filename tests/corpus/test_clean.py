import json
import textwrap
from collections import Counter

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from tda.cli import main
from tda.corpus import clean, prose
from tda.corpus.documents import Document
from tda.text.sentences import iter_sentences
from tests.support import tiny_models

FIVE_SENTENCES = (
    "Dr. Lee saw it. It was red. It was 3.5 mm wide, which is small for such a thing. Was it sore? It healed!"
)


def clean_texts(*texts, label=None):
    dropped = Counter()
    documents = [Document(f"a{number}", text, label) for number, text in enumerate(texts)]
    return list(clean.clean_documents(documents, dropped)), dropped


@pytest.mark.parametrize(
    ("text", "expected", "dropped"),
    [
        ("<p>One <b>bold</b> word.</p><p>Tom &amp; Jo.</p><script>x = 1.</script>", "One bold word. Tom & Jo.", {}),
        ("See it.<table><tr><td>A cell.</td></tr></table>Go on.", "See it. Go on.", {prose.TABLES: 1}),
        ("See it.\n| a. | b. |\n|---|---|\n| C. | D. |\nGo on.", "See it. Go on.", {prose.TABLES: 1}),
        ("If a<b and c>d, then stop.", "If a<b and c>d, then stop.", {}),
        ("\u201cCaf\u00e9s\u201d \u2014 na\u00efve \ufb01nds\u2026\x00", '"Cafes" - naive finds...', {}),
        ("Causes\r\nIt is rare.\n## Why?\nNobody **knows** .", "It is rare. Nobody knows.", {prose.FRAGMENTS: 2}),
        (
            "Signs are:\n\u2022 A cough\n\u2022 It may hurt.\n1. Rest now.",
            "It may hurt. Rest now.",
            {prose.FRAGMENTS: 2},
        ),
        (
            "It is done.\n\nReferences\n\nLee A. A long study. Lancet, 2001.",
            "It is done.",
            {prose.REFERENCE_LISTS: 1, prose.FRAGMENTS: 1},
        ),
        ("It is good.\n\nSources\n\nFish has it.", "It is good. Fish has it.", {prose.FRAGMENTS: 1}),
        ('<p>It is at <a href="x">Harvard</a>\nMedical School.</p>', "It is at Harvard Medical School.", {}),
        (
            "It thins.[1][2, 3] It eases.\u00b9 It is cheap.2 Take 2.5 mg.",
            "It thins. It eases. It is cheap. Take 2.5 mg.",
            {},
        ),
        ("#MeToo grew.\n\nThe value |x| is \x1b[32msmall.", "#MeToo grew. The value |x| is small.", {}),
        ("Use the <table> element. It works.", "Use the element. It works.", {}),
    ],
)
def test_extract_prose_removes_markup_and_fragments(text, expected, dropped):
    counts = Counter()
    assert prose.extract_prose(text, counts) == expected
    assert counts == dropped


@pytest.mark.parametrize("width", [30, 50, 72])
def test_extract_prose_ignores_line_wrapping(width):
    text = " ".join(f"The people of the United States and New Zealand saw {count} of them." for count in range(20))
    assert prose.extract_prose(textwrap.fill(text, width), Counter()) == text


def test_sentence_splitting_is_consistent_across_slices():
    assert list(iter_sentences(" ".join([FIVE_SENTENCES] * 300))) == list(iter_sentences(FIVE_SENTENCES)) * 300
    assert len(list(iter_sentences(FIVE_SENTENCES))) == 5


def test_passages_inherit_group_and_drops_are_counted_by_reason():
    digits = tiny_models.make_article(1).replace(".", " 1999.")
    early, last = (
        f"Sources say so. {tiny_models.make_article(2, 4)}",
        f"{tiny_models.make_article(3, 4)} Sources say so.",
    )
    repeat = f"{tiny_models.make_article(3, 3)} {tiny_models.make_article(4, 2)}"
    passages, dropped = clean_texts(" ".join([FIVE_SENTENCES, digits, early, last, repeat, "Left over."]), "")

    assert [(passage.id, passage.text, passage.group, passage.label) for passage in passages] == [
        ("a0/0", FIVE_SENTENCES, "a0", "human"),
        ("a0/3", last, "a0", "human"),
    ]
    assert dropped == dict.fromkeys(
        (clean.TOO_MANY_DIGITS, clean.REFERENCES, clean.REPEATED, clean.TOO_SHORT, clean.NO_TEXT), 1
    )


def test_machine_text_is_truncated_and_has_higher_digit_limit():
    few_digits, many_digits = (tiny_models.make_article(1).replace(".", f" {'9' * count}.") for count in (4, 30))
    passages, dropped = clean_texts(f"{few_digits} {FIVE_SENTENCES}", many_digits, label="machine")
    assert [passage.text for passage in passages] == [few_digits]
    assert dropped == {clean.TRUNCATED_SUFFIXES: 1, clean.TOO_MANY_DIGITS: 1}


def test_clean_command_keeps_columns_and_never_overwrites_input(tmp_path):
    rows = [{"id": f"00{n}", "text": tiny_models.make_article(n, 11), "group": "g", "title": "=A1"} for n in range(2)]
    source, out = tmp_path / "articles.jsonl", tmp_path / "passages.parquet"
    source.write_text("\n".join(map(json.dumps, rows)))

    def run_clean(input_path, output_path):
        return CliRunner().invoke(
            main, ["corpus", "clean", str(input_path), "--out", str(output_path), "--keep", "title"]
        )

    assert "contains 4 passages" in run_clean(tmp_path, out).output
    columns = pq.read_table(out).to_pydict()
    assert (columns["id"], columns["title"]) == (["000/0", "000/1", "001/0", "001/1"], ["=A1"] * 4)
    assert "would be overwritten" in run_clean(tmp_path, source).output
    assert ".jsonl.gz or .parquet" in run_clean(source, tmp_path / "passages.xlsx").output
