"""OpenAI's RoBERTa detector, run with transformers as a baseline."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tda.encoder.device import select_device, select_precision
from tda.encoder.models.hub import from_pretrained
from tda.encoder.models.passages import select_attention
from tda.encoder.settings import ROBERTA_DETECTOR

BATCH_TOKENS = {"cpu": 1536, "cuda": 16_384}


class RobertaBatch(NamedTuple):
    """The `indices` of a batch's texts, their `log_odds` of being machine-generated, and the total `token_count`."""

    indices: list[int]
    log_odds: list[float]
    token_count: int


class RobertaDetector:
    """Runs in float32 as published, or with `fastest` in the hardware's fastest precision and attention kernel."""

    def __init__(self, fastest: bool = False) -> None:
        device = select_device()
        precision = select_precision(device) if fastest else "float32"
        self._tokenizer = from_pretrained(AutoTokenizer, ROBERTA_DETECTOR)
        options = {"dtype": precision, "attn_implementation": select_attention(device, precision)}
        self._model = from_pretrained(AutoModelForSequenceClassification, ROBERTA_DETECTOR, **options).to(device).eval()

    def score(self, texts: Sequence[str], token_counts: Sequence[int]) -> Iterator[RobertaBatch]:
        """Yield scores in batches of similar length. Each text is truncated to its entry in `token_counts`."""
        model, tokenizer, fake_index = self._model, self._tokenizer, self._model.config.label2id["Fake"]
        ids = [
            tokenizer.encode(text, truncation=True, max_length=n) for text, n in zip(texts, token_counts, strict=True)
        ]
        pending = sorted(range(len(ids)), key=lambda index: -len(ids[index]))
        while pending:
            batch_size = BATCH_TOKENS[model.device.type] // len(ids[pending[0]])
            indices, pending = pending[:batch_size], pending[batch_size:]
            padded = tokenizer.pad({"input_ids": [ids[index] for index in indices]}, return_tensors="pt")
            with torch.inference_mode():
                logits = model(**padded.to(model.device)).logits
            log_odds = (logits[:, fake_index] - logits[:, 1 - fake_index]).tolist()
            yield RobertaBatch(indices, log_odds, sum(len(ids[index]) for index in indices))
