"""Every model halves its batch when the GPU is out of memory, and ignores the caller's matmul precision."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tda.corpus.generate.generator import TextGenerator
from tda.corpus.generate.jobs import SamplingJob
from tda.corpus.generate.sampling import SamplingSettings
from tda.encoder.batches import CorePool
from tda.encoder.extractor import EncoderFeatureExtractor
from tda.encoder.inference import run_inference
from tda.encoder.models.bert import Encoder, hash_model
from tda.encoder.models.causal import LanguageModel
from tda.encoder.models.token_states import compute_token_nodes
from tda.encoder.output_extractor import ModelOutputExtractor
from tda.encoder.settings import ColumnSettings, WindowSettings
from tda.encoder.window_steps import TokenBatch
from tests.support import tiny_models

TEXTS = [tiny_models.make_text(index, words=5 + index) for index in range(5)]


def build_computation(name, encoder_name, language_model):
    """Return a function that runs the model `name` on a batch of `TEXTS`."""
    if name == "likelihoods":
        model = LanguageModel(language_model, torch.device("cpu"), 128)
        return lambda: model.compute_values(TEXTS, CorePool(1))
    if name == "generator":
        generator = TextGenerator(language_model)
        return lambda: [
            hash(text) % 1000 for text in generator.continue_texts(TEXTS, SamplingSettings(max_new_tokens=4))
        ]
    encoder = Encoder(encoder_name, "float32")
    extractor = EncoderFeatureExtractor(encoder, WindowSettings(), ColumnSettings(("hidden",)), threads=1)
    if name == "token states":
        windows, ids = extractor.splitter.split_texts(TEXTS, 1)
        return lambda: np.concatenate(compute_token_nodes(encoder, TokenBatch(ids, windows.tokens)))["state"]
    if name == "output":
        embedding = torch.nn.Embedding(len(encoder.tokenizer), 1).requires_grad_(False)

        def compute_output(tokens):
            return embedding(torch.from_numpy(tokens.ids)).sum((1, 2)).numpy()

        arguments = (extractor.extraction, extractor.splitter, compute_output, 1, torch.device("cpu"), 1)
        extractor = ModelOutputExtractor(*arguments)
    return lambda: extractor.extract_features(TEXTS, 1)[1]


@pytest.mark.parametrize("name", ["features", "likelihoods", "generator", "token states", "output"])
def test_out_of_memory_halves_batch_and_keeps_values(name, tiny_encoder, tiny_language_model, monkeypatch):
    compute = build_computation(name, tiny_encoder, tiny_language_model)
    expected, embed, rejected_sizes = compute(), torch.nn.functional.embedding, []

    def embed_with_memory_limit(ids, *arguments, **options):
        if ids.ndim == 2 and len(ids) > 2:
            rejected_sizes.append(len(ids))
            raise torch.OutOfMemoryError
        return embed(ids, *arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "embedding", embed_with_memory_limit)
    np.testing.assert_allclose(compute(), expected, atol=5e-3)
    assert rejected_sizes == [5, 3]


@pytest.mark.parametrize("uses_backend_setting", [False, True])
def test_tf32_is_disabled_during_inference_and_restored(uses_backend_setting):
    matmul = torch.backends.cuda.matmul
    try:
        if uses_backend_setting:
            matmul.fp32_precision = "tf32"
        else:
            torch.set_float32_matmul_precision("high")
        assert run_inference(lambda _: matmul.allow_tf32, np.arange(1)) == [False]
        assert matmul.fp32_precision == "tf32"
        assert uses_backend_setting or torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_generation_resumes_with_hash_from_any_device(tiny_language_model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny_language_model)
    gpu_model = AutoModelForCausalLM.from_pretrained(tiny_language_model, dtype=torch.bfloat16)
    gpu_model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    job = SamplingJob(str(tmp_path), SamplingSettings())
    for stored_hash in (hash_model([gpu_model], tokenizer), hash_model([gpu_model], tokenizer, torch.bfloat16)):
        assert job.load_model({"generator_weights": stored_hash}, 1).settings["generator_weights"] == stored_hash
    assert job.load_model({"generator_weights": "other"}, 1).settings["generator_weights"] != "other"
