import configparser
import json
from pathlib import Path

import pytest
import yaml


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).parents[2]


@pytest.fixture(scope="session")
def rayjob(repository):
    return yaml.safe_load((repository / "infra/kubernetes/rayjob.yaml").read_text())


@pytest.fixture(scope="session")
def aws_cluster(repository):
    return yaml.safe_load((repository / "infra/aws/cluster.yaml").read_text())


@pytest.fixture(scope="session")
def service(repository):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(repository / "infra/systemd/tda-scan.service")
    return unit["Service"]


@pytest.fixture(scope="session")
def bucket_policy(repository):
    return json.loads((repository / "infra/aws/bucket-policy.json").read_text())
