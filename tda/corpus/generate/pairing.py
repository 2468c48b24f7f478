"""Build a labelled corpus of human passages and their continuations from a continuation job's output."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from tda.corpus.clean import NO_TEXT
from tda.corpus.documents import Document, normalize_label
from tda.corpus.generate.jobs import NO_PASSAGE
from tda.io.shards import FOOTER_COLUMN_PREFIX, LABEL_COLUMNS
from tda.pipeline.state.store import StateFile

MACHINE_ROWS = "rows that are machine text already"


def iter_document_pairs(
    file: StateFile, generator: str, keep: Sequence[str], counts: Counter[str]
) -> Iterator[Document]:
    """Yield each passage followed by its continuation, in input order. Count labels and drop reasons in `counts`."""
    for segment in sorted(file.state.iter_segments(), key=lambda segment: segment.span):
        table = file.output.read_shard(segment.shard).slice(segment.offset, segment.span.row_count)
        # Kept columns come last, and may have been renamed.
        stored_names = [name for name in table.column_names if not name.startswith(FOOTER_COLUMN_PREFIX)]
        del stored_names[: len(stored_names) - len(keep)]
        for row in table.to_pylist():
            if reason := _get_skip_reason(row):
                counts[reason] += 1
                continue
            metadata = {name: row[name] for name in LABEL_COLUMNS} | {
                "label": "human",
                "group": row["group"] or row["id"],
            }
            extra_columns = {name: row[stored_name] for name, stored_name in zip(keep, stored_names, strict=True)}
            passage = Document(row["id"], row["passage"], **metadata, extra_columns=extra_columns)
            counts.update(["human", row["reason"] or "machine"])
            yield passage
            if not row["reason"]:
                yield passage.make_continuation(row["prompt"], row["text"], generator)


def _get_skip_reason(row: dict[str, Any]) -> str | None:
    """Return why `row` is skipped, or None. An uncleaned article would differ from generated passages in form alone."""
    if not row["passage"]:
        return NO_TEXT
    if normalize_label(row["label"], row["source"], row["row"]) == "machine":
        return MACHINE_ROWS
    return NO_PASSAGE if row["reason"] == NO_PASSAGE else None
