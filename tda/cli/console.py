"""Console output of all commands: results go to standard output, and diagnostics to standard error."""

import os
import sys

import click

from tda.errors import TdaError
from tda.report.text import escape_unprintable


def print_stdout(*lines: str) -> None:
    """Print `lines` with control characters escaped."""
    write_stdout("".join(f"{escape_unprintable(line)}\n" for line in lines))


def print_stderr(line: str) -> None:
    click.echo(escape_unprintable(line), err=True)


def write_stdout(text: str) -> None:
    """Write `text`, in which control characters are already escaped, to standard output.

    A closed pipe, as from `head`, is ignored, so the command still writes its files and returns an alert's exit status.
    """
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        click.echo(text.encode(encoding, "backslashreplace").decode(encoding), nl=False)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise TdaError(f"cannot write to standard output: {error.strerror}. Redirect it.") from error
