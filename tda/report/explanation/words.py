"""Find the words that move a score most through the detector's n-gram features."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tda.detectors.methods.ensemble.detector import NgramDetector
from tda.detectors.scored_text import ScoredText
from tda.encoder.settings import get_ngram_columns
from tda.features.ngrams import score_ngrams

_WORD = re.compile(r"[^\W_]+(?:'[^\W_]+)*")


class WordEffect(NamedTuple):
    """`amount` is the text's score, minus its score if `word` is deleted from the input of the n-gram features."""

    word: str
    amount: float


def compute_word_effects(scored_text: ScoredText, window_indices: Sequence[int]) -> list[WordEffect]:
    """Return the effect of each lowercase word in the given windows, highest first, or nothing without n-grams."""
    detector, windows = scored_text.detector, scored_text.windows
    if not isinstance(detector, NgramDetector):
        return []
    names = get_ngram_columns(detector.ngram_weights.shape[1])
    if not set(names).issubset(detector.columns):
        return []
    column_indices = [detector.columns.index(name) for name in names]
    amounts: dict[str, float] = defaultdict(float)
    for index in window_indices:
        passage = windows.passages[index].lower()
        words = sorted(set(_WORD.findall(passage)))
        features = np.repeat(scored_text.features[index : index + 1], 1 + len(words), axis=0)
        variants = [passage, *(_delete_word(passage, word) for word in words)]
        features[:, column_indices] = score_ngrams(variants, detector.ngram_weights)
        original_score, *scores = detector.score_windows(features).tolist()
        for word, score in zip(words, scores, strict=True):
            amounts[word] += float(windows.token_fractions[index]) * (original_score - score)
    return sorted(map(WordEffect._make, amounts.items()), key=lambda effect: -effect.amount)


def _delete_word(passage: str, word: str) -> str:
    return _WORD.sub(lambda match: "" if match[0] == word else match[0], passage)
