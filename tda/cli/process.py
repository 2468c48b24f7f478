"""Shorten the start and the exit of a process that runs one command and nothing else."""

import atexit
import gc
import os
import sys
from contextlib import suppress

import click

OWNS_PROCESS = object()  # the `obj` of a context whose command is all that its process runs
_GC_THRESHOLD = 50_000  # with the default of 2,000, the collector scans each imported object several times


def run_as_process(command: click.Command) -> None:
    """Run `command` with `sys.argv`. The process exits with its status, even if a caller catches the SystemExit."""
    gc.set_threshold(_GC_THRESHOLD)
    try:
        command.main(prog_name="tda", obj=OWNS_PROCESS)
    except SystemExit as request:
        if isinstance(request.code, int):
            _skip_teardown_at_exit(request.code)
        raise


def disable_pandas_in_pyarrow() -> None:
    """Make pyarrow behave as if pandas were not installed. No command uses pandas, and it can still be imported.

    pyarrow tries once to import pandas, for its first array, which takes 0.25 seconds if it succeeds.
    """
    import pyarrow as pa

    sys.meta_path.insert(0, blocker := _PandasBlocker())
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(blocker)


class _PandasBlocker:
    def find_spec(self, name: str, *_: object, **_options: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("pandas is not imported for pyarrow", name=name)


def _skip_teardown_at_exit(status: int) -> None:
    """Exit with `status` directly after the non-daemon threads and the exit handlers have finished.

    Freeing the objects of torch, Numba and pyarrow would take another 0.4 seconds.
    """

    def exit_process() -> None:
        atexit.unregister(exit_process)
        atexit._run_exitfuncs()
        with suppress(OSError, ValueError):  # the interpreter's normal exit reports a failed flush
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(status)

    atexit.register(exit_process)
