"""Store a fine-tuned encoder as its differences from the pretrained weights, with matrices quantised to int8."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

_SCALE_SUFFIX = ":scale"


def compute_deltas(model: nn.Module, base_weights: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """Return the change of each parameter named in `base_weights`. A matrix is int8, with a float32 scale per row."""
    deltas = {}
    for name, base_weight in base_weights.items():
        delta = (model.get_parameter(name).detach().cpu() - base_weight).numpy()
        if delta.ndim == 2:
            scale = np.maximum(np.abs(delta).max(axis=1, keepdims=True) / 127, np.finfo(np.float32).tiny)
            deltas[name + _SCALE_SUFFIX], delta = scale, np.round(delta / scale).astype(np.int8)
        deltas[name] = delta
    return deltas


@torch.no_grad()
def apply_deltas(model: nn.Module, deltas: Mapping[str, np.ndarray]) -> None:
    """Add the result of `compute_deltas` to a pretrained float32 `model`, in place.

    Deltas of another shape are skipped: the caller's check of the model's identity reports a wrong model.
    """
    for name, parameter in model.named_parameters():
        if name in deltas and deltas[name].shape == parameter.shape:
            parameter.add_(torch.from_numpy(deltas[name] * deltas.get(name + _SCALE_SUFFIX, np.float32(1))))
