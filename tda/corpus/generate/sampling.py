"""Token sampling settings. This module does not import torch."""

import math
from dataclasses import dataclass
from typing import Any

from tda.errors import UsageError

DEFAULT_GENERATOR = "openai-community/gpt2"


@dataclass(frozen=True)
class SamplingSettings:
    """Sampling settings. `top_k=0` and `top_p=1` disable truncation; with `temperature=1` that is pure sampling.

    A `repetition_penalty` above 1 lowers the logits of the tokens that a text already has.
    """

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 1.0
    min_new_tokens: int = 0
    max_new_tokens: int = 200
    seed: int = 0
    repetition_penalty: float = 1

    def __post_init__(self) -> None:
        if not self.temperature > 0:
            raise UsageError(f"temperature must be above 0; got {self.temperature}. For greedy text, use top-k 1.")
        if self.top_k < 0:
            raise UsageError(f"top-k must be 0 (all tokens) or more; got {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise UsageError(f"top-p must be above 0 and at most 1; got {self.top_p}.")
        if not 1 <= self.repetition_penalty < math.inf:
            raise UsageError(f"repetition penalty must be 1 (none) or more; got {self.repetition_penalty}.")
        if self.max_new_tokens < 1 or not 0 <= self.min_new_tokens <= self.max_new_tokens:
            raise UsageError(
                "max new tokens must be 1 or more, and min new tokens from 0 up to it; "
                f"got {self.max_new_tokens} and {self.min_new_tokens}."
            )

    def to_json(self) -> dict[str, Any]:
        """Return the settings as stored and fingerprinted. The keys must not change."""
        return {
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "min_new_tokens": self.min_new_tokens,
            "max_new_tokens": self.max_new_tokens,
            "seed": self.seed,
        } | ({} if self.repetition_penalty == 1 else {"repetition_penalty": self.repetition_penalty})


PASSAGE_SAMPLING = SamplingSettings(max_new_tokens=256)
