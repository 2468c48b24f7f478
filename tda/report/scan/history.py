"""Read the history of a scan's latest runs from their summaries, which are large and therefore cached."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from tda.errors import TdaError
from tda.io.storage import NotFound, join_uri
from tda.pipeline.state.store import OutputDirectory

MAX_RUNS_SHOWN = 60


class RunHistoryEntry(NamedTuple):
    """One run of a scan. The cache stores the fields by position.

    `flagged_fraction` covers the whole output. `added_flagged_fraction` covers the `added` rows, if the summary counts
    them. `estimated_fraction` is the estimated machine fraction of the whole output.
    """

    finished: str
    failures: int
    fpr: float | None
    flagged_fraction: float | None
    added: int | None
    added_flagged_fraction: float | None
    alert: bool
    estimated_fraction: float | None


def read_latest_runs(output: OutputDirectory) -> dict[str, RunHistoryEntry]:
    """Return the latest runs by name, oldest first."""
    cached_runs = _read_cache(output)
    listing = output.storage.list_directory(join_uri(output.uri, "runs"))
    if listing.failures:
        raise TdaError(" ".join(listing.failures.values()))
    runs: dict[str, RunHistoryEntry] = {}
    for directory in sorted(listing.directories, reverse=True):
        name = directory.rpartition("/")[2]
        if name in cached_runs:
            runs[name] = cached_runs[name]
        elif (summary := output.read_summary(name)) and summary["kind"] == output.kind:
            runs[name] = _parse_summary(summary)
        if len(runs) == MAX_RUNS_SHOWN:
            break
    return dict(reversed(runs.items()))


def save_run_cache(output: OutputDirectory, runs: Mapping[str, RunHistoryEntry]) -> None:
    output.storage.write(_get_cache_uri(output), json.dumps(runs).encode())


def _read_cache(output: OutputDirectory) -> dict[str, RunHistoryEntry]:
    """Return the cached runs, or none if the cache is missing, corrupt or has other fields."""
    try:
        entries = json.loads(output.storage.read(_get_cache_uri(output))[0])
        return {name: RunHistoryEntry(*fields) for name, fields in entries.items()}
    except NotFound, ValueError, TypeError, AttributeError:
        return {}


def _get_cache_uri(output: OutputDirectory) -> str:
    return join_uri(output.uri, "state", "report.cache")


def _parse_summary(summary: dict[str, Any]) -> RunHistoryEntry:
    added, alert = summary.get("added") or {}, summary.get("alert") or {}
    return RunHistoryEntry(
        finished=summary["finished"],
        failures=len(summary["failures"]),
        fpr=summary["fpr"],
        flagged_fraction=summary["share_flagged"],
        added=added.get("rows"),
        added_flagged_fraction=added.get("share_flagged"),
        alert=bool(alert.get("raised")),
        estimated_fraction=(summary.get("estimate") or {}).get("point"),
    )
