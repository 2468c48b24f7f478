"""Detect the content type of a document: prose in some language, or content that a detector should not score.

The rules are biased toward prose, because other content gets no score. Fractions count UTF-8 bytes, so a Chinese
character has about the weight of the equivalent Latin letters.
"""

import re
import string
from collections.abc import Iterable, Sequence
from itertools import batched

import numpy as np

from tda.text.content.byte_statistics import (
    ByteSlices,
    SubstringCounter,
    count_distinct_ngrams,
    count_phrase_bytes,
    count_spaces,
)
from tda.text.content.language import identify_languages
from tda.text.content_type_names import UNKNOWN_LANGUAGE

type _ShapeCounts = dict[bytes, np.ndarray]  # the number of matches of a pattern in the shape of each sample

_BATCH_DOCUMENTS = 512
_MAX_PASSAGES = 8
_MAX_PASSAGE_CHARACTERS = 1000
_MIN_STRUCTURE_BYTES = 64
_MIN_SYNTAX_FRACTION = 0.008

_URL = re.compile(r"""https?://[^ "'<>)\],]*""")
_FORMULA = re.compile(r"\$(?<=[ (]\$)(?! )[^$]{1,80}+(?<! )\$(?=[ .,;:)-])|\\\(.{1,80}?\\\)")
_FORMULA_END = re.compile(r"\$[ .,;:)-]")  # unlike the sign of a price
_DECORATION = re.compile(r"___+|====+|_(?<= _)(?=[^\W_])|_(?<=[^\W_]_)(?=[ .,])")  # rules and Markdown's emphasis
_SEPARATOR = re.compile("[\u00b7\u2022\u2190-\u21ff\u2500-\u25ff]")  # bullets, arrows and box drawing

# The shape of a text replaces each byte with its character class. Other punctuation is unchanged.
_SHAPES = {
    b"a": string.ascii_lowercase.encode(),
    b"A": string.ascii_uppercase.encode(),
    b"w": bytes(range(0xE0, 0xF0)),  # lead byte of a three-byte character, as in every script without spaces
    b"u": bytes([*range(0x80, 0xE0), *range(0xF0, 0x100)]),
    b"0": string.digits.encode(),
    b"=": b"{}<=_\\",
    b".": b".!?",
}
_SHAPE_TABLE = bytes.maketrans(b"".join(_SHAPES.values()), b"".join(key * len(group) for key, group in _SHAPES.items()))
_CODE_MARKERS = (b"=", b"a(", b");", b"::", b'":', b"//", b"/*", b" # ", b"$A", b"a[", b" -a", b"a: a")
_SHAPE_COUNTER = SubstringCounter((*_CODE_MARKERS, b"0", b"0:00:00", b"a.a", b"a0", b"A0", b". ", b'."', b"w"))
# Base64 or hexadecimal.
_ENCODED = re.compile(rb" (?:[aA0+/]{32,}+|(?:[aA0]{2} ){16,}+)")
_FUNCTION_WORDS = frozenset(
    b"""a about after all an and are as at be because been but by can could did do for from had has have he her his how
    i if in into is it its me more my no not of on or our she so such than that the their them there these they this
    to u up was we were what when which while who will with would you your""".split()
)


def detect_content_types(documents: Iterable[Sequence[str]]) -> list[str]:
    """Return for each document an ISO 639 code if it is prose, or else "code", "table", "repetition" or "unknown".

    A document is given as the cleaned texts of its windows.
    """
    batches = batched(map(_sample_passages, documents), _BATCH_DOCUMENTS, strict=False)
    return [content_type for batch in batches for content_type in _classify_samples(ByteSlices.from_texts(batch))]


def _classify_samples(samples: ByteSlices) -> list[str]:
    shapes = samples.translate(_SHAPE_TABLE)
    counts = _SHAPE_COUNTER.count_matches(shapes)
    content_types = _classify_by_structure(samples, shapes, counts).astype(object)
    is_prose = content_types == ""
    content_types[is_prose] = identify_languages(samples.select_texts(is_prose))
    word_counts = count_spaces(shapes) - 1
    has_few_sentences = (word_counts >= 20) & (_count_sentence_ends(counts) <= word_counts / 50)
    has_language = is_prose & (content_types != UNKNOWN_LANGUAGE)
    has_spaces = _compute_wide_fractions(shapes, counts) <= 0.5
    for index in np.flatnonzero(has_language & has_few_sentences & has_spaces).tolist():
        if _is_word_list(samples.get_text(index), shapes.get_text(index), word_counts[index], content_types[index]):
            content_types[index] = "table"
    return content_types.tolist()


