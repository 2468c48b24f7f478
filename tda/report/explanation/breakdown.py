"""Decompose a score into named components, and a component into features. Amounts are integer thousandths."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import floor, log10

import numpy as np

from tda.detectors.attribution import Attribution, parse_head
from tda.detectors.scored_text import ScoredText
from tda.encoder.settings import LENGTH_COLUMN, NGRAM_PREFIX
from tda.report.explanation.feature_descriptions import describe_feature, is_count

MAX_HEADS_SHOWN = 6
_MAX_FEATURES_SHOWN = 5
_UNNAMED = "Its units have no names."


@dataclass(frozen=True, eq=False)
class ScoreComponent:
    """One term of a score. `columns` are its feature indices; the features of a `pooled` component are not listed."""

    name: str
    note: str
    columns: list[int] = field(default_factory=list)
    head: tuple[int, int] | None = None
    pooled: bool = False
    amount: int = 0


@dataclass(frozen=True)
class FeatureContribution:
    """One feature's term. `human` is the human (low, median, high); it and `value` are rounded to `decimals`."""

    column: str
    description: str
    value: float
    decimals: int
    human: tuple[float, ...] | None
    amount: int


class ScoreBreakdown:
    """A score's decomposition. All windows use the same components: those that contribute most to the whole text."""

    def __init__(self, scored_text: ScoredText, attribution: Attribution) -> None:
        self._scored_text, self._attribution = scored_text, attribution
        self._window_weights = scored_text.windows.token_fractions
        self._text_contributions = self._window_weights.astype(np.float32) @ attribution.features
        groups = sorted(
            _group_columns(scored_text.detector.columns),
            key=lambda component: -abs(self._text_contributions[component.columns].sum()),
        )
        heads = [component for component in groups if component.head]
        self.heads, rest = heads[:MAX_HEADS_SHOWN], heads[MAX_HEADS_SHOWN:]
        others = [component for component in groups if not component.head]
        if rest:
            columns = [column for component in rest for column in component.columns]
            name = f"{len(rest)} other heads" if len(rest) > 1 else rest[0].name
            others.insert(
                0, ScoreComponent(name, "Each moves the text's score less than those above.", columns, pooled=True)
            )
        baseline_description = (
            "the human median"
            if scored_text.detector.human_ranges
            else "its mean in training, over human and machine text"
        )
        window_tokens = scored_text.detector.extraction.windows.tokens
        self._components = [
            ScoreComponent(
                "Baseline",
                f"The score of a window of {window_tokens} tokens with every feature at {baseline_description}.",
            ),
            ScoreComponent("Length", "How the baseline differs at the length of this text's windows."),
            *self.heads,
            *others,
        ]

    def get_components(self, window: int | None = None) -> list[ScoreComponent]:
        """Return the components of the score of `window`, or of the whole text if it is None."""
        attribution = self._attribution
        length = self._window_weights @ attribution.length if window is None else attribution.length[window]
        features = self._text_contributions if window is None else attribution.features[window]
        values = [length, *(features[component.columns].sum(dtype=float) for component in self._components[2:])]
        score = self._scored_text.verdict.score if window is None else self._scored_text.window_scores[window]
        assert score is not None
        baseline = round(1000 * attribution.baseline)
        amounts = [baseline, *_round_to_thousandths(values, round(1000 * score) - baseline)]
        return [replace(component, amount=amount) for component, amount in zip(self._components, amounts, strict=True)]

    def get_top_features(self, window: int, component: ScoreComponent) -> tuple[list[FeatureContribution], int]:
        """Return the largest feature contributions to `component` in `window`, and the sum of the remaining ones."""
        scored_text, values = self._scored_text, self._attribution.features[window].astype(float)
        ranked = sorted(component.columns, key=lambda column: -abs(values[column]))
        shown, rest = ranked[:_MAX_FEATURES_SHOWN], ranked[_MAX_FEATURES_SHOWN:]
        *amounts, others = _round_to_thousandths([*values[shown], values[rest].sum()], component.amount)
        human = scored_text.detector.human_ranges
        ranges = human.interpolate_quantiles(scored_text.windows.tokens[window]).T.tolist() if human else None
        features = [
            _build_contribution(
                scored_text.detector.columns[index],
                scored_text.features[window, index],
                ranges and ranges[index],
                amount,
            )
            for index, amount in zip(shown, amounts, strict=True)
        ]
        return features, others


def _group_columns(columns: Sequence[str]) -> list[ScoreComponent]:
    members = defaultdict(list)
    for index, column in enumerate(columns):
        if column != LENGTH_COLUMN:
            members[*_describe_column_group(column), parse_head(column)].append(index)
    return [ScoreComponent(name, note, column_indices, head) for (name, note, head), column_indices in members.items()]


def _describe_column_group(column: str) -> tuple[str, str]:
    if head := parse_head(column):
        return "Layer {}, head {}".format(*head), ""
    prefix, _, name = column.partition(".")
    if column.startswith(NGRAM_PREFIX):
        return "Word n-grams", "How typical the words and short phrases are of each family of generators."
    if name.startswith("state"):
        return "Language model's state", f"The language model's vector representation of the text. {_UNNAMED}"
    if prefix == "likelihood":
        return "Likelihood", "How predictable a language model finds the tokens."
    if prefix == "external":
        return "External classifier", "The score that a separately published model gives the text."
    state_name = "Hidden state" if name.startswith("hidden") else "Start token's state"
    return f"{state_name}, layer {prefix[1:]}", f"The encoder's vector representation of the text. {_UNNAMED}"


def _build_contribution(column: str, value: float, human: list[float] | None, amount: int) -> FeatureContribution:
    spread = (human[2] - human[0] if human else 0) or abs(value) / 10 or 1
    decimals = 0 if is_count(column) else min(max(1 - floor(log10(spread)), 0), 8)
    ends = tuple(round(bound, decimals) for bound in human) if human else None
    return FeatureContribution(column, describe_feature(column), round(float(value), decimals), decimals, ends, amount)


def _round_to_thousandths(values: Sequence[float], total: int) -> list[int]:
    """Round each value up or down to thousandths so that the results sum to `total`, if that is their rounded sum."""
    wholes, fractions = np.divmod(1000 * np.array(values), 1)
    wholes[np.argsort(-fractions, kind="stable")[: max(total - int(wholes.sum()), 0)]] += 1
    return wholes.astype(int).tolist()
