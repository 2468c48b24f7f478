"""Sample a questionnaire's texts, so that only their wording reveals their class."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice

import numpy as np

from tda.corpus.documents import Document
from tda.detectors.data.rows import compute_key
from tda.detectors.detector import TrainingDataHashes
from tda.errors import TdaError, UsageError
from tda.evaluation.labels import Split, parse_split
from tda.evaluation.splits import find_clusters
from tda.studies.survey.questionnaire import Questionnaire, SurveyQuestion, SurveyText
from tda.text.cleanup import hash_text
from tda.text.sentences import iter_sentence_spans

# Controls, surrogates, marks of direction and zero-width spaces. Joiners stay, since some scripts need them.
_INVISIBLE_CHARACTERS = re.compile(
    "[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u206f\ud800-\udfff\ufeff]"
)
_WORD = re.compile(r"\w+")
_PREFIX_CHARACTERS = 1000
_PREFIX_WORDS = 10  # a prompt may end inside the first sentence
_ROW_DTYPE = np.dtype(
    [(name, np.uint64) for name in ("text", "group", "sentence", "words")]
    + [(name, bool) for name in ("human", "machine", "test")]
)


@dataclass(frozen=True)
class QuestionnaireSettings:
    """`pairs` and `singles` are question counts. Texts are truncated to `sentences`, unless that is 0."""

    pairs: int
    singles: int
    sentences: int
    seed: int

    def __post_init__(self) -> None:
        if 2 * self.pairs + self.singles < 2:
            raise UsageError("a questionnaire needs two texts or more. Raise --pairs or --singles.")


def sample_questionnaire(
    read_documents: Callable[[], Iterable[Document]],
    settings: QuestionnaireSettings,
    training_hashes: TrainingDataHashes,
) -> tuple[Questionnaire, str]:
    """Return the questionnaire and a description of its source. The inputs are read twice, to bound memory."""
    rows = np.fromiter(map(_make_row, read_documents()), _ROW_DTYPE)
    clusters = find_clusters(rows["text"], rows["group"])
    is_eligible, source = _find_eligible_rows(rows, clusters, training_hashes)
    # With the seed alone, every questionnaire would have its classes in one order, which anyone could look up.
    generator = np.random.default_rng([settings.seed, int(rows["text"].sum())])
    classes = np.concatenate(
        [_sample_balanced_classes(count, generator) for count in (2 * settings.pairs, settings.singles)]
    )
    indices = _sample_row_indices(rows, clusters, is_eligible, classes, generator, source)

    index_set = set(indices)
    documents = {
        index: document
        for index, document in enumerate(islice(read_documents(), max(indices) + 1))
        if index in index_set
    }
    if any(index not in documents or _make_row(documents[index]) != rows[index].item() for index in indices):
        raise TdaError("an input changed while it was being read. Run the same command again.")
    texts = []
    for index in indices:
        document, linked = documents[index], np.unique(rows["text"][clusters == clusters[index]]).tolist()
        displayed_text = _truncate_to_sentences(_normalize_text(document.text), settings.sentences)
        texts.append(SurveyText(document.id, displayed_text, document.machine, document.generator, linked))
    remaining = iter(texts)
    sizes = [2] * settings.pairs + [1] * settings.singles
    return Questionnaire(tuple(SurveyQuestion(tuple(islice(remaining, size))) for size in sizes)), source


def is_training_text(hashes: Iterable[int], training_hashes: TrainingDataHashes) -> np.ndarray:
    """Return bool [hashes]: whether each is the hash of a detector's training or validation text."""
    return np.isin(np.fromiter(hashes, np.uint64), np.concatenate([training_hashes.train, training_hashes.validation]))


def _normalize_text(text: str) -> str:
    return " ".join(_INVISIBLE_CHARACTERS.sub("", text).split())


def _truncate_to_sentences(text: str, sentence_count: int) -> str:
    ends = [end for _, end in islice(iter_sentence_spans(text), sentence_count)]
    return text[: ends[-1]] if ends else text


def _make_row(document: Document) -> tuple[int, int, int, int, bool, bool, bool]:
    prefix = _normalize_text(document.text)[:_PREFIX_CHARACTERS]
    sentence, words = (_WORD.findall(text.casefold()) for text in (_truncate_to_sentences(prefix, 1), prefix))
    return (
        compute_key(hash_text(document.text)) if prefix else 0,
        compute_key((document.group or "").strip()),
        compute_key(" ".join(sentence)),
        compute_key(" ".join(words[:_PREFIX_WORDS])),
        bool(words) and document.label == "human",
        bool(words) and document.machine,
        parse_split(document.split or "") == Split.TEST,
    )


def _find_eligible_rows(
    rows: np.ndarray, clusters: np.ndarray, training_hashes: TrainingDataHashes
) -> tuple[np.ndarray, str]:
    is_eligible = rows["human"] | rows["machine"]
    if not is_eligible.any():
        raise UsageError(
            "no text has a label. Name the column with --label-key, or label whole inputs with --human and --machine."
        )
    source = "the inputs"
    if (is_eligible & rows["test"]).any():
        is_eligible, source = is_eligible & rows["test"], "the test split (--split-key '' uses every split)"
    has_both_labels = np.isin(rows["text"], np.intersect1d(rows["text"][rows["human"]], rows["text"][rows["machine"]]))
    overlaps_training = np.isin(clusters, clusters[is_training_text(rows["text"], training_hashes)]) | np.isin(
        rows["group"], training_hashes.groups
    )
    for excluded, reason in (
        (has_both_labels, "with both labels"),
        (overlaps_training, "whose text or group the detector was trained on"),
    ):
        if count := int((is_eligible & excluded).sum()):
            is_eligible, source = is_eligible & ~excluded, f"{source}, excluding {count:,} {reason}"
    return is_eligible, f"{is_eligible.sum():,} texts of {source}"


def _sample_balanced_classes(count: int, generator: np.random.Generator) -> np.ndarray:
    """Return shuffled bool [count], true for machine. If `count` is odd, the extra class is random."""
    return generator.permutation((np.arange(count) + generator.integers(2)) % 2 == 1)


def _sample_row_indices(
    rows: np.ndarray,
    clusters: np.ndarray,
    is_eligible: np.ndarray,
    classes: np.ndarray,
    generator: np.random.Generator,
    source: str,
) -> list[int]:
    """Return a row index for each of `classes`. No two rows share a cluster or a prefix."""
    slots = {"human": np.flatnonzero(~classes), "machine": np.flatnonzero(classes)}
    indices = np.empty(len(classes), np.int64)
    used_keys: set[tuple[str, int]] = set()
    # Sample the class with fewer groups first, or the other class might use the groups that it needs.
    for label in sorted(slots, key=lambda label: len(np.unique(clusters[is_eligible & rows[label]]))):
        selected: list[int] = []
        for index in generator.permutation(np.flatnonzero(is_eligible & rows[label])):
            keys = {("cluster", clusters[index]), *((name, rows[name][index]) for name in ("sentence", "words"))}
            if used_keys.isdisjoint(keys):
                used_keys |= {key for key in keys if key[1] or key[0] == "cluster"}
                selected.append(index)
            if len(selected) == len(slots[label]):
                break
        else:
            raise UsageError(
                f"the questionnaire needs {len(slots[label])} {label} texts that share no group and no prefix with "
                f"any other, and found {len(selected)} among {source}. Add texts, or lower --pairs and --singles."
            )
        # Rows of large groups tend to be selected first, so shuffle the selection.
        indices[slots[label]] = generator.permutation(selected)
    return indices.tolist()
