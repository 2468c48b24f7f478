"""Process crashes and storage faults during a run."""

import copy
import math
import os
import signal
from contextlib import suppress

import pytest

from tda.errors import TdaError
from tda.io.storage import DiskFull
from tda.pipeline.state.store import StateFile
from tests.support.pipeline_harness import PipelineHarness, make_texts
from tests.support.s3.faulty_proxy import build_error_response
from tests.support.simulated_clock import SimulatedClock
from tests.support.stub_job import try_create_marker


@pytest.fixture
def faulty_harness(tmp_path, use_ray, faulty_s3, s3):
    return PipelineHarness(s3.uri, tmp_path / "logs", faulty_s3.endpoint, direct_endpoint=s3.endpoint, use_ray=use_ray)


@pytest.mark.parametrize(
    ("role", "fault", "placement"),
    [
        ("encoder", "kill the encoder once", "fused"),
        ("worker", "kill a worker once", "split"),
        ("device", "break the device once", "split"),
        ("reader", "kill the reader once", "fused"),
    ],
)
@pytest.mark.ray
def test_run_survives_killed_process(harness, role, fault, placement):
    files = {"a.jsonl": make_texts("a", 5), "b.jsonl": [*make_texts("b", 60), fault, *make_texts("c", 20)]}
    for name, content in files.items():
        harness.write_input(name, content)
    assert harness.run(resources={"placement": placement}).complete
    assert (harness.log_directory / f"{role} killed").exists()
    harness.assert_stored_rows(files)


@pytest.mark.ray
def test_repeatedly_failing_shard_is_reported_and_retried_next_run(harness):
    content = [*make_texts("a", 9), "poison", *make_texts("b", 20)]
    harness.write_input("a.jsonl", content)
    [failure] = harness.run().failures
    assert (failure.source, failure.rows) == (f"{harness.input}/a.jsonl", (8, 15))
    assert harness.read_table()["row"].to_pylist() == [*range(8), *range(16, 30)]
    assert harness.pop_crash_count() == 3

    harness.pop_scored_texts()
    (harness.log_directory / "faults disabled").touch()
    assert harness.run().complete
    assert harness.pop_scored_texts() == sorted(content[8:16])
    harness.assert_stored_rows({"a.jsonl": content})


def test_run_scores_no_row_twice_across_30_second_outage(faulty_harness, faulty_s3, monkeypatch):
    monkeypatch.setattr("tda.io.storage.s3.retries.time", clock := SimulatedClock())
    harness, texts = faulty_harness, make_texts("a", 8)
    harness.write_input("a.jsonl", texts)
    has_scored = (harness.log_directory / "scored").exists
    faulty_s3.intercept = lambda _: has_scored() and clock.seconds < 30 and build_error_response(503, "Unavailable")
    summary = harness.run()
    assert (summary.complete, summary.work.retries, clock.seconds >= 30) == (True, 0, True)
    assert harness.pop_scored_texts() == texts
    harness.assert_stored_rows({"a.jsonl": texts})


def test_run_survives_transient_storage_faults(faulty_harness, faulty_s3):
    harness, content = faulty_harness, make_texts("a", 60)
    harness.write_input("a.jsonl", content)
    shard = {"method": "PUT", "key": "/scores/"}
    faults = [
        faulty_s3.throttle_requests(2, **shard),
        faulty_s3.deny_requests(1, after=1, **shard),
        faulty_s3.stall_requests(1, seconds=1, after=1, **shard),
        faulty_s3.reset_connections(1, after=1, **shard),
        faulty_s3.drop_response(1, method="PUT", key="/state/"),
        faulty_s3.truncate_response(1, method="GET", key="a.jsonl", after=1),
    ]
    assert harness.run().complete
    assert all(fault.hits == fault.count for fault in faults)
    harness.assert_stored_rows({"a.jsonl": content})


def test_run_stops_after_consecutive_shard_write_failures(faulty_harness, faulty_s3):
    harness, content = faulty_harness, make_texts("a", 400)
    harness.write_input("a.jsonl", content)
    faulty_s3.deny_requests(math.inf, method="PUT", key="/scores/", after=2)
    assert "8 consecutive shards" in harness.run().failures[-1].message
    assert len(set(harness.pop_scored_texts())) < 150
    assert len(harness.read_table()) == 16

    faulty_s3.clear_faults()
    assert harness.run(resources={"shard_rows": 200}).work.rows_scored == 384
    harness.assert_stored_rows({"a.jsonl": content})


def test_full_storage_raises_disk_full_and_run_resumes(faulty_harness, faulty_s3):
    harness, content = faulty_harness, make_texts("a", 40)
    harness.write_input("a.jsonl", content)
    faulty_s3.report_storage_full(math.inf, method="PUT", after=4)
    with pytest.raises(DiskFull, match="the disk is full"):
        harness.run()
    faulty_s3.clear_faults()
    assert harness.run().work.rows_scored == 24
    harness.assert_stored_rows({"a.jsonl": content})


def test_unwritable_bucket_fails_before_model_loads(faulty_harness, faulty_s3):
    faulty_harness.write_input("a.jsonl", ["a"])
    faulty_s3.deny_requests(math.inf, method="PUT")
    with pytest.raises(TdaError, match="cannot write"):
        faulty_harness.run()
    assert faulty_harness.pop_load_count() == 0


