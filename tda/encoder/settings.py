"""The settings that determine the values of extracted columns. Imports neither torch nor transformers."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from tda.errors import UsageError
from tda.features.settings import FAMILIES, MAX_TOKENS, FeatureSettings, reject_unknown_keys
from tda.text.versions import CLEANUP_VERSION

DEFAULT_ENCODER = "google-bert/bert-base-uncased"
DEFAULT_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M"
ROBERTA_DETECTOR = "openai-community/roberta-base-openai-detector"
PRECISIONS = ("float32", "bfloat16")
INT8 = "int8"  # a further precision, only for scoring with a fine-tuned encoder
STORED_FAMILIES = (*FAMILIES, "hidden", "likelihood", "cls", "heads", "external")
OUTPUT = "output"  # the family, and its only column, for the output of a detector's built-in model
MIN_WINDOW_TOKENS = 8
LENGTH_COLUMN = "tokens"  # a window's token count, which every extraction has and a detector may use

RANK_LIMITS = (1, 5, 10, 40, 100, 1000)
MASS_LIMITS = (0.5, 0.8, 0.9, 0.95, 0.99)
LIKELIHOOD_STATISTICS = (
    *("log_probability", "entropy", "variance", "log_rank", "mass_above", "excess", "standard_excess"),
    *(f"rank<={limit}" for limit in RANK_LIMITS),
    *(f"mass_above>={limit}" for limit in MASS_LIMITS),
    *("log_probability_spread", "entropy_spread", "excess_spread", "log_probability_step"),
    *("curvature", "surprise_ratio", "rank_ratio"),
)
LIKELIHOOD_STATES = 512
LIKELIHOOD_COLUMNS = (
    *(f"likelihood.{name}" for name in LIKELIHOOD_STATISTICS),
    *(f"likelihood.state{unit}" for unit in range(LIKELIHOOD_STATES)),
)
EXTERNAL_COLUMNS = ("external.log_odds",)
NGRAM_PREFIX = "ngram."


def get_ngram_columns(family_count: int) -> list[str]:
    """Return the column names of an n-gram model's outputs, one for each generator family."""
    return [f"{NGRAM_PREFIX}expert{index}" for index in range(family_count)]


