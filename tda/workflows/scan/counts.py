"""Count the flagged rows of a scan."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from tda.pipeline.state.model import Segment, sum_counts
from tda.pipeline.state.summary import RowCounts


@dataclass(frozen=True)
class VerdictCounts(RowCounts):
    """`share_flagged` is the flagged fraction of the `ok` rows. It and `flagged` are None without verdicts."""

    flagged: int | None
    share_flagged: float | None

    @classmethod
    def from_counters(cls, counts: Counter[str], has_verdicts: bool) -> Self:
        totals = RowCounts.from_counts(counts)
        flagged_fraction = counts["flagged"] / counts["ok"] if has_verdicts and counts["ok"] else None
        return cls(totals.rows, totals.statuses, counts["flagged"] if has_verdicts else None, flagged_fraction)

    @classmethod
    def from_segments(cls, segments: Iterable[Segment], has_verdicts: bool) -> Self:
        return cls.from_counters(sum_counts(segments), has_verdicts)
