"""The retry policy of scans and exports."""

from tda.errors import TdaError, UsageError
from tda.io.storage import DiskFull, StorageError
from tda.pipeline.executor.base import WorkerLostError, WorkerTimeoutError
from tda.pipeline.state.store import RunSupersededError

MAX_ATTEMPTS = 3


def is_fatal(error: Exception) -> bool:
    """Return whether `error` stops the run, because all remaining work would fail too."""
    return isinstance(error, RunSupersededError | DiskFull | UsageError | WorkerTimeoutError)


def should_retry(error: Exception, attempt_count: int) -> bool:
    """Return whether to repeat work that has failed `attempt_count` times. Other TdaErrors depend only on the input."""
    is_transient = isinstance(error, StorageError | WorkerLostError | MemoryError) or not isinstance(error, TdaError)
    return is_transient and attempt_count < MAX_ATTEMPTS


def describe_error(error: Exception) -> str:
    """Format `error` as one line, without a traceback."""
    if isinstance(error, TdaError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
