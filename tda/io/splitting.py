"""Split one input file into two files of the same format, copying each row unchanged to one of them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO

from tda.io.readers.any_format import open_source
from tda.io.readers.records import Record
from tda.io.readers.source import InputSource
from tda.io.rows import ReadSettings, Row, RowBuilder
from tda.io.splitters.any_format import split_source
from tda.io.storage import StoredFile

RowSelector = Callable[[Iterable[Row]], Iterator[bool]]


def split_file(
    file: StoredFile,
    settings: ReadSettings,
    endpoint: str | None,
    select_rows: RowSelector,
    targets: Sequence[IO[bytes]],
) -> list[int]:
    """Write the rows that `select_rows` selects to `targets[1]` and the rest to `targets[0]`. Return both counts.

    `select_rows` must yield a result for each row before it consumes the next, and may select only `ok` rows.
    """
    builder = RowBuilder(settings)
    pending: deque[Row] = deque()
    target_indices = select_rows(iter(lambda: pending.popleft() if pending else None, None))

    def route_record(source: InputSource, record: Record) -> bool:
        pending.append(builder.build_row(record, source.keys))
        return next(target_indices)

    with open_source(file, settings.build_options(endpoint)) as source:
        row_counts = split_source(source, route_record, targets)
    # At the end of the rows, `select_rows` raises if it expected more.
    next(target_indices, None)
    return row_counts
