"""Glob patterns that match path components."""

import fnmatch
import re
from collections.abc import Sequence

_MAGIC = re.compile(r"[*?]|\[.+\]")


def has_magic(text: str) -> bool:
    return _MAGIC.search(text) is not None


class GlobPattern:
    """`*`, `?` and `[a-z]` match within one component, and `**` matches any number of directories."""

    def __init__(self, pattern: str) -> None:
        self.parts = [part for part in pattern.split("/") if part not in ("", ".")]
        self._matchers = [re.compile(fnmatch.translate(part)).match for part in self.parts]

    def match_part(self, index: int, name: str) -> bool:
        return self._matchers[index](name) is not None

    def match_path(self, names: Sequence[str], index: int = 0) -> bool:
        """Return whether the pattern, from part `index` on, matches the path `names` or one of its parents."""
        if index == len(self.parts):
            return True
        if self.parts[index] == "**":
            return any(self.match_path(names[skipped:], index + 1) for skipped in range(len(names)))
        return bool(names) and self.match_part(index, names[0]) and self.match_path(names[1:], index + 1)

    def match_hidden_name(self, name: str) -> bool:
        """Return whether a part of the pattern that starts with a dot matches `name`."""
        return any(part.startswith(".") and self.match_part(index, name) for index, part in enumerate(self.parts))
