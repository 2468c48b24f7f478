"""Check the requirements in pyproject.toml against the source and constraints.txt."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import chain

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version


@pytest.fixture(scope="module")
def specifiers(repository):
    project = tomllib.loads((repository / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, chain(project["dependencies"], *project["optional-dependencies"].values()))
    return {
        canonicalize_name(requirement.name): requirement.specifier
        for requirement in requirements
        if requirement.name != "tda"
    }


@pytest.fixture(scope="module")
def pins(repository):
    lines = (repository / "constraints.txt").read_text().splitlines()
    return dict(line.split("==") for line in lines if not line.startswith("#"))


def test_every_dependency_is_pinned_within_its_range(specifiers, pins):
    assert [name for name, specifier in specifiers.items() if pins[name] not in specifier] == []


@pytest.mark.parametrize("name", ["numba", "ray", "torch"])
def test_library_with_private_api_use_is_limited_to_tested_minor_version(specifiers, pins, name):
    major, minor = Version(pins[name]).release[:2]
    assert f"{major}.{minor + 1}" not in specifiers[name]


def test_every_imported_library_is_declared(repository, specifiers):
    modules = set()
    for path in (repository / "tda").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    libraries = {module.partition(".")[0] for module in modules} - {*sys.stdlib_module_names, "tda"}
    distributions = packages_distributions()
    assert "urllib3" in libraries
    assert {
        name for name in libraries if specifiers.keys().isdisjoint(map(canonicalize_name, distributions[name]))
    } == set()
