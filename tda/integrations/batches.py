"""Add a detector's results as columns to a batch of Ray Data, Hugging Face datasets, pandas or pyarrow."""

import os
import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from tda.detectors.detector import Detector
from tda.detectors.file import load_detector
from tda.errors import UsageError
from tda.integrations.workers import get_worker_detector


class BatchScorer:
    """Score the text column of a batch, and return the batch with the results as additional columns.

    A batch is a mapping of column names to values, a pandas DataFrame or a pyarrow Table. The result has the same
    type, rows and index, and the columns of `Detector.score` except `row`, each named with `prefix`.

    `detector` is what `load_detector` takes or returns. `fpr` and `max_windows` are those of `Detector.score`.
    `thread_count` defaults to the worker's cores. Models are loaded once per process, at its first batch.
    """

    def __init__(
        self,
        detector: Detector | str | os.PathLike[str] | None = None,
        *,
        text_key: str = "text",
        fpr: float | None = None,
        max_windows: int | None = None,
        prefix: str = "tda_",
        thread_count: int | None = None,
    ) -> None:
        if thread_count is not None and thread_count < 1:
            raise UsageError(f"thread_count must be at least 1; got {thread_count}.")
        loaded = resolve_detector(detector)
        loaded.score([], max_windows=max_windows, fpr=fpr)  # rejects invalid settings before any worker starts
        # Workers need no access to the detector's directory, and the cache key of `datasets.map` covers its weights.
        self._pickled_detector = pickle.dumps(loaded)
        self.text_key = text_key
        self.fpr = fpr
        self.max_windows = max_windows
        self.prefix = prefix
        self.thread_count = thread_count

    def __call__(self, batch: Any) -> Any:
        column_names = _get_column_names(batch)
        if self.text_key not in column_names:
            raise UsageError(
                f'no column "{self.text_key}" in the batch; it has: {", ".join(map(str, column_names))}. '
                "Pass text_key with one of these."
            )
        texts = batch[self.text_key]
        if texts is None or isinstance(texts, str | bytes):
            raise UsageError("BatchScorer got a single row. Use map_batches, or pass batched=True to datasets' map.")
        columns = self.score_texts(texts)
        if conflicts := [name for name in columns if name in column_names]:
            raise UsageError(f"the batch already has the columns {', '.join(conflicts)}. Pass another prefix.")
        return _add_columns(batch, columns)

    def score_texts(self, texts: Iterable[object]) -> dict[str, pa.Array]:
        """Return the result columns by name. Arrow arrays keep their types in a batch where every value is null."""
        detector = get_worker_detector(self._pickled_detector, self.thread_count)
        table = detector.score(texts, max_windows=self.max_windows, fpr=self.fpr).drop_columns("row")
        return {f"{self.prefix}{name}": table[name].combine_chunks() for name in table.column_names}


def resolve_detector(detector: Detector | str | os.PathLike[str] | None) -> Detector:
    return detector if isinstance(detector, Detector) else load_detector(detector)


def _get_column_names(batch: Any) -> list[Any]:
    if isinstance(batch, pa.Table | pa.RecordBatch):
        return batch.column_names
    if isinstance(batch, Mapping) or hasattr(batch, "assign"):
        return list(batch)
    raise UsageError(
        f"a batch is a dict of columns, a pandas DataFrame or a pyarrow Table; got {type(batch).__name__}. "
        'For a Series, pass series.to_frame("text").'
    )


class _TypedList(list):
    """A list that converts to its original Arrow type.

    datasets accepts no Arrow arrays, and takes its schema from the first batch, where a column may be all null.
    """

    def __init__(self, array: pa.Array) -> None:
        super().__init__(array.to_pylist())
        self._type = array.type

    def __arrow_array__(self, type: pa.DataType | None = None) -> pa.Array:
        return pa.array(list(self), type or self._type)


def _add_columns(batch: Any, columns: dict[str, pa.Array]) -> Any:
    if isinstance(batch, pa.Table | pa.RecordBatch):
        for name, column in columns.items():
            batch = batch.append_column(name, column)
        return batch
    if isinstance(batch, Mapping):
        lists = {name: _TypedList(column) for name, column in columns.items()}
        return batch | lists  # type: ignore[operator]  # a lazy batch of datasets stays lazy
    import pandas as pd

    # Arrays are assigned by position, so the index may have any order and duplicates.
    return batch.assign(**{name: pd.arrays.ArrowExtensionArray(column) for name, column in columns.items()})
