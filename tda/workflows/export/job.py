"""The base class of the per-file exports of a scan."""

from abc import ABC
from dataclasses import dataclass
from typing import ClassVar

from tda.pipeline.file_job import FileExportJob
from tda.workflows.scan.stored_scores import StoredScores


@dataclass(frozen=True)
class ScoreExportJob(FileExportJob, ABC):
    """A job that joins each input file with its stored `scores`.

    With `has_snapshots`, each run publishes the list of its files, for programs that read them during the next one.
    """

    has_snapshots: ClassVar[bool] = False

    scores: StoredScores

    def list_settings_digests(self) -> list[str]:
        """Return `StoredScores.list_settings_digests`, extended by any settings of this job."""
        return self.scores.list_settings_digests()
