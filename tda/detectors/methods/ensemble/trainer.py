"""Run the stages of the `fast`, `default` and `thorough` recipes. Each long stage is cached."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from tda.detectors.data.examples import LabelledWindows
from tda.detectors.data.texts import load_tokenizer
from tda.detectors.human_ranges import HumanRanges
from tda.detectors.methods.cache import StageCache
from tda.detectors.methods.checkpoint import TrainingCheckpoint
from tda.detectors.methods.ensemble.cache import PassageCache
from tda.detectors.methods.ensemble.combination import combine_views, compute_balanced_weights, make_linear_view
from tda.detectors.methods.ensemble.crops import DEFAULT_CROP_MIX, HUMAN_CLASS, CropMix, CropSampler, TokenCorpus
from tda.detectors.methods.ensemble.detector import DELTA_PREFIX, EnsembleDetector, NgramDetector, get_token_head
from tda.detectors.methods.ensemble.exit_fitting import fit_early_exit
from tda.detectors.methods.ensemble.finetuning import (
    DEFAULT_UPDATE_RULE,
    FineTuningSettings,
    UpdateRule,
    fine_tune_encoder,
)
from tda.detectors.methods.ensemble.ngram_training import NgramSettings, fit_ngrams
from tda.detectors.methods.ensemble.texts import TrainingTexts, WindowSample
from tda.detectors.methods.experts.fitting import FittedView, ViewFitter, assign_view_columns
from tda.detectors.methods.experts.networks import TrainingTargets
from tda.detectors.methods.registry import METHODS
from tda.detectors.methods.settings import EnsembleSettings
from tda.detectors.tensors import Tensors, add_prefix, select_prefix
from tda.encoder.device import select_device
from tda.encoder.extractor import EncoderFeatureExtractor
from tda.encoder.models.bert import Encoder
from tda.encoder.models.causal import LanguageModel
from tda.encoder.models.external import ExternalClassifier
from tda.encoder.models.hub import add_model_file_versions
from tda.encoder.models.pretrained import load_supported_config
from tda.encoder.ngram_extractor import WORD_TOKENIZER, WordSplitter
from tda.encoder.settings import (
    EXTERNAL_COLUMNS,
    LENGTH_COLUMN,
    LIKELIHOOD_COLUMNS,
    LIKELIHOOD_STATISTICS,
    OUTPUT,
    ColumnSettings,
    ExtractionConfig,
    WindowSettings,
    get_ngram_columns,
)
from tda.encoder.window_steps import TokenBatch
from tda.features.ngrams import score_ngrams
from tda.features.settings import FAMILIES
from tda.text.windows import WindowSplitter

SIGNALS_BY_METHOD = {
    name: method.settings.signals for name, method in METHODS.items() if isinstance(method.settings, EnsembleSettings)
}
TOPOLOGY_HEAD_COUNT = 12
# Windows on which a signal is fitted, and on which signals are combined. Likelihoods cost ten times the rest.
_FIT_WINDOW_COUNT, _COMBINATION_WINDOW_COUNT = 6000, 6000
_LIKELIHOOD_FIT_WINDOW_COUNT, _LIKELIHOOD_COMBINATION_WINDOW_COUNT = 1600, 1500
_FEATURE_CHUNK_WINDOWS = 2048
_MEMORY_BYTES = 1 << 30
# Validation texts come from the training domains, and n-grams transfer to other domains less well than the rest.
_PENALTY, _NGRAM_PENALTY = 0.001, 0.02
_MIN_STEP_COUNT = 40
_MAX_NGRAM_SCORE, _MAX_HIDDEN_STATE = 4096, 64


@dataclass(frozen=True)
class RecipeSettings:
    """`columns` has the topological families, the depth, the language model and the external classifier.

    Fine-tuning takes `step_count` steps or, if that is None, `epochs` passes over the training tokens.
    `sample_fraction` scales the numbers of windows on which signals are fitted and combined. `crop_seed`, if set,
    replaces `seed` in the fine-tuning alone, so that a later round does not repeat the crops of an earlier one.
    `scoring_precision`, if set, replaces `precision` in the fine-tuned encoder.
    """

    encoder: str
    precision: str
    windows: WindowSettings
    columns: ColumnSettings
    learning_rate: float | None = None
    epochs: int = EnsembleSettings.epochs
    step_count: int | None = None
    seed: int = 0
    sample_fraction: float = 1
    ngrams: NgramSettings = field(default_factory=NgramSettings)
    crop_seed: int | None = None
    scoring_precision: str | None = None
    crop_mix: CropMix = DEFAULT_CROP_MIX
    update_rule: UpdateRule = DEFAULT_UPDATE_RULE


def load_window_splitter(settings: RecipeSettings, signals: Sequence[str]) -> WindowSplitter:
    """Return the window splitter of a detector with `signals`. N-grams alone need no tokenizer."""
    windows = settings.windows
    if not _needs_encoder(signals):
        return WordSplitter(None, windows.tokens, windows.cleanup)
    return WindowSplitter(load_tokenizer(settings.encoder, windows.tokens), windows.tokens, windows.cleanup)


def _needs_encoder(signals: Sequence[str]) -> bool:
    return any(signal != "ngram" for signal in signals)


@dataclass(eq=False)
class EnsembleTrainer:
    """Fits each signal on `train`, and combines signals on `validation`.

    Fine-tuning starts from the result of `get_initial_classifier`.
    """

    train: TrainingTexts
    validation: TrainingTexts
    settings: RecipeSettings
    cache: StageCache
    on_step: Callable[[str], None]
    get_initial_classifier: Callable[[], Tensors] = dict

    def __post_init__(self) -> None:
        self._views: dict[str, FittedView] = {}

    def fit_detector(self, signals: Sequence[str], **base_fields: Any) -> NgramDetector:
        """Return an uncalibrated detector that combines `signals`. `base_fields` are its scope and `seen`."""
        settings, uses_words = self.settings, not _needs_encoder(signals)
        views_by_signal = {signal: view for signal in signals if (view := self.fit_view(signal))}
        views = list(views_by_signal.values())
        penalties = [_NGRAM_PENALTY if signal == "ngram" and not uses_words else _PENALTY for signal in views_by_signal]
        uses_likelihoods = any(view.columns[0] in LIKELIHOOD_COLUMNS for view in views)
        window_splitter = load_window_splitter(settings, signals) if uses_words else self.window_splitter
        sample = self.validation.sample_windows(
            window_splitter, self.scale_count(_COMBINATION_WINDOW_COUNT), settings.seed
        )
        examples = self._make_examples(
            sample.select_first(self.scale_count(_LIKELIHOOD_COMBINATION_WINDOW_COUNT)) if uses_likelihoods else sample,
            [name for view in views for name in view.columns],
        )
        log_odds = np.stack([view.compute_log_odds(examples) for view in views], axis=-1)
        columns, indexed_views = assign_view_columns(
            combine_views(views, log_odds, sample.classes[: len(examples)], penalties)
        )
        fields: dict[str, Any] = base_fields | {
            "columns": columns,
            "views": indexed_views,
            "ngram_weights": self.ngrams["weights"],
        }
        fields["human_ranges"] = HumanRanges.from_examples(examples, columns)
        if uses_words:
            extraction = ExtractionConfig(WORD_TOKENIZER, "float32", settings.windows, ColumnSettings((OUTPUT,)))
            return NgramDetector(extraction=extraction, **fields).with_model_hash()
        uses_external = "external" in views_by_signal
        extraction = ExtractionConfig(
            self._encoder.identity,
            self._encoder.precision,
            settings.windows,
            self._get_column_settings(uses_likelihoods, uses_external),
            language_weights=self._likelihoods.model.weights_hash if uses_likelihoods else None,
            external_weights=self._external_scores.model.weights_hash if uses_external else None,
        )
        detector = EnsembleDetector(extraction=extraction, classifier=self.classifier, **fields)
        if "ngram" in views_by_signal:
            scores = np.concatenate([detector.score_windows(block) for _, block in examples.iter_blocks(columns)])
            ngram_scores = np.vstack([block for _, block in examples.iter_blocks(views_by_signal["ngram"].columns)])
            early_exit = fit_early_exit(scores, ngram_scores, examples.machine)
            detector = replace(detector, early_exit=early_exit)
        return detector.with_model_hash()

    def scale_count(self, count: int) -> int:
        return round(count * self.settings.sample_fraction)

    def fit_view(self, signal: str) -> FittedView | None:
        """Return the model that maps the columns of `signal` to log-odds, or None if the settings give no columns."""
        if signal not in self._views and (columns := self._get_signal_columns(signal)):
            self._views[signal] = self._fit_signal(signal, columns)
        return self._views.get(signal)

    def compute_features(self, tokens: TokenBatch, columns: Sequence[str]) -> np.ndarray:
        """Return float32 [windows, columns], for any columns of the signals and the window's length."""
        values = {LENGTH_COLUMN: tokens.lengths}
        ngram_columns = get_ngram_columns(self._family_count)
        if not set(columns).isdisjoint(ngram_columns):
            values |= zip(ngram_columns, score_ngrams(tokens.passages, self.ngrams["weights"]).T, strict=True)
        if not set(columns).isdisjoint(LIKELIHOOD_COLUMNS):
            likelihoods = self._likelihoods.compute_values(tokens.passages, self.on_step)
            values |= zip(LIKELIHOOD_COLUMNS, likelihoods.T, strict=True)
        if not set(columns).isdisjoint(EXTERNAL_COLUMNS):
            external_scores = self._external_scores.compute_values(tokens.passages, self.on_step)
            values |= zip(EXTERNAL_COLUMNS, external_scores.T, strict=True)
        if encoder_columns := [name for name in columns if name not in values]:
            # Detectors with different signals share one cached pass of the encoder.
            view_columns_in_use = [
                name
                for signal in ("encoder", "topology")
                if signal in self._views
                for name in self._views[signal].columns
            ]
            encoder_columns = (
                view_columns_in_use if set(view_columns_in_use).issuperset(encoder_columns) else encoder_columns
            )
            values |= zip(encoder_columns, self._run_encoder(tokens, encoder_columns).T, strict=True)
        return np.stack([values[name] for name in columns], axis=1, dtype=np.float32)

    def compute_token_scores(self, tokens: TokenBatch) -> np.ndarray:
        """Return float32 with the shape of `tokens.ids`. `compute_features` caches them for the same `tokens`."""
        return np.vstack([self._cache_token_scores(chunk) for chunk in self._iter_chunks(tokens)])

    @cached_property
    def ngrams(self) -> Tensors:
        """The fields of an `NgramFit`."""
        train, settings = self.train, self.settings
        self.on_step("fitting n-grams")
        uri = self.cache.get_uri("ngrams", [settings.ngrams.to_json(), settings.seed], train.hash_inputs)
        fit = partial(fit_ngrams, train.texts, train.classes, train.domain_indices, settings.ngrams, settings.seed)
        return self.cache.load_or_compute(uri, lambda: fit().to_tensors())

    @cached_property
    def classifier(self) -> Tensors:
        """The tensors of the fine-tuned `TokenClassifier`."""
        return self.cache.load_or_train(self._classifier_uri, self._fine_tune)

    @cached_property
    def _likelihoods(self) -> PassageCache:
        return self._open_passage_cache("likelihoods", LanguageModel, self.settings.columns.language_model)

    @cached_property
    def _external_scores(self) -> PassageCache:
        return self._open_passage_cache(
            "external-scores", ExternalClassifier, self.settings.columns.external_classifier
        )

    @cached_property
    def window_splitter(self) -> WindowSplitter:
        windows = self.settings.windows
        return WindowSplitter(self._tokenizer, windows.tokens, windows.cleanup)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self.settings.encoder, self.settings.windows.tokens)

    @cached_property
    def _config(self) -> Any:
        return load_supported_config(self.settings.encoder)

    @cached_property
    def _encoder(self) -> Encoder:
        deltas = select_prefix(self.classifier, DELTA_PREFIX)
        return Encoder(self.settings.encoder, self.settings.scoring_precision or self.settings.precision, deltas=deltas)

    @cached_property
    def _encoder_key(self) -> str:
        """Identifies the fine-tuned encoder's outputs in the cache."""
        return self._classifier_uri.rpartition("/")[2] + (self.settings.scoring_precision or "")

    @cached_property
    def _classifier_uri(self) -> str:
        settings = self.settings
        recipe = [settings.encoder, self._depth, settings.windows.tokens, settings.precision, settings.seed]
        recipe += [settings.learning_rate, settings.step_count or -settings.epochs]
        if settings.crop_seed is not None:
            recipe.append(settings.crop_seed)
        if settings.crop_mix != DEFAULT_CROP_MIX:
            recipe += settings.crop_mix
        if settings.update_rule != DEFAULT_UPDATE_RULE:
            recipe += settings.update_rule
        inputs = self.train.hash_inputs | add_prefix(self.get_initial_classifier(), "initial.")
        return self.cache.get_uri("classifier", add_model_file_versions(recipe, settings.encoder), inputs)

    @cached_property
    def _fit_sample(self) -> WindowSample:
        return self.train.sample_windows(self.window_splitter, self.scale_count(_FIT_WINDOW_COUNT), self.settings.seed)

    @property
    def _depth(self) -> int:
        return min(self.settings.columns.depth or self._config.num_hidden_layers, self._config.num_hidden_layers)

    @property
    def _family_count(self) -> int:
        return int(self.train.classes.max())

    def _open_passage_cache(
        self, name: str, model_class: type[LanguageModel | ExternalClassifier], location: str | None
    ) -> PassageCache:
        assert location
        window_tokens, precision = self.settings.windows.tokens, self.settings.precision
        model = model_class(location, select_device(), window_tokens, precision)
        return PassageCache(self.cache, name, model, window_tokens, precision)

    def _get_column_settings(self, uses_likelihoods: bool = False, uses_external: bool = False) -> ColumnSettings:
        columns = self.settings.columns
        families = (
            *(name for name in columns.families if name in FAMILIES),
            "hidden",
            *["likelihood"] * uses_likelihoods,
        )
        language_model = columns.language_model if uses_likelihoods else None
        external_classifier = columns.external_classifier if uses_external else None
        return ColumnSettings(families, columns.features, (), self._depth, language_model, external_classifier)

    def _get_signal_columns(self, signal: str) -> list[str]:
        if signal == "ngram":
            return get_ngram_columns(self._family_count)
        if signal == "likelihood":
            return list(LIKELIHOOD_COLUMNS[: len(LIKELIHOOD_STATISTICS)])
        if signal == "language states":
            return list(LIKELIHOOD_COLUMNS[len(LIKELIHOOD_STATISTICS) :])
        if signal == "external":
            return list(EXTERNAL_COLUMNS)
        columns = self._get_column_settings()
        families = [family for family in columns.families if (family == "hidden") == (signal == "encoder")]
        return [name for family in families for name in columns.get_family_columns(family, self._encoder.identity)]

    def _fit_signal(self, signal: str, columns: list[str]) -> FittedView:
        if signal == "ngram":
            return make_linear_view(columns, np.eye(len(columns)), np.zeros(len(columns)), _MAX_NGRAM_SCORE)
        if signal == "encoder":
            weights, bias = (self.classifier[f"window_head.{name}"] for name in ("weight", "bias"))
            return make_linear_view(columns, (weights[1:] - weights[0]).T, bias[1:] - bias[0], _MAX_HIDDEN_STATE)
        sample = (
            self._fit_sample
            if signal == "topology"
            else self._fit_sample.select_first(self.scale_count(_LIKELIHOOD_FIT_WINDOW_COUNT))
        )
        examples = self._make_examples(sample, columns)
        priors = torch.zeros(len(examples), 1 + self._family_count)
        targets = TrainingTargets(
            torch.from_numpy(sample.classes), torch.from_numpy(compute_balanced_weights(sample.classes)), priors
        )
        fitter = ViewFitter(examples, targets, self.settings.seed, _MEMORY_BYTES)
        self.on_step(f"fitting the {signal} signal")
        if signal == "topology":
            columns = fitter.prune_topology_columns(columns, TOPOLOGY_HEAD_COUNT)
        return fitter.fit_view(columns)

    def _make_examples(self, sample: WindowSample, columns: Sequence[str]) -> LabelledWindows:
        names, rows = (LENGTH_COLUMN, *columns), np.arange(len(sample.classes))
        values, unnamed = self.compute_features(sample.tokens, names), np.full(len(rows), "")
        return LabelledWindows(
            values, names, rows, sample.tokens.lengths, sample.classes != HUMAN_CLASS, unnamed, unnamed
        )

    def _run_encoder(self, tokens: TokenBatch, columns: list[str]) -> np.ndarray:
        def compute_chunk(chunk: TokenBatch) -> Tensors:
            values, token_scores = self._encode_chunk(chunk, columns)
            self._cache_token_scores(chunk, token_scores)
            return {"values": values}

        chunks = []
        for chunk in self._iter_chunks(tokens):
            uri = self.cache.get_uri("features", [self._encoder_key, columns], {"ids": chunk.ids})
            chunks.append(self.cache.load_or_compute(uri, partial(compute_chunk, chunk))["values"])
        return np.vstack(chunks)

    def _iter_chunks(self, tokens: TokenBatch) -> Iterator[TokenBatch]:
        for start in range(0, len(tokens.ids), _FEATURE_CHUNK_WINDOWS):
            self.on_step(f"features of {start:,} of {len(tokens.ids):,} windows")
            yield tokens.select_windows(np.arange(start, min(start + _FEATURE_CHUNK_WINDOWS, len(tokens.ids))))

    def _encode_chunk(self, chunk: TokenBatch, columns: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the encoder's `columns` and the token scores of `chunk`."""
        token_head, column_settings = get_token_head(self.classifier, self._depth), self._get_column_settings()
        extractor = EncoderFeatureExtractor(
            self._encoder, self.settings.windows, column_settings, columns, token_head=token_head
        )
        values = np.empty((len(chunk.ids), len(columns)), np.float32)
        token_scores = np.empty(chunk.ids.shape, np.float32)
        for rows in extractor.iter_features(chunk):
            values[rows.indices], token_scores[rows.indices] = rows.values, rows.token_scores
        return values, token_scores

    def _cache_token_scores(self, chunk: TokenBatch, token_scores: np.ndarray | None = None) -> np.ndarray:
        """Return the cached token scores of `chunk`. If there are none, store `token_scores`, or else compute them."""

        def compute_scores() -> Tensors:
            return {"scores": self._encode_chunk(chunk, [LENGTH_COLUMN])[1] if token_scores is None else token_scores}

        uri = self.cache.get_uri("token-scores", self._encoder_key, {"ids": chunk.ids})
        return self.cache.load_or_compute(uri, compute_scores)["scores"]

    def _fine_tune(self, checkpoint: TrainingCheckpoint) -> Tensors:
        train, settings = self.train, self.settings
        self.on_step("tokenising")
        corpus = TokenCorpus.from_texts(train.texts, self._tokenizer, train.classes, train.domain_indices)
        token_count = settings.epochs * len(corpus.ids)
        step_count = settings.step_count or max(token_count // settings.update_rule.step_tokens, _MIN_STEP_COUNT)
        # Wider encoders need lower rates: 2e-4 at a width of 384 is 7e-5 for BERT.
        learning_rate = settings.learning_rate or 2e-4 * min((384 / self._config.hidden_size) ** 1.5, 10)
        seed = settings.seed if settings.crop_seed is None else settings.crop_seed
        fine_tuning = FineTuningSettings(
            settings.encoder, self._depth, step_count, learning_rate, settings.precision, seed, settings.update_rule
        )
        sampler = CropSampler(corpus, self._tokenizer, settings.windows.tokens, settings.crop_mix)
        difficulty, class_count = self.ngrams["difficulty"], 1 + self._family_count
        return fine_tune_encoder(
            sampler, class_count, difficulty, fine_tuning, checkpoint, self.on_step, self.get_initial_classifier()
        )
