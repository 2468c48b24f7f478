import ast
import re
import tomllib
from pathlib import Path

import pytest

from tda import extras
from tda.errors import UsageError

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def test_missing_modules_are_reported_with_their_install_commands(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda module: module == "protego")
    extras.require_modules("scraping", "protego")
    with pytest.raises(UsageError, match=r"needs yake, python-docx\..*'\.\[corpus,documents\]'.*install yake python-d"):
        extras.require_modules("this study", "yake", "protego", "docx")


@pytest.mark.parametrize(("module", "extra"), extras._EXTRAS.items())
def test_the_named_extra_installs_the_module(module, extra):
    packages = [re.split("[>=]", line)[0] for line in PROJECT["optional-dependencies"][extra]]
    assert extras._PACKAGES.get(module, module).replace("_", "-") in packages


@pytest.mark.extended
def test_the_installation_check_allows_every_optional_module_to_be_missing():
    script = (Path(__file__).parents[1] / ".ci/first_use.py").read_text()
    [optional_modules] = re.findall(r"^OPTIONAL = (\{.*?\})", script, re.MULTILINE | re.DOTALL)
    assert extras._EXTRAS.keys() <= ast.literal_eval(optional_modules)
