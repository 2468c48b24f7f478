"""Fit, score and time any method on one set of splits, as the paper does: on every text, at the 0.5 boundary."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tda.detectors.data.examples import MatrixSpan
from tda.detectors.data.matrix import open_matrix
from tda.detectors.data.rows import compute_key, compute_text_keys
from tda.detectors.data.texts import LabelledTextTokenizer
from tda.detectors.detector import Detector, TrainingDataHashes
from tda.detectors.file import save_detector
from tda.detectors.methods.linear.grid_search import fit_linear
from tda.detectors.methods.registry import METHODS, FitProcedure
from tda.detectors.methods.text_data import TokenizedInputs
from tda.detectors.scope import DetectorScope
from tda.detectors.training import TrainSettings
from tda.encoder.settings import WindowSettings
from tda.evaluation.metrics import ClassificationMetrics, compute_metrics
from tda.evaluation.splits import find_clusters
from tda.studies.attention.columns import get_method_columns, make_study_job
from tda.studies.attention.samples import StudySample
from tda.studies.attention.settings import FIRST_WINDOW, ExperimentBudget
from tda.studies.attention.splits import StudySplits, get_labels, get_texts
from tda.studies.workspace import FeatureLookup, StudyWorkspace
from tda.text.windows import Windows
from tda.workflows.extract.job import ExtractOptions

UNRESTRICTED_SCOPE = DetectorScope(min_tokens=1)
_FINETUNE_VALIDATION_FRACTION = 0.2


@dataclass(frozen=True)
class FittedMethod:
    """`setting` describes the hyperparameters that were best on validation. The counts include both classes."""

    detector: Detector
    setting: str
    train_count: int
    validation_count: int
    curves: dict[str, list[float]] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {"setting": self.setting, "train_texts": self.train_count, "validation_texts": self.validation_count}


class ExperimentRunner:
    """Fits and evaluates methods on `splits`. `extra_samples` are extracted with the test split, for later scoring."""

    def __init__(
        self,
        workspace: StudyWorkspace,
        encoder: str,
        splits: StudySplits,
        budget: ExperimentBudget,
        extra_samples: Sequence[StudySample] = (),
        window: WindowSettings = FIRST_WINDOW,
    ) -> None:
        self._workspace, self._encoder, self._budget, self._window = workspace, encoder, budget, window
        self.splits = splits
        self._scored_samples = [*splits.test, *extra_samples]
        self._fitted: dict[str, FittedMethod] = {}
        self._features: dict[str | None, FeatureLookup] = {}

    @property
    def features(self) -> FeatureLookup:
        """The features of every text, for all linear methods."""
        if None not in self._features:
            texts = get_texts([*self.splits.train, *self.splits.validation, *self._scored_samples])
            self._features[None] = self._workspace.extract_features(make_study_job(self._encoder, self._window), texts)
        return self._features[None]

    def fit_method(self, method: str) -> FittedMethod:
        if method not in self._fitted:
            # A name that is not in the registry is a set of columns for the linear method.
            procedure = METHODS[method].on_texts if method in METHODS else None
            self._fitted[method] = self._fit_on_texts(method, procedure) if procedure else self._fit_linear(method)
        return self._fitted[method]

    def score_samples(self, method: str, samples: Sequence[StudySample]) -> np.ndarray:
        detector = self.fit_method(method).detector
        features = self._features[method] if detector.has_embedded_model else self.features
        return detector.score_windows(features.load_matrix(get_texts(samples), detector.columns))

    def evaluate_method(self, method: str, samples: Sequence[StudySample]) -> ClassificationMetrics:
        return compute_sample_metrics(self.score_samples(method, samples), samples)

    def save_method(self, method: str, directory: str) -> None:
        save_detector(self.fit_method(method).detector, directory, self._workspace.endpoint)

    def measure_milliseconds(self, method: str, text_count: int) -> float | None:
        """Return the time per test text in this process, with the model loaded, or None if `text_count` is 0."""
        if not text_count:
            return None
        detector, texts = replace(self.fit_method(method).detector), get_texts(self.splits.test[:text_count])
        detector.score(texts[:1])
        started = time.perf_counter()
        detector.score(texts)
        return 1000 * (time.perf_counter() - started) / len(texts)

    def _fit_linear(self, method: str) -> FittedMethod:
        train, validation, features = self.splits.train, self.splits.validation, self.features
        columns, seen = get_method_columns(method, features.extraction), hash_training_samples(train, validation)
        texts, is_machine = get_texts([*train, *validation]), get_labels([*train, *validation])

        def fit_detector(_: object) -> tuple[Detector, str]:
            self._workspace.on_step(f'Fitting the method "{method}" on {len(columns):,} features.')
            spans = _make_span(0, len(train)), _make_span(len(train), len(validation))
            fields = {"extraction": features.extraction, "columns": columns, "seen": seen, **vars(UNRESTRICTED_SCOPE)}
            with open_matrix(len(texts), len(columns), TrainSettings.memory_bytes) as matrix:
                features.fill_matrix(matrix, texts, columns)
                detector, _, best_setting = fit_linear(matrix, *spans, is_machine, **fields)
            return detector, str(best_setting)

        settings = {"extraction": features.extraction.to_json(), "columns": columns}
        inputs = seen.to_tensors() | {"texts": compute_text_keys(texts), "labels": is_machine}
        cached = self._workspace.model_cache.load_or_fit(method, settings, inputs, fit_detector)
        return FittedMethod(*cached, len(train), len(validation))

    def _fit_on_texts(self, method: str, procedure: FitProcedure) -> FittedMethod:
        budget = self._budget
        train, validation = self.splits.train, self.splits.validation
        if method == "finetune" and budget.finetune_texts:
            train = _select_first_pairs(train, budget.finetune_texts)
            validation = _select_first_pairs(validation, int(budget.finetune_texts * _FINETUNE_VALIDATION_FRACTION))
        text_tokenizer = LabelledTextTokenizer(self._encoder, self._window)
        inputs = build_tokenized_inputs(self._workspace, text_tokenizer, train, validation, budget.baselines)
        fitted = procedure.fit_detector(inputs)
        model = fitted.detector
        if not model.has_output_scale:
            self._extract_outputs(method, model, self._scored_samples)
            return FittedMethod(model, fitted.setting, len(train), len(validation))
        validation = _select_first_pairs(validation, budget.slor_texts or len(validation))
        outputs = self._extract_outputs(method, model, [*validation, *self._scored_samples]).load_matrix(
            get_texts(validation), model.columns
        )
        detector = model.fit_output_scale(outputs[:, 0], get_labels(validation), np.ones(len(validation)))
        return FittedMethod(detector, f"{budget.baselines.slor_passes or 'exact'} passes", len(train), len(validation))

    def _extract_outputs(self, method: str, model: Detector, samples: Sequence[StudySample]) -> FeatureLookup:
        self._features[method] = self._workspace.extract_features(
            ExtractOptions.for_detector(model).create_job(None), get_texts(samples)
        )
        return self._features[method]


def build_tokenized_inputs[Settings](
    workspace: StudyWorkspace,
    tokenizer: LabelledTextTokenizer,
    train: Sequence[StudySample],
    validation: Sequence[StudySample],
    settings: Settings,
) -> TokenizedInputs[Settings]:
    """Return the argument of a text method's fit function."""
    return TokenizedInputs(
        scope=UNRESTRICTED_SCOPE,
        seen=hash_training_samples(train, validation),
        seed=0,
        train=tokenizer.tokenize_texts(get_texts(train), get_labels(train)),
        validation=tokenizer.tokenize_texts(get_texts(validation), get_labels(validation)),
        tokenizer=tokenizer,
        settings=settings,
        cache=workspace.model_cache,
        on_step=workspace.on_progress,
    )


