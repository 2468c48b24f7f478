"""Progress reports of a run."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class RunProgress:
    """`fraction` is the completed part of the input bytes to process. `seconds` starts when the first model loads.

    `pending_fraction` is the most that running work may have completed without `fraction` including it.
    """

    stage: str
    rows: int = 0
    fraction: float = 0
    seconds: float = 0
    pending_fraction: float = 0

    @property
    def rows_per_second(self) -> float | None:
        return self.rows / self.seconds if self.rows and self.seconds else None

    @property
    def remaining_seconds(self) -> float | None:
        """The estimated time left, or None while the unreported work could make the rate wrong by more than half."""
        can_estimate = self.rows and self.fraction and self.fraction >= self.pending_fraction
        return self.seconds * (1 - self.fraction) / self.fraction if can_estimate else None


ProgressCallback = Callable[[RunProgress], None]
