import json
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest

import tda
from tda.corpus.statistics.counts import extract_words
from tda.detectors.data.rows import compute_key
from tda.studies.token_graph.sweep import measure_repetition
from tda.text.sentences import iter_sentences
from tests.support import tiny_models
from tests.support.cli_runner import run_commands

pytestmark = pytest.mark.extended


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def study_outputs(tmp_path_factory, tiny_encoder, tiny_word_model):
    """Run the commands from articles to a scan, then the sweep and the study."""
    directory = tmp_path_factory.mktemp("token-graph")
    articles, passages, corpus = (directory / f"{name}.jsonl" for name in ("articles", "passages", "corpus"))
    rows = [{"id": f"a{n}", "text": tiny_models.make_article(n, 10), "title": f"t{n}"} for n in range(50)]
    articles.write_text("\n".join(map(json.dumps, rows)))
    generator_options = ["--model", tiny_word_model, "--max-new-tokens", 120, "--cpus", 1]
    encoders = ["--encoder", tiny_encoder, "--gcn-encoder", tiny_encoder]
    train_command = ["train", corpus, "--method", "gcn", "--encoder", tiny_encoder, "--window-tokens", 128, "--cpus", 1]
    generate_command = [
        "corpus",
        "generate",
        passages,
        "--out",
        corpus,
        "--keep",
        "title",
        "--name",
        "tiny",
        *generator_options,
    ]
    methods = ["--methods", "gcn,gcn-attention,tfidf", "--epochs", 12]
    outputs = run_commands(
        ["corpus", "clean", articles, "--out", passages, "--keep", "title"],
        generate_command,
        generate_command,
        [*train_command, "--out", directory / "detector", "--epochs", 30],
        ["scan", corpus, "--detector", directory / "detector", "--out", directory / "scan", "--cpus", 1],
        [
            "corpus",
            "sweep",
            articles,
            "--out",
            directory / "study",
            "--temperatures",
            0.8,
            "--top-ks",
            40,
            *generator_options,
        ],
        [
            "study",
            "gcn",
            articles,
            "--out",
            directory / "study",
            "--passages",
            40,
            *encoders,
            *methods,
            *generator_options,
        ],
    )
    return SimpleNamespace(directory=directory, outputs=outputs, passages=read_rows(passages), corpus=read_rows(corpus))


@pytest.mark.ray
def test_corpus_generate_pairs_passages_with_continuations(study_outputs):
    assert study_outputs.corpus[::2] == study_outputs.passages
    for human, machine in zip(study_outputs.corpus[::2], study_outputs.corpus[1::2], strict=True):
        prompt = next(iter_sentences(human["text"]))
        expected_fields = {"id": f"{human['id']}/tiny", "label": "machine", "generator": "tiny", "prompt": prompt}
        assert machine == human | expected_fields | {"text": machine["text"]}
        assert machine["text"].startswith(prompt)
        assert len(list(iter_sentences(machine["text"]))) == 5
    assert "100 human and 100 machine passages" in study_outputs.outputs[2]
    assert "starting Ray" not in study_outputs.outputs[2]


@pytest.mark.ray
def test_gcn_trains_on_80_percent_and_scan_matches_score(study_outputs):
    detector = tda.load_detector(study_outputs.directory / "detector")
    assert (len(detector.seen.train), len(detector.seen.validation)) == (160, 20)
    assert (study_outputs.directory / "detector/gcn-learning.png").read_bytes().startswith(b"\x89PNG")
    scanned = pq.read_table(study_outputs.directory / "scan/scores").sort_by("row")["score"]
    expected = detector.score([row["text"] for row in study_outputs.corpus])["score"]
    np.testing.assert_allclose(scanned, expected, atol=0.05)
    assert np.mean((np.asarray(scanned) > 0) == [False, True] * 100) > 0.8


@pytest.mark.parametrize("generator", ["base", "fine-tuned"])
@pytest.mark.ray
def test_gcn_study_metrics_match_saved_detectors(study_outputs, generator):
    results = json.loads((study_outputs.directory / "study/gcn.json").read_text())
    corpus = read_rows(study_outputs.directory / f"study/corpora/{generator}.jsonl")
    assert [row["label"] for row in corpus] == ["human"] * 40 + ["machine"] * 40
    assert len({(row["group"], row["split"]) for row in corpus}) == len({row["group"] for row in corpus})
    assert results["generator"]["articles"] == 15

    test = [row for row in corpus if row["split"] == "test"]
    assert list(results["experiments"][generator]["methods"]) == ["gcn", "gcn-attention", "tfidf"]
    for metrics in results["experiments"][generator]["methods"].values():
        scores = tda.load_detector(metrics["detector"]).score([row["text"] for row in test])["score"]
        is_correct = (np.asarray(scores) > 0) == [row["label"] == "machine" for row in test]
        assert (metrics["rows"], metrics["accuracy"]) == (len(test), is_correct.mean())


@pytest.mark.ray
def test_sweep_diversity_matches_generated_texts(study_outputs):
    (cell,) = json.loads((study_outputs.directory / "study/sweep.json").read_text())["cells"]
    texts = sorted(study_outputs.corpus[::2], key=lambda row: compute_key(row["text"]))[:50]
    words = [
        extract_words(row["text"])
        for row in study_outputs.corpus[1::2]
        if row["id"][:-5] in {passage["id"] for passage in texts}
    ]
    assert (cell["texts"], cell["diversity"]) == (
        50,
        pytest.approx(np.mean([len(set(text_words)) / len(text_words) for text_words in words])),
    )


def test_measure_repetition_matches_known_values():
    looping, varied, empty = measure_repetition([["a b a b a b"], ["a b c d", "a b e"], []])
    assert looping == {"texts": 1, "repetition": 0.5, "diversity": 1 / 3, "variety": 0.4}
    assert varied == {"texts": 2, "repetition": 0, "diversity": 1, "variety": 0.8}
    assert empty == {"texts": 0}
