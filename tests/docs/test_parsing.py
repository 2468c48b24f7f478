"""Check that the manual's commands, options and imports exist."""

import ast
import re
import shlex
from importlib import import_module

import click
import pytest

from tda.cli import main
from tda.cli.command import walk_commands
from tests.support.cli_runner import find_command, parse_command_line
from tests.support.manual_parser import PAGES, ShellCall, list_blocks, list_inline_code, parse_calls

EXTERNAL_FLAGS = {"--build-arg", "--entrypoint-num-gpus", "--working-dir"}
CALLS = [(page, call.words) for page in PAGES for script in list_blocks(page, "sh", "") for call in parse_calls(script)]


def get_flags(command):
    parameters = command.get_params(click.Context(command, **command.context_settings))
    return {flag for parameter in parameters for flag in (*parameter.opts, *parameter.secondary_opts)}


def extract_flags(words):
    return {word.partition("=")[0] for word in words if re.match(r"--[a-z]", word)}


def test_parse_calls_follows_shell_syntax():
    script = """
        pip install '.[corpus]'
        tda score < essay.txt   # it's a comment
        ray job submit --address x -- \\
            python /opt/tda/jobs/scan.py 'a b' --out c
    """
    assert parse_calls(f'BOTH="--x 1"\n.venv/bin/tda train $BOTH{script}') == [
        ShellCall(["train", "--x", "1"]),
        ShellCall(["score"], "essay.txt"),
        ShellCall(["scan", "a b", "--out", "c"]),
    ]


@pytest.mark.parametrize(("page", "words"), CALLS, ids=[f"{page}: {' '.join(words[:2])}" for page, words in CALLS])
def test_documented_command_parses(page, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in ("DATA", "NLTK_DATA"):
        (tmp_path / directory).mkdir()
    if {"--help", "--version"} & set(words):
        assert main(words, standalone_mode=False) == 0
    else:
        assert parse_command_line(*words)


@pytest.mark.parametrize("page", PAGES)
def test_inline_commands_and_options_exist(page):
    all_flags = {flag for _, command in walk_commands(main) for flag in get_flags(command)}
    for span in list_inline_code(page):
        if span.startswith("tda "):
            command, arguments = find_command(*shlex.split(span)[1:])
            assert extract_flags(arguments) <= get_flags(command), span
        elif span.startswith("--"):
            assert extract_flags(span.split()) <= all_flags | EXTERNAL_FLAGS, span


def test_python_snippet_imports_exist():
    trees = [ast.parse(snippet) for page in PAGES for snippet in list_blocks(page, "python")]
    imports = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    tda_imports = [
        (node.module, alias.name) for node in imports if node.module.split(".")[0] == "tda" for alias in node.names
    ]
    assert tda_imports
    assert [(module, name) for module, name in tda_imports if not hasattr(import_module(module), name)] == []
