"""Compute the word counts, keywords and shortcuts of a corpus in one pass with bounded memory."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tda.corpus.documents import Document
from tda.corpus.statistics.keywords import extract_tfidf_keywords, extract_yake_keywords
from tda.corpus.statistics.shortcut_check import SampleKey, ShortcutCheck
from tda.corpus.statistics.shortcuts import Shortcut
from tda.text.sentences import iter_sentences

SAMPLE_CHARACTERS = 2000
_WORD = re.compile(r"\w+(?:(?:['\u2019-]|(?<=\d)[.,](?=\d))\w+)*")


@dataclass(frozen=True)
class TextSetStatistics:
    """Statistics of the human texts, the unlabelled texts or one generator's texts: means per text or per sentence."""

    name: str
    label: str | None
    texts: int
    words: float
    unique_words: float
    sentence_words: float
    sentence_unique_words: float
    lexical_diversity: float
    tfidf_keywords: tuple[str, ...]
    yake_keywords: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "label": self.label,
            "texts": self.texts,
            "words": self.words,
            "unique_words": self.unique_words,
            "sentence_words": self.sentence_words,
            "sentence_unique_words": self.sentence_unique_words,
            "lexical_diversity": self.lexical_diversity,
            "tfidf_keywords": self.tfidf_keywords,
            "yake_keywords": self.yake_keywords,
        }


@dataclass(frozen=True)
class CorpusAnalysis:
    """The statistics of a corpus.

    `unchecked` lists the generators with too few machine or human groups for the shortcut check. `wordless` counts the
    documents that contain no word.
    """

    columns: tuple[TextSetStatistics, ...]
    shortcuts: tuple[Shortcut, ...]
    unchecked: tuple[str, ...]
    wordless: int


def extract_words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def compute_corpus_analysis(documents: Iterable[Document]) -> CorpusAnalysis:
    """Return the statistics of `documents`, which are read once."""
    accumulators: defaultdict[SampleKey, _WordCountAccumulator] = defaultdict(_WordCountAccumulator)
    check = ShortcutCheck(SAMPLE_CHARACTERS)
    wordless_count = 0
    for document in documents:
        if key := check.add_document(document):
            accumulators[key].add_document(document)
        else:
            wordless_count += 1
    columns = tuple(
        accumulators[label, name].build_statistics(name, label, check.samples[label, name].get_excerpts())
        for label, name in sorted(accumulators, key=lambda key: (key[0] is None, key))
    )
    shortcuts, unchecked = check.compare_generators()
    return CorpusAnalysis(columns, shortcuts, unchecked, wordless_count)


class _WordCountAccumulator:
    """Running totals for one `TextSetStatistics`."""

    def __init__(self) -> None:
        self._text_count = self._word_count = self._unique_word_count = self._sentence_count = (
            self._sentence_unique_word_count
        ) = 0
        self._diversity_sum = 0.0

    def add_document(self, document: Document) -> None:
        word_count = 0
        unique: set[str] = set()
        for sentence in iter_sentences(document.text):
            if words := extract_words(sentence):
                distinct = set(words)
                unique |= distinct
                word_count += len(words)
                self._sentence_count += 1
                self._sentence_unique_word_count += len(distinct)
        self._text_count += 1
        self._word_count += word_count
        self._unique_word_count += len(unique)
        self._diversity_sum += len(unique) / word_count

    def build_statistics(self, name: str, label: str | None, excerpts: list[str]) -> TextSetStatistics:
        return TextSetStatistics(
            name,
            label,
            self._text_count,
            words=self._word_count / self._text_count,
            unique_words=self._unique_word_count / self._text_count,
            sentence_words=self._word_count / self._sentence_count,
            sentence_unique_words=self._sentence_unique_word_count / self._sentence_count,
            lexical_diversity=self._diversity_sum / self._text_count,
            tfidf_keywords=extract_tfidf_keywords(excerpts),
            yake_keywords=extract_yake_keywords(excerpts),
        )
