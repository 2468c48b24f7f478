"""The interface between a command and the pipeline: a model step and a CPU step that convert texts to columns."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Protocol, Self

import pyarrow as pa

from tda.pipeline.state.fingerprint import Settings, hash_json
from tda.pipeline.state.store import OutputDirectory, StateFile

# About what one core reads in the time that Ray takes to start.
MAX_IN_PROCESS_BYTES = 32 << 20
_MAX_IN_PROCESS_NEURAL_BYTES = 2 << 20


def resolve_precision(stored_settings: Settings | None, requested: str | None) -> str | None:
    """Return the stored precision, or `requested` for a new output, so that all encoders of an output agree."""
    return stored_settings["extraction"]["precision"] if stored_settings else requested


BatchEncoder = Callable[[Sequence[Any]], Iterator[Any]]
"""Yields the result of `SplitJobModel.encode_batch`, which runs in an encoder actor, for each batch in order."""


class CpuStep(Protocol):
    """The part of a model that needs no GPU. With split placement, it is sent to CPU workers."""

    def process_texts(self, texts: Sequence[str], encode_batches: BatchEncoder, max_batch_bytes: float) -> pa.Table:
        """Return the same table as `JobModel.process_texts`, in encoded batches of about `max_batch_bytes` or less."""

    def validate_runtime(self) -> None:
        """Raise if this process would compute wrong values. Calls after the first are cheap."""


class JobModel(Protocol):
    """A loaded model. The threads of one encoder actor share it."""

    settings: Settings
    device: str

    @property
    def cpu_step(self) -> CpuStep | None:
        """The CPU step of a `SplitJobModel`, and otherwise None."""

    def process_texts(self, texts: Sequence[str], on_progress: Callable[[float], None]) -> pa.Table:
        """Return one row per text, with `status`, `reason` and the job's `columns`. A row depends on its text only."""


class SplitJobModel(JobModel, Protocol):
    def encode_batch(self, batch: Any, /) -> Any:
        """Run only the part that needs the device, on a batch from the CPU step."""


class Job(ABC):
    """A description of the work. It is cheap to create and serialize, and loads no model until `load_model`."""

    kind: ClassVar[str]
    columns: ClassVar[tuple[str, ...]]
    large_shard_rows: ClassVar[int]
    tracks_added_rows: ClassVar[bool] = False

    @property
    @abstractmethod
    def requested_settings(self) -> Settings:
        """The model's `settings`, as far as they are known before it is loaded."""

    @abstractmethod
    def load_model(self, stored_settings: Settings | None, threads: int) -> JobModel:
        """Load the model. `stored_settings` has the values that the output's first model chose, such as precision."""

    @abstractmethod
    def estimate_window_count(self, text: str) -> int:
        """Estimate the cost of `text`, in windows."""

    @property
    def supports_split_placement(self) -> bool:
        """Whether the CPU step can run in a different process from the model."""
        return True

    @property
    def uses_gpus(self) -> bool:
        return True

    @property
    def max_in_process_bytes(self) -> int:
        """The size of the largest uncompressed input that is not worth starting Ray for."""
        return _MAX_IN_PROCESS_NEURAL_BYTES if self.uses_gpus else MAX_IN_PROCESS_BYTES

    @property
    def postprocess_settings(self) -> Settings:
        """The settings of `postprocess_table`. They can change without any text being scored again."""
        return {}

    @property
    def postprocess_digest(self) -> str:
        return hash_json(self.postprocess_settings)[:16]

    def postprocess_table(self, table: pa.Table) -> pa.Table:
        """Return `table` with the columns that derive from its other columns and `postprocess_settings`."""
        return table

    def count_rows(self, rows: pa.Table) -> dict[str, int]:
        """Return additive counters of the postprocessed `rows`. The state stores them for each segment."""
        return {}

    def summarize_counts(self, counts: Counter[str]) -> Settings:
        """Return the summary fields for the summed `counts` of one input file, or of the whole output."""
        return {}

    def build_summary_fields(self, state_file: StateFile, total: Counter[str], added: Counter[str]) -> Settings:
        """Return the job's fields of a run's summary.

        `total` has the counters of the whole output. With `tracks_added_rows`, `added` has those of the rows added
        since the last summary.
        """
        return {}

    def save_artifacts(self, output: OutputDirectory) -> None:  # noqa: B027
        """Store in `output` the files that workers and later runs need."""

    def with_weight_references(self, output: OutputDirectory) -> Self:
        """Return the job to send to workers, with references to the weights that `save_artifacts` stored."""
        return self
