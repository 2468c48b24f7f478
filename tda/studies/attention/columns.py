"""The extraction that all linear methods of the studies share, and each method's columns."""

import re

from tda.encoder.models.pretrained import load_supported_config
from tda.encoder.settings import ColumnSettings, ExtractionConfig, WindowSettings
from tda.features.settings import DEFAULT_THRESHOLDS, FAMILIES, FeatureSettings
from tda.studies.attention.settings import FIRST_WINDOW
from tda.workflows.extract.job import ExtractJob

_TOPOLOGY = r"L\d+H\d+\.(?!to_\w+@)"
_PATTERNS = {
    "cls": r"L\d+\.cls",
    "graph": r"L\d+H\d+\.(?!to_)\w+@",
    "barcode": r"L\d+H\d+\.h[01]_",
    "pattern": r"L\d+H\d+\.to_\w+$",
    "pattern01": r"L\d+H\d+\.to_\w+@",
    "all": _TOPOLOGY,
    "hidden": r"L\d+\.hidden",
    "all+hidden": rf"{_TOPOLOGY}|L\d+\.hidden",
    "h0-sums": r"L\d+H\d+\.h0_sum",
    "cheap": rf"{_TOPOLOGY}(?!cycles@|h1_)",
}


def make_study_job(encoder: str, window: WindowSettings = FIRST_WINDOW) -> ExtractJob:
    layers = tuple(range(load_supported_config(encoder).num_hidden_layers))
    columns = ColumnSettings(
        (*FAMILIES, "hidden", "cls"), FeatureSettings(pattern_thresholds=DEFAULT_THRESHOLDS), layers
    )
    return ExtractJob(encoder, None, window, columns)


def get_method_columns(method: str, extraction: ExtractionConfig) -> tuple[str, ...]:
    return tuple(filter(re.compile(_PATTERNS[method]).match, extraction.columns.get_column_names(extraction.encoder)))
