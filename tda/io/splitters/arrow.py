"""Split an Arrow IPC file or stream in two, preserving its schema and metadata."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby, islice
from typing import IO

import pyarrow as pa

from tda.io.readers.columnar.arrow import convert_batch, open_arrow
from tda.io.readers.columnar.arrow_records import RecordConverter
from tda.io.readers.source import InputSource
from tda.io.splitters.any_format import RecordRouter


def split_arrow(source: InputSource, route: RecordRouter, streams: Sequence[IO[bytes]]) -> None:
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True)
    with open_arrow(source) as (schema, batches, row_count), ExitStack() as stack:
        converter = RecordConverter(source, schema)
        create_writer = pa.ipc.new_stream if row_count is None else pa.ipc.new_file
        writers = [stack.enter_context(create_writer(stream, schema, options=options)) for stream in streams]
        for batch in batches:
            target_indices = (route(source, record) for record in convert_batch(converter, batch))
            for writer, slices in zip(writers, partition_batches([batch], target_indices), strict=True):
                if slices:
                    writer.write_batch(pa.concat_batches(slices))


def partition_batches(batches: Iterable[pa.RecordBatch], target_indices: Iterator[bool]) -> list[list[pa.RecordBatch]]:
    """Return the slices of `batches` for each target. Slicing supports every type, unlike filtering."""
    slices: list[list[pa.RecordBatch]] = [[], []]
    for batch in batches:
        start = 0
        for target_index, run in groupby(islice(target_indices, len(batch))):
            slices[target_index].append(batch.slice(start, len(list(run))))
            start += len(slices[target_index][-1])
    return slices
