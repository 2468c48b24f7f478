"""A harness that runs the scan, filter and export commands in process, with a stub model.

A text's first word determines its score, and the shipped calibration determines the verdict.
"""

from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
from click.testing import CliRunner

import tda
from tda.cli.commands.export import export, filter_
from tda.cli.commands.scan import scan
from tda.detectors.scores import RESULT_FIELDS
from tda.detectors.spans.columns import CANDIDATES_COLUMN, CANDIDATES_TYPE
from tda.workflows.scan.job import ScanJob
from tests.support.cli_runner import read_last_summary
from tests.support.pipeline_harness import prefer_in_process

TOKENS = 400


class SimulatedKill(BaseException):
    """Interrupt a run like SIGKILL: no `except Exception` handler catches it."""

    pass


def simulate_kill(*_):
    raise SimulatedKill


@cache
def _get_word_scores():
    """Return scores by first word. `machine` is always flagged, and `maybe` at an FPR of 20% but not 1%."""
    grid = np.linspace(-30, 30, 601, dtype=np.float32)
    maybe = grid[tda.load_detector().calibration.compute_p_values(grid, np.full(len(grid), TOKENS)) <= 0.15][0]
    return {"machine": 50.0, "maybe": maybe, "short": None, "": None}


def _compute_results(texts):
    scores = [_get_word_scores().get(text.partition(" ")[0], -50.0) for text in texts]
    rows = [{"score": s, "windows": [] if s is None else [{"start": 0, "end": 5, "score": s}]} for s in scores]
    table = pa.Table.from_pylist(rows, RESULT_FIELDS).append_column("tda:tokens", pa.array([TOKENS] * len(texts)))
    candidates = [None if score is None else [] for score in scores]
    table = table.append_column(CANDIDATES_COLUMN, pa.array(candidates, CANDIDATES_TYPE))
    table = table.append_column("status", pa.array(["too_short" if score is None else "ok" for score in scores]))
    return table.append_column("reason", pa.nulls(len(texts), pa.string()))


class StubScanModel:
    device, cpu_step = "cpu", None

    def __init__(self, job):
        self.settings = {"detector": job.detector.weights_hash, "extraction": job.detector.extraction.to_json()}
        self.settings |= job.span_settings

    def process_texts(self, texts, *_):
        return _compute_results(texts)


class CliScanHarness:
    """Run commands with inputs in `in/`, their scan in `scan/`, and a filter's or export's output in `out/`."""

    def __init__(self, root, monkeypatch):
        self.root, self.input, self.out = root, root / "in", root / "out"
        monkeypatch.setattr(ScanJob, "load_model", lambda job, *_: StubScanModel(job))
        monkeypatch.setattr("tda.pipeline.executor.resources._SMALL_SHARD_ROWS", 4)
        prefer_in_process(monkeypatch)  # Ray's workers lack the stub
        monkeypatch.setattr("tda.cli.commands.report.report_scan", lambda _: None)

    def write_input(self, name, content):
        (self.input / name).parent.mkdir(parents=True, exist_ok=True)
        (self.input / name).write_bytes(content)

    def run_scan(self, *options, inputs=None, status=0):
        self.console_output = invoke_command(
            scan, inputs or self.input, "--out", self.root / "scan", *options, status=status
        )
        return None if status == 2 else read_last_summary(self.root / "scan")

    def run_filter(self, *options, out=None, status=0):
        return invoke_command(filter_, self.root / "scan", "--out", out or self.out, *options, status=status)

    def run_export(self, format_name, out, *options, status=0):
        return invoke_command(
            export, self.root / "scan", "--format", format_name, "--out", out, *options, status=status
        )

    def read_exported_files(self):
        files = (path for path in Path(self.out).rglob("[!.]*") if path.is_file())
        return {str(path.relative_to(self.out)): path.read_bytes() for path in files}


def invoke_command(command, *arguments, status):
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output
