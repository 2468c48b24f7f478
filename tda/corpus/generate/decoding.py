"""Batch-independent sampling for transformers' `generate`, and a check of a model's cache type."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer, LogitsProcessor, RepetitionPenaltyLogitsProcessor


class GumbelNoise(LogitsProcessor):
    """Add Gumbel noise to logits, so that their argmax is a sample from their softmax.

    transformers samples a whole batch from one random generator. Here each row has its own, in `random_generators`.
    """

    def __init__(self, random_generators: Sequence[torch.Generator]) -> None:
        self._random_generators = random_generators

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        noise = torch.empty_like(scores[0])
        for row, random_generator in zip(scores, self._random_generators, strict=True):
            row.sub_(noise.uniform_(torch.finfo(noise.dtype).tiny, 1, generator=random_generator).log_().neg_().log_())
        return scores


class RepetitionPenalty(RepetitionPenaltyLogitsProcessor):
    """transformers' penalty, without the `padding_lengths` tokens at each row's start, which depend on the batch."""

    def __init__(self, penalty: float, padding_lengths: Tensor) -> None:
        super().__init__(float(penalty))
        self._padding_lengths = padding_lengths

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        is_padding = torch.arange(input_ids.shape[1], device=input_ids.device) < self._padding_lengths[:, None]
        unpadded_ids: Any = torch.where(is_padding, input_ids[:, -1:], input_ids)
        return super().__call__(unpadded_ids, scores)


def has_attention_cache(config: Any) -> bool:
    """Return whether a model with `config` caches at least one attention layer.

    `generate` resumes from the length of that cache. A purely recurrent model would process its prefix again.
    """
    return any(isinstance(layer, DynamicLayer) for layer in DynamicCache(config=config).layers)
