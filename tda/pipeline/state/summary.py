"""The summary of a run: its own counters, and the content of the output after it."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from tda.io.shards import FORMAT_VERSION, STATUSES
from tda.pipeline.state.tracker import RunFailure


@dataclass
class RunStats:
    """The counters of one run. `seconds` is the time from the first loaded model to the last shard."""

    rows_scored: int = 0
    rows_copied: int = 0
    seconds: float = 0
    retries: int = 0
    placement: str | None = None
    encoders: list[dict[str, Any]] = field(default_factory=list)
    cpu_steps_by_node: Counter[str] = field(default_factory=Counter)

    @property
    def rows_per_second(self) -> float | None:
        return self.rows_scored / self.seconds if self.seconds else None

    def to_json(self) -> dict[str, Any]:
        return {
            "rows_scored": self.rows_scored,
            "rows_copied": self.rows_copied,
            "seconds": self.seconds,
            "retries": self.retries,
            "placement": self.placement,
            "encoders": self.encoders,
            "cpu_steps_by_node": self.cpu_steps_by_node,
            "rows_per_second": self.rows_per_second,
        }


@dataclass(frozen=True)
class RowCounts:
    """Row counts, in total and by status."""

    rows: int
    statuses: dict[str, int]

    @staticmethod
    def from_counts(counts: Counter[str]) -> RowCounts:
        statuses = {status: counts[status] for status in STATUSES}
        return RowCounts(sum(statuses.values()), statuses)

    def to_json(self) -> dict[str, Any]:
        return {"rows": self.rows, "statuses": self.statuses}


@dataclass(frozen=True)
class RunSummary:
    """The content of `summary.json`.

    `total` covers the whole output, and `sources` the files that this run read. The shard lists are relative to the
    last summary, so they include the work of killed runs since then. `moved` maps a file's old URI to its new one.
    """

    run: str
    kind: str
    started: str
    finished: str
    fingerprint: str | None
    job_fields: dict[str, Any]
    total: RowCounts
    work: RunStats
    failures: list[RunFailure]
    files_read: int
    files_unchanged: int
    skip_counts: dict[str, int]
    pruned: list[str]
    shards_added: list[str]
    shards_removed: list[str]
    sources: dict[str, dict[str, Any]]
    moved: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def complete(self) -> bool:
        return not self.failures

    def to_bytes(self) -> bytes:
        data = {
            "format_version": FORMAT_VERSION,
            "complete": self.complete,
            **self.total.to_json(),
            **self.job_fields,
            "run": self.run,
            "kind": self.kind,
            "started": self.started,
            "finished": self.finished,
            "fingerprint": self.fingerprint,
            "work": self.work.to_json(),
            "failures": [failure.to_json() for failure in self.failures],
            "files_read": self.files_read,
            "files_unchanged": self.files_unchanged,
            "passed_over": self.skip_counts,
            "pruned": self.pruned,
            "shards_added": self.shards_added,
            "shards_removed": self.shards_removed,
            "shards_with_new_verdicts": [],  # a documented key; a shard with new content now has a new name
            "sources": self.sources,
            "moved": self.moved,
            "skipped": self.skipped,
        }
        return json.dumps(data, indent=1).encode()
