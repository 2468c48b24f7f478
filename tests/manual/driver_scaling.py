"""Simulate a scan on 64 GPUs, to find the rate at which the driver saturates.

python -m tests.manual.driver_scaling [--shards 250000] [--rows-per-second 10000] [--ray-costs CALL_US WAIT_US]

The dispatcher, its pools, the tracker and the state's checkpoints are real. Workers are stand-ins on a simulated clock,
which advances by the driver's own CPU time. Ray's costs to the driver are measured first, on embedded Ray, and are
added for each call: every call is charged the cost of a task, in all of the driver's threads.
"""

import argparse
import heapq
import tempfile
import time
from collections import Counter
from datetime import UTC, datetime
from itertools import count
from unittest.mock import patch

from tda.io.storage import StoredFile
from tda.pipeline.executor.actors import EncoderLink, ShardWriteResult
from tda.pipeline.executor.base import ActorResources, Callbacks, Executor, NodeResources, WorkerLocation
from tda.pipeline.executor.dispatcher import score_files
from tda.pipeline.executor.selection import open_executor
from tda.pipeline.options import InputSettings, ResourceSettings
from tda.pipeline.sharding import FileReadResult, ShardPlan, ShardReadResult
from tda.pipeline.state.model import RowRange, Segment
from tda.pipeline.state.store import OutputDirectory, StateFile
from tda.pipeline.state.summary import RunStats
from tda.pipeline.state.tracker import FileProgressTracker
from tests.support.stub_job import StubJob

GPU_COUNT, CORES_PER_GPU = 64, 32
SHARD_ROWS, SHARDS_PER_FILE, SHARD_BYTES = 4096, 25, 10 << 20
CPU_SHARE = 0.75  # of a node's cores, which the CPU step needs to keep its GPU busy


def make_shard(uri, index):
    span = RowRange(uri, index * SHARD_ROWS, (index + 1) * SHARD_ROWS - 1, SHARD_ROWS, f"{hash((uri, index)):032x}")
    return ShardPlan([span], input_bytes=SHARD_BYTES)


def make_write_result(shard):
    [span] = shard.spans
    counts = {"ok": SHARD_ROWS - 96, "too_short": 96, "flagged": 400}
    return ShardWriteResult([Segment(span, f"{span.digest}.parquet", 0, SHARD_ROWS, counts, "0" * 16)], 0, "node")


class SimulatedActor:
    def __init__(self, node_id):
        self.node_id, self.free_time, self.task_ids = node_id, 0, set()


class SimulatedExecutor(Executor):
    """Each GPU takes its shards in order, and each of its two readers is twice as fast as it."""

    is_cluster = True

    def __init__(self, rows_per_second, call_seconds, wait_seconds):
        self._shard_seconds, self._call_seconds, self._wait_seconds = (
            SHARD_ROWS / rows_per_second,
            call_seconds,
            wait_seconds,
        )
        self._nodes = [NodeResources(str(index), CORES_PER_GPU, 1, True) for index in range(GPU_COUNT)]
        self._free_nodes, self._events, self._event_ids = iter(self._nodes), [], count()
        self.added_seconds = Counter()

    def get_time(self):
        return time.thread_time() + self.added_seconds.total()

    def list_nodes(self):
        return self._nodes

    def create_node_check(self, local_paths):
        return None

    def start_actor(self, actor_class, arguments, reserved, concurrency):
        return SimulatedActor(next(self._free_nodes).node_id if reserved.gpu else None)

    def call_actor(self, actor, method, arguments, callbacks, returns_reference=False):
        delay, result = 0.002, 0
        if method == "check_node":
            result = WorkerLocation(actor.node_id, ["0"])
        elif method == "load_model":
            result = ({"variant": "plain"}, "stand-in"), None
        elif method == "pop_progress_updates":
            result = dict.fromkeys(actor.task_ids, 0.5)
        elif method == "read_next_shard":
            if arguments:
                [actor.file], actor.shard_indices = arguments[0].files, count()
            index = next(actor.shard_indices)
            is_last = index == SHARDS_PER_FILE - 1
            finished = [FileReadResult(actor.file)] * is_last
            result = ShardReadResult(make_shard(actor.file.uri, index), finished_files=finished, is_last=is_last), None
            delay = self._shard_seconds / 2
        self._schedule(self.get_time() + delay, callbacks.on_result, result)

    def submit_task(self, function, arguments, callbacks, actor=None, node_id=None):
        if actor is None:
            return  # the request for a CPU node
        *_, task_id, shard, _ = arguments
        now = self.get_time()
        actor.free_time = max(actor.free_time, now) + self._shard_seconds
        actor.task_ids.add(task_id)
        finish_time = max(actor.free_time, now + CPU_SHARE * CORES_PER_GPU * self._shard_seconds)
        self._schedule(
            finish_time,
            lambda result: (actor.task_ids.remove(task_id), callbacks.on_result(result)),
            make_write_result(shard),
        )

    def handle_results(self, timeout):
        self.added_seconds["ray.wait"] += self._wait_seconds * len(self._events)
        idle_seconds = min(self._events[0][0] - self.get_time(), timeout) if self._events else timeout
        self.added_seconds["idle"] += max(idle_seconds, 0)
        now = self.get_time()
        while self._events and self._events[0][0] <= now:
            *_, callback, result = heapq.heappop(self._events)
            callback(result)

    def kill_actor(self, actor):
        pass

    def close(self):
        pass

    def _schedule(self, finish_time, callback, result):
        self.added_seconds["Ray calls"] += self._call_seconds
        heapq.heappush(self._events, (finish_time, next(self._event_ids), callback, result))