def compute_sample_metrics(scores: np.ndarray, samples: Sequence[StudySample]) -> ClassificationMetrics:
    """Return the metrics of `scores`, with intervals that resample clusters of linked `samples`."""
    groups = np.array([compute_key(sample.group) for sample in samples], np.uint64)
    return compute_metrics(scores, get_labels(samples), find_clusters(compute_text_keys(get_texts(samples)), groups))


def _select_first_pairs(samples: Sequence[StudySample], count: int) -> list[StudySample]:
    """Return the first `count` samples, rounded down to whole pairs, and at least one pair."""
    return list(samples[: max(count - count % 2, 2)])


def hash_training_samples(train: Sequence[StudySample], validation: Sequence[StudySample]) -> TrainingDataHashes:
    groups = np.array([compute_key(sample.group) for sample in (*train, *validation) if sample.group], np.uint64)
    return TrainingDataHashes(
        np.unique(compute_text_keys(get_texts(train))),
        np.unique(compute_text_keys(get_texts(validation))),
        np.unique(groups),
    )


def _make_span(start: int, count: int) -> MatrixSpan:
    """Return a span of `count` equally weighted documents of one window each, from row `start`."""
    ones = np.ones(count, np.int64)
    return MatrixSpan(start, Windows(np.arange(count + 1), ones - 1, ones, ones), np.arange(start, start + count))
