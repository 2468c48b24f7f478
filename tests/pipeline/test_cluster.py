"""Runs on a real multi-node Ray cluster with logical GPUs."""

import json
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import tiny_models
from tests.support.manual_parser import find_block
from tests.support.pipeline_harness import PipelineHarness, make_texts, read_stored_table
from tests.support.ray_cluster import RAY, REPOSITORY, kill_process_tree, start_ray_cluster
from tests.support.stub_job import wait_for_file, wait_until

pytestmark = pytest.mark.ray

_PLACEMENT_SCRIPT = """
import sys, ray
from tda.pipeline.executor.base import ActorResources
from tda.pipeline.executor.cluster import connect_ray
from tda.pipeline.executor.ray_executor import RayExecutor
from tda.pipeline.options import ResourceSettings

class LabelReader:
    def is_on_gpu_node(self):
        return "tda/gpu-node" in ray.get_runtime_context().get_node_labels()

connect_ray(ResourceSettings(address=sys.argv[1]))
actors = [RayExecutor(True).start_actor(LabelReader, (), ActorResources(), 1) for _ in range(4)]
assert not any(ray.get([actor.is_on_gpu_node.remote() for actor in actors]))
"""


@pytest.fixture(scope="module")
def cluster():
    with start_ray_cluster(head_cpus=1) as started:
        yield started


@pytest.fixture
def harness(tmp_path, s3):
    return PipelineHarness(s3.uri, tmp_path / "logs", s3.endpoint)


@pytest.fixture
def start_driver(cluster):
    """Provide a function that starts the stub job's driver in a subprocess."""
    drivers = []

    def start_process(harness, **resources):
        arguments = [harness.input.removesuffix("/in"), str(harness.log_directory), harness.endpoint]
        arguments.append({"address": cluster.address, **resources})
        command = [sys.executable, "-m", "tests.support.pipeline_harness", json.dumps(arguments)]
        drivers.append(subprocess.Popen(command, env=cluster.environment, stdout=subprocess.PIPE))
        return drivers[-1]

    yield start_process
    for driver in drivers:
        if driver.poll() is None:
            kill_process_tree(driver)


def wait_for_result(driver):
    """Wait for `driver` and return its JSON result, skipping the cluster events that Ray prints."""
    [line] = [line for line in driver.communicate(timeout=300)[0].splitlines() if line.startswith(b"{")]
    return json.loads(line)


def test_run_waits_for_gpu_node_and_sends_cpu_tasks_to_other_node(cluster, harness, start_driver):
    files = {"a.jsonl": make_texts("paired", 32)}
    harness.write_input("a.jsonl", files["a.jsonl"])
    driver = start_driver(harness, gpus=(1, 3))
    wait_for_file(harness.log_directory / "waiting for 1 GPU")
    assert (driver.poll(), harness.pop_load_count()) == (None, 0)
    assert (harness.log_directory / "connecting to the cluster").exists()
    with cluster.start_node(cpus=1, gpus=1):
        work = wait_for_result(driver)["work"]

    [encoder] = work["encoders"]
    assert (work["placement"], encoder["gpus"]) == ("split", ["0"])
    assert len(work["cpu_steps_by_node"]) == 2
    assert encoder["node"] in work["cpu_steps_by_node"]
    # Half of the node's object store is for 4 shards, each of which holds 3 batches.
    assert set(map(float, (harness.log_directory / "batch limits").read_text().split())) == {(100 << 20) / 4 / 3}
    harness.assert_stored_rows(files)


def test_actor_without_resources_avoids_gpu_node(cluster):
    with cluster.start_node(cpus=1, gpus=1, labels={"tda/gpu-node": "true"}):
        command = [sys.executable, "-c", _PLACEMENT_SCRIPT, cluster.address]
        subprocess.run(command, env=cluster.environment, check=True, timeout=300)


def test_connect_error_names_unreachable_address(harness, start_driver):
    harness.write_input("a.jsonl", ["a"])
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert (
            f"cannot connect to a Ray cluster at {address}"
            in wait_for_result(start_driver(harness, address=address))["error"]
        )


def test_gpu_timeout_fails_run_without_cpu_fallback(harness, start_driver):
    harness.write_input("a.jsonl", ["a"])
    [failure] = wait_for_result(start_driver(harness, gpus=(2, 2), wait_seconds=1))["failures"]
    assert "waited 1 seconds for 2 GPUs, and got 0" in failure["message"]
    assert harness.pop_load_count() == 0


def test_run_uses_one_encoder_per_gpu_and_survives_node_loss(cluster, harness, start_driver):
    files = {"a.jsonl": [*make_texts("a", 24), *make_texts("blocked", 64)]}
    harness.write_input("a.jsonl", files["a.jsonl"])
    with cluster.start_node(cpus=0, gpus=2):
        driver = start_driver(harness)
        wait_until(lambda: len(list(harness.log_directory.glob("blocked encoder *"))) == 2)
    (harness.log_directory / "resume").touch()
    with cluster.start_node(cpus=0, gpus=1):
        summary = wait_for_result(driver)

    first, second, replacement = summary["work"]["encoders"]
    assert sorted(first["gpus"] + second["gpus"]) == ["0", "1"]
    assert first["node"] == second["node"] != replacement["node"]
    assert summary["complete"]
    harness.assert_stored_rows(files)


