"""Load a detector once per worker process, within the cores and GPUs allocated to the worker."""

import os
import pickle
import sys
from functools import lru_cache

from threadpoolctl import threadpool_limits

from tda.detectors.detector import Detector
from tda.pipeline.executor.cluster import get_worker_resources

_MAX_CACHED_DETECTORS = 4


def get_worker_detector(pickled_detector: bytes, thread_count: int | None) -> Detector:
    """Return this process's instance of the detector. All unpickled copies of a scorer share its models."""
    # A forked child inherits the cache, but not the threads of the detectors in it.
    return _load_detector(pickled_detector, thread_count, os.getpid())


@lru_cache(maxsize=_MAX_CACHED_DETECTORS)
def _load_detector(pickled_detector: bytes, thread_count: int | None, _process_id: int) -> Detector:
    ray_resources = get_worker_resources()
    if ray_resources is not None and not ray_resources.get("GPU"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray leaves the node's GPUs visible to a worker that has none
    detector: Detector = pickle.loads(pickled_detector)
    if thread_count := thread_count or _get_worker_core_count(ray_resources):
        _limit_threads(thread_count, uses_torch=detector.uses_gpus)
    return detector


def _get_worker_core_count(ray_resources: dict[str, float] | None) -> int | None:
    """Return the worker's core count, or None outside a worker, where thread settings stay unchanged."""
    if ray_resources is not None:
        return max(int(ray_resources.get("CPU", 1)), 1)
    if (cores_per_task := int(os.environ.get("DATATROVE_CPUS_PER_TASK", "0"))) > 0:
        return cores_per_task
    # A process pool does not expose its size to its workers. datasets and datatrove use the package `multiprocess`.
    pool_modules = filter(None, map(sys.modules.get, ("multiprocessing", "multiprocess")))
    return 1 if any(module.parent_process() for module in pool_modules) else None


def _limit_threads(thread_count: int, uses_torch: bool) -> None:
    os.environ["RAYON_NUM_THREADS"] = str(thread_count)  # the tokenizer's pool
    threadpool_limits(thread_count)
    if uses_torch:
        import torch

        torch.set_num_threads(thread_count)
