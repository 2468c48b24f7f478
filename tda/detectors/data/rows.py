"""The row metadata that training and evaluation use: everything except the features."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import pyarrow as pa
import xxhash

from tda.detectors.scope import DetectorScope
from tda.errors import UsageError
from tda.evaluation.labels import parse_label, parse_split, try_parse_label
from tda.evaluation.splits import find_clusters
from tda.text.cleanup import hash_text

_MODEL_NAME_PATTERN = re.compile(r"(?i)gpt|claude|cohere\b|davinci|deepseek|gemini|gemma|grok|llama|mi[sx]tral|qwen")


@dataclass(frozen=True, eq=False)
class RowMetadata:
    """Arrays with one entry per row. A missing key is 0, a missing name is "", and an unlabelled row has no class.

    The order of the fields is the sort order of `merge_in_content_order`, which determines the splits.
    """

    text_keys: np.ndarray
    group_keys: np.ndarray
    machine: np.ndarray
    human: np.ndarray
    splits: np.ndarray
    generators: np.ndarray
    domains: np.ndarray
    statuses: np.ndarray
    tokens: np.ndarray
    window_counts: np.ndarray
    row_numbers: np.ndarray
    content_types: np.ndarray

    @classmethod
    def merge_in_content_order(cls, parts: Sequence[Self]) -> tuple[Self, np.ndarray]:
        """Return the rows of `parts` sorted by each field in turn, and each row's index before sorting."""
        columns = [np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)]
        order = np.lexsort([encode_names(column) if column.dtype == object else column for column in columns[::-1]])
        return cls(*(column[order] for column in columns)), order

    @property
    def labelled(self) -> np.ndarray:
        return self.machine | self.human

    @property
    def is_example(self) -> np.ndarray:
        """The mask of rows that have a label and any text, however short."""
        return self.labelled & (self.window_counts > 0)

    def has_same_examples(self, other: RowMetadata) -> bool:
        """Return whether each row has the same text and number of windows as in `other`."""
        return np.array_equal(self.text_keys, other.text_keys) and np.array_equal(
            self.window_counts, other.window_counts
        )

    def parse_splits(self) -> np.ndarray:
        """Return the `Split` that each row's split column names."""
        split_by_name = {name: parse_split(name) for name in set(self.splits)}
        return np.array([split_by_name[name] for name in self.splits], np.int8)

    def has_min_tokens(self, min_tokens: int) -> np.ndarray:
        return (self.window_counts > 0) & (self.tokens >= min_tokens)

    def is_scorable(self, scope: DetectorScope) -> np.ndarray:
        return self.has_min_tokens(scope.min_tokens) & scope.is_supported(self.content_types)

    def compute_keys(self, min_tokens: int) -> np.ndarray:
        """Return keys that are equal for equal texts.

        A text under `min_tokens`, such as "[deleted]", matches only within its group, or it would link all groups.
        """
        is_short = (self.window_counts > 0) & ~self.has_min_tokens(min_tokens)
        return np.where(is_short, self.text_keys ^ self.group_keys, self.text_keys)

    def compute_clusters(self, min_tokens: int) -> np.ndarray:
        return find_clusters(self.compute_keys(min_tokens), self.group_keys)


def build_row_metadata(table: pa.Table, label: str | bool | None, presume_human: bool = False) -> RowMetadata:
    """Return the metadata of `table`, which has a shard's scalar columns, `window_count`, `tokens` and `kind`.

    `label` overrides the rows' labels. With `presume_human`, unlabelled rows are human.
    """
    counts = table["window_count"].to_numpy()
    has_text = counts > 0
    if label is not None:
        machine = np.full(len(table), parse_label(str(label)))
        human = ~machine
    elif presume_human:
        machine, human = _infer_classes(table["label"])
    else:
        machine, human = _parse_classes(table, has_text)
    return RowMetadata(
        text_keys=_map_values(table["text_hash"], compute_key, np.uint64) * has_text,
        group_keys=_map_values(table["group"], compute_key, np.uint64),
        machine=machine,
        human=human,
        splits=_map_values(table["split"], str, object),
        generators=_map_values(table["generator"], str, object),
        domains=_map_values(table["domain"], str, object),
        statuses=_map_values(table["status"], str, object),
        tokens=table["tokens"].to_numpy(),
        window_counts=counts,
        row_numbers=table["row"].to_numpy(),
        content_types=_map_values(table["kind"], str, object),
    )


def encode_names(names: np.ndarray) -> np.ndarray:
    """Return the index of each of `names` among the sorted unique names."""
    index_by_name = {name: index for index, name in enumerate(sorted(set(names)))}
    return np.array([index_by_name[name] for name in names], np.int64)


def _parse_classes(table: pa.Table, has_text: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the machine mask and the human mask. Rows without text are never used, so their labels are not checked."""
    labels = _map_values(table["label"], str, object)
    machine, human = np.zeros((2, len(table)), bool)
    for label in sorted(set(labels[has_text]) - {""}):
        try:
            (machine if parse_label(label) else human)[labels == label] = True
        except UsageError as error:
            row = int((has_text & (labels == label)).argmax())
            raise UsageError(f"{table['source'][row]}, row {table['row'][row]}: {error}") from None
    return machine, human


def _infer_classes(labels: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """Return the machine mask and the human mask, for texts that are presumed human.

    An unknown label is treated as a topic, unless it names a language model or another row is labelled human.
    """
    machine = _map_values(labels, lambda label: try_parse_label(label) is True, bool)
    human = _map_values(labels, lambda label: try_parse_label(label) is False, bool)
    if human.any():
        return machine, human | ~_map_values(labels, bool, bool)
    return machine, ~machine & ~_map_values(labels, lambda label: bool(_MODEL_NAME_PATTERN.search(label)), bool)


def _map_values(column: pa.ChunkedArray, convert: Callable[[str], Any], dtype: type) -> np.ndarray:
    """Return `convert` of each stripped value, called once per unique value. Null is the empty string."""
    encoded = column.fill_null("").combine_chunks().dictionary_encode()
    unique_values: np.ndarray = np.array([convert(value.strip()) for value in encoded.dictionary.to_pylist()], dtype)
    return unique_values[encoded.indices.to_numpy()]


def compute_text_keys(texts: Iterable[str]) -> np.ndarray:
    return np.array([compute_key(hash_text(text)) for text in texts], np.uint64)


def compute_key(value: str) -> int:
    """Return the 64-bit hash of `value`, or 0 if it is empty."""
    return xxhash.xxh3_64_intdigest(value.encode()) if value else 0
