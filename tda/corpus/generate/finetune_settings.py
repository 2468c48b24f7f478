"""Settings and result of fine-tuning a generator. This module does not import torch."""

from dataclasses import dataclass
from typing import Any, Self

from tda.corpus.generate.sampling import DEFAULT_GENERATOR
from tda.errors import UsageError


@dataclass(frozen=True)
class FinetuneSettings:
    """Fine-tuning settings.

    `max_tokens` limits the training tokens per epoch; 0 means no limit. Articles that overlap the classification texts
    are dropped if `drop_overlap` is set, and raise an error otherwise.
    """

    model: str = DEFAULT_GENERATOR
    epochs: int = 1
    learning_rate: float = 1e-4
    max_tokens: int = 0
    seed: int = 0
    drop_overlap: bool = False

    def __post_init__(self) -> None:
        if self.epochs < 1 or self.max_tokens < 0 or self.seed < 0 or not 0 < self.learning_rate <= 1:
            raise UsageError(
                "fine-tuning requires epochs >= 1, 0 < learning rate <= 1, max tokens >= 0 and seed >= 0; "
                f"got {self.epochs}, {self.learning_rate}, {self.max_tokens} and {self.seed}."
            )

    def to_json(self) -> dict[str, Any]:
        """Return the settings as stored in finetune.json and hashed. The keys must not change."""
        return {
            "model": self.model,
            "epochs": self.epochs,
            "learning_rate": self.learning_rate,
            "max_tokens": self.max_tokens,
            "seed": self.seed,
            "drop_overlap": self.drop_overlap,
        }


@dataclass(frozen=True)
class FinetuneResult:
    """The result of fine-tuning. Perplexities are on held-out articles; `overlapping` counts dropped articles."""

    articles: int
    overlapping: int
    tokens: int
    perplexity_before: float
    perplexity_after: float

    def to_json(self) -> dict[str, Any]:
        return {
            "articles": self.articles,
            "overlapping": self.overlapping,
            "tokens": self.tokens,
            "perplexity_before": self.perplexity_before,
            "perplexity_after": self.perplexity_after,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return cls(
            data["articles"], data["overlapping"], data["tokens"], data["perplexity_before"], data["perplexity_after"]
        )

    def __str__(self) -> str:
        return (
            f"Trained on {self.tokens:,} tokens from {self.articles:,} articles; {self.overlapping:,} others "
            f"overlap the classification texts. Perplexity on held-out articles: {self.perplexity_before:.1f} before, "
            f"{self.perplexity_after:.1f} after."
        )
