"""Measure the driver's state writes for an output of 250,000 shards: `python -m tests.manual.state_scale`."""

import tempfile
import time
from datetime import UTC, datetime

from tda.pipeline.state.model import RowRange, Segment, SourceFileState
from tda.pipeline.state.store import OutputDirectory, StateFile
from tests.support.nightly_simulation import StorageMeter

_FILE_COUNT, _SHARDS_PER_FILE, _SHARD_ROWS = 25_000, 10, 4096
_CHECKPOINT_COUNT, _FILES_PER_CHECKPOINT = 3, 100


def add_files(state, file_count):
    for file_index in range(len(state.sources), len(state.sources) + file_count):
        uri, segments = f"s3://bucket/dumps/{file_index:08}.jsonl.gz", []
        for index in range(_SHARDS_PER_FILE):
            digest, first = f"{file_index:024x}{index:08x}", index * _SHARD_ROWS
            span = RowRange(uri, first, first + _SHARD_ROWS - 1, _SHARD_ROWS, digest)
            segments.append(Segment(span, f"{digest}.parquet", 0, _SHARD_ROWS, {"ok": _SHARD_ROWS}, digest[:16]))
        state.sources[uri] = SourceFileState("version", segments)


def measure_call(label, function):
    started = time.process_time()
    with StorageMeter() as meter:
        function()
    print(f"{label}: {meter.counts['bytes_written']:,} bytes written, {time.process_time() - started:.2f} CPU seconds")


def main():
    with tempfile.TemporaryDirectory() as root:
        state_file = StateFile(OutputDirectory(root, "scores"))
        add_files(state_file.state, _FILE_COUNT)
        measure_call("the whole state", lambda: state_file.claim_output(datetime.now(UTC)))
        for _ in range(_CHECKPOINT_COUNT):
            add_files(state_file.state, _FILES_PER_CHECKPOINT)
            measure_call(f"a checkpoint of {_FILES_PER_CHECKPOINT * _SHARDS_PER_FILE:,} shards", state_file.save_state)
        measure_call("loading", state_file.reload_state)


if __name__ == "__main__":
    main()
