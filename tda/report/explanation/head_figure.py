"""Compute the data that the page draws for a head: its attention map, maximum spanning tree and barcode."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.sparse.csgraph import minimum_spanning_tree

from tda.encoder.models.bert import Encoder
from tda.features.reference import compute_barcodes, compute_distance_matrix
from tda.report.text import escape_unprintable

# The slider's thresholds, denser where most weights lie. A weight is encoded as the number of thresholds <= it, which
# takes one byte and gives the exact graph at each of them.
THRESHOLDS = [stop / 1000 for stop in (*range(2, 50), *range(50, 250, 5), *range(250, 1001, 25))]


def decode_tokens(encoder: Encoder, ids: np.ndarray) -> list[str]:
    return [escape_unprintable(encoder.tokenizer.decode([token_id]).strip()) for token_id in ids.tolist()]


@torch.inference_mode()
def build_head_figures(encoder: Encoder, ids: np.ndarray, heads: Sequence[tuple[int, int]]) -> list[dict[str, Any]]:
    """Return the figure data of each (layer, head) in `heads`, for the window with the unpadded tokens `ids`."""
    depth = max(layer for layer, _ in heads) + 1
    layers = [
        output.maps[0]
        for output in encoder.iter_layer_outputs(torch.tensor(ids[None]).to(encoder.device), None, depth, False)
    ]
    return [_build_figure(layers[layer][head].cpu().numpy()) for layer, head in heads]


def _build_figure(weights: np.ndarray) -> dict[str, Any]:
    """Return the figure data of one attention map. Bars are in weight units, so birth is greater than death."""
    levels = np.searchsorted(np.array(THRESHOLDS, np.float32), weights, side="right").astype(np.uint8)
    # SciPy treats a distance of 0 as a missing edge.
    tree = minimum_spanning_tree(np.triu(compute_distance_matrix(weights).astype(float) + 1, 1))
    h0, h1 = ((1 - bars.astype(float)).round(5).tolist() for bars in compute_barcodes(weights))
    return {
        "levels": base64.b64encode(levels.tobytes()).decode(),
        "tree": np.transpose(tree.nonzero()).tolist(),
        "h0": h0,
        "h1": h1,
    }
