"""S3 servers on loopback, for tests and scripts.

`start_s3_server()` starts moto, or MinIO if TDA_TEST_S3_SERVER is the path of its executable.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from tests.support.ports import find_free_port

BUCKET = "tda-test"
PUBLIC_BUCKET = "tda-public"
_ACCESS_KEY = "tda-test-access-key"
_SECRET_KEY = "tda-test-secret-key"
_START_TIMEOUT_SECONDS = 120
_PUBLIC_POLICY = {
    "Version": "2012-10-17",
    "Statement": [
        {
            "Effect": "Allow",
            "Principal": "*",
            "Action": ["s3:GetObject", "s3:ListBucket"],
            "Resource": [f"arn:aws:s3:::{PUBLIC_BUCKET}", f"arn:aws:s3:::{PUBLIC_BUCKET}/*"],
        }
    ],
}


@dataclass
class S3Directory:
    """An initially empty key prefix on a server. `put` and `get` take names relative to `uri`."""

    endpoint: str
    uri: str
    client: Any

    def put(self, name, data):
        self.client.put_object(**self._get_location(name), Body=data)
        return f"{self.uri}/{name}"

    def get(self, name):
        return self.client.get_object(**self._get_location(name))["Body"].read()

    def _get_location(self, name):
        bucket, _, key = f"{self.uri}/{name}".removeprefix("s3://").partition("/")
        return {"Bucket": bucket, "Key": key}


@dataclass
class S3Server:
    """`is_minio` is False for moto, which checks no signatures and whose conditional writes are not atomic."""

    endpoint: str
    client: Any
    is_minio: bool

    def create_directory(self, bucket=BUCKET):
        return S3Directory(self.endpoint, f"s3://{bucket}/{uuid.uuid4().hex[:12]}", self.client)


def set_test_credentials():
    """Isolate this process and its children from any real AWS account, configuration or metadata service."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "TDA_S3_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID=_ACCESS_KEY,
        AWS_SECRET_ACCESS_KEY=_SECRET_KEY,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        BOTO_CONFIG=os.devnull,
        # A test that forgets its endpoint is refused on loopback, and does not reach AWS.
        AWS_ENDPOINT_URL="http://127.0.0.1:1",
    )


def start_s3_server():
    executable = os.environ.get("TDA_TEST_S3_SERVER")
    return start_minio_server(executable) if executable else start_moto_server()


def start_moto_server():
    port = find_free_port()
    return _run_server(
        [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)], port, is_minio=False
    )


@contextmanager
def start_minio_server(executable):
    port = find_free_port()
    with (
        tempfile.TemporaryDirectory(prefix="tda-s3-") as directory,
        _run_server(
            [
                executable,
                "server",
                "--address",
                f"127.0.0.1:{port}",
                "--certs-dir",
                f"{directory}/certs",
                f"{directory}/data",
            ],
            port,
            is_minio=True,
            MINIO_ROOT_USER=_ACCESS_KEY,
            MINIO_ROOT_PASSWORD=_SECRET_KEY,
            MINIO_UPDATE="off",
            MINIO_CALLHOME_ENABLE="off",
            MINIO_BROWSER="off",
        ) as server,
    ):
        yield server


@contextmanager
def _run_server(command, port, is_minio, **variables):
    set_test_credentials()
    endpoint = f"http://127.0.0.1:{port}"
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | variables) as process,
    ):
        try:
            server = S3Server(endpoint, _create_client(endpoint), is_minio)
            deadline = time.monotonic() + _START_TIMEOUT_SECONDS
            while not _try_create_buckets(server.client):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"the S3 server did not start:\n{log.read().decode(errors='replace')[-4000:]}")
                time.sleep(0.1)
            server.client.put_bucket_policy(Bucket=PUBLIC_BUCKET, Policy=json.dumps(_PUBLIC_POLICY))
            yield server
        finally:
            process.kill()


def _create_client(endpoint):
    import boto3
    from botocore.config import Config

    config = Config(retries={"total_max_attempts": 1}, request_checksum_calculation="when_required")
    return boto3.Session().client("s3", endpoint_url=endpoint, config=config)


def _try_create_buckets(client):
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        for bucket in (BUCKET, PUBLIC_BUCKET):
            with suppress(client.exceptions.BucketAlreadyOwnedByYou, client.exceptions.BucketAlreadyExists):
                client.create_bucket(Bucket=bucket)
    except BotoCoreError, ClientError:
        return False
    return True
