"""Test whether length or formatting alone separates one generator's texts from human texts."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tda.evaluation.metrics import compute_point_estimates
from tda.evaluation.splits import find_clusters

MIN_AUROC = 0.6
MIN_GROUPS = 15
ALL_FORMATTING = "all formatting together"
# Many cues are tested, and a cross-validated AUROC has a higher variance than an in-sample one.
_STANDARD_ERRORS = 4
_FOLD_COUNT = 5
_MAX_TEXTS_PER_GROUP = 5
_MAX_BINS = 8

_LENGTH_ADVICE = "Cut both classes to the same length, or keep only texts in a range of lengths that both cover."
_SPACING_ADVICE = "Give both classes the same white space, with one space between words."
_CLEANUP_ADVICE = "Put both classes through the same clean-up."


class Cue(NamedTuple):
    """A surface feature of a text. `advice` says how to remove a class difference in it."""

    name: str
    compute_value: Callable[[str], float]
    unit: str
    advice: str
    family: str = "formatting"


def _make_rate_cue(name: str, pattern: str, advice: str) -> Cue:
    """Return a cue for the matches of `pattern` per 1,000 characters. A raw count would be a proxy for length."""
    find = re.compile(pattern, re.MULTILINE).findall
    return Cue(name, lambda text: 1000 * len(find(text)) / len(text), "per 1,000 characters", advice)


def _make_boolean_cue(name: str, predicate: Callable[[str], bool], advice: str) -> Cue:
    return Cue(name, lambda text: 100 * predicate(text), "in 100 texts", advice)


def _is_truncated(text: str) -> bool:
    return not text.rstrip().rstrip("\"')]*_\u201d\u2019\u00bb").endswith(tuple(".!?\u2026\u3002"))


CUES = (
    Cue("length in words", lambda text: len(text.split()), "words", _LENGTH_ADVICE, "length"),
    Cue("length in characters", len, "characters", _LENGTH_ADVICE, "length"),
    _make_rate_cue("line breaks", r"\n", _SPACING_ADVICE),
    _make_rate_cue("blank lines", r"\n[ \t\r]*\n", _SPACING_ADVICE),
    _make_rate_cue("runs of spaces", r"  +", _SPACING_ADVICE),
    _make_rate_cue("tabs and control characters", r"[\x00-\x09\x0b-\x1f\x7f]", _SPACING_ADVICE),
    _make_boolean_cue(
        "white space at the start or end", lambda text: text != text.strip(), "Strip the texts of both classes."
    ),
    _make_rate_cue("non-ASCII characters", r"[^\x00-\x7f]", "Fold both classes to ASCII."),
    _make_rate_cue("HTML remains", r"</?[A-Za-z][^<>\n]{0,200}>|&#?\w{2,8};", "Strip HTML from both classes."),
    _make_rate_cue(
        "Markdown and list marks",
        r"\*\*|``|\]\(|^ {0,8}(?:#{1,6}|[-*>|\u2022]|\d{1,2}[.)]) ",
        "Strip Markdown and list marks from both classes.",
    ),
    _make_rate_cue("written escapes", r"\\(?:[nrt\"']|u[0-9a-fA-F]{4})", "Decode escapes such as \\n in both classes."),
    _make_rate_cue(
        "spaces around punctuation", r" (?:[,.;:!?)](?!\w)|n't\b|'s\b)|\( ", "Undo the tokenising of the texts."
    ),
    _make_rate_cue("no space after punctuation", r"[a-z](?:[.!?][A-Z]|[,;][A-Za-z])", _CLEANUP_ADVICE),
    _make_boolean_cue("no final punctuation", _is_truncated, "End the texts of both classes at a whole sentence."),
    _make_boolean_cue(
        "lower-case start", lambda text: text.lstrip()[:1].islower(), "Start both classes at a whole sentence."
    ),
    _make_boolean_cue("text in one letter case", lambda text: text.islower() or text.isupper(), _CLEANUP_ADVICE),
)


class CueRecord(NamedTuple):
    """The hashes of a text and its group (0 for no group), and the text's value for each of `CUES`."""

    text_hash: int
    group_hash: int
    values: np.ndarray


@dataclass(frozen=True)
class Shortcut:
    """How well one cue predicts the label out of sample. `accuracy` is balanced accuracy."""

    generator: str
    family: str
    cue: str
    auroc: float
    accuracy: float
    warning: str | None

    def to_json(self) -> dict[str, Any]:
        return {
            "generator": self.generator,
            "family": self.family,
            "cue": self.cue,
            "auroc": self.auroc,
            "accuracy": self.accuracy,
            "warning": self.warning,
        }


def compute_cue_values(text: str) -> np.ndarray:
    return np.array([cue.compute_value(text) for cue in CUES], np.float32)


