"""Incremental runs of the same command on inputs that change between runs."""

import gzip
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tda.errors import TdaError, UsageError
from tda.io.rows import ReadSettings
from tda.pipeline.state.recovery import commit_state
from tda.pipeline.state.store import StateFile
from tests.support.pipeline_harness import encode_texts, make_texts
from tests.support.scan_harness import SimulatedKill, simulate_kill
from tests.support.stub_job import wait_for_file, wait_until


def run_initial_scan(harness, files):
    for name, content in files.items():
        harness.write_input(name, content)
    harness.run()
    harness.pop_scored_texts(), harness.pop_load_count()
    return harness.list_shards()


def get_shard_names(paths):
    return {path.removeprefix("scores/") for path in paths}


def test_append_adds_shards_with_only_new_rows(any_harness):
    harness = any_harness
    before = run_initial_scan(harness, {"a.jsonl": make_texts("a", 20), "b.jsonl": make_texts("b", 3)})
    harness.write_input("a.jsonl", make_texts("a", 25))
    harness.write_input("c.jsonl", make_texts("c", 2))
    summary = harness.run()

    harness.assert_stored_rows(
        {"a.jsonl": make_texts("a", 25), "b.jsonl": make_texts("b", 3), "c.jsonl": make_texts("c", 2)}
    )
    assert harness.pop_scored_texts() == sorted(make_texts("a", 5, 20) + make_texts("c", 2))
    assert (summary.files_read, summary.files_unchanged, summary.shards_removed) == (2, 1, [])
    assert [len(harness.output.read_shard(name)) for name in get_shard_names(summary.shards_added)] == [7]
    assert before < harness.list_shards()


def test_unchanged_input_skips_ray_and_touched_file_skips_model(harness, monkeypatch):
    run_initial_scan(harness, {"a.jsonl": make_texts("a", 20)})
    Path(harness.input, "a.jsonl").touch()
    assert harness.run().files_read == 1
    monkeypatch.setattr("tda.pipeline.run.open_executor", simulate_kill)
    summary = harness.run()
    assert (summary.files_read, summary.total.rows, summary.shards_added, harness.pop_load_count()) == (0, 20, [], 0)


def test_rewrite_with_same_size_and_mtime_rescores_changed_row(harness):
    content = make_texts("a", 20)
    run_initial_scan(harness, {"a.jsonl": content})
    path = Path(harness.input, "a.jsonl")
    status = path.stat()
    content[10] = "b 10"
    path.write_bytes(encode_texts(content))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    summary = harness.run()

    assert harness.pop_scored_texts() == ["b 10"]
    assert (summary.work.rows_scored, summary.work.rows_copied) == (1, 7)
    harness.assert_stored_rows({"a.jsonl": content})


def test_moved_rows_are_not_rescored(harness):
    run_initial_scan(harness, {"a.jsonl": make_texts("a", 30)})
    content = ["new", *make_texts("a", 12), *make_texts("a", 10, 15)]
    harness.write_input("a.jsonl", content)
    harness.run()
    assert harness.pop_scored_texts() == ["new"]
    harness.assert_stored_rows({"a.jsonl": content})


def test_partial_last_line_is_scored_when_complete(harness):
    run_initial_scan(harness, {"a.jsonl": encode_texts(make_texts("a", 5))[:-6]})
    assert harness.read_table()["status"].to_pylist() == ["ok"] * 4 + ["invalid"]
    harness.write_input("a.jsonl", make_texts("a", 6))
    harness.run()
    assert harness.pop_scored_texts() == ["a 4", "a 5"]
    harness.assert_stored_rows({"a.jsonl": make_texts("a", 6)})


def test_changed_file_keeps_other_rows_of_shared_shard(any_harness):
    harness = any_harness
    files = {f"{name}.jsonl": make_texts(name, 2) for name in "abc"}
    before = run_initial_scan(harness, files)
    harness.delete_input("a.jsonl")
    files["b.jsonl"] = ["changed"]
    harness.write_input("b.jsonl", files["b.jsonl"])
    summary = harness.run()

    harness.assert_stored_rows(files)
    assert harness.pop_scored_texts() == ["changed"]
    assert (get_shard_names(summary.shards_removed), get_shard_names(summary.shards_added)) == (
        before,
        harness.list_shards(),
    )


