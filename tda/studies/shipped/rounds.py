"""One round of the shipped recipe: fit, combine and calibrate the three detectors on part of the corpus."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tda.detectors.calibration import Calibration
from tda.detectors.data.rows import compute_key
from tda.detectors.data.splits import MIN_TOKENS
from tda.detectors.detector import Detector, TrainingDataHashes
from tda.detectors.methods.cache import StageCache
from tda.detectors.methods.ensemble.detector import EnsembleDetector
from tda.detectors.methods.ensemble.texts import TrainingTexts
from tda.detectors.methods.ensemble.trainer import (
    SIGNALS_BY_METHOD,
    EnsembleTrainer,
    RecipeSettings,
    load_window_splitter,
)
from tda.detectors.scope import DetectorScope
from tda.detectors.scores import compute_document_scores, compute_prefix_scores
from tda.detectors.spans.columns import fit_span_calibration
from tda.detectors.spans.segmentation import compute_document_evidence
from tda.detectors.tensors import Tensors
from tda.encoder.early_exit import find_probe_indices
from tda.encoder.settings import NGRAM_PREFIX
from tda.encoder.window_steps import TokenBatch
from tda.studies.shipped.corpus import FAMILIES, get_column, order_by_source_weight
from tda.text.windows import Windows, WindowSplitter

SCOPE = DetectorScope(MIN_TOKENS, ("en",))
# Their texts are too unlike each other to share a topic, and too few to weigh as a domain each.
_SINGLE_DOMAIN_SOURCES = ("l2r",)
_BAND_EDGES = (64, 128, 192, 256)
_PREFIX_WORD_COUNTS = ((26, 48), (52, 96))  # one prefix for each of the first two bands
_PREFIX_TOKEN_COUNTS = (190, 251)  # and one for the fourth, which lies between one and two windows
_CALIBRATION_TEXT_COUNT, _LIKELIHOOD_CALIBRATION_TEXT_COUNT = 5000, 900
_MIN_SOURCE_SIZE = 199  # in a smaller source, one or two outliers would set the threshold
_LONG_TEXT_CHARACTERS, _MIN_LONG_TEXT_COUNT = 1350, 1040  # a rate of 0.001 takes 999 texts in the last band


@dataclass(eq=False)
class TrainingRound:
    """Trains on the rows of `corpus`, starting from the result of `get_initial_classifier`."""

    corpus: pa.Table
    settings: RecipeSettings
    cache: StageCache
    on_step: Callable[[str], None]
    get_initial_classifier: Callable[[], Tensors] = dict

    def __post_init__(self) -> None:
        self._detectors: dict[tuple[str, ...], Detector] = {}

    @cached_property
    def trainer(self) -> EnsembleTrainer:
        train, validation = (_get_training_texts(self._select_split(split)) for split in ("train", "validation"))
        return EnsembleTrainer(train, validation, self.settings, self.cache, self.on_step, self.get_initial_classifier)

    def get_classifier(self) -> Tensors:
        """Return the tensors of the fine-tuned classifier, and train it on the first call."""
        return self.trainer.classifier

    def get_detector(self, signals: tuple[str, ...]) -> Detector:
        """Return the calibrated detector that combines `signals`, and build it on the first call."""
        if signals not in self._detectors:
            detector = self.trainer.fit_detector(signals, seen=self._seen, **vars(SCOPE))
            calibration = self._calibrate(detector)
            if detector.has_token_scores:
                calibration = replace(calibration, spans=self._span_calibration)
            self._detectors[signals] = replace(detector, calibration=calibration)
        return self._detectors[signals]

    def get_calibration_texts(self, uses_likelihoods: bool) -> tuple[pa.Table, list[list[str]]]:
        """Return the human rows of the calibration, and their texts in each form: whole, and as short prefixes."""
        humans = self._select_split("test").filter(pc.field("label") == "human")
        humans = order_by_source_weight(humans.take(np.unique(get_column(humans, "cluster"), return_index=True)[1]))
        text_count = self.trainer.scale_count(
            _LIKELIHOOD_CALIBRATION_TEXT_COUNT if uses_likelihoods else _CALIBRATION_TEXT_COUNT
        )
        is_long = pc.utf8_length(humans["clean_text"]).to_numpy() >= _LONG_TEXT_CHARACTERS
        is_needed = is_long & (np.cumsum(is_long) <= self.trainer.scale_count(_MIN_LONG_TEXT_COUNT))
        humans = humans.filter(is_needed | (np.arange(len(humans)) < text_count))
        texts = humans["clean_text"].to_pylist()
        if uses_likelihoods:
            # The last band starts at two windows. More would cost time, and a mean of more windows varies less.
            texts = [
                text[: text.rfind(" ", 0, _LONG_TEXT_CHARACTERS)] if len(text) > _LONG_TEXT_CHARACTERS else text
                for text in texts
            ]
        return humans, [
            texts,
            *([_truncate_to_prefix(text, *bounds) for text in texts] for bounds in _PREFIX_WORD_COUNTS),
        ]

    def score_texts(self, detector: Detector, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return each text's score, or NaN if a scan would give it none, and the number of its tokens."""
        windows, _, document_scores = self._score_windows(detector, texts)
        scores = np.where(SCOPE.get_statuses(windows) == "ok", document_scores, np.nan)
        return scores.astype(np.float32), windows.document_tokens

    @cached_property
    def _seen(self) -> TrainingDataHashes:
        train, validation = self._select_split("train"), self._select_split("validation")
        groups = {compute_key(group) for table in (train, validation) for group in table["group"].to_pylist()}
        keys = (np.unique(table["text_key"].to_numpy()) for table in (train, validation))
        return TrainingDataHashes(next(keys), next(keys), np.array(sorted(groups), np.uint64))

    @cached_property
    def _span_calibration(self) -> Calibration | None:
        """Shared by `default` and `thorough`. Its token scores are cached when `default` is calibrated."""
        humans, (texts, *_) = self.get_calibration_texts(uses_likelihoods=False)
        windows, ids = self.trainer.window_splitter.split_texts(texts, self.settings.windows.max_windows)
        evidence = compute_document_evidence(
            windows, self.trainer.compute_token_scores(TokenBatch(ids, windows.tokens))
        )
        evidence[SCOPE.get_statuses(windows) != "ok"] = np.nan
        return fit_span_calibration(evidence, windows.document_tokens, get_column(humans, "text_key"))

    def _select_split(self, split: str) -> pa.Table:
        return self.corpus.filter(pc.field("split") == split)

    def _load_splitter(self, detector: Detector) -> WindowSplitter:
        signals = SIGNALS_BY_METHOD["default" if isinstance(detector, EnsembleDetector) else "fast"]
        return load_window_splitter(self.settings, signals)

    def _score_windows(self, detector: Detector, texts: Sequence[str]) -> tuple[Windows, np.ndarray, np.ndarray]:
        """Return the windows of `texts`, the score of every window, and each text's score with any early exit."""
        windows, ids = self._load_splitter(detector).split_texts(texts, self.settings.windows.max_windows)
        features = self.trainer.compute_features(TokenBatch(ids, windows.tokens, windows.passages), detector.columns)
        scores = read_scores = detector.score_windows(features)
        if early_exit := detector.get_early_exit(self.settings.windows.max_windows):
            probe_indices = find_probe_indices(windows)
            ngram_scores = features[:, np.strings.startswith(detector.columns, NGRAM_PREFIX)]
            is_deferred = early_exit.find_deferred_windows(probe_indices, ngram_scores)
            is_skipped = early_exit.find_skipped_windows(probe_indices, is_deferred, scores)
            read_scores = np.where(is_skipped, scores[probe_indices], scores)
        return windows, scores, compute_document_scores(windows, read_scores)

    def _calibrate(self, detector: Detector) -> Calibration:
        """Fit a calibration on each human test text at every length: three prefixes, its first window, and so on."""
        humans, variants = self.get_calibration_texts(uses_likelihoods=bool(detector.extraction.language_weights))
        splitter = self._load_splitter(detector)
        variants.append([_truncate_to_tokens(text, splitter, *_PREFIX_TOKEN_COUNTS) for text in variants[0]])
        text_indices, scores, tokens = [], [], []
        for variant in variants:
            windows, window_scores, document_scores = self._score_windows(detector, variant)
            for index in np.flatnonzero(SCOPE.get_statuses(windows) == "ok"):
                window_slice = slice(*windows.offsets[index : index + 2])
                means, lengths = compute_prefix_scores(windows.tokens[window_slice], window_scores[window_slice])
                means[-1] = document_scores[index]  # a prefix need not exit when its whole text does
                text_indices += [index] * len(means)
                scores.append(means)
                tokens.append(lengths)
        sources, keys = get_column(humans, "source")[text_indices], get_column(humans, "text_key")[text_indices]
        return Calibration.fit(
            np.concatenate(scores), np.concatenate(tokens), sources, keys, _BAND_EDGES, _MIN_SOURCE_SIZE
        )


def _truncate_to_prefix(text: str, min_word_count: int, max_word_count: int) -> str:
    word_count = min_word_count + compute_key(text) % (max_word_count - min_word_count + 1)
    return " ".join(text.split(" ")[:word_count])


def _truncate_to_tokens(text: str, splitter: WindowSplitter, min_token_count: int, max_token_count: int) -> str:
    """Return a prefix of `text` with a token count in this range, or "" if `text` is no longer than that."""
    token_count = min_token_count + compute_key(text) % (max_token_count - min_token_count + 1)
    end = splitter.find_prefix_end(text, token_count)
    return text[:end] if end < len(text) else ""


def _get_training_texts(table: pa.Table) -> TrainingTexts:
    classes = np.array([("", *FAMILIES).index(family) for family in table["family"].to_pylist()])
    sources, domains = get_column(table, "source"), get_column(table, "domain")
    domains = np.where(np.isin(sources, _SINGLE_DOMAIN_SOURCES), sources, sources + "/" + domains)
    return TrainingTexts(table["clean_text"].to_pylist(), classes, domains)
