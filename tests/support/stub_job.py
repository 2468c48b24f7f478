"""A job without a model, for testing the pipeline's guarantees. Specific input texts inject faults."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from tda.errors import TdaError
from tda.pipeline.job import Job
from tda.pipeline.state.summary import RowCounts


def try_create_marker(log_directory, name):
    """Create the marker file `name` atomically. Return False if it already exists."""
    try:
        (Path(log_directory) / name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def wait_until(condition, poll_interval=0.02):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, f"{condition} was not true within 300 seconds"
        time.sleep(poll_interval)


def wait_for_file(path):
    wait_until(Path(path).exists)


def append_log(log_directory, name, lines):
    with (Path(log_directory) / name).open("a") as log:
        log.write("".join(f"{line}\n" for line in lines))


@dataclass(frozen=True)
class StubCpuStep:
    log_directory: str

    def process_texts(self, texts, encode_batches, max_batch_bytes=None):
        if "kill a worker once" in texts and try_create_marker(self.log_directory, "worker killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        if texts[0].startswith("paired"):  # blocks until a worker on another node also has a shard
            Path(self.log_directory, f"worker {os.getppid()}").touch()
            wait_until(lambda: len(list(Path(self.log_directory).glob("worker *"))) > 1)
        [lengths] = encode_batches([texts])
        append_log(self.log_directory, "scored", filter(None, texts))
        append_log(self.log_directory, "workers", [os.getpid()])
        append_log(self.log_directory, "batch limits", [max_batch_bytes])
        columns = {"status": ["ok"] * len(texts), "reason": pa.nulls(len(texts), pa.string())}
        return pa.table(columns | {"length": lengths, "flagged": [False] * len(texts)})

    def validate_runtime(self):
        pass


@dataclass
class StubModel:
    job: StubJob
    settings: dict
    device: str = "cpu"

    @property
    def cpu_step(self):
        return StubCpuStep(self.job.log_directory)

    def process_texts(self, texts, on_progress):
        return self.cpu_step.process_texts(texts, lambda batches: map(self.encode_batch, batches))

    def encode_batch(self, texts):
        self.inject_faults(texts)
        return list(map(len, texts))

    def inject_faults(self, texts):
        log_directory = Path(self.job.log_directory)
        if (log_directory / "faults disabled").exists():
            return
        if "poison" in texts or (
            "kill the encoder once" in texts and try_create_marker(log_directory, "encoder killed")
        ):
            append_log(log_directory, "crashes", [os.getpid()])
            os.kill(os.getpid(), signal.SIGKILL)
        if "break the device once" in texts and try_create_marker(log_directory, "device killed"):
            self.device = "broken"
        if self.device == "broken":
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if "error" in texts:
            raise TdaError("this text cannot be scored")
        if "pause" in texts and try_create_marker(log_directory, "paused"):
            wait_for_file(log_directory / "resume")
        if any(text.startswith("blocked") for text in texts):
            (log_directory / f"blocked encoder {os.getpid()}").touch()
            wait_for_file(log_directory / "resume")


@dataclass(frozen=True)
class StubJob(Job):
    """Flag texts longer than `limit`. `log_directory` receives the event logs and the fault marker files."""

    kind = "scores"
    columns = ("length", "flagged")
    large_shard_rows = 8
    tracks_added_rows = True

    log_directory: str
    variant: str = "plain"
    limit: int = 1000

    @property
    def requested_settings(self):
        return {"variant": self.variant}

    @property
    def postprocess_settings(self):
        return {"calibration": "stub", "fpr": self.limit}

    def estimate_window_count(self, text):
        if text == "reader poison" or (
            text == "kill the reader once" and try_create_marker(self.log_directory, "reader killed")
        ):
            os.kill(os.getpid(), signal.SIGKILL)
        if text == "block the reader":
            wait_for_file(Path(self.log_directory) / "resume")
        if text == "log the reader pid":
            append_log(self.log_directory, "readers", [os.getpid()])
        if text == "pause the reader" and try_create_marker(self.log_directory, "paused"):
            wait_for_file(Path(self.log_directory) / "resume")
        return 1

    def postprocess_table(self, table):
        flagged = pa.array(table["length"].to_numpy() > self.limit)
        return table.set_column(table.column_names.index("flagged"), "flagged", flagged)

    def count_rows(self, rows):
        return {"flagged": rows["flagged"].to_pylist().count(True)}

    def build_summary_fields(self, state_file, total, added):
        return {"flagged": total["flagged"], "added_rows": RowCounts.from_counts(added).rows}

    def load_model(self, stored_settings, threads):
        append_log(self.log_directory, "loads", [os.getpid()])
        if self.variant == "blocked load":
            wait_for_file(Path(self.log_directory) / "resume")
        return StubModel(self, self.requested_settings)
