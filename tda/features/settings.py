"""The names and settings of the features of one attention head."""

from dataclasses import dataclass
from typing import Any, Self

from tda.errors import UsageError

FAMILIES = ("graph", "barcode", "pattern")
DEFAULT_THRESHOLDS = (0.025, 0.05, 0.1, 0.25, 0.5, 0.75)
MAX_TOKENS = 512
CYCLE_CAP = 500

GRAPH_MEASURES = ("edges", "mean_degree", "strong_components", "cycles", "betti0", "betti1")
BARCODE_NAMES = (
    *(f"h{degree}_{name}" for degree in (0, 1) for name in ("sum", "mean", "variance", "entropy", "count")),
    "h0_longest_death",
    "h1_longest_birth",
    "h1_longest_death",
    "h0_deaths>=0.75",
    "h0_deaths>=0.5",
    "h0_deaths<=0.25",
    "h1_births>=0.25",
    "h1_births<=0.95",
    "h1_births<=0.7",
)
PATTERNS = ("to_self", "to_previous", "to_next", "to_cls", "to_sep", "to_comma", "to_period", "to_punctuation")


@dataclass(frozen=True)
class FeatureSettings:
    """`thresholds` define the graphs, and `pattern_thresholds` the binarized pattern distances."""

    thresholds: tuple[float, ...] = DEFAULT_THRESHOLDS
    pattern_thresholds: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        for field in ("thresholds", "pattern_thresholds"):
            values = tuple(sorted({float(value) for value in getattr(self, field)}))
            if not all(0 < value <= 1 for value in values):
                raise UsageError(f"{field.replace('_', ' ')} must be above 0 and at most 1; got {list(values)}.")
            object.__setattr__(self, field, values)

    def to_json(self) -> dict[str, Any]:
        return {"thresholds": self.thresholds, "pattern_thresholds": self.pattern_thresholds}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        reject_unknown_keys(data, "thresholds", "pattern_thresholds")
        return cls(data.get("thresholds", DEFAULT_THRESHOLDS), data.get("pattern_thresholds", ()))

    def get_feature_names(self, family: str) -> tuple[str, ...]:
        """Return the names of one head's features of `family`, in the order in which they are computed and stored."""
        if family == "graph":
            return tuple(f"{measure}@{threshold}" for threshold in self.thresholds for measure in GRAPH_MEASURES)
        if family == "barcode":
            return BARCODE_NAMES
        return PATTERNS + tuple(f"{name}@{threshold}" for threshold in self.pattern_thresholds for name in PATTERNS)


def reject_unknown_keys(data: dict[str, Any], *known_keys: str) -> None:
    """Raise TypeError unless `data` is an object with only `known_keys`: an ignored setting could change features."""
    if not isinstance(data, dict):
        raise TypeError(f"expected an object with the keys {', '.join(known_keys)}; got {data!r}")
    if unknown_keys := sorted(data.keys() - known_keys):
        raise TypeError(f"unknown setting {unknown_keys[0]!r}")
