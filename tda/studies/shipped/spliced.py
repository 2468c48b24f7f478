"""Measure spans on documents that are part human and part machine text."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tda.detectors.data.rows import compute_key
from tda.detectors.detector import Detector
from tda.detectors.methods.ensemble.texts import clean_training_text
from tda.studies.shipped.measure import HUMAN, Figures
from tda.studies.shipped.sources import read_rows
from tda.text.sentences import iter_sentence_spans

# The human source and the machine source of each set of spliced documents.
LEFT_OUT_PAIRS = (
    *((source, source) for source in ("cheat", "ghostbuster", "hart", "reddit")),
    ("ellipse", "arena-hard"),
    ("medquad", "arena-hard"),
)
TEST_PAIRS = (("mirage", "mirage"), ("learners", "lechmazur-2025"))
HARD_TEST_PAIRS = (("m4", "m4"),)
_SPLICED_COUNT, _HUMAN_COUNT, _CONTINUED_COUNT = 150, 100, 150  # documents of each pair, source and file
_MIN_PASSAGE_WORDS, _MAX_TARGET_WORDS = 100, 250
# Whether each passage of a spliced document is machine text.
_LAYOUTS = ((False, True), (True, False), (False, True, False), (True, False, True))


@dataclass(frozen=True)
class LabelledDocument:
    """`machine_spans` are the character ranges of `text` that a machine wrote."""

    text: str
    machine_spans: tuple[tuple[int, int], ...] = ()


type DocumentSets = dict[str, list[LabelledDocument]]


def measure_spliced(detector: Detector, rows: pa.Table, source_pairs: Iterable[tuple[str, str]]) -> Figures:
    """Return the figures of documents spliced from `rows` of each pair of sources, and of whole human documents."""
    spliced, human = build_documents(rows, source_pairs)
    return {"spliced": measure_documents(detector, spliced), "human": measure_documents(detector, human)}


def build_documents(rows: pa.Table, source_pairs: Iterable[tuple[str, str]]) -> tuple[DocumentSets, DocumentSets]:
    """Return the spliced documents of each pair of sources in `rows`, and the whole documents of each human source.

    The machine texts are those of chat models, or all of a test set.
    """
    rows = rows.sort_by("text_key")

    def get_texts(source: str, families: Sequence[str]) -> list[str]:
        return rows.filter((pc.field("source") == source) & pc.field("family").isin(families))["text"].to_pylist()

    spliced, human = {}, {}
    for index, (human_source, machine_source) in enumerate(source_pairs):
        human_texts, machine_texts = get_texts(human_source, [""]), get_texts(machine_source, ["chat", "machine"])
        # Two pairs with the same machine source start from opposite ends of it.
        spliced[f"{human_source} + {machine_source}"] = splice_documents(
            map(clean_training_text, human_texts),
            map(clean_training_text, machine_texts[:: (-1) ** index]),
            _SPLICED_COUNT,
        )
        human[human_source] = [LabelledDocument(text) for text in human_texts[-_HUMAN_COUNT:]]
    return spliced, human


def measure_continuations(detector: Detector, path: Path) -> Figures:
    """Return the figures of a file of human texts and of human prefixes that a model continued, with `spans`.

    Rows in a group that `detector` was trained or validated on are excluded.
    """
    seen_groups = set(detector.seen.groups.tolist())
    documents: dict[str, list[LabelledDocument]] = {"continued": [], HUMAN: []}
    rows = {row["text"]: row for row in read_rows(path) if compute_key(row["group"] or row["id"]) not in seen_groups}
    for text in sorted(rows, key=compute_key):
        spans = tuple((start, end) for start, end, label in rows[text].get("spans") or () if label != HUMAN)
        if spans or rows[text]["label"] == HUMAN:
            documents["continued" if spans else HUMAN].append(LabelledDocument(text, spans))
    return {
        name: measure_documents(detector, {name: items[:_CONTINUED_COUNT]})[name] for name, items in documents.items()
    }


def measure_documents(detector: Detector, documents_by_name: Mapping[str, Sequence[LabelledDocument]]) -> Figures:
    """Return how well the spans of all windows, at the default rate, label each set of documents, and `all` of them.

    An unscored document counts as having no spans.
    """
    counts_by_name = {}
    for name, documents in documents_by_name.items():
        span_lists = detector.score([document.text for document in documents], max_windows=0)["spans"].to_pylist()
        counts_by_name[name] = np.sum(list(map(_count_labels, documents, span_lists, strict=True)), axis=0)
    counts_by_name["all"] = np.sum(list(counts_by_name.values()), axis=0)
    return {name: _summarize_counts(*counts.tolist()) for name, counts in counts_by_name.items()}


def _count_labels(document: LabelledDocument, spans: list[dict[str, int]] | None) -> tuple[int, ...]:
    """Return the arguments of `_summarize_counts` for one document."""
    expected, actual = np.zeros((2, len(document.text)), bool)
    for start, end in document.machine_spans:
        expected[start:end] = True
    for span in spans or ():
        actual[span["start"] : span["end"]] = True
    return 1, bool(spans), len(expected), int(expected.sum()), int(actual.sum()), int((expected & actual).sum())


def _summarize_counts(
    document_count: int,
    with_span_count: int,
    character_count: int,
    machine_count: int,
    predicted_count: int,
    true_positive_count: int,
) -> Figures:
    error_count = machine_count + predicted_count - 2 * true_positive_count
    return {
        "documents": document_count,
        "documents_with_span": with_span_count,
        "machine_fraction": machine_count / character_count,
        "character_accuracy": 1 - error_count / character_count,
        "character_precision": true_positive_count / predicted_count if predicted_count else None,
        "character_recall": true_positive_count / machine_count if machine_count else None,
    }


def splice_documents(
    human_texts: Iterable[str], machine_texts: Iterable[str], document_count: int
) -> list[LabelledDocument]:
    """Return up to `document_count` documents of two or three passages, which alternate between the two classes.

    A passage is the first whole sentences of a text, 100 words or more. No text is used twice. Passages are joined by
    one space, so that no formatting marks a boundary.
    """
    random = np.random.default_rng(0)
    passages = {
        is_machine: filter(None, (_cut_passage(text, random) for text in texts))
        for is_machine, texts in ((False, human_texts), (True, machine_texts))
    }
    documents: list[LabelledDocument] = []
    for index in range(document_count):
        text, spans = "", []
        for is_machine in _LAYOUTS[index % len(_LAYOUTS)]:
            if (passage := next(passages[is_machine], None)) is None:
                return documents
            spans += [(len(text), len(text) + len(passage))] * is_machine
            text += f"{passage} "
        documents.append(LabelledDocument(text[:-1], tuple(spans)))
    return documents


def _cut_passage(text: str, random: np.random.Generator) -> str:
    """Return the sentences of `text` up to a random word count, or "" if `text` has too few words."""
    target_word_count, passage = random.integers(_MIN_PASSAGE_WORDS, _MAX_TARGET_WORDS + 1), ""
    for _, end in iter_sentence_spans(text):
        if len((passage := text[:end]).split()) >= target_word_count:
            break
    return passage if len(passage.split()) >= _MIN_PASSAGE_WORDS else ""
