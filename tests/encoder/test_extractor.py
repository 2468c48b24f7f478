import numpy as np
import pytest
import torch
from transformers import AutoModel

from tda.encoder.extractor import EncoderFeatureExtractor
from tda.encoder.models.bert import Encoder
from tda.encoder.models.hub import from_pretrained
from tda.encoder.settings import ColumnSettings, WindowSettings
from tda.encoder.window_steps import TokenBatch
from tda.errors import TdaError, UsageError
from tda.features import from_attention
from tda.features.settings import FAMILIES, FeatureSettings
from tests.support import tiny_models

COLUMNS = ColumnSettings((*FAMILIES, "hidden"), FeatureSettings(pattern_thresholds=(0.1,)))
TEXTS = [tiny_models.make_text(index, words=5 + 9 * index) for index in range(20)]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def make_extractor(encoder_directory, device="cpu", **options) -> EncoderFeatureExtractor:
    return EncoderFeatureExtractor(
        Encoder(encoder_directory, "float32", torch.device(device)), WindowSettings(), COLUMNS, **options
    )


def assert_mostly_close(values, expected):
    """Allow rare mismatches: rounding can move a weight across a threshold, which changes a count."""
    assert np.isclose(values, expected, rtol=1e-3, atol=1e-3).mean() > 0.998


def compute_through_packed_batches(extractor: EncoderFeatureExtractor, texts):
    windows, ids = extractor.splitter.split_texts(texts, 4)
    values = np.full((len(ids), extractor.plan.width), np.nan, np.float32)
    for packed_batch in extractor.iter_packed_batches(TokenBatch(ids, windows.tokens)):
        values[packed_batch.window_indices] = packed_batch.compute_features(extractor.plan)
    return values


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def all_features(tiny_encoder):
    extractor = make_extractor(tiny_encoder)
    return COLUMNS.get_column_names(extractor.encoder.identity), extractor.extract_features(TEXTS, 4)[1]


@torch.inference_mode()
def test_columns_match_features_of_transformers_attention(tiny_encoder, device):
    extractor = make_extractor(tiny_encoder, device)
    names = COLUMNS.get_column_names(extractor.encoder.identity)
    row = extractor.extract_features([TEXTS[12], TEXTS[3]], 1)[1][1]

    ids = extractor.encoder.tokenizer(TEXTS[3], return_tensors="pt")["input_ids"]
    output = from_pretrained(AutoModel, tiny_encoder, attn_implementation="eager")(ids, output_attentions=True)
    tokens = extractor.encoder.tokenizer.convert_ids_to_tokens(ids[0].tolist())
    expected = {f"L1.hidden{unit}": value for unit, value in enumerate(output.last_hidden_state[0].mean(0).tolist())}
    for layer, maps in enumerate(output.attentions):
        for name, values in from_attention(maps[0], tokens, settings=COLUMNS.features).items():
            expected |= {f"L{layer}H{head}.{name}": value for head, value in enumerate(values)}
    assert dict(zip(names, row, strict=True)) == pytest.approx(expected, rel=1e-3, abs=1e-4)


@torch.inference_mode()
def test_cls_state_and_head_outputs_match_transformers(tiny_encoder, device):
    columns = ColumnSettings(("cls", "heads"))
    extractor = EncoderFeatureExtractor(
        Encoder(tiny_encoder, "float32", torch.device(device)), WindowSettings(), columns
    )
    row = extractor.extract_features([TEXTS[12], TEXTS[3]], 1)[1][1]

    model, outputs = from_pretrained(AutoModel, tiny_encoder), []
    for layer in model.encoder.layer:
        layer.attention.self.register_forward_hook(lambda module, inputs, output: outputs.append(output[0][0, 0]))
    state = model(**extractor.encoder.tokenizer(TEXTS[3], return_tensors="pt")).last_hidden_state[0, 0]
    expected = {f"L1.cls{unit}": value for unit, value in enumerate(state.tolist())}
    for layer, output in enumerate(outputs):
        expected |= {f"L{layer}H{unit // 8}.output{unit % 8}": value for unit, value in enumerate(output.tolist())}
    names = columns.get_column_names(extractor.encoder.identity)
    assert dict(zip(names, row, strict=True)) == pytest.approx(expected, rel=1e-3, abs=1e-4)


