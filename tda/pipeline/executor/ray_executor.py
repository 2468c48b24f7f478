"""The executor that runs actors and tasks on Ray. Import it only after `connect_ray`."""

import os
import signal
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, wraps
from typing import Any, NamedTuple

import ray
from ray.exceptions import ObjectLostError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tda.errors import UsageError
from tda.pipeline.executor.base import (
    ActorResources,
    ArgumentLostError,
    Callbacks,
    Executor,
    NodeResources,
    WorkerLocation,
    WorkerLostError,
)
from tda.pipeline.executor.metrics import RunMetrics
from tda.pipeline.executor.retries import describe_error
from tda.pipeline.state.store import OutputDirectory

GPU_NODE_LABEL = "tda/gpu-node"
# Once the CPU groups are at their limits, Ray's autoscaler would otherwise start GPU nodes for their cores. It also
# never stops a node that has an actor.
NON_GPU_NODE_SELECTOR = {GPU_NODE_LABEL: "!true"}
# Ray aborts the driver if `ray.cancel` runs while the task's reply is being handled. Most tasks finish directly after
# their actor is killed or their run stops, so only those that outlast this delay are cancelled.
_CANCEL_DELAY_SECONDS = 2.0


class _PendingCall(NamedTuple):
    callbacks: Callbacks
    is_task: bool = False
    actor: Any = None
    reference: ray.ObjectRef | None = None


class RayExecutor(Executor):
    def __init__(self, is_cluster: bool) -> None:
        self.is_cluster = is_cluster
        self._driver_node = ray.get_runtime_context().get_node_id()
        self._pending_calls: dict[ray.ObjectRef, _PendingCall] = {}
        self._cancel_queue: deque[tuple[float, ray.ObjectRef]] = deque()  # deadlines of the tasks of killed actors
        self._metrics: RunMetrics | None = None

    def list_nodes(self) -> list[NodeResources]:
        return [
            NodeResources(
                node["NodeID"],
                int(node["Resources"].get("CPU", 0)),
                int(node["Resources"].get("GPU", 0)),
                node["Labels"].get(GPU_NODE_LABEL) == "true",
                int(node["Resources"].get("object_store_memory", 0)),
            )
            for node in ray.nodes()
            if node["Alive"]
        ]

    def create_node_check(self, local_paths: Sequence[str]) -> Callable[[], WorkerLocation]:
        return partial(_check_node, local_paths, self._driver_node)

    def check_nodes(self, local_paths: Sequence[str], timeout: float) -> None:
        check = ray.remote(num_cpus=0)(_check_node)
        checks = [
            check.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node.node_id, soft=True)).remote(
                local_paths, self._driver_node
            )
            for node in self.list_nodes()
            if local_paths and node.node_id != self._driver_node
        ]
        for call in checks:
            try:
                ray.get(call, timeout=timeout)
            except RayError as error:
                if isinstance(cause := convert_ray_error(error), UsageError):
                    raise cause from None

    def start_actor(self, actor_class: type, arguments: tuple, reserved: ActorResources, concurrency: int) -> Any:
        return (
            _make_remote(actor_class)
            .options(
                max_concurrency=concurrency,
                num_gpus=int(reserved.gpu),
                num_cpus=reserved.cores,
                scheduling_strategy="SPREAD",
                label_selector=None if reserved.gpu or reserved.allows_gpu_node else NON_GPU_NODE_SELECTOR,
            )
            .remote(*arguments)
        )

    def kill_actor(self, actor: Any) -> None:
        ray.kill(actor)
        deadline = time.monotonic() + _CANCEL_DELAY_SECONDS
        self._cancel_queue.extend(
            (deadline, call) for call, pending_call in self._pending_calls.items() if pending_call.actor is actor
        )

    def call_actor(
        self, actor: Any, method: str, arguments: tuple, callbacks: Callbacks, returns_reference: bool = False
    ) -> None:
        if returns_reference:
            call, reference = getattr(actor, method).options(num_returns=2).remote(*arguments)
        else:
            call, reference = getattr(actor, method).remote(*arguments), None
        self._pending_calls[call] = _PendingCall(callbacks, reference=reference)

    def submit_task(
        self,
        function: Callable[..., Any],
        arguments: tuple,
        callbacks: Callbacks,
        actor: Any = None,
        node_id: str | None = None,
    ) -> None:
        call = _configure_task(function, node_id).remote(*arguments)
        self._pending_calls[call] = _PendingCall(callbacks, is_task=True, actor=actor)

    def create_reference(self, value: Any) -> Any:
        return ray.put(value)

    def handle_results(self, timeout: float) -> None:
        while self._cancel_queue and self._cancel_queue[0][0] <= time.monotonic():
            if (call := self._cancel_queue.popleft()[1]) in self._pending_calls:
                ray.cancel(call, force=True)
        # The cost of `ray.wait` grows with the pending calls, so one wait serves every call that has finished.
        calls = list(self._pending_calls)
        ready, _ = ray.wait(calls, num_returns=max(len(calls), 1), timeout=0)
        for call in ready or ray.wait(calls, timeout=timeout)[0]:
            callbacks, *_, reference = self._pending_calls.pop(call)
            try:
                result = ray.get(call)
            except RayError as error:
                callbacks.on_error(convert_ray_error(error))
            else:
                callbacks.on_result(result if reference is None else (result, reference))

    def record_metrics(self, output: OutputDirectory, increments: Mapping[str, int], rate: float) -> None:
        self._metrics = self._metrics or RunMetrics(output)
        self._metrics.record(increments, rate)

    def close(self) -> None:
        tasks = [call for call, pending_call in self._pending_calls.items() if pending_call.is_task]
        self._pending_calls.clear()
        _, unfinished = ray.wait(tasks, num_returns=max(len(tasks), 1), timeout=_CANCEL_DELAY_SECONDS)
        for call in unfinished:
            ray.cancel(call)


