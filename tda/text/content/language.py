"""Identify the language of a text, or find that it has no single language.

The text is split into segments, and a language must fit most of them. A segment that is dense in English function
words is English without a call to py3langid, so most English texts neither load nor run its model.
"""

import re
from collections import Counter, defaultdict

import numpy as np

from tda.text.content.byte_statistics import ByteSlices, WordSet
from tda.text.content_type_names import UNKNOWN_LANGUAGE

_MAX_SEGMENTS = 4
_MIN_SEGMENT_BYTES = 96
_MAX_CLASSIFIED_BYTES = 128
_MIN_SEGMENT_FRACTION = 0.7
_MAX_BYTES_PER_ENGLISH_WORD = 60
# Names and headings give little evidence for any language, and an English text that is misclassified gets no score.
_ENGLISH_PRIOR = 10
# Text in a script that the model lacks gets a nearly uniform distribution, below this probability.
_MIN_PROBABILITY = 0.02
# A language fits a segment if it is at least this likely, relative to the segment's most likely language.
_MIN_PROBABILITY_RATIO = 0.02

_MARKDOWN_BYTES = b"*#"
_LETTER = re.compile(r"[^\W\d_]")
# Function words that are rare in other languages, so not "a", "in", "is", "to" or "was".
_ENGLISH_WORDS = WordSet(
    b"""about after and because been but can could did from has have his how into it its more not of or our she should
    such than that the their them there these they this up were what when which while who with would you your""".split()
)

_LABEL_CODES = {"gug": "gn", "zxx": UNKNOWN_LANGUAGE}


def identify_languages(texts: ByteSlices) -> list[str]:
    """Return the ISO 639 code of each of the UTF-8 `texts`, or "unknown" if no language fits 70% of its segments."""
    segments, offsets = _split_segments(texts)
    min_word_counts = -((segments.starts - segments.ends) // _MAX_BYTES_PER_ENGLISH_WORD)
    is_english = _ENGLISH_WORDS.has_matches(segments, min_word_counts)
    english_counts = np.add.reduceat(is_english, offsets[:-1])
    languages = ["en"] * len(english_counts)
    for index in np.flatnonzero(english_counts < _MIN_SEGMENT_FRACTION * np.diff(offsets)):
        other_indices = offsets[index] + np.flatnonzero(~is_english[offsets[index] : offsets[index + 1]])
        languages[index] = _select_language(list(map(segments.get_text, other_indices)), int(english_counts[index]))
    return languages


def _select_language(other_segments: list[bytes], english_count: int) -> str:
    """Return the language of a text that has `english_count` English segments, and `other_segments`."""
    total_count = english_count + len(other_segments)
    required_count = _MIN_SEGMENT_FRACTION * total_count
    segment_counts = Counter(en=english_count)
    probability_sums = defaultdict(float, en=float(english_count))
    for segment in other_segments:
        # No later segment can overtake a language that has more than half of all the probability.
        leader = max(probability_sums, key=probability_sums.__getitem__)
        if segment_counts[leader] >= required_count and probability_sums[leader] > total_count / 2:
            break
        for label, probability in _find_candidates(segment).items():
            segment_counts[label] += 1
            probability_sums[label] += probability
    labels = [label for label, count in segment_counts.items() if count >= required_count]
    best_label = max(labels, key=probability_sums.__getitem__, default=UNKNOWN_LANGUAGE)
    return _LABEL_CODES.get(best_label, best_label)


def _split_segments(texts: ByteSlices) -> tuple[ByteSlices, np.ndarray]:
    """Return equally long segments of each text. Those of text t have the indices `offsets[t]:offsets[t + 1]`."""
    sizes = texts.ends - texts.starts
    counts = np.clip(sizes // _MIN_SEGMENT_BYTES, 1, _MAX_SEGMENTS)
    boundaries = texts.starts[:, None] + np.arange(_MAX_SEGMENTS + 1) * sizes[:, None] // counts[:, None]
    is_segment = np.arange(_MAX_SEGMENTS) < counts[:, None]
    segments = ByteSlices(texts.data, boundaries[:, :-1][is_segment], boundaries[:, 1:][is_segment])
    return segments, np.concatenate([[0], np.cumsum(counts)])


def _find_candidates(segment: bytes) -> dict[str, float]:
    """Return the probability of each language that fits the start of `segment`."""
    from tda.text.content.language_model import get_model

    text = segment.translate(None, _MARKDOWN_BYTES)[:_MAX_CLASSIFIED_BYTES].decode(errors="ignore")
    if not _LETTER.search(text):
        return {}
    model = get_model()
    weights = model.compute_probabilities(text)
    if weights.max() < _MIN_PROBABILITY:
        return {}
    weights[model.labels.index("en")] *= _ENGLISH_PRIOR
    indices, total = np.flatnonzero(weights >= _MIN_PROBABILITY_RATIO * weights.max()), weights.sum()
    return {model.labels[index]: float(weights[index] / total) for index in indices}
