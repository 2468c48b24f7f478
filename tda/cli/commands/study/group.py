"""The `tda study` group, and its command that builds the shipped detectors."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click

from tda.cli import argument_types, options
from tda.cli.command import CommandGroup, TypedCommand
from tda.cli.commands.study.attention import STUDIES
from tda.cli.commands.study.survey import survey
from tda.cli.commands.study.token_graph import gcn
from tda.cli.console import print_stdout

_INPUT_DIRECTORY = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
_OUTPUT_DIRECTORY = click.Path(file_okay=False, resolve_path=True, path_type=Path)


@dataclass(frozen=True)
class DetectorsArgs(argument_types.ResourceArgs):
    data: Path
    nltk_data: Path
    work: Path
    out: Path


@click.command(cls=TypedCommand)
@click.argument("data", type=_INPUT_DIRECTORY)
@click.option(
    "--nltk-data", required=True, type=_INPUT_DIRECTORY, metavar="DIR", help="NLTK data, with corpora/ unpacked."
)
@click.option(
    "--work", required=True, type=_OUTPUT_DIRECTORY, metavar="DIR", help="Directory for cached stages and figures.json."
)
@click.option(
    "--out",
    required=True,
    type=_OUTPUT_DIRECTORY,
    metavar="DIR",
    help="Output directory for shared/ and one subdirectory per detector.",
)
@options.RESOURCES
def detectors(args: DetectorsArgs) -> None:
    """Rebuild and evaluate the shipped detectors.

    DATA contains the public texts that the model card lists. A rerun resumes from the cached stages.

    \b
    Example:
      tda study detectors data/ --nltk-data nltk_data/ --work work --out tda/detectors/shipped
    """
    from tda.cli.job_runner import run_and_report
    from tda.cli.progress import make_step_logger
    from tda.studies.shipped.build import BuildPaths, ShippedDetectorBuild

    paths = BuildPaths(data=args.data, nltk_data=args.nltk_data, work=args.work, out=args.out)
    runner = partial(run_and_report, resources=args.build_resources())
    figures_path = ShippedDetectorBuild(paths, runner, make_step_logger("build")).run_all()
    print_stdout(f"Detectors: {args.out}")
    print_stdout(f"Figures: {figures_path}")


@click.group(cls=CommandGroup, commands=[*STUDIES, gcn, survey, detectors])
def study() -> None:
    """Reproduce the project's experiments.

    \b
    Example:
      tda study detection --human webtext.jsonl --out study
    """
