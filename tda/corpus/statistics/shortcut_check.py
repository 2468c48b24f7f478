"""Run the shortcut check on a bounded sample of the human texts and of each generator's texts."""

import heapq
import re
from collections import defaultdict
from collections.abc import Iterable

import xxhash

from tda.corpus.documents import Document
from tda.corpus.statistics.shortcuts import MIN_GROUPS, CueRecord, Shortcut, compute_cue_values, find_shortcuts
from tda.evaluation.metrics import MAX_SLICES, OTHERS_SLICE

MAX_SAMPLE_SIZE = 2000
_WORD_CHARACTER = re.compile(r"\w")

# A label, and the generator's name, "human" or "unlabelled".
type SampleKey = tuple[str | None, str]


class TextSample:
    """The `MAX_SAMPLE_SIZE` distinct texts with the highest hashes, so the input order does not affect the sample."""

    def __init__(self, excerpt_length: int) -> None:
        self._excerpt_length = excerpt_length
        self._hashes: list[int] = []
        self._entries: dict[int, tuple[CueRecord, str]] = {}

    def add_document(self, document: Document) -> None:
        text, key = document.text, _compute_hash(document.text)
        if key in self._entries:
            return
        if len(self._hashes) < MAX_SAMPLE_SIZE:
            heapq.heappush(self._hashes, key)
        elif key > self._hashes[0]:
            del self._entries[heapq.heapreplace(self._hashes, key)]
        else:
            return
        cue_record = CueRecord(key, _compute_hash(document.group) if document.group else 0, compute_cue_values(text))
        self._entries[key] = cue_record, text[: self._excerpt_length]

    def get_cue_records(self) -> list[CueRecord]:
        return [self._entries[key][0] for key in sorted(self._entries)]

    def get_excerpts(self) -> list[str]:
        return [self._entries[key][1] for key in sorted(self._entries)]


class ShortcutCheck:
    """Sample documents by generator and test for shortcuts. Samples keep `excerpt_length` characters of each text."""

    def __init__(self, excerpt_length: int = 0) -> None:
        self.samples: defaultdict[SampleKey, TextSample] = defaultdict(lambda: TextSample(excerpt_length))
        self._generators: set[str] = set()

    def add_document(self, document: Document) -> SampleKey | None:
        """Return the key of the document's sample, or None if its text has no word."""
        if not _WORD_CHARACTER.search(document.text):
            return None
        name = document.label or "unlabelled"
        if document.machine:
            name = (document.generator or "").strip() or name
            if len(self._generators) < MAX_SLICES:
                self._generators.add(name)
            name = name if name in self._generators else OTHERS_SLICE
        self.samples[document.label, name].add_document(document)
        return document.label, name

    def compare_generators(self) -> tuple[tuple[Shortcut, ...], tuple[str, ...]]:
        """Return the results of all generators, and the names of those with too few groups to check."""
        human_sample = self.samples.get(("human", "human"))
        human_records = human_sample.get_cue_records() if human_sample else []
        results = {
            name: find_shortcuts(name, human_records, self.samples["machine", name].get_cue_records())
            for name in sorted(name for label, name in self.samples if label == "machine")
        }
        shortcuts = tuple(shortcut for result in results.values() for shortcut in result)
        return shortcuts, tuple(name for name, result in results.items() if not result)


def build_shortcut_notes(documents: Iterable[Document]) -> tuple[str, ...]:
    """Return the result of the check as notes for a detector's metrics. `documents` is read once."""
    check = ShortcutCheck()
    for document in documents:
        if document.label:
            check.add_document(document)
    shortcuts, unchecked = check.compare_generators()
    notes = [f"A shortcut may inflate these figures. {shortcut.warning}" for shortcut in shortcuts if shortcut.warning]
    if shortcuts and not notes:
        notes.append("The shortcut check found no length or formatting cue that alone predicts the label.")
    if unchecked:
        notes.append(
            f"The shortcut check needs at least {MIN_GROUPS} groups of texts in each class, "
            f"so it skipped: {', '.join(unchecked)}."
        )
    return tuple(notes)


def _compute_hash(text: str) -> int:
    """Return a hash that fits an int64."""
    return xxhash.xxh3_64_intdigest(text.encode()) >> 1
