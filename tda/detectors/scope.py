"""Select the texts that a detector scores: those that are long enough and of a content type it was trained on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tda.text.content_type_names import describe_content_type
from tda.text.windows import Windows

_COMMON_TYPE_FRACTION = 0.05
_COMMON_TYPE_TEXT_COUNT = 250


@dataclass(frozen=True)
class DetectorScope:
    """`content_types` are languages or non-prose types, such as code. None accepts every type."""

    min_tokens: int
    content_types: tuple[str, ...] | None = None

    def to_json(self) -> dict[str, Any]:
        """Return the scope under the keys that training caches hash."""
        return {
            "min_tokens": self.min_tokens,
            "kinds": None if self.content_types is None else list(self.content_types),
        }

    def is_supported(self, content_types: Sequence[str] | np.ndarray) -> np.ndarray:
        """Return bool [texts]. An unrecorded content type, "", is supported."""
        return np.array(
            [
                self.content_types is None or not content_type or content_type in self.content_types
                for content_type in content_types
            ],
            bool,
        )

    def get_statuses(self, windows: Windows) -> np.ndarray:
        """Return str [documents]: `ok`, `empty`, `too_short` or `unsupported`."""
        tokens = windows.document_tokens
        is_unsupported = (
            np.zeros(len(tokens), bool) if self.content_types is None else ~self.is_supported(windows.content_types)
        )
        return np.select(
            [tokens == 0, tokens < self.min_tokens, is_unsupported], ["empty", "too_short", "unsupported"], "ok"
        )

    def get_reason(self, status: str, windows: Windows, document_index: int) -> str | None:
        if status == "too_short":
            return f"{windows.document_tokens[document_index]} tokens; the detector needs {self.min_tokens}"
        if status == "unsupported":
            supported_types = " and ".join(map(describe_content_type, self.content_types or ()))
            return (
                f"{describe_content_type(windows.content_types[document_index])}; the detector was trained on "
                f"{supported_types}"
            )
        return "no text" if status == "empty" else None

    def select_windows(self, windows: Windows) -> np.ndarray:
        """Return the indices of the windows to encode: those of documents with the status `ok`."""
        return windows.get_window_indices(self.get_statuses(windows) == "ok")


def select_content_types(human: np.ndarray, machine: np.ndarray) -> tuple[str, ...] | None:
    """Return the content types that are common in both `human` and `machine`, and the most common type of each.

    Return None if any type is unrecorded. A minor type that one class lacks, such as a language with only machine text,
    is excluded because it would be learned as the label.
    """
    classes = [Counter(human), Counter(machine)]
    if any("" in counts for counts in classes):
        return None
    common = [
        {
            content_type
            for content_type, count in counts.items()
            if count >= min(_COMMON_TYPE_FRACTION * counts.total(), _COMMON_TYPE_TEXT_COUNT)
        }
        for counts in classes
    ]
    return tuple(sorted(set.intersection(*common) | {counts.most_common(1)[0][0] for counts in classes}))
