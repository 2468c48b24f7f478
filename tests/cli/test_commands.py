"""End-to-end tests of the commands, each in a subprocess, with a tiny BERT."""

import json
import os
import pty
import shutil
import subprocess
from contextlib import suppress
from itertools import compress

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

import tda
from tests.support import tiny_models
from tests.support.cli_runner import TDA, read_last_summary, run_cli, run_commands
from tests.support.pipeline_harness import read_stored_table
from tests.support.ray_cluster import kill_process_tree

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory, tiny_encoder):
    directory = tmp_path_factory.mktemp("work")
    (directory / "labelled.jsonl").write_bytes(tiny_models.make_json_lines(range(1200)))
    edge_cases = [
        {"id": "long", "text": tiny_models.make_text(1, words=900)},
        {"text": "a [SEP] \ud83d"},
        {"text": "\u200b"},
        [1],
    ]
    (directory / "dump.jsonl").write_bytes(
        tiny_models.make_json_lines(range(5000, 5200)) + "\n".join(map(json.dumps, edge_cases)).encode()
    )
    run_commands(
        ("extract", directory / "labelled.jsonl", "--out", directory / "extraction", "--encoder", tiny_encoder),
        ("train", directory / "extraction", "--out", directory / "detector", "--method", "linear"),
    )
    return directory


@pytest.fixture(scope="module")
def scan_table(work_directory):
    shutil.copytree(work_directory / "detector", work_directory / "temporary")
    log = run_cli(
        "scan",
        work_directory / "dump.jsonl",
        "--detector",
        work_directory / "temporary",
        "--out",
        work_directory / "scan",
        "--keep",
        "label",
    )
    shutil.rmtree(work_directory / "temporary")
    assert "204 rows: 201 ok, 1 empty, 1 too_short, 1 invalid" in log
    return read_stored_table(str(work_directory / "scan"))


def test_extract_stores_labels_but_no_text(work_directory):
    table = pq.read_table(work_directory / "extraction" / "features")
    assert " ".join(table.column_names) == (
        "id source row status reason label group split generator domain text_hash windows"
    )
    [window] = table["windows"][0].as_py()
    assert [len(window[family]) for family in ("graph", "barcode", "pattern")] == [4 * 36, 4 * 19, 4 * 8]


def test_evaluate_excludes_training_rows(work_directory):
    run_cli(
        "evaluate",
        work_directory / "extraction",
        "--detector",
        work_directory / "detector",
        "--out",
        work_directory / "evaluation",
    )
    metrics = json.loads((work_directory / "evaluation" / "metrics.json").read_text())
    assert min(metrics["auroc"], metrics["accuracy"]) > 0.9
    assert metrics["left_out"] == 960


def test_scan_matches_python_api_scores(work_directory, scan_table):
    expected_columns = "id source row status reason score p_value flagged windows spans machine_fraction label"
    assert " ".join(scan_table.column_names) == expected_columns
    expected = tda.load_detector(work_directory / "detector").score(
        [row["text"] for row in tiny_models.make_rows(range(5000, 5200))]
    )
    assert np.median(np.abs(scan_table["score"][:200].to_numpy() - expected["score"].to_numpy())) < 0.01
    assert (scan_table["flagged"][:200].to_numpy() == np.arange(200) % 2).mean() > 0.9
    assert len(scan_table["windows"][200]) == 4


def test_filter_splits_lines_by_flag(work_directory, scan_table):
    run_cli("filter", work_directory / "scan", "--out", work_directory / "filtered", "--cpus", "1")
    lines = (work_directory / "dump.jsonl").read_bytes().splitlines(keepends=True)
    for side in ("kept", "removed"):
        mask = [bool(flag) == (side == "removed") for flag in scan_table["flagged"].to_pylist()]
        assert (work_directory / "filtered" / side / "dump.jsonl").read_bytes() == b"".join(compress(lines, mask))


def test_rescan_reuses_stored_detector_with_new_fpr(work_directory, scan_table):
    shutil.copytree(work_directory / "scan", work_directory / "later")
    scan_arguments = ("scan", work_directory / "dump.jsonl", "--out", work_directory / "later", "--keep", "label")
    assert "loading the model" not in run_cli(*scan_arguments, "--fpr", "0.5")
    run_cli(*scan_arguments)
    table = read_stored_table(str(work_directory / "later"))
    assert table["score"].equals(scan_table["score"])
    assert table["flagged"].to_pylist() == [p if p is None else p <= 0.5 for p in table["p_value"].to_pylist()]
    assert (
        read_last_summary(work_directory / "later")["flagged"] > read_last_summary(work_directory / "scan")["flagged"]
    )
    assert "--max-windows (stored: 4, requested: 1)" in run_cli(*scan_arguments, "--max-windows", "1", status=2)
    assert "texts" in run_cli(*scan_arguments, "--fpr", "0.00001", status=2)


