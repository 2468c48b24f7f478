"""Logistic regression on the TF-IDF of a window's words and word pairs."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from tda.detectors.methods.text_detector import LoadedTextModel, TextDetector
from tda.detectors.tensors import Tensors
from tda.encoder.window_steps import TokenBatch
from tda.errors import UsageError

if TYPE_CHECKING:
    import torch
    from scipy.sparse import csr_matrix

    from tda.detectors.data.texts import TokenizedTexts
    from tda.detectors.methods.fitting import FitResult
    from tda.detectors.methods.linear.grid_search import GridCell
    from tda.detectors.methods.text_data import TokenizedInputs

_HASH_BUCKET_COUNT = 2**31 - 1
_MIN_WINDOW_COUNT = 2
_MAX_TERM_COUNT = 2**18
_RELATIVE_COST = 0.02


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class TfidfDetector(TextDetector):
    """`terms` are the sorted hashes of the words and pairs, so a detector holds none of its training text.

    `idf` is float32 [terms], and `coefficients` is float32 [terms + 1], the intercept last.
    """

    method: ClassVar[str] = "tfidf"
    uses_gpus: ClassVar[bool] = False

    terms: np.ndarray
    idf: np.ndarray
    coefficients: np.ndarray

    def _load_model(self, name: str, tokenizer: Any, device: torch.device, precision: str) -> LoadedTextModel:
        from tda.encoder.models.bert import compute_encoder_identity

        def compute_output(tokens: TokenBatch) -> np.ndarray:
            vectors = _compute_tfidf(_count_terms(tokens.passages), self.terms, self.idf)
            return vectors @ self.coefficients[:-1] + self.coefficients[-1]

        return LoadedTextModel(compute_encoder_identity(name, tokenizer), compute_output, _RELATIVE_COST)

    def to_tensors(self) -> Tensors:
        return {"terms": self.terms, "idf": self.idf, "coefficients": self.coefficients}

    @classmethod
    def from_tensors(cls, tensors: Tensors, **fields: Any) -> Self:
        return cls(terms=tensors["terms"], idf=tensors["idf"], coefficients=tensors["coefficients"], **fields)


def fit_tfidf_method(inputs: TokenizedInputs[object]) -> FitResult:
    """The fit function of the `tfidf` method."""

    def fit_model(_: object) -> tuple[TfidfDetector, str]:
        extraction = inputs.tokenizer.extraction
        detector, cell = fit_tfidf(inputs.train, inputs.validation, extraction=extraction, **inputs.detector_fields)
        return detector, str(cell)

    return inputs.load_or_fit(TfidfDetector.method, {}, fit_model)


def fit_tfidf(train: TokenizedTexts, validation: TokenizedTexts, **base_fields: Any) -> tuple[TfidfDetector, GridCell]:
    """Fit the linear detector's grid on `train`. Return the best detector on `validation`, and its cell."""
    from tda.detectors.methods.linear.grid_search import evaluate_grid
    from tda.detectors.methods.linear.logistic import fit_grid

    counts = _count_terms(train.windows.passages)
    hashes, window_frequencies = np.unique(counts.indices, return_counts=True)
    frequent_indices = np.argsort(-window_frequencies, kind="stable")[:_MAX_TERM_COUNT]
    term_indices = np.sort(frequent_indices[window_frequencies[frequent_indices] >= _MIN_WINDOW_COUNT])
    if not len(term_indices):
        raise UsageError("no word occurs in two training windows, so the TF-IDF vocabulary is empty. Add texts.")
    terms, idf = (
        hashes[term_indices],
        (np.log((1 + counts.shape[0]) / (1 + window_frequencies[term_indices])) + 1).astype(np.float32),
    )
    with ThreadPoolExecutor(1) as pool:
        # In one block, since each block's gradient is as wide as the vocabulary.
        grid = fit_grid(
            _compute_tfidf(counts, terms, idf),
            train.window_labels,
            train.windows.token_fractions,
            pool,
            counts.shape[0],
        )
    models = grid.reshape(-1, len(terms) + 1)
    margins = _compute_tfidf(_count_terms(validation.windows.passages), terms, idf) @ models[:, :-1].T + models[:, -1]
    cells, best_cell = evaluate_grid(margins, validation.windows, validation.machine)
    return TfidfDetector(
        terms=terms, idf=idf, coefficients=models[cells.index(best_cell)].copy(), **base_fields
    ), best_cell


def _count_terms(passages: Sequence[str]) -> csr_matrix:
    from sklearn.feature_extraction.text import HashingVectorizer

    hasher = HashingVectorizer(
        ngram_range=(1, 2), n_features=_HASH_BUCKET_COUNT, alternate_sign=False, norm=None, dtype="float32"
    )
    return hasher.transform(passages)


def _compute_tfidf(counts: csr_matrix, terms: np.ndarray, idf: np.ndarray) -> csr_matrix:
    """Return [windows, terms] TF-IDF vectors, each with an L2 norm of 1 or 0."""
    from scipy.sparse import csr_matrix
    from sklearn.preprocessing import normalize

    term_indices = np.minimum(np.searchsorted(terms, counts.indices), len(terms) - 1)
    weights = counts.data * idf[term_indices] * (terms[term_indices] == counts.indices)
    vectors = csr_matrix((weights, term_indices, counts.indptr.copy()), shape=(counts.shape[0], len(terms)))
    vectors.eliminate_zeros()
    return normalize(vectors, copy=False)