def _sample_passages(passages: Sequence[str]) -> bytes:
    """Join evenly spaced `passages` with spaces. Replace each URL with a digit and each inline formula with a word."""
    count = min(len(passages), _MAX_PASSAGES)
    text = " ".join([passages[index * len(passages) // count][:_MAX_PASSAGE_CHARACTERS] for index in range(count)])
    text = f" {text} "
    # A search for one character is much faster than a regex, and most texts need no replacement.
    if not text.isascii():
        text = _SEPARATOR.sub("|", text)
    if "/" in text:
        text = _URL.sub("0", text)
    if "_" in text or "=" in text:
        text = _DECORATION.sub("", text)
    if ("$" in text and _FORMULA_END.search(text)) or "\\" in text:
        text = _FORMULA.sub("x", text)
    return text.encode()


def _classify_by_structure(samples: ByteSlices, shapes: ByteSlices, counts: _ShapeCounts) -> np.ndarray:
    """Return str [samples]: "repetition", "code" or "table", or "" for a sample with the structure of prose."""
    sizes = shapes.ends - shapes.starts
    digit_fractions = counts[b"0"] / sizes
    timestamp_counts = counts[b"0:00:00"]
    has_timestamps = timestamp_counts > sizes / 250
    # Without its digits, any table of numbers would look repetitive.
    is_repetition = ((digit_fractions < 0.2) | has_timestamps) & _is_repetitive(samples, sizes - counts[b"0"])
    marker_counts = np.sum([counts[marker] for marker in _CODE_MARKERS], axis=0)
    # A dot between letters may be only a sentence end with a missing space.
    syntax_fractions = (marker_counts + np.minimum(counts[b"a.a"], 4 * marker_counts)) / sizes
    # Without syntax, the rules below need only know whether the phrases reach `min_phrase_fractions`.
    min_phrase_fractions = 0.3 + digit_fractions
    limits = np.where(syntax_fractions > _MIN_SYNTAX_FRACTION, sizes, min_phrase_fractions * sizes + 2).astype(np.int64)
    phrase_fractions = np.maximum(count_phrase_bytes(shapes, limits) / sizes, _compute_wide_fractions(shapes, counts))
    # A higher fraction of phrases allows more formulas and identifiers.
    has_syntax = syntax_fractions > np.maximum(_MIN_SYNTAX_FRACTION, 0.08 * (phrase_fractions - 0.4))
    is_log = has_timestamps & (phrase_fractions > 0.2) & (_count_sentence_ends(counts) < timestamp_counts / 2)
    is_encoded = counts[b"a0"] + counts[b"A0"] > 0
    for index in np.flatnonzero(is_encoded).tolist():
        encoded_size = sum(map(len, _ENCODED.findall(shapes.get_text(index))))
        is_encoded[index] = encoded_size > sizes[index] / 2
    is_table = phrase_fractions < min_phrase_fractions
    return np.select(
        [sizes < _MIN_STRUCTURE_BYTES, is_repetition, has_syntax | is_log | is_encoded, is_table],
        ["", "repetition", "code", "table"],
        "",
    )


def _is_repetitive(samples: ByteSlices, sizes: np.ndarray) -> np.ndarray:
    """Return whether few 8-byte n-grams are distinct. They and `sizes` omit digits, since counters and times vary."""
    max_counts = np.ceil(0.13 * (sizes - 7)).astype(np.int64)
    return (sizes >= _MIN_STRUCTURE_BYTES) & (count_distinct_ngrams(samples, max_counts + 1) <= max_counts)


def _is_word_list(sample: bytes, shape: bytes, word_count: int, language: str) -> bool:
    """Return whether `sample`, which has few sentence ends, is a menu or a keyword list."""
    if shape.count(b" 0") > 0.2 * word_count:
        return True
    item_fraction = max(shape.count(b" Aa"), shape.count(b", ") + shape.count(b"| ")) / word_count
    if language != "en":
        return item_fraction > 0.55
    function_word_fraction = sum(map(_FUNCTION_WORDS.__contains__, sample.lower().split())) / word_count
    return function_word_fraction < (0.18 if item_fraction > 0.35 else 0.09)


def _count_sentence_ends(counts: _ShapeCounts) -> np.ndarray:
    return counts[b". "] + counts[b'."']


def _compute_wide_fractions(shapes: ByteSlices, counts: _ShapeCounts) -> np.ndarray:
    """Return the fraction of bytes in scripts such as Chinese and Thai, where a shape shows no word boundaries."""
    return 3 * counts[b"w"] / (shapes.ends - shapes.starts)
