"""Pack and compress attention maps in torch on the encoder's device, to minimize the transfer to the host."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields

import numpy as np
import torch

from tda.features.compressed import ARC_LOW_BITS, EDGE_LOW_BITS, CompressedMaps
from tda.features.device.padding import Lengths, fill_padding, make_token_mask, move_to_device_of
from tda.features.packed import TICKS, WEIGHT_FLOOR, TopologyWorkload, get_row_bits, plan_workload
from tda.features.settings import MAX_TOKENS, FeatureSettings


@dataclass(frozen=True)
class PackedTensors:
    """The fields of `CompressedMaps`, still on the device."""

    lengths: torch.Tensor
    arc_counts: torch.Tensor
    arcs: torch.Tensor
    radii: torch.Tensor
    edge_counts: torch.Tensor
    edges: torch.Tensor

    def to_host(self) -> Callable[[], CompressedMaps]:
        """Start copying to the host, and return a function that waits for the `CompressedMaps`."""
        wait_for_copy = start_host_copy(*(getattr(self, field.name) for field in fields(self)))
        return lambda: CompressedMaps(*wait_for_copy())


def start_host_copy(*tensors: torch.Tensor) -> Callable[[], list[np.ndarray]]:
    """Start an asynchronous copy of `tensors` to pinned host memory. Return a function that waits only for it."""
    if not tensors[0].is_cuda:
        return lambda: [tensor.cpu().numpy() for tensor in tensors]
    stream = torch.cuda.Stream(tensors[0].device)
    stream.wait_stream(torch.cuda.current_stream(tensors[0].device))
    copies = [torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True) for tensor in tensors]
    with torch.cuda.stream(stream):
        for tensor, copy in zip(tensors, copies, strict=True):
            copy.copy_(tensor, non_blocking=True)
            tensor.record_stream(stream)  # prevents reuse of its memory during the copy
    copied = torch.cuda.Event(blocking=True)
    copied.record(stream)

    def wait_for_arrays() -> list[np.ndarray]:
        copied.synchronize()
        return [copy.numpy() for copy in copies]

    return wait_for_arrays


def pack_maps(
    maps: torch.Tensor, lengths: Lengths, feature_mask: np.ndarray, settings: FeatureSettings
) -> PackedTensors:
    """Pack one layer's float32 or bfloat16 `maps` [windows, heads, n, n], whose padding may hold any value.

    `feature_mask` is bool [heads, graph features + barcode features]. The host synchronizes with the device to get the
    number of arcs and of edges.
    """
    if maps.shape[1] != len(feature_mask) or maps.shape[-1] > MAX_TOKENS:
        raise ValueError(f"expected {len(feature_mask)} heads of at most {MAX_TOKENS} tokens; got {list(maps.shape)}")
    workload = plan_workload(feature_mask, settings)
    maps = maps.detach()
    token_mask = make_token_mask(maps, lengths)
    arc_heads = np.unique(workload.graph_heads)
    weights = fill_padding(_select_heads(maps, arc_heads), token_mask, -1).float()
    thresholds = move_to_device_of(maps, _tabulate_thresholds(workload, arc_heads))
    is_arc = weights >= thresholds.nan_to_num(torch.inf).amin(-1)[:, None, None]
    distances = _compute_distances(_select_heads(maps, workload.barcode_heads), token_mask)
    radii, is_edge = _select_edges(distances, token_mask, workload)
    # Both synchronizations are adjacent, so that the device's queue empties only once.
    arc_indices, edge_indices = is_arc.nonzero(), is_edge.nonzero()
    return PackedTensors(
        token_mask.sum(-1, dtype=torch.int32),
        *_compress_arcs(weights, arc_indices, thresholds, workload.graph_offsets[arc_heads], len(workload.graph_heads)),
        (radii * TICKS).int(),
        *_compress_edges(distances, edge_indices),
    )


def _select_heads(tensor: torch.Tensor, indices: np.ndarray) -> torch.Tensor:
    """Return `tensor[:, indices]` for ascending, distinct `indices`, without a copy if all are selected."""
    return tensor if len(indices) == tensor.shape[1] else tensor.index_select(1, move_to_device_of(tensor, indices))


def _tabulate_thresholds(workload: TopologyWorkload, heads: np.ndarray) -> np.ndarray:
    """Return float32 [heads, at least 1]: the descending graph thresholds of each of `heads`, padded with NaN."""
    graph_counts = np.diff(workload.graph_offsets)[heads]
    is_used = np.arange(graph_counts.max(initial=1)) < graph_counts[:, None]
    thresholds = np.full(is_used.shape, np.nan, np.float32)
    thresholds[is_used] = workload.graph_thresholds
    return thresholds


def _select_edges(
    distances: torch.Tensor, token_mask: torch.Tensor, workload: TopologyWorkload
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the enclosing radii, and a mask of the edges below the diagonal that can change a bar."""
    padded = ~token_mask[:, None]
    radii = distances.amax(-1).masked_fill_(padded, 1).amin(-1, keepdim=True)
    with_h1 = move_to_device_of(distances, workload.with_h1)[:, None]
    within = (distances <= _compute_limits(distances, padded, radii, with_h1)[..., None]).view(torch.uint8)
    required_endpoints = (with_h1 + 1).expand(*distances.shape[:3]).masked_fill(padded, 3).to(torch.uint8)
    return radii[..., 0], (within + within.mT >= required_endpoints[..., None]).tril_(-1)


