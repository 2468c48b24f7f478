"""Display progress on standard error: a bar on a terminal, or else periodic log lines."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from tda.cli.console import print_stderr
from tda.pipeline.progress import ProgressCallback, RunProgress

LOG_INTERVAL_SECONDS = 15


def format_progress(progress: RunProgress) -> str:
    parts = [] if progress.stage == "working" else [progress.stage]
    if progress.rows or not parts:
        parts.append(f"{progress.rows:,} rows ({progress.fraction:.0%})")
    if rate := progress.rows_per_second:
        parts.append(f"{rate:,.1f} rows/s")
    if (remaining_seconds := progress.remaining_seconds) is not None:
        parts.append(f"{timedelta(seconds=round(remaining_seconds))} left")
    return ", ".join(parts)


@contextmanager
def open_progress_display(title: str) -> Iterator[ProgressCallback]:
    """Yield a callback that displays progress under `title`."""
    if not sys.stderr.isatty():
        yield _ProgressLogger(title)
        return
    import rich.progress
    from rich.console import Console

    columns = (title, rich.progress.BarColumn(bar_width=20), "{task.description}")
    with rich.progress.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("listing", total=1)
        yield lambda progress: bar.update(task, completed=progress.fraction, description=format_progress(progress))


def make_step_logger(title: str) -> Callable[[str], None]:
    """Return a callback that logs a description of the current step, for work that runs in the driver."""
    logger = _ProgressLogger(title)
    return lambda step: logger.write("working", step)


class _ProgressLogger:
    """Log a line when the stage changes, and otherwise at most once per `LOG_INTERVAL_SECONDS`."""

    def __init__(self, title: str) -> None:
        self._title, self._stage, self._next_log_time = title, "", 0.0

    def __call__(self, progress: RunProgress) -> None:
        self.write(progress.stage, format_progress(progress))

    def write(self, stage: str, line: str) -> None:
        if stage != self._stage or time.monotonic() >= self._next_log_time:
            self._stage, self._next_log_time = stage, time.monotonic() + LOG_INTERVAL_SECONDS
            print_stderr(f"{time.strftime('%H:%M:%S')} {self._title}: {line}")
