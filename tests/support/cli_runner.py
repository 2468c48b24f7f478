"""Parse a command line, or run it in a subprocess."""

import json
import subprocess
import sys

import click

from tda.cli import main

TDA = [sys.executable, "-m", "tda"]


_SEQUENTIAL_RUNNER = """
import json, sys
from tda.cli import main
for arguments in json.loads(sys.argv[1]):
    print(end="\\0", flush=True)
    assert not main(arguments, standalone_mode=False)
"""


def find_command(*words):
    """Return the command that the leading `words` name, and the remaining arguments."""
    command, remaining = main, list(map(str, words))
    while isinstance(command, click.Group) and remaining and not remaining[0].startswith("-"):
        command = command.commands[remaining.pop(0)]
    return command, remaining


def parse_command_line(*words):
    """Return the parameter values of `tda WORDS...` without running it."""
    command, remaining = find_command(*words)
    return command.make_context(command.name, remaining).params


def run_cli(*arguments, status=0):
    result = subprocess.run([*TDA, *map(str, arguments)], capture_output=True, text=True, timeout=400)
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout + result.stderr


def run_commands(*commands, stdin_text=""):
    """Run `commands` in one subprocess and return their outputs. Starting Ray and torch dominates a small run."""
    arguments = json.dumps([list(map(str, command)) for command in commands])
    result = subprocess.run(
        [sys.executable, "-c", _SEQUENTIAL_RUNNER, arguments],
        input=stdin_text,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=400 * len(commands),
    )
    assert result.returncode == 0, result.stdout
    return result.stdout.split("\0")[1:]


def read_last_summary(output_directory):
    return json.loads(max(output_directory.glob("runs/*/summary.json")).read_text())
