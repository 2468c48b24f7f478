import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tda.encoder.extractor import EncoderFeatureExtractor
from tda.encoder.models.bert import Encoder
from tda.encoder.models.causal import LanguageModel
from tda.encoder.settings import (
    DEFAULT_LANGUAGE_MODEL,
    LENGTH_COLUMN,
    LIKELIHOOD_COLUMNS,
    ColumnSettings,
    ExtractionConfig,
    WindowSettings,
)
from tda.encoder.window_steps import TokenBatch
from tda.errors import UsageError
from tests.support import tiny_models

PASSAGES = ["The ferry left at dawn, and by noon we could no longer see the harbour.", "Rain again", "A"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def compute_likelihoods(model: LanguageModel, passages):
    values = np.empty((len(passages), len(LIKELIHOOD_COLUMNS)), np.float32)
    for indices, rows in map(model.compute_batch, model.iter_batches(passages)):
        values[indices] = rows
    return values


@pytest.mark.model
def test_statistics_match_unbatched_transformers_model():
    values = compute_likelihoods(LanguageModel(DEFAULT_LANGUAGE_MODEL, torch.device("cpu"), 128), PASSAGES)
    actual = dict(zip(LIKELIHOOD_COLUMNS, values[0], strict=True))
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_LANGUAGE_MODEL)
    ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(PASSAGES[0], add_special_tokens=False)]])
    with torch.no_grad():
        output = AutoModelForCausalLM.from_pretrained(DEFAULT_LANGUAGE_MODEL, dtype=torch.float32)(ids, labels=ids)
    logs = output.logits[0, :-1].double().log_softmax(-1)
    target_logs = logs.gather(1, ids[0, 1:, None])
    mean = (logs.exp() * logs).sum(1)
    variance = (logs.exp() * (logs - mean[:, None]) ** 2).sum(1)
    ranks = logs.argsort(1, descending=True).argsort(1).gather(1, ids[0, 1:, None]) + 1
    expected = {
        "log_probability": -output.loss,
        "entropy": -mean.mean(),
        "log_rank": ranks.double().log().mean(),
        "rank<=10": (ranks <= 10).double().mean(),
        "mass_above": (logs.exp() * (logs > target_logs)).sum(1).mean(),
        "curvature": (target_logs[:, 0] - mean).sum() / variance.sum().sqrt(),
    }
    for name, value in expected.items():
        assert actual[f"likelihood.{name}"] == pytest.approx(float(value), abs=2e-3), name
    assert np.isfinite(values).all()


@pytest.mark.parametrize("device", DEVICES)
def test_values_do_not_depend_on_batch_device_or_spacing(tiny_language_model, device):
    batched_values = compute_likelihoods(LanguageModel(tiny_language_model, torch.device(device), 128), PASSAGES)
    model = LanguageModel(tiny_language_model, torch.device("cpu"), 128)
    spaced_passages = [passage.replace(",", " ,").replace(".", " .") for passage in PASSAGES]
    assert np.vstack([compute_likelihoods(model, [passage]) for passage in spaced_passages]) == pytest.approx(
        batched_values, abs=1e-3
    )


def test_extractor_computes_column_subsets_directly_and_packed(tiny_encoder, tiny_language_model):
    columns = ColumnSettings(("barcode", "likelihood"), depth=1, language_model=tiny_language_model)
    full_extractor = EncoderFeatureExtractor(Encoder(tiny_encoder), WindowSettings(32), columns)
    texts = [tiny_models.make_text(1), "", tiny_models.make_text(2, "machine", 9)]
    windows, values = full_extractor.extract_features(texts, 2)
    names = columns.get_column_names(full_extractor.encoder.identity)
    assert (len(names), names[37]) == (38 + len(LIKELIHOOD_COLUMNS), "L0H1.h1_births<=0.7")

    for requested_columns in (["likelihood.entropy", LENGTH_COLUMN, "L0H1.h0_sum"], ["likelihood.state3"]):
        partial_extractor = EncoderFeatureExtractor.load(
            ExtractionConfig.from_json(full_extractor.extraction.to_json()), requested_columns, full_extractor.encoder
        )
        expected = np.column_stack(
            [windows.tokens if name == LENGTH_COLUMN else values[:, names.index(name)] for name in requested_columns]
        )
        assert partial_extractor.extract_features(texts, 2)[1] == pytest.approx(expected, abs=1e-4)
        tokens = TokenBatch(partial_extractor.splitter.split_texts(texts, 2)[1], windows.tokens, windows.passages)
        for packed_batch in partial_extractor.iter_packed_batches(tokens):
            assert packed_batch.compute_features(partial_extractor.plan) == pytest.approx(
                expected[packed_batch.window_indices], abs=1e-4
            )


def test_mismatched_weights_and_non_causal_models_are_rejected(tiny_encoder, tiny_language_model, tmp_path):
    columns = ColumnSettings(("likelihood",), language_model=tiny_language_model)
    stored = EncoderFeatureExtractor(Encoder(tiny_encoder), WindowSettings(), columns).extraction.to_json()
    stored["columns"]["language_model"] = tiny_models.save_language_model(tmp_path, seed=1)
    with pytest.raises(UsageError, match="not those of the language model"):
        EncoderFeatureExtractor.load(ExtractionConfig.from_json(stored), ["likelihood.entropy"], Encoder(tiny_encoder))
    with pytest.raises(UsageError, match="not a causal language model"):
        LanguageModel(tiny_encoder, torch.device("cpu"), 128)
