"""The training data of the methods that read stored features."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tda.detectors.data.examples import LabelledWindows, MatrixSpan, open_spans
from tda.detectors.data.splits import SPLITS, DatasetSplit
from tda.detectors.dataset import FeatureDataset, FeatureSource
from tda.detectors.detector import Detector
from tda.detectors.methods.fitting import FitInputs, TrainingData
from tda.detectors.methods.registry import TrainingMethod
from tda.encoder.settings import STORED_FAMILIES, ExtractionConfig
from tda.errors import UsageError
from tda.text.windows import Windows


@dataclass(frozen=True, eq=False, kw_only=True)
class FeatureInputs(FitInputs):
    """The columns of `families` in one matrix, which starts with the train split.

    `is_machine` has the class of each row that a span refers to. `memory_bytes` is the limit on features in memory.
    """

    extraction: ExtractionConfig
    families: Sequence[str]
    train: LabelledWindows
    validation: LabelledWindows
    train_span: MatrixSpan
    validation_span: MatrixSpan
    is_machine: np.ndarray
    memory_bytes: int


class FeatureData(TrainingData[FeatureInputs]):
    """The features in `sources`. If `families` is None, all extracted families that `method` reads are used."""

    extra_columns: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        sources: Sequence[FeatureSource],
        method: TrainingMethod,
        families: Sequence[str] | None,
        memory_bytes: int,
    ) -> None:
        self._dataset, self._memory_bytes = FeatureDataset(sources), memory_bytes
        self.rows, extraction = self._dataset.rows, self._dataset.extraction
        if extraction.model_weights:
            raise UsageError("the input holds a detector's scores, not features. Pass the texts instead.")
        self._families = _select_families(extraction.columns.families, method, families)
        names = (extraction.columns.get_family_columns(family, extraction.encoder) for family in self._families)
        self._columns = (*self.extra_columns, *(name for family_names in names for name in family_names))

    @contextmanager
    def open_inputs(self, dataset_split: DatasetSplit, seed: int) -> Iterator[FeatureInputs]:
        dataset, columns = self._dataset, self._columns
        row_indices = [dataset_split.get_row_indices(split) for split in SPLITS]
        with open_spans(dataset, columns, row_indices, self._memory_bytes) as (matrix, spans):
            train, validation, self._test = (
                LabelledWindows.from_span(span, dataset, matrix, columns) for span in spans
            )
            train_span, validation_span, self._test_span = spans
            yield FeatureInputs(
                scope=dataset_split.scope,
                seen=dataset_split.get_training_hashes(),
                seed=seed,
                extraction=dataset.extraction,
                families=self._families,
                train=train,
                validation=validation,
                train_span=train_span,
                validation_span=validation_span,
                is_machine=self.rows.machine,
                memory_bytes=self._memory_bytes,
            )

    def score_test_split(self, detector: Detector, dataset_split: DatasetSplit) -> tuple[Windows, np.ndarray]:
        blocks = self._test.iter_blocks(detector.columns)
        return self._test_span.windows, np.concatenate([detector.score_windows(block) for _, block in blocks])


def _select_families(stored: Sequence[str], method: TrainingMethod, requested: Sequence[str] | None) -> list[str]:
    required = method.add_required_families(requested)
    if missing := [family for family in required if family not in stored]:
        raise UsageError(
            f"the features have no {' or '.join(missing)} family; they have: {', '.join(stored)}. "
            "Choose among those, or extract again with --families."
        )
    optional = () if requested else method.extraction.families or STORED_FAMILIES
    if not (selected := [family for family in stored if family in (*required, *optional)]):
        raise UsageError(f"the {method.name} recipe reads none of these features. Pass --families or --method.")
    return selected
