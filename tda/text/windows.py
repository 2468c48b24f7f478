"""Split documents into token windows, at a cost that depends on the window count and not on the document length."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tda.errors import UsageError
from tda.text.cleanup import LAST_VERSION_WITH_CODE, MARKUP_CLEANUP_VERSION, CleanText
from tda.text.edits import EditedText
from tda.text.markup import remove_unbounded_markup
from tda.text.prefix_tokenizer import PrefixTokenizer, TokenizeFunction, configure_backend
from tda.text.slices import TextSlices
from tda.text.versions import CLEANUP_VERSION, CLEANUP_VERSIONS

if TYPE_CHECKING:
    from tda.text.window_search import TokenWindows

# A longer document is cleaned only around its windows.
_MAX_FULLY_CLEANED_CHARACTERS = 100_000
_BATCH_CHARACTERS = 1 << 19  # a larger batch has less overhead per text, but more cache misses
_PADDING = re.compile(r"(?:[\s\u00ad\u200b-\u200f\u2060\ufeff]++|&nbsp;)++")
_TRUNCATED_ENTITY = re.compile(r"&#?\w{0,31}\Z")
_WORD_START = re.compile(r"(?<!\S)\S")
_ALIGNMENT_UNIT = re.compile(r"\S{1,16}")  # a word, or a part of a text without spaces


@dataclass(frozen=True)
class Windows:
    """The windows of several documents. Document d has `offsets[d]:offsets[d + 1]`: none if it is empty when cleaned.

    `starts` and `ends` are character offsets in the original text. `tokens` are token counts, including [CLS] and
    [SEP]. `passages` has each window's cleaned text, which is not stored.
    """

    offsets: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    tokens: np.ndarray
    passages: Sequence[str] = ()

    @cached_property
    def document_tokens(self) -> np.ndarray:
        """int64 [documents]: the tokens in all of a document's windows."""
        return np.diff(np.concatenate([[0], np.cumsum(self.tokens, dtype=np.int64)])[self.offsets])

    @property
    def token_fractions(self) -> np.ndarray:
        """Each window's fraction of its document's tokens, so that all documents have equal total weight."""
        return self.tokens / np.repeat(self.document_tokens, np.diff(self.offsets))

    def get_window_indices(self, document_mask: np.ndarray) -> np.ndarray:
        """Return the indices of the windows of the documents in `document_mask`, which is bool [documents]."""
        return np.flatnonzero(np.repeat(document_mask, np.diff(self.offsets)))

    def select_windows(self, indices: np.ndarray) -> Windows:
        """Return the same documents with only the windows at the ascending `indices`. Requires `passages`."""
        offsets, passages = np.searchsorted(indices, self.offsets), [self.passages[index] for index in indices.tolist()]
        return Windows(offsets, self.starts[indices], self.ends[indices], self.tokens[indices], passages)

    @cached_property
    def content_types(self) -> list[str]:
        """Each document's language or other content type, or "" for a document without passages."""
        from tda.text.content.detection import detect_content_types  # imports Numba

        documents = [self.passages[start:stop] for start, stop in pairwise(self.offsets.tolist())]
        content_types = iter(detect_content_types(filter(None, documents)))
        return [next(content_types) if passages else "" for passages in documents]


class _Region(NamedTuple):
    """A part of a document that yields up to `max_windows` windows (0 is unlimited).

    `text` starts at `offset` in `source.text`, or in the document if `source` is None.
    """

    document_index: int
    text: str
    offset: int
    source: EditedText | None
    max_windows: int
    is_document_start: bool
    cleanup: int


class _WindowBatch(NamedTuple):
    """The document of each window, its fields of `Windows`, and its token ids."""

    document_indices: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    tokens: np.ndarray
    ids: np.ndarray
    passages: list[str]