def test_rescan_applies_new_calibration_without_encoder(work_directory, scan_table):
    (work_directory / "humans.txt").write_text("\n".join(tiny_models.make_text(index) for index in range(9000, 9300)))
    run_cli(
        "calibrate",
        work_directory / "humans.txt",
        "--lines",
        "--detector",
        work_directory / "detector",
        "--out",
        work_directory / "calibrated",
    )
    shutil.copytree(work_directory / "scan", work_directory / "recalibrated")
    log = run_cli(
        "scan",
        work_directory / "dump.jsonl",
        "--out",
        work_directory / "recalibrated",
        "--keep=label",
        "--detector",
        work_directory / "calibrated",
    )
    assert "loading the model" not in log
    assert min(
        read_stored_table(str(work_directory / "recalibrated"))["p_value"].drop_null().to_pylist()
    ) == pytest.approx(1 / 301)


def test_split_placement_on_one_core_writes_same_rows_to_s3(work_directory, scan_table, s3):
    arguments = [
        "--detector",
        work_directory / "detector",
        "--out",
        s3.uri,
        "--output-endpoint",
        s3.endpoint,
        "--keep",
        "label",
    ]
    run_cli(
        "scan", work_directory / "dump.jsonl", *arguments, "--placement", "split", "--cpus", "1", "--shard-rows", "50"
    )
    table = read_stored_table(s3.uri, endpoint=s3.endpoint)
    assert table.select(["id", "status", "reason"]).equals(scan_table.select(["id", "status", "reason"]))
    assert np.nanmedian(np.abs(table["score"].to_numpy() - scan_table["score"].to_numpy())) < 0.01


@pytest.mark.ray
def test_train_shows_progress_bar_and_listens_only_on_loopback(tmp_path, tiny_encoder):
    arguments = ["train", "--lines", "--out", tmp_path / "detector", "--encoder", tiny_encoder, "--families", "pattern"]
    arguments += ["--address", "local"]
    for label in tiny_models.WORDS:
        (tmp_path / f"{label}.txt").write_text("\n".join(tiny_models.make_text(index, label) for index in range(60)))
        arguments += [f"--{label}", tmp_path / f"{label}.txt"]
    terminal, child_terminal = pty.openpty()
    process = subprocess.Popen(
        [*TDA, *arguments], stdout=child_terminal, stderr=child_terminal, env=os.environ | {"TERM": "xterm"}
    )
    os.close(child_terminal)
    output, listening_addresses = b"", set()
    try:
        with suppress(OSError):
            while chunk := os.read(terminal, 1 << 16):
                output += chunk
                with suppress(psutil.Error):
                    for child in psutil.Process(process.pid).children(recursive=True):
                        listening_addresses |= {c.laddr.ip for c in child.net_connections() if c.status == "LISTEN"}
        assert process.wait(60) == 0, output
    finally:
        os.close(terminal)
        if process.poll() is None:
            kill_process_tree(process)

    assert "\u2501".encode() in output
    assert listening_addresses
    assert listening_addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert len(tda.load_detector(tmp_path / "detector").columns) == 4 * 8
    assert "loading the model" not in run_cli(
        "evaluate", tmp_path / "detector.features", "--detector", tmp_path / "detector", "--out", tmp_path
    )


def test_dry_run_lists_new_files_and_writes_nothing(work_directory, tmp_path):
    log = run_cli(
        "scan",
        work_directory / "dump.jsonl",
        "--detector",
        work_directory / "detector",
        "--out",
        tmp_path / "out",
        "--dry-run",
    )
    assert log.startswith(f"new\t{(work_directory / 'dump.jsonl').stat().st_size}\t{work_directory / 'dump.jsonl'}\n")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\na,human\nb,robot\n", "row 1 of"),
        ("text,label\na,human\nb,Real\n", "one class only"),
        ("text,kind\na,human\n", "--label-key"),
        ("body,label\na,human\n", "it has: body, label"),
    ],
)
def test_train_rejects_invalid_labels_before_ray_starts(tmp_path, content, message):
    (tmp_path / "texts.csv").write_text(content)
    log = run_cli("train", tmp_path / "texts.csv", "--out", tmp_path / "detector", status=2)
    assert message in log
    assert "loading the model" not in log


def test_train_rejects_incomplete_extraction_and_conflicting_options(work_directory, tmp_path):
    assert "--window-tokens" in run_cli(
        "train", work_directory / "extraction", "--out", tmp_path / "d", "--window-tokens=64", status=2
    )
    for option in ("--group-key", "--exclude"):
        assert option in run_cli(
            "train", work_directory / "extraction", "--out", tmp_path / "d", option, "prompt", status=2
        )
    shutil.copytree(work_directory / "extraction", tmp_path / "incomplete", ignore=shutil.ignore_patterns("runs"))
    assert "is incomplete" in run_cli("train", tmp_path / "incomplete", "--out", tmp_path / "d", status=1)
