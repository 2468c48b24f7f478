"""Dispatch to the splitter of a file's format."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pkgutil import resolve_name
from typing import IO

from tda.io.output_names import get_json_lines_name
from tda.io.readers.any_format import select_format
from tda.io.readers.formats import FORMATS, parse_file_name
from tda.io.readers.records import Record
from tda.io.readers.source import InputSource
from tda.io.writing import open_compressor

# Returns the index of the stream that gets a record. It must be called once for each record, in order.
RecordRouter = Callable[[InputSource, Record], bool]


def split_source(source: InputSource, route: RecordRouter, targets: Sequence[IO[bytes]]) -> list[int]:
    """Write each row to one of two targets, with the source's compression. Return the row count of each."""
    row_counts = [0, 0]

    def count_and_route(record_source: InputSource, record: Record) -> bool:
        target_index = route(record_source, source.add_defaults(record))
        row_counts[target_index] += 1
        return target_index

    split = resolve_name(f"tda.io.splitters.{select_format(source).split}")
    with ExitStack() as stack:
        streams = [stack.enter_context(open_compressor(target, source.compression)) for target in targets]
        split(source, count_and_route, streams)
    return row_counts


def get_split_file_name(name: str) -> str:
    """Return the name of the files that a file named `name` is split into."""
    format_name = parse_file_name(name).format
    return get_json_lines_name(name) if format_name and FORMATS[format_name].splits_to_json_lines else name
