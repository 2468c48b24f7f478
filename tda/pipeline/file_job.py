"""Per-file exports of an output: the job interface, the output directory, and the state that lists its files."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import IO, Any, ClassVar, Self

from tda.io.output_names import get_relative_path
from tda.io.storage import StoredFile, join_uri
from tda.io.writing import open_temporary_file
from tda.pipeline.state.journal import Records, StateJournal, select_table
from tda.pipeline.state.model import Segment
from tda.pipeline.state.store import OutputDirectory


@dataclass(frozen=True)
class ExportDirectory(OutputDirectory):
    """The output directory of an export. Its state file is hidden, so that other tools do not read it as data."""

    @property
    def state_uri(self) -> str:
        return join_uri(self.uri, f".tda-{self.kind}.jsonl")


@dataclass(frozen=True)
class ExportTask:
    """The export of one input file.

    `paths` are relative to the export directory, one for each of the job's `subdirectories`. `key` is the digest of the
    rows and settings that determine their content.
    """

    file: StoredFile
    segments: list[Segment]
    paths: list[str]
    key: str


@dataclass
class ExportEntry:
    """The exported files of one source.

    `files` maps paths to sizes, and `rows` has a row count for each of the job's `subdirectories`. Paths are claimed
    with a size of None before they are written. `key` is None until all of them are up to date. `first_digest` is
    that of the first segment that the files contain.
    """

    paths: list[str]
    files: dict[str, int | None] = field(default_factory=dict)
    key: str | None = None
    version: str | None = None
    rows: list[int] = field(default_factory=list)
    first_digest: str | None = None

    def is_owner_of(self, path: str, size: int) -> bool:
        """Return whether the file at `path` with `size` bytes was written for this entry."""
        return path in self.files and self.files[path] in (None, size)

    def to_json(self) -> dict[str, Any]:
        return {
            "paths": self.paths,
            "files": self.files.copy(),
            "key": self.key,
            "version": self.version,
            "rows": self.rows,
            "first_digest": self.first_digest,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return cls(
            data["paths"], dict(data["files"]), data["key"], data["version"], data["rows"], data.get("first_digest")
        )


@dataclass(frozen=True)
class FileExportJob(ABC):
    """A job that writes files for each input of an earlier run.

    Each input has one path in each of `subdirectories`, where "" is the export directory itself. `endpoint` is the
    inputs' endpoint.
    """

    kind: ClassVar[str]
    subdirectories: ClassVar[tuple[str, ...]]

    endpoint: str | None

    @abstractmethod
    def write(self, task: ExportTask, temporary_files: Sequence[IO[bytes]]) -> list[int]:
        """Write the output of `task` to `temporary_files`, one per subdirectory, and return their row counts."""

    def get_relative_path(self, root: str, source: str) -> str:
        """Return the output path of `source` within a subdirectory. `root` is the inputs' common directory."""
        return get_relative_path(root, source)

    def get_required_path(self, source: str) -> str | None:
        """Return the path at which another program looks for the output of `source`. No other source may have it."""
        return None

    def export_file(self, task: ExportTask, directory: ExportDirectory, run_id: str) -> ExportEntry:
        """Write all files of `task`, then upload those that have rows, or the first if none has. Delete the others."""
        with ExitStack() as stack:
            temporary_files = [
                stack.enter_context(open_temporary_file(join_uri(directory.uri, path))) for path in task.paths
            ]
            row_counts = self.write(task, temporary_files)
            first_digest = task.segments[0].span.digest if task.segments else None
            entry = ExportEntry(task.paths, {}, task.key, task.file.version, row_counts, first_digest)
            directory.check_owner(run_id)
            for path, temporary_file, row_count in zip(
                task.paths, temporary_files, entry.rows if any(entry.rows) else [1], strict=False
            ):
                if row_count:
                    entry.files[path] = temporary_file.tell()
                    temporary_file.seek(0)
                    directory.storage.upload_file(join_uri(directory.uri, path), temporary_file)
        directory.storage.delete_files(join_uri(directory.uri, path) for path in task.paths if path not in entry.files)
        return entry


class ExportState:
    """The state of an export. The first run fixes `scan_id` and `root`."""

    def __init__(self, directory: ExportDirectory, scan_id: str, root: str, run_id: str) -> None:
        self.directory, self.run_id = directory, run_id
        self._journal = journal = StateJournal(directory, _convert_export_version_1)
        self.is_new = not journal.header
        with journal.report_damage():
            self.scan_id, self.root = journal.header.get("scan", scan_id), journal.header.get("root", root)
            entries = select_table(journal.records, "source")
            self.entries = {source: ExportEntry.from_json(entry) for source, entry in entries.items()}

    def save_state(self) -> None:
        records: Records = {("source", source): entry.to_json() for source, entry in self.entries.items()}
        self._journal.save_records(self.run_id, {"scan": self.scan_id, "root": self.root}, records)


def _convert_export_version_1(lines: list[Any]) -> Records:
    return {("source", line["source"]): line["entry"] for line in lines}
