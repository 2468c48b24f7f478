"""`tda filter` on scans whose inputs change between runs."""

import gzip
import shutil
from contextlib import nullcontext

import pytest

from tda.cli.commands.report import report
from tda.io.output_names import get_relative_path
from tda.io.storage import get_storage
from tda.io.storage.local import LocalStorage
from tests.support.flaky_filter import FlakyFilter
from tests.support.pipeline_harness import encode_texts, make_texts
from tests.support.scan_harness import SimulatedKill, invoke_command, simulate_kill

MIXED = ["human 1", "machine 1", "maybe 1", "short", "", "machine 2"]


def test_filter_preserves_input_paths_and_writes_only_outdated_files(cli):
    cli.write_input("2026/a.jsonl", encode_texts(MIXED) + b"{broken\n")
    cli.run_scan()
    assert "5 kept rows and 2 removed" in cli.run_filter()
    first = {
        "kept/2026/a.jsonl": encode_texts(["human 1", "maybe 1", "short", ""]) + b"{broken\n",
        "removed/2026/a.jsonl": encode_texts(["machine 1", "machine 2"]),
    }
    assert cli.read_exported_files() == first

    cli.write_input("2027/b.txt", b"maybe b")
    cli.run_scan()
    assert "1 written, 1 unchanged" in cli.run_filter()
    assert cli.read_exported_files() == first | {"kept/2027/b.txt": b"maybe b"}
    assert "0 written, 2 unchanged" in cli.run_filter()

    assert "2 written" in cli.run_filter("--fpr", "0.2")
    assert cli.read_exported_files() == {
        "kept/2026/a.jsonl": encode_texts(["human 1", "short", ""]) + b"{broken\n",
        "removed/2026/a.jsonl": encode_texts(["machine 1", "maybe 1", "machine 2"]),
        "removed/2027/b.txt": b"maybe b",
    }
    (cli.out / "removed/2027/b.txt").unlink()
    assert "1 written, 1 unchanged" in cli.run_filter("--fpr", "0.2")


def test_filter_paths_are_stable_when_input_directories_are_added(cli):
    for name, input_path in [("x/a.txt", "x"), ("x/y/a.txt", "x"), ("y/a.txt", "y"), ("z/a.txt", "z/a.txt")]:
        cli.write_input(name, name.encode())
        cli.run_scan(inputs=cli.input / input_path)
        cli.run_filter()
    names = {content: name for name, content in cli.read_exported_files().items()}
    assert names.pop(b"y/a.txt").endswith("/y/a.txt")
    assert names == {b"x/a.txt": "kept/a.txt", b"x/y/a.txt": "kept/y/a.txt", b"z/a.txt": "kept/z/a.txt"}


def test_filter_releases_paths_of_failed_file(cli):
    cli.write_input("a.jsonl", encode_texts(["human 1"]))
    cli.run_scan()
    cli.write_input("a.jsonl", encode_texts(["human 2"]))
    cli.run_filter(status=1)
    (cli.out / "removed/a.jsonl").write_bytes(b"mine")
    cli.run_scan()
    assert "already exists" in cli.run_filter(status=1)
    assert cli.read_exported_files() == {"removed/a.jsonl": b"mine"}


def test_report_rejects_stale_verdicts_and_foreign_page(cli, monkeypatch):
    cli.write_input("a.jsonl", encode_texts(["maybe"]))
    cli.run_scan()
    with monkeypatch.context() as patched, pytest.raises(SimulatedKill):  # noqa: PT012
        patched.setattr("tda.pipeline.run.rewrite_outdated_shards", simulate_kill)
        cli.run_scan("--fpr", "0.2")
    assert "not finished changing its rate" in invoke_command(report, cli.root / "scan", status=1)
    cli.run_scan()
    (cli.root / "scan/report.html").write_text("mine")
    assert "tda did not write" in invoke_command(report, cli.root / "scan", status=2)


def test_filter_estimates_no_remaining_time_from_a_small_first_file(cli, monkeypatch):
    cli.write_input("a.jsonl", encode_texts(["human"]))
    cli.write_input("b.jsonl", encode_texts(["human " * 1000]))
    cli.run_scan()
    reports = []
    monkeypatch.setattr("tda.cli.progress.open_progress_display", lambda _: nullcontext(reports.append))
    cli.run_filter()
    assert [(progress.rows, progress.remaining_seconds) for progress in reports] == [(0, None), (1, None), (2, 0)]


def test_filter_keeps_rows_outside_sample(cli):
    cli.write_input("a.jsonl", encode_texts(make_texts("machine", 30)))
    flagged = cli.run_scan("--sample", "0.4")["flagged"]
    assert f"without a score: {30 - flagged}." in cli.run_filter()
    kept, removed = (
        cli.read_exported_files()[f"{side}/a.jsonl"].splitlines(keepends=True) for side in ("kept", "removed")
    )
    assert 0 < len(removed) == flagged < 30
    assert sorted(kept + removed) == sorted(encode_texts(make_texts("machine", 30)).splitlines(keepends=True))


