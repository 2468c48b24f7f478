"""Derive probing tasks from treebanks, following SentEval's task descriptions, and balance their classes."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from tda.detectors.data.rows import compute_key
from tda.evaluation.labels import Split
from tda.studies.attention.probing_files import ProbingExample
from tda.studies.attention.settings import SplitSizes

# Keyed by SentEval's file names.
TASK_CATEGORIES = {
    **dict.fromkeys(("sentence_length", "word_content"), "surface"),
    **dict.fromkeys(("tree_depth", "bigram_shift", "top_constituents"), "syntactic"),
    **dict.fromkeys(("past_present", "subj_number", "obj_number", "odd_man_out", "coordination_inversion"), "semantic"),
}
SPLITS = (Split.TRAIN, Split.VALIDATION, Split.TEST)

_WORD_COUNTS = range(5, 29)
_LENGTH_BINS = (8, 12, 16, 20, 25, 28)
_DEPTHS = range(5, 12)
_MAX_SEQUENCE_COUNT = 19
_MIN_SEQUENCE_FRACTION = 0.02
_BRACKET_NAMES = {"-LRB-": "(", "-RRB-": ")", "-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}"}
_FUNCTION_TAGS = re.compile(r"(?<=[A-Z])[-=].*")

_LabelledSentence = tuple[str, str, str]  # a sentence, its label, and the key that determines its split


def derive_tasks(
    dependencies: Sequence[Any], trees: Sequence[Any], sizes: SplitSizes
) -> dict[str, list[ProbingExample]]:
    """Return every task that can be derived from the treebanks' sentences of 5 to 28 words."""
    parsed = [sentence for sentence in dependencies if len(sentence) in _WORD_COUNTS]
    trees = [tree for tree in map(_strip_root, trees) if len(_get_words(tree)) in _WORD_COUNTS]
    sentences = sorted({tuple(word["form"] for word in sentence) for sentence in parsed} or set(map(_get_words, trees)))
    tasks = {
        "sentence_length": (_label_sentence(words, str(bisect_left(_LENGTH_BINS, len(words)))) for words in sentences),
        # Nodes from the top one down to the deepest word's tag.
        "tree_depth": (
            _label_sentence(_get_words(tree), str(tree.height() - 1)) for tree in trees if tree.height() - 1 in _DEPTHS
        ),
        "bigram_shift": _label_bigram_shifts(sentences),
        "top_constituents": _label_top_constituents(trees),
        "past_present": _label_tenses(parsed),
        "subj_number": _label_subject_numbers(parsed),
    }
    return {name: examples for name, labelled in tasks.items() if (examples := _assign_splits(labelled, sizes))}


def balance_examples(examples: Iterable[ProbingExample], sizes: SplitSizes) -> list[ProbingExample]:
    """Return distinct sentences, with equal class sizes in each split, or nothing if a split lacks a class."""
    members: dict[tuple[Split, str], list[ProbingExample]] = defaultdict(list)
    unique_examples = {
        example.sentence: example for example in sorted(examples, key=lambda example: (example.split, example.label))
    }
    for example in sorted(unique_examples.values(), key=lambda example: compute_key(example.sentence)):
        members[example.split, example.label].append(example)
    labels = sorted({label for _, label in members})
    selected: list[ProbingExample] = []
    for split, size in zip(SPLITS, sizes, strict=True):
        count = min((min(len(members[split, label]), max(size // len(labels), 1)) for label in labels), default=0)
        if not count or len(labels) < 2:
            return []
        selected += [example for label in labels for example in members[split, label][:count]]
    return selected


def _assign_splits(labelled: Iterable[_LabelledSentence], sizes: SplitSizes) -> list[ProbingExample]:
    bounds = [sizes.train, sizes.train + sizes.validation]
    return [
        ProbingExample(sentence, label, SPLITS[bisect_left(bounds, compute_key(f"part {key}") % sum(sizes) + 1)])
        for sentence, label, key in labelled
    ]


def _label_sentence(words: Sequence[str], label: str) -> _LabelledSentence:
    """Return the sentence, `label`, and the lowercased sentence as its split key."""
    return " ".join(words), label, " ".join(words).lower()


def _strip_root(tree: Any) -> Any:
    return tree[0] if tree.label() in ("ROOT", "TOP") and len(tree) == 1 and not isinstance(tree[0], str) else tree


def _get_words(tree: Any) -> tuple[str, ...]:
    return tuple(_BRACKET_NAMES.get(word, word) for word, tag in tree.pos() if tag != "-NONE-")


def _label_bigram_shifts(sentences: Iterable[tuple[str, ...]]) -> Iterator[_LabelledSentence]:
    """Swap two adjacent words in half of `sentences`. The first word and punctuation are never swapped."""
    for words in sentences:
        pairs = enumerate(pairwise(words))
        positions = [
            position for position, pair in pairs if position and pair[0] != pair[1] and all(map(str.isalpha, pair))
        ]
        if positions:
            sentence, _, key = _label_sentence(words, "")
            choice, inverted = divmod(compute_key(f"shift {key}"), 2)
            position = positions[choice % len(positions)]
            swapped = (*words[:position], words[position + 1], words[position], *words[position + 2 :])
            yield (" ".join(swapped), "I", key) if inverted else (sentence, "O", key)


def _label_top_constituents(trees: Sequence[Any]) -> Iterator[_LabelledSentence]:
    """Label each tree with its top-level phrase sequence. Rare sequences share the label OTHER."""
    sequences = []
    for tree in trees:
        labels = [_FUNCTION_TAGS.sub("", child.label()) for child in tree if not isinstance(child, str)]
        if labels[-1:] == ["."]:
            sequences.append((tree, "_".join([*filter(str.isalpha, labels), "."])))
    counts = Counter(sequence for _, sequence in sequences)
    common = {
        name
        for name, count in counts.most_common(_MAX_SEQUENCE_COUNT)
        if count >= _MIN_SEQUENCE_FRACTION * len(sequences)
    }
    return (
        _label_sentence(_get_words(tree), sequence if sequence in common else "OTHER") for tree, sequence in sequences
    )


def _label_tenses(sentences: Iterable[Any]) -> Iterator[_LabelledSentence]:
    """Label by the tense of the finite main verb. A verb form occurs in one split, so a probe cannot memorize it."""
    for sentence in sentences:
        for verb in sentence.filter(head=0, upos="VERB", feats__VerbForm="Fin"):
            if tense := {"Past": "PAST", "Pres": "PRES"}.get(verb["feats"].get("Tense")):
                yield _join_words(sentence), tense, verb["form"].lower()


def _label_subject_numbers(sentences: Iterable[Any]) -> Iterator[_LabelledSentence]:
    """Label by the grammatical number of the main clause's common-noun subject. A noun form occurs in one split."""
    for sentence in sentences:
        roots = [word["id"] for word in sentence.filter(head=0)]
        for noun in sentence.filter(head=roots.__contains__, upos="NOUN", deprel=lambda name: name.startswith("nsubj")):
            if number := {"Sing": "NN", "Plur": "NNS"}.get((noun["feats"] or {}).get("Number", "")):
                yield _join_words(sentence), number, noun["form"].lower()


def _join_words(sentence: Any) -> str:
    return " ".join(word["form"] for word in sentence)
