"""Renamed, rotated, compressed and copied input files."""

import gzip
import json
from itertools import count
from types import SimpleNamespace

import pytest

from tda.io.rows import ReadSettings
from tda.io.storage import StorageError
from tda.pipeline.executor.base import NodeResources
from tda.pipeline.options import InputSettings, ResourceSettings
from tda.pipeline.signatures import match_signatures
from tda.pipeline.state.store import StateFile
from tests.support.nightly_simulation import StorageMeter
from tests.support.pipeline_harness import encode_texts, make_texts
from tests.support.scan_harness import SimulatedKill, simulate_kill

TEXTS = make_texts("a", 20)
SAMPLED_TEXTS = make_texts("a", 150)
KEEP_URL = ReadSettings(keep=("url",))


def run_with_files(harness, files, deleted=(), **options):
    for name in deleted:
        harness.delete_input(name)
    for name, texts in files.items():
        content = texts if isinstance(texts, bytes) else encode_texts(texts)
        harness.write_input(name, gzip.compress(content) if name.endswith(".gz") else content)
    harness.pop_scored_texts(), harness.pop_load_count()
    return harness.run(**options)


def test_compressed_file_has_no_duplicate_rows_without_a_model(any_harness):
    harness = any_harness
    with_id = f"{json.dumps({'id': 'own', 'text': 'b'})}\n".encode()
    run_with_files(harness, {"a.jsonl": encode_texts(TEXTS) + with_id, "other.jsonl": ["other"]})
    summary = run_with_files(harness, {"old/a.jsonl.gz": encode_texts(TEXTS) + with_id}, deleted=["a.jsonl"])

    uri = f"{harness.input}/old/a.jsonl.gz"
    harness.assert_stored_rows({"old/a.jsonl.gz": [*TEXTS, "b"], "other.jsonl": ["other"]})
    assert harness.read_table()["id"].to_pylist()[:21] == [*(f"{uri}#{index}" for index in range(20)), "own"]
    assert (harness.pop_load_count(), summary.job_fields["added_rows"]) == (0, 0)
    assert summary.moved == {f"{harness.input}/a.jsonl": uri}


@pytest.mark.parametrize("new_texts", [make_texts("new", 3), []], ids=["recreated", "truncated"])
def test_rotation_scores_only_rows_appended_since_the_last_run(harness, new_texts):
    older = make_texts("older", 11)
    run_with_files(harness, {"log.jsonl": encode_texts(TEXTS[:15])[:-4], "log.1.jsonl": older})
    files = {"log.jsonl": new_texts, "log.1.jsonl": TEXTS, "log.2.jsonl.gz": older}
    summary = run_with_files(harness, files)
    harness.assert_stored_rows(files)
    assert harness.pop_scored_texts() == sorted(TEXTS[14:] + new_texts)
    assert summary.job_fields["added_rows"] == 6 + len(new_texts)


def test_rotation_has_no_duplicates_while_new_log_ends_inside_a_row(harness):
    run_with_files(harness, {"log.jsonl": TEXTS})
    run_with_files(harness, {"log.jsonl": encode_texts(["x", "y"])[:-4], "log.1.jsonl": TEXTS})
    harness.assert_stored_rows({"log.1.jsonl": TEXTS})
    assert run_with_files(harness, {"log.jsonl": ["x", "y"]}).complete
    harness.assert_stored_rows({"log.jsonl": ["x", "y"], "log.1.jsonl": TEXTS})


def test_copy_has_separate_rows_until_the_original_is_deleted(harness):
    run_with_files(harness, {"a.jsonl": TEXTS})
    assert run_with_files(harness, {"a.jsonl.gz": TEXTS}).job_fields["added_rows"] == 20
    harness.assert_stored_rows({"a.jsonl": TEXTS, "a.jsonl.gz": TEXTS})
    assert harness.pop_load_count() == 0
    assert not harness.run("a.jsonl.gz").moved  # the original is not listed, but exists
    harness.delete_input("a.jsonl")
    assert harness.run("a.jsonl.gz").moved
    harness.assert_stored_rows({"a.jsonl.gz": TEXTS})


def test_renamed_directory_of_identical_files_has_no_duplicate_rows(harness):
    old_files = {f"old/{index}.jsonl": ["same"] for index in range(12)}
    new_files = {f"new/{index}.jsonl": ["same"] for index in range(12)}
    run_with_files(harness, old_files)
    assert run_with_files(harness, new_files, deleted=old_files).job_fields["added_rows"] == 0
    harness.assert_stored_rows(new_files)


def test_deleted_file_keeps_its_rows_if_a_new_file_has_only_some(harness):
    run_with_files(harness, {"a.jsonl": TEXTS})
    similar = [*TEXTS[:16], "different"]
    run_with_files(harness, {"b.jsonl": similar}, deleted=["a.jsonl"])
    harness.assert_stored_rows({"a.jsonl": TEXTS, "b.jsonl": similar})


