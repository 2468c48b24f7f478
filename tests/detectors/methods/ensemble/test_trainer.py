from dataclasses import replace

import numpy as np
import pytest
import torch

from tda.detectors.file import load_detector, save_detector
from tda.detectors.methods.cache import StageCache
from tda.detectors.methods.ensemble.finetuning import TokenClassifier, UpdateRule
from tda.detectors.methods.ensemble.ngram_training import NgramSettings, fit_ngrams
from tda.detectors.methods.ensemble.texts import cluster_generators
from tda.detectors.methods.ensemble.trainer import SIGNALS_BY_METHOD, load_window_splitter
from tda.encoder.window_steps import TokenBatch
from tda.errors import TdaError
from tests.detectors.methods.ensemble.corpora import make_texts, make_trainer
from tests.support import tiny_models

UNSEEN = make_texts(range(500, 540))


class Interrupted(Exception):
    pass


def load_classifier(trainer):
    model = TokenClassifier(trainer.settings.encoder, depth=2, class_count=2).eval()
    model.import_tensors(trainer.classifier)
    return model


@pytest.mark.parametrize("method", SIGNALS_BY_METHOD)
def test_stored_detector_scores_unseen_texts_as_in_training(trainer, tmp_path, method):
    signals = SIGNALS_BY_METHOD[method]
    detector = trainer.fit_detector(signals, min_tokens=8)
    save_detector(detector, tmp_path)
    loaded = load_detector(tmp_path)
    assert loaded.weights_hash == detector.weights_hash

    reader = loaded.load_reader(loaded.extraction.windows, None, "float32")
    _, features = reader.extract_features(UNSEEN.texts, max_windows=1)
    windows, ids = load_window_splitter(trainer.settings, signals).split_texts(UNSEEN.texts, 1)
    expected = trainer.compute_features(TokenBatch(ids, windows.tokens, windows.passages), detector.columns)
    assert loaded.score_windows(features) == pytest.approx(detector.score_windows(expected), abs=0.05)
    assert np.array_equal(loaded.score_windows(features) > 0, UNSEEN.classes)


def test_encoder_signal_equals_the_fine_tuned_model(trainer):
    windows, ids = trainer.window_splitter.split_texts(
        [tiny_models.make_text(1, label, words=60) for label in tiny_models.WORDS], 1
    )
    view = trainer.fit_view("encoder")
    features = trainer.compute_features(TokenBatch(ids, windows.tokens, windows.passages), view.columns)
    with torch.no_grad():
        logits, _ = load_classifier(trainer)(torch.from_numpy(ids).long())
    expected = (logits[:, 1:] - logits[:, :1]).numpy()
    assert view.network(view.standardiser(features, windows.tokens)) == pytest.approx(expected, abs=1e-3)


def test_token_scores_find_the_machine_half_of_a_window(trainer):
    text = " ".join([*tiny_models.WORDS["human"], *tiny_models.WORDS["machine"]])
    windows, ids = trainer.window_splitter.split_texts([text], 1)
    with torch.no_grad():
        _, logits = load_classifier(trainer)(torch.from_numpy(ids[:, : windows.tokens[0]]).long())
    human_logits, machine_logits = np.split(logits[0, 1:-1].numpy(), [len(tiny_models.WORDS["human"])])
    assert np.mean(machine_logits[:, None] > human_logits) > 0.8


@pytest.mark.extended
def test_interrupted_fine_tuning_resumes_to_the_same_weights(trainer, tiny_encoder, tmp_path, monkeypatch):
    def raise_at_step_20(message):
        if "step 20 of" in message:
            raise Interrupted

    monkeypatch.setattr("tda.detectors.methods.checkpoint.CHECKPOINT_SECONDS", -1)
    with pytest.raises(Interrupted):
        make_trainer(tmp_path, tiny_encoder, on_step=raise_at_step_20).classifier  # noqa: B018
    messages = []
    resumed = make_trainer(tmp_path, tiny_encoder, on_step=messages.append).classifier
    assert next(message for message in messages if "step" in message).startswith("fine-tuning step 21 of 100")
    assert all(np.array_equal(resumed[name], array) for name, array in trainer.classifier.items())

    messages.clear()
    assert make_trainer(tmp_path, tiny_encoder, on_step=messages.append).classifier.keys() == resumed.keys()
    assert messages == []


def test_muon_round_changes_only_matrices_and_resumes_to_the_same_weights(trainer, tmp_path, monkeypatch):
    def continue_training(name, on_step=lambda _: None):
        settings = replace(trainer.settings, step_count=6, update_rule=UpdateRule("muon", batch_count=2))
        changes = {"settings": settings, "cache": StageCache(str(tmp_path / name)), "on_step": on_step}
        return replace(trainer, get_initial_classifier=lambda: trainer.classifier, **changes).classifier

    def raise_at_step_3(message):
        if "step 3 of" in message:
            raise Interrupted

    expected = continue_training("uninterrupted")
    for name, array in trainer.classifier.items():
        if ".layer." in name or "_head." in name:
            assert np.allclose(expected[name], array, rtol=0, atol=1e-6) == (array.ndim == 1), name

    monkeypatch.setattr("tda.detectors.methods.checkpoint.CHECKPOINT_SECONDS", -1)
    with pytest.raises(Interrupted):
        continue_training("resumed", raise_at_step_3)
    messages = []
    resumed = continue_training("resumed", messages.append)
    assert next(message for message in messages if "step" in message).startswith("fine-tuning step 4 of 6")
    assert all(np.array_equal(resumed[name], array) for name, array in expected.items())


def test_shared_weights_are_stored_once(trainer, tmp_path):
    for method in ("default", "thorough"):
        save_detector(
            trainer.fit_detector(SIGNALS_BY_METHOD[method], min_tokens=8), tmp_path / method, share_weights=True
        )
    shared_paths = list((tmp_path / "shared").iterdir())
    assert len(shared_paths) == 3
    assert load_detector(tmp_path / "thorough").classifier.keys() == trainer.classifier.keys()
    shared_paths[0].unlink()
    with pytest.raises(TdaError, match=f"{shared_paths[0].name} is missing"):
        load_detector(tmp_path / "default")


def test_ngram_difficulty_is_high_for_machine_like_human_text():
    texts = make_texts(range(2000))
    classes = texts.classes.copy()
    classes[1::200] = 0
    difficulty = fit_ngrams(texts.texts, classes, texts.domain_indices, NgramSettings(1 << 12), seed=0).difficulty
    assert np.median(difficulty[1::200]) > 0.5 > np.quantile(difficulty[::2], 0.95)


def test_cluster_generators_groups_similar_vocabularies():
    words = [first + second for first in "abcdefghij" for second in "klmnopqrst"]
    vocabularies = {"": words, "first": words[:50], "second": words[:50], "third": words[50:]}
    generators, random = np.repeat(list(vocabularies), 120).astype(object), np.random.default_rng(0)
    texts = [" ".join(random.choice(vocabularies[name], 30)) for name in generators]
    families = cluster_generators(texts, generators != "", generators, np.full(len(texts), "", object))
    assert families["first"] == families["second"] != families["third"]
