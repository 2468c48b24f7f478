"""The hyperparameters of the training methods. Field names are those of the options. Imports no heavy library."""

from dataclasses import dataclass
from typing import Any

from tda.errors import UsageError

EDGE_TYPES = ("sequence", "attention")
LIKELIHOOD_SIGNALS = ("likelihood", "language states")


@dataclass(frozen=True)
class BaselineSettings:
    """Fine-tuning tries each of `learning_rates` for up to `epochs`. A `slor_passes` of 0 is one pass per token."""

    learning_rates: tuple[float, ...] = (5e-5,)
    epochs: int = 2
    slor_passes: int = 8

    def __post_init__(self) -> None:
        _check_learning_rates(self.learning_rates)
        _check_epochs(self.epochs)
        if self.slor_passes < 0:
            raise UsageError(f"SLOR passes must be 0 (exact) or more; got {self.slor_passes}.")


@dataclass(frozen=True)
class GcnSettings:
    """`edges` is `sequence`, which links a token to the next two, or `attention`: to the tokens it attends to."""

    epochs: int = 100
    edges: str = EDGE_TYPES[0]

    def __post_init__(self) -> None:
        _check_epochs(self.epochs)
        if self.edges not in EDGE_TYPES:
            raise UsageError(f"edges must be {' or '.join(EDGE_TYPES)}; got {self.edges!r}.")

    def to_json(self) -> dict[str, Any]:
        return {"epochs": self.epochs, "edges": self.edges}


@dataclass(frozen=True)
class EnsembleSettings:
    """`signals` are the models to combine. `learning_rates` has one rate, or is None to scale it to the encoder."""

    signals: tuple[str, ...]
    learning_rates: tuple[float, ...] | None = None
    epochs: int = 3

    def __post_init__(self) -> None:
        _check_epochs(self.epochs)
        if self.learning_rates is not None:
            _check_learning_rates(self.learning_rates)
            if len(self.learning_rates) > 1:
                raise UsageError(f"this method takes one value for --learning-rates; got {len(self.learning_rates)}.")


MethodSettings = BaselineSettings | GcnSettings | EnsembleSettings


def _check_learning_rates(learning_rates: tuple[float, ...]) -> None:
    if not learning_rates or not all(0 < rate <= 1 for rate in learning_rates):
        raise UsageError(f"learning rates must be above 0 and at most 1; got {list(learning_rates)}.")


def _check_epochs(epochs: int) -> None:
    if epochs < 1:
        raise UsageError(f"epochs must be 1 or more; got {epochs}.")
