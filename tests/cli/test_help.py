import shlex
from collections import defaultdict

import click
import pytest
from click.testing import CliRunner

from tda.cli import main
from tda.cli.command import walk_commands
from tests.support.cli_runner import parse_command_line

COMMANDS = {" ".join(["tda", *names]): command for names, command in walk_commands(main)}


def get_options(command):
    return [parameter for parameter in command.params if isinstance(parameter, click.Option)]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_example_that_parses(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in ("data", "nltk_data"):
        (tmp_path / directory).mkdir()
    result = CliRunner().invoke(main, [*name.split()[1:], "-h"], prog_name="tda")
    assert result.exit_code == 0
    examples = result.output.partition("  Example:\n")[2].partition("\n\n")[0].splitlines()
    assert examples
    for example in examples:
        assert example.strip().startswith(f"{name} ")
        assert parse_command_line(*shlex.split(example)[1:])


def test_every_option_has_description():
    undocumented = [
        f"{name} {option.opts[0]}"
        for name, command in COMMANDS.items()
        for option in get_options(command)
        if not (option.help or "").partition("[default")[0]
    ]
    assert not undocumented


def test_option_signature_is_consistent_across_commands():
    signatures = defaultdict(set)
    for command in COMMANDS.values():
        for option in get_options(command):
            metavar = None if option.opts == ["--out"] else option.metavar
            signatures[option.opts[0]].add((option.is_flag, option.multiple, metavar))
    assert {flag: variants for flag, variants in signatures.items() if len(variants) > 1} == {}


@pytest.mark.parametrize(
    ("flag", "required_flag"),
    [("--input-endpoint", "--output-endpoint"), ("--address", "--settings"), ("--detector", "--encoder")],
)
def test_related_options_appear_together(flag, required_flag):
    flags = {name: {option.opts[0] for option in get_options(command)} for name, command in COMMANDS.items()}
    command_names = [name for name in flags if flag in flags[name]]
    assert command_names
    assert [name for name in command_names if required_flag not in flags[name]] == []
