"""Postprocess a result table, name it by its content and store it as a shard, which `recovery` later commits."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from tda.io.shards import FOOTER_COLUMN_PREFIX, ShardHeader, encode_shard
from tda.pipeline.job import Job
from tda.pipeline.state.fingerprint import Settings, compute_fingerprint, hash_json
from tda.pipeline.state.model import RowRange, Segment
from tda.pipeline.state.store import PARENTS_KEY, SEGMENTS_KEY, OutputDirectory


@dataclass(frozen=True)
class ShardWriter:
    """Write the shards of one run, as long as that run owns the output."""

    output: OutputDirectory
    run_id: str
    job: Job
    settings: Settings

    def write(self, spans: Sequence[RowRange], table: pa.Table, parent_shards: Sequence[str] = ()) -> list[Segment]:
        """Store `table`, which has the rows of `spans` in order, and return its segments.

        The name determines the content, so a shard never changes. The footer also lists the segments, so that a later
        run can recover them. `parent_shards` are those from which the rows were copied. They are part of the name, so
        that a rewrite never recreates a shard that a superseded run is about to delete.
        """
        header = ShardHeader(self.output.kind, compute_fingerprint(self.settings), self.settings)
        postprocess_digest = self.job.postprocess_digest
        name = f"{hash_json([header.fingerprint, postprocess_digest, spans, *parent_shards])}.parquet"
        table = self.job.postprocess_table(table)
        segments, offset = [], 0
        for span in spans:
            counts = count_segment_rows(table.slice(offset, span.row_count), self.job)
            segments.append(Segment(span, name, offset, len(table), counts, postprocess_digest))
            offset += span.row_count
        footer_names = [column for column in table.column_names if column.startswith(FOOTER_COLUMN_PREFIX)]
        metadata = {SEGMENTS_KEY: json.dumps(segments), PARENTS_KEY: json.dumps(parent_shards)}
        footer_columns = table.select(footer_names).replace_schema_metadata(metadata)
        self.store_shard(name, encode_shard(table.drop_columns(footer_names), header, footer_columns))
        return segments

    def store_shard(self, name: str, data: bytes) -> None:
        self.output.check_owner(self.run_id)
        self.output.storage.write(self.output.get_shard_uri(name), data)


def count_segment_rows(rows: pa.Table, job: Job) -> dict[str, int]:
    """Return the nonzero counters of `rows`: one for each status, and those of `job`."""
    return dict(Counter(rows["status"].to_pylist()) + Counter(job.count_rows(rows)))
