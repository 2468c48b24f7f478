"""A job whose encoder is killed once, after it has written a shard and before it returns the result."""

import os
import signal
from dataclasses import dataclass

from tests.support.stub_job import StubJob, try_create_marker


class _KillingName(str):
    """A counter name that kills the first process to pickle it, as Ray does with an encoder's result."""

    __slots__ = ("log_directory",)

    def __reduce__(self):
        if try_create_marker(self.log_directory, "killed after write"):
            os.kill(os.getpid(), signal.SIGKILL)
        return str, (str(self),)


@dataclass(frozen=True)
class KilledWriterJob(StubJob):
    def count_rows(self, rows):
        name = _KillingName("counted")
        name.log_directory = self.log_directory
        return {name: len(rows)}
