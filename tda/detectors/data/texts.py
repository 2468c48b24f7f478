"""Labelled texts in memory, tokenised into windows: the training data of a baseline."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any, Self

import numpy as np
import pyarrow as pa
from transformers import AutoTokenizer

from tda.detectors.data.rows import RowMetadata, build_row_metadata
from tda.detectors.tensors import Tensors
from tda.encoder.base_extractor import TokenBatch
from tda.encoder.device import select_device, select_precision
from tda.encoder.models.bert import check_window_length, compute_encoder_identity
from tda.encoder.models.hub import from_pretrained
from tda.encoder.models.pretrained import get_max_tokens, load_supported_config
from tda.encoder.settings import OUTPUT, ColumnSettings, ExtractionConfig, WindowSettings
from tda.errors import UsageError
from tda.io.rows import Row
from tda.io.shards import LABEL_COLUMNS
from tda.text.cleanup import hash_text
from tda.text.windows import Windows, WindowSplitter

LabelledFiles = Iterable[tuple[str, str | None, Iterable[Row]]]  # each file's URI, the label of all its rows, and rows

_BATCH_TEXT_COUNT = 512


@dataclass(frozen=True, eq=False)
class TokenizedTexts:
    """`ids` is int32 [windows, window tokens], and `machine` is bool [documents]."""

    windows: Windows
    ids: np.ndarray
    machine: np.ndarray

    @property
    def tokens(self) -> TokenBatch:
        return TokenBatch(self.ids, self.windows.tokens, self.windows.passages)

    @property
    def window_labels(self) -> np.ndarray:
        return np.repeat(self.machine, np.diff(self.windows.offsets))

    def get_hash_inputs(self, prefix: str) -> Tensors:
        """Return the arrays that a method trains on, under keys that start with `prefix`."""
        return {f"{prefix} ids": self.ids, f"{prefix} windows": self.windows.offsets, f"{prefix} labels": self.machine}

    def select_documents(self, document_indices: np.ndarray) -> Self:
        windows = self.windows
        counts = np.diff(windows.offsets)[document_indices]
        offsets = np.concatenate([[0], np.cumsum(counts)])
        window_indices = np.repeat(windows.offsets[document_indices] - offsets[:-1], counts) + np.arange(offsets[-1])
        ids, lengths, passages, _ = self.tokens.select_windows(window_indices)
        selected = Windows(offsets, windows.starts[window_indices], windows.ends[window_indices], lengths, passages)
        return type(self)(selected, ids, self.machine[document_indices])

    @classmethod
    def from_parts(cls, parts: Sequence[Self]) -> Self:
        window_sets = [part.windows for part in parts]
        counts = np.concatenate([[0], *(np.diff(windows.offsets) for windows in window_sets)])
        starts, ends, lengths = np.hstack([[windows.starts, windows.ends, windows.tokens] for windows in window_sets])
        passages = [passage for windows in window_sets for passage in windows.passages]
        ids, machine = np.concatenate([part.ids for part in parts]), np.concatenate([part.machine for part in parts])
        return cls(Windows(np.cumsum(counts), starts, ends, lengths, passages), ids, machine)


class LabelledTextTokenizer:
    """Splits texts into the same windows as an extraction. It loads only the tokenizer of `encoder`."""

    def __init__(
        self,
        encoder: str,
        windows: WindowSettings,
        precision: str | None = None,
        window_splitter_class: type[WindowSplitter] = WindowSplitter,
    ) -> None:
        self.tokenizer = load_tokenizer(encoder, windows.tokens)
        precision = precision or select_precision(select_device())
        self.extraction = ExtractionConfig(
            compute_encoder_identity(encoder, self.tokenizer), precision, windows, ColumnSettings((OUTPUT,))
        )
        self._window_splitter = window_splitter_class(self.tokenizer, windows.tokens, windows.cleanup)

    def tokenize_texts(self, texts: Sequence[str], machine: np.ndarray) -> TokenizedTexts:
        return TokenizedTexts(*self._window_splitter.split_texts(texts, self.extraction.windows.max_windows), machine)

    def read_files(self, files: LabelledFiles) -> tuple[RowMetadata, TokenizedTexts]:
        """Read `files`, in the row order of their extraction's `FeatureDataset`."""
        row_sets, parts = [], []
        for rows, _, texts in read_labelled_files(files, self._window_splitter, self.extraction.windows.max_windows):
            row_sets.append(rows)
            parts.append(texts)
        sorted_rows, order = RowMetadata.merge_in_content_order(row_sets)
        return sorted_rows, TokenizedTexts.from_parts(parts).select_documents(order)


def load_tokenizer(encoder: str, window_tokens: int) -> Any:
    """Return the tokenizer of `encoder`. Raise `UsageError` unless the encoder supports windows of that length."""
    check_window_length(encoder, get_max_tokens(load_supported_config(encoder)), window_tokens)
    return from_pretrained(AutoTokenizer, encoder)


def read_labelled_files(
    files: LabelledFiles, window_splitter: WindowSplitter, max_windows: int
) -> Iterator[tuple[RowMetadata, list[str], TokenizedTexts]]:
    """Yield the metadata, the raw texts and the windows of each batch of rows. Raise `UsageError` if there is none."""
    is_empty = True
    for source, label, rows in files:
        for batch in batched(rows, _BATCH_TEXT_COUNT, strict=False):
            is_empty, texts = False, [row.text or "" for row in batch]
            windows, ids = window_splitter.split_texts(texts, max_windows)
            metadata = build_row_metadata(_build_row_table(source, batch, windows), label)
            yield metadata, texts, TokenizedTexts(windows, ids, metadata.machine)
    if is_empty:
        raise UsageError("the inputs have no rows. Check the paths.")


def _build_row_table(source: str, rows: Sequence[Row], windows: Windows) -> pa.Table:
    """Return the table that `build_row_metadata` takes, as an extraction of `rows` would store it."""
    counts = np.diff(windows.offsets)
    statuses = [row.status if count or row.status != "ok" else "empty" for row, count in zip(rows, counts, strict=True)]
    strings = {
        "source": [source] * len(rows),
        "status": statuses,
        "text_hash": [hash_text(row.text or "") for row in rows],
        "kind": windows.content_types,
        **{name: [row.values[index] for row in rows] for index, name in enumerate(LABEL_COLUMNS)},
    }
    integers = {"row": [row.row_index for row in rows], "window_count": counts, "tokens": windows.document_tokens}
    return pa.table({name: pa.array(values, pa.string()) for name, values in strings.items()} | integers)
