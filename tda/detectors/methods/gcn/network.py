"""Three graph convolutions, the mean over a window's nodes, and a linear layer."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from tda.detectors.methods.gcn.graphs import join_graphs

LAYER_WIDTHS = (128, 128, 128)
DROPOUT = 0.2
CPU_BATCH_WINDOWS = 8  # keeps the edge messages in the CPU cache


class GraphConvolution(nn.Module):
    """The convolution of Kipf and Welling (2017). The attribute names are those of the stored tensors."""

    def __init__(self, input_width: int, output_width: int) -> None:
        super().__init__()
        self.lin = nn.Linear(input_width, output_width, bias=False)
        nn.init.xavier_uniform_(self.lin.weight)
        self.bias = nn.Parameter(torch.zeros(output_width))

    def forward(self, states: Tensor, edges: Tensor, weights: Tensor) -> Tensor:
        """Return [nodes, output_width]. `edges` and `weights` are the result of `normalise_edges`."""
        (starts, ends), states = edges, self.lin(states)
        messages = weights[:, None] * states.index_select(0, starts)
        return torch.zeros_like(states).index_add_(0, ends, messages) + self.bias


def normalise_edges(edges: Tensor, weights: Tensor, node_count: int) -> tuple[Tensor, Tensor]:
    """Return the edges and weights of D^-1/2 (A + I) D^-1/2, where D has the degrees of A + I. A has no self-loops."""
    loops = torch.arange(node_count, device=edges.device).expand(2, -1)
    edges, weights = torch.cat([edges, loops], 1), torch.cat([weights, weights.new_ones(node_count)])
    starts, ends = edges
    scales = weights.new_zeros(node_count).index_add_(0, ends, weights).pow(-0.5)
    return edges, scales[starts] * weights * scales[ends]


class GcnNetwork(nn.Module):
    def __init__(self, width: int, uses_attention_edges: bool) -> None:
        super().__init__()
        self._uses_attention_edges = uses_attention_edges
        self.convolutions = nn.ModuleList(GraphConvolution(*pair) for pair in pairwise((width, *LAYER_WIDTHS)))
        self.dropout = nn.Dropout(DROPOUT)
        self.output = nn.Linear(LAYER_WIDTHS[-1], 2)

    def forward(self, windows: Sequence[np.ndarray]) -> Tensor:
        """Return the [windows, 2] logits of human and machine text, from each window's nodes."""
        states, edges, weights, window_indices = join_graphs(
            windows, self._uses_attention_edges, self.output.weight.device
        )
        edges, weights = normalise_edges(edges, weights, len(states))
        for convolution in self.convolutions:
            states = convolution(states, edges, weights).relu()
        sums = states.new_zeros(len(windows), states.shape[1]).index_add_(0, window_indices, states)
        return self.output(self.dropout(sums / torch.bincount(window_indices)[:, None]))

    def split_batches(self, window_count: int) -> list[slice]:
        """Return slices that split `window_count` windows into batches."""
        batch_size = CPU_BATCH_WINDOWS * (16 if self.output.weight.is_cuda else 1)
        return [slice(start, start + batch_size) for start in range(0, window_count, batch_size)]

    @torch.inference_mode()
    def compute_log_odds(self, windows: Sequence[np.ndarray]) -> np.ndarray:
        """Return float32 [windows]. The network must be in evaluation mode."""
        logits = torch.cat([self(windows[batch]) for batch in self.split_batches(len(windows))])
        return (logits[:, 1] - logits[:, 0]).cpu().numpy()