def convert_ray_error(error: Exception) -> Exception:
    """Return the exception that the remote code raised, or the executor's exception for a failure of Ray's."""
    while isinstance(error, RayTaskError) and isinstance(error.cause, Exception):
        error = error.cause
    if isinstance(error, RayError):
        return (ArgumentLostError if isinstance(error, ObjectLostError) else WorkerLostError)(describe_error(error))
    return error


@cache
def _make_remote(function_or_class: Any) -> Any:
    return ray.remote(function_or_class)


@cache
def _make_cancellable_task(function: Callable[..., Any]) -> Any:
    @wraps(function)
    def run_task(*arguments: Any) -> Any:
        # `ray.cancel` calls the SIGINT handler. A worker has none if a shell script started Ray in the background.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        return function(*arguments)

    return ray.remote(run_task)


@cache
def _configure_task(function: Callable[..., Any], node_id: str | None) -> Any:
    task = _make_cancellable_task(function)
    if node_id is None:
        return task.options(num_cpus=1, max_retries=0, label_selector=NON_GPU_NODE_SELECTOR)
    # The autoscaler ignores a task that waits for a live node.
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=True, _spill_on_unavailable=True)
    return task.options(num_cpus=1, max_retries=0, scheduling_strategy=strategy)


def _check_node(local_paths: Sequence[str], driver_node: str) -> WorkerLocation:
    """Raise UsageError if one of `local_paths` exists on `driver_node` but not on this node."""
    context = ray.get_runtime_context()
    for path in () if context.get_node_id() == driver_node else local_paths:
        if _is_existing_path(path):
            continue
        # An input may have been deleted since it was listed.
        strategy = NodeAffinitySchedulingStrategy(driver_node, soft=False)
        if ray.get(_make_remote(_is_existing_path).options(num_cpus=0, scheduling_strategy=strategy).remote(path)):
            raise UsageError(
                f"the node at {ray.util.get_node_ip_address()} cannot see {path}. On a cluster, inputs and output "
                "must be s3:// paths or be on a file system that every node mounts at the same path."
            )
    return WorkerLocation(context.get_node_id(), context.get_accelerator_ids().get("GPU", []))


def _is_existing_path(path: str) -> bool:
    return os.access(path, os.F_OK)
