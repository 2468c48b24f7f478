"""Moving a scan to another detector with `--upgrade`."""

import shutil

import pytest

import tda
from tda.cli.commands.compact import compact
from tda.detectors.file import SUPERSEDED_HASHES, save_detector
from tda.pipeline.state.store import OutputDirectory, StateFile
from tda.workflows.scan import upgrade
from tda.workflows.scan.job import ScanJob
from tests.support import scan_harness
from tests.support.datasets.synthetic_scans import make_calibrated_detector
from tests.support.nightly_simulation import StorageMeter
from tests.support.pipeline_harness import encode_texts, make_texts, read_stored_table
from tests.support.scan_harness import SimulatedKill, invoke_command, simulate_kill

TEXTS = make_texts("machine", 6)


@pytest.fixture
def upgrade_options(cli, monkeypatch):
    """Scan with a superseded detector, which scores 49 instead of 50. Return the options that replace it."""
    old_detector = make_calibrated_detector()
    save_detector(old_detector, str(cli.root / "old"))
    monkeypatch.setitem(SUPERSEDED_HASHES, "default", (old_detector.weights_hash,))
    cli.write_input("a.jsonl", encode_texts(TEXTS))
    cli.write_input("b.jsonl", encode_texts(["machine b"]))
    with monkeypatch.context() as patched:
        patched.setitem(scan_harness._get_word_scores(), "machine", 49.0)
        cli.run_scan("--detector", cli.root / "old", "--fpr", "0.05")
    return "--upgrade", "--detector", "default"


def read_score_values(cli):
    return tda.read_scores(cli.root / "scan").to_table()["score"].to_pylist()


def test_notice_names_the_command_that_replaces_all_scores(cli, upgrade_options):
    cli.run_scan()
    assert " ".join(upgrade_options) in cli.console_output
    cli.write_input("c.jsonl", encode_texts(["machine c"]))
    summary = cli.run_scan(*upgrade_options)
    assert (summary["fpr"], summary["added"]["rows"], len(summary["shards_removed"])) == (0.05, 1, 2)
    assert read_score_values(cli) == read_stored_table(str(cli.root / "scan"))["score"].to_pylist() == [50] * 8
    assert not (cli.root / "scan/state/upgrade").exists()
    assert cli.run_scan(*upgrade_options)["shards_added"] == cli.run_scan()["shards_added"] == []
    assert "--upgrade" not in cli.console_output


@pytest.mark.extended
@pytest.mark.parametrize(("next_command", "write_counts"), [("upgrade", range(4, 99, 6)), ("scan", range(11, 99, 2))])
def test_kill_leaves_old_or_new_scores_with_their_detector(cli, upgrade_options, next_command, write_counts):
    scan_directory, observed = cli.root / "scan", []
    shutil.copytree(scan_directory, cli.root / "initial")
    for write_count in write_counts:
        with StorageMeter(kill_after_writes=write_count) as meter:
            cli.run_scan(*upgrade_options)
        observed.append(tuple(read_score_values(cli)))
        state_file = StateFile(OutputDirectory(str(scan_directory), "scores"))
        assert ScanJob.for_output(state_file).detector.weights_hash == state_file.state.settings["detector"]
        summary = cli.run_scan(*(upgrade_options if next_command == "upgrade" else ()))
        assert (summary["rows"], summary["added"]["rows"]) == (7, 0)
        scores = read_stored_table(str(scan_directory))["score"].to_pylist()
        assert scores == [50] * 7 or (next_command == "scan" and scores == [49] * 7)
        if not meter.is_killed:
            break
        shutil.rmtree(scan_directory)
        shutil.copytree(cli.root / "initial", scan_directory)
    assert list(dict.fromkeys(observed)) == [(49,) * 7, (50,) * 7]


