"""Batch the nodes of several windows into one disconnected graph."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_EDGE_OFFSETS = (1, 2)  # to the next token and the one after; the offset is also the edge's weight


class GraphBatch(NamedTuple):
    """`states` is [nodes, width], `edges` is [2, edges] with both directions, and `window_indices` is [nodes]."""

    states: Tensor
    edges: Tensor
    weights: Tensor
    window_indices: Tensor


def join_graphs(windows: Sequence[np.ndarray], uses_attention_edges: bool, device: torch.device) -> GraphBatch:
    def join_field(field: str) -> np.ndarray:
        return np.concatenate([window[field] for window in windows])

    lengths = np.array([len(window) for window in windows])
    window_indices = np.repeat(np.arange(len(windows)), lengths)
    if uses_attention_edges:
        node_offsets = (np.cumsum(lengths) - lengths)[window_indices]
        starts, ends, weights = _build_attention_edges(
            join_field("attended") + node_offsets[:, None], join_field("attention")
        )
    else:
        starts, ends, weights = _build_sequence_edges(window_indices, join_field("separator") > 0)
    edges = np.stack([np.concatenate([starts, ends]), np.concatenate([ends, starts])])
    arrays = join_field("state"), edges, np.tile(weights, 2).astype(np.float32), window_indices
    states, *others = (torch.from_numpy(array).to(device) for array in arrays)
    return GraphBatch(states.float(), *others)


def _build_sequence_edges(
    window_indices: np.ndarray, separators: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    starts_by_offset = [np.flatnonzero(window_indices[:-offset] == window_indices[offset:]) for offset in _EDGE_OFFSETS]
    starts, offsets = (
        np.concatenate(starts_by_offset),
        np.repeat(_EDGE_OFFSETS, [len(indices) for indices in starts_by_offset]),
    )
    return starts, starts + offsets, offsets * ~(separators[starts] | separators[starts + offsets])


def _build_attention_edges(attended: np.ndarray, attention: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return edge starts, ends and weights. A token's weights have the same sum as its sequence edges."""
    has_edge = attention > 0
    return np.nonzero(has_edge)[0], attended[has_edge], attention[has_edge].astype(np.float32) * sum(_EDGE_OFFSETS)
