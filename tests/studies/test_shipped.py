"""The build of the shipped detectors, on generated rows and tiny models."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from tda.detectors.methods.cache import StageCache
from tda.detectors.methods.ensemble.ngram_training import NgramSettings
from tda.detectors.methods.ensemble.trainer import SIGNALS_BY_METHOD
from tda.studies.shipped import rounds
from tda.studies.shipped.continuations import ContinuationSet, generate_continuations
from tda.studies.shipped.corpus import build_corpus, get_column, get_family, split_sources
from tda.studies.shipped.measure import ScoredSample, sample_strata
from tda.workflows.extract.job import ExtractOptions
from tda.workflows.train.ensemble import make_recipe_settings
from tests.support import tiny_models


def make_row(text, label="human", group=None, source="first", **fields):
    row = {"id": text[:60], "text": text, "label": label, "generator": label, "domain": "domain", "group": group}
    return row | {"file": source, "source": source} | fields


def test_build_corpus_drops_duplicate_human_text_and_links_groups():
    human = tiny_models.make_text(0, words=60)
    rows = [
        make_row(human, group="a"),
        make_row(human.upper()[:200], group="b", source="second"),
        make_row(tiny_models.make_text(1, "machine"), "machine", group="b", source="second"),
        make_row(tiny_models.make_text(2, "machine"), "machine", group="c", source="second"),
    ]
    corpus = build_corpus(rows)
    assert corpus["group"].to_pylist() == ["a", "b", "c"]
    assert corpus["cluster"][0] == corpus["cluster"][1] != corpus["cluster"][2]
    kept, left_out = split_sources(corpus, ["second"])
    assert (kept["group"].to_pylist(), left_out["group"].to_pylist()) == (["a"], ["c"])


def test_build_corpus_removes_human_prompt_from_continuation():
    human, continuation = tiny_models.make_text(0), tiny_models.make_text(0, "machine")
    prompt = " ".join(human.split()[:15])
    corpus = build_corpus([make_row(human, group="a"), make_row(f"{prompt} {continuation}", "machine", group="a")])
    assert corpus["clean_text"].to_pylist() == [human, continuation]


@pytest.mark.parametrize(
    ("fields", "family"),
    [
        ({"file": "hart"}, "chat"),
        ({"file": "hart-edited", "edit": "humanized"}, "chat"),
        ({"file": "hart-edited", "edit": "polished"}, "edited"),
        ({"file": "gpt2xl-samples", "decoding": "top-k 40"}, "base"),
        ({"file": "gpt2xl-samples", "decoding": "pure"}, "loose"),
    ],
)
def test_get_family(fields, family):
    assert get_family(make_row("text", "machine", **fields)) == family


def test_scored_sample_counts_unscored_machine_texts_as_misses_and_skips_unscored_human_texts():
    labels = ["human"] * 3 + ["machine"] * 3
    table = build_corpus(make_row(tiny_models.make_text(index, label), label) for index, label in enumerate(labels))
    scores = np.float32([0, 1, np.nan, 2, -1, np.nan])
    sample = ScoredSample(table, scores, np.float32([0.5, 0.01, np.nan, 0.0005, 0.9, np.nan]))
    assert sample.summarize_flags()["by_stratum"] == {
        "first: chat": {"texts": 3, "unscored": 1, "flagged": 1, "flagged_at_low_rate": 1},
        "first: human": {"texts": 2, "unscored": 1, "flagged": 1, "flagged_at_low_rate": 0},
    }
    assert sample.summarize_ranking() == {"first: chat": pytest.approx({"auroc": 1 / 3, "recall": 1 / 3})}
    assert len(sample.select_rows(sample_strata(table, 2)).scores) == 4


def test_continuations_inherit_the_split_of_their_prompts_and_are_cached(tmp_path):
    corpus = build_corpus(make_row(tiny_models.make_text(index)) for index in range(24))
    model = tiny_models.save_word_model(tmp_path / "model")
    continuation_sets = [ContinuationSet(model, 1, 5, 1.2, batch_count=1)]
    messages = []
    rows = generate_continuations(corpus, tmp_path / "cache", messages.append, continuation_sets)

    assert rows.schema == corpus.schema
    assert set(rows["family"].to_pylist()) == {"base"}
    prompts = corpus.filter(pc.field("split") != "test")
    assert len(prompts) < len(corpus)
    assert rows.select(["group", "split"]).sort_by("group") == prompts.select(["group", "split"]).sort_by("group")
    assert set(" ".join(rows["clean_text"].to_pylist()).split()).isdisjoint(tiny_models.WORDS["human"])
    assert generate_continuations(corpus, tmp_path / "cache", messages.append, continuation_sets) == rows
    assert len(messages) == 1


@pytest.mark.extended
def test_training_round_calibrates_on_human_test_texts_at_every_length(tmp_path, tiny_encoder, monkeypatch):
    monkeypatch.setattr(rounds, "SCOPE", replace(rounds.SCOPE, content_types=None))
    labels = ["human", "human", "machine"] * 100
    corpus = build_corpus(
        make_row(tiny_models.make_text(index, label, words=300), label) for index, label in enumerate(labels)
    )
    splits = np.repeat(["train", "validation", "test"], [90, 30, 180])
    corpus = corpus.drop_columns("split").append_column("split", pa.array(splits))
    settings = make_recipe_settings("default", ExtractOptions(tiny_encoder, "float32"))
    settings = replace(settings, step_count=5, ngrams=NgramSettings(1 << 12))
    training_round = rounds.TrainingRound(corpus, settings, StageCache(str(tmp_path)), lambda _: None)

    detector = training_round.get_detector(SIGNALS_BY_METHOD["default"])
    test_rows = corpus.filter(pc.field("split") == "test")
    is_human = get_column(test_rows, "label") == "human"
    assert set(detector.calibration.keys) == set(get_column(test_rows, "text_key")[is_human])
    assert set(detector.calibration.keys).isdisjoint([*detector.seen.train, *detector.seen.validation])
    assert {reference.band for reference in detector.calibration.references} == {0, 1, 2, 3, 4}
    scores, token_counts = training_round.score_texts(detector, test_rows["text"].to_pylist())
    is_flagged = detector.calibration.compute_p_values(scores, token_counts) <= 0.01
    assert is_flagged[~is_human].all()
    assert is_flagged[is_human].mean() <= 0.01