@pytest.mark.parametrize(
    "target",
    [
        "tda.pipeline.run.rewrite_outdated_shards",
        "tda.pipeline.run.commit_state",
        "tda.pipeline.state.recovery.publish_snapshot",
        "tda.pipeline.run.count_added_rows",
    ],
)
@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_move_survives_kill(harness, monkeypatch, target, has_checkpoint):
    older = make_texts("older", 11)
    run_with_files(harness, {"log.jsonl": TEXTS, "a.jsonl": older})
    files = {"log.jsonl": ["new"], "log.1.jsonl": TEXTS, "b.jsonl.gz": older}
    with monkeypatch.context() as patched, pytest.raises(SimulatedKill):  # noqa: PT012
        patched.setattr(target, simulate_kill)
        if has_checkpoint:
            patched.setattr("tda.pipeline.state.checkpoints.CheckpointTimer.save_if_due", lambda timer: timer._save())
        run_with_files(harness, files, deleted=["a.jsonl"])
    assert harness.run().job_fields["added_rows"] == 1
    assert harness.pop_scored_texts() == ["new"]
    harness.assert_stored_rows(files)
    assert StateFile(harness.output).state.get_shard_names() == harness.list_shards()


def read_row_indices(harness):
    """Map the name of each file to the indices of its stored rows."""
    indices = {}
    for row in harness.read_table().to_pylist():
        indices.setdefault(row["source"].removeprefix(f"{harness.input}/"), []).append(row["row"])
    return indices


@pytest.mark.parametrize("has_signatures", [True, False], ids=["current state", "earlier state"])
def test_moved_files_keep_their_samples(harness, has_signatures):
    older = make_texts("older", 120)
    run_with_files(harness, {"log.jsonl": SAMPLED_TEXTS[:100], "log.1.jsonl": older}, sample=0.2)
    before = read_row_indices(harness)
    if not has_signatures:
        state_file = StateFile(harness.output)
        for source in state_file.state.sources.values():
            source.signature = []
        state_file.save_state()

    files = {"log.jsonl": [], "log.1.jsonl": SAMPLED_TEXTS, "log.2.jsonl.gz": older}
    summary = run_with_files(harness, files, sample=0.2)
    after = read_row_indices(harness)
    appended = [index for index in after["log.1.jsonl"] if index >= 100]
    assert after == {"log.1.jsonl": before["log.jsonl"] + appended, "log.2.jsonl.gz": before["log.1.jsonl"]}
    assert harness.pop_scored_texts() == sorted(SAMPLED_TEXTS[index] for index in appended)
    assert summary.job_fields["added_rows"] == len(appended)

    summary = run_with_files(harness, {"b.jsonl": SAMPLED_TEXTS}, deleted=["log.1.jsonl"], sample=0.2)
    assert read_row_indices(harness) == {"b.jsonl": after["log.1.jsonl"], "log.2.jsonl.gz": before["log.1.jsonl"]}
    assert (harness.pop_load_count(), summary.job_fields["added_rows"]) == (0, 0)


@pytest.mark.parametrize("is_identical", [False, True])
def test_renamed_small_files_neither_enter_nor_leave_the_sample(harness, is_identical):
    old_files = {f"old/{index}.jsonl": ["text" if is_identical else f"text {index}"] for index in range(40)}
    new_files = {name.replace("old", "new"): texts for name, texts in old_files.items()}
    row_count = run_with_files(harness, old_files, sample=0.5).total.rows
    summary = run_with_files(harness, new_files, deleted=old_files, sample=0.5)
    assert (summary.total.rows, summary.job_fields["added_rows"], len(summary.moved)) == (row_count, 0, 40)


def test_deleted_file_keeps_its_sample_if_a_new_file_differs_in_an_unsampled_row(harness):
    run_with_files(harness, {"a.jsonl": SAMPLED_TEXTS}, sample=0.2)
    [indices] = read_row_indices(harness).values()
    texts = SAMPLED_TEXTS.copy()
    texts[min(set(range(len(texts))) - set(indices))] = "different"
    assert not run_with_files(harness, {"b.jsonl": texts}, deleted=["a.jsonl"], sample=0.2).moved
    assert read_row_indices(harness)["a.jsonl"] == indices


