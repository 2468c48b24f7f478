"""The executor for small inputs: each call runs in a thread of the driver, and Ray is not imported."""

import contextvars
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from tda.pipeline.executor.base import (
    ActorResources,
    Callbacks,
    Executor,
    NodeResources,
    WorkerLocation,
    WorkerLostError,
)

_CLOSE_TIMEOUT_SECONDS = 10


@dataclass(eq=False)
class _Call:
    actor: Any
    callbacks: Callbacks
    result: Any = None
    error: BaseException | None = None


class InProcessExecutor(Executor):
    """A thread cannot be killed, so `kill_actor` calls the actor's `cancel` method and abandons its calls."""

    is_in_process = True

    def __init__(self, core_count: int) -> None:
        self._node = NodeResources(socket.gethostname(), core_count, gpus=0)
        self._pending_calls: set[_Call] = set()
        self._finished_calls: SimpleQueue[_Call] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def list_nodes(self) -> list[NodeResources]:
        return [self._node]

    def create_node_check(self, local_paths: Sequence[str]) -> Callable[[], WorkerLocation]:
        return partial(WorkerLocation, self._node.node_id, [])

    def start_actor(self, actor_class: type, arguments: tuple, reserved: ActorResources, concurrency: int) -> Any:
        return actor_class(*arguments)

    def kill_actor(self, actor: Any) -> None:
        actor.cancel()
        for call in [call for call in self._pending_calls if call.actor is actor]:
            self._pending_calls.remove(call)
            failed_call = _Call(None, call.callbacks, error=WorkerLostError("the call was cancelled"))
            self._pending_calls.add(failed_call)
            self._finished_calls.put(failed_call)

    def call_actor(
        self, actor: Any, method: str, arguments: tuple, callbacks: Callbacks, returns_reference: bool = False
    ) -> None:
        self._start_call(_Call(actor, callbacks), partial(getattr(actor, method), *arguments))

    def submit_task(
        self,
        function: Callable[..., Any],
        arguments: tuple,
        callbacks: Callbacks,
        actor: Any = None,
        node_id: str | None = None,
    ) -> None:
        self._start_call(_Call(actor, callbacks), partial(function, *arguments))

    def handle_results(self, timeout: float) -> None:
        while True:
            try:
                call = self._finished_calls.get(timeout=timeout)
            except Empty:
                return
            timeout = 0
            if call not in self._pending_calls:
                continue
            self._pending_calls.remove(call)
            if call.error is None:
                call.callbacks.on_result(call.result)
            elif isinstance(call.error, Exception):
                call.callbacks.on_error(call.error)
            else:
                raise call.error

    def close(self) -> None:
        """Wait for the threads, up to a timeout, so that none is writing a file when the process exits."""
        self._pending_calls.clear()
        deadline = time.monotonic() + _CLOSE_TIMEOUT_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _start_call(self, call: _Call, function: Callable[[], Any]) -> None:
        def run_call() -> None:
            try:
                call.result = function()
            except BaseException as error:
                call.error = error
            self._finished_calls.put(call)

        self._pending_calls.add(call)
        # Unlike a pool's threads, a daemon thread that is blocked on storage does not prevent the process's exit.
        thread = threading.Thread(target=run_call, daemon=True, context=contextvars.copy_context())
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
