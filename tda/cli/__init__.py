"""The command-line interface. Commands import heavy dependencies only when they run, so --help is fast."""

import click

from tda.cli.command import CommandGroup, LazyCommands
from tda.cli.process import run_as_process

# The location of each command within `tda.cli.commands`, in workflow order.
_COMMAND_LOCATIONS = {
    "scan": "scan:scan",
    "report": "report:report",
    "filter": "export:filter_",
    "export": "export:export",
    "compact": "compact:compact",
    "score": "explain:score",
    "explain": "explain:explain",
    "corpus": "corpus.group:corpus",
    "extract": "scan:extract",
    "train": "train:train",
    "evaluate": "train:evaluate",
    "calibrate": "train:calibrate",
    "flow": "train:flow",
    "demo": "demo:demo",
    "study": "study.group:study",
    "benchmark": "benchmark:benchmark",
}


@click.group(cls=CommandGroup, commands=LazyCommands("tda.cli.commands", _COMMAND_LOCATIONS))
@click.version_option(package_name="tda")
def main() -> None:
    """Find machine-generated text in large corpora.

    Paths are local or s3://. Exit status: 0 complete, 1 failed or incomplete, 2 usage error, 3 alert.

    \b
    Example:
      tda scan dump/ --out scan
      tda filter scan --out filtered
    """


def run_executable() -> None:
    """The entry point of the `tda` executable. A program that continues after a command calls `main` instead."""
    run_as_process(main)
