"""Compaction, rewrites on Ray, added columns, and the cost of a night."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest

import tda
from tda.errors import UsageError
from tda.io.rows import ReadSettings
from tda.io.storage.local import LocalStorage
from tda.pipeline import compaction, run
from tda.pipeline.compaction import compact_output
from tda.pipeline.options import ResourceSettings
from tda.pipeline.state.staging import StagingWriter
from tda.pipeline.state.store import StateFile
from tda.pipeline.state.writer import ShardWriter
from tests.support.killed_writer import KilledWriterJob
from tests.support.nightly_simulation import NightlySimulation, StorageMeter
from tests.support.pipeline_harness import make_texts
from tests.support.scan_harness import SimulatedKill, simulate_kill
from tests.support.stub_job import StubJob, try_create_marker, wait_for_file

FILES = {"a.jsonl": make_texts("a", 20), "b.jsonl": make_texts("b", 19)}


def scan_files(harness, files=FILES):
    for name, texts in files.items():
        harness.write_input(name, texts)
    return harness.run()


def compact(harness, target_rows=20, on_progress=lambda _: None):
    job, resources = StubJob(str(harness.log_directory)), ResourceSettings(address=harness.address)
    return compact_output(job, StateFile(harness.output), target_rows, resources, on_progress)


def count_snapshot_rows(harness):
    return tda.read_scores(harness.output.uri, harness.endpoint).count_rows()


def test_compaction_merges_small_shards_and_next_summary_lists_them(any_harness):
    harness = any_harness
    first = scan_files(harness)
    result = compact(harness)
    assert (result.old_shard_count, result.new_shard_count, len(harness.list_shards())) == (5, 3, 3)
    harness.assert_stored_rows(FILES)
    assert StateFile(harness.output).is_last_run_complete()
    assert compact(harness).new_shard_count == 3

    summary = harness.run()
    loaded = set(first.shards_added).difference(summary.shards_removed).union(summary.shards_added)
    assert loaded == {f"scores/{name}" for name in harness.list_shards()}
    assert (summary.files_read, summary.job_fields["added_rows"], summary.sources) == (0, 0, {})


def test_compaction_survives_kill_at_every_write(tmp_path, harness):
    for write_count in range(100):
        harness = type(harness)(tmp_path / str(write_count), harness.log_directory)
        scan_files(harness)
        with StorageMeter(kill_after_writes=write_count) as meter:
            compact(harness)
        assert count_snapshot_rows(harness) == 39
        harness.pop_load_count()
        (harness.run if write_count % 2 else lambda harness=harness: compact(harness))()
        harness.assert_stored_rows(FILES)
        assert (harness.pop_load_count(), harness.run().job_fields["added_rows"]) == (0, 0)
        if not meter.is_killed:
            break
    assert 5 < write_count < 99


def list_staged_shards(harness):
    return list(harness.storage.list_files(f"{harness.output.uri}/state/merged"))


def test_running_scan_commits_the_shards_of_a_compaction(any_harness):
    harness = any_harness
    first = scan_files(harness)
    harness.write_input("c.jsonl", ["pause"])
    with ThreadPoolExecutor() as pool:
        running = pool.submit(harness.run)
        wait_for_file(harness.log_directory / "paused")
        try:
            assert [compact(harness, target_rows).staged_shard_count for target_rows in (100, 20)] == [1, 1]
            assert count_snapshot_rows(harness) == 39
            harness.assert_stored_rows(FILES)
        finally:
            (harness.log_directory / "resume").touch()
    summary = running.result()
    assert (summary.complete, summary.shards_removed, summary.job_fields["added_rows"]) == (True, first.shards_added, 1)
    assert (len(harness.list_shards()), count_snapshot_rows(harness), list_staged_shards(harness)) == (2, 40, [])
    harness.assert_stored_rows(FILES | {"c.jsonl": ["pause"]})


CHANGED_FILES = {"a.jsonl": [*FILES["a.jsonl"][:-1], "edited"], "c.jsonl": FILES["b.jsonl"]}


def change_inputs(harness):
    """Edit one file of `FILES` and rename the other."""
    harness.delete_input("b.jsonl")
    for name, texts in CHANGED_FILES.items():
        harness.write_input(name, texts)


@pytest.mark.parametrize("limit", [1000, 3], ids=["same verdicts", "new verdicts"])
def test_compaction_commits_only_rows_that_a_finished_scan_left_unchanged(harness, monkeypatch, limit):
    scan_files(harness)
    change_inputs(harness)
    store_shard = StagingWriter.store_shard

    def scan_and_store(*arguments):
        assert harness.run(job={"limit": limit}).complete
        store_shard(*arguments)

    monkeypatch.setattr(StagingWriter, "store_shard", scan_and_store)
    assert not compact(harness, 100).failures
    harness.assert_stored_rows(CHANGED_FILES)
    assert sum(harness.read_table()["flagged"].to_pylist()) == (19 if limit == 3 else 0)
    assert (harness.run(job={"limit": limit}).job_fields["added_rows"], list_staged_shards(harness)) == (0, [])


@pytest.mark.extended
@pytest.mark.parametrize("interrupted_command", ["compaction", "scan"])
def test_compaction_and_scan_overlap_before_every_write(tmp_path, harness, interrupted_command):
    """Suspend one command before a write, and run the other one to its end."""
    for write_count in count():
        harness = type(harness)(tmp_path / str(write_count), harness.log_directory)
        scan_files(harness)
        change_inputs(harness)
        harness.pop_scored_texts()
        results = []

        def run_scan(harness=harness, results=results):
            results.append(summary := harness.run())
            assert (summary.job_fields["added_rows"], count_snapshot_rows(harness)) == (1, 39)

        def run_compaction(harness=harness, results=results):
            results.append(compact(harness, 100))
            assert count_snapshot_rows(harness) == 39

        outer, inner = (run_scan, run_compaction) if interrupted_command == "scan" else (run_compaction, run_scan)
        with StorageMeter(before_write=(write_count, inner)):
            outer()
        if len(results) == 1:
            break
        assert [result.failures for result in results] == [[], []]
        snapshot = (
            tda.read_scores(harness.output.uri).to_table().sort_by([("source", "ascending"), ("row", "ascending")])
        )
        assert harness.run().job_fields["added_rows"] == 0
        harness.assert_stored_rows(CHANGED_FILES)
        assert (snapshot, harness.pop_scored_texts()) == (harness.read_table(), ["edited"])
    assert write_count > 8


@pytest.mark.parametrize(
    "kill_target", ["run.commit_state", "state.recovery.retire_shards", "run.delete_staged_shards"]
)
def test_scan_survives_kill_while_it_commits_merged_shards(harness, monkeypatch, kill_target):
    scan_files(harness)
    with monkeypatch.context() as patched, pytest.raises(SimulatedKill):  # noqa: PT012
        patched.setattr(compaction, "_commit_merges", simulate_kill)
        compact(harness, 100)
    harness.delete_input("b.jsonl")
    with monkeypatch.context() as patched, pytest.raises(SimulatedKill):  # noqa: PT012
        patched.setattr(f"tda.pipeline.{kill_target}", simulate_kill)
        harness.run(prune=True)
    assert count_snapshot_rows(harness) in (39, 20)
    assert harness.run(prune=kill_target == "run.commit_state").complete
    harness.assert_stored_rows({"a.jsonl": FILES["a.jsonl"]})
    assert (len(harness.list_shards()), list_staged_shards(harness)) == (1, [])


def test_suspended_compaction_deletes_no_shard_of_a_later_scan(harness, monkeypatch):
    for name in "ab":
        scan_files(harness, {f"{name}.jsonl": [name]})
    delete_files = LocalStorage.delete_files

    def prune_and_delete(storage, uris):
        uris = list(uris)
        if any("/out/scores/" in uri for uri in uris) and try_create_marker(harness.log_directory, "pruned"):
            harness.delete_input("b.jsonl")
            assert harness.run(prune=True).pruned
        delete_files(storage, uris)

    monkeypatch.setattr(LocalStorage, "delete_files", prune_and_delete)
    compact(harness)
    harness.assert_stored_rows({"a.jsonl": ["a"]})


def test_compaction_keeps_rows_of_a_scan_that_just_finished_reported(harness, monkeypatch):
    scan_files(harness)
    answers = iter([False, False])  # the summary appears after the compaction's second load of the state
    with monkeypatch.context() as patched:
        patched.setattr(StateFile, "has_last_summary", lambda _: next(answers, True))
        assert compact(harness).new_shard_count == 3
    assert harness.run().job_fields["added_rows"] == 0


def test_concurrent_compactions_leave_each_row_once(harness, monkeypatch):
    scan_files(harness)
    store_shard = StagingWriter.store_shard

    def stage_other_merges_and_store(*arguments):
        if try_create_marker(harness.log_directory, "staged"):
            with monkeypatch.context() as patched:
                patched.setattr(compaction, "_commit_merges", lambda *_: [])
                assert compact(harness).staged_shard_count == 2
        store_shard(*arguments)

    monkeypatch.setattr(StagingWriter, "store_shard", stage_other_merges_and_store)
    compact(harness, 100)
    harness.assert_stored_rows(FILES)


def test_scan_ignores_damaged_staged_shard(harness):
    scan_files(harness)
    harness.storage.write(f"{harness.output.uri}/state/merged/scores/{'0' * 32}.parquet", b"not Parquet")
    assert (harness.run().complete, list_staged_shards(harness)) == (True, [])


def test_scan_continues_after_compaction_during_its_listing(harness, monkeypatch):
    scan_files(harness)
    plan_run = run.plan_run

    def compact_and_plan(*arguments):
        if try_create_marker(harness.log_directory, "compacted"):
            compact(harness)
        return plan_run(*arguments)

    monkeypatch.setattr(run, "plan_run", compact_and_plan)
    assert scan_files(harness, {"c.jsonl": ["c"]}).work.rows_scored == 1
    harness.assert_stored_rows(FILES | {"c.jsonl": ["c"]})


def test_compaction_reports_damaged_shard(harness):
    scan_files(harness)
    Path(harness.output.get_shard_uri(min(harness.list_shards()))).write_bytes(b"not Parquet")
    assert compact(harness, 100).failures
    assert harness.run().complete
    harness.assert_stored_rows(FILES)


def test_compaction_rejects_shard_of_another_output(tmp_path, harness):
    scan_files(harness)
    other = type(harness)(tmp_path / "other", harness.log_directory)
    other.write_input("c.jsonl", ["c"])
    other.run(job={"variant": "other"})
    [name] = other.list_shards()
    harness.storage.copy_file(other.output.get_shard_uri(name), harness.output.get_shard_uri(name))
    expected = harness.list_shards()
    with pytest.raises(UsageError, match="belongs to another output"):
        compact(harness)
    assert harness.list_shards() == expected


def test_compaction_rewrites_merged_shard_only_to_add_half_its_rows(harness):
    scan_files(harness)
    compact(harness, 1000)
    [merged] = harness.list_shards()
    scan_files(harness, {"c.jsonl": make_texts("c", 19)})
    assert compact(harness, 1000).new_shard_count == 2
    assert merged in harness.list_shards()
    scan_files(harness, {"d.jsonl": ["d"]})
    assert compact(harness, 1000).new_shard_count == 1


@pytest.mark.ray
def test_large_rewrites_run_in_ray_workers(harness, monkeypatch):
    harness.address = None
    scan_files(harness)
    harness.address = "local"
    monkeypatch.setattr("tda.pipeline.maintenance._MAX_IN_PROCESS_SHARDS", 2)
    monkeypatch.setattr(ShardWriter, "write", simulate_kill)  # only in the driver
    assert compact(harness).new_shard_count == 3
    assert harness.run(job={"limit": 3}).job_fields["flagged"] == 19
    harness.assert_stored_rows(FILES)


@pytest.mark.ray
def test_encoder_killed_after_its_write_repeats_no_row(harness, monkeypatch):
    monkeypatch.setattr("tests.support.pipeline_harness.StubJob", KilledWriterJob)
    summary = scan_files(harness, {"a.jsonl": FILES["a.jsonl"][:5]})
    assert (summary.complete, summary.work.retries, len(harness.list_shards())) == (True, 1, 1)
    harness.assert_stored_rows({"a.jsonl": FILES["a.jsonl"][:5]})


def encode_rows(name, row_count):
    rows = ({"text": f"{name} {index}", "url": f"url {index}", "length": name} for index in range(row_count))
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


@pytest.mark.parametrize("kill_target", [None, "rewrite_outdated_shards", "commit_state"])
def test_kept_columns_are_inherited_and_added_without_scoring(harness, monkeypatch, kill_target):
    for name in ("expired", "kept", "moved"):
        harness.write_input(f"{name}.jsonl", encode_rows(name, 10))
    harness.run(read=ReadSettings(keep=("url",)))
    assert harness.run().files_read == 0
    with pytest.raises(UsageError, match='no column "absent"'):
        harness.run(read=ReadSettings(keep=("absent",)))

    harness.delete_input("expired.jsonl")
    Path(harness.input, "moved.jsonl").rename(Path(harness.input, "renamed.jsonl"))
    harness.write_input("kept.jsonl", encode_rows("kept", 11))
    harness.pop_scored_texts()
    if kill_target:
        with monkeypatch.context() as patched, pytest.raises(SimulatedKill):  # noqa: PT012
            patched.setattr(run, kill_target, simulate_kill)
            harness.run(read=ReadSettings(keep=("length",)))
        assert tda.read_scores(harness.output.uri).to_table().column_names[-1] == "url"
    summary = harness.run(read=ReadSettings(keep=() if kill_target else ("length",)))

    table = harness.read_table()
    assert table.column_names[-2:] == ["url", "input_length"]
    assert table["input_length"].to_pylist() == [None] * 10 + ["kept"] * 11 + ["moved"] * 10
    assert (table["url"].null_count, harness.pop_scored_texts(), summary.job_fields["added_rows"]) == (
        0,
        ["kept 10"],
        1,
    )
    assert harness.run().files_read == 0


@pytest.mark.extended
def test_simulated_nights_end_with_expected_rows(tmp_path, use_ray):
    simulation = NightlySimulation(tmp_path, rows_per_file=12, shard_rows=8)
    simulation.run_nights(23, kill_nights=range(2, 23, 3))
    assert simulation.kill_count == 7
