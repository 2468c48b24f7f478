"""The state file's incremental saves."""

import random
from pathlib import Path

import pytest

from tda.errors import TdaError
from tda.io.storage.local import LocalStorage
from tda.pipeline.state.journal import StateJournal
from tda.pipeline.state.store import OutputDirectory, RunSupersededError
from tests.support.nightly_simulation import StorageMeter


@pytest.fixture
def output(tmp_path):
    return OutputDirectory(str(tmp_path), "scores")


def open_journal(output):
    return StateJournal(output, convert_version_1=None)


def make_records(count, value="value"):
    return {("source", f"file {index}"): [value] for index in range(count)}


def test_saves_and_kills_keep_the_last_committed_records(output, monkeypatch):
    monkeypatch.setattr("tda.pipeline.state.journal._MAX_INLINE_BYTES", 200)
    generator, journal, records = random.Random(0), open_journal(output), {}
    for step in range(150):
        changes = {("source", str(generator.randrange(80))): generator.choice([None, step, step]) for _ in range(4)}
        changed = {key: value for key, value in (records | changes).items() if value is not None}
        with StorageMeter(generator.choice([None, None, 0, 1, 2])) as meter:
            journal.save_records("run", {}, changed)
        stored = open_journal(output)
        assert stored.records in ((records, changed) if meter.is_killed else (changed,))
        journal, records = stored if meter.is_killed else journal, stored.records
    assert len(list(Path(f"{output.state_uri}.parts").iterdir())) < 8


def test_bytes_written_follow_the_changes_and_not_the_state(output):
    journal, records = open_journal(output), make_records(20_000)
    with StorageMeter() as full_save:
        journal.save_records("run", {}, records)
    with StorageMeter() as small_saves:
        for step in range(20):
            records = records | {("source", f"new {step} {index}"): ["value"] for index in range(50)}
            journal.save_records("run", {}, records)
    assert small_saves.counts["bytes_written"] < full_save.counts["bytes_written"] / 4
    assert open_journal(output).records == records


def test_superseded_run_deletes_no_part(output):
    earlier = open_journal(output)
    earlier.save_records("earlier", {}, make_records(1000))
    later = open_journal(output)
    later.save_records("later", {}, make_records(1001))
    with pytest.raises(RunSupersededError):
        earlier.save_records("earlier", {}, make_records(1000, "changed"))
    assert open_journal(output).records == make_records(1001)


def test_read_restarts_when_a_save_replaces_a_part(output, monkeypatch):
    writer, read = open_journal(output), LocalStorage.read
    writer.save_records("run", {}, make_records(1000))

    def save_before_part_read(storage, uri):
        if ".parts/" in uri:
            monkeypatch.undo()
            writer.save_records("run", {}, make_records(1000, "changed"))
        return read(storage, uri)

    monkeypatch.setattr(LocalStorage, "read", save_before_part_read)
    assert open_journal(output).records == make_records(1000, "changed")


def test_missing_part_is_reported_as_damage(output):
    open_journal(output).save_records("run", {}, make_records(1000))
    next(Path(f"{output.state_uri}.parts").iterdir()).unlink()
    with pytest.raises(TdaError, match="damaged"):
        open_journal(output)
