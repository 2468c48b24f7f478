"""Build a shard's result table from its rows. The model processes each distinct text without a cached result once."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from tda.io.rows import ReadSettings, Row
from tda.io.shards import FOOTER_COLUMN_PREFIX, LABEL_COLUMNS, ROW_FIELDS
from tda.pipeline.sharding import ShardPlan
from tda.pipeline.state.model import Segment
from tda.pipeline.state.store import UNREADABLE_SHARD_ERRORS, OutputDirectory

TEXT_DIGEST = f"{FOOTER_COLUMN_PREFIX}text"


def hash_text(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode())


def assemble_table(
    shard: ShardPlan,
    rows: Sequence[Row],
    read_settings: ReadSettings,
    columns: Sequence[str],
    output: OutputDirectory,
    process_texts: Callable[[list[str]], pa.Table],
) -> tuple[pa.Table, int]:
    """Return the result table of `rows`, and the number of rows copied from `shard.cache_segments`.

    `process_texts` computes `status`, `reason` and the job's `columns` for the remaining texts.
    """
    texts = [(row.text or "") if row.status == "ok" else "" for row in rows]
    digests = [hash_text(text) for text in texts]
    missing = dict(zip(digests, texts, strict=True))
    column_names = ["status", "reason", *columns, TEXT_DIGEST]
    parts = _read_cached_results(shard, missing, column_names, output)
    copied_row_count = sum(digest not in missing for digest in digests)
    if missing:
        processed = process_texts(list(missing.values())).append_column(
            TEXT_DIGEST, pa.array(list(missing), pa.uint64())
        )
        parts.append(processed.select(column_names))
    distinct_results = pa.concat_tables(part.cast(parts[-1].schema) for part in parts)
    results = distinct_results.take(
        pc.index_in(pa.array(digests, pa.uint64()), distinct_results[TEXT_DIGEST].combine_chunks())
    )

    sources = [span.source for span in shard.spans for _ in range(span.row_count)]
    outcomes = zip(rows, results["status"].to_pylist(), results["reason"].to_pylist(), strict=True)
    statuses, reasons = zip(
        *((status, reason) if row.status == "ok" else (row.status, row.reason) for row, status, reason in outcomes),
        strict=True,
    )
    ids = [f"{source}#{row.row_index}" if row.id is None else row.id for source, row in zip(sources, rows, strict=True)]
    base = pa.table([ids, sources, [row.row_index for row in rows], list(statuses), list(reasons)], schema=ROW_FIELDS)

    table = dict(zip(base.column_names, base.columns, strict=True))
    values = (pa.array(column, pa.string()) for column in zip(*(row.values for row in rows), strict=True))
    table.update((name, next(values)) for name in (LABEL_COLUMNS if read_settings.labelled else ()))
    table.update((name, results[name]) for name in column_names[2:])
    for name in read_settings.keep:
        table[_make_unique_name(name, list(table))] = next(values)
    return pa.table(table), copied_row_count


def slice_segment(shard: pa.Table, segment: Segment) -> pa.Table:
    """Return the rows of `segment`. Those stored for a renamed file get its current source and default ids."""
    rows, source = shard.slice(segment.offset, segment.span.row_count), segment.span.source
    if (stored_source := rows["source"][0].as_py()) == source:
        return rows
    indices = rows["row"].cast(pa.string())
    stored_ids, new_ids = (pc.binary_join_element_wise(uri, indices, "#") for uri in (stored_source, source))
    ids = pc.if_else(pc.equal(rows["id"], stored_ids), new_ids, rows["id"])
    rows = rows.set_column(rows.column_names.index("id"), "id", ids)
    return rows.set_column(rows.column_names.index("source"), "source", pa.repeat(source, len(rows)))


def add_missing_kept_columns(table: pa.Table, read_settings: ReadSettings, job_columns: Sequence[str]) -> pa.Table:
    """Append a null column for each kept column that was added to the output after `table` was stored."""
    names = [*ROW_FIELDS.names, *(LABEL_COLUMNS if read_settings.labelled else ()), *job_columns]
    for key in read_settings.keep:
        names.append(name := _make_unique_name(key, names))
        if name not in table.column_names:
            table = table.append_column(name, pa.nulls(len(table), pa.string()))
    return table


def _read_cached_results(
    shard: ShardPlan, missing: dict[int, str], column_names: list[str], output: OutputDirectory
) -> list[pa.Table]:
    """Return the stored results of the texts in `missing`, and remove those texts from `missing`."""
    parts = []
    # A stored row without text has the reader's status, not the job's.
    empty_digest = hash_text("")
    for name in dict.fromkeys(segment.shard for segment in shard.cache_segments):
        with suppress(*UNREADABLE_SHARD_ERRORS):
            stored_digests = output.read_footer_columns(name)[TEXT_DIGEST].to_pylist()
            indices_by_digest = {
                digest: index
                for index, digest in enumerate(stored_digests)
                if digest in missing and digest != empty_digest
            }
            if indices_by_digest:
                table = output.read_shard(name).take(list(indices_by_digest.values()))
                null_column = pa.nulls(len(table), pa.string())  # a footer column that an earlier release did not store
                parts.append(
                    pa.table(
                        {
                            column: table[column] if column in table.column_names else null_column
                            for column in column_names
                        }
                    )
                )
                for digest in indices_by_digest:
                    del missing[digest]
    return parts


def _make_unique_name(name: str, existing_names: list[str]) -> str:
    """Prefix `name` with `input_` until it is unique. The comparison ignores case, as SQL engines do."""
    while name.lower() in map(str.lower, existing_names) or name.startswith(FOOTER_COLUMN_PREFIX):
        name = f"input_{name}"
    return name
