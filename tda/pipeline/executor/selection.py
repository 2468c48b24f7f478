"""Select the executor of a run: the driver's own threads for a small input, and otherwise Ray."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from tda.io.storage import StoredFile
from tda.pipeline.executor.base import Executor
from tda.pipeline.executor.cluster import connect_ray, count_cores, get_cluster_address
from tda.pipeline.executor.in_process import InProcessExecutor
from tda.pipeline.job import MAX_IN_PROCESS_BYTES
from tda.pipeline.options import ResourceSettings
from tda.pipeline.progress import ProgressCallback, RunProgress

_MAX_IN_PROCESS_FILES = 1000
_UNCOMPRESSED_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".md", ".html", ".htm")
_TYPICAL_COMPRESSION_RATIO = 4


def is_small_input(files: Sequence[StoredFile], max_bytes: int = MAX_IN_PROCESS_BYTES) -> bool:
    """Return whether `files` are few, and are estimated to have at most `max_bytes` when decompressed."""
    return len(files) <= _MAX_IN_PROCESS_FILES and max_bytes >= sum(
        file.size * (1 if file.uri.lower().endswith(_UNCOMPRESSED_SUFFIXES) else _TYPICAL_COMPRESSION_RATIO)
        for file in files
    )


def should_use_ray(resources: ResourceSettings, prefers_in_process: bool) -> bool:
    """Return True if `resources` request a cluster, embedded Ray, GPUs or split placement, or the work needs Ray."""
    requests_gpus = resources.gpus not in (None, (0, 0))
    requests_ray = resources.address or get_cluster_address(resources) or resources.placement == "split"
    return bool(requests_ray or requests_gpus or not prefers_in_process)


@contextmanager
def open_executor(
    resources: ResourceSettings, prefers_in_process: bool, on_progress: ProgressCallback
) -> Iterator[Executor]:
    """Yield the executor that `should_use_ray` selects, and cancel its pending calls on exit."""
    executor: Executor
    if should_use_ray(resources, prefers_in_process):
        is_cluster = get_cluster_address(resources) is not None
        on_progress(RunProgress("connecting to the cluster" if is_cluster else "starting Ray"))
        connect_ray(resources)
        from tda.pipeline.executor.ray_executor import RayExecutor  # Ray reads its environment as it is imported

        executor = RayExecutor(is_cluster)
    else:
        executor = InProcessExecutor(resources.cpus or count_cores())
    with closing(executor):
        yield executor
