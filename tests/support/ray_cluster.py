"""A Ray cluster of several nodes on loopback, with token authentication."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import Request, urlopen

import psutil

from tda.pipeline.executor.cluster import LOOPBACK_ENVIRONMENT
from tests.support.ports import find_free_port

REPOSITORY = Path(__file__).parents[2]
RAY = str(Path(sys.executable).with_name("ray"))
# `ray start` refuses to add a node while Ray is kept on loopback, so this does what ray.cluster_utils does.
_NODE = """
import json, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

settings = RayParams(
    gcs_address=sys.argv[1], num_cpus=int(sys.argv[2]), num_gpus=int(sys.argv[3]), node_ip_address="127.0.0.1",
    object_store_memory=200 << 20, min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0,
    labels=json.loads(sys.argv[4]),
)
node = Node(settings, head=False)
print("Ray runtime started")
signal.pause()
"""


def kill_process_tree(process):
    with suppress(psutil.NoSuchProcess):
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class RayTestCluster:
    def __init__(self, directory):
        self.directory = Path(directory)
        self.port, self.dashboard_port, self.metrics_port = find_free_port(), find_free_port(), find_free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.nodes = []
        # With this file in HOME, and a report address on loopback, Ray makes no external request.
        (self.directory / "ray_bootstrap_config.yaml").write_text("{}")
        (self.directory / "token").write_text(secrets.token_hex(32))
        self.environment = {
            **os.environ,
            **LOOPBACK_ENVIRONMENT,
            "HOME": str(self.directory),
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(REPOSITORY),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self.directory / "token"),
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{find_free_port()}",
            "RAY_metrics_report_interval_ms": "500",
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "200",
        }

    def start_head(self, cpus):
        return self._start_process(
            [
                *(RAY, "start", "--head", "--block", "--node-ip-address=127.0.0.1"),
                *("--min-worker-port=0", "--max-worker-port=0", f"--object-store-memory={200 << 20}"),
                f"--dashboard-agent-listen-port={find_free_port()}",
                f"--num-cpus={cpus}",
                "--num-gpus=0",
                f"--port={self.port}",
                f"--temp-dir={self.directory}",
                "--dashboard-host=127.0.0.1",
                f"--dashboard-port={self.dashboard_port}",
                f"--ray-client-server-port={find_free_port()}",
                f"--metrics-export-port={self.metrics_port}",
            ]
        )

    @contextmanager
    def start_node(self, cpus, gpus, wrapper=(), labels=None):
        arguments = [self.address, str(cpus), str(gpus), json.dumps(labels or {})]
        process = self._start_process([*wrapper, sys.executable, "-c", _NODE, *arguments])
        try:
            yield process
        finally:
            self.kill_node(process)

    def fetch_metrics(self):
        headers = {"Authorization": f"Bearer {(self.directory / 'token').read_text()}"}
        with urlopen(Request(f"http://127.0.0.1:{self.metrics_port}", headers=headers)) as response:
            return response.read().decode()

    def kill_node(self, process):
        """Kill the node of `process`, and wait until the cluster reports it dead."""
        if process in self.nodes:
            self.nodes.remove(process)
            kill_process_tree(process)
            alive = "sum(node['Alive'] for node in ray.nodes())"
            code = f"import ray, time\nray.init({self.address!r})\nwhile {alive} > {len(self.nodes)}: time.sleep(0.1)"
            subprocess.run([sys.executable, "-c", code], env=self.environment, check=True, timeout=120)

    def _start_process(self, command):
        log = self.directory / f"node-{secrets.token_hex(4)}.log"
        with log.open("w") as stream:
            process = subprocess.Popen(
                command,
                env=self.environment | {"PYTHONUNBUFFERED": "1"},
                stdout=stream,
                stderr=stream,
            )
        self.nodes.append(process)
        deadline = time.monotonic() + 120
        while "Ray runtime started" not in log.read_text():
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        return process


@contextmanager
def start_ray_cluster(head_cpus):
    with tempfile.TemporaryDirectory(prefix="tda-test-", dir="/tmp", ignore_cleanup_errors=True) as directory:
        cluster = RayTestCluster(directory)
        try:
            cluster.start_head(head_cpus)
            yield cluster
        finally:
            for process in cluster.nodes:
                kill_process_tree(process)
