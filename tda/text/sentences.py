"""Split English text into sentences, without a downloaded model."""

from collections.abc import Iterator

import sentencex

PASSAGE_SENTENCES = 5
_SLICE_CHARACTERS = 4096  # sentencex takes quadratic time in a paragraph's length


def iter_sentence_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each sentence, without surrounding spaces. A quotation is never split."""
    start = 0
    while start < len(text):
        chunk = text[start : start + _SLICE_CHARACTERS]
        boundaries = sentencex.get_sentence_boundaries("en", chunk)
        resume_offset = len(chunk)
        if start + len(chunk) < len(text) and boundaries and boundaries[-1]["start_index"]:
            resume_offset = boundaries.pop()["start_index"]
        for sentence in boundaries:
            if words := sentence["text"].strip():
                sentence_start = start + sentence["start_index"] + sentence["text"].index(words[0])
                yield sentence_start, sentence_start + len(words)
        start += resume_offset


def iter_sentences(text: str) -> Iterator[str]:
    return (text[start:end] for start, end in iter_sentence_spans(text))
