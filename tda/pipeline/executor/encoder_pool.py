"""The driver's pool of encoder actors: started on demand, replaced after a crash, and awaited with a timeout."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from uuid import uuid4

from tda.errors import TdaError
from tda.pipeline.executor.actors import EncoderActor, EncoderLink, RunContext
from tda.pipeline.executor.base import (
    ActorResources,
    Callbacks,
    Executor,
    WorkerLocation,
    WorkerLostError,
    WorkerTimeoutError,
)
from tda.pipeline.executor.resources import NODE_PROBE, ResourcePlan
from tda.pipeline.executor.retries import MAX_ATTEMPTS, describe_error
from tda.pipeline.state.fingerprint import Settings

_CALLS_PER_ENCODER = 2  # one call prepares its input or stores its output while the other uses the model
_TASKS_PER_LOCAL_CORE = 1.25  # a task gives up its core while it waits for the encoder
_TASKS_PER_REMOTE_CORE = 2  # the queued ones make the autoscaler add CPU nodes
_RESPONSE_STORE_FRACTION = 0.5  # of a node's object store, which also holds rows
_MAX_PROCESS_START_SECONDS = 30  # on a cluster, a longer start means that other jobs hold the resources
_STALL_TIMEOUT_SECONDS = 1800
_LOAD_TIMEOUT_SECONDS = 1800
_MIN_FIRST_BATCH_TIMEOUT_SECONDS = 300  # a new CPU worker may have to compile the kernels
_NODE_REFRESH_SECONDS = 2
_MAX_POLLS_PER_ROUND = 8  # a poll costs the driver as much as a shard does


@dataclass(eq=False)
class EncoderActorState:
    """The driver's state for one encoder actor. `stage` is `waiting`, `scheduled`, `loading` or `ready`, in order.

    `shard_progress` has the completed fraction of each assigned shard, by task id. With split placement, up to
    `max_local_shards` of them run on the actor's node, and each may hold `max_shard_response_bytes` of the actor's
    responses. `is_paused` holds back new shards until a poll succeeds.
    """

    actor: Any
    resources: ActorResources
    stage: str = "waiting"
    location: WorkerLocation = field(default_factory=lambda: WorkerLocation("", []))
    threads: int = 1
    link: Any = None  # a reference to its EncoderLink
    max_shards: int = _CALLS_PER_ENCODER
    max_local_shards: int = 0
    max_shard_response_bytes: float = math.inf
    local_shard_count: int = 0
    exclusive: bool = False
    is_paused: bool = False
    is_poll_pending: bool = False
    last_poll_time: float = 0
    shard_progress: dict[int, float] = field(default_factory=dict)
    last_progress_time: float = field(default_factory=time.monotonic)

    @property
    def shard_count(self) -> int:
        return len(self.shard_progress)


class EncoderActorPool:
    """The encoder actors of a run. `on_loaded` receives each model's settings and description."""

    def __init__(
        self,
        executor: Executor,
        run_context: RunContext,
        resource_plan: ResourcePlan,
        settings: Settings | None,
        on_loaded: Callable[[Settings, dict[str, Any]], None],
    ) -> None:
        self._executor, self._run_context, self._resource_plan = executor, run_context, resource_plan
        self._settings, self._on_loaded = settings, on_loaded
        self._min_encoders = resource_plan.min_encoders
        self._wait_start_time: float | None = None
        self._start_failure_count = self._load_timeout_count = 0
        self._should_grow, self._work_key = False, uuid4().hex
        self.is_split = resource_plan.placement == "split"
        self.encoders: list[EncoderActorState] = []
        self.first_load_time: float | None = None
        self._refresh_plan()

    @property
    def stage(self) -> str:
        if self._wait_start_time:
            wait_seconds = time.monotonic() - self._wait_start_time
            if self._lacks_resources() or (self._executor.is_cluster and wait_seconds > _MAX_PROCESS_START_SECONDS):
                return f"waiting for {self._describe_required_resources()}"
        if self.first_load_time:
            return "working"
        return "loading the model" if self.encoders else "reading"

    @property
    def max_pending_shards(self) -> int:
        """The number of shards that keeps the current encoders busy, and starts all planned ones."""
        queued_count = len(self.planned_encoders) * self._resource_plan.min_shards_per_encoder
        unstarted_count = max(len(self.planned_encoders) - len(self.encoders), 0)
        running_count = sum(encoder.max_shards for encoder in self.encoders) + _CALLS_PER_ENCODER * unstarted_count
        return queued_count + running_count

    def scale_up(self, shard_count: int) -> None:
        """Start the encoders that `shard_count` pending shards need, and load the scheduled ones' models.

        Raise TdaError if fewer than the minimum number of encoders are scheduled within `wait_seconds`.
        """
        if shard_count:
            needed_count = math.ceil(shard_count / self._resource_plan.min_shards_per_encoder)
            target_count = min(max(needed_count, self._min_encoders), len(self.planned_encoders))
            self._start_encoders(target_count - len(self.encoders))
        scheduled = [encoder for encoder in self.encoders if encoder.stage != "waiting"]
        if shard_count and len(scheduled) < self._min_encoders:
            self._wait_start_time = self._wait_start_time or time.monotonic()
            timeout = self._run_context.resources.wait_seconds
            if time.monotonic() - self._wait_start_time > timeout:
                raise TdaError(
                    f"waited {timeout:g} seconds for {self._describe_required_resources()}, and got {len(scheduled)}. "
                    "Check the cluster's limits and its other jobs, or raise --gpu-wait."
                )
            return
        self._wait_start_time = None
        if scheduled:
            self._min_encoders = 1
        loads_alone = self._resource_plan.loads_first_alone and not self.first_load_time
        for encoder in scheduled:
            if encoder.stage == "scheduled" and not (
                loads_alone and any(other.stage == "loading" for other in scheduled)
            ):
                self._load_model(encoder)

    def request_growth(self) -> None:
        """From now on, request more cores than the cluster has, so that its autoscaler adds nodes."""
        if self._should_grow or not self._executor.is_cluster or self._run_context.resources.cpus:
            return
        self._should_grow = True
        if self.is_split:
            # An empty task starts the first CPU node. A shard could wait for ever, if the cluster cannot add one.
            self._executor.submit_task(_do_nothing, (), Callbacks(_do_nothing, _do_nothing))

    def find_available_encoder(self, exclusive: bool, queued_count: int) -> EncoderActorState | None:
        """Return the ready encoder with the fewest shards, or None if none can accept a shard.

        An encoder gets no second shard if `exclusive` is set, or if the starting encoders can take all `queued_count`
        shards with fused placement.
        """
        available = [
            encoder
            for encoder in self.encoders
            if encoder.shard_count < encoder.max_shards
            and encoder.stage == "ready"
            and not (encoder.exclusive or encoder.is_paused)
        ]
        encoder = min(available, key=lambda other: other.shard_count, default=None)
        if not encoder or not encoder.shard_count:
            return encoder
        starting_count = sum(other.stage in ("scheduled", "loading") for other in self.encoders)
        return None if exclusive or (queued_count <= starting_count and not self.is_split) else encoder

    def poll_encoders(self) -> None:
        """Refresh some encoders' `shard_progress`, and remove the encoders that have stalled or crashed while idle."""

        def on_polled(encoder: EncoderActorState, was_paused: bool, updates: dict[int, float]) -> None:
            for task_id in updates.keys() & encoder.shard_progress.keys():
                encoder.shard_progress[task_id], encoder.last_progress_time = updates[task_id], time.monotonic()
            encoder.is_poll_pending, encoder.is_paused = False, encoder.is_paused and not was_paused

        now = time.monotonic()
        if self._executor.is_cluster and now >= self._next_refresh_time:
            self._refresh_plan()
        for encoder in self.encoders.copy():
            if encoder.stage == "loading":
                self._check_load_timeout(encoder, now - encoder.last_progress_time)
            elif encoder.shard_count:
                self._check_stall_timeout(encoder, now - encoder.last_progress_time)
            else:
                encoder.last_progress_time = now
        ready = [encoder for encoder in self.encoders if encoder.stage == "ready" and not encoder.is_poll_pending]
        ready.sort(key=lambda encoder: (not encoder.is_paused, encoder.last_poll_time))
        for encoder in ready[:_MAX_POLLS_PER_ROUND]:
            encoder.is_poll_pending, encoder.last_poll_time = True, now
            callbacks = Callbacks(partial(on_polled, encoder, encoder.is_paused), partial(self.remove_encoder, encoder))
            self._executor.call_actor(encoder.actor, "pop_progress_updates", (), callbacks)

    def remove_encoder(self, encoder: EncoderActorState, _error: Exception | None = None) -> None:
        if encoder in self.encoders:
            self._executor.kill_actor(encoder.actor)
            self.encoders.remove(encoder)

    def close(self) -> None:
        for encoder in self.encoders.copy():
            self.remove_encoder(encoder)

    def _refresh_plan(self) -> None:
        """Plan the encoders for the current nodes, and withdraw the unscheduled ones that the new plan lacks."""
        self._next_refresh_time = time.monotonic() + _NODE_REFRESH_SECONDS
        self._nodes = self._executor.list_nodes()
        self.planned_encoders = self._resource_plan.list_encoders(self._nodes, self._should_grow)
        excess = Counter(encoder.resources for encoder in self.encoders) - Counter(self.planned_encoders)
        for encoder in self.encoders[::-1]:
            if encoder.stage == "waiting" and excess[encoder.resources]:
                excess[encoder.resources] -= 1
                self.remove_encoder(encoder)
        self._divide_nodes()

    def _divide_nodes(self) -> None:
        """With split placement, give each encoder its part of its own node, and of the nodes without encoders."""
        scheduled = [encoder for encoder in self.encoders if encoder.stage != "waiting"]
        if not self.is_split or not scheduled:
            return
        encoder_counts = Counter(encoder.location.node_id for encoder in scheduled)
        cores_by_node = {node.node_id: node.cores for node in self._nodes}
        store_bytes_by_node = {node.node_id: node.object_store_bytes for node in self._nodes}
        remote_cores = sum(node.cores for node in self._nodes if not (node.is_gpu_node or encoder_counts[node.node_id]))
        max_remote_shards = math.ceil(_TASKS_PER_REMOTE_CORE * remote_cores / len(scheduled))
        for encoder in scheduled:
            node_id = encoder.location.node_id
            local_cores = cores_by_node.get(node_id, 0) / encoder_counts[node_id]
            encoder.max_local_shards = math.ceil(_TASKS_PER_LOCAL_CORE * local_cores)
            encoder.max_shards = max(encoder.max_local_shards + max_remote_shards, 1)
            if self._executor.is_cluster and (total_cores := self._run_context.resources.cpus):
                encoder.max_shards = min(encoder.max_shards, math.ceil(total_cores / len(scheduled)))
            if store_bytes := store_bytes_by_node.get(node_id):
                response_bytes = _RESPONSE_STORE_FRACTION * store_bytes / encoder_counts[node_id]
                encoder.max_shard_response_bytes = response_bytes / encoder.max_shards

    def _start_encoders(self, count: int) -> None:
        if count <= 0:
            return
        unassigned = Counter(self.planned_encoders) - Counter(encoder.resources for encoder in self.encoders)
        placement, total_cores = self._resource_plan.placement, self._resource_plan.total_cores
        for resources in list(unassigned.elements())[:count]:
            if total_cores and resources.cores + sum(other.resources.cores for other in self.encoders) > total_cores:
                continue
            # A split encoder reserves no core, so that its CPU tasks cannot starve.
            reserved = resources if placement == "fused" else ActorResources(resources.gpu)
            actor = self._executor.start_actor(
                EncoderActor,
                (self._run_context, placement),
                ActorResources(cores=1) if resources == NODE_PROBE else reserved,
                concurrency=_CALLS_PER_ENCODER + 1,
            )
            encoder = EncoderActorState(actor, resources)
            self.encoders.append(encoder)
            callbacks = Callbacks(partial(self._on_scheduled, encoder), partial(self._on_start_failed, encoder))
            self._executor.call_actor(actor, "check_node", (), callbacks)

    def _on_scheduled(self, encoder: EncoderActorState, location: WorkerLocation) -> None:
        if encoder.resources == NODE_PROBE:
            self.remove_encoder(encoder)
        else:
            encoder.stage, encoder.location = "scheduled", location
        if encoder.resources == NODE_PROBE or all(node.node_id != location.node_id for node in self._nodes):
            self._refresh_plan()

    def _load_model(self, encoder: EncoderActorState) -> None:
        node = next((node for node in self._nodes if node.node_id == encoder.location.node_id), None)
        encoder.threads = encoder.resources.cores or max(node.cores // node.gpus if node else 0, 1)
        encoder.stage, encoder.last_progress_time = "loading", time.monotonic()
        if self._executor.is_in_process and self._run_context.resources.gpus is None:
            device = None
        else:
            device = "assigned" if encoder.resources.gpu else "cpu"
        callbacks = Callbacks(partial(self._on_model_loaded, encoder), partial(self._on_start_failed, encoder))
        arguments = (self._settings, encoder.threads, device)
        self._executor.call_actor(encoder.actor, "load_model", arguments, callbacks, returns_reference=True)

    def _check_stall_timeout(self, encoder: EncoderActorState, idle_seconds: float) -> None:
        if not self.is_split or any(encoder.shard_progress.values()):
            if idle_seconds > _STALL_TIMEOUT_SECONDS:
                self.remove_encoder(encoder)
        elif idle_seconds > (
            timeout := max(self._run_context.resources.wait_seconds, _MIN_FIRST_BATCH_TIMEOUT_SECONDS)
        ):
            self.remove_encoder(encoder)
            raise WorkerTimeoutError(
                f"no CPU worker finished a batch within {timeout:g} seconds. "
                "Add CPU cores to the cluster, raise --gpu-wait, or pass --placement fused."
            )

    def _check_load_timeout(self, encoder: EncoderActorState, load_seconds: float) -> None:
        timeout = max(_LOAD_TIMEOUT_SECONDS, self._run_context.resources.wait_seconds)
        if load_seconds <= timeout:
            return
        self.remove_encoder(encoder)
        self._load_timeout_count += 1
        has_ready_encoder = any(other.stage == "ready" for other in self.encoders)
        if self._load_timeout_count >= MAX_ATTEMPTS and not has_ready_encoder:
            raise TdaError(
                f"the model did not load within {timeout:g} seconds, in {MAX_ATTEMPTS} attempts. Check the connection "
                "to the model hub and the output, or raise --gpu-wait above that timeout."
            )

    def _on_model_loaded(self, encoder: EncoderActorState, result: tuple[tuple[Settings, str], Any]) -> None:
        (settings, device), work_reference = result
        if self.is_split:
            encoder.link = self._executor.create_reference(EncoderLink(encoder.actor, self._work_key, work_reference))
        node_id, gpus = encoder.location
        self._on_loaded(settings, {"node": node_id, "device": device, "gpus": gpus, "threads": encoder.threads})
        self._settings, encoder.stage = settings, "ready"
        self._divide_nodes()
        self._start_failure_count = self._load_timeout_count = 0
        self.first_load_time = self.first_load_time or time.monotonic()

    def _on_start_failed(self, encoder: EncoderActorState, error: Exception) -> None:
        if encoder not in self.encoders:
            return
        is_lost = isinstance(error, WorkerLostError)
        if isinstance(error, TdaError) and not is_lost:
            raise error
        self.remove_encoder(encoder)
        self._start_failure_count += 1
        if not is_lost or self._start_failure_count >= MAX_ATTEMPTS * len(self.planned_encoders):
            raise TdaError(
                f"an encoder could not start ({describe_error(error)}). "
                "Check that each node has this version of tda installed, and enough memory for the model."
            )

    def _lacks_resources(self) -> bool:
        if self._resource_plan.max_gpus:
            return sum(node.gpus for node in self._nodes) < self._min_encoders
        return self.planned_encoders == [NODE_PROBE]

    def _describe_required_resources(self) -> str:
        if self._resource_plan.max_gpus:
            return f"{self._min_encoders} GPU{'s' * (self._min_encoders > 1)}"
        return "a node with free cores"


def _do_nothing(*_: object) -> None:
    pass
