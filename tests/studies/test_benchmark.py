import json
import subprocess
import sys
from functools import partial

import pytest
from click.testing import CliRunner

from tda.cli import main
from tda.errors import TdaError
from tda.studies.benchmark import device_check
from tda.studies.benchmark.results import TimingComparison
from tests.support.prose import CODE, HUMAN, MACHINE

STAGES = ("features", "barcodes", "repetitive", "encoder", "reading", "throughput")


def make_only_options(*names):
    return [f"--only={name}" for name in names]


def test_comparison_formats_times_and_speedup():
    comparison = TimingComparison("features", "ripser", ours=4, theirs=10, equal=True)
    assert str(comparison) == "features: 4.0 ms; ripser: 10.0 ms; 2.50x, equal values"


def test_stage_benchmarks_match_baseline_values(tiny_encoder, monkeypatch):
    monkeypatch.setattr("tda.studies.benchmark.timing._STEADY_SECONDS", 0)
    monkeypatch.setattr("tda.studies.benchmark.stages._MATRIX_SIDE", 64)
    result = CliRunner().invoke(
        main, ["benchmark", "--texts=1", "--encoder", tiny_encoder, "--json", *make_only_options(*STAGES)]
    )
    assert result.exit_code == 0, result.output
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert [row["against"] for row in rows if row.get("equal")] == ["ripser + networkx", "ripser", "GUDHI"]
    assert rows[0]["ratio"] > 1  # the fast engine is many times faster than ripser + networkx
    assert [min(row["figures"].values()) > 0 for row in rows if "figures" in row] == [True] * 4


@pytest.mark.parametrize(("name", "cause"), [("features", "fill 128 tokens"), ("extract", "nothing to time")])
def test_benchmark_rejects_too_short_texts(tiny_encoder, tmp_path, name, cause):
    (tmp_path / "short.jsonl").write_text('{"text": "\\ufffd"}\n')
    arguments = ["benchmark", str(tmp_path / "short.jsonl"), "--encoder", tiny_encoder, *make_only_options(name)]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 2
    assert cause in result.stderr


def test_device_check_needs_no_hub(monkeypatch):
    def fail_download(*_):
        raise TdaError("no hub")

    monkeypatch.setattr("tda.encoder.models.pretrained.download_file", fail_download)
    monkeypatch.setattr("tda.studies.benchmark.timing._STEADY_SECONDS", 0)
    monkeypatch.setattr(
        device_check, "RobertaConfig", partial(device_check.RobertaConfig, num_hidden_layers=1, vocab_size=50)
    )
    result = CliRunner().invoke(main, ["benchmark", "--texts=2", "--only=device", "--json"])
    assert result.exit_code == 0, result.output
    differences, _, comparison = map(json.loads, result.stdout.splitlines())
    assert "random weights" in differences["work"]
    assert comparison["equal"]


@pytest.mark.slow
def test_command_benchmarks_report_every_baseline(tiny_encoder, tmp_path):
    texts = [HUMAN, MACHINE, HUMAN, "Too short.", CODE]
    (tmp_path / "texts.jsonl").write_text("".join(f"{json.dumps({'text': text})}\n" for text in texts))
    options = ["--texts=1", "--encoder", tiny_encoder, "--json", *make_only_options("extract", "scan", "transfer")]
    command = [sys.executable, "-m", "tda", "benchmark", tmp_path / "texts.jsonl", *options]
    *comparisons, transfer = map(json.loads, subprocess.check_output(command).splitlines())
    baselines = [
        *["transformers in float32 + ripser + networkx"] * 2,
        *["the RoBERTa detector"] * 6,
        *["the RoBERTa detector, a process a core"] * 6,
        *["load_detector().score"] * 2,
    ]
    assert [row["against"] for row in comparisons] == baselines
    assert all(" of 4 rows" in row["work"] and row["ratio"] > 0 for row in comparisons)
    assert min(transfer["figures"].values()) > 0