@pytest.mark.parametrize("change", ["append", "rewrite"])
def test_stopped_run_keeps_finished_shards(faulty_harness, faulty_s3, change):
    harness, content = faulty_harness, make_texts("a" if change == "append" else "new", 200)
    harness.write_input("a.jsonl", make_texts("a", 8))
    harness.run()
    harness.write_input("a.jsonl", content)
    faulty_s3.report_storage_full(math.inf, method="PUT", key="/scores/", after=5)
    with suppress(DiskFull):
        assert not harness.run().complete
    faulty_s3.clear_faults()
    assert harness.run(resources={"shard_rows": 200}).work.rows_scored == 200 - 40 - 8 * (change == "append")
    harness.assert_stored_rows({"a.jsonl": content})


@pytest.mark.ray
def test_stopped_run_waits_for_running_shards_and_records_them(faulty_harness, faulty_s3):
    harness = faulty_harness
    harness.write_input("a.jsonl", [*make_texts("blocked", 8), *make_texts("a", 8)])
    full = faulty_s3.report_storage_full(1, method="PUT", key="/scores/")
    summary = harness.run(
        on_progress=lambda progress: progress.stage == "stopping" and (harness.log_directory / "resume").touch()
    )

    assert (full.hits, summary.complete, summary.total.rows) == (1, False, 8)
    harness.assert_stored_rows({"a.jsonl": make_texts("blocked", 8)})


@pytest.mark.parametrize("finished", [0, 3])
def test_rewritten_file_that_stopped_run_does_not_stop_next_run(harness, finished):
    harness.write_input("a.jsonl", ["old"])
    harness.run()
    harness.write_input("a.jsonl", [*make_texts("fine", finished), *["error"] * 20, "last"])
    with suppress(TdaError):
        harness.run(resources={"shard_rows": 1})
    assert "last" not in harness.pop_scored_texts()
    assert len(harness.run(resources={"shard_rows": 1}).failures) == 20
    assert harness.read_table()["row"].to_pylist() == [*range(finished), finished + 20]


def test_previously_failed_shards_do_not_block_new_rows(harness):
    harness.write_input("a.jsonl", ["error", "fine"] * 9)
    assert len(harness.run(resources={"shard_rows": 1}).failures) == 9
    harness.write_input("b.jsonl", ["new"])
    assert len(harness.run(resources={"shard_rows": 1}).failures) == 9
    assert "new" in harness.pop_scored_texts()


@pytest.mark.ray
def test_file_that_crashes_readers_is_isolated(harness):
    files = {f"{name}.jsonl": [name] for name in "abde"}
    for name, content in (files | {"c.jsonl": ["reader poison"]}).items():
        harness.write_input(name, content)
    assert [failure.source for failure in harness.run().failures] == [f"{harness.input}/c.jsonl"]
    harness.assert_stored_rows(files)


@pytest.mark.ray
def test_idle_reader_crash_consumes_no_file_attempts(harness, monkeypatch):
    monkeypatch.setattr("tda.pipeline.executor.reader_pool._MAX_GROUP_BYTES", 1)
    monkeypatch.setattr("tda.pipeline.executor.resources._CPU_ENCODERS_PER_READER", 1 / 3)
    files = {"a.jsonl": ["log the reader pid"], "b.jsonl": ["log the reader pid"]}
    files["c.jsonl"] = ["log the reader pid", "pause the reader"]
    for name, content in files.items():
        harness.write_input(name, content)

    def kill_readers(_):
        if (
            len(harness.list_shards()) == 2
            and (harness.log_directory / "paused").exists()
            and try_create_marker(harness.log_directory, "node lost")
        ):
            for reader in (harness.log_directory / "readers").read_text().split():
                os.kill(int(reader), signal.SIGKILL)

    assert harness.run(on_progress=kill_readers).complete
    harness.assert_stored_rows(files)


@pytest.mark.ray
def test_stalled_encoder_is_replaced(harness, monkeypatch):
    def expire_timeout_once(_):
        hung = (harness.log_directory / "paused").exists() and try_create_marker(
            harness.log_directory, "timeout expired"
        )
        monkeypatch.setattr("tda.pipeline.executor.encoder_pool._STALL_TIMEOUT_SECONDS", 0 if hung else math.inf)

    harness.write_input("a.jsonl", ["pause"])
    assert (harness.run(on_progress=expire_timeout_once).work.retries, harness.pop_load_count()) == (1, 2)
    harness.assert_stored_rows({"a.jsonl": ["pause"]})


def test_state_save_recovers_from_lost_response(harness):
    file = StateFile(harness.output)
    file.state.run_id = "ours"
    file.save_state()
    copy.deepcopy(file).save_state()
    file.state.postprocess_settings = {"fpr": 1}
    file.save_state()
    assert StateFile(harness.output).state.postprocess_settings == {"fpr": 1}


def test_damaged_shard_is_reported_and_rescored(harness):
    harness.write_input("a.jsonl", make_texts("a", 16))
    harness.run()
    harness.storage.write(harness.output.get_shard_uri(min(harness.list_shards())), b"not Parquet")
    assert "damaged" in harness.run(job={"limit": 3}).failures[0].message
    assert harness.run(job={"limit": 3}).work.rows_scored == 8
    harness.assert_stored_rows({"a.jsonl": make_texts("a", 16)})
