"""Time whole commands against equivalent baseline programs, each in a separate process on all cores."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

import joblib
import numpy as np
import orjson

from tda.detectors.file import load_detector, save_detector
from tda.detectors.methods.ensemble.detector import EnsembleDetector
from tda.errors import TdaError, UsageError
from tda.features.selfcheck import check_kernels
from tda.io.writing import encode_json_line
from tda.studies.benchmark.results import BenchmarkResult, RateMeasurement, TimingComparison
from tda.studies.benchmark.sample import WINDOW, BenchmarkSample
from tda.studies.roberta import RobertaDetector

_REFERENCE_ROWS_PER_CORE = 32  # on all rows, the libraries would take many times as long as the command
_DETECTOR_ROWS_PER_CORE = 256
_ROBERTA_PROGRAMS = {
    "the RoBERTa detector": ["roberta"],
    "the RoBERTa detector, a process a core": ["each-core", "roberta"],
}


class _ProcessTiming(NamedTuple):
    """Milliseconds per 128 tokens: `total` from process start to exit, and `after_loading` up to the last row."""

    total: float
    after_loading: float

    @classmethod
    def from_seconds(cls, total_seconds: float, work_seconds: float, token_count: int) -> _ProcessTiming:
        return cls(*(1000 * seconds * WINDOW.tokens / token_count for seconds in (total_seconds, work_seconds)))


def measure_extract(sample: BenchmarkSample) -> Iterator[BenchmarkResult]:
    """Time `tda extract` against transformers, ripser and networkx."""
    texts, encoder = sample.documents, sample.encoder_name
    token_counts = sample.make_splitter().split_texts(texts, 1)[0].document_tokens
    _require_tokens(token_counts)
    check_kernels()
    timing = _measure_command(
        ["extract", "--encoder", encoder, "--max-windows", "1", "--gpus", "0"], texts, token_counts
    )
    baseline = _measure_baseline(
        ["each-core", "libraries", encoder], texts, token_counts, _REFERENCE_ROWS_PER_CORE * joblib.cpu_count()
    )
    yield from _compare_timings("extract", len(texts), "transformers in float32 + ripser + networkx", timing, baseline)


def measure_scan(sample: BenchmarkSample) -> Iterator[BenchmarkResult]:
    """Time `tda scan` against the RoBERTa detector and the Python API."""
    texts, detector = sample.documents, load_detector()
    settings = detector.extraction.windows
    windows, _ = detector.load_reader(settings, None).splitter.split_texts(texts, settings.max_windows)
    is_scored = detector.scope.get_statuses(windows) == "ok"
    token_counts = windows.document_tokens * is_scored
    _require_tokens(token_counts)
    # Keep downloads and compilation out of the timings.
    check_kernels()
    RobertaDetector()

    # RoBERTa gets the same windows, because a whole document in one pass would cost it more per token.
    passages = windows.passages, windows.tokens * np.repeat(is_scored, np.diff(windows.offsets))
    sample_size = _DETECTOR_ROWS_PER_CORE * joblib.cpu_count()
    baselines: dict[str, list[_ProcessTiming]] = {name: [] for name in _ROBERTA_PROGRAMS}
    timings: dict[str, _ProcessTiming] = {}
    assert isinstance(detector, EnsembleDetector)
    with tempfile.TemporaryDirectory() as directory:
        save_detector(replace(detector, early_exit=None), directory)
        detector_names = {"scan": "default", "scan with no early exit": directory, "scan --detector fast": "fast"}
        for command, detector_name in detector_names.items():
            # A sample is short, and a shared host's speed varies from minute to minute, so it precedes every scan.
            if not timings or len(windows.tokens) > sample_size:
                for name, program in _ROBERTA_PROGRAMS.items():
                    baselines[name].append(_measure_baseline(program, *passages, sample_size))
            timings[command] = _measure_command(["scan", "--detector", detector_name], texts, token_counts)
    for name, samples in baselines.items():
        baseline = _ProcessTiming(*np.mean(samples, axis=0).tolist())
        for command, timing in timings.items():
            yield from _compare_timings(command, len(texts), name, timing, baseline)
        if len(samples) > 1:
            totals = [timing.total for timing in samples]
            yield RateMeasurement(f"samples of {name}", {"ms minimum": min(totals), "ms maximum": max(totals)})
    python_timing = _measure_baseline(["python"], texts, token_counts, sample_size)
    yield from _compare_timings("scan", len(texts), "load_detector().score", timings["scan"], python_timing)


def measure_start(sample: BenchmarkSample) -> Iterator[BenchmarkResult]:
    """Time `tda score` and `tda scan` on one text, from start to exit: the median of three runs."""
    text = sample.documents[0]
    for name in ("default", "fast"):
        score_times, scan_times = [], []
        for _ in range(3):
            score_times.append(_run_module("tda", ["score", "--detector", name], text.encode())[0])
            scan_times.append(_time_command(["scan", "--detector", name], [text])[0])
        seconds = {"s for tda score": median(score_times), "s for tda scan": median(scan_times)}
        yield RateMeasurement(f"one text with {name}", seconds)


def _compare_timings(
    command: str, row_count: int, baseline_name: str, timing: _ProcessTiming, baseline: _ProcessTiming
) -> Iterator[BenchmarkResult]:
    yield TimingComparison(
        f"tda {command} of {row_count:,} rows, whole process", baseline_name, timing.total, baseline.total
    )
    yield TimingComparison(
        f"tda {command} of {row_count:,} rows, after loading",
        baseline_name,
        timing.after_loading,
        baseline.after_loading,
    )


def _require_tokens(token_counts: np.ndarray) -> None:
    if not token_counts.any():
        raise UsageError("none of these texts gets a score, so there is nothing to time. Pass English prose.")


def _measure_command(arguments: list[str], texts: Sequence[str], token_counts: np.ndarray) -> _ProcessTiming:
    return _ProcessTiming.from_seconds(*_time_command(arguments, texts), int(token_counts.sum()))


def _time_command(arguments: list[str], texts: Sequence[str]) -> tuple[float, float]:
    """Run a pipeline command on `texts`, on this machine. Return the seconds in all, and those after loading."""
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "texts.jsonl"), Path(directory, "out")
        input_path.write_bytes(b"".join(encode_json_line({"text": text}) for text in texts))
        seconds, _ = _run_module("tda", [*arguments, str(input_path), "--out", str(output_path)])
        [summary] = output_path.glob("runs/*/summary.json")
        return seconds, orjson.loads(summary.read_bytes())["work"]["seconds"]


def _measure_baseline(
    arguments: list[str], texts: Sequence[str], token_counts: np.ndarray, max_rows: int = sys.maxsize
) -> _ProcessTiming:
    """Time a baseline program on the `texts` that tda read. It reports the number of tokens that it read itself.

    Above `max_rows`, it gets an evenly spaced sample. Its work time is then scaled to all tokens, and its startup time
    counts once.
    """
    rows = [(text, count) for text, count in zip(texts, token_counts.tolist(), strict=True) if count]
    rows = rows[:: -(-len(rows) // max_rows)]
    seconds, output = _run_module("tda.studies.benchmark.peers", arguments, orjson.dumps(rows))
    work_seconds, tokens_read = orjson.loads(output.splitlines()[-1])
    scale = int(token_counts.sum()) / sum(count for _, count in rows)
    return _ProcessTiming.from_seconds(
        seconds + (scale - 1) * work_seconds, scale * work_seconds, round(scale * tokens_read)
    )


def _run_module(module: str, arguments: list[str], stdin: bytes = b"") -> tuple[float, bytes]:
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, "-m", module, *arguments], input=stdin, capture_output=True, env=environment
    )
    if process.returncode:
        cause = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise TdaError(f"the benchmark's `{arguments[0]}` ended with status {process.returncode}: {cause}")
    return time.perf_counter() - start, process.stdout
