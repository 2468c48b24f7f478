"""A single run: each input row gives one output row, and invalid settings fail before a model loads."""

import gzip
import json
import os
import subprocess
import sys
from dataclasses import replace

import duckdb
import pandas as pd
import pytest

from tda.errors import TdaError, UsageError
from tda.io.rows import ReadSettings
from tda.pipeline.state.store import OutputDirectory
from tests.support.pipeline_harness import PipelineHarness, encode_texts, make_texts, read_stored_table
from tests.support.ray_cluster import REPOSITORY
from tests.support.s3.s3_servers import start_moto_server


def test_run_writes_one_row_per_input_row_and_summary_counts(any_harness):
    harness = any_harness
    harness.output = replace(harness.output, uri=f"{harness.output.uri} für März")
    irregular_lines = [
        b'{"id": "007", "text": "first", "source": "web", "meta": {"year": 2020}}',
        b'{"id": 7, "text": "first"}',
        b'{"text": "cut sho',
        b"[1, 2]",
        b'{"text": "\xff"}',
        b'{"text": null}',
        b'{"text": 5}',
    ]
    harness.write_input("a +%.jsonl", b"\n\n".join(irregular_lines))
    harness.write_input("b.jsonl.gz", gzip.compress(encode_texts(make_texts("longer", 20))))
    harness.write_input("empty.jsonl", b"")
    harness.write_input("_SUCCESS", b"")
    summary = harness.run(read=ReadSettings(keep=("source", "meta.year")), job={"limit": 8})

    rows = harness.read_table().to_pylist()
    assert [row["status"] for row in rows] == [*["ok"] * 2, *["invalid"] * 3, "empty", "invalid", *["ok"] * 20]
    assert all((row["reason"] is None) == (row["status"] == "ok") for row in rows)
    assert [row["id"] for row in rows[:3]] == ["007", "7", f"{harness.input}/a +%.jsonl#2"]
    assert (rows[0]["input_source"], rows[0]["meta.year"]) == ("web", "2020")
    assert harness.pop_scored_texts().count("first") == 1

    written = json.loads(harness.storage.read(harness.output.get_summary_uri(summary.run))[0])
    assert (written["complete"], written["rows"], written["flagged"]) == (True, 27, 10)
    assert (written["flagged"], written["statuses"]["ok"]) == (10, 22)
    assert written["sources"][f"{harness.input}/a +%.jsonl"]["statuses"]["invalid"] == 4
    assert sum(written["passed_over"].values()) == 1
    assert written["shards_added"] == sorted(f"scores/{name}" for name in harness.list_shards())
    assert written["work"]["encoders"][0]["device"] == "cpu"


def test_input_and_output_can_use_different_stores(s3_harness):
    harness = s3_harness
    harness.write_input("a.jsonl", make_texts("a", 3))
    with start_moto_server() as server:
        other = server.create_directory()
        harness.output = OutputDirectory(other.uri, "scores", other.endpoint)
        assert harness.run().complete
        assert len(read_stored_table(other.uri, endpoint=other.endpoint)) == 3


def test_small_files_share_shards_readable_as_one_table(harness):
    for index in range(300):
        harness.write_input(f"{index}.txt", f"text {index}".encode())
    harness.run(resources={"shard_rows": 128})

    directory = harness.output.get_shard_uri("")
    assert len(harness.list_shards()) == 3
    assert len(pd.read_parquet(directory)) == 300
    assert duckdb.sql(f"select count(distinct source) from '{directory}*.parquet'").fetchall() == [(300,)]


def test_sample_is_deterministic_and_rejects_full_run(harness):
    harness.write_input("a.jsonl", make_texts("a", 400))
    harness.run(sample=0.25)
    first = harness.read_table()["row"].to_pylist()
    harness.pop_scored_texts()
    harness.write_input("a.jsonl", make_texts("a", 500))
    harness.run(sample=0.25)

    assert 70 < len(first) < 130
    assert harness.read_table()["row"].to_pylist()[: len(first)] == first
    assert len(harness.pop_scored_texts()) == len(harness.read_table()) - len(first)
    with pytest.raises(UsageError, match=r"--sample \(stored: 0.25, requested: 1.0\).*new directory"):
        harness.run()


def test_progress_reaches_completion(harness):
    harness.write_input("a.jsonl", [*make_texts("a", 24), *make_texts("blocked", 6)])
    reports = []

    def record_progress(progress):
        reports.append(progress)
        if progress.rows == 24:
            (harness.log_directory / "resume").touch()

    harness.run(on_progress=record_progress)
    assert (reports[-1].rows, reports[-1].fraction) == (30, pytest.approx(1))
    assert any(report.rows == 24 and report.rows_per_second for report in reports)


def test_output_inside_input_directory_is_skipped(harness):
    harness.write_input("a.jsonl", make_texts("a", 3))
    harness.input = harness.output.uri.removesuffix("/out")
    harness.run(exclude=("logs/**",))
    assert harness.run(exclude=("logs/**",)).files_read == 0
    assert len(harness.read_table()) == 3


@pytest.mark.ray
def test_invalid_configuration_fails_before_model_loads(harness, tmp_path):
    harness.write_input("a.jsonl", b'{"body": "x", "url": "y"}\n')
    with pytest.raises(UsageError, match=r"body, url"):
        harness.run()
    with pytest.raises(UsageError, match=r"a\.jsonl"):
        harness.run("*.csv")
    with pytest.raises(UsageError, match="requests 2"):
        harness.run(read=ReadSettings(text_key="body"), resources={"gpus": (2, 2)})
    harness.output = OutputDirectory(f"{harness.input}/a.jsonl/out", "scores")
    with pytest.raises(TdaError, match="cannot write"):
        harness.run(read=ReadSettings(text_key="body"))
    assert harness.pop_load_count() == 0


def test_ray_job_rejects_relative_paths(harness, monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    harness.input = "data"
    with pytest.raises(UsageError, match="relative path"):
        harness.run()


@pytest.mark.ray
def test_workers_do_not_import_from_working_directory_under_uv_run(tmp_path):
    harness = PipelineHarness(tmp_path, tmp_path / "logs")
    harness.write_input("a.jsonl", ["a"])
    (tmp_path / "xxhash.py").write_text("raise SystemExit('a module of the user, named like a library')")
    arguments = json.dumps([str(tmp_path), str(harness.log_directory), None, {"cpus": 1, "address": "local"}])
    driver = [sys.executable, "-P", "-m", "tests.support.pipeline_harness", arguments]
    # Ray detects `uv run` from the command line of an ancestor process.
    (tmp_path / "run").write_text('"$@"; exit')
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment["PYTHONPATH"] = str(REPOSITORY)
    subprocess.run(["uv", "run", *driver], executable="bash", cwd=tmp_path, env=environment, check=True)
    harness.assert_stored_rows({"a.jsonl": ["a"]})


@pytest.mark.ray
def test_split_placement_scores_and_writes_shards_outside_the_encoder(harness):
    files = {"a.jsonl": make_texts("a", 30)}
    harness.write_input("a.jsonl", files["a.jsonl"])
    stages = set()
    summary = harness.run(resources={"placement": "split"}, on_progress=lambda progress: stages.add(progress.stage))

    harness.assert_stored_rows(files)
    assert stages == {"starting Ray", "loading the model", "working"}
    assert summary.work.cpu_steps_by_node.total() == 4
    encoder_pids, worker_pids = (
        set((harness.log_directory / name).read_text().split()) for name in ("loads", "workers")
    )
    assert encoder_pids.isdisjoint(worker_pids)
