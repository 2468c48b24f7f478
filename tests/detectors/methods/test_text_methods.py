import numpy as np
import pytest
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification

import tda
from tda.detectors.data.texts import LabelledTextTokenizer
from tda.detectors.file import save_detector
from tda.detectors.methods.finetuned import fitting
from tda.detectors.methods.registry import METHODS
from tda.detectors.methods.tfidf import fit_tfidf
from tda.encoder.models.hub import from_pretrained
from tda.encoder.models.masked import PseudoLikelihood, load_masked_model
from tda.encoder.settings import DEFAULT_ENCODER, WindowSettings
from tda.errors import TdaError, UsageError
from tests.support import tiny_models
from tests.support.datasets.fit_inputs import make_tokenized_inputs

WINDOWS = WindowSettings(tokens=32, max_windows=2)
UNSEEN_TEXTS = [row["text"] for row in tiny_models.make_rows(range(500, 520))]
pytestmark = pytest.mark.usefixtures("float32")


@pytest.fixture(scope="module")
def text_tokenizer(tiny_masked_encoder):
    return LabelledTextTokenizer(tiny_masked_encoder, WINDOWS, "float32")


def tokenize_rows(text_tokenizer, indices):
    return text_tokenizer.tokenize_texts(
        [row["text"] for row in tiny_models.make_rows(indices)], np.array(indices) % 2 == 1
    )


def fit_baseline(text_tokenizer, method, work_directory, on_step=lambda step: None, **settings):
    train, validation = (tokenize_rows(text_tokenizer, indices) for indices in (range(48), range(100, 120)))
    method_settings = METHODS[method].build_settings(settings)
    inputs = make_tokenized_inputs(text_tokenizer, train, validation, method_settings, work_directory, on_step)
    result = METHODS[method].on_texts.fit_detector(inputs)
    return result.detector, result.setting


def compute_window_scores(detector, texts):
    return [window["score"] for windows in detector.score(texts)["windows"].to_pylist() for window in windows]


def compute_masked_log_probability(model, ids, mask_token, stride):
    """Reference implementation: one window, the whole vocabulary at every position, and no padding."""
    total = 0
    for phase in range(stride):
        positions = list(range(1 + phase, len(ids) - 1, stride))
        masked = torch.tensor(ids)
        masked[positions] = mask_token
        log_probabilities = model(masked[None]).logits[0].log_softmax(-1)
        total += sum(log_probabilities[position, ids[position]].item() for position in positions)
    return total


@pytest.mark.model
@pytest.mark.parametrize(("name", "passes"), [(DEFAULT_ENCODER, 0), ("distilbert/distilbert-base-uncased", 3)])
@torch.inference_mode()
def test_pseudo_likelihood_matches_transformers_in_padded_batch(name, passes):
    text_tokenizer = LabelledTextTokenizer(name, WINDOWS)
    ids, lengths, *_ = text_tokenizer.tokenize_texts(["The [MASK] sat down.", "Hi"], np.zeros(2, bool)).tokens
    mask = text_tokenizer.tokenizer.mask_token_id
    reference_model = from_pretrained(AutoModelForMaskedLM, name)
    expected = [
        compute_masked_log_probability(reference_model, row[:n].tolist(), mask, passes or n - 2)
        for row, n in zip(ids, lengths, strict=True)
    ]
    assert PseudoLikelihood(load_masked_model(name), mask, passes)(ids, lengths) == pytest.approx(expected, abs=2e-3)


@torch.inference_mode()
def test_slor_subtracts_unigram_log_probability_and_divides_by_length(text_tokenizer, tiny_masked_encoder, tmp_path):
    detector, _ = fit_baseline(text_tokenizer, "slor", tmp_path)
    tokenizer, text = text_tokenizer.tokenizer, "the old river will leverage 7 zebras, overall"
    train_tokens = [
        token
        for row, n in zip(*tokenize_rows(text_tokenizer, range(48)).tokens[:2], strict=True)
        for token in row[1 : n - 1]
    ]
    ids = tokenizer.encode(text)
    unigram = sum(np.log((train_tokens.count(token) + 1) / (len(train_tokens) + len(tokenizer))) for token in ids[1:-1])
    reference_model = from_pretrained(AutoModelForMaskedLM, tiny_masked_encoder)
    slor = (compute_masked_log_probability(reference_model, ids, tokenizer.mask_token_id, 8) - unigram) / (len(ids) - 2)
    assert compute_window_scores(detector, [text]) == pytest.approx([slor], abs=1e-3)

    tuned = detector.fit_output_scale(slor + np.array([-3, -1, 1, 3.0]), np.array([1, 1, 0, 0], bool), np.ones(4))
    below, at, above = tuned.score_windows(np.float32([[slor - 1], [slor], [slor + 1]]))
    assert (below > 0.1, at, above < -0.1) == (True, pytest.approx(0, abs=1e-3), True)
    assert tuned.extraction == detector.extraction
    assert tuned.weights_hash != detector.weights_hash


