"""Split articles into five-sentence passages, and count dropped text by reason."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from tda.corpus.documents import Document
from tda.corpus.prose import extract_prose
from tda.detectors.data.rows import compute_key
from tda.text.sentences import PASSAGE_SENTENCES, iter_sentence_spans, iter_sentences

CLEANING_VERSION = 1  # increment when the output of this module or `prose` changes, to invalidate stored results
MAX_HUMAN_DIGIT_FRACTION, MAX_MACHINE_DIGIT_FRACTION = 0.05, 0.30
MIN_SHARED_SENTENCES = 3  # two texts with this many sentences in common are duplicates

NO_TEXT = "rows that are empty or cannot be read"
TOO_SHORT = "passages of fewer than five sentences"
TOO_MANY_DIGITS = "passages with too many digits"
REFERENCES = 'passages with "References" or "Sources" before their last sentence'
REPEATED = "passages that mostly repeat earlier ones"
TRUNCATED_SUFFIXES = "ends of generated texts, after their fifth sentence"

_REFERENCES = re.compile(r"\b(?:References|Sources|REFERENCES|SOURCES)\b")


def clean_documents(documents: Iterable[Document], dropped: Counter[str]) -> Iterator[Document]:
    """Yield the valid passages of `documents`, and count the rest in `dropped`.

    An unlabelled document is labelled human. Passages inherit the document's group, or use its id as their group. A
    machine document yields only its first passage.
    """
    seen_hashes: set[int] = set()
    for document in documents:
        if not document.text:
            dropped[NO_TEXT] += 1
            continue
        candidates = split_passages(extract_prose(document.text, dropped)) or [""]
        if document.machine and len(candidates) > 1:
            dropped[TRUNCATED_SUFFIXES] += 1
            del candidates[1:]
        for index, passage in enumerate(candidates):
            hashes = hash_sentences(passage)
            reason = get_drop_reason(passage, document.machine) or (
                len(hashes & seen_hashes) >= MIN_SHARED_SENTENCES and REPEATED
            )
            if reason:
                dropped[reason] += 1
                continue
            seen_hashes |= hashes
            label, group = document.label or "human", document.group or document.id
            yield replace(document, id=f"{document.id}/{index}", text=passage, label=label, group=group)


def split_passages(prose: str) -> list[str]:
    """Split `prose` into passages of `PASSAGE_SENTENCES` sentences. The last passage may be shorter."""
    spans, result = iter_sentence_spans(prose), []
    while passage_spans := list(islice(spans, PASSAGE_SENTENCES)):
        result.append(prose[passage_spans[0][0] : passage_spans[-1][1]])
    return result


def get_drop_reason(passage: str, machine: bool) -> str | None:
    """Return the reason to drop `passage`, or None if it is valid."""
    spans = list(iter_sentence_spans(passage))
    if len(spans) < PASSAGE_SENTENCES:
        return TOO_SHORT
    if sum(map(str.isdigit, passage)) > (MAX_MACHINE_DIGIT_FRACTION if machine else MAX_HUMAN_DIGIT_FRACTION) * len(
        passage
    ):
        return TOO_MANY_DIGITS
    return REFERENCES if _REFERENCES.search(passage, 0, spans[-1][0]) else None


def is_passage(text: str) -> bool:
    """Return whether `text` has the form of a cleaned passage: five ASCII sentences with single spaces."""
    is_normalized = text.isascii() and text == " ".join(text.split())
    return is_normalized and len(list(islice(iter_sentences(text), PASSAGE_SENTENCES + 1))) == PASSAGE_SENTENCES


def hash_sentences(prose: str) -> set[int]:
    return set(map(hash_sentence, iter_sentences(prose)))


def hash_sentence(sentence: str) -> int:
    return compute_key(sentence.lower())
