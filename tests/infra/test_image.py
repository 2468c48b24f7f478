"""Check the Dockerfile without a Docker engine."""

import re

import pytest

from tda.detectors.file import SHIPPED_NAMES, load_detector
from tda.encoder.models.hub import PINNED_REVISIONS
from tda.encoder.settings import DEFAULT_ENCODER
from tda.extras import _EXTRAS
from tda.io.readers.formats import FORMATS


@pytest.fixture(scope="module")
def dockerfile(repository):
    return (repository / "infra/Dockerfile").read_text()


@pytest.mark.model
def test_model_download_and_kernel_compilation_steps_run(dockerfile, monkeypatch):
    [encoder] = re.findall(r"^ARG ENCODER=(.+)$", dockerfile, re.MULTILINE)
    steps = re.findall(r'^RUN python -c "(.+)"$', dockerfile, re.MULTILINE)
    monkeypatch.setenv("ENCODER", encoder)
    names = {}
    for step in steps:
        exec(step, names)

    assert encoder == DEFAULT_ENCODER
    assert {"Encoder", "check_kernels"} <= set(names)


def test_image_downloads_a_pinned_revision_of_every_shipped_model(dockerfile):
    def list_models(detector_names):
        extractions = [load_detector(name).extraction for name in detector_names]
        return {name for item in extractions for name in (item.encoder.name, *item.columns.model_locations.values())}

    neural_names = [name for name in SHIPPED_NAMES if load_detector(name).uses_gpus]
    scoring_names = re.findall(r"load_detector\('(\w+)'\)\.score\(", dockerfile)
    assert list_models(neural_names) == list_models(scoring_names) <= PINNED_REVISIONS.keys()


def test_copied_paths_are_in_build_context(dockerfile, repository):
    sources = re.findall(r"^COPY (?!--from)(\S+)", dockerfile, re.MULTILINE)
    context = (repository / ".dockerignore").read_text().splitlines()

    assert "jobs/" in sources
    assert {f"!{source}" for source in [*sources, "pyproject.toml", "tda/"]} <= set(context)


def test_image_uses_project_python_version(dockerfile, repository):
    versions = re.findall(r"^FROM python:([\d.]+)", dockerfile, re.MULTILINE)
    assert set(versions) == {(repository / ".python-version").read_text().strip()}


def test_library_path_includes_gke_nvidia_driver(dockerfile):
    [library_path] = re.findall(r"^ENV LD_LIBRARY_PATH=(\S+)$", dockerfile, re.MULTILINE)
    assert "/usr/local/nvidia/lib64" in library_path.split(":")


def test_image_installs_extras_of_every_reader(dockerfile):
    [extras] = re.findall(r"/source\[(.+)\]", dockerfile)
    modules = ["deltalake", *(module for file_format in FORMATS.values() for module in file_format.modules)]
    assert set(extras.split(",")) == {_EXTRAS[module] for module in modules}
