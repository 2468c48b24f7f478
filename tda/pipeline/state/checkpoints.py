"""Save a run's state periodically, using at most 5% of the driver's time."""

import time
from collections.abc import Callable
from contextlib import suppress

from tda.io.storage import StorageError

_MIN_INTERVAL_SECONDS = 30


class CheckpointTimer:
    """Call `save` at intervals. Storage errors are ignored, since a checkpoint only reduces a later run's work."""

    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save
        self._next_save_time = time.monotonic() + _MIN_INTERVAL_SECONDS

    def save_if_due(self) -> None:
        if (started := time.monotonic()) >= self._next_save_time:
            with suppress(StorageError):
                self._save()
            self._next_save_time = time.monotonic() + max(_MIN_INTERVAL_SECONDS, 20 * (time.monotonic() - started))
