"""One layer of a BERT-family encoder, and its operations in floating point."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from tda.encoder.models.onednn_linear import make_linear


class LayerOutput(NamedTuple):
    """float32 `maps` [batch, requested heads, n, n]. `states` and the joined `head_outputs` are [batch, n, width]."""

    maps: Tensor
    states: Tensor | None = None
    head_outputs: Tensor | None = None


class LayerOperations(Protocol):
    """The steps of a layer in one precision. `padding` is bool [batch, 1, 1, n], and marks a suffix of each window."""

    def project_states(self, states: Tensor, needs_values: bool) -> tuple[Tensor, Tensor | None]:
        """Return the scaled queries and the keys, [2, batch, heads, n, head width], and the values if needed."""

    def compute_attention(self, queries: Tensor, keys: Tensor, values: Tensor, padding: Tensor | None) -> Tensor:
        """Return the head outputs, [batch, heads, n, head width]."""

    def update_states(self, states: Tensor, head_outputs: Tensor) -> Tensor:
        """Apply the attention's output projection and the feed-forward network, each with its residual and norm."""


def compute_layer_output(
    operations: LayerOperations, states: Tensor, padding: Tensor | None, map_heads: Tensor | None, needs_states: bool
) -> LayerOutput:
    """Return the maps of the heads with the indices `map_heads`, or of all heads if that is None."""
    projected, values = operations.project_states(states, needs_states)
    maps = _compute_maps(projected if map_heads is None else projected.index_select(2, map_heads), padding)
    if values is None:
        return LayerOutput(maps)
    if map_heads is None:
        head_outputs = maps.to(values.dtype) @ values
    else:
        head_outputs = operations.compute_attention(projected[0], projected[1], values, padding)
    head_outputs = head_outputs.transpose(1, 2).flatten(2)
    return LayerOutput(maps, operations.update_states(states, head_outputs), head_outputs)


def _compute_maps(queries_and_keys: Tensor, padding: Tensor | None) -> Tensor:
    # Features compare weights with thresholds, so this small product is float32 at any precision.
    queries, keys = queries_and_keys.to(torch.float32, memory_format=torch.contiguous_format)
    scores = queries @ keys.mT
    if padding is not None:
        scores.masked_fill_(padding, -torch.inf)
    return scores.softmax(-1)


def join_projections(head_count: int, query: nn.Linear, *others: nn.Linear) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of one linear layer that computes the scaled queries, and then `others`."""
    scale = (len(query.weight) // head_count) ** -0.5
    weight = torch.cat([query.weight * scale, *(other.weight for other in others)])
    return weight, torch.cat([query.bias * scale, *(other.bias for other in others)])


def compute_fused_attention(queries: Tensor, keys: Tensor, values: Tensor, padding: Tensor | None) -> Tensor:
    mask = None if padding is None else ~padding
    return nn.functional.scaled_dot_product_attention(queries, keys, values, mask, scale=1)


class FloatOperations:
    """The `LayerOperations` of float32 and bfloat16, on any device."""

    compute_attention = staticmethod(compute_fused_attention)

    def __init__(self, parts: tuple[Any, ...], head_count: int, to_device: Callable[[Any], Any]) -> None:
        """`to_device` moves a tensor or module to the encoder's device and precision."""
        query, key, value, attention_output, attention_norm, ffn_input, self.activation, ffn_output, final_norm = parts
        self.head_count = head_count
        self.query_key_projection = make_linear(*map(to_device, join_projections(head_count, query, key)))
        self.value_projection, self.attention_output, self.ffn_input, self.ffn_output = (
            make_linear(to_device(part.weight), to_device(part.bias))
            for part in (value, attention_output, ffn_input, ffn_output)
        )
        self.attention_norm, self.final_norm = to_device(attention_norm), to_device(final_norm)

    def project_states(self, states: Tensor, needs_values: bool) -> tuple[Tensor, Tensor | None]:
        projected = self.query_key_projection(states).unflatten(-1, (2, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        if not needs_values:
            return projected, None
        return projected, self.value_projection(states).unflatten(-1, (self.head_count, -1)).transpose(1, 2)

    def update_states(self, states: Tensor, head_outputs: Tensor) -> Tensor:
        states = self.attention_norm(self.attention_output(head_outputs).add_(states))
        return self.final_norm(self.ffn_output(self.activation(self.ffn_input(states))).add_(states))
