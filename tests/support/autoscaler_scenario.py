"""Run a filter, a scan and an extraction on Ray's own autoscaler, from zero workers. Start it with `run_isolated`.

The test cluster listens on Ray's default ports, and stops every Ray process that it can see.
"""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from tda.cli import main
from tda.pipeline.executor.cluster import connect_ray
from tda.pipeline.options import ResourceSettings
from tests.support import prose, tiny_models
from tests.support.cli_runner import read_last_summary
from tests.support.flaky_filter import BlockedFilter
from tests.support.pipeline_harness import PipelineHarness, make_texts, read_stored_table
from tests.support.ray_cluster import REPOSITORY, RayTestCluster
from tests.support.stub_job import wait_until

ISOLATE = [
    *("unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && "$@"; exit', "sh"),
]
_MEMORY = {"object_store_memory": 100 << 20}
_AUTOSCALER_ROUNDS_SECONDS = 4


def run_isolated(directory, encoder):
    """Run this module in its own process namespace, and in a network namespace that has only loopback."""
    environment = RayTestCluster(directory).environment | {"RAY_TMPDIR": directory, "HF_HUB_OFFLINE": "1"}
    environment |= {"RAY_health_check_period_ms": "1000", "RAY_metrics_report_interval_ms": "10000"}
    command = [*ISOLATE, sys.executable, "-m", __name__, directory, encoder]
    return subprocess.run(command, env=environment, cwd=REPOSITORY, capture_output=True, text=True, timeout=900)


def start_cluster():
    import yaml
    from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
    from ray.cluster_utils import AutoscalingCluster

    template = yaml.safe_load((REPOSITORY / "infra/aws/cluster.yaml").read_text())["available_node_types"]
    node_types = {
        name: {"resources": resources | _MEMORY, "labels": template[name].get("labels", {}), "max_workers": 2}
        for name, resources in {"cpu": {"CPU": 2}, "gpu": {"CPU": 2, "GPU": 1}}.items()
    } | {"ray.head.default": {"resources": {"CPU": 0}, "max_workers": 0}}
    config = {
        "cluster_name": "test",
        "max_workers": 4,
        "idle_timeout_minutes": 0.2,
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "head_node_id": f"{'f' * 51}00000",
            **dict.fromkeys(("launch_multiple", "use_node_id_as_ip"), True),
            **dict.fromkeys(("disable_node_updaters", "disable_launch_config_check"), True),
        },
        "available_node_types": {
            name: node | {"node_config": {}, "min_workers": 0} for name, node in node_types.items()
        },
        "head_node_type": "ray.head.default",
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{stage}_commands": [] for stage in ("initialization", "setup", "head_setup", "worker_setup")},
        **{f"{node}_start_ray_commands": [] for node in ("head", "worker")},
    }
    AutoscalingConfig(config, skip_content_hash=True)  # the autoscaler would exit silently on an invalid one

    def run_ray_command(command, **options):
        subprocess.run(command + ["--include-dashboard=false"] * ("start" in command), check=True, **options)

    # Ray's wheel lacks the example file on which this method and the provider type `fake_multinode` depend.
    with (
        patch.object(AutoscalingCluster, "_generate_config", return_value=config),
        patch("subprocess.check_call", run_ray_command),
    ):
        AutoscalingCluster({"CPU": 0} | _MEMORY, {}, autoscaler_v2=True).start()
    os.environ["RAY_ADDRESS"] = "127.0.0.1:6379"
    connect_ray(ResourceSettings())


def list_worker_nodes(resource="CPU", includes_dead=False):
    import ray

    return [node["NodeID"] for node in ray.nodes() if node["Resources"].get(resource) and node["Alive"] | includes_dead]


def run_command(*arguments):
    assert not main(list(map(str, arguments)), standalone_mode=False)


def check_filter_backlog_starts_no_gpu_node(directory):
    with ThreadPoolExecutor() as pool, patch("tda.workflows.export.filter.FilterJob", BlockedFilter):
        with patch("tda.workflows.export.runner._MAX_GROUP_FILES", 1):
            filtering = pool.submit(run_command, "filter", directory / "scan", "--out", directory / "filtered")
            try:
                wait_until(lambda: filtering.done() or len(list(directory.glob("blocked worker *"))) >= 4)
                time.sleep(_AUTOSCALER_ROUNDS_SECONDS)  # the CPU group is at its limit, and five more tasks are pending
                assert (len(list_worker_nodes()), list_worker_nodes("GPU")) == (2, [])
            finally:
                (directory / "resume").touch()
        filtering.result()
    assert len(list((directory / "filtered").glob("*/*.txt"))) == 12


def check_scan_scales_up_and_survives_node_loss(directory):
    harness = PipelineHarness(directory / "stub", directory / "logs")
    # Growth depends on the estimated time left, so the file must be much larger than the reader's buffer.
    files = {"a.jsonl": [*make_texts("a", 8), *make_texts("blocked".ljust(10_000, "."), 400)]}
    harness.write_input("a.jsonl", files["a.jsonl"])
    with ThreadPoolExecutor() as pool:
        scanning = pool.submit(harness.run)
        try:
            wait_until(lambda: scanning.done() or len(list(harness.log_directory.glob("blocked encoder *"))) == 2)
            time.sleep(_AUTOSCALER_ROUNDS_SECONDS)
            assert (len(list_worker_nodes()), list_worker_nodes("GPU")) == (2, [])
            encoder = psutil.Process(int(next(harness.log_directory.glob("blocked encoder *")).name.split()[-1]))
            raylet = next(parent for parent in encoder.parents() if parent.name() == "raylet")
            for process in (*raylet.children(recursive=True), raylet):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        finally:
            (harness.log_directory / "resume").touch()
    summary = scanning.result()
    assert summary.complete
    assert {encoder["threads"] for encoder in summary.work.encoders} == {2}
    harness.assert_stored_rows(files)


def check_extraction_starts_gpu_node(directory, encoder):
    (directory / "labelled.jsonl").write_bytes(tiny_models.make_json_lines(range(20)))
    output = directory / "features"
    run_command("extract", directory / "labelled.jsonl", "--out", output, "--encoder", encoder, "--gpus", 1)
    work = read_last_summary(output)["work"]
    assert work["placement"] == "split"
    assert work["encoders"][0]["node"] in list_worker_nodes("GPU", includes_dead=True)
    assert len(read_stored_table(str(output), "features")) == 20


def run_scenario(directory, encoder):
    assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"]
    assert psutil.Process().ppid() == 1
    (directory / "in").mkdir()
    for index in range(12):
        (directory / "in" / f"{index}.txt").write_text(f"{prose.HUMAN} {index}")
    run_command("scan", directory / "in", "--out", directory / "scan", "--detector", "fast")

    start_cluster()
    assert list_worker_nodes() == []
    check_filter_backlog_starts_no_gpu_node(directory)
    wait_until(lambda: not list_worker_nodes(), poll_interval=0.5)
    check_scan_scales_up_and_survives_node_loss(directory)
    assert list_worker_nodes("GPU", includes_dead=True) == []
    check_extraction_starts_gpu_node(directory, encoder)
    wait_until(lambda: not list_worker_nodes(), poll_interval=0.5)


if __name__ == "__main__":
    run_scenario(Path(sys.argv[1]), sys.argv[2])
