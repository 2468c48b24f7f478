"""Run frozen linear layers with the fastest matrix multiplication for the hardware.

On a CPU with bfloat16 that is oneDNN, through the operators that `torch.compile` emits for a frozen model. In float32,
torch's default BLAS uses only half the vector width of such an AMD core. On older CPUs it is faster than oneDNN.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tda.encoder.device import select_precision

TYPICAL_ROW_COUNT = 512  # the input size for which oneDNN lays out a weight


def make_linear(weight: Tensor, bias: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that computes `x @ weight.T + bias`. It may hold a reordered copy of `weight`."""
    if not _should_use_onednn(weight):
        return partial(nn.functional.linear, weight=weight, bias=bias)
    return partial(_apply_onednn_linear, torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROW_COUNT), bias)


def optimize_linear_layers(model: Any) -> None:
    """Switch the linear layers of a transformers `model` to oneDNN where that is faster, without copying weights.

    `model` must already be on its device, and must not be trained afterwards.
    """
    from transformers.pytorch_utils import Conv1D

    for layer in model.modules():
        if type(layer) in (nn.Linear, Conv1D) and _should_use_onednn(layer.weight):
            layer.forward = partial(
                _apply_onednn_linear, layer.weight.T if type(layer) is Conv1D else layer.weight, layer.bias
            )


def has_onednn_bfloat16() -> bool:
    """Return whether oneDNN multiplies bfloat16 matrices natively on this CPU."""
    return _should_use_onednn(torch.empty(0, dtype=torch.bfloat16))


def _should_use_onednn(weight: Tensor) -> bool:
    onednn = torch.backends.mkldnn
    if not (
        weight.is_cpu and onednn.is_available() and onednn.enabled and select_precision(weight.device) == "bfloat16"
    ):
        return False
    # ONEDNN_MAX_CPU_ISA can disable instructions that the CPU supports.
    return weight.dtype != torch.bfloat16 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _apply_onednn_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
