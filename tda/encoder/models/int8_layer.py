"""Run an encoder layer with int8 matrix products, through oneDNN on an x86-64 CPU.

Weights have one scale per output, and inputs one range per token, so nothing is calibrated on data. The states between
layers are float32.
"""

from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tda.encoder.models import int8_kernels
from tda.encoder.models.layer import compute_fused_attention, join_projections
from tda.encoder.models.onednn_linear import TYPICAL_ROW_COUNT, has_onednn_bfloat16
from tda.errors import UsageError

# oneDNN generates code for each new row count, which takes several times as long as the product itself.
_ROW_COUNT_MULTIPLE = 128


class _QuantizedRows(NamedTuple):
    """uint8 `codes` [rows or more, width], and float32 `ranges` [rows, 2]. See `int8_kernels`."""

    codes: np.ndarray
    ranges: np.ndarray


class _Int8Linear:
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self._scales = (weight.abs().amax(1) / _find_max_weight_code()).clamp(min=torch.finfo(torch.float32).tiny)
        codes = (weight / self._scales[:, None]).round_()
        self._packed_weight = _pack_weight(codes)
        self._offsets = torch.stack([codes.sum(1) * self._scales, bias]).numpy()

    def multiply_rows(self, rows: _QuantizedRows, dtype: torch.dtype) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the `products`, `ranges` and `offsets` from which a kernel computes the layer's outputs."""
        products = _multiply_codes(torch.from_numpy(rows.codes), self._packed_weight, self._scales, dtype)
        return _to_array(products)[: len(rows.ranges)], rows.ranges, self._offsets


class _Int8OutputBlock:
    """A linear layer, followed by a residual connection and a layer normalisation."""

    def __init__(self, linear: nn.Linear, norm: nn.LayerNorm) -> None:
        self._linear = _Int8Linear(linear.weight, linear.bias)
        self._norm_parameters, self._epsilon = torch.stack([norm.weight, norm.bias]).numpy(), norm.eps

    def compute_states(self, rows: _QuantizedRows, residuals: Tensor) -> Tensor:
        products, ranges, offsets = self._linear.multiply_rows(rows, torch.float32)
        residual_rows = _to_array(residuals.flatten(0, 1))
        int8_kernels.add_and_normalize(products, ranges, offsets, residual_rows, self._norm_parameters, self._epsilon)
        return torch.from_numpy(products).view(residuals.shape)


class Int8Operations:
    """The `LayerOperations` of int8. Attention is in bfloat16 where the CPU supports it, and otherwise in float32."""

    def __init__(self, parts: tuple[Any, ...], head_count: int) -> None:
        query, key, value, attention_output, attention_norm, ffn_input, activation, ffn_output, final_norm = parts
        inputs = torch.linspace(-4, 4, 17)
        if not torch.allclose(activation(inputs), nn.functional.gelu(inputs), atol=1e-3):
            raise UsageError("precision int8 needs an encoder whose activation is GELU. Pass --precision float32.")
        self._head_count = head_count
        self._dtype = torch.bfloat16 if has_onednn_bfloat16() else torch.float32
        self._projection = _Int8Linear(*join_projections(head_count, query, key, value))
        self._attention_output = _Int8OutputBlock(attention_output, attention_norm)
        self._ffn_input = _Int8Linear(ffn_input.weight, ffn_input.bias)
        self._ffn_output = _Int8OutputBlock(ffn_output, final_norm)

    def project_states(self, states: Tensor, needs_values: bool) -> tuple[Tensor, Tensor | None]:
        window_count, token_count, width = states.shape
        shape = (3, window_count, self._head_count, token_count, width // self._head_count)
        outputs = torch.empty(shape, dtype=self._dtype)
        int8_kernels.split_heads(*self._projection.multiply_rows(_quantize(states), self._dtype), _to_array(outputs))
        return outputs[:2], outputs[2] if needs_values else None

    def compute_attention(self, queries: Tensor, keys: Tensor, values: Tensor, padding: Tensor | None) -> Tensor:
        if padding is None:
            return compute_fused_attention(queries, keys, values, None)
        # A padding mask would make the rounding depend on the batch, and quantisation amplifies such differences.
        outputs, start = values.new_zeros(values.transpose(1, 2).shape).transpose(1, 2), 0
        for length, windows in groupby((~padding).flatten(1).sum(1).tolist()):
            end = start + len(list(windows))
            tokens, start = np.s_[start:end, :, :length], end
            outputs[tokens] = compute_fused_attention(queries[tokens], keys[tokens], values[tokens], None)
        return outputs

    def update_states(self, states: Tensor, head_outputs: Tensor) -> Tensor:
        states = self._attention_output.compute_states(_quantize(head_outputs), states)
        products, ranges, offsets = self._ffn_input.multiply_rows(_quantize(states), self._dtype)
        activations = _QuantizedRows(_allocate_codes(*products.shape), ranges)
        int8_kernels.quantize_gelu(products, ranges, offsets, activations.codes)
        return self._ffn_output.compute_states(activations, states)


def _quantize(values: Tensor) -> _QuantizedRows:
    """Quantise each token of `values` [batch, n, width]."""
    array = _to_array(values.flatten(0, 1))
    rows = _QuantizedRows(_allocate_codes(*array.shape), np.empty((len(array), 2), np.float32))
    int8_kernels.quantize_rows(array, *rows)
    return rows


def _allocate_codes(row_count: int, width: int) -> np.ndarray:
    """Return uninitialised uint8 codes for `row_count` rows. The products of any further rows are discarded."""
    return np.empty((row_count + -row_count % _ROW_COUNT_MULTIPLE, width), np.uint8)


def _to_array(values: Tensor) -> np.ndarray:
    """Return a view of `values` for a kernel."""
    return (values.view(torch.uint16) if values.dtype == torch.bfloat16 else values).numpy()


def _pack_weight(codes: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_prepack(codes.to(torch.int8), [TYPICAL_ROW_COUNT, codes.shape[1]])


def _multiply_codes(codes: Tensor, packed_weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    weight_zero_point = torch.zeros(1, dtype=torch.long)
    return torch.ops.onednn.qlinear_pointwise.default(
        codes,
        1.0,
        int8_kernels.ZERO_POINT,
        packed_weight,
        scales,
        weight_zero_point,
        None,
        1.0,
        0,
        dtype,
        "none",
        [],
        "",
    )


@cache
def _find_max_weight_code() -> int:
    """Return 127, or 64 if oneDNN adds pairs of products in saturating int16, as it does on a CPU without VNNI."""
    width = 64
    codes, weight = torch.full((width, width), 255, dtype=torch.uint8), torch.full((width, width), 127)
    products = _multiply_codes(codes, _pack_weight(weight), torch.ones(width), torch.float32)
    return 127 if (products == width * (255 - int8_kernels.ZERO_POINT) * 127).all() else 64