def test_packed_batches_equal_in_process_features(tiny_encoder, device, all_features):
    assert_mostly_close(compute_through_packed_batches(make_extractor(tiny_encoder, device), TEXTS), all_features[1])


def test_features_do_not_depend_on_batch(tiny_encoder, device, all_features):
    extractor = make_extractor(tiny_encoder, device)
    assert_mostly_close(np.vstack([extractor.extract_features([text], 4)[1] for text in TEXTS]), all_features[1])


def test_reference_engine_equals_fast_engine(tiny_encoder):
    fast, reference = (
        make_extractor(tiny_encoder, engine=name).extract_features(TEXTS[:3], 1)[1] for name in ("fast", "reference")
    )
    assert np.array_equal(fast, reference)


@pytest.mark.parametrize(
    ("requested_columns", "depth"),
    [
        (["L1H1.h1_sum", "L0H0.to_comma", "L0H1.cycles@0.05"], 2),
        (["L0H1.h0_mean"], 1),
        (["L0H0.to_next@0.1"], 1),
        (["L1.hidden3"], 2),
    ],
)
def test_requested_columns_run_only_required_layers(tiny_encoder, device, all_features, requested_columns, depth):
    names, values = all_features
    extractor = make_extractor(tiny_encoder, device, names=requested_columns)
    expected = values[:, [names.index(name) for name in requested_columns]]
    assert len(extractor.plan.layers) == depth
    assert_mostly_close(extractor.extract_features(TEXTS, 4)[1], expected)
    assert_mostly_close(compute_through_packed_batches(extractor, TEXTS), expected)


def limit_batches(monkeypatch, extractor: EncoderFeatureExtractor, max_batch_size):
    run = extractor.encoder.iter_layer_outputs

    def run_with_memory_limit(ids, *arguments):
        if len(ids) > max_batch_size:
            raise torch.OutOfMemoryError
        return run(ids, *arguments)

    monkeypatch.setattr(extractor.encoder, "iter_layer_outputs", run_with_memory_limit)


def test_out_of_memory_reduces_batch_size(tiny_encoder, all_features, monkeypatch):
    extractor = make_extractor(tiny_encoder)
    limit_batches(monkeypatch, extractor, 2)
    assert_mostly_close(compute_through_packed_batches(extractor, TEXTS), all_features[1])
    limit_batches(monkeypatch, extractor, 0)
    with pytest.raises(TdaError, match="too little free memory"):
        compute_through_packed_batches(extractor, TEXTS)


@needs_gpu
def test_real_gpu_out_of_memory_preserves_features(tiny_encoder, all_features):
    extractor = make_extractor(tiny_encoder, "cuda")
    extractor.extract_features(TEXTS[:1], 1)
    initial_oom_count = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.empty_cache()
    memory_limit = torch.cuda.memory_reserved() + (48 << 20)
    torch.cuda.set_per_process_memory_fraction(memory_limit / torch.cuda.mem_get_info()[1])
    try:
        values = extractor.extract_features(TEXTS * 10, 4)[1]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > initial_oom_count
    assert_mostly_close(values, np.tile(all_features[1], (10, 1)))


def test_unavailable_column_and_oversized_window_are_rejected(tiny_encoder):
    with pytest.raises(UsageError, match="no column L2H0"):
        make_extractor(tiny_encoder, names=["L2H0.h0_sum"])
    with pytest.raises(UsageError, match="takes up to 128 tokens"):
        EncoderFeatureExtractor(Encoder(tiny_encoder), WindowSettings(tokens=256), COLUMNS)


def test_blank_texts_produce_no_rows(tiny_encoder):
    assert make_extractor(tiny_encoder).extract_features(["", " "], 4)[1].shape[0] == 0
