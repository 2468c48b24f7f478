"""The `external` family: the score of a published sequence classifier."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import pipeline

from tda.encoder.batches import CorePool
from tda.encoder.extractor import EncoderFeatureExtractor
from tda.encoder.models.bert import Encoder
from tda.encoder.models.external import ExternalClassifier
from tda.encoder.settings import EXTERNAL_COLUMNS, ROBERTA_DETECTOR, ColumnSettings, ExtractionConfig, WindowSettings
from tda.errors import UsageError
from tests.support import tiny_models

PASSAGES = ["Rain again", "The ferry left at dawn, and by noon we could no longer see the harbour.", "A"]


def compute_scores(model, passages):
    return ExternalClassifier(model, torch.device("cpu"), 128).compute_values(passages, CorePool(1))[:, 0]


def compute_pipeline_log_odds(model, label):
    results = pipeline("text-classification", model, top_k=None, device="cpu")(PASSAGES)
    probabilities = np.array([item["score"] for result in results for item in result if item["label"] == label])
    return np.log(probabilities / (1 - probabilities))


@pytest.mark.model
def test_roberta_detector_matches_unbatched_pipeline():
    expected = compute_pipeline_log_odds(ROBERTA_DETECTOR, "Fake")
    assert compute_scores(ROBERTA_DETECTOR, PASSAGES) == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize("label_count", [1, 2, 3])
def test_score_is_log_odds_of_first_label(tmp_path, label_count):
    model = tiny_models.save_encoder(tmp_path, label_count=label_count)
    assert compute_scores(model, PASSAGES) == pytest.approx(compute_pipeline_log_odds(model, "LABEL_0"), abs=1e-3)


def test_passage_is_truncated_to_model_length(tmp_path):
    model = tiny_models.save_encoder(tmp_path, label_count=2)
    first, second = compute_scores(model, ["river " * 200, "river " * 200 + "innovation"])
    assert first == pytest.approx(second, abs=1e-5)


def test_model_without_classification_head_is_rejected(tiny_encoder):
    with pytest.raises(UsageError, match="is not a BERT-family sequence classifier"):
        compute_scores(tiny_encoder, PASSAGES)


def test_extractor_stores_column_and_rejects_other_weights(tmp_path, tiny_encoder):
    model, other_model = (tiny_models.save_encoder(tmp_path / f"{seed}", seed, label_count=2) for seed in (0, 1))
    columns = ColumnSettings(("hidden",), external_classifier=model)
    extractor = EncoderFeatureExtractor(Encoder(tiny_encoder), WindowSettings(32), columns)
    windows, values = extractor.extract_features([tiny_models.make_text(1), tiny_models.make_text(2, "machine")], 2)
    assert columns.get_column_names(extractor.encoder.identity)[-1:] == list(EXTERNAL_COLUMNS)
    assert values[:, -1] == pytest.approx(compute_scores(model, windows.passages), abs=1e-4)

    stored = ExtractionConfig.from_json(extractor.extraction.to_json())
    assert (stored, stored.columns.external_classifier) == (extractor.extraction, model)
    moved = replace(stored, columns=replace(stored.columns, external_classifier=other_model))
    with pytest.raises(UsageError, match="Pass --external-classifier with the original name"):
        EncoderFeatureExtractor.load(moved, EXTERNAL_COLUMNS, extractor.encoder)
