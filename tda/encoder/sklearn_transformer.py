"""Topological features as a scikit-learn transformer."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import islice, pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags

from tda.encoder.device import select_device, select_precision
from tda.encoder.extractor import EncoderFeatureExtractor
from tda.encoder.models.bert import Encoder
from tda.encoder.settings import DEFAULT_ENCODER, ColumnSettings, WindowSettings
from tda.errors import UsageError
from tda.features.settings import DEFAULT_THRESHOLDS, FAMILIES, FeatureSettings
from tda.text.cleanup import LAST_VERSION_WITH_CODE
from tda.text.versions import CLEANUP_VERSION

_BATCH_TEXTS = 512


class TopologicalFeatures(TransformerMixin, BaseEstimator):
    """Transform texts to float32 [texts, features], in this process. Calling `fit` is optional.

    A text's row is the mean of its windows' features, weighted by token count. A text without tokens gives a row of
    NaN. By default, `precision` is selected for the hardware at the first `fit`, and is then fixed. `fit` also
    records the clean-up version, so a pickled transformer keeps its features in later releases.
    """

    def __init__(
        self,
        encoder: str = DEFAULT_ENCODER,
        *,
        families: Sequence[str] = FAMILIES,
        window_tokens: int = WindowSettings.tokens,
        max_windows: int = WindowSettings.max_windows,
        thresholds: Sequence[float] = DEFAULT_THRESHOLDS,
        pattern_thresholds: Sequence[float] = (),
        precision: str | None = None,
    ) -> None:
        self.encoder = encoder
        self.families = families
        self.window_tokens = window_tokens
        self.max_windows = max_windows
        self.thresholds = thresholds
        self.pattern_thresholds = pattern_thresholds
        self.precision = precision

    def fit(self, X: Any = None, y: Any = None) -> Self:
        self.cleanup_ = CLEANUP_VERSION
        self.precision_ = self._get_extractor().extraction.precision
        return self

    def transform(self, X: Iterable[str]) -> np.ndarray:
        if isinstance(X, str | Mapping | pa.Table) or getattr(X, "ndim", 1) != 1:
            raise UsageError('pass a list or one column of texts, such as [text] or table["text"].')
        extractor = self._get_extractor()
        texts = iter(X.to_pylist() if isinstance(X, pa.Array | pa.ChunkedArray) else X)
        blocks = [np.empty((0, extractor.plan.width), np.float32)]
        while batch := list(islice(texts, _BATCH_TEXTS)):
            for row, text in enumerate(batch, (len(blocks) - 1) * _BATCH_TEXTS):
                if not isinstance(text, str):
                    raise UsageError(f"text {row} is a {type(text).__name__}, not a string. Remove or replace it.")
            windows, values = extractor.extract_features(batch, self.max_windows)
            block = np.full((len(batch), values.shape[1]), np.nan, np.float32)
            for mean, (start, end) in zip(block, pairwise(windows.offsets), strict=True):
                if start < end:
                    mean[:] = (windows.tokens[start:end] / windows.tokens[start:end].sum()) @ values[start:end]
            blocks.append(block)
        return np.concatenate(blocks)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        extraction = self._get_extractor().extraction
        return np.array(extraction.columns.get_column_names(extraction.encoder), dtype=object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.input_tags.string, tags.input_tags.two_d_array = True, False
        return tags

    def _get_extractor(self) -> EncoderFeatureExtractor:
        features = FeatureSettings(tuple(self.thresholds), tuple(self.pattern_thresholds))
        families = (self.families,) if isinstance(self.families, str) else tuple(self.families)
        # A transformer that was pickled without `cleanup_` was fitted before code was removed from prose.
        cleanup = getattr(self, "cleanup_", LAST_VERSION_WITH_CODE if hasattr(self, "precision_") else CLEANUP_VERSION)
        windows = WindowSettings(self.window_tokens, self.max_windows, cleanup)
        precision = self.precision or getattr(self, "precision_", None) or select_precision(select_device())
        return _get_cached_extractor(str(self.encoder), precision, windows, ColumnSettings(families, features))


@lru_cache(maxsize=1)
def _get_cached_extractor(
    name: str, precision: str, windows: WindowSettings, columns: ColumnSettings
) -> EncoderFeatureExtractor:
    """Return an extractor that is cached outside the estimator, so that clones share it and pickles exclude it."""
    return EncoderFeatureExtractor(Encoder(name, precision), windows, columns)
