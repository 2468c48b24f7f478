"""A harness that runs `StubJob` from an input directory to an output directory, locally or on S3."""

import json
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tda.errors import TdaError
from tda.io.rows import ReadSettings
from tda.io.storage import get_storage
from tda.pipeline.executor.selection import should_use_ray
from tda.pipeline.options import InputSettings, ResourceSettings
from tda.pipeline.run import run_job
from tda.pipeline.state.store import OutputDirectory, StateFile
from tda.pipeline.state.summary import RunSummary
from tests.support.stub_job import StubJob


def prefer_in_process(monkeypatch):
    """Run in process unless Ray is requested, even for a large input or after an interrupted run."""
    monkeypatch.setattr(
        "tda.pipeline.executor.selection.should_use_ray", lambda resources, _: should_use_ray(resources, True)
    )


def encode_texts(texts):
    return "".join(f"{json.dumps({'text': text})}\n" for text in texts).encode()


def make_texts(name, count, start=0):
    return [f"{name} {index}" for index in range(start, start + count)]


def read_stored_table(uri, kind="scores", endpoint=None):
    """Read all Parquet files in the output's `kind` directory, ignoring the state, as an external reader would."""
    storage = get_storage(uri, endpoint)
    files = [file for file in storage.list_files(f"{uri}/{kind}") if file.uri.endswith(".parquet")]
    tables = [pq.read_table(pa.BufferReader(storage.read(file.uri)[0])) for file in files]
    return pa.concat_tables(tables).sort_by([("source", "ascending"), ("row", "ascending")]) if tables else pa.table({})


class PipelineHarness:
    """Runs use `endpoint`. The test's own reads and writes use `direct_endpoint`, which bypasses injected faults.

    With `use_ray`, runs use embedded Ray. Otherwise they select their executor.
    """

    def __init__(self, root, log_directory, endpoint=None, direct_endpoint=None, use_ray=False):
        self.address = "local" if use_ray else None
        self.input, self.log_directory = f"{root}/in", Path(log_directory)
        self.endpoint, self.direct_endpoint = endpoint, direct_endpoint or endpoint
        self.output = OutputDirectory(f"{root}/out", "scores", endpoint)
        self.storage = get_storage(str(root), self.direct_endpoint)
        self.log_directory.mkdir(exist_ok=True)

    def write_input(self, name, content):
        self.storage.write(f"{self.input}/{name}", content if isinstance(content, bytes) else encode_texts(content))

    def delete_input(self, name):
        self.storage.delete_files([f"{self.input}/{name}"])

    def run(self, *paths, job=None, read=None, resources=None, on_progress=lambda _: None, **options):
        paths = tuple(f"{self.input}/{path}" for path in paths) or (self.input,)
        inputs = InputSettings(paths, read or ReadSettings(), endpoint=self.endpoint, **options)
        resources = ResourceSettings(**{"shard_rows": 8, "address": self.address, **(resources or {})})
        return run_job(
            StubJob(str(self.log_directory), **job or {}), inputs, StateFile(self.output), resources, on_progress
        )

    def read_table(self):
        return read_stored_table(self.output.uri, endpoint=self.direct_endpoint)

    def list_shards(self):
        return OutputDirectory(self.output.uri, "scores", self.direct_endpoint).list_shards()

    def assert_stored_rows(self, files):
        """Assert that the output has exactly one row for each text in `files`."""
        stored = [(row["source"], row["row"], row["length"]) for row in self.read_table().to_pylist()]
        expected = [(f"{self.input}/{name}", *pair) for name in files for pair in enumerate(map(len, files[name]))]
        assert stored == sorted(expected)

    def pop_scored_texts(self):
        """Return the texts that the model processed since the last call, sorted."""
        return sorted(self._pop_log("scored"))

    def pop_load_count(self):
        return len(self._pop_log("loads"))

    def pop_crash_count(self):
        return len(self._pop_log("crashes"))

    def _pop_log(self, name):
        log = self.log_directory / name
        entries = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return entries


if __name__ == "__main__":
    root, log_directory, endpoint, resources = json.loads(sys.argv[1])
    try:
        summary: RunSummary = PipelineHarness(root, log_directory, endpoint).run(
            resources=resources, on_progress=lambda progress: Path(log_directory, progress.stage).touch()
        )
        print(summary.to_bytes().decode().replace("\n", ""))
    except TdaError as error:
        print(json.dumps({"error": str(error)}))
