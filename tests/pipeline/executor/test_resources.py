from types import SimpleNamespace

import pytest

from tda.pipeline.executor.base import NodeResources
from tda.pipeline.executor.resources import NODE_PROBE, plan_resources
from tda.pipeline.options import ResourceSettings
from tda.pipeline.progress import RunProgress

HEAD, CPU_NODE, GPU_NODE = NodeResources("h", 0, 0), NodeResources("c", 12, 0), NodeResources("g", 32, 1, True)


def make_plan(nodes, uses_gpus=True, **options):
    executor = SimpleNamespace(list_nodes=lambda: nodes, is_cluster=True, is_in_process=False)
    job = SimpleNamespace(uses_gpus=uses_gpus, supports_split_placement=uses_gpus, large_shard_rows=4096)
    return plan_resources(executor, ResourceSettings(**options), job, input_bytes=1 << 20)


def list_core_counts(plan, nodes, should_grow=False):
    return [encoder.cores for encoder in plan.list_encoders(nodes, should_grow)]


def test_empty_cluster_sizes_encoders_by_its_first_node():
    plan = make_plan([HEAD])
    assert plan.list_encoders([HEAD]) == [NODE_PROBE]
    assert list_core_counts(plan, [HEAD, CPU_NODE]) == [6, 6]
    assert list_core_counts(plan, [HEAD, CPU_NODE], should_grow=True) == [6] * 4
    assert list_core_counts(make_plan([HEAD], cpus=64), [HEAD, CPU_NODE]) == [6] * 10 + [4]


def test_job_without_neural_model_has_one_process_per_core_outside_gpu_nodes():
    nodes = [HEAD, CPU_NODE, GPU_NODE]
    plan = make_plan(nodes, uses_gpus=False)
    assert (list_core_counts(plan, nodes), plan.shard_rows, plan.get_max_readers(12)) == ([1] * 12, 4096, 3)


@pytest.mark.parametrize(
    ("nodes", "options", "expected"),
    [
        ([HEAD, GPU_NODE], {}, True),
        ([HEAD], {"gpus": (1, 4)}, True),
        ([HEAD, GPU_NODE, GPU_NODE], {"gpus": (1, 1)}, False),
        ([HEAD, CPU_NODE], {}, False),
        ([HEAD, CPU_NODE, GPU_NODE], {"gpus": (0, 0)}, False),
        ([HEAD, CPU_NODE, GPU_NODE], {"uses_gpus": False}, False),
        ([GPU_NODE, GPU_NODE], {"gpus": (1, 1)}, True),
    ],
)
def test_readers_avoid_gpu_nodes_that_the_run_may_leave_idle(nodes, options, expected):
    assert make_plan(nodes, **options).reader_resources.allows_gpu_node == expected


def test_time_estimate_waits_until_finished_work_outweighs_running_work():
    assert RunProgress("working", rows=5, fraction=0.001, seconds=4, pending_fraction=0.9).remaining_seconds is None
    progress = RunProgress("working", rows=5, fraction=0.25, seconds=10, pending_fraction=0.2)
    assert progress.remaining_seconds == pytest.approx(30)
