import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config

from tda.encoder.models.onednn_linear import make_linear, optimize_linear_layers


@pytest.fixture(autouse=True)
def enable_onednn(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    torch.manual_seed(0)


@pytest.mark.parametrize("rows", [1, 7, 600])
def test_linear_function_matches_matrix_product(rows):
    x, weight, bias = torch.randn(rows, 2, 48).transpose(0, 1), torch.randn(80, 48), torch.randn(80)
    torch.testing.assert_close(make_linear(weight, bias)(x), x @ weight.T + bias, atol=1e-4, rtol=0)


@torch.no_grad()
def test_optimized_model_has_the_same_logits():
    model = AutoModelForCausalLM.from_config(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)).eval()
    ids = torch.randint(50, (3, 9))
    expected = model(ids).logits
    optimize_linear_layers(model)
    assert "forward" in vars(model.lm_head)
    torch.testing.assert_close(model(ids).logits, expected)


def test_bfloat16_works_when_onednn_is_limited_to_avx2():
    code = """
import torch
from tda.encoder.models.onednn_linear import make_linear
torch.cpu.get_capabilities = lambda: {"avx512_bf16": True}
ones = torch.ones(4, 4, dtype=torch.bfloat16)
assert (make_linear(ones, ones[0])(ones) == 5).all()
"""
    assert subprocess.run([sys.executable, "-c", code], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}).returncode == 0
