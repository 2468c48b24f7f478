"""Compute distances from attention maps to fixed patterns, in torch on any device.

`|w - P|^2 = |w|^2 + |P|^2 - 2 <w, P>`, and every pattern is a diagonal or a set of columns. So a map's squared norm,
column sums and three diagonals give all eight distances, and no pattern is ever built.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tda.features.device.padding import Lengths, fill_padding, make_token_mask, move_to_device_of
from tda.features.settings import PATTERNS, FeatureSettings

Array = Any  # a torch tensor or a NumPy array

DIAGONAL_PATTERNS = PATTERNS[:3]
_DIAGONALS = (0, -1, 1)
_MARKED_TOKENS = (("[CLS]", "<s>"), ("[SEP]", "</s>"), (",", "Ġ,", "▁,"), (".", "Ġ.", "▁."))
_MARK_INDICES = {token: mark for mark, spellings in enumerate(_MARKED_TOKENS) for token in spellings}


class MapSums(NamedTuple):
    """What the distances need from maps. The variants of a map are its weights, then its thresholded graphs."""

    row_norms: Array  # float32 [windows, heads, n]
    column_sums: Array  # float32 [windows, heads, variants, n]
    diagonal_sums: Array  # float64 [windows, heads, variants * 3]


def mark_tokens(tokens: Sequence[str]) -> np.ndarray:
    """Return bool [n, 4]: whether each token is the start token, the separator, a comma or a period.

    Supports the spellings of WordPiece, byte-level BPE (`Ġ` starts a word) and SentencePiece (`▁` does).
    """
    marks = np.array([_MARK_INDICES.get(token, -1) for token in tokens], np.int64)
    return marks[:, np.newaxis] == np.arange(len(_MARKED_TOKENS))


def compute_pattern_distances(
    maps: torch.Tensor, lengths: Lengths, marks: torch.Tensor | np.ndarray, settings: FeatureSettings
) -> torch.Tensor:
    """Return float32 [windows, heads, len(settings.names("pattern"))], on the device of `maps`.

    `maps` is [windows, heads, n, n] and `marks` is bool [windows, n, 4], from `mark_tokens`. Both may hold anything
    beyond a window's length. The distance to an empty pattern is 1.
    """
    token_mask = make_token_mask(maps, lengths)
    if not maps.is_cuda:
        maps = maps.float()  # a GPU upcasts inside each reduction; a CPU would make a copy for each
    if maps.is_cuda or not token_mask.all():  # reading the mask from a GPU would synchronize
        maps = fill_padding(maps, token_mask, 0)
    return convert_sums_to_distances(sum_maps(maps, settings), token_mask, move_to_device_of(maps, marks))


def sum_maps(maps: torch.Tensor, settings: FeatureSettings) -> MapSums:
    """Return the sums of `maps` [windows, heads, n, n], whose padding must be 0."""
    column_sums, diagonal_sums = [], []
    graph = maps.new_empty(0, dtype=torch.float32)  # a CPU writes and sums floats much faster than booleans
    for threshold in (None, *settings.pattern_thresholds):
        variant = maps if threshold is None else torch.ge(maps.float(), threshold, out=graph)
        column_sums.append(variant.sum(-2, dtype=torch.float32))
        diagonal_sums += [variant.diagonal(offset, -2, -1).sum(-1, dtype=torch.float64) for offset in _DIAGONALS]
    row_norms = torch.linalg.vector_norm(maps, dim=-1, dtype=torch.float32)
    return MapSums(row_norms, torch.stack(column_sums, 2), torch.stack(diagonal_sums, 2))


def convert_sums_to_distances(sums: MapSums, token_mask: Array, marks: Array) -> Array:
    """Finish `compute_pattern_distances`. `token_mask` is bool [windows, n], false at the padding.

    The arguments are all tensors or all NumPy arrays, whose operations have less overhead on the sums of one window.
    """
    xp = _get_array_module(token_mask)
    marks = marks & token_mask[..., None]
    columns = xp.asarray(xp.concatenate([marks, marks[..., 2:3] | marks[..., 3:]], -1), dtype=xp.float64)
    size = token_mask.sum(-1, dtype=xp.float64)[:, None, None]
    marked_counts = columns.sum(1)[:, None]  # [windows, 1, 5]
    cell_counts = xp.concatenate([size, size - 1, size - 1, size * marked_counts], -1)
    cell_weight = 1 / xp.concatenate([xp.ones_like(size)] * len(_DIAGONALS) + [marked_counts.clip(min=1)], -1)

    squares = xp.square(xp.asarray(sums.row_norms, dtype=xp.float64)).sum(-1)[..., None]
    distance_blocks = []
    for variant in range(sums.column_sums.shape[2]):
        by_column = xp.asarray(sums.column_sums[:, :, variant], dtype=xp.float64)
        by_diagonal = sums.diagonal_sums[..., variant * len(_DIAGONALS) : (variant + 1) * len(_DIAGONALS)]
        overlaps = xp.concatenate([by_diagonal, by_column @ columns], -1)
        if variant == 0:
            distances = _compute_distances(squares, cell_counts * cell_weight * cell_weight, overlaps * cell_weight)
        else:
            distances = _compute_distances(by_column.sum(-1)[..., None], cell_counts, overlaps)
        distance_blocks.append(distances)
    return xp.asarray(xp.concatenate(distance_blocks, -1), dtype=xp.float32)


def _get_array_module(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else torch


def _compute_distances(map_squares: Array, pattern_squares: Array, products: Array) -> Array:
    xp = _get_array_module(products)
    with np.errstate(invalid="ignore"):  # 0 / 0, for an empty map and an empty pattern
        distances = xp.sqrt((1 - 2 * products / (map_squares + pattern_squares)).clip(min=0))
    return xp.where(pattern_squares > 0, distances, 1)
