"""Fit a linear model of hashed n-grams, with one output for each generator family, on random crops of texts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tda.detectors.methods.ensemble.crops import HUMAN_CLASS, WINDOW_CHARACTERS, compute_document_weights
from tda.detectors.tensors import Tensors
from tda.features.cpu.jit import kernel
from tda.features.ngrams import hash_ngrams

_CROP_CHARACTERS = (160, 720)
_BATCH_CROPS = 8192
_MIN_CROP_COUNT = 4 * _BATCH_CROPS


@dataclass(frozen=True)
class NgramSettings:
    """Adagrad over `crops_per_text` crops for each text. Each n-gram of a crop is omitted with `dropout`."""

    bucket_count: int = 1 << 21
    crops_per_text: float = 8
    learning_rate: float = 5
    initial_accumulator: float = 1
    dropout: float = 0.2

    def to_json(self) -> dict[str, float]:
        """Return the settings under the keys that the stage cache hashes."""
        return {
            "bucket_count": self.bucket_count,
            "crops_per_text": self.crops_per_text,
            "learning_rate": self.learning_rate,
            "initial_accumulator": self.initial_accumulator,
            "dropout": self.dropout,
        }


@dataclass(frozen=True, eq=False)
class NgramFit:
    """`weights` is int8 [buckets, families].

    `difficulty` has, for each text, the probability of machine text that the model gave its first crop, before it
    had trained on that text.
    """

    weights: np.ndarray
    difficulty: np.ndarray

    def to_tensors(self) -> Tensors:
        return {"weights": self.weights, "difficulty": self.difficulty}


def fit_ngrams(
    texts: Sequence[str], classes: np.ndarray, domains: np.ndarray, settings: NgramSettings, seed: int
) -> NgramFit:
    """Fit on cleaned `texts`. `classes` and `domains` are as in `TokenCorpus`."""
    random = np.random.default_rng(seed)
    lengths = np.array([len(text) for text in texts])
    probabilities = compute_document_weights(classes, domains, lengths / WINDOW_CHARACTERS) / 2
    crop_count = max(int(settings.crops_per_text * len(texts)), _MIN_CROP_COUNT)
    order = random.choice(len(texts), crop_count, p=probabilities)
    # The last row is the bias. A bucket's weights and accumulators share a cache line.
    table = np.zeros((settings.bucket_count + 1, 2, classes.max()), np.float32)
    table[:, 1] = settings.initial_accumulator
    predictions = np.empty(crop_count, np.float32)
    for start in range(0, crop_count, _BATCH_CROPS):
        documents = order[start : start + _BATCH_CROPS]
        sizes = random.integers(*_CROP_CHARACTERS, len(documents))
        starts = random.integers(np.maximum(lengths[documents] - sizes, 0) + 1)
        crops = map(
            _crop_words, [texts[index] for index in documents.tolist()], starts.tolist(), sizes.tolist(), strict=True
        )
        buckets, offsets = hash_ngrams(list(crops), settings.bucket_count)
        keep_mask = random.random(len(buckets), np.float32) >= settings.dropout
        learning_rate = settings.learning_rate * (1 - start / crop_count)
        predictions[start : start + _BATCH_CROPS] = _train_batch(
            buckets, offsets, keep_mask, classes[documents].astype(np.int64), table, learning_rate
        )
    difficulty = np.zeros(len(texts), np.float32)
    documents, first_crops = np.unique(order, return_index=True)
    difficulty[documents] = predictions[first_crops]
    weights = table[:-1, 0]
    return NgramFit(np.round(weights * (127 / np.abs(weights).max())).astype(np.int8), difficulty)


def _crop_words(text: str, start: int, size: int) -> str:
    end = text.find(" ", start + size)
    return text[text.rfind(" ", 0, start) + 1 : end if end >= 0 else None]


@kernel
def _train_batch(
    buckets: np.ndarray, offsets: np.ndarray, keep_mask: np.ndarray, classes: np.ndarray, table: np.ndarray, rate: float
) -> np.ndarray:
    """Update `table` by softmax regression, with a logit of 0 for human text. Return each crop's prediction."""
    family_count = table.shape[2]
    predictions = np.empty(len(classes), np.float32)
    active = np.empty(np.diff(offsets).max() + 1, np.int64)
    logits = np.empty(family_count, np.float32)
    for crop in range(len(classes)):
        active[0], count = len(table) - 1, 1
        for index in range(offsets[crop], offsets[crop + 1]):
            active[count] = buckets[index]
            count += keep_mask[index]
        scale = np.float32(np.sqrt(offsets[crop + 1] - offsets[crop] + 1) / count)
        logits[:] = 0
        for bucket in active[:count]:
            for family in range(family_count):
                logits[family] += table[bucket, 0, family]
        odds = np.exp(np.clip(logits * scale, np.float32(-30), np.float32(30)))
        gradients = odds / (np.float32(1) + odds.sum())
        predictions[crop] = gradients.sum()
        if classes[crop] != HUMAN_CLASS:
            gradients[classes[crop] - 1] -= 1
        gradients *= scale
        for bucket in active[:count]:
            for family in range(family_count):
                table[bucket, 1, family] += gradients[family] * gradients[family]
                table[bucket, 0, family] -= np.float32(rate) * gradients[family] / np.sqrt(table[bucket, 1, family])
    return predictions
