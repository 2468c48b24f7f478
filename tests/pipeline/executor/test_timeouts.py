"""Readers and model loads that hang are retried, then reported. A run stops cleanly on SIGTERM."""

import signal
import subprocess
import sys
import time

import click
import pytest
from click.testing import CliRunner

from tda.cli.command import Command
from tda.pipeline.sharding import hash_row
from tests.support.pipeline_harness import make_texts
from tests.support.ray_cluster import REPOSITORY
from tests.support.stub_job import wait_until

BLOCKED_FILTER_COMMAND = [sys.executable, "-m", "tests.support.flaky_filter"]


@pytest.fixture(autouse=True)
def poll_often(monkeypatch):
    monkeypatch.setattr("tda.pipeline.executor.dispatcher.POLL_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr("tda.pipeline.executor.in_process._CLOSE_TIMEOUT_SECONDS", 0)


def test_stalled_reader_is_retried_and_its_file_is_named(harness, monkeypatch):
    monkeypatch.setattr("tda.pipeline.executor.reader_pool._STALL_TIMEOUT_SECONDS", 1)
    files = {"a.jsonl": ["a"], "c.jsonl": ["c"]}
    for name, content in (files | {"b.jsonl": ["block the reader"]}).items():
        harness.write_input(name, content)
    [failure] = harness.run().failures
    (harness.log_directory / "resume").touch()
    assert (failure.source, failure.message) == (
        f"{harness.input}/b.jsonl",
        "its reader stopped (it read no row in 1 seconds)",
    )
    harness.assert_stored_rows(files)


def test_reader_that_skips_stored_rows_does_not_time_out(harness, monkeypatch):
    harness.write_input("a.jsonl", make_texts("a", 60))
    harness.run()
    harness.write_input("a.jsonl", make_texts("a", 61))
    monkeypatch.setattr("tda.pipeline.executor.reader_pool._STALL_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr("tda.pipeline.sharding.hash_row", lambda *row: time.sleep(0.04) or hash_row(*row))
    assert harness.run().complete


def test_hung_model_load_is_retried_and_reported(harness, monkeypatch):
    monkeypatch.setattr("tda.pipeline.executor.encoder_pool._LOAD_TIMEOUT_SECONDS", 0)
    harness.write_input("a.jsonl", ["a"])
    summary = harness.run(job={"variant": "blocked load"}, resources={"wait_seconds": 1})
    (harness.log_directory / "resume").touch()
    assert "did not load within 1 seconds" in summary.failures[-1].message
    assert harness.pop_load_count() == 3


def interrupt_filter(cli, interrupt, *options):
    """Call `interrupt` on a filter whose workers are blocked. Return its exit status and its lines except progress."""
    command = [*BLOCKED_FILTER_COMMAND, "filter", cli.root / "scan", "--out", cli.out, *options]
    with subprocess.Popen(command, cwd=REPOSITORY, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: process.poll() is not None or any(cli.root.glob("blocked worker *")))
        interrupt(process)
        (cli.root / "resume").touch()
        messages = [line for line in process.stderr.read().splitlines() if not line[:2].isdecimal()]
    return process.returncode, messages


@pytest.mark.parametrize("options", [[], pytest.param(["--address", "local", "--cpus", "1"], marks=pytest.mark.ray)])
def test_sigterm_prints_one_line_and_keeps_finished_files(cli, options):
    cli.write_input("a.txt", b"human")
    cli.run_scan()
    cli.run_filter()
    cli.write_input("b.txt", b"human")
    cli.run_scan()
    outcome = interrupt_filter(cli, lambda process: process.send_signal(signal.SIGTERM), *options)
    assert outcome == (143, ["Stopped by SIGTERM. Run the same command to continue."])
    assert "1 written, 1 unchanged" in cli.run_filter()


@pytest.mark.parametrize(("signal_number", "expected_status"), [(signal.SIGTERM, 143), (signal.SIGINT, 1)])
def test_exit_status_identifies_signal_when_library_replaces_exception(signal_number, expected_status):
    @click.command(cls=Command)
    def run_blocking_call():
        try:
            signal.raise_signal(signal_number)
        except KeyboardInterrupt:  # as in `ray.wait`
            raise KeyboardInterrupt from None
        except BaseException as error:
            raise SystemError from error

    original_handlers = {
        signal.SIGTERM: signal.signal(signal.SIGTERM, signal.SIG_DFL),
        signal.SIGINT: signal.signal(signal.SIGINT, signal.default_int_handler),
    }
    try:
        assert CliRunner().invoke(run_blocking_call, catch_exceptions=False).exit_code == expected_status
    finally:
        for number, handler in original_handlers.items():
            signal.signal(number, handler)


@pytest.mark.ray
def test_superseded_filter_prints_one_line(cli):
    for name in "abc":
        cli.write_input(f"{name}.txt", b"human")
    cli.run_scan()
    status, [message] = interrupt_filter(cli, lambda _: cli.run_filter(), "--address", "local", "--cpus", "2")
    assert (status, "another run" in message) == (1, True)
