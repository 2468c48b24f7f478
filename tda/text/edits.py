"""Text edits that record a mapping from indices of the result to indices of the original."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable
from operator import itemgetter

type Replacement = tuple[int, int, str]  # start index, end index, new text
type _Edit = tuple[int, int, int, int]  # start and end after the edit, then before it

_get_start = itemgetter(0)


class EditedText:
    """`text` is the result of all passes so far; `get_original_span` maps its indices to the original."""

    def __init__(self, original: str) -> None:
        self.text = original
        self._passes: list[list[_Edit]] = []

    def get_original_span(self, start: int, end: int) -> tuple[int, int]:
        """Return the span of the original that produced `text[start:end]`, which must not be empty."""
        last = end - 1
        for edits in reversed(self._passes):
            start, last = _trace_index(edits, start)[0], _trace_index(edits, last)[1]
        return start, last + 1

    def replace_spans(self, replacements: Iterable[Replacement]) -> None:
        """Apply `replacements`, which must be sorted and must not overlap, as one pass."""
        edits: list[_Edit] = []
        parts: list[str] = []
        growth = previous_end = 0
        for start, end, new in replacements:
            parts += self.text[previous_end:start], new
            previous_end = end
            if len(new) != end - start:
                edits.append((start + growth, start + growth + len(new), start, end))
                growth += len(new) - (end - start)
        if parts:
            self.text = "".join(parts) + self.text[previous_end:]
        if edits:
            self._passes.append(edits)

    def replace_matches(self, pattern: re.Pattern[str], replacement: str | Callable[[re.Match[str]], str]) -> None:
        """Replace every match of `pattern` in one pass. A string `replacement` is literal."""
        if isinstance(replacement, str):
            replacements = [(match.start(), match.end(), replacement) for match in pattern.finditer(self.text)]
        else:
            replacements = [(match.start(), match.end(), replacement(match)) for match in pattern.finditer(self.text)]
        if replacements:
            self.replace_spans(replacements)


def _trace_index(edits: list[_Edit], position: int) -> tuple[int, int]:
    """Return the first and last index that a pass turned into the character at `position`."""
    index = bisect_right(edits, position, key=_get_start)
    if index == 0:
        return position, position
    start, end, old_start, old_end = edits[index - 1]
    if position >= end:
        return old_end + position - end, old_end + position - end
    first = min(old_start + position - start, old_end - 1)
    return first, old_end - 1 if position == end - 1 else first
