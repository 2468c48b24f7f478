"""Find machine-generated text from the topology of attention maps."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tda import features
    from tda.detectors.file import load_detector
    from tda.encoder.sklearn_transformer import TopologicalFeatures
    from tda.integrations.batches import BatchScorer
    from tda.workflows.scan.dataset import read_scores

__all__ = ["BatchScorer", "TopologicalFeatures", "features", "load_detector", "read_scores"]

_MODULES_BY_NAME = {
    "BatchScorer": "tda.integrations.batches",
    "TopologicalFeatures": "tda.encoder.sklearn_transformer",
    "load_detector": "tda.detectors.file",
    "read_scores": "tda.workflows.scan.dataset",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    if name == "features":
        return import_module("tda.features")
    if name in _MODULES_BY_NAME:
        return getattr(import_module(_MODULES_BY_NAME[name]), name)
    raise AttributeError(f"module 'tda' has no attribute {name!r}")
