import json
import random
import re

import pytest
from click.testing import CliRunner

from tda.cli.commands.corpus.statistics import stats
from tda.corpus.documents import Document
from tda.corpus.statistics import counts as statistics
from tda.corpus.statistics import shortcut_check
from tda.corpus.statistics.shortcuts import CueRecord, compute_cue_values, find_shortcuts
from tda.report.corpus_statistics import corpus_statistics
from tests.support.prose import HUMAN, MACHINE

WORDS = re.findall(r"[a-z]+", f"{HUMAN} {MACHINE}")


def make_texts(seed, count, lengths=(10, 40)):
    rng = random.Random(seed)
    return [f"{' '.join(rng.choices(WORDS, k=rng.randint(*lengths))).capitalize()}." for _ in range(count)]


def find_warned_cues(humans, machines, group_size=1):
    records = [
        CueRecord(n + 1, n // group_size + 1, compute_cue_values(text)) for n, text in enumerate(humans + machines)
    ]
    shortcuts = find_shortcuts("model", records[: len(humans)], records[len(humans) :])
    assert shortcuts
    return [shortcut.cue for shortcut in shortcuts if shortcut.warning]


def test_counts_table_has_expected_values():
    result = corpus_statistics(
        [
            Document("1", "No label.", None),
            Document("2", "The cat saw the dog. It didn't run 3.5 miles.", "human"),
            Document("3", "Rain, rain!", "human"),
            Document("4", "One two three.", "machine", generator="human"),
            Document("5", "Go go go go.", "machine"),
            Document("6", "", "human"),
        ]
    )
    table = result.tables()[0]
    assert table.header == ["", "human", "human", "machine", "unlabelled"]
    assert [row[1:] for row in table.rows] == [
        ["2", "1", "1", "1"],
        ["6.0", "3.0", "4.0", "2.0"],
        ["5.0", "3.0", "1.0", "2.0"],
        ["4.0", "3.0", "4.0", "2.0"],
        ["3.3", "3.0", "1.0", "2.0"],
        ["0.700", "1.000", "0.250", "1.000"],
    ]
    assert (result.wordless, result.unchecked, result.warnings) == (1, ("human", "machine"), ())


def test_sample_is_bounded_and_order_independent(monkeypatch):
    monkeypatch.setattr(shortcut_check, "MAX_SAMPLE_SIZE", 20)
    documents = [Document("", f"{text} Asthma is common. We treat asthma.", "human") for text in make_texts(0, 60)]
    forward, backward = (corpus_statistics(iter(ordering)).columns[0] for ordering in (documents, documents[::-1]))
    assert (forward.texts, forward.tfidf_keywords[0], forward.yake_keywords[0]) == (60, "asthma", "asthma")
    assert (forward.tfidf_keywords, forward.yake_keywords) == (backward.tfidf_keywords, backward.yake_keywords)

    monkeypatch.setattr(statistics, "extract_yake_keywords", tuple)
    assert len(corpus_statistics(documents).columns[0].yake_keywords) == 20


def test_generators_over_limit_share_one_column(monkeypatch):
    monkeypatch.setattr(shortcut_check, "MAX_SLICES", 2)
    result = corpus_statistics(Document("", "Some text.", "machine", generator=name) for name in "abcda")
    assert {column.name: column.texts for column in result.columns} == {"a": 2, "b": 1, "(others)": 2}


@pytest.mark.parametrize(
    ("cue", "transform"),
    [
        ("line breaks", lambda text: text.replace(" ", "\n", 2)),
        ("runs of spaces", lambda text: text.replace(" ", "  ", 1)),
        ("non-ASCII characters", lambda text: text.replace("e", "é")),
        ("HTML remains", lambda text: text.replace(" ", " <br>", 1)),
        ("Markdown and list marks", lambda text: f"**{text}**"),
        ("no final punctuation", lambda text: text[:-1]),
        ("spaces around punctuation", lambda text: text.replace(".", " .")),
    ],
)
def test_formatting_shortcut_is_reported(cue, transform):
    assert find_warned_cues(make_texts(0, 60), list(map(transform, make_texts(1, 60)))) == [cue]


@pytest.mark.parametrize("lengths", [(35, 60), (24, 26)], ids=["longer", "amid the human lengths"])
def test_length_shortcut_is_reported(lengths):
    assert find_warned_cues(make_texts(0, 100), make_texts(1, 100, lengths)) == ["length in words"]


def test_weak_cues_are_reported_in_combination():
    machines = make_texts(1, 600)
    for start, mark in enumerate(("  ", "\n", " é", " <b>")):
        machines[start::10] = [text.replace(" ", mark, 1) for text in machines[start::10]]
    assert find_warned_cues(make_texts(0, 600), machines) == ["all formatting together"]


@pytest.mark.parametrize(("humans", "machines"), [(15, 15), (20, 200), (50, 50), (300, 300)])
def test_identical_distributions_give_no_warning(humans, machines):
    for seed in range(3):
        texts = [text.replace(" the ", "\n").replace(" a ", "  é ") for text in make_texts(seed, humans + machines)]
        assert find_warned_cues(texts[:humans], texts[humans:]) == []


def test_group_specific_cue_is_not_reported():
    lengths = random.Random(0).sample(range(5, 45), 40)
    texts = [text for length in lengths for text in make_texts(length, 12, (length, length))]
    assert find_warned_cues(texts[:240], texts[240:], group_size=12) == []
    assert find_warned_cues(texts[:240], texts[240:]) == ["length in words"]


def test_large_group_does_not_hide_shortcut():
    documents = [Document("", text, "human", "book" if n < 150 else None) for n, text in enumerate(make_texts(0, 180))]
    documents += [Document("", text[:-1], "machine") for text in make_texts(1, 30)]
    assert [shortcut.cue for shortcut in corpus_statistics(documents).shortcuts if shortcut.warning] == [
        "no final punctuation"
    ]


def test_stats_command_warns_only_for_generator_with_shortcut(tmp_path):
    (tmp_path / "human.txt").write_text("\n".join(make_texts(0, 40)))
    rows = [{"text": text, "generator": "fair"} for text in make_texts(1, 40)]
    rows += [{"text": text[:-1], "generator": "cut"} for text in make_texts(2, 40)]
    (tmp_path / "made").mkdir()
    (tmp_path / "made/texts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = ["--human", f"{tmp_path}/human.txt", "--lines", "--machine", f"{tmp_path}/made"]
    arguments += ["--out", f"{tmp_path}/made"]
    table_result, json_result = (
        CliRunner().invoke(stats, arguments + extra_arguments, catch_exceptions=False)
        for extra_arguments in ([], ["--json"])
    )
    report = json.loads(json_result.stdout)
    assert report == json.loads((tmp_path / "made/statistics.json").read_text())
    assert {column["name"]: column["texts"] for column in report["columns"]} == {"human": 40, "cut": 40, "fair": 40}
    assert report["warnings"] == [
        'The cue "no final punctuation" alone tells cut from human text, with AUROC 1.00 and balanced accuracy 100%. '
        "It has 100.0 in 100 texts, and human text 0.0. End the texts of both classes at a whole sentence."
    ]
    assert (table_result.exit_code, table_result.stderr.splitlines()[0]) == (0, f"Warning: {report['warnings'][0]}")
    assert (tmp_path / "made/statistics.md").read_text().startswith(f"{table_result.stdout}\n## Warnings")