def test_upgrade_drops_no_rows_without_prune(cli, upgrade_options):
    cli.run_scan("--upgrade", status=2)
    cli.run_scan(*upgrade_options, inputs=cli.input / "a.jsonl", status=2)
    assert "omit" in cli.console_output
    cli.write_input("b.jsonl", b'{"body": "no text"}\n')
    cli.run_scan(*upgrade_options, status=1)
    assert "The old scores remain" in cli.console_output
    (cli.input / "b.jsonl").unlink()
    cli.run_scan(*upgrade_options, status=2)
    assert "Pass --prune" in cli.console_output
    assert read_score_values(cli) == [49] * 7
    assert cli.run_scan(*upgrade_options, "--prune")["rows"] == 6
    assert read_score_values(cli) == [50] * 6


def kill_upgrade_after_switch(cli, monkeypatch, *options):
    """Interrupt an upgrade after the state has switched to the new detector, and before any commit."""
    with monkeypatch.context() as patched, pytest.raises(SimulatedKill):  # noqa: PT012
        patched.setattr("tda.workflows.scan.upgrade._delete_output", simulate_kill)
        cli.run_scan(*options)


def test_moved_file_reuses_no_score_of_the_old_detector(cli, upgrade_options, monkeypatch):
    kill_upgrade_after_switch(cli, monkeypatch, *upgrade_options, "--shard-rows", 3)
    (cli.input / "a.jsonl").rename(cli.input / "c.jsonl")
    assert cli.run_scan()["added"]["rows"] == 0
    assert read_score_values(cli) == [50] * 7


def test_scan_deletes_the_staged_output_of_an_interrupted_upgrade(cli, upgrade_options, monkeypatch):
    kill_upgrade_after_switch(cli, monkeypatch, *upgrade_options)
    cli.run_scan()
    assert not (cli.root / "scan/state/upgrade").exists()
    assert read_score_values(cli) == [50] * 7


def test_resumed_upgrade_drops_no_rows_appended_to_a_deleted_file(cli, upgrade_options, monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(SimulatedKill):  # noqa: PT012
        patched.setattr("tda.workflows.scan.upgrade._replace_state", simulate_kill)
        cli.run_scan(*upgrade_options)
    cli.write_input("b.jsonl", encode_texts(["machine b", "machine appended"]))
    cli.run_scan()
    (cli.input / "b.jsonl").unlink()
    cli.run_scan(*upgrade_options, status=2)
    assert len(read_score_values(cli)) == 8


def test_upgrade_continues_after_a_compaction_before_its_switch(cli, upgrade_options, monkeypatch):
    replace_state = upgrade._replace_state

    def compact_and_replace(*arguments):
        assert "2 before, 1 now" in invoke_command(compact, cli.root / "scan", status=0)
        replace_state(*arguments)

    monkeypatch.setattr(upgrade, "_replace_state", compact_and_replace)
    assert cli.run_scan(*upgrade_options)["added"]["rows"] == 0
    assert read_stored_table(str(cli.root / "scan"))["score"].to_pylist() == [50] * 7


def test_upgrade_skips_its_output_inside_the_input_directory(cli, upgrade_options):
    shutil.rmtree(cli.root / "old")
    assert cli.run_scan(*upgrade_options, inputs=cli.root)["rows"] == 7


def test_upgrade_keeps_the_sample_and_the_origin_of_a_copy(cli):
    save_detector(make_calibrated_detector(), str(cli.root / "old"))
    for name in ("a.jsonl", "b.jsonl"):
        cli.write_input(name, encode_texts(make_texts("machine", 40)))
        row_count = cli.run_scan("--detector", cli.root / "old", "--sample", "0.3")["rows"]
    assert cli.run_scan("--upgrade", "--detector", "default", "--sample", "0.3")["added"]["rows"] == 0
    (cli.input / "a.jsonl").unlink()
    assert cli.run_scan("--sample", "0.3")["rows"] == row_count / 2


def test_upgrade_keeps_the_reader_version(cli, monkeypatch):
    save_detector(make_calibrated_detector(), str(cli.root / "old"))
    cli.write_input("a.jsonl", encode_texts(TEXTS))
    cli.write_input("skipped.html", b"<p>machine page</p>")
    with monkeypatch.context() as patched:
        patched.setattr("tda.pipeline.options.READER_VERSION", 1)
        assert cli.run_scan("--detector", cli.root / "old")["rows"] == 6
    assert cli.run_scan("--upgrade", "--detector", "default")["rows"] == 6