@dataclass(frozen=True)
class EncoderIdentity:
    """Identifies an encoder by `weights`, the hash of its weights and vocabulary. `name` is only its location."""

    name: str = field(compare=False)
    weights: str
    layers: int
    heads: int
    width: int

    def check_matches(self, loaded: Self) -> None:
        """Raise UsageError unless `loaded` equals this encoder, which a detector was trained with."""
        if loaded != self:
            raise UsageError(
                f'the weights or vocabulary at "{loaded.name}" are not those that the detector was trained with, '
                f'which were at "{self.name}". Pass --encoder with the original name or path.'
            )

    @property
    def head_output_names(self) -> tuple[str, ...]:
        return tuple(f"output{unit}" for unit in range(self.width // self.heads))

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "weights": self.weights,
            "layers": self.layers,
            "heads": self.heads,
            "width": self.width,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        reject_unknown_keys(data, "name", "weights", "layers", "heads", "width")
        return cls(data["name"], data["weights"], data["layers"], data["heads"], data["width"])


@dataclass(frozen=True)
class WindowSettings:
    """How texts are split. `tokens` includes [CLS] and [SEP]. A `max_windows` of 0 covers the whole document."""

    tokens: int = 128
    max_windows: int = 4
    cleanup: int = CLEANUP_VERSION

    def __post_init__(self) -> None:
        if not MIN_WINDOW_TOKENS <= self.tokens <= MAX_TOKENS:
            raise UsageError(f"window tokens must be {MIN_WINDOW_TOKENS} to {MAX_TOKENS}; got {self.tokens}.")
        if self.max_windows < 0:
            raise UsageError(f"max windows must be 0 (all) or more; got {self.max_windows}.")

    def estimate_window_count(self, text: str) -> int:
        """Estimate the number of windows in `text`, without tokenizing it."""
        window_count = len(text) // (4 * self.tokens) + 1
        return min(window_count, self.max_windows or window_count)

    def to_json(self) -> dict[str, Any]:
        return {"tokens": self.tokens, "max_windows": self.max_windows, "cleanup": self.cleanup}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        reject_unknown_keys(data, "tokens", "max_windows", "cleanup")
        return cls(
            data.get("tokens", cls.tokens), data.get("max_windows", cls.max_windows), data.get("cleanup", cls.cleanup)
        )


@dataclass(frozen=True)
class ColumnSettings:
    """The families to extract, from the first `depth` layers: all of them if None.

    `hidden` is the mean state of each of `hidden_layers`, or of the last layer; -1 is the last of `depth`.
    `likelihood` is a window's statistics under `language_model`, which is only the location of the weights.
    `cls` is the last layer's state at [CLS], and `heads` is each head's output there.
    `external` is the output of `external_classifier`, also only a location. Setting it adds that family.
    """

    families: tuple[str, ...] = FAMILIES
    features: FeatureSettings = field(default_factory=FeatureSettings)
    hidden_layers: tuple[int, ...] = ()
    depth: int | None = None
    language_model: str | None = field(default=None, compare=False)
    external_classifier: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if tuple(self.families) == (OUTPUT,):
            object.__setattr__(self, "families", (OUTPUT,))
            return
        if not self.families or set(self.families) - set(STORED_FAMILIES):
            raise UsageError(f"choose families from {', '.join(STORED_FAMILIES)}; got {list(self.families)}.")
        if "graph" in self.families and not self.features.thresholds:
            raise UsageError("graph features need a threshold. Pass one, or remove graph from --families.")
        if self.hidden_layers and "hidden" not in self.families:
            raise UsageError("--hidden-layers needs hidden among --families.")
        if self.depth is not None and self.depth < 1:
            raise UsageError(f"--depth must be 1 or more layers; got {self.depth}.")
        if self.depth and any(not -self.depth <= layer < self.depth for layer in self.hidden_layers):
            raise UsageError(f"--hidden-layers {list(self.hidden_layers)} must be within --depth {self.depth}.")
        if self.language_model and "likelihood" not in self.families:
            raise UsageError("--language-model needs likelihood among --families.")
        if "likelihood" in self.families:
            object.__setattr__(self, "language_model", self.language_model or DEFAULT_LANGUAGE_MODEL)
        families = {*self.families, "external"} if self.external_classifier else self.families
        if "external" in families:
            object.__setattr__(self, "external_classifier", self.external_classifier or ROBERTA_DETECTOR)
        object.__setattr__(self, "families", tuple(name for name in STORED_FAMILIES if name in families))
        object.__setattr__(self, "hidden_layers", tuple(sorted(set(self.hidden_layers))))

    @property
    def model_locations(self) -> dict[str, str]:
        """The name or directory of each model in use besides the encoder, by its field's name."""
        return _drop_none_values(
            {"language_model": self.language_model, "external_classifier": self.external_classifier}
        )

    def get_family_columns(self, family: str, encoder: EncoderIdentity) -> list[str]:
        """Return the full names of the columns of `family`, in stored order."""
        if family == "likelihood":
            return list(LIKELIHOOD_COLUMNS)
        if family == "external":
            return list(EXTERNAL_COLUMNS)
        if family == OUTPUT:
            return [OUTPUT]
        depth = min(self.depth or encoder.layers, encoder.layers)
        if family == "hidden":
            layers = sorted({layer + depth if layer < 0 else layer for layer in self.hidden_layers or (-1,)})
            return [f"L{layer}.hidden{unit}" for layer in layers for unit in range(encoder.width)]
        if family == "cls":
            return [f"L{depth - 1}.cls{unit}" for unit in range(encoder.width)]
        names = encoder.head_output_names if family == "heads" else self.features.get_feature_names(family)
        heads = [f"L{layer}H{head}" for layer in range(depth) for head in range(encoder.heads)]
        return [f"{head}.{name}" for head in heads for name in names]

    def get_column_names(self, encoder: EncoderIdentity) -> list[str]:
        return [name for family in self.families for name in self.get_family_columns(family, encoder)]

    def to_json(self) -> dict[str, Any]:
        return _drop_none_values(
            {
                "families": self.families,
                "features": self.features.to_json(),
                "hidden_layers": self.hidden_layers,
                "depth": self.depth,
                **self.model_locations,
            }
        )

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        reject_unknown_keys(
            data, "families", "features", "hidden_layers", "depth", "language_model", "external_classifier"
        )
        return cls(
            data.get("families", FAMILIES),
            FeatureSettings.from_json(data["features"]),
            data.get("hidden_layers", ()),
            data.get("depth"),
            data.get("language_model"),
            data.get("external_classifier"),
        )


@dataclass(frozen=True)
class ExtractionConfig:
    """The models and settings that produced a set of features. Its JSON is stored, and is a fingerprint input.

    `language_weights` and `external_weights` are the hashes of the language model and the external classifier, if they
    are used. `model_weights` is the hash of the detector's built-in model, for the family `output`.
    """

    encoder: EncoderIdentity
    precision: str
    windows: WindowSettings
    columns: ColumnSettings
    language_weights: str | None = None
    model_weights: str | None = None
    external_weights: str | None = None

    def find_missing_columns(self, columns: Iterable[str]) -> list[str]:
        """Return the names in `columns` that this extraction does not provide."""
        stored = {LENGTH_COLUMN, *self.columns.get_column_names(self.encoder)}
        return [
            name
            for name in columns
            if name not in stored and not (self.model_weights and name.startswith(NGRAM_PREFIX))
        ]

    def to_json(self) -> dict[str, Any]:
        return _drop_none_values(
            {
                "encoder": self.encoder.to_json(),
                "precision": self.precision,
                "windows": self.windows.to_json(),
                "columns": self.columns.to_json(),
                "language_weights": self.language_weights,
                "model_weights": self.model_weights,
                "external_weights": self.external_weights,
            }
        )

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return cls(
            EncoderIdentity.from_json(data["encoder"]),
            data["precision"],
            WindowSettings.from_json(data["windows"]),
            ColumnSettings.from_json(data["columns"]),
            data.get("language_weights"),
            data.get("model_weights"),
            data.get("external_weights"),
        )


def _drop_none_values(settings: dict[str, Any]) -> dict[str, Any]:
    """Omit the values that are None, so that an unused setting does not change a fingerprint."""
    return {name: value for name, value in settings.items() if value is not None}
