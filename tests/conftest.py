import os

import pytest
from hypothesis import HealthCheck, settings

from tda.encoder.memory import configure_huge_pages
from tda.pipeline.executor.cluster import LOOPBACK_ENVIRONMENT, connect_ray
from tda.pipeline.options import ResourceSettings
from tests.support import tiny_models
from tests.support.browser import start_chromium
from tests.support.s3 import s3_servers
from tests.support.s3.faulty_proxy import start_faulty_proxy

s3_servers.set_test_credentials()
os.environ.update(LOOPBACK_ENVIRONMENT)
os.environ.pop("RAY_ADDRESS", None)
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # a thread that spins takes its core from the other test worker
configure_huge_pages()

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

MARKERS_BY_FIXTURE = {"browser": "browser", "embedded_ray": "ray", "s3_server": "s3"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for fixture_name in MARKERS_BY_FIXTURE.keys() & getattr(item, "fixturenames", ()):
            item.add_marker(MARKERS_BY_FIXTURE[fixture_name])


@pytest.fixture(scope="session")
def s3_server():
    with s3_servers.start_s3_server() as server:
        yield server


@pytest.fixture
def s3(s3_server):
    return s3_server.create_directory()


@pytest.fixture
def faulty_s3(s3):
    with start_faulty_proxy(s3) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def embedded_ray():
    connect_ray(ResourceSettings(cpus=2, gpus=(0, 0)))


@pytest.fixture(scope="session")
def browser():
    with start_chromium() as instance:
        yield instance


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    return tiny_models.save_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def tiny_masked_encoder(tmp_path_factory):
    return tiny_models.save_encoder(tmp_path_factory.mktemp("masked-encoder"), masked_head=True)


@pytest.fixture(scope="session")
def tiny_language_model(tmp_path_factory):
    return tiny_models.save_language_model(tmp_path_factory.mktemp("language-model"))


@pytest.fixture(scope="session")
def tiny_word_model(tmp_path_factory):
    return tiny_models.save_word_model(tmp_path_factory.mktemp("writer"))
