"""Synthetic attention maps, and padded batches of them."""

import numpy as np
import torch

from tda.features.device.packing import pack_maps
from tda.features.settings import DEFAULT_THRESHOLDS, FeatureSettings
from tda.features.topology import compute_packed_topology, compute_topology

DEFAULT_SETTINGS = FeatureSettings()


def apply_softmax(logits):
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def make_peaked_map(rng, n):
    return apply_softmax(rng.normal(size=(n, n)) * rng.uniform(1, 6))


def make_local_map(rng, n):
    offsets = np.subtract.outer(np.arange(n), np.arange(n))
    return apply_softmax(rng.normal(size=(n, n)) - np.abs(offsets + rng.integers(-1, 2)) * rng.uniform(0.1, 3))


def make_hub_map(rng, n):
    return apply_softmax(rng.normal(size=(n, n)) * 2 + 4 * (rng.random(n) < 3 / n))


def make_ring_map(rng, n):
    """Return a map of noisy points on a circle: one persistent class that crosses many edges."""
    angles = rng.uniform(0, 2 * np.pi, n)
    return apply_softmax(8 * np.cos(np.subtract.outer(angles, angles)) + rng.normal(size=(n, n)) * 0.1)


def make_tied_map(rng, n):
    return np.floor(make_peaked_map(rng, n) * 32) / 32


def make_uniform_map(rng, n):
    return np.full((n, n), 1 / n)


def make_one_hot_map(rng, n):
    return np.eye(n)[rng.integers(n, size=n)]


def make_boundary_map(rng, n):
    """Return weights at, and one float either side of, every constant that a feature definition compares with."""
    limits = np.array([0.001, 0.3, 1, *DEFAULT_THRESHOLDS], np.float32)
    values = np.concatenate([limits, np.nextafter(limits, np.float32(0)), np.nextafter(limits, np.float32(1))])
    return rng.choice(values, (n, n)) * (rng.random((n, n)) < rng.uniform(1, 4) / n)


def make_alternating_map(rng, n):
    """Return a map as for "a b a b": a complete bipartite graph appears first, with about n^2 / 4 live classes."""
    return apply_softmax(2.0 * (np.add.outer(np.arange(n), np.arange(n)) % 2) + rng.normal(size=(n, n)) * 0.1)


MAP_GENERATORS = (
    make_peaked_map,
    make_local_map,
    make_hub_map,
    make_ring_map,
    make_tied_map,
    make_uniform_map,
    make_one_hot_map,
    make_boundary_map,
    make_alternating_map,
)


def make_synthetic_maps(n, seed=0, generators=MAP_GENERATORS):
    """Return float32 [len(generators), n, n]."""
    rng = np.random.default_rng(seed)
    return np.array([generate_map(rng, n) for generate_map in generators], np.float32)


def make_padded_batch(windows, size=None):
    """Return a tensor [windows, heads, size, size], padded with NaN, infinities and valid weights, and the lengths."""
    lengths = [maps.shape[-1] for maps in windows]
    size = size or max(lengths)
    padding_values = np.array([np.nan, np.inf, -np.inf, 1, 0.5, 0], np.float32)
    batch = np.random.default_rng(0).choice(padding_values, (len(windows), len(windows[0]), size, size))
    for target, maps, n in zip(batch, windows, lengths, strict=True):
        target[:, :n, :n] = maps
    return torch.from_numpy(batch), lengths


def get_topology_names(settings=DEFAULT_SETTINGS):
    return settings.get_feature_names("graph") + settings.get_feature_names("barcode")


def make_full_mask(heads, settings=DEFAULT_SETTINGS):
    return np.ones((heads, len(get_topology_names(settings))), bool)


def compute_directly(maps, settings=DEFAULT_SETTINGS):
    return compute_topology(maps, make_full_mask(len(maps), settings), settings)


def compute_through_packing(batch, lengths, feature_mask=None, settings=DEFAULT_SETTINGS):
    feature_mask = make_full_mask(batch.shape[1], settings) if feature_mask is None else feature_mask
    return compute_packed_topology(
        pack_maps(batch, lengths, feature_mask, settings).to_host()(), feature_mask, settings
    )
