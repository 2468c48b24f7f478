"""Build scan outputs from fixed scores with the pipeline's shard writer, without an encoder or Ray."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from tda.detectors.calibration import Calibration
from tda.detectors.scores import SCORE_FIELDS
from tda.io.rows import ReadSettings
from tda.pipeline.options import InputSettings
from tda.pipeline.state.fingerprint import compute_fingerprint
from tda.pipeline.state.model import RowRange, SourceFileState, sum_counts
from tda.pipeline.state.store import OutputDirectory, StateFile, create_run_id
from tda.pipeline.state.summary import RowCounts, RunStats, RunSummary
from tda.pipeline.state.writer import ShardWriter
from tda.workflows.scan.job import ScanJob
from tests.support.datasets.synthetic_features import make_detector

FIRST_RUN_TIME = datetime(2026, 3, 1, 2, tzinfo=UTC)
WINDOW_CHARACTERS = 400


def make_calibration(**domains):
    scores = np.concatenate(list(domains.values()))
    names = np.repeat(list(domains), [len(domain_scores) for domain_scores in domains.values()])
    return Calibration.fit(scores, np.full(len(scores), 128), names, np.arange(len(scores), dtype=np.uint64))


def make_calibrated_detector():
    """Return a detector whose human scores are uniform from -3 to 1, so that it flags scores above 0.96."""
    return replace(make_detector(), calibration=make_calibration(news=np.linspace(-3, 1, 1000)))


def make_score_rows(source, scores, ids=None, texts=None, **kept_columns):
    """Return score rows. A NaN score means too short; other rows have two windows, at the score plus and minus 1."""
    scores = np.asarray(scores, np.float32)
    scored, numbers = ~np.isnan(scores), pa.array(np.arange(len(scores)))
    starts = np.tile([0, 2 * WINDOW_CHARACTERS], scored.sum())
    values = (scores[scored, None] + np.float32([1, -1])).ravel()
    spans = pa.StructArray.from_arrays(
        [starts, starts + WINDOW_CHARACTERS, values], fields=list(SCORE_FIELDS.field("windows").type.value_type)
    )
    hashes = [xxhash.xxh3_64_intdigest(text.encode()) for text in texts] if texts else scores.view("u4").astype("u8")
    return pa.table(
        {
            "id": pc.binary_join_element_wise(source, numbers.cast(pa.string()), "#") if ids is None else ids,
            "source": pa.repeat(source, len(scores)),
            "row": numbers,
            "status": pc.if_else(scored, "ok", "too_short"),
            "reason": pc.if_else(scored, None, "9 tokens; the detector needs 32"),
            "score": pa.array(scores, mask=~scored),
            "p_value": pa.nulls(len(scores), pa.float32()),
            "flagged": pa.nulls(len(scores), pa.bool_()),
            "windows": pa.ListArray.from_arrays(np.append(0, np.cumsum(2 * scored)).astype(np.int32), spans),
            "tda:tokens": np.full(len(scores), 256, np.int32),
            "tda:text": pa.array(hashes, pa.uint64()),
            **{name: pa.array(column, pa.string()) for name, column in kept_columns.items()},
        }
    )


def _make_row_range(table):
    content = xxhash.xxh3_64_hexdigest(table["score"].to_numpy().tobytes())
    return RowRange(table["source"][0].as_py(), table["row"][0].as_py(), table["row"][-1].as_py(), len(table), content)


class ScanOutputBuilder:
    """Build a scan's output: `add_shard` stores rows, and `finish_run` commits one run per day."""

    def __init__(self, uri, detector=None, endpoint=None, keep=()):
        detector = detector or make_calibrated_detector()
        self.output = OutputDirectory(str(uri), "scores", endpoint)
        self.file = StateFile(self.output)
        self.job = ScanJob(detector, 0.01, detector.extraction.encoder.name, None, detector.extraction.windows)
        self.job.save_artifacts(self.output)
        self.state = self.file.state
        model = {"detector": detector.weights_hash, "extraction": detector.extraction.to_json()}
        self.state.settings = model | InputSettings(paths=("input",), read_settings=ReadSettings(keep=keep)).settings
        self.state.postprocess_settings = self.job.postprocess_settings
        self._run_time, self._added = FIRST_RUN_TIME, None

    def add_shard(self, *tables):
        """Write one shard from `tables`, each of which holds consecutive rows of one source."""
        self._start_run()
        writer = ShardWriter(self.output, self.state.run_id, self.job, self.state.settings)
        for segment in writer.write(list(map(_make_row_range, tables)), pa.concat_tables(tables).combine_chunks()):
            self.state.sources.setdefault(segment.span.source, SourceFileState("version", [])).segments.append(segment)
            self._added.append(segment)
        return self

    def finish_run(self, failures=(), fail_above=None):
        self._start_run()
        state, job = self.state, replace(self.job, alert_limit=fail_above)
        total = sum_counts(state.iter_segments())
        summary = RunSummary(
            run=state.run_id,
            kind="scores",
            started=self._run_time.isoformat(),
            finished=(self._run_time + timedelta(minutes=41)).isoformat(),
            fingerprint=compute_fingerprint(state.settings),
            job_fields=job.build_summary_fields(self.file, total, sum_counts(self._added)),
            total=RowCounts.from_counts(total),
            work=RunStats(),
            failures=list(failures),
            files_read=len(state.sources),
            files_unchanged=0,
            skip_counts={},
            pruned=[],
            shards_added=[f"scores/{name}" for name in sorted(state.get_shard_names() - state.reported_shards)],
            shards_removed=[],
            sources={},
        )
        state.mark_reported()
        self.file.save_state()
        self.output.storage.write(self.output.get_summary_uri(state.run_id), summary.to_bytes())
        self._run_time, self._added = self._run_time + timedelta(days=1), None
        return self

    def _start_run(self):
        if self._added is None:
            self.state.run_id, self._added = create_run_id(self._run_time), []
            self.file.save_state()