class WindowSplitter:
    """Split texts into windows with a transformers tokenizer. Special tokens in a text are treated as plain text."""

    def __init__(self, tokenizer: Any, window_tokens: int, cleanup: int = CLEANUP_VERSION) -> None:
        if cleanup not in CLEANUP_VERSIONS:
            raise UsageError(
                f"these settings need version {cleanup} of the text clean-up, and this tda has version "
                f"{CLEANUP_VERSION}. Use the tda release that created them, or extract and train again."
            )
        self._window_tokens, self._cleanup = window_tokens, cleanup
        self._load_tokenizer(tokenizer)

    def _load_tokenizer(self, tokenizer: Any) -> None:
        self._backend = configure_backend(tokenizer)
        self._tokenize_prefixes: TokenizeFunction = PrefixTokenizer(self._backend)
        self._cls_token_id, self._sep_token_id, self._pad_token_id = (
            tokenizer.cls_token_id,
            tokenizer.sep_token_id,
            tokenizer.pad_token_id,
        )

    def split_texts(self, texts: Sequence[str], max_windows: int) -> tuple[Windows, np.ndarray]:
        """Return the windows of `texts`, and their token ids as int32 [windows, window tokens], padded on the right."""
        from tda.text.window_search import MAX_CHARACTERS_PER_TOKEN  # imports Numba

        max_region_length = (self._window_tokens - 2) * MAX_CHARACTERS_PER_TOKEN
        regions = (
            region
            for index, text in enumerate(texts)
            for region in _split_regions(index, text, max_windows, max_region_length, self._cleanup)
        )
        *arrays, passages = zip(*map(self._split_batch, _batch_regions(regions)), strict=True)
        document_indices, starts, ends, lengths, ids = map(np.concatenate, arrays)
        offsets = np.searchsorted(document_indices, np.arange(len(texts) + 1))
        return Windows(offsets, starts, ends, lengths, list(chain.from_iterable(passages))), ids

    def find_prefix_end(self, text: str, token_count: int) -> int:
        """Return the offset in the original `text` after its first `token_count` tokens, which must be 1 or more."""
        cleaned = CleanText(text, self._cleanup)
        end = self._find_clean_prefix_end(cleaned.text, token_count)
        return cleaned.get_original_span(0, end)[1] if end else 0

    def find_window_prefix_end(self, window_text: str, passage: str, token_count: int) -> int:
        """Like `find_prefix_end`, for the original `window_text` of a window whose cleaned text is `passage`."""
        if self._cleanup <= LAST_VERSION_WITH_CODE:
            return self.find_prefix_end(window_text, token_count)
        # The whole document determines which code is removed, so cleaning `window_text` may not reproduce `passage`.
        cleaned = CleanText(window_text, LAST_VERSION_WITH_CODE)
        end = _align_prefix_end(passage, self._find_clean_prefix_end(passage, token_count), cleaned.text)
        return cleaned.get_original_span(0, end)[1] if end else 0

    def _find_clean_prefix_end(self, clean_text: str, token_count: int) -> int:
        return int(self._tokenize_prefixes(TextSlices.from_texts([clean_text]), token_count).ends[0])

    def _split_batch(self, regions: list[_Region]) -> _WindowBatch:
        from tda.text.batch_cleanup import CleanBatch  # imports Numba

        cleaned = CleanBatch([region.text for region in regions], [region.cleanup for region in regions])
        max_windows = np.array([region.max_windows for region in regions], np.int64)
        is_document_start = np.array([region.is_document_start for region in regions], bool)
        windows = self._find_windows(cleaned.texts, max_windows, is_document_start)
        spans = cleaned.get_original_spans(windows.text_indices, windows.starts, windows.ends)
        spans += np.array([region.offset for region in regions], np.int64)[windows.text_indices, None]
        for index, region_index in enumerate(windows.text_indices.tolist()):
            if source := regions[region_index].source:
                spans[index] = source.get_original_span(*spans[index].tolist())
        document_indices = np.array([region.document_index for region in regions], np.int64)[windows.text_indices]
        passages = TextSlices(cleaned.texts.code_points, windows.starts, windows.ends).to_texts()
        ids = self._add_special_tokens(windows.ids, windows.counts)
        starts, ends = spans.T
        return _WindowBatch(document_indices, starts, ends, windows.counts + 2, ids, list(map(str.strip, passages)))

    def _find_windows(self, texts: TextSlices, max_windows: np.ndarray, is_document_start: np.ndarray) -> TokenWindows:
        from tda.text.window_search import find_windows

        return find_windows(texts, max_windows, is_document_start, self._tokenize_prefixes, self._window_tokens - 2)

    def _add_special_tokens(self, text_ids: np.ndarray, counts: np.ndarray) -> np.ndarray:
        ids = np.full((len(counts), self._window_tokens), self._pad_token_id, np.int32)
        np.copyto(ids[:, 1:-1], text_ids, where=np.arange(text_ids.shape[1]) < counts[:, None])
        ids[:, 0], ids[np.arange(len(ids)), counts + 1] = self._cls_token_id, self._sep_token_id
        return ids


