"""Render the report of a scan, as an HTML page or as JSON."""

import json
from collections.abc import Sequence
from typing import Any

from tda.detectors.calibration import Calibration
from tda.detectors.prevalence import PrevalenceEstimator
from tda.errors import TdaError
from tda.pipeline.state.store import StateFile
from tda.report.charts import Axis
from tda.report.page import render_report_page
from tda.report.scan.charts import build_distribution_chart, build_run_chart, build_time_chart
from tda.report.scan.documents import find_top_documents
from tda.report.scan.drift import build_human_histogram, find_drift
from tda.report.scan.group_keys import resolve_group_keys
from tda.report.scan.groups import MAX_COUNTED_VALUES, GroupAggregator
from tda.report.scan.history import read_latest_runs, save_run_cache
from tda.workflows.scan.counts import VerdictCounts
from tda.workflows.scan.job import ScanJob
from tda.workflows.scan.live_rows import LiveRowReader
from tda.workflows.scan.lookup import fetch_texts
from tda.workflows.scan.score_index import BIN_WIDTH, ScoreHistogram, ScoreIndex, get_lower_edge

_QUANTILES = [0.05, 0.5, 0.95]


class ScanReport:
    """The report of the scan whose state is `file`, with a breakdown for each `--by` key in `by`."""

    def __init__(self, file: StateFile, by: Sequence[str] = ()) -> None:
        self._file, state = file, file.state
        self._job = job = ScanJob.for_output(file) if state.settings else None
        if job and any(segment.postprocess_digest != job.postprocess_digest for segment in state.iter_segments()):
            raise TdaError("the scan has not finished changing its rate or calibration. Run it to completion first.")
        self._calibration = job.detector.calibration if job and state.postprocess_settings["calibration"] else None
        self._estimator = PrevalenceEstimator.from_calibration(self._calibration) if self._calibration else None
        self._rows = LiveRowReader(file)
        keys = resolve_group_keys(by, self._rows.get_column_names(), state.settings) if by else []
        self._index = ScoreIndex(self._rows, self._estimator)
        self._runs = read_latest_runs(file.output)
        self._aggregator = aggregator = GroupAggregator(self._index, self._estimator)
        self._groupings = [*aggregator.group_by_keys(self._rows, keys), aggregator.group_by_source()]

    def save_cache(self) -> None:
        """Store this report's aggregates, so that later reports read only new shards and summaries."""
        self._index.save_cache()
        save_run_cache(self._file.output, self._runs)

    def render_json(self) -> str:
        """Return the counts and the estimate of the whole scan, and of every counted group."""
        data = {
            "complete": self._file.is_last_run_complete(),
            "total": self._aggregator.total.to_json(),
            "tables": [grouping.to_json() for grouping in self._groupings],
        }
        return json.dumps(data)

    def render_html(self, excerpts: bool = False, input_endpoint: str | None = None) -> bytes:
        """Return the HTML page, with excerpts of the highest-ranked documents if `excerpts` is set."""
        file, state, job, calibration = self._file, self._file.state, self._job, self._calibration
        summary, runs = file.read_last_summary(), list(self._runs.values())
        documents = find_top_documents(self._rows, self._index)
        row_keys = [(document.source, document.row) for document in documents]
        *by_key, by_source = self._groupings
        return render_report_page(
            f"Scan report: {file.output.uri.rpartition('/')[2]}",
            "scan.html",
            directory=file.output.uri,
            job=job,
            calibration=calibration,
            sample=state.settings["input"]["sample"] if state.settings else 1,
            source_count=len(state.sources),
            total=VerdictCounts.from_segments(list(state.iter_segments()), calibration is not None),
            summary=summary,
            estimate=self._aggregator.total.estimate,
            has_machine_references=self._estimator and self._estimator.has_machine_references,
            flagged_ranges=job and job.get_flagged_ranges(),
            by_time=[(grouping, build_time_chart(grouping)) for grouping in by_key if grouping.key.is_chronological],
            by_value=[grouping for grouping in by_key if not grouping.key.is_chronological],
            by_source=by_source,
            max_counted_values=MAX_COUNTED_VALUES,
            make_axis=Axis.from_max_fraction,
            runs=runs,
            run_chart=build_run_chart(runs),
            documents=documents,
            texts=fetch_texts(file, row_keys, input_endpoint) if excerpts and row_keys else None,
            **self._build_score_context(calibration, summary),
        )

    def _build_score_context(self, calibration: Calibration | None, summary: dict[str, Any] | None) -> dict[str, Any]:
        scored, flagged = self._index.build_histograms()
        if not scored.total:
            return {"distribution": None, "drift": None}
        human = build_human_histogram(calibration) if calibration else None
        drift, recent = find_drift(scored, calibration) if calibration else None, False
        if calibration and summary and not drift:
            # Test the last run's rows separately, because earlier rows would dilute their drift.
            added = [path.rpartition("/")[2] for path in summary["shards_added"]]
            drift, recent = find_drift(self._index.build_histograms(added)[0], calibration), True
        histograms = {"This corpus": scored} | ({"Human calibration texts": human} if human else {})
        return {
            "distribution": build_distribution_chart(scored, flagged, human),
            "quantiles": {label: _compute_quantiles(histogram) for label, histogram in histograms.items()},
            "drift": drift,
            "drift_is_recent": recent,
        }


def _compute_quantiles(scores: ScoreHistogram) -> list[float]:
    return [get_lower_edge(bin_index) + BIN_WIDTH / 2 for bin_index in scores.get_quantile_bins(_QUANTILES).tolist()]
