"""A datatrove pipeline step that drops machine-generated documents."""

import math
import os

import pyarrow as pa
from datatrove.data import Document
from datatrove.pipeline.filters.base_filter import BaseFilter
from datatrove.pipeline.writers.disk_base import DiskWriter

from tda.detectors.detector import Detector
from tda.detectors.spans.columns import exceeds_machine_fraction
from tda.errors import UsageError
from tda.integrations.batches import BatchScorer, resolve_detector

# datatrove's Parquet writer takes its schema from the first document, so metadata must have a type even if unscored.
_NULL_REPLACEMENTS = {pa.string(): "", pa.float32(): math.nan, pa.bool_(): False}


class MachineTextFilter(BaseFilter):
    """Drop flagged documents with the reason `machine_text`, and record every document's result in its metadata.

    A document without a score is kept. With `drop_unscored` it is dropped, and its status is the reason.
    With `max_machine_fraction`, a document with a larger `machine_fraction` is dropped as `machine_spans`.
    `exclusion_writer` receives the dropped documents. The other parameters are those of `BatchScorer`.
    """

    name = "Machine text"

    def __init__(
        self,
        detector: Detector | str | os.PathLike[str] | None = None,
        *,
        fpr: float | None = None,
        max_windows: int | None = None,
        drop_unscored: bool = False,
        max_machine_fraction: float | None = None,
        exclusion_writer: DiskWriter | None = None,
        batch_size: int = 128,
        thread_count: int | None = None,
    ) -> None:
        super().__init__(exclusion_writer, batch_size)
        loaded = resolve_detector(detector)
        if loaded.calibration is None:
            raise UsageError("the detector is not calibrated, so it flags no document. Run `tda calibrate` first.")
        if max_machine_fraction is not None:
            if not 0 <= max_machine_fraction <= 1:
                raise UsageError(f"max_machine_fraction must be from 0 to 1; got {max_machine_fraction}.")
            loaded.check_span_support("max_machine_fraction")
        self.drop_unscored = drop_unscored
        self.max_machine_fraction = max_machine_fraction
        self._scorer = BatchScorer(loaded, fpr=fpr, max_windows=max_windows, thread_count=thread_count)

    def filter(self, doc: Document) -> bool | tuple[bool, str]:
        return self.filter_batch([doc])[0]

    def filter_batch(self, batch: list[Document]) -> list[bool | tuple[bool, str]]:
        for name, column in self._scorer.score_texts([document.text for document in batch]).items():
            if column.type in _NULL_REPLACEMENTS:
                for document, value in zip(batch, column.fill_null(_NULL_REPLACEMENTS[column.type]), strict=True):
                    document.metadata[name] = value.as_py()
        return [self._filter_document(document) for document in batch]

    def _filter_document(self, document: Document) -> bool | tuple[bool, str]:
        if (status := document.metadata["tda_status"]) != "ok":
            self.stat_update(f"unscored_{status}")
            return (False, status) if self.drop_unscored else True
        if document.metadata["tda_flagged"]:
            return False, "machine_text"
        if exceeds_machine_fraction(document.metadata["tda_machine_fraction"], self.max_machine_fraction):
            return False, "machine_spans"
        return True
