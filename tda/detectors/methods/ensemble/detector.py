"""Detectors that add n-gram scores, and a fine-tuned encoder, to the experts. Imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from tda.detectors.methods.experts.detector import ExpertsDetector
from tda.detectors.tensors import Tensors, add_prefix, select_prefix
from tda.encoder.device import reject_int8
from tda.encoder.early_exit import EarlyExit
from tda.encoder.plan import TokenHead
from tda.encoder.settings import INT8, OUTPUT, WindowSettings

if TYPE_CHECKING:
    from tda.encoder.base_extractor import WindowFeatureExtractor

DELTA_PREFIX = "delta."
_EARLY_EXIT_PREFIX = "early_exit."


def get_token_head(classifier: Tensors, depth: int) -> TokenHead:
    """Return the token head in the tensors of a `TokenClassifier` with `depth` layers."""
    return TokenHead(depth - 1, classifier["token_head.weight"][0], float(classifier["token_head.bias"][0]))


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class NgramDetector(ExpertsDetector):
    """The detector of the `fast` recipe. `ngram_weights` is int8 [buckets, generator families]."""

    method: ClassVar[str] = "ngram"
    uses_gpus: ClassVar[bool] = False
    supports_split_placement: ClassVar[bool] = False
    has_embedded_model: ClassVar[bool] = True

    ngram_weights: np.ndarray

    def load_reader(
        self,
        windows: WindowSettings,
        encoder: str | None,
        precision: str | None = None,
        thread_count: int | None = None,
    ) -> WindowFeatureExtractor:
        from tda.encoder.ngram_extractor import NgramExtractor

        reject_int8(precision)
        extraction = replace(self.extraction, windows=windows, precision=precision or "float32")
        return NgramExtractor(extraction, self.columns, self.ngram_weights)

    def get_window_scorer(self) -> Callable[[np.ndarray], np.ndarray]:
        experts = ExpertsDetector(
            extraction=self.extraction, columns=self.columns, min_tokens=self.min_tokens, views=self.views
        )
        return experts.score_windows

    @property
    def stored_columns(self) -> tuple[str, ...]:
        return (OUTPUT,)

    def get_stored_value_function(self) -> Callable[[np.ndarray], np.ndarray]:
        return partial(_score_as_column, self.get_window_scorer())

    def get_skipped_text_keys(self) -> np.ndarray:
        return np.concatenate([self.seen.train, self.seen.validation])  # the views' weights are fitted on validation

    def score_stored_values(self, values: np.ndarray) -> np.ndarray:
        return values[:, 0]

    def to_tensors(self) -> Tensors:
        return super().to_tensors() | {"ngram_weights": self.ngram_weights}

    @classmethod
    def from_tensors(cls, tensors: Tensors, **base_fields: Any) -> Self:
        return super().from_tensors(tensors, ngram_weights=tensors["ngram_weights"], **base_fields)

    def __repr__(self) -> str:
        return f"<{self.method} detector, {self._calibration_state}>"


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class EnsembleDetector(NgramDetector):
    """The detector of the `default` and `thorough` recipes. `classifier` holds a `TokenClassifier`'s tensors."""

    method: ClassVar[str] = "ensemble"
    uses_gpus: ClassVar[bool] = True
    supports_split_placement: ClassVar[bool] = True
    has_token_scores: ClassVar[bool] = True

    classifier: Tensors
    early_exit: EarlyExit | None = None

    def get_early_exit(self, max_windows: int) -> EarlyExit | None:
        return self.early_exit if max_windows else None  # 0 requests the whole document

    def load_reader(
        self,
        windows: WindowSettings,
        encoder: str | None,
        precision: str | None = None,
        thread_count: int | None = None,
    ) -> WindowFeatureExtractor:
        from tda.encoder.extractor import EncoderFeatureExtractor
        from tda.encoder.models.bert import Encoder

        deltas = select_prefix(self.classifier, DELTA_PREFIX)
        name, prefers_int8 = encoder or self.extraction.encoder.name, self.extraction.precision == INT8
        depth = self.extraction.columns.depth or self.extraction.encoder.layers
        model = Encoder(name, precision, deltas=deltas, prefers_int8=prefers_int8, max_depth=depth)
        token_head = get_token_head(self.classifier, depth)
        options = {"ngram_weights": self.ngram_weights, "language_precision": model.precision, "token_head": token_head}
        extractor = EncoderFeatureExtractor.load(
            replace(self.extraction, windows=windows), self.columns, model, thread_count, **options
        )
        extractor.extraction = replace(extractor.extraction, model_weights=self.extraction.model_weights)
        return extractor

    def to_tensors(self) -> Tensors:
        early_exit = add_prefix(self.early_exit.to_tensors() if self.early_exit else {}, _EARLY_EXIT_PREFIX)
        return super().to_tensors() | add_prefix(self.classifier, "classifier.") | early_exit

    @classmethod
    def from_tensors(cls, tensors: Tensors, **base_fields: Any) -> Self:
        exit_tensors = select_prefix(tensors, _EARLY_EXIT_PREFIX)
        return super().from_tensors(
            tensors,
            classifier=select_prefix(tensors, "classifier."),
            early_exit=EarlyExit.from_tensors(exit_tensors) if exit_tensors else None,
            **base_fields,
        )

    def __repr__(self) -> str:
        return f"<{self.method} detector on {self.extraction.encoder.name}, {self._calibration_state}>"


def _score_as_column(score_windows: Callable[[np.ndarray], np.ndarray], features: np.ndarray) -> np.ndarray:
    return score_windows(features)[:, None]