def test_corrupt_file_is_reported_and_keeps_stored_rows(harness):
    complete_file = gzip.compress(encode_texts(make_texts("other", 3000)))
    run_initial_scan(
        harness, {"a.jsonl.gz": gzip.compress(encode_texts(make_texts("a", 10))), "b.jsonl": make_texts("b", 2)}
    )
    harness.write_input("a.jsonl.gz", complete_file[:-400])
    harness.write_input("b.jsonl", b'{"body": "renamed"}\n')
    harness.write_input("c.jsonl", make_texts("c", 2))
    for scores_anything in (True, False):
        summary = harness.run(resources={"shard_rows": 1000})
        assert bool(harness.pop_scored_texts()) == scores_anything
        assert [Path(failure.source).name for failure in summary.failures] == ["a.jsonl.gz", "b.jsonl"]
        harness.assert_stored_rows(
            {"a.jsonl.gz": make_texts("a", 10), "b.jsonl": make_texts("b", 2), "c.jsonl": make_texts("c", 2)}
        )

    harness.write_input("a.jsonl.gz", complete_file)
    assert harness.run("*.gz", resources={"shard_rows": 1000}).complete
    harness.assert_stored_rows(
        {"a.jsonl.gz": make_texts("other", 3000), "b.jsonl": make_texts("b", 2), "c.jsonl": make_texts("c", 2)}
    )


def test_rows_before_gzip_truncation_are_stored_and_scored_once(harness):
    content = make_texts("a", 40_000)
    complete_file = gzip.compress(encode_texts(content))
    harness.write_input("a.jsonl.gz", complete_file[:-400])
    assert not harness.run(resources={"shard_rows": 8000}).complete
    assert 0 < len(harness.read_table()) < len(content)
    harness.write_input("a.jsonl.gz", complete_file)
    assert harness.run(resources={"shard_rows": 8000}).complete
    assert harness.pop_scored_texts() == sorted(content)
    harness.assert_stored_rows({"a.jsonl.gz": content})


def test_file_overwritten_during_read_ends_with_new_rows(any_harness):
    harness = any_harness
    padding = "x" * 100_000
    harness.write_input("a.jsonl", ["pause the reader", *make_texts(f"old {padding}", 400)])
    with ThreadPoolExecutor() as pool:
        running = pool.submit(harness.run)
        wait_for_file(harness.log_directory / "paused")
        if harness.endpoint:
            harness.write_input("a.jsonl", ["new"])
        else:
            Path(harness.input, "a.jsonl").write_bytes(encode_texts(["new"]))  # in place, under the open file
        (harness.log_directory / "resume").touch()
    assert running.result().complete
    assert harness.run().complete
    harness.assert_stored_rows({"a.jsonl": ["new"]})


def test_prune_drops_only_sources_matching_inputs(harness):
    files = {"2025/a.jsonl": ["a"], "2026/b.jsonl": ["b"], "2026/c.jsonl": ["c"], "2026/d.skip.jsonl": ["d"]}
    run_initial_scan(harness, files)
    for name in ("2025/a.jsonl", "2026/b.jsonl", "2026/d.skip.jsonl"):
        harness.delete_input(name)
    with pytest.raises(UsageError):
        harness.run("2025", prune=True)
    Path(harness.input, "2026", "link.jsonl").symlink_to("nowhere")
    assert not harness.run("2026", prune=True).complete
    harness.assert_stored_rows(files)

    Path(harness.input, "2026", "link.jsonl").unlink()
    assert harness.run("2026", prune=True, exclude=("*.skip.jsonl",)).pruned == [f"{harness.input}/2026/b.jsonl"]
    del files["2026/b.jsonl"]
    harness.assert_stored_rows(files)


def test_postprocess_change_loads_no_model_and_survives_kill(harness, monkeypatch):
    before = run_initial_scan(harness, {"a.jsonl": make_texts("a", 20)})
    summary = harness.run(job={"limit": 3})
    assert harness.read_table()["flagged"].to_pylist() == [False] * 10 + [True] * 10
    assert (summary.job_fields["flagged"], get_shard_names(summary.shards_removed)) == (10, before)
    assert get_shard_names(summary.shards_added) == harness.list_shards()

    with monkeypatch.context() as patched, pytest.raises(SimulatedKill):  # noqa: PT012
        patched.setattr("tda.pipeline.run.commit_state", simulate_kill)
        harness.run(job={"limit": 0})
    harness.run(job={"limit": 3})
    assert harness.read_table()["flagged"].to_pylist().count(True) == 10
    assert harness.pop_load_count() == 0


