"""Parse the common spellings of class labels and split names."""

import re
from enum import IntEnum

from tda.errors import UsageError

_HUMAN_LABELS = "human natural real original authentic genuine person humanwritten humangenerated humanauthored"
_MACHINE_LABELS = (
    "machine generated fake ai artificial synthetic llm model bot gpt chatgpt "
    "machinegenerated machinewritten aigenerated aiwritten llmgenerated"
)
_NUMERIC_LABELS = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}
_LABELS = dict.fromkeys(_HUMAN_LABELS.split(), False) | dict.fromkeys(_MACHINE_LABELS.split(), True) | _NUMERIC_LABELS
# pandas writes a column of 0s and 1s with a missing value as 0.0 and 1.0.
_IGNORED_CHARACTERS = re.compile(r"(?<=\S)[\s_-]+|(?<=\d)\.0+$")


class Split(IntEnum):
    """The split of a row. A text that occurs in two splits is kept in the one with the higher value."""

    NONE = 0
    TRAIN = 1
    VALIDATION = 2
    TEST = 3


_SPLITS_BY_NAME = (
    dict.fromkeys(("train", "training", "trn"), Split.TRAIN)
    | dict.fromkeys(("validation", "validate", "valid", "val", "dev", "devel", "development"), Split.VALIDATION)
    | dict.fromkeys(("test", "testing", "tst", "holdout", "heldout"), Split.TEST)
)


def parse_label(text: str) -> bool:
    """Return True for a machine label and False for a human label. Raise `UsageError` for any other `text`."""
    label = try_parse_label(text)
    if label is None:
        raise UsageError(
            f"unknown label {text[:60]!r}. Use human/machine, natural/generated, real/fake or 0/1 (1 is machine), "
            "or label whole inputs with --human and --machine."
        )
    return label


def try_parse_label(text: str) -> bool | None:
    """Return the result of `parse_label`, or None for an unknown label, such as a topic."""
    return _LABELS.get(_normalize_name(text))


def is_numeric_label(text: str) -> bool:
    """Return whether `text` is 0, 1 or a boolean, whose class is ambiguous without a convention."""
    return _normalize_name(text) in _NUMERIC_LABELS


def parse_split(text: str) -> Split:
    """Return the split that `text` names, or `Split.NONE` for an unknown name."""
    return _SPLITS_BY_NAME.get(_normalize_name(text).removesuffix("set"), Split.NONE)


def _normalize_name(text: str) -> str:
    return _IGNORED_CHARACTERS.sub("", text.strip().casefold())
