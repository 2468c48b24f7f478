"""Counting of added rows, and the exit status of `--fail-above`."""

from dataclasses import replace

import pytest

import tda
from tda.detectors.file import save_detector
from tda.pipeline.maintenance import rewrite_outdated_shards
from tda.pipeline.state.added_rows import count_added_rows
from tda.pipeline.state.recovery import commit_state
from tda.pipeline.state.store import OutputDirectory, StateFile
from tda.report.scan.page import ScanReport
from tests.support.pipeline_harness import encode_texts, make_texts
from tests.support.scan_harness import SimulatedKill, simulate_kill

LIMIT = ("--fail-above", "0.25")


def get_added_counts(summary):
    return tuple(summary["added"][name] for name in ("rows", "scored", "flagged"))


def test_alert_uses_only_added_rows_and_requires_exceeding_limit(cli):
    first = [*make_texts("human", 9), *make_texts("machine", 3), "short", ""]
    cli.write_input("a.jsonl", encode_texts(first))
    summary = cli.run_scan(*LIMIT)
    assert summary["added"] == {"rows": 14, "scored": 12, "flagged": 3, "share_flagged": 0.25}
    assert summary["alert"] == {"limit": 0.25, "share": 0.25, "raised": False}

    cli.write_input("a.jsonl", encode_texts([*first, "machine 2", "human"]))
    assert cli.run_scan(*LIMIT, status=3)["alert"] == {"limit": 0.25, "share": 0.5, "raised": True}
    assert "Alert: 50.00%" in cli.console_output
    assert cli.run_scan(*LIMIT)["alert"] == {"limit": 0.25, "share": None, "raised": False}
    assert cli.run_scan()["alert"] is None


@pytest.mark.parametrize("content", [b"{broken\n" * 3, encode_texts(["short"] * 3)], ids=["invalid", "too_short"])
def test_alert_is_raised_once_for_added_rows_without_scores(cli, content):
    cli.write_input("a.jsonl", encode_texts(make_texts("human", 4)))
    cli.run_scan(*LIMIT)
    cli.write_input("a.jsonl", encode_texts(make_texts("human", 4)) + content)
    summary = cli.run_scan(*LIMIT, status=3)
    assert (get_added_counts(summary), summary["alert"]) == ((3, 0, 0), {"limit": 0.25, "share": None, "raised": True})
    assert "Alert: none of the added rows has a score" in cli.console_output
    page = ScanReport(StateFile(OutputDirectory(str(cli.root / "scan"), "scores"))).render_html()
    assert b"None of the added rows has a score" in page
    assert not cli.run_scan(*LIMIT)["alert"]["raised"]


def test_unscored_rows_do_not_overwrite_pending_alert(cli, monkeypatch):
    cli.write_input("a.jsonl", encode_texts(["machine"]))
    with monkeypatch.context() as patched, pytest.raises(SimulatedKill):  # noqa: PT012
        patched.setattr("tda.cli.commands.report.report_scan", simulate_kill)
        cli.run_scan(*LIMIT)
    cli.write_input("b.jsonl", encode_texts(["short"]))
    assert cli.run_scan(*LIMIT, status=3)["alert"]["share"] == 1


def test_new_fpr_applies_to_added_rows_and_adds_no_rows(cli):
    cli.write_input("a.jsonl", encode_texts(make_texts("maybe", 6)))
    cli.run_scan(*LIMIT)
    cli.write_input("b.jsonl", encode_texts(["maybe", *make_texts("human", 4)]))
    summary = cli.run_scan(*LIMIT, "--fpr", "0.2")
    assert (summary["flagged"], get_added_counts(summary)) == (7, (5, 5, 1))


@pytest.mark.parametrize("digests_per_pass", [3, 1000])
def test_moved_and_compacted_rows_are_not_counted_as_added(cli, monkeypatch, digests_per_pass):
    monkeypatch.setattr("tda.pipeline.state.added_rows._MAX_DIGESTS_PER_PASS", digests_per_pass)
    cli.write_input("a.jsonl", encode_texts([*make_texts("human", 29), "machine old"]))
    cli.write_input("b.jsonl", encode_texts(["machine b"]))
    cli.run_scan()
    cli.write_input("a.jsonl", encode_texts(["machine old", "machine old", *make_texts("human", 12, 17), "human new"]))
    assert get_added_counts(cli.run_scan(*LIMIT, status=3)) == (2, 2, 1)


@pytest.mark.parametrize("function", [rewrite_outdated_shards, commit_state, count_added_rows])
def test_added_rows_include_rows_of_killed_run(cli, monkeypatch, function):
    cli.write_input("a.jsonl", encode_texts(make_texts("human", 10)))
    cli.run_scan()
    cli.write_input("a.jsonl", encode_texts(["machine 1", *make_texts("human", 10)]))
    cli.write_input("b.jsonl", encode_texts(["machine b"]))
    with monkeypatch.context() as patched, pytest.raises(SimulatedKill):  # noqa: PT012
        patched.setattr(f"tda.pipeline.run.{function.__name__}", simulate_kill)
        cli.run_scan()
    cli.write_input("a.jsonl", encode_texts(["human new", "machine 1", *make_texts("human", 10)]))
    assert get_added_counts(cli.run_scan(*LIMIT, status=3)) == (3, 3, 2)


def test_alert_survives_kill_during_report_and_is_raised_once(cli, monkeypatch):
    cli.write_input("a.jsonl", encode_texts(["machine"]))
    with monkeypatch.context() as patched, pytest.raises(SimulatedKill):  # noqa: PT012
        patched.setattr("tda.cli.commands.report.report_scan", simulate_kill)
        cli.run_scan(*LIMIT)
    assert cli.run_scan(*LIMIT, status=3)["alert"]["share"] == 1
    assert not cli.run_scan(*LIMIT)["alert"]["raised"]


def test_incomplete_run_raises_alert_and_counts_rows_once(cli):
    cli.write_input("a.jsonl", encode_texts(["machine"]))
    cli.write_input("b.jsonl.gz", b"not compressed")
    assert not cli.run_scan(*LIMIT, status=3)["complete"]
    assert "b.jsonl.gz" in cli.console_output
    assert get_added_counts(cli.run_scan(*LIMIT, status=1)) == (0, 0, 0)


def test_fail_above_rejects_uncalibrated_detector_and_invalid_limit(cli):
    cli.write_input("a.jsonl", encode_texts(["machine"]))
    save_detector(replace(tda.load_detector(), calibration=None), str(cli.root / "bare"))
    cli.run_scan(*LIMIT, "--detector", cli.root / "bare", status=2)
    assert "not calibrated" in cli.console_output
    for limit in ("5", "nan"):
        cli.run_scan("--fail-above", limit, status=2)
    assert not (cli.root / "scan").exists()
    assert get_added_counts(cli.run_scan("--detector", cli.root / "bare")) == (1, 1, None)
    assert "not calibrated" in cli.run_filter(status=2)
