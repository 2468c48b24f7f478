"""Mask the padding in a batch of attention maps."""

from collections.abc import Sequence

import numpy as np
import torch

Lengths = Sequence[int] | np.ndarray | torch.Tensor


def move_to_device_of(maps: torch.Tensor, values: Lengths) -> torch.Tensor:
    """Copy `values` to the device of `maps`, without waiting for queued GPU work."""
    tensor = values if isinstance(values, torch.Tensor) else torch.tensor(values)
    return tensor.to(maps.device, non_blocking=maps.is_cuda)


def make_token_mask(maps: torch.Tensor, lengths: Lengths) -> torch.Tensor:
    """Return bool [windows, n], false at the padding of `maps` [windows, heads, n, n]."""
    return torch.arange(maps.shape[-1], device=maps.device) < move_to_device_of(maps, lengths)[:, None]


def fill_padding(maps: torch.Tensor, token_mask: torch.Tensor, value: float) -> torch.Tensor:
    """Return a copy of `maps` with `value` in the padded rows and columns, which may hold anything, even NaN."""
    return torch.where(token_mask[:, None, :, None] & token_mask[:, None, None, :], maps, value)
