"""Divide a large file into parts that can be read in parallel: row groups of Parquet, or ranges of lines."""

from typing import NamedTuple

from tda.io.readers.any_format import open_source, select_format
from tda.io.readers.json_records import is_json_lines
from tda.io.readers.source import InputSource, ReadOptions
from tda.io.storage import StoredFile


class PartLayout(NamedTuple):
    """The `starts` of a file's parts, as row group indices or byte offsets, and the `fractions` of it before each.

    `row_counts` is None if the parts must be read to count their rows.
    """

    starts: list[int]
    fractions: list[float]
    row_counts: list[int] | None


def plan_parts(file: StoredFile, options: ReadOptions, part_bytes: int) -> PartLayout | None:
    """Return parts of about `part_bytes` bytes, or None if `file` can only be read from its start."""
    with open_source(file, options) as source:
        format_name = select_format(source).name
        if source.compression:
            return None
        if format_name == "parquet":
            layout = _group_row_groups(source, part_bytes)
        elif _has_independent_lines(source, format_name):
            offsets = list(range(0, file.size, part_bytes))
            layout = PartLayout(offsets, [offset / file.size for offset in offsets], None)
        else:
            return None
    return layout if len(layout.starts) > 1 else None


def _has_independent_lines(source: InputSource, format_name: str) -> bool:
    """Return whether every line feed byte ends a row. In CSV, it may be inside a quoted cell."""
    has_line_layout = is_json_lines(source) if format_name == "json" else format_name == "text" and source.options.lines
    return has_line_layout and source.encoding.name == "utf-8" and any(line.endswith("\n") for line in source.head)


def _group_row_groups(source: InputSource, part_bytes: int) -> PartLayout:
    from tda.io.readers.columnar.parquet import open_parquet

    metadata = open_parquet(source).metadata
    starts, fractions, row_counts = [], [], []
    size, first_row = part_bytes, 0
    for index in range(metadata.num_row_groups):
        if size >= part_bytes:
            starts.append(index)
            fractions.append(first_row / max(metadata.num_rows, 1))
            row_counts.append(0)
            size = 0
        row_group = metadata.row_group(index)
        size += row_group.total_byte_size
        row_counts[-1] += row_group.num_rows
        first_row += row_group.num_rows
    return PartLayout(starts, fractions, row_counts)
