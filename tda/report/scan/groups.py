"""Count a scan's rows by source or by `--by` key in bounded memory, estimate each group's prevalence, and rank them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tda.detectors.prevalence import BIN_COUNT, PrevalenceEstimate, PrevalenceEstimator
from tda.errors import UsageError
from tda.report.scan.group_keys import GroupKey
from tda.workflows.scan.live_rows import LiveRowReader
from tda.workflows.scan.score_index import ScoreIndex

MAX_GROUPS_SHOWN = 12
MAX_COUNTED_VALUES = 250_000
_BATCH_BYTES = 1 << 26
# A count vector has the histogram of the scores, then the numbers of unscored and of flagged rows.
_UNSCORED_INDEX, _FLAGGED_INDEX, _VECTOR_LENGTH = range(BIN_COUNT, BIN_COUNT + 3)


class GroupSummary(NamedTuple):
    """The rows with one name. `flagged` is None without a calibration, and `estimate` also without scored rows."""

    name: str
    rows: int
    scored: int
    flagged: int | None
    estimate: PrevalenceEstimate | None

    def to_json(self) -> dict[str, Any]:
        estimate = self.estimate._asdict() if self.estimate else dict.fromkeys(PrevalenceEstimate._fields)
        return {"rows": self.rows, "scored": self.scored, "flagged": self.flagged, **estimate}


@dataclass(frozen=True)
class Grouping:
    """The counted `groups` of a scan, in rank order or in time order. Their names omit the common `prefix`.

    `uncounted` sums the values that were too rare to count. `remainder` sums all rows that `shown_groups` lacks.
    """

    key: GroupKey
    groups: list[GroupSummary]
    shown_groups: list[GroupSummary]
    uncounted: GroupSummary
    remainder: GroupSummary
    prefix: str

    def to_json(self) -> dict[str, Any]:
        groups = [{"name": self.prefix + group.name or None, **group.to_json()} for group in self.groups]
        return {"by": self.key.label, "groups": groups, "uncounted": self.uncounted.to_json()}


class GroupAggregator:
    """Builds the groupings of the scan that `index` covers. `total` summarizes all its rows."""

    def __init__(self, index: ScoreIndex, estimator: PrevalenceEstimator | None) -> None:
        self._estimator, self._segments = estimator, index.list_segments()
        histograms = index.get_segment_histograms()
        row_counts = np.array([segment.span.row_count for segment in self._segments], np.int64)
        flagged_counts = np.array([segment.counts.get("flagged", 0) for segment in self._segments], np.int64)
        self._segment_counts = np.column_stack([histograms, row_counts - histograms.sum(axis=1), flagged_counts])
        self._total_counts = self._segment_counts.sum(axis=0)
        self.total = self._summarize_total(self._total_counts)

    def group_by_source(self) -> Grouping:
        """Group rows by source file, or by directory if there are many files of one document each."""
        sources = [segment.span.source for segment in self._segments]
        by_directory = MAX_GROUPS_SHOWN < self.total.rows <= len(set(sources))
        if by_directory:
            sources = [f"{source.rpartition('/')[0]}/" for source in sources]
        indices_by_name = {name: index for index, name in enumerate(dict.fromkeys(sources))}
        counts = np.zeros((len(indices_by_name), _VECTOR_LENGTH), np.int64)
        np.add.at(counts, [indices_by_name[source] for source in sources], self._segment_counts)
        directories = [name[:-1].split("/")[:-1] for name in indices_by_name]
        common_directory = "/".join(commonprefix(directories))  # noqa: RUF071 (of lists, so whole names are compared)
        prefix = common_directory and f"{common_directory}/"
        names = [name.removeprefix(prefix) for name in indices_by_name]
        return self._build_grouping(GroupKey("directory" if by_directory else "source"), names, counts, prefix)

    def group_by_keys(self, rows: LiveRowReader, keys: Sequence[GroupKey]) -> list[Grouping]:
        """Return a grouping for each of `keys`.

        All counts are exact, and every value that occurs in more than 1 in `MAX_COUNTED_VALUES` rows is counted. That
        takes a second pass over the shards if a key has more values than that.
        """
        counters = {key: _ValueCounter() for key in keys}
        self._count_rows(rows, counters)
        second_pass = {key: _ValueCounter(counter.names) for key, counter in counters.items() if not counter.is_exact}
        self._count_rows(rows, second_pass)
        groupings = []
        for key, counter in (counters | second_pass).items():
            # A value with one row remains in a truncated counter only because it came last.
            mask = _count_all_rows(counter.counts) > (1 if key in second_pass else 0)
            names = counter.names.filter(mask).to_pylist()
            if key.part and names == [""] and key not in second_pass:
                raise UsageError(f'--by {key.label} finds no {key.part} in any value of the column "{key.column}".')
            groupings.append(self._build_grouping(key, names, counter.counts[mask]))
        return groupings

    def _count_rows(self, rows: LiveRowReader, counters: Mapping[GroupKey, _ValueCounter]) -> None:
        if not counters:
            return
        for batch in _iter_batches(rows, ["score", "flagged", *{key.column for key in counters}]):
            scores = batch["score"].to_numpy(zero_copy_only=False)
            bins = np.where(
                np.isnan(scores), _UNSCORED_INDEX, self._estimator.to_bins(scores) if self._estimator else 0
            )
            flagged = batch["flagged"].fill_null(False).to_numpy(zero_copy_only=False)
            for key, counter in counters.items():
                counter.add_rows(key.derive_names(batch[key.column]), bins, flagged)

    def _build_grouping(self, key: GroupKey, names: list[str], counts: np.ndarray, prefix: str = "") -> Grouping:
        groups = self._summarize_groups(names, counts)
        sort_keys = names if key.is_chronological else list(map(_get_rank_key, groups))
        order = sorted(range(len(groups)), key=sort_keys.__getitem__)
        shown_indices = (order[::-1] if key.is_chronological else order)[:MAX_GROUPS_SHOWN]
        return Grouping(
            key,
            groups=[groups[index] for index in order],
            shown_groups=[groups[index] for index in shown_indices],
            uncounted=self._summarize_total(self._total_counts - counts.sum(axis=0)),
            remainder=self._summarize_total(self._total_counts - counts[shown_indices].sum(axis=0)),
            prefix=prefix,
        )

    def _summarize_total(self, counts: np.ndarray) -> GroupSummary:
        return self._summarize_groups(["All others"], counts[None])[0]

    def _summarize_groups(self, names: list[str], counts: np.ndarray) -> list[GroupSummary]:
        histograms, missing_values = counts[:, :BIN_COUNT], [None] * len(names)
        columns = (
            _count_all_rows(counts).tolist(),
            histograms.sum(axis=1).tolist(),
            counts[:, _FLAGGED_INDEX].tolist() if self._estimator else missing_values,
            self._estimator.estimate_fractions(histograms) if self._estimator else missing_values,
        )
        return list(map(GroupSummary, names, *columns, strict=True))


class _ValueCounter:
    """A count vector for each of `fixed_names`, or else for each name in a Misra-Gries summary of the frequent ones."""

    def __init__(self, fixed_names: pa.StringArray | None = None) -> None:
        self._is_fixed = fixed_names is not None
        self.names = pa.array([], pa.string()) if fixed_names is None else fixed_names
        self.counts = np.zeros((len(self.names), _VECTOR_LENGTH), np.int64)
        self.is_exact = True

    def add_rows(self, names: pa.StringArray, bins: np.ndarray, flagged: np.ndarray) -> None:
        if self._is_fixed:
            indices = pc.index_in(names, self.names).fill_null(-1).to_numpy()
            indices, bins, flagged = (array[indices >= 0] for array in (indices, bins, flagged))
        else:
            # Indices follow the order of first occurrence, so the known names keep theirs.
            encoded = pa.concat_arrays([self.names, names]).dictionary_encode()
            indices, self.names = encoded.indices.to_numpy()[len(self.names) :], encoded.dictionary
        offsets = indices.astype(np.int64) * _VECTOR_LENGTH
        cells = np.append(offsets + bins, offsets[flagged] + _FLAGGED_INDEX)
        counts = np.bincount(cells, minlength=len(self.names) * _VECTOR_LENGTH).reshape(-1, _VECTOR_LENGTH)
        counts[: len(self.counts)] += self.counts
        self.counts = counts
        if len(self.names) > MAX_COUNTED_VALUES:
            self._evict_rare_names()

    def _evict_rare_names(self) -> None:
        """Apply the Misra-Gries decrement. Afterwards only the sum of each vector is meaningful."""
        row_counts = _count_all_rows(self.counts)
        row_counts -= np.partition(row_counts, -MAX_COUNTED_VALUES - 1)[-MAX_COUNTED_VALUES - 1]
        self.names, self.is_exact = self.names.filter(row_counts > 0), False
        self.counts = np.zeros((len(self.names), _VECTOR_LENGTH), np.int64)
        self.counts[:, _UNSCORED_INDEX] = row_counts[row_counts > 0]


def _count_all_rows(counts: np.ndarray) -> np.ndarray:
    return counts[:, :_FLAGGED_INDEX].sum(axis=1)


def _get_rank_key(group: GroupSummary) -> tuple[float, int, int, str]:
    """Rank by the lower bound that holds for all groups together, so that a small group does not lead by chance."""
    lower_bound, point = (group.estimate.adjusted_low, group.estimate.point) if group.estimate else (0, 0)
    return -lower_bound, -round(point * group.scored), -group.rows, group.name


def _iter_batches(rows: LiveRowReader, columns: list[str]) -> Iterator[pa.RecordBatch]:
    """Yield `columns` of all rows, in batches of about `_BATCH_BYTES`."""
    tables, size = [], 0
    for number, table in enumerate(rows.map_shards(lambda shard: rows.read(shard, columns), list(rows.segments)), 1):
        tables.append(table)
        size += table.get_total_buffer_size()
        if size >= _BATCH_BYTES or number == len(rows.segments):
            batches, tables, size = pa.concat_tables(tables).combine_chunks().to_batches(), [], 0
            yield from batches
