"""Compute all named features of one window's attention maps."""

from collections.abc import Sequence

import numpy as np
import torch

from tda.errors import UsageError
from tda.features.cpu.map_sums import TOKEN_MULTIPLE, HostMapSums
from tda.features.device.patterns import DIAGONAL_PATTERNS, MapSums, convert_sums_to_distances, mark_tokens, sum_maps
from tda.features.reference import compute_reference_topology
from tda.features.settings import MAX_TOKENS, FeatureSettings
from tda.features.topology import compute_topology

ENGINES = ("fast", "reference")

_BLOCK_WEIGHTS = 3 << 16  # 768 KiB, which stays in the second-level cache
_IS_TORCH_ORDER_KNOWN = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")  # see `map_sums`


def from_attention(
    maps: np.ndarray | torch.Tensor,
    tokens: Sequence[str] | None = None,
    *,
    settings: FeatureSettings = FeatureSettings(),  # noqa: B008 (frozen)
    engine: str = "fast",
) -> dict[str, np.ndarray]:
    """Return {feature name: float32 [heads]} for the attention weights `maps` [heads, n, n].

    `maps` holds real tokens only, never padding, and is read as float32. `tokens` are its n tokens as the tokenizer
    writes them; without them, the distances to patterns on [CLS], [SEP] and punctuation are left out. The "reference"
    engine gives the same values from ripser and networkx.
    """
    if engine not in ENGINES:
        raise UsageError(f"unknown engine {engine!r}; choose {' or '.join(ENGINES)}.")
    weights = _validate_shape(maps)
    head_count, token_count, _ = weights.shape
    marks = mark_tokens([""] * token_count if tokens is None else _validate_tokens(tokens, token_count))
    names = settings.get_feature_names("graph") + settings.get_feature_names("barcode")
    feature_mask = np.ones((head_count, len(names)), bool)
    if engine == "reference":
        sums = _validate_and_sum_weights(weights, settings)
        topology = compute_reference_topology(weights, settings)
    elif _IS_TORCH_ORDER_KNOWN and token_count % TOKEN_MULTIPLE == 0 and not settings.pattern_thresholds:
        topology, sums = _compute_topology_and_sums(weights, feature_mask, settings)
    else:
        sums = _validate_and_sum_weights(weights, settings)
        topology = compute_topology(weights, feature_mask, settings)
    patterns = convert_sums_to_distances(sums, np.ones((1, token_count), bool), marks[np.newaxis])
    features = dict(zip(names, topology.T.copy(), strict=True))
    for name, values in zip(settings.get_feature_names("pattern"), patterns[0].T.copy(), strict=True):
        if tokens is not None or name.startswith(DIAGONAL_PATTERNS):
            features[name] = values
    return features


def _validate_shape(maps: np.ndarray | torch.Tensor) -> np.ndarray:
    """Validate the shape of `maps`, and return a writable, contiguous float32 array that torch can share."""
    if isinstance(maps, torch.Tensor):
        maps = maps.detach().to("cpu", torch.float32).numpy()
    try:
        weights = np.require(maps, np.float32, ["C", "W", "E"])
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"maps must be one array of numbers, of shape [heads, n, n]: {error}") from error
    if weights.ndim != 3 or weights.shape[1] != weights.shape[2] or len(weights) == 0:
        raise UsageError(
            f"maps must have the shape [heads, n, n], with at least one head; got {list(weights.shape)}. "
            "Pass one text at a time, with its layers' heads joined on the first axis."
        )
    if not 1 <= weights.shape[1] <= MAX_TOKENS:
        raise UsageError(
            f"maps must cover 1 to {MAX_TOKENS} tokens; got {weights.shape[1]}. Split the text into windows."
        )
    return weights


def _compute_topology_and_sums(
    weights: np.ndarray, feature_mask: np.ndarray, settings: FeatureSettings
) -> tuple[np.ndarray, MapSums]:
    """Return the topology and sums of `weights`, and validate their range, reading them from memory once."""
    if _may_be_out_of_range(weights[0]):  # refuse most invalid input before any kernel compiles or runs
        _check_range(weights)
    head_count, token_count, _ = weights.shape
    sums = HostMapSums.allocate_arrays(head_count, token_count)
    topology = compute_topology(weights, feature_mask, settings, sums)
    if sums.has_negative_weight.any() or not sums.row_norms.max() <= 1:  # a norm bounds its row, and keeps a NaN
        _check_range(weights)
    column_sums = sums.column_sums[:, np.newaxis, :token_count]
    return topology, MapSums(sums.row_norms[np.newaxis], column_sums[np.newaxis], sums.diagonal_sums[np.newaxis])


@torch.inference_mode()
def _validate_and_sum_weights(weights: np.ndarray, settings: FeatureSettings) -> MapSums:
    """Validate the range of `weights` and return their sums, in blocks of heads that are read from memory once."""
    heads_per_block, block_sums = max(_BLOCK_WEIGHTS // weights[0].size, 1), []
    for start in range(0, len(weights), heads_per_block):
        block = weights[np.newaxis, start : start + heads_per_block]
        if _may_be_out_of_range(block):
            _check_range(weights)
        block_sums.append(sum_maps(torch.from_numpy(block), settings))
    return MapSums(*(torch.cat(parts, 1).numpy() for parts in zip(*block_sums, strict=True)))


def _may_be_out_of_range(weights: np.ndarray) -> bool:
    """Test in one pass for a bit pattern above that of 1. Every invalid value has one, and so has -0."""
    return bool(weights.view(np.uint32).max() > np.float32(1).view(np.uint32))


def _check_range(weights: np.ndarray) -> None:
    low, high = weights.min(), weights.max()
    if not (np.isfinite(low) and np.isfinite(high)):
        raise UsageError("maps contain NaN or infinite values. Remove any padding, and check the model's output.")
    if low < 0 or high > 1:
        raise UsageError(f"maps must lie between 0 and 1; got {low} to {high}. Pass the weights after the softmax.")


def _validate_tokens(tokens: Sequence[str], token_count: int) -> Sequence[str]:
    if isinstance(tokens, str) or not all(isinstance(token, str) for token in tokens):
        raise UsageError("tokens must be a list of strings, as from tokenizer.convert_ids_to_tokens(ids).")
    if len(tokens) != token_count:
        raise UsageError(
            f"got {len(tokens)} tokens for maps of {token_count}. Include the special tokens, but no padding."
        )
    return tokens