def _compute_distances(maps: torch.Tensor, token_mask: torch.Tensor) -> torch.Tensor:
    """Return float32 `1 - max(w, w.T)`, with 0 on the diagonal and in the padding, where it cannot raise a maximum."""
    weights = fill_padding(torch.fmax(maps, maps.mT), token_mask, 1).float().contiguous()
    distances = torch.where(weights > WEIGHT_FLOOR, 1 - weights, 1).clamp_(min=0)
    distances.diagonal(0, -2, -1).zero_()
    return distances


def _compute_limits(
    distances: torch.Tensor, padded: torch.Tensor, radii: torch.Tensor, with_h1: torch.Tensor
) -> torch.Tensor:
    """Return distance limits [windows, heads, n]. H0 needs an edge within one endpoint's limit, H1 within both."""
    apex = distances.sum(-1).masked_fill_(padded, torch.inf).argmin(-1, keepdim=True)
    joins = torch.minimum(distances.take_along_dim(apex[..., None], -2), radii[..., None])
    neighbours_join = torch.where(distances < joins, joins, 0).amax(-1).scatter_(-1, apex, 1.0)
    return torch.minimum(torch.where(with_h1, neighbours_join, joins[..., 0, :]), radii - 1 / TICKS)


def _compress_arcs(
    weights: torch.Tensor, indices: torch.Tensor, thresholds: torch.Tensor, first_graphs: np.ndarray, graph_count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the bucket sizes and low bits of the arcs at `indices` of `weights`. Each is in its first graph only."""
    window, head, u, v = indices.unbind(1)
    row_bits = get_row_bits(weights.shape[-1])
    higher_threshold_count = (weights[window, head, u, v][:, None] < thresholds[head]).sum(1)
    graph = move_to_device_of(weights, first_graphs)[head] + higher_threshold_count
    bucket_count = max(row_bits**2 >> ARC_LOW_BITS, 1)
    keys = v.add(u, alpha=row_bits).add_(graph.add_(window, alpha=graph_count), alpha=bucket_count << ARC_LOW_BITS)
    counts, keys = _sort_into_buckets(keys, (len(weights), graph_count, bucket_count), ARC_LOW_BITS)
    return counts, keys.to(torch.int16)


def _compress_edges(distances: torch.Tensor, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the bucket sizes and low bits of the edges at `indices` of `distances`."""
    window_count, head_count, size, _ = distances.shape
    window, head, u, v = indices.unbind(1)
    row_bits = get_row_bits(size)
    ticks = (distances[window, head, u, v] * TICKS).long().add_(head.add(window, alpha=head_count), alpha=TICKS)
    keys = v.add(u, alpha=row_bits).add_(ticks, alpha=row_bits**2)
    bucket_count = TICKS * row_bits**2 >> EDGE_LOW_BITS
    counts, keys = _sort_into_buckets(keys, (window_count, head_count, bucket_count), EDGE_LOW_BITS)
    return counts, keys.to(torch.int32)


def _sort_into_buckets(keys: torch.Tensor, shape: tuple[int, ...], low_bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the int32 bucket sizes in `shape`, and the sorted `keys`, whose high bits are a flat bucket index."""
    keys = keys.sort().values
    starts = torch.searchsorted(keys, torch.arange(math.prod(shape) + 1, device=keys.device) << low_bits)
    return starts.diff().int().view(shape), keys
