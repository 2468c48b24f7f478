"""Synthetic extractions and detectors that need no encoder."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from tda.detectors.data.feature_table import CONTENT_TYPE_COLUMN, build_windows_column
from tda.detectors.dataset import FeatureSource
from tda.detectors.methods.linear.detector import LinearDetector, Standardiser
from tda.encoder.settings import ColumnSettings, EncoderIdentity, ExtractionConfig, WindowSettings
from tda.io.shards import LABEL_COLUMNS, ROW_FIELDS, ShardHeader, encode_shard
from tda.io.storage import get_storage, join_uri
from tda.text.windows import Windows

EXTRACTION = ExtractionConfig(
    EncoderIdentity("tiny", "0123456789abcdef", 1, 1, 4), "float32", WindowSettings(), ColumnSettings()
)
COLUMN_NAMES = tuple(EXTRACTION.columns.get_column_names(EXTRACTION.encoder))
SCALAR_FIELDS = pa.schema([*ROW_FIELDS, *((name, pa.string()) for name in (*LABEL_COLUMNS, "text_hash"))])


def make_windows(documents):
    """Return the windows of `documents`, each a list of its windows' token counts."""
    tokens = np.array([token_count for document in documents for token_count in document], np.int64)
    starts = np.array([1000 * index for document in documents for index in range(len(document))], np.int64)
    return Windows(np.cumsum([0, *map(len, documents)]), starts, starts + 5 * tokens, tokens)


def make_rows(row_count, seed=0, shift=0.5, **columns):
    """Return alternating human and machine rows. Each of `columns` is a constant or a function of the row index."""
    generator = np.random.default_rng(seed)
    rows = []
    for index in range(row_count):
        is_machine = index % 2
        row = {"label": "machine" if is_machine else "human", "text_hash": f"{seed}-{index}", "status": "ok"}
        row |= {"source": f"/texts/{seed}.jsonl", "row": index, "id": str(index), "tokens": [128]}
        row |= {name: value(index) if callable(value) else value for name, value in columns.items()}
        noise = generator.normal(size=(len(row["tokens"]), len(COLUMN_NAMES)))
        rows.append(
            row | {"values": (50 + (noise + shift * is_machine) * np.arange(1, len(COLUMN_NAMES) + 1)).astype("f4")}
        )
    return rows


def write_extraction(uri, rows, shard_rows=512, extraction=EXTRACTION, endpoint=None, fingerprint="f", label=None):
    header = ShardHeader("features", fingerprint, {"extraction": extraction.to_json()})
    width = len(extraction.columns.get_column_names(extraction.encoder))
    for start in range(0, len(rows), shard_rows):
        shard = rows[start : start + shard_rows]
        windows = make_windows([row["tokens"] for row in shard])
        column = build_windows_column(windows, np.vstack([row["values"][:, :width] for row in shard]), extraction)
        table = pa.Table.from_pylist(shard, SCALAR_FIELDS).append_column("windows", column)
        footer_columns = pa.table({CONTENT_TYPE_COLUMN: [row["kind"] for row in shard]}) if "kind" in shard[0] else None
        path = join_uri(str(uri), "features", f"{fingerprint}{start:06}.parquet")
        get_storage(path, endpoint).write(path, encode_shard(table, header, footer_columns))
    return FeatureSource(str(uri), label, endpoint)


def make_detector(columns=COLUMN_NAMES, **fields):
    generator = np.random.default_rng(1)
    mean, gain = generator.uniform(0.01, 0.1, (2, len(columns))).astype("f4")
    detector = LinearDetector(
        extraction=EXTRACTION,
        columns=tuple(columns),
        min_tokens=32,
        standardiser=Standardiser(mean, gain),
        coefficients=generator.normal(size=len(columns) + 1).astype("f4"),
    )
    return replace(detector, **fields)
