"""Sample the batches of token crops on which the encoder is fine-tuned."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any, NamedTuple, Self

import numpy as np

from tda.text.prefix_tokenizer import PrefixTokenizer, configure_backend
from tda.text.slices import TextSlices

HUMAN_CLASS = 0
MAX_DOCUMENT_TOKENS = 1024
WINDOW_CHARACTERS = 560  # the usual length of 128 tokens of English
# Batch lengths as fractions of a window, and the probability of each.
_LENGTH_FRACTIONS, _LENGTH_PROBABILITIES = (0.25, 0.5, 0.75, 1.0), (0.1, 0.25, 0.2, 0.45)
_MAX_WEIGHTED_WINDOWS = 4
_PREFIX_PROBABILITY = 0.25
_TYPO_CROP_PROBABILITY, _MAX_TYPO_RATE = 0.15, 0.05
_HARD_NEGATIVE_BOOST = 6
_PAIRED_HUMAN_BOOST = 4


class CropMix(NamedTuple):
    """The fraction of crops that join two texts, and the extra weight of a machine text that a model missed."""

    splice_probability: float = 0.2
    hard_positive_boost: float = 0


DEFAULT_CROP_MIX = CropMix()


@dataclass(frozen=True, eq=False)
class TokenCorpus:
    """Document d has the tokens `ids[offsets[d] : offsets[d + 1]]`.

    `classes[d]` is `HUMAN_CLASS`, or 1 + the index of its generator family. `domains[d]` is its domain's index.
    """

    ids: np.ndarray
    offsets: np.ndarray
    classes: np.ndarray
    domains: np.ndarray

    @classmethod
    def from_texts(cls, texts: Sequence[str], tokenizer: Any, classes: np.ndarray, domains: np.ndarray) -> Self:
        """Tokenise cleaned `texts`, keeping the first `MAX_DOCUMENT_TOKENS` tokens of each."""
        tokenize = PrefixTokenizer(configure_backend(tokenizer))
        documents = []
        for batch in batched(texts, 1024, strict=False):
            ids, counts, _ = tokenize(TextSlices.from_texts(batch), MAX_DOCUMENT_TOKENS)
            documents += [row[:count].copy() for row, count in zip(ids, counts, strict=True)]
        return cls(np.concatenate(documents), np.cumsum([0, *map(len, documents)]), classes, domains)


class CropBatch(NamedTuple):
    """Crops of one length, without padding.

    `ids` is int64 [crops, length], with [CLS] and [SEP]. `token_classes` is int64 [crops, length - 2].
    `documents` has the source document of each crop, or -1 for a splice of two.
    """

    ids: np.ndarray
    token_classes: np.ndarray
    documents: np.ndarray


def compute_document_weights(classes: np.ndarray, domains: np.ndarray, window_counts: np.ndarray) -> np.ndarray:
    """Return weights that sum to 1 over the human documents and to 1 over the machine documents.

    Each generator family, and each domain within a class, weighs the square root of its number of windows. Human
    documents weigh more in a domain that has machine text too, so that genre is less of a shortcut.
    """
    sizes = np.clip(window_counts, 0.25, _MAX_WEIGHTED_WINDOWS)
    strata = np.unique(classes * (domains.max() + 1) + domains, return_inverse=True)[1]
    weights = sizes / np.sqrt(np.bincount(strata, sizes))[strata]
    weights *= np.sqrt(np.bincount(classes, sizes))[classes] / np.bincount(classes, weights)[classes]
    is_machine = classes != HUMAN_CLASS
    is_paired = np.isin(domains, np.intersect1d(domains[is_machine], domains[~is_machine]))
    return _normalize_by_label(weights * np.where(is_paired & ~is_machine, _PAIRED_HUMAN_BOOST, 1), is_machine)


def _normalize_by_label(weights: np.ndarray, is_machine: np.ndarray) -> np.ndarray:
    labels = is_machine.astype(np.int64)
    return weights / np.maximum(np.bincount(labels, weights, 2), np.finfo(float).tiny)[labels]


class CropSampler:
    """Draw crops whose length, position, splices and typos are independent of their label."""

    def __init__(
        self, corpus: TokenCorpus, tokenizer: Any, window_tokens: int, mix: CropMix = DEFAULT_CROP_MIX
    ) -> None:
        self._corpus, self._mix = corpus, mix
        self._lengths = np.diff(corpus.offsets)
        self._is_machine = corpus.classes != HUMAN_CLASS
        self._weights = compute_document_weights(corpus.classes, corpus.domains, self._lengths / window_tokens)
        self._backend = configure_backend(tokenizer)
        self._special_ids = tokenizer.cls_token_id, tokenizer.sep_token_id
        # Both classes need documents of every batch length.
        max_length = min(
            int(np.quantile(self._lengths[class_mask], 0.9)) for class_mask in (self._is_machine, ~self._is_machine)
        )
        lengths = np.round(np.multiply(_LENGTH_FRACTIONS, window_tokens)).astype(int) - 2
        self._crop_lengths = np.clip(lengths, 1, max(max_length, 1))
        self.set_difficulty(np.zeros(len(self._lengths)))

    def set_difficulty(self, difficulty: np.ndarray) -> None:
        """Oversample misclassified documents. `difficulty` is the probability that a model gave to machine text."""
        positive_boosts = self._mix.hard_positive_boost * (1 - difficulty)
        weights = self._weights * (1 + np.where(self._is_machine, positive_boosts, _HARD_NEGATIVE_BOOST * difficulty))
        self._cumulative_weights = {
            (length, is_machine): np.cumsum(weights * (self._lengths >= length) * (self._is_machine == is_machine))
            for length in set(self._crop_lengths.tolist())
            for is_machine in (False, True)
        }

    def sample_batch(self, random: np.random.Generator, token_count: int) -> CropBatch:
        """Return about `token_count` tokens, in equally many crops that end in human and in machine text."""
        length = int(random.choice(self._crop_lengths, p=_LENGTH_PROBABILITIES))
        crop_count = 2 * max(round(token_count / (2 * (length + 2))), 1)
        ids = np.empty((crop_count, length + 2), np.int64)
        ids[:, 0], ids[:, -1] = self._special_ids
        token_classes = np.empty((crop_count, length), np.int64)
        documents = np.empty(crop_count, np.int64)
        for index in range(crop_count):
            document = documents[index] = self._draw_document(random, length, is_machine=bool(index % 2))
            crop, token_classes[index] = self._draw_crop(random, document, length), self._corpus.classes[document]
            if length >= 16 and random.random() < self._mix.splice_probability:
                # The label of the first part is random, so that a change of topic is no evidence of either class.
                first = self._draw_document(random, length, is_machine=bool(random.integers(2)))
                boundary = int(random.integers(length // 8, length - length // 8))
                crop = np.concatenate([self._draw_crop(random, first, boundary), crop[: length - boundary]])
                token_classes[index, :boundary], documents[index] = self._corpus.classes[first], -1
            ids[index, 1:-1] = self._add_typos(random, crop) if random.random() < _TYPO_CROP_PROBABILITY else crop
        return CropBatch(ids, token_classes, documents)

    def _draw_document(self, random: np.random.Generator, length: int, is_machine: bool) -> int:
        cumulative = self._cumulative_weights[length, is_machine]
        return int(np.searchsorted(cumulative, random.random() * cumulative[-1], side="right"))

    def _draw_crop(self, random: np.random.Generator, document: int, length: int) -> np.ndarray:
        start = self._corpus.offsets[document]
        if random.random() >= _PREFIX_PROBABILITY:
            start += random.integers(self._lengths[document] - length + 1)
        return self._corpus.ids[start : start + length]

    def _add_typos(self, random: np.random.Generator, crop: np.ndarray) -> np.ndarray:
        """Drop, double or transpose a letter in a few words. The result has the length of `crop`."""
        ids = crop.tolist()
        for index in np.flatnonzero(random.random(len(ids)) < random.uniform(0, _MAX_TYPO_RATE))[::-1]:
            word = self._backend.decode([ids[index]])
            if len(word) >= 4 and word.strip().isalpha():
                position = int(random.integers(2, len(word)))
                before, pair, after = word[: position - 1], word[position - 1 : position + 1], word[position + 1 :]
                typo = before + (pair[0], pair + pair[1], pair[::-1])[random.integers(3)] + after
                ids[index : index + 1] = self._backend.encode(typo, add_special_tokens=False).ids or [ids[index]]
        return np.array(ids[: len(crop)])
