"""The interface between the training path and a method: what a fit function takes and returns."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tda.detectors.data.rows import RowMetadata
from tda.detectors.data.splits import DatasetSplit
from tda.detectors.detector import Detector, TrainingDataHashes
from tda.detectors.scope import DetectorScope
from tda.evaluation.labels import Split
from tda.evaluation.splits import SPLIT_FRACTIONS
from tda.text.windows import Windows

if TYPE_CHECKING:
    from tda.detectors.methods.linear.grid_search import GridCell


@dataclass(frozen=True, eq=False, kw_only=True)
class FitInputs:
    """The base class of a fit function's argument. Subclasses add the examples of the train and validation splits."""

    scope: DetectorScope
    seen: TrainingDataHashes
    seed: int

    @property
    def detector_fields(self) -> dict[str, Any]:
        """The fields of `Detector` that follow from the split."""
        return {"seen": self.seen, "min_tokens": self.scope.min_tokens, "content_types": self.scope.content_types}


@dataclass(frozen=True)
class FitResult:
    """A fitted detector, and the details that its method reports.

    `grid` and `best_cell` are the linear method's search, and `setting` describes another method's best hyperparameters
    on validation. `experts` has the generators of each expert. `curves` maps a metric to its value after each epoch.
    """

    detector: Detector
    grid: tuple[GridCell, ...] = ()
    best_cell: GridCell | None = None
    experts: tuple[tuple[str, ...], ...] = ()
    setting: str = ""
    curves: dict[str, list[float]] = field(default_factory=dict)


class TrainingData[Inputs: FitInputs](ABC):
    """Labelled `rows`, loaded in the form that a fit function reads."""

    split_fractions: ClassVar[dict[Split, float]] = SPLIT_FRACTIONS
    rows: RowMetadata

    @abstractmethod
    def open_inputs(self, dataset_split: DatasetSplit, seed: int) -> AbstractContextManager[Inputs]:
        """Return a context manager for the fit function's argument. The other methods are called inside it."""

    def fit_output_scale(self, detector: Detector, dataset_split: DatasetSplit) -> Detector:
        """Return `detector` after any fitting that needs its own outputs on the validation split."""
        return detector

    @abstractmethod
    def score_test_split(self, detector: Detector, dataset_split: DatasetSplit) -> tuple[Windows, np.ndarray]:
        """Return the windows of the test split and their scores."""

    def read_span_evidence(self) -> np.ndarray:
        """Return `FeatureDataset.read_span_evidence` of the detector that `score_test_split` was called with."""
        return np.full(len(self.rows.tokens), np.nan, np.float32)
