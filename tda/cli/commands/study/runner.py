"""Create a study's workspace, and write and print its result."""

from functools import partial
from typing import TYPE_CHECKING

from tda.cli.argument_types import resolve_output_uri
from tda.cli.console import print_stderr, print_stdout, write_stdout

if TYPE_CHECKING:
    from tda.pipeline.options import ResourceSettings
    from tda.studies.results import StudyResult
    from tda.studies.workspace import StudyWorkspace


def build_workspace(output_directory: str, endpoint: str | None, resources: ResourceSettings) -> StudyWorkspace:
    from tda.cli.job_runner import run_and_report
    from tda.cli.progress import make_step_logger
    from tda.studies.workspace import StudyWorkspace

    runner = partial(run_and_report, resources=resources, quiet=True)
    return StudyWorkspace(
        resolve_output_uri(output_directory), endpoint, runner, print_stderr, make_step_logger("training")
    )


def report_study_result(result: StudyResult, workspace: StudyWorkspace) -> None:
    """Write the files of `result` to `workspace`, and print its Markdown and their paths."""
    files = result.write(workspace)
    write_stdout(f"{result.markdown}\n")
    print_stdout(f"Results: {', '.join(files)}")