def test_sampled_file_is_not_read_until_its_origin_is_known(harness, monkeypatch):
    def fail_read(*_):
        raise StorageError("the store is unavailable")

    run_with_files(harness, {"a.jsonl": SAMPLED_TEXTS}, sample=0.2)
    before = read_row_indices(harness)
    with monkeypatch.context() as patched:
        patched.setattr("tda.pipeline.signatures.RowReader", fail_read)
        summary = run_with_files(harness, {"b.jsonl": SAMPLED_TEXTS}, deleted=["a.jsonl"], sample=0.2)
    assert [failure.source for failure in summary.failures] == [f"{harness.input}/b.jsonl"]
    assert read_row_indices(harness) == before
    assert harness.run(sample=0.2).complete
    assert read_row_indices(harness) == {"b.jsonl": before["a.jsonl"]}


def test_signatures_are_matched_on_a_cluster_with_only_gpu_nodes(harness):
    run_with_files(harness, {"a.jsonl": SAMPLED_TEXTS}, sample=0.2)
    harness.write_input("b.jsonl", SAMPLED_TEXTS)
    file, inputs = harness.storage.stat(f"{harness.input}/b.jsonl"), InputSettings((harness.input,), sample=0.2)
    cluster = SimpleNamespace(list_nodes=lambda: [NodeResources("gpu", 8, 1, True)], check_nodes=lambda *_: None)
    matches = match_signatures(cluster, [file], inputs, StateFile(harness.output), {file.uri}, ResourceSettings())
    assert matches.origins == {file.uri: f"{harness.input}/a.jsonl"}


def encode_rows(texts):
    return "".join(f"{json.dumps({'text': text, 'url': f'url of {text}'})}\n" for text in texts).encode()


def add_column_to_other_file(harness, **options):
    harness.write_input("other.jsonl", encode_rows(["other"]))
    harness.run("other.jsonl", read=KEEP_URL, **options)


def test_moved_file_gets_the_column_that_its_origin_lacked(harness):
    run_with_files(harness, {"a.jsonl": encode_rows(TEXTS[:15])})
    add_column_to_other_file(harness)
    summary = run_with_files(harness, {"b.jsonl.gz": encode_rows(TEXTS)}, deleted=["a.jsonl"])
    harness.assert_stored_rows({"b.jsonl.gz": TEXTS, "other.jsonl": ["other"]})
    assert harness.read_table()["url"].to_pylist() == [f"url of {text}" for text in [*TEXTS, "other"]]
    assert (harness.pop_scored_texts(), summary.job_fields["added_rows"]) == (TEXTS[15:], 5)
    assert harness.run().files_read == 0


@pytest.mark.parametrize("is_original_listed", [False, True])
def test_copy_replaces_its_original_after_a_column_was_added(harness, is_original_listed):
    run_with_files(harness, {"a.jsonl": encode_rows(TEXTS)})
    run_with_files(harness, {"b.jsonl": encode_rows(TEXTS)})
    harness.run("*.jsonl" if is_original_listed else "b.jsonl", read=KEEP_URL)
    assert run_with_files(harness, {}, deleted=["a.jsonl"]).moved
    harness.assert_stored_rows({"b.jsonl": TEXTS})


def test_deleted_file_keeps_its_rows_if_its_copy_was_edited(harness):
    run_with_files(harness, {"a.jsonl": TEXTS})
    run_with_files(harness, {"b.jsonl": TEXTS})
    edited = [*TEXTS[:-1], "edited"]
    run_with_files(harness, {"b.jsonl": edited}, deleted=["a.jsonl"])
    harness.assert_stored_rows({"a.jsonl": TEXTS, "b.jsonl": edited})


def test_renamed_copy_replaces_both_deleted_files(harness):
    run_with_files(harness, {"a.jsonl": TEXTS})
    run_with_files(harness, {"b.jsonl": TEXTS})
    run_with_files(harness, {"c.jsonl": TEXTS}, deleted=["a.jsonl", "b.jsonl"])
    harness.assert_stored_rows({"c.jsonl": TEXTS})


@pytest.mark.extended
def test_move_with_sample_and_missing_column_survives_kill(tmp_path, harness):
    for write_count in count(2, 4):
        harness = type(harness)(tmp_path / str(write_count), harness.log_directory)
        run_with_files(harness, {"a.jsonl": encode_rows(SAMPLED_TEXTS[:40])}, sample=0.4)
        before = read_row_indices(harness)["a.jsonl"]
        add_column_to_other_file(harness, sample=0.4)
        harness.delete_input("a.jsonl")
        harness.write_input("b.jsonl", encode_rows(SAMPLED_TEXTS[:60]))
        harness.pop_scored_texts()
        with StorageMeter(kill_after_writes=write_count) as meter:
            harness.run(sample=0.4)
        assert harness.run(sample=0.4).complete
        after = read_row_indices(harness)
        assert ("a.jsonl" in after, [index for index in after["b.jsonl"] if index < 40]) == (False, before)
        assert set(harness.pop_scored_texts()).isdisjoint(SAMPLED_TEXTS[:40])
        assert harness.read_table()["url"].null_count == 0
        if not meter.is_killed:
            break
