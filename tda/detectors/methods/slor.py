"""Logistic regression on SLOR: (a window's pseudo-log-likelihood - its unigram log-probability) / its tokens."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from tda.detectors.methods.text_detector import LoadedTextModel, TextDetector
from tda.detectors.tensors import Tensors
from tda.encoder.settings import ExtractionConfig
from tda.encoder.window_steps import TokenBatch

if TYPE_CHECKING:
    import torch

    from tda.detectors.data.texts import TokenizedTexts
    from tda.detectors.methods.fitting import FitResult
    from tda.detectors.methods.settings import BaselineSettings
    from tda.detectors.methods.text_data import TokenizedInputs


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SlorDetector(TextDetector):
    """`unigrams` has each token's log-probability. `coefficients` are the slope and intercept from SLOR to log-odds."""

    method: ClassVar[str] = "slor"
    has_output_scale: ClassVar[bool] = True

    unigrams: np.ndarray
    passes: int
    coefficients: np.ndarray = field(default_factory=partial(np.array, [1, 0], np.float32))

    def fit_output_scale(self, outputs: np.ndarray, machine: np.ndarray, weights: np.ndarray) -> Self:
        """Fit `coefficients` on validation `outputs`. On training texts, `unigrams` would overestimate rare words."""
        from sklearn.linear_model import LogisticRegression

        mean, deviation = outputs.mean(), outputs.std() or 1
        regression = LogisticRegression().fit((outputs[:, None] - mean) / deviation, machine, weights)
        slope = regression.coef_[0, 0] / deviation
        return replace(self, coefficients=np.array([slope, regression.intercept_[0] - slope * mean], np.float32))

    def _score_windows(self, features: np.ndarray) -> np.ndarray:
        return features[:, 0] * self.coefficients[0] + self.coefficients[1]

    def _load_model(self, name: str, tokenizer: Any, device: torch.device, precision: str) -> LoadedTextModel:
        import torch

        from tda.encoder.models.bert import compute_encoder_identity
        from tda.encoder.models.masked import PseudoLikelihood, load_masked_model

        model = load_masked_model(name)
        identity = compute_encoder_identity(name, tokenizer, model)
        likelihood = PseudoLikelihood(model.to(device, getattr(torch, precision)), tokenizer.mask_token_id, self.passes)

        def compute_output(tokens: TokenBatch) -> np.ndarray:
            unigram = np.where(_mask_content_tokens(tokens), self.unigrams[tokens.ids], 0).sum(axis=1, dtype=np.float64)
            return ((likelihood(tokens.ids, tokens.lengths) - unigram) / (tokens.lengths - 2)).astype(np.float32)

        return LoadedTextModel(identity, compute_output, self.passes or self.extraction.windows.tokens)

    def _get_model_tensors(self) -> Tensors:
        return {"unigrams": self.unigrams, "passes": np.array([self.passes], np.int64)}

    def to_tensors(self) -> Tensors:
        return self._get_model_tensors() | {"line": self.coefficients}

    @classmethod
    def from_tensors(cls, tensors: Tensors, **fields: Any) -> Self:
        return cls(
            unigrams=tensors["unigrams"], passes=int(tensors["passes"][0]), coefficients=tensors["line"], **fields
        )


def fit_slor(inputs: TokenizedInputs[BaselineSettings]) -> FitResult:
    """The fit function of the `slor` method. The detector still needs `fit_output_scale`."""
    passes, tokenizer = inputs.settings.slor_passes, inputs.tokenizer

    def fit_model(_: object) -> tuple[SlorDetector, str]:
        fields = inputs.detector_fields
        return fit_unigrams(inputs.train, tokenizer.tokenizer, passes, tokenizer.extraction, **fields), ""

    return inputs.load_or_fit(SlorDetector.method, {"slor_passes": passes}, fit_model)


def fit_unigrams(
    train: TokenizedTexts, tokenizer: Any, passes: int, extraction: ExtractionConfig, **base_fields: Any
) -> SlorDetector:
    """Return a detector without fitted `coefficients`. Tokens of both classes are counted, with add-one smoothing."""
    from tda.encoder.models.bert import compute_encoder_identity
    from tda.encoder.models.masked import load_masked_model

    name = extraction.encoder.name
    extraction = replace(extraction, encoder=compute_encoder_identity(name, tokenizer, load_masked_model(name)))
    counts = np.bincount(train.ids[_mask_content_tokens(train.tokens)], minlength=len(tokenizer)) + 1
    unigrams = np.log(counts / counts.sum()).astype(np.float32)
    return SlorDetector(unigrams=unigrams, passes=passes, extraction=extraction, **base_fields)


def _mask_content_tokens(tokens: TokenBatch) -> np.ndarray:
    """Return a mask, shaped like `tokens.ids`, of the tokens between [CLS] and [SEP]."""
    positions = np.arange(tokens.ids.shape[1])
    return (positions > 0) & (positions < tokens.lengths[:, None] - 1)