def test_run_exports_metrics_and_resumes_after_driver_kill(cluster, harness, start_driver):
    files = {"a.jsonl": [*make_texts("a", 32), "pause", *make_texts("b", 7)]}
    harness.write_input("a.jsonl", files["a.jsonl"])
    driver = start_driver(harness)
    pattern = rf'^ray_tda_rows_total{{.*output="{re.escape(harness.output.uri)}".*}} 32'
    wait_for_file(harness.log_directory / "paused")
    wait_until(lambda: re.search(pattern, cluster.fetch_metrics(), re.MULTILINE), poll_interval=0.3)
    kill_process_tree(driver)

    summary = wait_for_result(start_driver(harness))
    assert (summary["work"]["rows_scored"], len(summary["shards_added"])) == (8, 5)
    harness.assert_stored_rows(files)


def test_run_rejects_local_path_invisible_to_other_node(cluster, tmp_path, start_driver):
    harness = PipelineHarness(tmp_path / "private", tmp_path / "logs")
    harness.write_input("a.jsonl", ["a"])
    mount_wrapper = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs none "$0" && exec "$@"',
        str(tmp_path / "private"),
    ]
    if not shutil.which("unshare") or subprocess.run([*mount_wrapper, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    with cluster.start_node(cpus=1, gpus=0, wrapper=mount_wrapper):
        assert "cannot see" in wait_for_result(start_driver(harness))["error"]
    assert harness.pop_load_count() == 0


def test_node_check_ignores_deleted_input(cluster, tmp_path, start_driver):
    harness = PipelineHarness(tmp_path / "shared", tmp_path / "logs")
    harness.write_input("a.jsonl", ["a"])
    harness.write_input("b.jsonl", ["b"])
    driver = start_driver(harness, gpus=(1, 1))
    wait_for_file(harness.log_directory / "waiting for 1 GPU")
    Path(harness.input, "b.jsonl").unlink()
    with cluster.start_node(cpus=1, gpus=1):
        assert "error" not in wait_for_result(driver)
    assert "a" in harness.pop_scored_texts()


def test_job_with_wrong_token_is_rejected(cluster, tmp_path):
    (tmp_path / "token").write_text("not the cluster's")
    command = [RAY, "job", "submit", f"--address=http://127.0.0.1:{cluster.dashboard_port}", "--", "true"]
    environment = cluster.environment | {"RAY_AUTH_TOKEN_PATH": str(tmp_path / "token")}
    assert subprocess.run(command, env=environment, capture_output=True, timeout=400).returncode != 0


@pytest.mark.model
def test_manual_job_submissions_run(cluster, s3, tiny_encoder, tmp_path):
    """The commands differ from the manual's in addresses and paths, and in a settings file for the S3 server."""
    s3.put("dumps/labelled.jsonl", tiny_models.make_json_lines(range(300)))
    (tmp_path / "settings.toml").write_text(f"""
        input-endpoint = "{s3.endpoint}"
        output-endpoint = "{s3.endpoint}"
        [flow]
        encoder = "{tiny_encoder}"
        [scan]
        sample = 0.05
    """)
    script = (
        find_block("docs/clusters.md", "sh", "ray job submit")
        .replace("\\\n", "")
        .replace(":8265", f":{cluster.dashboard_port}")
        .replace("s3://example-bucket", s3.uri)
        .replace("-- ", f"--working-dir {REPOSITORY / 'jobs'} -- ", 1)
        .replace("/opt/tda/jobs/flow.py", "flow.py")
        .replace("/opt/tda", str(REPOSITORY))
    )
    with cluster.start_node(cpus=1, gpus=1):
        flow, scan = (
            subprocess.run(
                [*shlex.split(line), "--settings", tmp_path / "settings.toml"],
                env=cluster.environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=400,
            )
            for line in filter(None, script.splitlines())
        )

    assert flow.returncode == 0, flow.stdout
    assert json.loads(s3.get("scans/trial/metrics.json"))["auroc"] > 0.9
    for job in (flow, scan):
        assert "Summary: " in job.stdout, job.stdout
        summary = json.loads(s3.get(re.search(rf"Summary: {s3.uri}/(\S+)", job.stdout)[1]))
        assert (summary["complete"], summary["work"]["placement"]) == (True, "split")
        assert summary["work"]["encoders"][0]["gpus"] == ["0"]
        assert cluster.environment["AWS_SECRET_ACCESS_KEY"] not in job.stdout
    assert scan.returncode == summary["alert"]["raised"], scan.stdout
    assert len(read_stored_table(f"{s3.uri}/scans/nightly", endpoint=s3.endpoint)) == summary["rows"] > 0
