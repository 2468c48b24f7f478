import json
import re
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from transformers import AutoTokenizer

from tda.encoder.models.hub import from_pretrained
from tda.encoder.settings import DEFAULT_ENCODER
from tda.studies import demo_corpus
from tda.studies.demo_corpus import build_demo_corpus, extract_human_passages, normalize_prose


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.fixture(scope="module")
def corpus_and_progress(tmp_path_factory):
    progress = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo_corpus, "LABELLED_PAIRS", 4)
        patch.setattr(demo_corpus, "UNLABELLED_PAIRS", 1)
        corpus = build_demo_corpus(str(tmp_path_factory.mktemp("demo") / "new"), lambda *step: progress.append(step))
    return corpus, progress


@pytest.mark.model
def test_pair_shares_prefix_length_and_formatting(corpus_and_progress):
    corpus, progress = corpus_and_progress
    rows = read_rows(corpus.labelled)
    tokenizer = from_pretrained(AutoTokenizer, DEFAULT_ENCODER)

    assert progress == [(5, 5)]
    assert len({row["id"] for row in rows}) == len(rows) == 2 * len({row["group"] for row in rows}) > 0
    for human, machine in zip(rows[::2], rows[1::2], strict=True):
        assert list(human) == list(machine) == ["id", "text", "label", "group", "generator", "domain"]
        assert (human["label"], machine["label"]) == ("human", "machine")
        assert human["group"] == machine["group"]
        assert human["text"] != machine["text"]
        assert human["text"].split()[:5] == machine["text"].split()[:5]
        assert 40 <= len(tokenizer.tokenize(human["text"])) == len(tokenizer.tokenize(machine["text"])) <= 80
        assert re.fullmatch(r"[A-Za-z0-9,.;?!' -]+", human["text"] + machine["text"])


def test_unlabelled_file_is_disjoint_and_has_labels_only_in_ids(corpus_and_progress):
    corpus, _ = corpus_and_progress
    rows = read_rows(corpus.unlabelled)
    manual = extract_human_passages(topics).values()

    assert [list(row) for row in rows] == [["id", "text"]] * 2
    in_manual = {row["id"][4:]: any(passage.startswith(row["text"]) for passage in manual) for row in rows}
    assert in_manual == {"human": True, "machine": False}
    assert not {row["text"][:30] for row in rows} & {row["text"][:30] for row in read_rows(corpus.labelled)}


def test_build_demo_corpus_reuses_existing_files(corpus_and_progress):
    corpus, _ = corpus_and_progress
    before = Path(corpus.labelled).read_bytes()
    progress = []

    assert build_demo_corpus(str(Path(corpus.labelled).parent), lambda *step: progress.append(step)) == corpus
    assert progress == []
    assert Path(corpus.labelled).read_bytes() == before


def test_build_demo_corpus_rebuilds_partial_corpus_on_s3(corpus_and_progress, s3, monkeypatch):
    rows = read_rows(corpus_and_progress[0].labelled)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    monkeypatch.setattr(demo_corpus, "UNLABELLED_PAIRS", 1)
    monkeypatch.setattr(demo_corpus, "_make_rows", lambda on_progress: rows)
    s3.put("unlabelled.jsonl", b"left by a killed run")

    corpus = build_demo_corpus(f"{s3.uri}/")

    assert (corpus.labelled, corpus.unlabelled) == (f"{s3.uri}/labelled.jsonl", f"{s3.uri}/unlabelled.jsonl")
    assert [json.loads(line) for line in s3.get("labelled.jsonl").splitlines()] == rows[2:]
    assert [json.loads(line)["id"] for line in s3.get("unlabelled.jsonl").splitlines()] == [
        rows[0]["id"],
        rows[1]["id"],
    ]


def test_installed_python_manual_has_enough_passages():
    assert len(extract_human_passages(topics)) >= demo_corpus.LABELLED_PAIRS + demo_corpus.UNLABELLED_PAIRS


def test_passages_skip_headings_code_tables_and_repeated_paragraphs():
    first = "One two three four five six\n" + "seven " * 40 + "end."
    second = "Another paragraph\n" + "follows " * 40 + "it."
    others = ["A heading\n*********", "Try this:\n>>> import os.", "Name    Meaning\nleft    right.", "x = f(\n  y)"]
    topic = "\n\n".join([first, *others, second])

    assert extract_human_passages({"a": topic, "b": f"{second}\n\n{first}"}) == {
        "One two three four five six": " ".join(f"{first} {second}".split())
    }


def test_normalize_prose_removes_markup_and_line_breaks():
    text = "If *x*\N{RIGHT SINGLE QUOTATION MARK}s class has \"__get__()\",\n\nuse 'it' (see a.b)."
    assert normalize_prose(text) == "If x's class has get, use it see a.b."
