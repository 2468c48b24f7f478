"""The base class of all detectors."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tda.detectors.calibration import DEFAULT_FPR, Calibration
from tda.detectors.human_ranges import HumanRanges
from tda.detectors.scope import DetectorScope
from tda.detectors.scores import RESULT_FIELDS, build_score_table
from tda.detectors.tensors import Tensors, compute_content_hash
from tda.encoder.early_exit import EarlyExit
from tda.encoder.settings import ExtractionConfig, WindowSettings
from tda.encoder.window_steps import WindowSteps
from tda.errors import TdaError, UsageError
from tda.io.shards import ROW_FIELDS
from tda.text.windows import Windows

if TYPE_CHECKING:
    from tda.encoder.base_extractor import WindowFeatureExtractor

_BATCH_TEXT_COUNT = 128
_SCHEMA = pa.schema([*(ROW_FIELDS.field(name) for name in ("row", "status", "reason")), *RESULT_FIELDS])
_make_empty_keys = partial(np.empty, 0, np.uint64)


@dataclass(frozen=True, eq=False)
class TrainingDataHashes:
    """uint64 hashes of a detector's training texts, of its validation texts, and of their group names."""

    train: np.ndarray = field(default_factory=_make_empty_keys)
    validation: np.ndarray = field(default_factory=_make_empty_keys)
    groups: np.ndarray = field(default_factory=_make_empty_keys)

    def to_tensors(self) -> Tensors:
        return {"fitted": self.train, "tuned": self.validation, "groups": self.groups}

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Self:
        """Invert `to_tensors`. A missing tensor is read as empty."""
        return cls(*(tensors.get(key, _make_empty_keys()) for key in ("fitted", "tuned", "groups")))


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Detector(ABC):
    """Scores a text with the log-odds that it is machine-generated: 0 is a probability of 0.5.

    Probabilities would round to 1 in float32 from log-odds of 17, and tie the most confident scores. `columns` are the
    full names of the input features. A text shorter than `min_tokens`, or not of `content_types`, gets no score.
    `encoder_override` is the encoder's location if it has moved since training, and is not saved. `human_ranges` is
    used only for explanations.
    """

    method: ClassVar[str]
    uses_gpus: ClassVar[bool] = True
    supports_split_placement: ClassVar[bool] = True  # whether CPU workers can take over some of its work
    has_embedded_model: ClassVar[bool] = (
        False  # whether its features depend on its weights, and not on the encoder alone
    )
    has_token_scores: ClassVar[bool] = False  # whether it can find spans
    has_output_scale: ClassVar[bool] = False  # whether training must call `fit_output_scale`

    extraction: ExtractionConfig
    columns: tuple[str, ...]
    min_tokens: int
    content_types: tuple[str, ...] | None = None
    seen: TrainingDataHashes = field(default_factory=TrainingDataHashes)
    calibration: Calibration | None = None
    human_ranges: HumanRanges | None = None
    encoder_override: str | None = None

    def score_windows(self, features: np.ndarray) -> np.ndarray:
        """Return float32 [windows] scores of float32 [windows, columns] `features`, each independent of the others."""
        if features.shape[1:] != (len(self.columns),):
            raise ValueError(f"expected features of shape [windows, {len(self.columns)}]; got {features.shape}")
        with np.errstate(invalid="ignore"):
            scores = self._score_windows(features)
        if np.isnan(scores).any():
            raise TdaError("a feature is not a number, so its text cannot be scored. Check the encoder's weights.")
        return scores

    def get_window_scorer(self) -> Callable[[np.ndarray], np.ndarray]:
        """Return `score_windows` in a form that holds no more weights than it needs, to send to CPU workers."""
        return self.score_windows

    def get_early_exit(self, max_windows: int) -> EarlyExit | None:
        """Return the rule that skips windows when up to `max_windows` are selected, or None to read them all."""
        return None

    @property
    def stored_columns(self) -> tuple[str, ...]:
        """The columns that evaluation and calibration read from an extraction: `columns`, or the score alone."""
        return self.columns

    def get_stored_value_function(self) -> Callable[[np.ndarray], np.ndarray]:
        """Return the function from [windows, columns] to [windows, stored_columns], to send to CPU workers."""
        return np.asarray

    def get_skipped_text_keys(self) -> np.ndarray:
        """Return the hashes of the texts whose outputs an extraction omits, because they are never read."""
        return self.seen.train

    def score_stored_values(self, values: np.ndarray) -> np.ndarray:
        """Return float32 [windows] from [windows, stored_columns]."""
        return self.score_windows(values)

    def fit_output_scale(self, outputs: np.ndarray, machine: np.ndarray, weights: np.ndarray) -> Self:
        """Return the final detector, given its own model's `outputs` for the validation windows."""
        return self

    def with_model_hash(self) -> Self:
        """Set `extraction.model_weights`. It covers the training texts too, because stored outputs omit those."""
        weights = compute_content_hash({"method": self.method}, self._get_model_tensors() | {"fitted": self.seen.train})
        return replace(self, extraction=replace(self.extraction, model_weights=weights))

    def _get_model_tensors(self) -> Tensors:
        """Return the subset of `to_tensors` that determines the output of the detector's own model."""
        return self.to_tensors()

    def load_weights(self) -> Detector:
        """Return the detector itself, or the one that a `DetectorReference` refers to."""
        return self

    @abstractmethod
    def _score_windows(self, features: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def to_tensors(self) -> Tensors:
        """Return all learned parameters."""

    @classmethod
    @abstractmethod
    def from_tensors(cls, tensors: Tensors, **fields: Any) -> Self:
        """Build a detector from the result of `to_tensors`. `fields` are the fields of this base class."""

    def load_reader(
        self,
        windows: WindowSettings,
        encoder: str | None,
        precision: str | None = None,
        thread_count: int | None = None,
    ) -> WindowFeatureExtractor:
        """Load the models that compute `columns`. `encoder` is an alternative location of the same weights."""
        from tda.encoder.extractor import EncoderFeatureExtractor
        from tda.encoder.models.bert import Encoder

        model = Encoder(encoder or self.extraction.encoder.name, precision)
        return EncoderFeatureExtractor.load(
            replace(self.extraction, windows=windows), self.columns, model, thread_count
        )

    def make_scoring_steps(
        self, reader: WindowFeatureExtractor, fpr: float, max_windows: int | None = None
    ) -> WindowSteps[pa.Table]:
        """Return the steps with which `reader.run_steps` turns texts into the table of `build_score_table`.

        They hold no encoder weights. `max_windows` defaults to that of `reader`.
        """
        build_table = partial(
            build_score_table, splitter=reader.splitter, scope=self.scope, calibration=self.calibration, fpr=fpr
        )
        steps = reader.make_steps(build_table, max_windows)
        return replace(
            steps,
            select_windows=partial(_select_windows, self.scope),
            summarize=self.get_window_scorer(),
            keeps_texts=self.has_token_scores,
            early_exit=self.get_early_exit(steps.max_windows),
        )

    def get_settings(self) -> dict[str, Any]:
        """Return the JSON settings that, together with `to_tensors`, determine a score."""
        return {
            "method": self.method,
            "min_tokens": self.min_tokens,
            **({} if self.content_types is None else {"kinds": list(self.content_types)}),
            "extraction": self.extraction.to_json(),
            "columns": list(self.columns),
        }

    @property
    def scope(self) -> DetectorScope:
        return DetectorScope(self.min_tokens, self.content_types)

    @cached_property
    def weights_hash(self) -> str:
        """A hash of everything that determines a score. It excludes the calibration and the models' locations."""
        settings = self.get_settings()
        del settings["extraction"]["encoder"]["name"]
        for name in self.extraction.columns.model_locations:
            del settings["extraction"]["columns"][name]
        return compute_content_hash(settings, self.to_tensors())

    def resolve_fpr(self, fpr: float | None) -> float:
        """Return `fpr`, or the default for None. Raise `UsageError` if the calibration does not support it."""
        if fpr is None:
            return DEFAULT_FPR
        if self.calibration is None:
            raise UsageError(
                "this detector is not calibrated, so it cannot flag texts at a false-positive rate. "
                "Run `tda calibrate` on human texts, or omit the rate to get only scores."
            )
        self.calibration.check_fpr(fpr)
        return fpr

    def check_span_support(self, option: str) -> None:
        """Raise `UsageError` about `option` if `spans` and `machine_fraction` are always null."""
        if not self.has_token_scores:
            raise UsageError(
                f"{option} needs spans, and the detector ({self.method} method) has no token scores to find them "
                "with. Use `default` or `thorough`, or a detector that was trained on texts with one of those methods."
            )
        if not (self.calibration and self.calibration.spans):
            raise UsageError(
                f"{option} needs spans, and the detector has no span calibration. "
                "Run `tda calibrate` on human texts, and use the detector that it writes."
            )

    def score(
        self, texts: Iterable[object] | str, *, max_windows: int | None = None, fpr: float | None = None
    ) -> pa.Table:
        """Score `texts` in this process.

        Return one row per text, in order, with the columns row, status, reason, score, p_value, flagged, windows,
        spans and machine_fraction. A single string is one text. `max_windows` defaults to the number used in
        training; 0 means all.
        """
        resolved_fpr = self.resolve_fpr(fpr)
        settings = self.extraction.windows
        if max_windows is not None:
            settings = replace(settings, max_windows=max_windows)
        remaining = _iter_texts(texts)
        tables, row_count = [_SCHEMA.empty_table()], 0
        while batch := list(islice(remaining, _BATCH_TEXT_COUNT)):
            tables.append(self._score_batch(batch, row_count, settings.max_windows, resolved_fpr))
            row_count += len(batch)
        return pa.concat_tables(tables).combine_chunks()

    def __repr__(self) -> str:
        features = f"{len(self.columns):,} features of {self.extraction.encoder.name}"
        return f"<{self.method} detector: {features}, {self._calibration_state}>"

    @property
    def _calibration_state(self) -> str:
        return "uncalibrated" if self.calibration is None else f"calibrated on {self.calibration.text_count:,} texts"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_reader"}

    @cached_property
    def _reader(self) -> WindowFeatureExtractor:
        return self.load_reader(self.extraction.windows, self.encoder_override)

    def _score_batch(self, batch: list[object], first_row: int, max_windows: int, fpr: float) -> pa.Table:
        texts = [text if isinstance(text, str) else "" for text in batch]
        scored = self._reader.run_steps(self.make_scoring_steps(self._reader, fpr, max_windows), texts)
        invalid_reasons = pa.array([_get_invalid_reason(text) for text in batch], pa.string())
        status = pc.if_else(invalid_reasons.is_valid(), "invalid", scored["status"])
        reason = pc.coalesce(invalid_reasons, scored["reason"])
        rows = np.arange(first_row, first_row + len(batch))
        return pa.table([rows, status, reason, *scored.select(RESULT_FIELDS.names).columns], schema=_SCHEMA)


def _select_windows(scope: DetectorScope, _texts: Sequence[str], windows: Windows) -> np.ndarray:
    return scope.select_windows(windows)


def _iter_texts(texts: Iterable[object] | str) -> Iterator[object]:
    if isinstance(texts, Mapping) or hasattr(texts, "columns"):
        raise UsageError('score takes texts, not a whole table. Pass one column, such as table["text"].')
    if isinstance(texts, pa.Array | pa.ChunkedArray):
        starts = range(0, len(texts), _BATCH_TEXT_COUNT)
        return chain.from_iterable(texts.slice(start, _BATCH_TEXT_COUNT).to_pylist() for start in starts)
    return iter([texts] if isinstance(texts, str | bytes) else texts)


def _get_invalid_reason(text: object) -> str | None:
    if isinstance(text, str) or _is_missing(text):
        return None
    return f"the text is of type {type(text).__name__}, not a string"


def _is_missing(text: object) -> bool:
    """Return whether `text` is None, NaN or pandas' NA, which can exist only if the caller has imported pandas."""
    if isinstance(text, float | np.floating):
        return bool(np.isnan(text))
    return text is None or text is getattr(sys.modules.get("pandas"), "NA", None)
