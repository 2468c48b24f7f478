"""Named arrays, the form in which a detector's parameters are stored and hashed."""

import json

import numpy as np
import xxhash

Tensors = dict[str, np.ndarray]


def compute_content_hash(settings: object, tensors: Tensors) -> str:
    """Return a 128-bit hex hash of the JSON `settings` and of `tensors`, independent of key order."""
    layout = {name: [array.dtype.str, array.shape] for name, array in tensors.items()}
    digest = xxhash.xxh3_128(json.dumps([settings, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].tobytes())
    return digest.hexdigest()


def add_prefix(tensors: Tensors, prefix: str) -> Tensors:
    return {prefix + name: array for name, array in tensors.items()}


def select_prefix(tensors: Tensors, prefix: str) -> Tensors:
    """Return the tensors whose names start with `prefix`, with it removed."""
    return {name.removeprefix(prefix): array for name, array in tensors.items() if name.startswith(prefix)}
