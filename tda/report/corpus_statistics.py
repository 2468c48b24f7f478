"""Present corpus statistics as tables, JSON and warnings."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tda.corpus.documents import Document
from tda.corpus.statistics.counts import CorpusAnalysis, compute_corpus_analysis
from tda.corpus.statistics.shortcuts import MIN_GROUPS
from tda.report.tables import Table

_METRIC_FORMATS = {
    "texts": ("Number of texts", ","),
    "words": ("Average word count", ",.1f"),
    "unique_words": ("Average number of unique words", ",.1f"),
    "sentence_words": ("Average number of words in a sentence", ",.1f"),
    "sentence_unique_words": ("Average number of unique words in a sentence", ",.1f"),
    "lexical_diversity": ("Lexical diversity", ".3f"),
}


@dataclass(frozen=True)
class CorpusStatistics(CorpusAnalysis):
    """Corpus statistics, with methods that format them."""

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(shortcut.warning for shortcut in self.shortcuts if shortcut.warning)

    def to_json(self) -> dict[str, Any]:
        """Return the content of statistics.json."""
        return {
            "columns": tuple(column.to_json() for column in self.columns),
            "shortcuts": tuple(shortcut.to_json() for shortcut in self.shortcuts),
            "unchecked": self.unchecked,
            "wordless": self.wordless,
            "warnings": self.warnings,
        }

    def tables(self) -> list[Table]:
        """Return the tables of counts, keywords and, if there are machine texts, shortcuts."""
        tables = [self._build_counts_table(), self._build_keywords_table()]
        return [*tables, self._build_shortcuts_table()] if self.shortcuts or self.unchecked else tables

    def _build_counts_table(self) -> Table:
        rows = [
            [title, *(format(column.to_json()[name], format_spec) for column in self.columns)]
            for name, (title, format_spec) in _METRIC_FORMATS.items()
        ]
        note = f"Rows left out for having no word: {self.wordless:,}." if self.wordless else ""
        return Table("Corpus", ["", *(column.name for column in self.columns)], rows, note)

    def _build_keywords_table(self) -> Table:
        rows = [
            [column.name, ", ".join(column.tfidf_keywords), ", ".join(column.yake_keywords)] for column in self.columns
        ]
        return Table("Keywords", ["Texts", "TF-IDF", "YAKE"], rows)

    def _build_shortcuts_table(self) -> Table:
        rows = [
            [
                shortcut.generator,
                shortcut.cue,
                f"{shortcut.auroc:.2f}",
                f"{shortcut.accuracy:.0%}",
                "yes" if shortcut.warning else "no",
            ]
            for shortcut in self.shortcuts
        ]
        rows += [[name, "", "", "", "not checked"] for name in self.unchecked]
        note = "Each cue alone against human text, cross-validated with groups kept apart. Chance is 0.50 and 50%."
        if self.unchecked:
            note += f" The check needs at least {MIN_GROUPS} groups in each class, and more if their sizes differ."
        return Table(
            "Length and formatting", ["Generator", "Cue", "AUROC", "Balanced accuracy", "Shortcut"], rows, note
        )


def corpus_statistics(documents: Iterable[Document]) -> CorpusStatistics:
    """Return the statistics of `documents`, which are read once."""
    analysis = compute_corpus_analysis(documents)
    return CorpusStatistics(analysis.columns, analysis.shortcuts, analysis.unchecked, analysis.wordless)