def test_slor_rejects_encoder_without_masked_head(tiny_encoder, tmp_path):
    with pytest.raises(UsageError, match="cannot predict masked tokens"):
        fit_baseline(LabelledTextTokenizer(tiny_encoder, WINDOWS), "slor", tmp_path)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_tfidf_matches_scikit_learn_at_best_cell(text_tokenizer):
    train = tokenize_rows(text_tokenizer, range(48))
    detector, cell = fit_tfidf(
        train, tokenize_rows(text_tokenizer, range(100, 120)), extraction=text_tokenizer.extraction, min_tokens=1
    )
    vectoriser = TfidfVectorizer(ngram_range=(1, 2), min_df=2)
    model = LogisticRegression(alpha=1 / cell.c, max_iter=cell.max_iter)
    model.fit(vectoriser.fit_transform(train.windows.passages), train.window_labels, train.windows.token_fractions)
    texts = [*UNSEEN_TEXTS, "Nothing known here."]
    passages = text_tokenizer.tokenize_texts(texts, np.zeros(len(texts), bool)).windows.passages
    assert len(detector.terms) == len(vectoriser.vocabulary_)
    assert compute_window_scores(detector, texts) == pytest.approx(
        model.decision_function(vectoriser.transform(passages)), abs=2e-3
    )


def test_fine_tuning_trains_every_layer_and_keeps_the_best_rate(text_tokenizer, tiny_masked_encoder, tmp_path):
    detector, setting = fit_baseline(text_tokenizer, "finetune", tmp_path, learning_rates=(1e-9, 0.02), epochs=3)
    before = from_pretrained(AutoModelForSequenceClassification, tiny_masked_encoder, num_labels=1).state_dict()
    assert setting.startswith("learning rate 0.02")
    assert not [name for name, array in detector.weights.items() if np.array_equal(array, before[name])]
    assert ((detector.score(UNSEEN_TEXTS)["score"].to_numpy() > 0) == np.arange(20) % 2).mean() >= 0.9


def test_fine_tuning_stops_early_and_resumes_to_the_same_weights(text_tokenizer, tmp_path, monkeypatch):
    settings = {"learning_rates": (1e-9, 0.02), "epochs": 4}
    steps, resumed_steps = [], []
    uninterrupted, setting = fit_baseline(text_tokenizer, "finetune", tmp_path / "whole", steps.append, **settings)
    assert sum("1e-09" in step for step in steps) == 6  # stops early after the second of four epochs

    def raise_in_second_trial(step):
        if step == steps[10]:
            raise KeyboardInterrupt

    monkeypatch.setattr("tda.detectors.methods.checkpoint.CHECKPOINT_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        fit_baseline(text_tokenizer, "finetune", tmp_path / "cut", raise_in_second_trial, **settings)
    resumed, resumed_setting = fit_baseline(
        text_tokenizer, "finetune", tmp_path / "cut", resumed_steps.append, **settings
    )
    assert resumed_steps == steps[11:]
    assert (resumed.weights_hash, resumed_setting) == (uninterrupted.weights_hash, setting)
    assert not list(tmp_path.rglob("checkpoint*"))
    assert (
        fit_baseline(text_tokenizer, "finetune", tmp_path / "cut", pytest.fail, **settings)[0].weights_hash
        == uninterrupted.weights_hash
    )


def test_overwritten_encoder_is_fine_tuned_again(tmp_path):
    def compute_weights_hash(seed):
        encoder = tiny_models.save_encoder(tmp_path / "encoder", seed)
        return fit_baseline(LabelledTextTokenizer(encoder, WINDOWS), "finetune", tmp_path / "work", epochs=1)[
            0
        ].weights_hash

    assert compute_weights_hash(seed=0) != compute_weights_hash(seed=1)


def test_fine_tuning_raises_if_every_rate_diverges(text_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "_WEIGHT_DECAY", 1e30)
    with pytest.raises(TdaError, match="diverged at every learning rate"):
        fit_baseline(text_tokenizer, "finetune", tmp_path, learning_rates=(1.0,))


@pytest.mark.parametrize("method", ["tfidf", "slor", "finetune"])
@pytest.mark.model
def test_saved_baseline_scores_are_independent_of_batch(text_tokenizer, method, tmp_path):
    detector, _ = fit_baseline(text_tokenizer, method, tmp_path / "work")
    save_detector(detector, tmp_path / "saved")
    loaded = tda.load_detector(tmp_path / "saved")
    table = loaded.score(["short", None, *UNSEEN_TEXTS[:3]])
    assert table["status"].to_pylist() == ["ok", "empty", "ok", "ok", "ok"]
    single_scores = [detector.score(text)["score"][0].as_py() for text in ("short", *UNSEEN_TEXTS[:3])]
    assert table["score"].drop_null().to_pylist() == pytest.approx(single_scores, abs=1e-3)
    assert loaded.weights_hash == detector.weights_hash
    assert not any(b"river" in file.read_bytes() for file in (tmp_path / "saved").iterdir())
    with pytest.raises(UsageError, match="Pass --encoder"):
        tda.load_detector(tmp_path / "saved", encoder="distilbert/distilbert-base-uncased").score("text")
