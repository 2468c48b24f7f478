"""Plan the number of encoder actors of a run, and the resources of each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tda.errors import UsageError
from tda.pipeline.executor.base import ActorResources, Executor, NodeResources
from tda.pipeline.job import Job
from tda.pipeline.options import ResourceSettings

_CORES_PER_ENCODER = 8  # its threads share one copy of the weights, and one interpreter lock
_CPU_ENCODERS_PER_READER = 4
_READERS_PER_GPU = 2
_SMALL_SHARD_ROWS = 512  # spreads a small input over the cores, and limits the work that a kill discards
_LARGE_INPUT_BYTES = 1 << 30  # above this size, limiting the shard count matters more

# On a cluster without cores, this encoder only makes the autoscaler start a node, whose size then sets the others'.
NODE_PROBE = ActorResources()


@dataclass(frozen=True)
class ResourcePlan:
    """The limits of a run's encoders. Work begins when `min_encoders` of them are scheduled.

    With `max_gpus`, each has one GPU. Otherwise each has up to `encoder_cores`, and all have `total_cores`, if set.
    With `loads_first_alone`, the other models wait for the precision that the first selects and the files it downloads.
    Another encoder starts for every `min_shards_per_encoder` pending shards.
    """

    placement: str
    shard_rows: int
    min_encoders: int = 1
    max_gpus: int = 0
    encoder_cores: int = _CORES_PER_ENCODER
    total_cores: int | None = None
    loads_first_alone: bool = True
    min_shards_per_encoder: int = 1
    reader_resources: ActorResources = field(default_factory=ActorResources)

    def get_max_readers(self, encoder_count: int) -> int:
        return (
            _READERS_PER_GPU * encoder_count if self.max_gpus else math.ceil(encoder_count / _CPU_ENCODERS_PER_READER)
        )

    def list_encoders(self, nodes: Sequence[NodeResources], should_grow: bool = False) -> list[ActorResources]:
        """Return the encoders to run on `nodes`, largest first. With `should_grow`, request twice their cores."""
        if self.max_gpus:
            return [ActorResources(gpu=True)] * self.max_gpus
        core_counts = sorted(
            core_count for node in nodes if not node.is_gpu_node for core_count in self._partition_cores(node.cores)
        )
        if not core_counts:
            return [NODE_PROBE]
        remaining_cores = self.total_cores or sum(core_counts) * (2 if should_grow else 1)
        # Encoders that exceed the current nodes are requests to the autoscaler, in a size that its nodes can provide.
        max_core_count, encoders = core_counts[-1], []
        while remaining_cores:
            core_count = min(core_counts.pop() if core_counts else max_core_count, remaining_cores)
            encoders.append(ActorResources(cores=core_count))
            remaining_cores -= core_count
        return encoders

    def _partition_cores(self, cores: int) -> list[int]:
        """Split `cores` into nearly equal counts of at most `encoder_cores`."""
        encoder_count = -(-cores // self.encoder_cores)
        return [(cores + index) // encoder_count for index in range(encoder_count)]


def plan_resources(executor: Executor, resources: ResourceSettings, job: Job, input_bytes: int) -> ResourcePlan:
    """Return the plan for `job` on the current nodes, using GPUs if the job and `resources` allow it."""
    if resources.placement == "split" and not job.supports_split_placement:
        raise UsageError(
            "this job requires --placement fused: --engine reference needs whole attention maps, and a model "
            "without topology has no CPU step."
        )
    nodes = executor.list_nodes()
    gpu_count = sum(node.gpus for node in nodes)
    min_gpus, max_gpus = resources.gpus or (min(gpu_count, 1), gpu_count)
    if not executor.is_cluster and min_gpus > gpu_count:
        raise UsageError(f"--gpus requests {min_gpus}, but torch finds {gpu_count} here. Lower it, or pass --address.")
    has_small_shards = job.uses_gpus and input_bytes < _LARGE_INPUT_BYTES
    # On a GPU node without an encoder, a reader would prevent the autoscaler from stopping that node.
    uses_all_gpus = job.uses_gpus and max_gpus >= max(gpu_count, 1)
    reader_resources = ActorResources(allows_gpu_node=uses_all_gpus or all(node.is_gpu_node for node in nodes))
    if max_gpus and job.uses_gpus:
        placement = resources.placement or ("split" if job.supports_split_placement else "fused")
        plan = ResourcePlan(
            placement,
            resources.shard_rows or job.large_shard_rows,
            min_gpus,
            max_gpus,
            reader_resources=reader_resources,
        )
        if resources.shard_rows or placement == "fused" or not has_small_shards:
            return plan
        # Each shard has one core, so a GPU needs many at once.
        shard_rows = min(_SMALL_SHARD_ROWS, job.large_shard_rows)
        return replace(plan, shard_rows=shard_rows, min_shards_per_encoder=job.large_shard_rows // shard_rows)

    # A job without a neural model holds the interpreter lock, so each core needs its own process.
    encoder_cores = _CORES_PER_ENCODER if job.uses_gpus else 1
    return ResourcePlan(
        resources.placement or "fused",
        resources.shard_rows or (_SMALL_SHARD_ROWS if has_small_shards else job.large_shard_rows),
        encoder_cores=nodes[0].cores if executor.is_in_process else encoder_cores,
        total_cores=resources.cpus,
        loads_first_alone=job.uses_gpus,
        reader_resources=reader_resources,
    )