def test_settings_mismatch_error_names_changed_options(harness):
    run_initial_scan(harness, {"a.jsonl": ["a"]})
    with pytest.raises(
        UsageError, match=r"--id-key \(stored: id, requested: url\); --variant \(stored: plain, requested: other\)"
    ):
        harness.run(read=ReadSettings(id_key="url"), job={"variant": "other"})


@pytest.mark.parametrize(
    "target", [f"tda.pipeline.run.{commit_state.__name__}", "tda.io.storage.local.LocalStorage.delete_files"]
)
def test_kill_during_commit_loses_no_rows(harness, monkeypatch, target):
    before = run_initial_scan(harness, {"a.jsonl": make_texts("a", 3), "b.jsonl": make_texts("b", 3)})
    harness.write_input("a.jsonl", make_texts("new", 10))
    with monkeypatch.context() as patched, pytest.raises(SimulatedKill):  # noqa: PT012
        patched.setattr(target, simulate_kill)
        harness.run()
    summary = harness.run()

    harness.assert_stored_rows({"a.jsonl": make_texts("new", 10), "b.jsonl": make_texts("b", 3)})
    assert harness.pop_scored_texts() == make_texts("new", 10)
    assert (get_shard_names(summary.shards_removed), get_shard_names(summary.shards_added)) == (
        before,
        harness.list_shards(),
    )


def test_later_run_supersedes_concurrent_run(any_harness):
    harness = any_harness
    content = [*make_texts("a", 16), "pause", *make_texts("b", 20)]
    harness.write_input("a.jsonl", content)
    with ThreadPoolExecutor() as pool:
        earlier = pool.submit(harness.run)
        wait_for_file(harness.log_directory / "paused")
        wait_until(lambda: len(harness.list_shards()) == 4)
        later = harness.run(resources={"shard_rows": 5})
        (harness.log_directory / "resume").touch()
    assert (later.complete, later.work.rows_scored) == (True, 8)
    with pytest.raises(TdaError, match="another run"):
        earlier.result()
    harness.assert_stored_rows({"a.jsonl": content})


def test_deleted_shard_is_rescored_and_foreign_files_are_kept(harness):
    shards = run_initial_scan(harness, {"a.jsonl": make_texts("a", 16)})
    Path(harness.output.get_shard_uri(min(shards))).unlink()
    Path(harness.output.get_shard_uri("notes.txt")).write_text("mine")
    harness.run()
    assert len(harness.pop_scored_texts()) == 8
    assert harness.list_shards() == shards
    assert Path(harness.output.get_shard_uri("notes.txt")).exists()


def test_shards_are_kept_when_state_is_unreadable_or_missing(harness):
    shards = run_initial_scan(harness, {"a.jsonl": ["a"]})
    state = Path(harness.output.state_uri)
    state.write_text(state.read_text().replace('"format_version": 2', '"format_version": 3'))
    with pytest.raises(TdaError, match="Upgrade tda"):
        StateFile(harness.output)
    state.write_text("{")
    with pytest.raises(TdaError, match="damaged"):
        harness.run()
    state.unlink()
    with pytest.raises(UsageError, match="contains shards but not"):
        harness.run()
    assert harness.list_shards() == shards


@pytest.mark.ray
def test_resume_after_checkpoint_rescores_no_finished_rows(harness, monkeypatch):
    files = {"a.jsonl": make_texts("a", 2), "b.jsonl": [*make_texts("b", 14), "pause"]}
    for name, content in files.items():
        harness.write_input(name, content)

    def kill_after_checkpoint(_):
        if (
            StateFile(harness.output).state.sources
            and len(harness.list_shards()) == 2
            and (harness.log_directory / "paused").exists()
        ):
            raise SimulatedKill

    monkeypatch.setattr("tda.pipeline.state.checkpoints._MIN_INTERVAL_SECONDS", 0)
    with pytest.raises(SimulatedKill):
        harness.run(on_progress=kill_after_checkpoint)
    assert harness.run().work.rows_scored == 1
    harness.assert_stored_rows(files)
