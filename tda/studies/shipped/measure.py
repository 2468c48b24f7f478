"""Compute the model card's figures from the scores of labelled samples."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.metrics import roc_auc_score

from tda.detectors.calibration import DEFAULT_FPR, LeftOutSource
from tda.detectors.scores import compute_flags
from tda.studies.shipped.corpus import get_column

Figures = dict[str, Any]
ScorePools = dict[str, np.ndarray]
HUMAN = "human"
_LENGTH_EDGES = (0, 50, 100, 200, 400)  # in words
_LOW_FPR = 0.001


def get_strata(table: pa.Table) -> np.ndarray:
    """Return each row's `<source>: <category>`, where the category is its edit type, generator family or `human`."""
    edits, families = get_column(table, "edit"), get_column(table, "family")
    return get_column(table, "source") + ": " + np.where(edits != "", edits, np.where(families != "", families, HUMAN))


def sample_strata(table: pa.Table, row_count: int) -> pa.Table:
    """Return up to `row_count` rows of each stratum. A smaller sample is a subset of a larger one."""
    table = table.sort_by("text_key")
    strata = get_strata(table)
    return table.take(np.concatenate([np.flatnonzero(strata == name)[:row_count] for name in np.unique(strata)]))


@dataclass(frozen=True, eq=False)
class ScoredSample:
    """`scores` and `p_values` have an entry for each row of `table`, and are NaN for an unscored text.

    An unscored machine text counts as missed. An unscored human text is not counted.
    """

    table: pa.Table
    scores: np.ndarray
    p_values: np.ndarray

    def select_rows(self, subset: pa.Table) -> ScoredSample:
        """Return the rows that are also in `subset`."""
        mask = np.isin(get_column(self.table, "text_key"), get_column(subset, "text_key"))
        return ScoredSample(self.table.filter(mask), self.scores[mask], self.p_values[mask])

    def summarize_flags(self) -> Figures:
        """Return the flags at the default rate and at 0.001, by stratum, generator and length."""
        strata = get_strata(self.table)
        word_counts = [len(text.split()) for text in self.table["text"].to_pylist()]
        lengths = np.array(_LENGTH_EDGES)[np.searchsorted(_LENGTH_EDGES, word_counts, side="right") - 1].astype(str)
        return {
            "by_stratum": self._count_flags(strata),
            "by_generator": self._count_flags(
                get_column(self.table, "source") + ": " + get_column(self.table, "generator")
            ),
            "by_min_words": self._count_flags(get_column(self.table, "label") + ": " + lengths.astype(object)),
        }

    def summarize_ranking(self) -> Figures:
        """Return each machine stratum's AUROC against its source's humans, and its recall at 1% of all the humans."""
        strata, sources = get_strata(self.table), get_column(self.table, "source")
        scores = np.nan_to_num(self.scores, nan=np.nanmin(self.scores) - 1)
        is_human = self._is_human & ~np.isnan(self.scores)
        threshold = np.quantile(scores[is_human], 1 - DEFAULT_FPR)
        figures = {}
        for name in np.unique(strata[~self._is_human]):
            is_member = strata == name
            is_same_source_human = is_human & (sources == sources[is_member][0])
            compared = is_member | (is_same_source_human if is_same_source_human.any() else is_human)
            auroc = roc_auc_score(is_member[compared], scores[compared])
            figures[name] = {"auroc": float(auroc), "recall": float(np.mean(scores[is_member] > threshold))}
        return figures

    def get_left_out_sources(self) -> tuple[LeftOutSource, ...]:
        """Return the p-values of each source that has human texts, for the error rates in a scan's summary."""
        sources, is_scored = get_column(self.table, "source"), ~np.isnan(self.scores)
        return tuple(
            LeftOutSource(
                name,
                *(
                    self.p_values[is_scored & (sources == name) & class_mask]
                    for class_mask in (self._is_human, ~self._is_human)
                ),
            )
            for name in np.unique(sources[self._is_human])
        )

    def get_score_pools(self) -> tuple[ScorePools, ScorePools]:
        """Return the scores of the scored texts in each human stratum, and in each machine stratum."""
        strata, is_scored = get_strata(self.table), ~np.isnan(self.scores)
        human, machine = (
            {name: self.scores[mask & (strata == name)] for name in np.unique(strata[mask])}
            for mask in (is_scored & self._is_human, is_scored & ~self._is_human)
        )
        return human, machine

    @property
    def _is_human(self) -> np.ndarray:
        return get_column(self.table, "label") == HUMAN

    def _count_flags(self, groups: np.ndarray) -> Figures:
        is_unscored = np.isnan(self.scores)
        masks = {
            "texts": ~(self._is_human & is_unscored),
            "unscored": is_unscored,
            "flagged": compute_flags(self.p_values, DEFAULT_FPR),
            "flagged_at_low_rate": compute_flags(self.p_values, _LOW_FPR),
        }
        return {
            name: {key: int(mask[groups == name].sum()) for key, mask in masks.items()} for name in np.unique(groups)
        }
