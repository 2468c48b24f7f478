"""Simulate nightly runs of `StubJob` on inputs that grow, rotate, are compressed and expire, with kills."""

import gzip
import random
import threading
import time
from collections import Counter
from contextlib import ExitStack
from functools import partialmethod
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import tda
from tda.io.storage.local import LocalStorage
from tda.pipeline.compaction import compact_output
from tda.pipeline.options import ResourceSettings
from tda.pipeline.state.store import StateFile
from tests.support.pipeline_harness import PipelineHarness, encode_texts
from tests.support.scan_harness import SimulatedKill
from tests.support.stub_job import StubJob

_READ_METHODS = ("list_directory", "stat", "read", "open")
_WRITE_METHODS = ("write", "write_if_version", "copy_file", "delete_files")
_ROTATED_NAMES = ("log.jsonl", "log.1.jsonl", "log.2.jsonl.gz", "log.3.jsonl.gz")
_COMPRESSION_AGE = 3
_EXPIRY_AGE = 14
_MAX_WRITES_BEFORE_KILL = 12


class StorageMeter:
    """Count the storage requests and written bytes of a block.

    After `kill_after_writes` writes, every request raises SimulatedKill, which ends the block. `before_write`
    is a number of writes, and a function to call before the next one.
    """

    def __init__(self, kill_after_writes=None, before_write=(None, None)):
        self._callback_write_count, self._callback = before_write
        self.counts, self.is_killed = Counter(), False
        self._kill_after_writes, self._lock, self._patches = kill_after_writes, threading.Lock(), ExitStack()

    def __enter__(self):
        def call_method(storage, name, method, target, *arguments):
            targets = list(target) if name == "delete_files" else [target]
            is_callback_due = False
            with self._lock:
                if name in _WRITE_METHODS and targets:
                    is_callback_due = self.counts["writes"] == self._callback_write_count
                    self.is_killed |= self.counts["writes"] == self._kill_after_writes
                    self.counts["writes"] += 1
                if self.is_killed:
                    raise SimulatedKill
                self.counts["requests"] += len(targets)
                self.counts["bytes_written"] += len(arguments[0]) if name.startswith("write") else 0
            if is_callback_due:
                self._callback()
            return method(storage, targets if name == "delete_files" else target, *arguments)

        for name in (*_READ_METHODS, *_WRITE_METHODS):
            wrapper = partialmethod(call_method, name, getattr(LocalStorage, name))
            self._patches.enter_context(patch.object(LocalStorage, name, wrapper))
        return self

    def __exit__(self, error_type, *_):
        self._patches.close()
        return error_type is SimulatedKill


class NightlySimulation:
    """Each night adds a dump and appends to a log. Each week rotates the log and compacts the output."""

    def __init__(self, root, rows_per_file, shard_rows, seed=0):
        self._harness = PipelineHarness(root, Path(root, "logs"))
        self._rows_per_file, self._shard_rows, self._random = rows_per_file, shard_rows, random.Random(seed)
        self._texts_by_name = {}  # the expected rows, including those of expired files
        self._committed_rows = []
        self._created_row_count = self._added_row_count = 0
        self.kill_count = 0

    def run_nights(self, night_count, kill_nights):
        """Check the rows after each night, and return the costs of the runs by night.

        A killed run is not repeated, so the next night's changes come on top of its state.
        """
        costs, has_pending_rows = {}, False
        with patch("tda.pipeline.state.snapshot._RETENTION_SECONDS", 0):  # the next night deletes retired shards
            for night in range(1, night_count + 1):
                self._change_inputs(night)
                if night in kill_nights:
                    self._run_until_killed()
                    has_pending_rows = True
                    continue
                costs[night] = self._run_night(night)
                # Only a shard that was in progress at a kill is scored twice.
                assert has_pending_rows or len(self._harness.pop_scored_texts()) == 2 * self._rows_per_file
                self._harness.pop_scored_texts()
                assert self._added_row_count == self._created_row_count, f"night {night}"
                if has_pending_rows or night == night_count or night + 1 in kill_nights:
                    self._committed_rows = self._read_snapshot()
                    assert self._committed_rows == self._list_expected_rows(), f"night {night}"
                    self._harness.assert_stored_rows(self._texts_by_name)
                has_pending_rows = False
        return costs

    def _run_scan(self):
        return self._harness.run(resources={"shard_rows": self._shard_rows})

    def _run_night(self, night):
        started = time.process_time()
        with StorageMeter() as meter:
            summary = self._run_scan()
            if night % 7 == 3:
                job, state_file = StubJob(str(self._harness.log_directory)), StateFile(self._harness.output)
                compact_output(job, state_file, 64 * self._shard_rows, ResourceSettings(), lambda _: None)
        cpu_seconds = time.process_time() - started
        assert summary.complete
        self._added_row_count += summary.job_fields["added_rows"]
        stored_bytes = sum(file.size for file in self._harness.storage.list_files(self._harness.output.uri))
        return {"cpu_seconds": cpu_seconds, "stored_bytes": stored_bytes, **meter.counts}

    def _run_until_killed(self):
        """Kill the run at a random write, or else just before its summary, and check the snapshot."""
        with (
            StorageMeter(kill_after_writes=self._random.randrange(_MAX_WRITES_BEFORE_KILL)),
            patch("tda.pipeline.run.count_added_rows", side_effect=SimulatedKill),
        ):
            self._run_scan()
            raise AssertionError("the run was not killed")
        self.kill_count += 1
        rows = self._read_snapshot()
        assert rows in (self._committed_rows, self._list_expected_rows())
        self._committed_rows = rows

    def _read_snapshot(self):
        table = tda.read_scores(self._harness.output.uri).to_table(["source", "row", "length"])
        return sorted(zip(*table.to_pydict().values(), strict=True))

    def _list_expected_rows(self):
        return sorted(
            (f"{self._harness.input}/{name}", index, len(text))
            for name, texts in self._texts_by_name.items()
            for index, text in enumerate(texts)
        )

    def _change_inputs(self, night):
        self._write_file(f"dumps/{night:03}.jsonl", self._create_texts())
        self._write_file("log.jsonl", self._texts_by_name.get("log.jsonl", []) + self._create_texts())
        if night % 7 == 0:
            for name, new_name in reversed(list(pairwise(_ROTATED_NAMES))):
                if name in self._texts_by_name:
                    self._move_file(name, new_name)
            self._write_file("log.jsonl", [])
        if night > _COMPRESSION_AGE:
            name = f"dumps/{night - _COMPRESSION_AGE:03}.jsonl"
            self._move_file(name, f"{name}.gz")
        self._harness.delete_input(f"dumps/{night - _EXPIRY_AGE:03}.jsonl.gz")

    def _create_texts(self):
        start, self._created_row_count = self._created_row_count, self._created_row_count + self._rows_per_file
        return [f"{index} {'x' * self._random.randrange(400)}" for index in range(start, self._created_row_count)]

    def _write_file(self, name, texts):
        content = encode_texts(texts)
        self._harness.write_input(name, gzip.compress(content, 1) if name.endswith(".gz") else content)
        self._texts_by_name[name] = texts

    def _move_file(self, name, new_name):
        self._harness.delete_input(name)
        self._write_file(new_name, self._texts_by_name.pop(name))
