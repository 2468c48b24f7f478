"""Clean a batch of texts, with the results of `CleanText`.

Most texts are plain: all that any clean-up version does to them is to fold characters, and to collapse runs of spaces
and hyphens. A Numba kernel does that, and stops wherever another rule could apply. Those texts go to `CleanText`.
"""

import string
from collections.abc import Sequence

import numpy as np

from tda.features.cpu.jit import as_int, kernel, kernel_helper
from tda.text.cleanup import LAST_VERSION_WITH_CODE, PLAIN_FOLDS, CleanText
from tda.text.content.code_removal import has_operators
from tda.text.markup import LINE_MARKERS
from tda.text.slices import TextSlices

_MAX_PLAIN_CHARACTERS = 1 << 20  # limits the kernel's memory, which is 12 bytes per character
_SPARE_CHARACTERS = 64  # after each text in the output, for expanded ellipses and the index of the text's end
_SPACE, _NEWLINE, _ELLIPSIS = map(ord, " \n\u2026")
_NOT_PLAIN = -1

# The kernel matches the folded text against each regex `[first][middle]*[last]`. It drops the last character of
# a match of `_RUN_PATTERNS`. A text with a match of `_RULE_PATTERNS` is not plain.
_RUN_PATTERNS = ((" \n", "", " \n"), ("-", "", "-"))
_RULE_PATTERNS = (
    ("\n", f" {string.digits}", LINE_MARKERS),
    ("&", f"#{string.ascii_letters}{string.digits}", ";"),  # entity
    ("[", "", "^"),  # footnote
    ("]", "", "(["),  # link
    ("~", "", "~"),  # strikethrough or code fence
    ("'", "", "'"),  # double quotation mark
)
_MAX_RUN_MASK = (1 << len(_RUN_PATTERNS)) - 1
# The columns of the table: the folded code point, or `_NOT_PLAIN`, and three masks with one bit for each pattern.
_FOLDED, _FIRST, _MIDDLE, _LAST = range(4)


def _build_table() -> np.ndarray:
    """Return int32 [code points, 4]. The last row also applies to all higher code points."""
    table = np.full((max(map(ord, PLAIN_FOLDS)) + 2, 4), _NOT_PLAIN, np.int32)
    for character, folded in PLAIN_FOLDS.items():
        table[ord(character)] = [
            _SPACE if folded == "\n" else ord(folded[0]),
            *(
                sum((folded[0] in members) << bit for bit, members in enumerate(column))
                for column in zip(*_RUN_PATTERNS, *_RULE_PATTERNS, strict=True)
            ),
        ]
    return table


_TABLE = _build_table()


class CleanBatch:
    """`texts` are `originals` after the clean-up `versions`; `get_original_spans` maps their offsets back."""

    def __init__(self, originals: Sequence[str], versions: Sequence[int]) -> None:
        is_skipped = [
            len(text) > _MAX_PLAIN_CHARACTERS or (version > LAST_VERSION_WITH_CODE and has_operators(text))
            for text, version in zip(originals, versions, strict=True)
        ]
        raw = TextSlices.from_texts(["" if skip else text for text, skip in zip(originals, is_skipped, strict=True)])
        starts = raw.starts + _SPARE_CHARACTERS * np.arange(len(originals))
        plain_size = len(raw.code_points) + _SPARE_CHARACTERS * len(originals)
        code_points, lengths = np.empty(plain_size, np.uint32), np.empty(len(originals), np.int64)
        self._original_indices = np.empty(plain_size, np.int32)
        _clean_plain_texts(*raw, _TABLE, starts, code_points, self._original_indices, lengths)
        ends = starts + lengths

        self._is_plain = (lengths != _NOT_PLAIN) & ~np.array(is_skipped, bool)
        other_indices = np.flatnonzero(~self._is_plain)
        self._others = {index: CleanText(originals[index], versions[index]) for index in other_indices.tolist()}
        others = TextSlices.from_texts([cleaned.text for cleaned in self._others.values()])
        starts[other_indices], ends[other_indices] = plain_size + others.starts, plain_size + others.ends
        code_points.resize(plain_size + len(others.code_points), refcheck=False)  # usually without a copy
        code_points[plain_size:] = others.code_points
        code_points.setflags(write=False)
        self.texts = TextSlices(code_points, starts, ends)

    def get_original_spans(self, text_indices: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return int64 [slices, 2]: for non-empty slices of `texts.code_points`, the spans in their original texts."""
        spans, is_plain = np.empty((len(starts), 2), np.int64), self._is_plain[text_indices]
        original_indices, plain_ends = self._original_indices, ends[is_plain]
        spans[is_plain, 0] = original_indices[starts[is_plain]]
        # A collapsed run ends where the next character starts, and the dots of an ellipsis share one index.
        spans[is_plain, 1] = np.maximum(original_indices[plain_ends], original_indices[plain_ends - 1] + 1)
        offsets = self.texts.starts[text_indices]
        other_slices = np.column_stack([np.arange(len(starts)), text_indices, starts - offsets, ends - offsets])
        for index, text_index, start, end in other_slices[~is_plain].tolist():
            spans[index] = self._others[text_index].get_original_span(start, end)
        return spans


@kernel_helper
def _clean_plain_text(text: np.ndarray, table: np.ndarray, cleaned: np.ndarray, original_indices: np.ndarray) -> int:
    """Write each cleaned character and its index in `text`, then the end index. Return their count, or `_NOT_PLAIN`."""
    count, partial_matches = as_int(0), as_int(table[_NEWLINE, _FIRST])
    for index in range(len(text)):
        entry = table[np.uint64(min(as_int(text[index]), len(table) - 1))]
        character, matches = entry[_FOLDED], partial_matches & entry[_LAST]
        if character == _NOT_PLAIN or matches > _MAX_RUN_MASK:
            return _NOT_PLAIN
        partial_matches = partial_matches & entry[_MIDDLE] | entry[_FIRST]
        if text[index] == _ELLIPSIS:
            if count + 2 >= index + _SPARE_CHARACTERS:
                return _NOT_PLAIN
            for _ in range(2):
                cleaned[count], original_indices[count] = character, index
                count += 1
        cleaned[np.uint64(count)], original_indices[np.uint64(count)] = character, index
        count += matches == 0  # a branch would often be mispredicted
    original_indices[count] = len(text)
    return count - 1 if count and cleaned[count - 1] == _SPACE else count


@kernel
def _clean_plain_texts(
    code_points: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    table: np.ndarray,
    cleaned_starts: np.ndarray,
    cleaned: np.ndarray,
    original_indices: np.ndarray,
    lengths: np.ndarray,
) -> None:
    for index in range(len(lengths)):
        text, offset = code_points[starts[index] : ends[index]], cleaned_starts[index]
        lengths[index] = _clean_plain_text(text, table, cleaned[offset:], original_indices[offset:])