def find_shortcuts(generator: str, humans: Sequence[CueRecord], machines: Sequence[CueRecord]) -> list[Shortcut]:
    """Return the best cue of each family and every other formatting cue with a warning.

    The result is empty if either class has fewer than `MIN_GROUPS` effective groups.
    """
    if not (humans and machines):
        return []
    texts, groups, values = (np.array(column) for column in zip(*humans, *machines, strict=True))
    machine = np.arange(len(values)) >= len(humans)
    clusters = find_clusters(texts, groups)
    row_indices = _limit_rows_per_key(2 * clusters + machine)
    values, machine, clusters = values[row_indices], machine[row_indices], clusters[row_indices]
    sizes = [_compute_effective_group_count(clusters[class_mask]) for class_mask in (~machine, machine)]
    if min(sizes) < MIN_GROUPS:
        return []
    null_standard_error = ((sum(sizes) + 1) / (12 * sizes[0] * sizes[1])) ** 0.5
    min_auroc = max(MIN_AUROC, 0.5 + _STANDARD_ERRORS * null_standard_error)

    def evaluate_cue(family: str, name: str, scores: np.ndarray, advice: str) -> Shortcut:
        metrics = compute_point_estimates(scores, machine)
        auroc, accuracy = metrics["auroc"], (metrics["recall"] + 1 - metrics["false_positive_rate"]) / 2
        warning = (
            f'The cue "{name}" alone tells {generator} from human text, with AUROC {auroc:.2f} and balanced accuracy '
            f"{accuracy:.0%}. {advice}"
        )
        return Shortcut(generator, family, name, auroc, accuracy, warning if auroc >= min_auroc else None)

    folds = _assign_folds(clusters, machine)
    scores = np.array([_compute_out_of_fold_scores(column, machine, folds) for column in values.T])
    shortcuts = [
        evaluate_cue(cue.family, cue.name, score, f"{_describe_class_difference(cue, column, machine)} {cue.advice}")
        for cue, score, column in zip(CUES, scores, values.T, strict=True)
    ]
    length, formatting = (
        sorted((shortcut for shortcut in shortcuts if shortcut.family == family), key=lambda shortcut: -shortcut.auroc)
        for family in ("length", "formatting")
    )
    if warned := [shortcut for shortcut in formatting if shortcut.warning]:
        return [length[0], *warned]
    summed = scores[[cue.family == "formatting" for cue in CUES]].sum(axis=0)
    combined = evaluate_cue(
        "formatting", ALL_FORMATTING, summed, f"Its strongest part is {formatting[0].cue}. {_CLEANUP_ADVICE}"
    )
    return [length[0], combined if combined.warning else formatting[0]]


def _limit_rows_per_key(keys: np.ndarray) -> np.ndarray:
    """Return the indices of at most `_MAX_TEXTS_PER_GROUP` rows per key, so that no long article dominates."""
    order = np.argsort(keys, kind="stable")
    rank = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return order[rank < _MAX_TEXTS_PER_GROUP]


def _compute_effective_group_count(clusters: np.ndarray) -> float:
    """Return Kish's effective sample size, assuming that the texts of a cluster are perfectly correlated."""
    return float(len(clusters) ** 2 / np.square(np.bincount(clusters)).sum())


def _assign_folds(clusters: np.ndarray, machine: np.ndarray) -> np.ndarray:
    """Return each row's fold. Clusters are sorted by class counts and assigned round-robin, to stratify the folds."""
    humans, machines = (np.bincount(clusters, weights=class_mask) for class_mask in (~machine, machine))
    order = np.lexsort((np.random.default_rng(0).random(len(humans)), humans + machines, humans > 0, machines > 0))
    return (np.argsort(order) % _FOLD_COUNT)[clusters]


def _compute_out_of_fold_scores(values: np.ndarray, machine: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return out-of-fold log ratios of the class histograms.

    Unlike a threshold, they detect a class inside the other's range.
    """
    scores = np.zeros(len(values))
    for fold in range(_FOLD_COUNT):
        held_out = folds == fold
        classes = [values[~held_out & class_mask] for class_mask in (~machine, machine)]
        min_class_size = min(map(len, classes))
        quantiles = np.linspace(0, 1, min(_MAX_BINS, 1 + min_class_size // 25) + 1)
        edges = np.unique(
            np.concatenate([[0], *(np.quantile(class_values, quantiles, method="lower") for class_values in classes)])
        )
        bin_boundaries = (edges[1:] + edges[:-1]) / 2
        # Zero, which means that the cue is absent, has a separate bin.
        bin_boundaries = np.union1d(bin_boundaries, [0])
        human_fractions, machine_fractions = (
            np.bincount(np.searchsorted(bin_boundaries, class_values), minlength=len(bin_boundaries) + 1)
            / len(class_values)
            + 1 / min_class_size
            for class_values in classes
        )
        scores[held_out] = np.log(machine_fractions / human_fractions)[
            np.searchsorted(bin_boundaries, values[held_out])
        ]
    return scores


def _describe_class_difference(cue: Cue, values: np.ndarray, machine: np.ndarray) -> str:
    values_by_class = values[machine], values[~machine]
    if cue.family == "length":
        machine_range, human_range = (
            "{:,.0f} to {:,.0f}".format(*np.quantile(class_values, (0.25, 0.75))) for class_values in values_by_class
        )
        return f"The middle half of its texts have {machine_range} {cue.unit}, and of human ones {human_range}."
    return f"It has {values_by_class[0].mean():.1f} {cue.unit}, and human text {values_by_class[1].mean():.1f}."
