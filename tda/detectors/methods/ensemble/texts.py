"""The labelled texts that a recipe trains on, and samples of their windows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tda.detectors.data.examples import LabelledWindows
from tda.detectors.data.rows import compute_key, encode_names
from tda.detectors.methods.ensemble.crops import HUMAN_CLASS, WINDOW_CHARACTERS, compute_document_weights
from tda.detectors.methods.experts.generator_families import find_families
from tda.detectors.tensors import Tensors
from tda.encoder.window_steps import TokenBatch
from tda.features.ngrams import hash_ngrams
from tda.text.cleanup import CleanText
from tda.text.windows import WindowSplitter

_MAX_CLEAN_CHARACTERS, _MAX_RAW_CHARACTERS = 6000, 1_000_000
_MAX_WINDOWS = 4
_CLUSTERED_TEXT_COUNT, _CLUSTERED_NGRAM_COUNT, _CLUSTERED_BUCKET_COUNT = 30_000, 256, 1 << 20


class WindowSample(NamedTuple):
    """Windows in random order, and the class of each."""

    tokens: TokenBatch
    classes: np.ndarray

    def select_first(self, count: int) -> WindowSample:
        return WindowSample(self.tokens.select_windows(np.arange(min(count, len(self.classes)))), self.classes[:count])


@dataclass(frozen=True, eq=False)
class TrainingTexts:
    """Cleaned `texts`, each with its class as in `TokenCorpus` and its domain's name."""

    texts: Sequence[str]
    classes: np.ndarray
    domains: np.ndarray

    @cached_property
    def domain_indices(self) -> np.ndarray:
        return encode_names(self.domains)

    @cached_property
    def hash_inputs(self) -> Tensors:
        """Arrays that identify the texts and their labels, to be hashed."""
        keys = np.array(list(map(compute_key, self.texts)), np.uint64)
        return {"keys": keys, "classes": self.classes, "domains": self.domain_indices}

    def sample_windows(self, window_splitter: WindowSplitter, count: int, seed: int) -> WindowSample:
        """Draw up to `count` distinct windows, weighted as the crops of training are.

        A window's rank depends on a hash of its text, so samples from overlapping sets of texts mostly agree.
        """
        sizes = np.array([len(text) for text in self.texts]) / WINDOW_CHARACTERS
        slot_counts = np.clip(np.ceil(sizes), 1, _MAX_WINDOWS).astype(int)
        weights = compute_document_weights(self.classes, self.domain_indices, sizes) / slot_counts
        document_indices = np.repeat(np.arange(len(sizes)), slot_counts)
        slots = np.arange(len(document_indices)) - np.repeat(np.cumsum(slot_counts) - slot_counts, slot_counts)
        names = zip(self.hash_inputs["keys"][document_indices].tolist(), slots.tolist(), strict=True)
        draws = np.array([compute_key(f"{seed} {key} {slot}") for key, slot in names], float) / 2**64
        selected = np.argsort(-np.log(draws) / weights[document_indices])[:count]
        documents, positions = np.unique(document_indices[selected], return_inverse=True)
        windows, ids = window_splitter.split_texts([self.texts[index] for index in documents], _MAX_WINDOWS)
        exists = slots[selected] < np.diff(windows.offsets)[positions]
        indices = (windows.offsets[positions] + slots[selected])[exists]
        return WindowSample(
            TokenBatch(ids, windows.tokens, windows.passages).select_windows(indices),
            self.classes[document_indices[selected][exists]],
        )


def clean_training_text(text: str) -> str:
    """Return the cleaned start of `text`, which is all that training reads."""
    return CleanText(text[:_MAX_RAW_CHARACTERS]).text[:_MAX_CLEAN_CHARACTERS]


def cluster_generators(
    texts: Sequence[str], is_machine: np.ndarray, generators: np.ndarray, domains: np.ndarray
) -> dict[str, int]:
    """Return each generator's family, from 0, by how its use of common n-grams differs from human use."""
    step = len(texts) // _CLUSTERED_TEXT_COUNT + 1
    passages = [text[:WINDOW_CHARACTERS] for text in texts[::step]]
    buckets, offsets = hash_ngrams(passages, _CLUSTERED_BUCKET_COUNT)
    common = np.sort(np.argsort(-np.bincount(buckets), kind="stable")[:_CLUSTERED_NGRAM_COUNT])
    is_common, ngram_counts = np.isin(buckets, common), np.diff(offsets)
    presence = np.zeros((len(passages), len(common)), np.float32)
    rows = np.arange(len(passages))
    presence[np.repeat(rows, ngram_counts)[is_common], np.searchsorted(common, buckets[is_common])] = 1
    columns = tuple(map(str, common))
    examples = LabelledWindows(
        presence, columns, rows, ngram_counts, is_machine[::step], generators[::step], domains[::step]
    )
    families = find_families(examples, {"ngram": columns})
    return {name: families.get(name, 0) for name in sorted(set(generators[is_machine]))}


def assign_classes(is_machine: np.ndarray, generators: np.ndarray, families: Mapping[str, int]) -> np.ndarray:
    """Return each text's class. A generator that is not in `families` belongs to the first family."""
    return np.where(is_machine, [1 + families.get(name, 0) for name in generators], HUMAN_CLASS)
