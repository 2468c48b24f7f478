"""Checks that take too long for the test suite, on the real command with a tiny BERT.

python -m tests.manual.soak kills [local|s3]   kill scans at random moments, and resume each
python -m tests.manual.soak rows               time and memory at 100,000 and 1,000,000 rows
python -m tests.manual.soak files [local|s3]   a rerun over 10,000 unchanged files
"""

import gzip
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tda.io.storage import get_storage
from tda.pipeline.state.store import OutputDirectory
from tests.support import tiny_models
from tests.support.pipeline_harness import read_stored_table
from tests.support.s3 import s3_servers

TDA = [sys.executable, "-m", "tda"]
KILL_COUNT = 20


def start_command(*arguments):
    return psutil.Popen([*TDA, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def measure_command(*arguments):
    """Run `tda` with `arguments`. Return its seconds, and the peak total resident bytes of its processes."""
    started, process, peak = time.monotonic(), start_command(*arguments), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(member.memory_info().rss for member in (process, *process.children(recursive=True))))
        with suppress(psutil.TimeoutExpired):
            process.wait(0.2)
    assert process.returncode == 0, arguments
    return time.monotonic() - started, peak


class SoakTest:
    def __init__(self, temporary_directory, root, endpoint):
        self.root, self.endpoint, self.storage = root, endpoint, get_storage(root, endpoint)
        self.orphans = []
        encoder = tiny_models.save_encoder(temporary_directory / "encoder", layers=1, heads=1)
        (temporary_directory / "labelled.jsonl").write_bytes(tiny_models.make_json_lines(range(1200)))
        self.detector = f"{root}/detector"
        self.endpoints = ["--input-endpoint", endpoint, "--output-endpoint", endpoint] if endpoint else []
        measure_command(
            "train",
            temporary_directory / "labelled.jsonl",
            "--out",
            self.detector,
            "--encoder",
            encoder,
            *self.endpoints,
        )

    def make_scan_arguments(self, source, out, *options):
        paths = [f"{self.root}/{source}", "--out", f"{self.root}/{out}"]
        return ["scan", *paths, "--detector", self.detector, *self.endpoints, *options]

    def write_file(self, name, data):
        self.storage.write(f"{self.root}/{name}", data)

    def check_kills(self):
        """Kill and resume scans. Half of the kills hit an incremental scan of changed, appended and new files."""
        initial_files = {
            "big.jsonl.gz": gzip.compress(tiny_models.make_json_lines(range(1500))),
            "log.jsonl": tiny_models.make_json_lines(range(300)),
        }
        initial_files |= {f"small/{n}.jsonl": tiny_models.make_json_lines(range(n, n + 7)) for n in range(30)}
        changes = {
            "log.jsonl": tiny_models.make_json_lines(range(1200)),
            "small/4.jsonl": tiny_models.make_json_lines([9]),
        }
        changes |= {"big.jsonl.gz": gzip.compress(tiny_models.make_json_lines([*range(700), *range(5000, 5900)]))}
        rng, previous_output = random.Random(0), None
        for run_index, files in enumerate((initial_files, changes)):
            for name, data in files.items():
                self.write_file(f"in/{name}", data)
            self._copy_output(previous_output, f"baseline{run_index}")
            seconds, _ = measure_command(*self.make_scan_arguments("in", f"baseline{run_index}", "--shard-rows=50"))
            expected = read_stored_table(f"{self.root}/calm{run_index}", endpoint=self.endpoint)
            for trial in range(KILL_COUNT // 2):
                out = f"run{run_index}-{trial}"
                self._copy_output(previous_output, out)
                self._kill_and_resume(out, seconds, expected, rng)
            previous_output = "baseline0"
        # Ray's two agents exit about a minute after the driver. The other processes exit with it.
        alive = psutil.wait_procs(self.orphans, timeout=120)[1]
        assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
        print("no process of a killed run remains")

    def _copy_output(self, source, out):
        for file in self.storage.list_files(f"{self.root}/{source}") if source else ():
            self.write_file(out + file.uri.removeprefix(f"{self.root}/{source}"), self.storage.read(file.uri)[0])

    def _kill_and_resume(self, out, seconds, expected, rng):
        command, output = (
            self.make_scan_arguments("in", out, "--shard-rows=50"),
            OutputDirectory(f"{self.root}/{out}", "scores", self.endpoint),
        )
        before = output.list_shards()
        process, started = start_command(*command), time.monotonic()
        # Startup dominates such a short run, so most kills wait for a shard count instead of a delay.
        by_time = rng.random() < 0.25
        delay, shard_count = rng.uniform(0, 0.8 * seconds), rng.randint(1, 38)
        while time.monotonic() - started < delay if by_time else len(output.list_shards() - before) < shard_count:
            assert process.poll() is None, "the run ended before its kill"
            time.sleep(0.01)
        self.orphans += process.children(recursive=True)
        process.kill()
        assert process.wait() != 0, "the run ended before its kill"
        written = output.list_shards() - before
        committed_count = sum(len(output.read_footer_columns(name)) for name in written)
        measure_command(*command)

        summary = max(file.uri for file in self.storage.list_files(f"{output.uri}/runs"))
        scored = json.loads(self.storage.read(summary)[0])["work"]["rows_scored"]
        is_equal = read_stored_table(output.uri, endpoint=self.endpoint).equals(expected)
        print(f"{out}: {committed_count} rows before the kill, {scored} scored after; equal: {is_equal}")
        assert is_equal

    def check_rows(self):
        for count in (100_000, 1_000_000):
            lines = (
                json.dumps({"id": index, "text": tiny_models.make_text(index, words=30)}) for index in range(count)
            )
            self.write_file(f"{count}.jsonl.gz", gzip.compress("\n".join(lines).encode(), 1))
            seconds, peak = measure_command(*self.make_scan_arguments(f"{count}.jsonl.gz", f"out{count}"))
            table = read_stored_table(f"{self.root}/out{count}", endpoint=self.endpoint)
            assert table["status"].to_pylist() == ["ok"] * count
            print(f"{count:,} rows: {seconds:.0f} s, {peak / 1e9:.2f} GB")

    def check_files(self):
        for index in range(10_000):
            self.write_file(f"in/{index % 100}/{index}.jsonl", tiny_models.make_json_lines([index]))
        first_seconds, rerun_seconds = (measure_command(*self.make_scan_arguments("in", "out"))[0] for _ in range(2))
        shards = OutputDirectory(f"{self.root}/out", "scores", self.endpoint).list_shards()
        print(f"10,000 files: {first_seconds:.1f} s into {len(shards)} shards; unchanged, {rerun_seconds:.1f} s")


def main(check, store="local"):
    s3_servers.set_test_credentials()
    with ExitStack() as stack:
        temporary_directory = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        root, endpoint = str(temporary_directory), None
        if store == "s3":
            directory = stack.enter_context(s3_servers.start_s3_server()).create_directory()
            root, endpoint = directory.uri, directory.endpoint
        soak = SoakTest(temporary_directory, root, endpoint)
        {"kills": soak.check_kills, "rows": soak.check_rows, "files": soak.check_files}[check]()


if __name__ == "__main__":
    main(*sys.argv[1:])
