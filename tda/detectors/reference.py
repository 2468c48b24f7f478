"""A reference to a stored detector, small enough to send to every worker."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tda.detectors.detector import Detector
from tda.detectors.file import load_detector
from tda.detectors.tensors import Tensors
from tda.errors import TdaError


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class DetectorReference(Detector):
    """Has a detector's settings, calibration and hash. `load_weights` reads the rest from `uri`."""

    uri: str
    endpoint: str | None
    expected_hash: str

    @classmethod
    def from_detector(cls, detector: Detector, uri: str, endpoint: str | None) -> Self:
        """Refer to the copy of `detector` that is stored at `uri`."""
        return cls(
            extraction=detector.extraction,
            columns=(),
            min_tokens=detector.min_tokens,
            content_types=detector.content_types,
            calibration=detector.calibration,
            uri=uri,
            endpoint=endpoint,
            expected_hash=detector.weights_hash,
        )

    @property
    def weights_hash(self) -> str:
        return self.expected_hash

    def load_weights(self) -> Detector:
        detector = load_detector(self.uri, self.endpoint, **self.extraction.columns.model_locations)
        if detector.weights_hash != self.expected_hash:
            raise TdaError(f"the detector in {self.uri} was replaced during this run. Run the command again.")
        return detector

    def _score_windows(self, features: np.ndarray) -> np.ndarray:
        return self.load_weights().score_windows(features)

    def to_tensors(self) -> Tensors:
        return self.load_weights().to_tensors()

    @classmethod
    def from_tensors(cls, tensors: Tensors, **fields: Any) -> Self:
        raise TypeError("a DetectorReference is not stored. Store the detector that it refers to.")

    def __repr__(self) -> str:
        return f"<reference to the detector in {self.uri}>"