def _align_prefix_end(source: str, end: int, target: str) -> int:
    """Return the end of the prefix of `target` that corresponds to `source[:end]`, by matching their words."""
    if source == target:
        return end
    source_units, target_units = (list(_ALIGNMENT_UNIT.finditer(text)) for text in (source, target))
    matcher = SequenceMatcher(
        a=[unit[0] for unit in source_units], b=[unit[0] for unit in target_units], autojunk=False
    )
    target_end = 0
    for source_index, target_index, size in matcher.get_matching_blocks():
        for index in range(size):
            source_unit, target_unit = source_units[source_index + index], target_units[target_index + index]
            if source_unit.start() < end:
                target_end = target_unit.end() - max(source_unit.end() - end, 0)
    return target_end


def _batch_regions(regions: Iterable[_Region]) -> Iterator[list[_Region]]:
    """Yield at least one batch. Each holds at most `_BATCH_CHARACTERS` plus one region."""
    batch: list[_Region] = []
    size = 0
    for region in regions:
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
        batch.append(region)
        size += len(region.text)
    yield batch


def _split_regions(
    document_index: int, text: str, max_windows: int, max_region_length: int, cleanup: int
) -> list[_Region]:
    """Return one region for the whole of `text`, or one region per window if it is too long to clean in full."""
    max_length = max(_MAX_FULLY_CLEANED_CHARACTERS, max_windows * max_region_length)
    source = None
    if cleanup >= MARKUP_CLEANUP_VERSION and max_windows and len(text) > max_length:
        # A slice that starts inside a script or a comment cannot be recognised as markup.
        source = EditedText(text)
        remove_unbounded_markup(source, "\n```\n" if cleanup > LAST_VERSION_WITH_CODE else "\n")
        text = source.text
    begin = padding.end() if (padding := _PADDING.match(text)) else 0
    length = len(text) - begin
    if not max_windows or length <= max_length:
        return [
            _Region(document_index, text[begin:], begin, source, max_windows, is_document_start=True, cleanup=cleanup)
        ]
    # A slice of a source file can start inside a comment, which would be mistaken for the prose around code.
    regions, cleanup = [], min(cleanup, LAST_VERSION_WITH_CODE)
    for index in range(max_windows):
        start, end = (begin + boundary_index * length // max_windows for boundary_index in (index, index + 1))
        start = _find_word_start(text, start) if index else start
        region_text = _TRUNCATED_ENTITY.sub("", text[start : min(start + max_region_length, end)])
        regions.append(
            _Region(document_index, region_text, start, source, 1, is_document_start=not index, cleanup=cleanup)
        )
    return regions


def _find_word_start(text: str, position: int) -> int:
    """Return the next word start from `position`, or `position` itself in a script without spaces."""
    from tda.text.window_search import MAX_WORD_LENGTH

    match = _WORD_START.search(text, position, position + MAX_WORD_LENGTH)
    return match.start() if match else position
