"""Convert the `windows` column of an extraction's shards to and from arrays."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tda.encoder.settings import LENGTH_COLUMN, ExtractionConfig
from tda.io.shards import FOOTER_COLUMN_PREFIX
from tda.text.windows import Windows

CONTENT_TYPE_COLUMN = f"{FOOTER_COLUMN_PREFIX}kind"
SPAN_FIELDS = pa.schema([("start", pa.int64()), ("end", pa.int64()), ("tokens", pa.int32())])


def get_windows_type(extraction: ExtractionConfig) -> pa.DataType:
    families = [(family, pa.list_(pa.float32())) for family in extraction.columns.families]
    return pa.list_(pa.struct([*SPAN_FIELDS, *families]))


def build_windows_column(windows: Windows, values: np.ndarray, extraction: ExtractionConfig) -> pa.Array:
    """Return a list of windows for each document. `values` is float32 [windows, all columns of `extraction`]."""
    widths = [
        len(extraction.columns.get_family_columns(family, extraction.encoder)) for family in extraction.columns.families
    ]
    if values.shape != (len(windows.tokens), sum(widths)):
        raise ValueError(f"expected values of shape {(len(windows.tokens), sum(widths))}; got {values.shape}")
    children = [windows.starts, windows.ends, windows.tokens.astype(np.int32)]
    for block in np.split(values, np.cumsum(widths)[:-1], axis=1):
        offsets = pa.array(np.arange(len(block) + 1) * block.shape[1], pa.int32())
        children.append(pa.ListArray.from_arrays(offsets, pa.array(block.ravel(), pa.float32())))
    structs = pa.StructArray.from_arrays(children, fields=list(get_windows_type(extraction).value_type))
    return pa.ListArray.from_arrays(pa.array(windows.offsets, pa.int32()), structs)


def read_windows(column: pa.Array) -> Windows:
    """Return the spans in a `windows` column. A null list has no windows."""
    counts = np.asarray(column.value_lengths().fill_null(0))
    structs = column.flatten()
    starts, ends, tokens = (np.asarray(structs.field(name), np.int64) for name in SPAN_FIELDS.names)
    return Windows(np.concatenate([[0], np.cumsum(counts, dtype=np.int64)]), starts, ends, tokens)


class FeatureColumnReader:
    """Reads the feature `columns` from a `windows` column, which needs to hold only `families`."""

    def __init__(self, extraction: ExtractionConfig, columns: Sequence[str]) -> None:
        requested = set(columns)
        names = {
            family: extraction.columns.get_family_columns(family, extraction.encoder)
            for family in extraction.columns.families
        }
        self._widths = {
            family: len(family_names)
            for family, family_names in names.items()
            if not requested.isdisjoint(family_names)
        }
        self.families = tuple(self._widths)
        stored = [name for family in self.families for name in names[family]]
        self._reads_length = LENGTH_COLUMN in requested
        stored += [LENGTH_COLUMN] * self._reads_length
        index_by_name = {name: index for index, name in enumerate(stored)}
        self._column_indices = None if stored == list(columns) else np.array([index_by_name[name] for name in columns])

    def read(self, column: pa.Array) -> np.ndarray:
        """Return float32 [windows, columns]."""
        structs = column.flatten()
        values = np.hstack(
            [
                np.asarray(structs.field(family).flatten()).reshape(len(structs), width)
                for family, width in self._widths.items()
            ]
            + [np.asarray(structs.field("tokens"), np.float32)[:, None]] * self._reads_length
        )
        return values if self._column_indices is None else values.take(self._column_indices, axis=1)
