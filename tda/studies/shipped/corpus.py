"""Clean, deduplicate and split the rows from which the shipped detectors are built."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from tda.detectors.data.rows import compute_key, compute_text_keys
from tda.detectors.methods.ensemble.texts import clean_training_text
from tda.evaluation.splits import find_clusters
from tda.studies.shipped.sources import SourceRow

# The generator families, each of which gets an expert.
FAMILIES = ("chat", "edited", "base", "loose")
_BASE_MODEL_FILES = ("binoculars-ccnews", "fastdetect-open", "gpt2xl-samples", "roft")
_BASE_GENERATORS = ("davinci", "flan-t5-xxl")
# In these files the edited texts were written by people, and in the others by models.
_EDITED_HUMAN_FILES = ("hart-edited", "imbd-edited", "l2r")
# Their `group` is a prompt that thousands of unrelated human texts share.
_UNGROUPED_FILES = ("ellipse",)
_VALIDATION_FRACTION, _TEST_FRACTION = 0.06, 0.11
PREFIX_WORD_COUNT = 16
MIN_WORD_COUNT = 20
_MIN_PROMPT_CHARACTERS = 40
_WORD = re.compile(r"[^\W_]+")


def get_family(row: SourceRow) -> str:
    """Return one of `FAMILIES`, or "" for a human text."""
    if row["label"] == "human":
        return ""
    if row["source"] == "generated" or row.get("decoding") == "pure":
        return "loose"
    if row["file"] in _BASE_MODEL_FILES or row["generator"] in _BASE_GENERATORS:
        return "base"
    return "edited" if row["file"] in _EDITED_HUMAN_FILES and row["edit"] != "humanized" else "chat"


def hash_words(text: str, word_count: int) -> int:
    """Hash the first `word_count` words of `text`, ignoring case, spacing and punctuation."""
    return compute_key("".join(_WORD.findall(text[: 12 * word_count].lower())[:word_count]))


def build_corpus(rows: Iterable[SourceRow]) -> pa.Table:
    """Return one row for each distinct text, with a `split` that keeps groups and near duplicates together.

    `text` is as published. `clean_text` is what training reads: cleaned, and without a human prompt at its start.
    """
    rows = list(rows)
    texts = [clean_training_text(row["text"]) for row in rows]
    groups = [row["id"] if row["file"] in _UNGROUPED_FILES else row["group"] or row["id"] for row in rows]
    is_human = [row["label"] == "human" for row in rows]
    # Files repeat human texts with other lengths and groups. Unrelated machine texts often share a prefix.
    word_keys = [
        hash_words(text, PREFIX_WORD_COUNT if human else 5 * PREFIX_WORD_COUNT)
        for text, human in zip(texts, is_human, strict=True)
    ]
    group_keys = np.array(list(map(compute_key, groups)), np.uint64)
    clusters = find_clusters(np.array(word_keys, np.uint64), group_keys)
    cluster_keys = np.full(clusters.max() + 1, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(cluster_keys, clusters, group_keys)

    human_texts_by_group = defaultdict(list)
    for text, group, human in zip(texts, groups, is_human, strict=True):
        if human:
            human_texts_by_group[group].append(text)
    records: dict[int, SourceRow] = {}
    for row, text, group, word_key, cluster in zip(rows, texts, groups, word_keys, clusters, strict=True):
        family = get_family(row)
        if family in ("chat", "base"):
            text = _remove_prompt(text, human_texts_by_group[group])
        if word_key in records or text.count(" ") < MIN_WORD_COUNT:
            continue
        quantile = compute_key(f"split {cluster_keys[cluster]}") / 2**64
        records[word_key] = {
            **{key: row.get(key) or "" for key in ("id", "text", "label", "file", "source", "domain", "edit")},
            "generator": row["generator"] if family else "human",
            "family": family,
            "group": group,
            "cluster": int(cluster),
            "split": "test"
            if quantile < _TEST_FRACTION
            else "validation"
            if quantile > 1 - _VALIDATION_FRACTION
            else "train",
            "clean_text": text,
        }
    table = pa.Table.from_pylist(list(records.values()))
    return table.append_column("text_key", pa.array(compute_text_keys(record["text"] for record in records.values())))


def get_column(table: pa.Table, name: str) -> np.ndarray:
    return table[name].to_numpy()


def order_by_source_weight(table: pa.Table) -> pa.Table:
    """Shuffle the rows repeatably, so that each source contributes to a prefix by the square root of its size."""
    _, sources, sizes = np.unique(get_column(table, "source"), return_inverse=True, return_counts=True)
    return table.take(np.argsort(get_column(table, "text_key") * np.sqrt(sizes[sources])))


def split_sources(corpus: pa.Table, sources: Sequence[str]) -> tuple[pa.Table, pa.Table]:
    """Return the rows of all other sources, and those rows of `sources` that share no cluster with them."""
    is_left_out, clusters = np.isin(get_column(corpus, "source"), sources), get_column(corpus, "cluster")
    return corpus.filter(~is_left_out), corpus.filter(~np.isin(clusters, clusters[~is_left_out]))


def _remove_prompt(text: str, human_texts: list[str]) -> str:
    prefixes = (os.path.commonprefix([text, human]) for human in human_texts)  # noqa: RUF071
    prompt_length = max(map(len, prefixes), default=0)
    return text[text.rfind(" ", 0, prompt_length) + 1 :] if prompt_length >= _MIN_PROMPT_CHARACTERS else text