def test_filter_reports_changed_and_incomplete_files_and_exports_others(cli):
    changes = {"longer": [*MIXED, "human"], "shorter": MIXED[:-1], "edited\x1b": MIXED[::-1], "touched": MIXED}
    for name in (*changes, "gone"):
        cli.write_input(f"{name}.jsonl", encode_texts(MIXED))
    cli.write_input("cut.jsonl.gz", gzip.compress(encode_texts(MIXED))[:-5])
    cli.write_input("unread.csv", b"body\nmachine\n")
    cli.run_scan(status=1)
    for name, content in changes.items():
        cli.write_input(f"{name}.jsonl", encode_texts(content))
    (cli.input / "gone.jsonl").unlink()

    output = cli.run_filter(status=1)
    assert set(cli.read_exported_files()) == {"kept/touched.jsonl", "removed/touched.jsonl"}
    for part in ("longer.jsonl has changed", "shorter.jsonl has changed", r"edited\x1b.jsonl has changed"):
        assert part in output
    assert all(part in output for part in ("gone.jsonl no longer exists", "cut.jsonl.gz", "unread.csv", "6 skipped"))


def test_filter_deletes_only_tracked_files_of_pruned_sources(cli):
    for name in "abcd":
        cli.write_input(f"{name}.txt", b"human")
    (cli.out / "removed").mkdir(parents=True)
    (cli.out / "removed/d.txt").write_bytes(b"mine")
    cli.run_scan()
    assert "removed/d.txt already exists" in cli.run_filter(status=1)
    (cli.out / "kept/b.txt").write_bytes(b"mine now")
    (cli.out / "removed/a.txt").write_bytes(b"mine")
    for name in "abd":
        (cli.input / f"{name}.txt").unlink()
    cli.run_scan("--prune")
    (cli.input / "c.txt").unlink()
    assert "1 unchanged, 2 pruned" in cli.run_filter()
    expected_files = {
        "removed/a.txt": b"mine",
        "kept/b.txt": b"mine now",
        "kept/c.txt": b"human",
        "removed/d.txt": b"mine",
    }
    assert cli.read_exported_files() == expected_files

    shutil.rmtree(cli.root / "scan")
    cli.write_input("e.txt", b"human")
    cli.run_scan()
    assert "another scan" in cli.run_filter(status=2)
    assert cli.read_exported_files() == expected_files


def test_filter_recovers_from_kill_between_uploads(cli, monkeypatch):
    cli.write_input("a.jsonl", encode_texts(["human", "maybe"]))
    cli.run_scan()
    cli.run_filter()
    upload = LocalStorage.upload_file

    def upload_and_kill(*arguments):
        upload(*arguments)
        raise SimulatedKill

    with monkeypatch.context() as patched, pytest.raises(SimulatedKill):  # noqa: PT012
        patched.setattr(LocalStorage, "upload_file", upload_and_kill)
        cli.run_filter("--fpr", "0.2")
    cli.run_filter()
    assert cli.read_exported_files() == {"kept/a.jsonl": encode_texts(["human", "maybe"])}


@pytest.mark.ray
def test_filter_retries_file_individually_after_worker_crash(cli, monkeypatch, embedded_ray):
    monkeypatch.setattr("tda.workflows.export.filter.FilterJob", FlakyFilter)
    for name in ("a", "once", "poison"):
        cli.write_input(f"{name}.txt", b"machine")
    cli.run_scan()
    assert "poison.txt: its worker stopped" in cli.run_filter("--address", "local", status=1)
    assert cli.read_exported_files() == {"removed/a.txt": b"machine", "removed/once.txt": b"machine"}


def test_filter_rejects_overlapping_output_and_scan_skips_exports(cli):
    cli.write_input("a.jsonl", encode_texts(MIXED))
    assert "holds no scan" in cli.run_filter(status=2)
    cli.run_scan()
    for out in (cli.input, cli.root, cli.root / "scan/scores/x"):
        cli.run_filter(out=out, status=2)
    cli.run_filter(out=cli.input / "clean")
    cli.run_export("dolma", cli.input / "attributes")
    summary = cli.run_scan()
    assert (summary["rows"], summary["passed_over"]["written by tda"]) == (len(MIXED), 3)
    assert cli.run_scan(inputs=cli.input / "clean/kept")["files_read"] == 1


def test_filter_on_s3_keeps_keys_inside_output_directory(cli, s3):
    assert get_relative_path("/b/in", "s3://b/in/../../x//a.txt") == "%../%../x/%/a.txt"
    storage = get_storage(s3.uri, s3.endpoint)
    storage.write(f"{s3.uri}/in/x/a.jsonl", encode_texts(["human", "machine"]))
    cli.run_scan("--input-endpoint", s3.endpoint, inputs=f"{s3.uri}/in")
    for expected in ("1 written", "1 unchanged"):
        assert expected in cli.run_filter(
            "--input-endpoint", s3.endpoint, "--output-endpoint", s3.endpoint, out=f"{s3.uri}/out"
        )
    assert storage.read(f"{s3.uri}/out/removed/x/a.jsonl")[0] == encode_texts(["machine"])
