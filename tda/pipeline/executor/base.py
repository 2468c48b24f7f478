"""The interface between the driver's event loop and the workers, which are Ray processes or threads of the driver."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tda.errors import TdaError
from tda.io.storage import StoredFile, is_s3
from tda.pipeline.state.store import OutputDirectory

POLL_INTERVAL_SECONDS = 0.5


class WorkerLostError(TdaError):
    """The process that ran a call crashed or was killed."""


class ArgumentLostError(TdaError):
    """An argument of a call was lost with the node that stored it."""


class WorkerTimeoutError(TdaError):
    """No worker became available within `ResourceSettings.wait_seconds`."""


@dataclass(frozen=True)
class ActorResources:
    """A GPU, or a number of CPU cores. An actor without a GPU runs on a GPU node only if `allows_gpu_node` is set."""

    gpu: bool = False
    cores: int = 0
    allows_gpu_node: bool = False


class NodeResources(NamedTuple):
    """The resources of a live node. `is_gpu_node` is true if the node is reserved for runs that use its GPUs."""

    node_id: str
    cores: int
    gpus: int
    is_gpu_node: bool = False
    object_store_bytes: int = 0


class WorkerLocation(NamedTuple):
    """The node of an actor, and the ids of the GPUs assigned to it."""

    node_id: str
    gpus: list[str]


class Callbacks(NamedTuple):
    """The handlers of one call. `on_error` receives the call's own exception, or one of those in this module."""

    on_result: Callable[[Any], None]
    on_error: Callable[[Exception], None]


class Executor(ABC):
    """Start actors and tasks. Their callbacks run in the driver's thread, in `handle_results`."""

    is_in_process: bool = False
    is_cluster: bool = False  # whether other jobs may hold resources, and an autoscaler may add nodes

    @abstractmethod
    def list_nodes(self) -> list[NodeResources]: ...

    @abstractmethod
    def create_node_check(self, local_paths: Sequence[str]) -> Callable[[], WorkerLocation]:
        """Return a function for workers, which raises UsageError if their node cannot see one of `local_paths`."""

    def check_nodes(self, local_paths: Sequence[str], timeout: float) -> None:  # noqa: B027
        """Raise UsageError if a current node cannot see one of `local_paths`."""

    @abstractmethod
    def start_actor(self, actor_class: type, arguments: tuple, reserved: ActorResources, concurrency: int) -> Any:
        """Return the handle of a new actor that runs up to `concurrency` calls at once."""

    @abstractmethod
    def kill_actor(self, actor: Any) -> None:
        """Stop `actor`. Its pending calls fail with WorkerLostError."""

    @abstractmethod
    def call_actor(
        self, actor: Any, method: str, arguments: tuple, callbacks: Callbacks, returns_reference: bool = False
    ) -> None:
        """Call a method of `actor`.

        With `returns_reference`, the method returns a pair, whose second item reaches `on_result` as a reference.
        """

    @abstractmethod
    def submit_task(
        self,
        function: Callable[..., Any],
        arguments: tuple,
        callbacks: Callbacks,
        actor: Any = None,
        node_id: str | None = None,
    ) -> None:
        """Call `function` on one core: preferably of `node_id`, and without it never of a GPU node.

        The task is not retried, and is killed soon after `actor` unless it has finished by then.
        """

    def create_reference(self, value: Any) -> Any:
        """Store `value` once for many calls. A reference among a call's `arguments` is replaced by its value."""
        return value

    @abstractmethod
    def handle_results(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for a call to finish, then run the callbacks of all finished calls."""

    def record_metrics(self, output: OutputDirectory, increments: Mapping[str, int], rate: float) -> None:  # noqa: B027
        """Add `increments` to the counters of `output`, and set its `rate` in rows per second."""

    @abstractmethod
    def close(self) -> None:
        """Cancel the pending calls, without running their callbacks."""


def get_local_paths(output: OutputDirectory, files: Sequence[StoredFile]) -> tuple[str, ...]:
    """Return the local paths that each node must check: the state file, and the first and last local input."""
    inputs = [file.uri for file in files if not is_s3(file.uri)]
    return (*([] if is_s3(output.uri) else [output.state_uri]), *inputs[:1], *inputs[-1:])