def score_stand_in_shard(*arguments):
    return make_write_result(arguments[-2])


def measure_ray_costs():
    """Return the driver's CPU seconds, in all its threads, for a task, and for each pending call of a `ray.wait`."""
    from tests.manual.driver_scaling import score_stand_in_shard

    with open_executor(ResourceSettings(address="local", gpus=(0, 0)), False, lambda _: None) as executor:
        encoder = executor.start_actor(SimulatedActor, ("",), ActorResources(), concurrency=1)
        rows, node_id = executor.create_reference(0), executor.list_nodes()[0].node_id
        link = executor.create_reference(EncoderLink(encoder, "key", executor.create_reference(0)))
        for task_count in (10, 1000):
            outcomes, start = [], time.process_time()
            for task_id in range(task_count):
                arguments = (link, task_id, make_shard("a", task_id), rows)
                callbacks = Callbacks(outcomes.append, outcomes.append)
                executor.submit_task(score_stand_in_shard, arguments, callbacks, encoder, node_id)
            while len(outcomes) < task_count:
                time.sleep(1)
                executor.handle_results(0)
            assert all(isinstance(outcome, ShardWriteResult) for outcome in outcomes), outcomes
            call_seconds = (time.process_time() - start) / task_count

        unschedulable = executor.start_actor(SimulatedActor, ("",), ActorResources(gpu=True), concurrency=1)
        for _ in range(2000):
            executor.call_actor(unschedulable, "__ray_ready__", (), callbacks)
        start = time.process_time()
        for _ in range(50):
            executor.handle_results(0)
        return call_seconds, (time.process_time() - start) / 50 / 2000


def simulate_scan(shard_count, executor, directory):
    size = SHARDS_PER_FILE * SHARD_BYTES
    files = [StoredFile(f"s3://dumps/{index}.jsonl.gz", size, "1") for index in range(shard_count // SHARDS_PER_FILE)]
    state_file, stats, reports = StateFile(OutputDirectory(directory, "scores")), RunStats(), []
    state_file.claim_output(datetime.now(UTC))
    tracker, resources = FileProgressTracker(state_file.state, []), ResourceSettings(shard_rows=SHARD_ROWS)
    start = executor.get_time()
    with patch("time.monotonic", executor.get_time):
        job = StubJob(directory)
        score_files(executor, files, job, InputSettings(()), state_file, tracker, resources, stats, reports.append)
    seconds, save_start = executor.get_time() - start, time.thread_time()
    state_file.save_state()
    assert len(state_file.state.get_shard_names()) == shard_count

    first, *_, last = (report for report in reports if 0.2 < report.fraction < 0.8)
    steady_rate = (last.rows - first.rows) / (last.seconds - first.seconds)
    shares = executor.added_seconds | Counter({"dispatcher and state": seconds - executor.added_seconds.total()})
    print(f"{stats.rows_scored:,} rows in {seconds:,.0f} simulated seconds, on {len(stats.encoders)} GPUs")
    print(f"rows per second and GPU: {stats.rows_per_second / GPU_COUNT:,.0f}, steady {steady_rate / GPU_COUNT:,.0f}")
    print("driver:", ", ".join(f"{name} {value / seconds:.0%}" for name, value in shares.items()))
    print(f"last save of the state: {time.thread_time() - save_start:.1f} CPU-seconds")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--shards", type=int, default=250_000)
    parser.add_argument("--rows-per-second", type=int, nargs="+", default=[10_000], help="of one GPU")
    parser.add_argument("--ray-costs", type=float, nargs=2, help="microseconds that an earlier run printed")
    options = parser.parse_args()
    ray_costs = [cost / 1e6 for cost in options.ray_costs] if options.ray_costs else measure_ray_costs()
    print(f"Ray: {ray_costs[0] * 1e6:.0f} microseconds a call, {ray_costs[1] * 1e6:.2f} for each call in a wait")
    for rate in options.rows_per_second:
        with tempfile.TemporaryDirectory() as temporary_directory:
            simulate_scan(options.shards, SimulatedExecutor(rate, *ray_costs), temporary_directory)
