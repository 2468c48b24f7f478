"""Parquet files, of which only the needed columns are fetched."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from tda.io.readers.columnar.arrow_records import RecordConverter, describe_arrow_error, get_range_index
from tda.io.readers.columnar.parquet_footer import ParquetFooter
from tda.io.readers.columnar.parquet_pages import compute_batch_size
from tda.io.readers.records import Record, SourceError
from tda.io.readers.source import InputSource


def read_parquet(source: InputSource) -> Iterator[Record]:
    source.progress = 0
    try:
        file = open_parquet(source)
        converter = RecordConverter(source, file.schema_arrow)
        first_group = source.options.part[0] if source.options.part else 0
        row_count = _count_rows_before(file, first_group)
        index = get_range_index(file.schema_arrow, file.metadata.num_rows)
        for group_index, batches in enumerate(
            read_row_groups(source, file, converter.column_paths, first_group), first_group
        ):
            first_row = row_count
            for batch in index._replace(values=index.values[row_count:]).append_to_batches(batches):
                row_count += len(batch)
                source.progress = row_count / max(file.metadata.num_rows, row_count, 1)
                yield from converter.convert_rows(batch)
            # pyarrow silently ends a row group early if a corrupt page header leaves it with too few pages.
            declared_count = file.metadata.row_group(group_index).num_rows
            _require_row_count(f"row group {group_index}", row_count - first_row, declared_count)
        _require_row_count("it", row_count, file.metadata.num_rows)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = describe_arrow_error(error)
        raise SourceError(f"{source.uri} is not a valid Parquet file ({cause}). Fetch or write it again.") from None


def open_parquet(source: InputSource, **options: str) -> pq.ParquetFile:
    return pq.ParquetFile(
        source.make_seekable(), buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True, **options
    )


def read_row_groups(
    source: InputSource, file: pq.ParquetFile, columns: list[str], first_group: int = 0
) -> Iterator[Iterator[pa.RecordBatch]]:
    """Yield the batches of each row group from `first_group` on, sized so that memory stays bounded."""
    footer, first_row = ParquetFooter(file), _count_rows_before(file, first_group)
    for group_index in range(first_group, file.num_row_groups):
        row_count = file.metadata.row_group(group_index).num_rows
        batch_size = compute_batch_size(source, footer.get_column_chunks(group_index, columns), first_row, row_count)
        yield file.iter_batches(batch_size, [group_index], columns, use_threads=False)
        first_row += row_count


def _count_rows_before(file: pq.ParquetFile, group_index: int) -> int:
    return sum(file.metadata.row_group(index).num_rows for index in range(group_index))


def _require_row_count(subject: str, row_count: int, declared_count: int) -> None:
    if row_count != declared_count:
        raise OSError(f"{subject} has {row_count:,} readable rows, but its footer declares {declared_count:,}")
