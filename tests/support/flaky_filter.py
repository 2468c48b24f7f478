"""Filter jobs with faults. As a script, this runs `tda` with `BlockedFilter`."""

import os
import signal
from pathlib import Path
from unittest.mock import patch

from tda.workflows.export.filter import FilterJob
from tests.support.stub_job import try_create_marker, wait_for_file


class FlakyFilter(FilterJob):
    """Kill the worker: once for a file named `once`, and always for one named `poison`."""

    def write(self, task, temporary_files):
        path = Path(task.file.uri)
        if path.stem == "poison" or (path.stem == "once" and try_create_marker(path.parents[1], "worker killed")):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().write(task, temporary_files)


class BlockedFilter(FilterJob):
    """Wait for the file `resume` beside the input directory."""

    def write(self, task, temporary_files):
        directory = Path(task.file.uri).parents[1]
        (directory / f"blocked worker {os.getpid()}").touch()
        wait_for_file(directory / "resume")
        return super().write(task, temporary_files)


if __name__ == "__main__":
    from tda.cli import main
    from tests.support import flaky_filter

    with (
        patch("tda.workflows.export.filter.FilterJob", flaky_filter.BlockedFilter),
        patch("tda.workflows.export.runner._MAX_GROUP_FILES", 1),
    ):
        main()
