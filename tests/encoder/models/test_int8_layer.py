import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from tda.encoder.device import select_precision, supports_int8
from tda.encoder.extractor import EncoderFeatureExtractor
from tda.encoder.models import int8_kernels
from tda.encoder.models.bert import Encoder
from tda.encoder.models.int8_layer import Int8Operations
from tda.encoder.models.layer import FloatOperations, compute_layer_output
from tda.encoder.settings import ColumnSettings, WindowSettings
from tda.errors import UsageError
from tests.support import tiny_models

CPU = torch.device("cpu")
DELTAS = {"encoder.layer.0.output.dense.bias": np.full(16, 0.1, np.float32)}
WIDTH, HEAD_COUNT = 128, 4
MAP_HEADS = torch.tensor([2])

pytestmark = pytest.mark.skipif(not supports_int8(CPU), reason="int8 layers need an x86-64 CPU with AVX2")


def make_parts(activation=nn.functional.gelu):
    torch.manual_seed(0)
    query, key, value, output = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
    norms = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
    for norm in norms:
        nn.init.uniform_(norm.weight, 0.5, 1.5)
        nn.init.normal_(norm.bias, std=0.2)
    return query, key, value, output, norms[0], nn.Linear(WIDTH, 256), activation, nn.Linear(256, WIDTH), norms[1]


def make_inputs():
    lengths = torch.tensor([50, 50, 33, 9])
    return 2 * torch.randn(len(lengths), 50, WIDTH) + 0.5, torch.arange(50) >= lengths[:, None]


@pytest.mark.parametrize("map_heads", [None, MAP_HEADS])
@torch.inference_mode()
def test_layer_is_close_to_float32(map_heads):
    parts, (states, padding) = make_parts(), make_inputs()
    expected, output = (
        compute_layer_output(operations, states, padding[:, None, None], map_heads, needs_states=True)
        for operations in (FloatOperations(parts, HEAD_COUNT, lambda part: part), Int8Operations(parts, HEAD_COUNT))
    )
    assert 0 < (output.states - expected.states)[~padding].abs().max() < 0.04
    assert (output.maps - expected.maps).transpose(1, 2)[~padding].abs().max() < 0.03


@torch.inference_mode()
def test_states_do_not_depend_on_the_batch():
    operations, (states, padding) = Int8Operations(make_parts(), HEAD_COUNT), make_inputs()
    states[0] *= 100
    batched = compute_layer_output(operations, states, padding[:, None, None], MAP_HEADS, needs_states=True)
    unbatched = compute_layer_output(operations, states[2:3, :33].clone(), None, MAP_HEADS, needs_states=True)
    assert torch.equal(batched.states[2, :33], unbatched.states[0])


def test_products_do_not_saturate_when_onednn_is_limited_to_avx2():
    code = """
import numpy as np, torch
from tda.encoder.models.int8_layer import _Int8Linear, _QuantizedRows
rows = _QuantizedRows(np.full((128, 384), 255, np.uint8), np.ones((128, 2), np.float32))
products, *_ = _Int8Linear(torch.ones(64, 384), torch.zeros(64)).multiply_rows(rows, torch.float32)
np.testing.assert_allclose(products, 384 * 127, rtol=1e-6)
"""
    assert subprocess.run([sys.executable, "-c", code], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}).returncode == 0


def test_quantized_gelu_is_within_half_a_step():
    inputs = np.float32([np.linspace(-30, 0, 999), np.linspace(-5, 5, 999), np.linspace(-1, 80, 999), np.zeros(999)])
    codes, ranges = np.empty(inputs.shape, np.uint8), np.tile(np.float32([1, 0]), (len(inputs), 1))
    int8_kernels.quantize_gelu(inputs, ranges, np.zeros((2, 999), np.float32), codes)
    steps, centers = ranges.T[..., None]
    values = steps * (codes.astype(int) - int8_kernels.ZERO_POINT) + centers
    assert (abs(values - nn.functional.gelu(torch.from_numpy(inputs)).numpy()) <= steps / 2 + 0.0007).all()


def test_other_activation_is_rejected():
    with pytest.raises(UsageError, match="activation is GELU"):
        Int8Operations(make_parts(nn.functional.relu), HEAD_COUNT)


def test_encoder_that_is_not_fine_tuned_is_rejected(tiny_encoder):
    with pytest.raises(UsageError, match="int8 needs a detector of the default or thorough method"):
        Encoder(tiny_encoder, "int8", CPU)


@pytest.mark.parametrize(("requested", "expected"), [(None, "int8"), ("float32", "float32"), ("bfloat16", "bfloat16")])
def test_requested_precision_overrides_the_preference(tiny_encoder, requested, expected):
    assert Encoder(tiny_encoder, requested, CPU, DELTAS, prefers_int8=True).precision == expected
    assert Encoder(tiny_encoder, requested, CPU, DELTAS).precision == (requested or select_precision(CPU))


@torch.inference_mode()
def test_unsupported_cpu_computes_int8_in_floating_point(tiny_encoder, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"neon": True})
    default, resumed = (Encoder(tiny_encoder, name, CPU, DELTAS, prefers_int8=True) for name in (None, "int8"))
    assert (default.precision, resumed.precision) == ("float32", "int8")
    outputs = (list(model.iter_layer_outputs(torch.arange(5, 45)[None], None, 2, True)) for model in (default, resumed))
    torch.testing.assert_close(*outputs, atol=0, rtol=0)


def test_features_do_not_depend_on_the_thread_count(tiny_encoder, tiny_language_model):
    encoder, texts = Encoder(tiny_encoder, "int8", CPU, DELTAS), [tiny_models.make_text(seed) for seed in range(6)]
    columns = ColumnSettings(("hidden", "likelihood"), language_model=tiny_language_model)
    names = [*columns.get_family_columns("hidden", encoder.identity), "likelihood.entropy"]
    serial, parallel = (
        EncoderFeatureExtractor(encoder, WindowSettings(32), columns, names, thread_count, language_precision="int8")
        for thread_count in (1, 3)
    )
    features = [extractor.extract_features(texts, 3)[1] for extractor in (parallel, serial)]
    assert serial.extraction.precision == "int8"
    np.testing.assert_allclose(features[0][:, :-1], features[1][:, :-1], atol=1e-5)
    np.testing.assert_allclose(features[0][:, -1], features[1][:, -1], rtol=0.02)
