"""Connect to a Ray cluster, or start an embedded Ray instance that listens on loopback only."""

import atexit
import logging
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tda.encoder.device import count_usable_gpus, has_nvidia_driver
from tda.errors import TdaError, UsageError
from tda.pipeline.options import ResourceSettings

# Ray listens on the external address unless these variables, set before its import, disable multi-node clusters.
LOOPBACK_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_CONNECT_TIMEOUT_SECONDS = 30


def get_cluster_address(resources: ResourceSettings) -> str | None:
    """Return the address from `resources` or RAY_ADDRESS, or None for an embedded Ray instance."""
    address = resources.address or os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


def require_absolute_paths(paths: Iterable[str]) -> None:
    """In a Ray job, raise UsageError for a relative path: the job's working directory is deleted when it ends."""
    if not _is_ray_job():
        return
    for path in paths:
        if "://" not in path and not Path(path).is_absolute():
            raise UsageError(
                f'"{path}" is a relative path, and a Ray job runs in a temporary directory. '
                "Use s3://bucket/key, or an absolute path that every node shares."
            )


def count_cores() -> int:
    """Return the number of cores that this process may use, within its container's CPU quota."""
    import joblib

    return joblib.cpu_count()


def _is_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def get_worker_resources() -> dict[str, float] | None:
    """Return the resources that Ray assigned to this task or actor, or None in any other process."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return None
    try:
        return ray.get_runtime_context().get_assigned_resources()
    except AssertionError:  # Ray raises this in a driver process
        return None


def connect_ray(resources: ResourceSettings) -> None:
    """Connect this process to Ray, unless it is already connected. The connection lasts until the process exits."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return
    # Ray would print a traceback for each failed call whose result a stopped run has abandoned.
    os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")
    if not _is_ray_job():
        # Under `uv run`, Ray would upload the working directory, including any corpus, and reinstall it on workers.
        os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    if address := get_cluster_address(resources):
        _join_cluster(address)
        return
    try:
        _start_embedded(resources)
    except (OSError, RuntimeError) as error:
        raise TdaError(f"cannot start Ray: {error}. Check the free memory and the free space in /tmp.") from error


def _join_cluster(address: str) -> None:
    if address.startswith(("ray://", "http://", "https://")):
        raise UsageError(
            f"tda must run on a node of the cluster, and {address} is a client address. Submit it with "
            "`ray job submit -- tda ...`, or on a node pass --address auto. To run here, pass --address local."
        )
    _check_listening(address)
    import ray

    try:
        _init_ray(address)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise TdaError(f"cannot join the Ray cluster at {address}: {error}") from error


def _check_listening(address: str) -> None:
    """Raise TdaError if `address` accepts no TCP connection. Ray itself would retry for many minutes."""
    import ray

    host, _, port = address.rpartition(":")
    if host in ("localhost", "127.0.0.1", "[::1]"):
        host = ray.util.get_node_ip_address()  # Ray resolves loopback names to the node's address
    try:
        if port.isdecimal():
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS).close()
    except OSError as error:
        raise TdaError(
            f"cannot connect to a Ray cluster at {address} ({error}). "
            "Check --address or RAY_ADDRESS, and that the head node is running."
        ) from error


def _start_embedded(resources: ResourceSettings) -> None:
    if "ray" in sys.modules and not LOOPBACK_ENVIRONMENT.items() <= os.environ.items():
        raise UsageError("Ray was imported before tda could restrict it to loopback. Call ray.init() first.")
    os.environ.update(LOOPBACK_ENVIRONMENT)
    import ray

    # Ray's own detection would also count the GPUs that torch cannot use.
    gpu_count = count_usable_gpus() if resources.gpus != (0, 0) and has_nvidia_driver() else 0
    # Socket paths are limited to about 100 characters, which a long TMPDIR would exceed.
    directory = Path(tempfile.mkdtemp(prefix="tda-ray-", dir="/tmp"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    # With a cluster configuration in HOME, Ray does not query cloud metadata endpoints.
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["RAY_AUTH_TOKEN_PATH"] = str(directory / "token")
    (directory / "token").write_text(os.urandom(32).hex())
    home = str(Path.home())
    with _set_home_directory(directory):
        _init_ray(
            "local",
            num_cpus=resources.cpus or count_cores(),
            num_gpus=gpu_count,
            include_dashboard=False,
            runtime_env={"env_vars": {"HOME": home}},
            _temp_dir=str(directory),
            # Ray would start one worker per core and wait for them. They lack `runtime_env`, so they are never used.
            _system_config={"enable_worker_prestart": False, "prestart_worker_first_driver": False},
        )
    atexit.register(ray.shutdown)


def _init_ray(address: str, **options: Any) -> None:
    import ray

    # Except for client jobs, Ray prepends the working directory to its workers' import path, where a user's
    # statistics.py would shadow Python's. Workers get that directory only if it is on this process's path too.
    is_cwd_importable = _is_ray_job() or Path.cwd() in {Path(entry).resolve() for entry in sys.path}
    job_config = ray.job_config.JobConfig(_client_job=not is_cwd_importable)
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    ray.init(address, job_config=job_config, log_to_driver=False, logging_level=logging.ERROR, **options)
    if callable(sigterm_handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, sigterm_handler)  # Ray's handler prints a native stack trace


@contextmanager
def _set_home_directory(directory: Path) -> Iterator[None]:
    original_home = str(Path.home())
    os.environ["HOME"] = str(directory)
    try:
        yield
    finally:
        os.environ["HOME"] = original_home
