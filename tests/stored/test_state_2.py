"""Test that version 1 states convert to version 2, and that the fixture in `state-2` resumes."""

import json
from pathlib import Path

import pytest

import tda
from tests.stored.make import ROOT
from tests.stored.make_state_2 import rename_input
from tests.stored.test_format_1 import ENCODER, SCORES, STORED, FixtureBucket
from tests.support import tiny_models

STATE_2 = Path(__file__).with_name("state-2")


@pytest.fixture(params=[1, 2])
def state_version(request):
    return request.param


@pytest.fixture
def bucket(s3_server, state_version):
    bucket = FixtureBucket(s3_server.endpoint)
    if state_version == 1:
        bucket.upload_fixtures("dump", "scan", "filtered")
    else:
        bucket.upload_fixtures("dump", "scan/state/detector")
        for path in filter(Path.is_file, STATE_2.rglob("*")):
            bucket.storage.write(f"{ROOT}/{path.relative_to(STATE_2)}", path.read_bytes())
    return bucket


def test_stored_scan_and_filter_resume_after_rename(bucket, state_version):
    assert tda.read_scores(f"{ROOT}/scan", bucket.endpoint).to_table()["score"] == SCORES["score"]

    rename_input(bucket)
    scan_output = bucket.run_command("scan", f"{ROOT}/dump", "--out", f"{ROOT}/scan")
    filter_output = bucket.run_command("filter", f"{ROOT}/scan", "--out", f"{ROOT}/filtered")
    assert ("1 read, 0 unchanged" if state_version == 1 else "0 read, 1 unchanged") in scan_output
    assert ("1 written, 0 unchanged, 1 pruned" if state_version == 1 else "0 written, 1 unchanged") in filter_output
    table = tda.read_scores(f"{ROOT}/scan", bucket.endpoint).to_table()
    assert json.dumps(table.to_pylist()) == json.dumps(SCORES.to_pylist()).replace("/a.jsonl", "/b.jsonl")
    assert bucket.read_summary("scan", "scores")["added"]["rows"] == 0
    assert bucket.read_file("filtered/kept/b.jsonl") == (STORED / "filtered/kept/a.jsonl").read_bytes()


@pytest.mark.parametrize("state_version", [1])
def test_stored_scan_gains_appended_rows_and_a_new_file(bucket):
    scan = f"{ROOT}/scan"
    stored_rows = tda.read_scores(scan, bucket.endpoint).to_table().to_pylist()
    bucket.append_content("dump/a.jsonl", tiny_models.make_json_lines([200, 201]))
    bucket.storage.write(f"{ROOT}/dump/new.jsonl", tiny_models.make_json_lines([202, 203, 204]))
    scan_command = ("scan", f"{ROOT}/dump", "--out", scan, "--encoder", ENCODER, "--cpus", 1)
    bucket.run_command(*scan_command)
    summary = bucket.read_summary("scan", "scores")
    assert (summary["rows"], summary["added"]["rows"], summary["work"]["rows_scored"]) == (12, 5, 5)
    assert summary["shards_removed"] == []

    assert "2 before, 1 now" in bucket.run_command("compact", scan)
    assert "0 read, 2 unchanged" in bucket.run_command(*scan_command)
    rows = tda.read_scores(scan, bucket.endpoint).to_table().to_pylist()
    assert rows[:7] == stored_rows
    assert [(row["id"], row["status"]) for row in rows[7:]] == [(f"d{index}", "ok") for index in range(200, 205)]
    assert "2 written" in bucket.run_command("filter", scan, "--out", f"{ROOT}/filtered")

    def read_lines(*directories):
        files = [file for directory in directories for file in bucket.storage.list_files(f"{ROOT}/{directory}")]
        return sorted(line for file in files for line in bucket.storage.read(file.uri)[0].splitlines())

    assert read_lines("filtered/kept", "filtered/removed") == read_lines("dump")
