"""Read the outputs of `tda extract` as one set of rows."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tda.detectors.data.feature_table import CONTENT_TYPE_COLUMN, SPAN_FIELDS, FeatureColumnReader, read_windows
from tda.detectors.data.rows import RowMetadata, build_row_metadata
from tda.detectors.spans.columns import EVIDENCE_COLUMN
from tda.encoder.settings import EXTERNAL_COLUMNS, LIKELIHOOD_COLUMNS, ExtractionConfig
from tda.errors import TdaError, UsageError
from tda.io.shards import LABEL_COLUMNS, ShardHeader, read_footer_column, read_header
from tda.io.storage import Storage, StoredFile, get_storage, join_uri, resolve_uri
from tda.text.versions import CLEANUP_VERSIONS
from tda.text.windows import Windows

_FEATURES_DIRECTORY = "features"
_BATCH_ROWS = 32
_ROW_COLUMNS = ("id", "source", "row", "status", "text_hash", *LABEL_COLUMNS)
_EXTRACT_AGAIN = "Run the same `tda extract` again."


@dataclass(frozen=True)
class FeatureSource:
    """An output of `tda extract`, or its `features` directory. `label` overrides the labels of all its rows."""

    uri: str | os.PathLike[str]
    label: str | bool | None = None
    endpoint: str | None = None


@dataclass(frozen=True)
class _FeatureShard:
    storage: Storage
    file: StoredFile

    @contextmanager
    def open(self) -> Iterator[pq.ParquetFile]:
        try:
            with self.storage.open(self.file) as stream:
                yield pq.ParquetFile(stream, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            raise TdaError(f"{self.file.uri} is damaged ({error}). Delete it. {_EXTRACT_AGAIN}") from error


def is_extraction(uri: str | os.PathLike[str], endpoint: str | None = None) -> bool:
    """Return whether `uri` holds features rather than texts.

    Listing errors are ignored, because an object may be readable where listing is denied.
    """
    return bool(_find_shards(FeatureSource(uri, endpoint=endpoint), failures={}))


def list_shard_files(source: FeatureSource) -> list[StoredFile]:
    return [shard.file for shard in _find_shards(source)]


class FeatureDataset:
    """Holds the metadata of all rows in memory, and streams their features.

    The order of `rows` depends only on their content, so results do not depend on shards or paths. With
    `presume_human`, unlabelled rows are human.
    """

    def __init__(self, sources: Sequence[FeatureSource], presume_human: bool = False) -> None:
        if not sources:
            raise UsageError("no input was given. Name labelled texts or an output of `tda extract`.")
        self._shards: list[_FeatureShard] = []
        extractions, row_sets = [], []
        for source in sources:
            shards = _find_shards(source)
            if not shards:
                raise UsageError(f"{source.uri} has no features. Check the path, or run `tda extract` first.")
            if any(shard.file.uri == shards[0].file.uri for shard in self._shards):
                raise UsageError(f"{source.uri} was given twice. Pass each input once.")
            extraction, table = _read_rows(source, shards)
            extractions.append(extraction)
            if describe_differences(extraction, extractions[0]):
                raise UsageError(
                    f"{source.uri} and {sources[0].uri} were extracted with different settings "
                    f"({'; '.join(describe_differences(extraction, extractions[0]))}). Extract both the same way."
                )
            self._shards += shards
            row_sets.append(build_row_metadata(table, source.label, presume_human))
        self.extraction: ExtractionConfig = extractions[0]
        self.rows, order = RowMetadata.merge_in_content_order(row_sets)
        self._row_indices = np.argsort(order)

    def check_compatibility(self, extraction: ExtractionConfig, columns: Sequence[str]) -> None:
        """Raise `UsageError` unless the features match a detector's `extraction` and include its `columns`.

        Precision and the number of windows may differ.
        """
        actual = self.extraction
        if extraction.model_weights and not actual.model_weights:
            raise UsageError("this detector reads texts, not features. Pass the texts instead.")
        windows = replace(extraction.windows, max_windows=actual.windows.max_windows)
        if windows.cleanup < actual.windows.cleanup and actual.windows.cleanup in CLEANUP_VERSIONS:
            # New extractions use the latest version, and stored detectors must still read them.
            windows = replace(windows, cleanup=actual.windows.cleanup)
        reads_likelihoods = actual.language_weights and not set(columns).isdisjoint(LIKELIHOOD_COLUMNS)
        reads_external = actual.external_weights and not set(columns).isdisjoint(EXTERNAL_COLUMNS)
        expected = replace(
            extraction,
            precision=actual.precision,
            windows=windows,
            columns=actual.columns,
            language_weights=(extraction if reads_likelihoods else actual).language_weights,
            external_weights=(extraction if reads_external else actual).external_weights,
        )
        mismatches = describe_differences(actual, expected)
        if not mismatches and (missing := actual.find_missing_columns(columns)):
            mismatches = [f"they lack {len(missing):,} of its columns, such as {missing[0]}"]
        if mismatches:
            raise UsageError(
                f"the features do not match the detector: {'; '.join(mismatches)}. "
                "Pass the texts instead, or extract again with the detector's settings."
            )

    def read_span_evidence(self) -> np.ndarray:
        """Return float32 [rows], as `compute_document_evidence` does, with NaN where the extraction has none."""
        columns = []
        for shard in self._shards:
            with shard.open() as file:
                columns.append(np.asarray(read_footer_column(file, EVIDENCE_COLUMN, pa.float32()).cast(pa.float32())))
        return np.concatenate(columns)[np.argsort(self._row_indices)]

    def iter_features(
        self, columns: Sequence[str], row_mask: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Windows, np.ndarray]]:
        """Yield unordered batches of the rows in `row_mask`: indices in `rows`, windows, float32 [windows, columns]."""
        reader = FeatureColumnReader(self.extraction, columns)
        start = 0
        for shard in self._shards:
            with shard.open() as file:
                row_indices = self._row_indices[start : start + file.metadata.num_rows]
                start += len(row_indices)
                if not row_mask[row_indices].any():
                    continue
                for batch in file.iter_batches(
                    _BATCH_ROWS, columns=_list_leaf_columns(file, reader.families), use_threads=False
                ):
                    batch_indices, row_indices = np.split(row_indices, [len(batch)])
                    column = batch["windows"]
                    if not row_mask[batch_indices].all():
                        column = column.filter(row_mask[batch_indices])
                    values = reader.read(column)
                    if not np.isfinite(values).all():
                        raise TdaError(f"{shard.file.uri} has NaN or infinite features. Check the encoder.")
                    yield batch_indices[row_mask[batch_indices]], read_windows(column), values


def describe_differences(actual: ExtractionConfig, expected: ExtractionConfig) -> list[str]:
    """Return a description of each setting in which `actual` differs from `expected`."""

    def describe_settings(extraction: ExtractionConfig) -> dict[str, object]:
        version = extraction.windows.cleanup
        return {
            "window tokens": extraction.windows.tokens,
            "max windows": extraction.windows.max_windows,
            # The versions of a group differ only on obfuscated text or code. Version 3 changes every text with markup.
            "clean-up version": {1: "1 or 2", 2: "1 or 2", 3: "3 to 5", 4: "3 to 5", 5: "3 to 5"}.get(version, version),
            "precision": extraction.precision,
            "families": list(extraction.columns.families),
            "thresholds": list(extraction.columns.features.thresholds),
            "pattern thresholds": list(extraction.columns.features.pattern_thresholds),
            "hidden layers": list(extraction.columns.hidden_layers),
            "depth": extraction.columns.depth or "all",
            "detector's own model": extraction.model_weights and extraction.model_weights[:8],
            "language model": extraction.language_weights and extraction.language_weights[:8],
            "external classifier": extraction.external_weights and extraction.external_weights[:8],
        }

    expected_settings = describe_settings(expected)
    descriptions = [
        f"{name} {value}, not {expected_settings[name]}"
        for name, value in describe_settings(actual).items()
        if value != expected_settings[name]
    ]
    if actual.encoder != expected.encoder:
        first, second = (
            f"{extraction.encoder.name} (weights {extraction.encoder.weights[:8]})" for extraction in (actual, expected)
        )
        descriptions.insert(0, f"encoder {first}, not {second}")
    return descriptions


def _find_shards(source: FeatureSource, failures: dict[str, str] | None = None) -> list[_FeatureShard]:
    root = resolve_uri(source.uri)
    storage = get_storage(root, source.endpoint)
    for directory in [
        join_uri(root, _FEATURES_DIRECTORY),
        *([root] if root.endswith(f"/{_FEATURES_DIRECTORY}") else []),
    ]:
        shards = [
            _FeatureShard(storage, file)
            for file in storage.list_files(directory, failures)
            if _is_shard_name(file.uri, directory)
        ]
        if shards:
            with shards[0].open() as file:
                header = read_header(file, shards[0].file.uri)
            if header and header.kind == "features":
                return shards
    return []


def _is_shard_name(uri: str, directory: str) -> bool:
    name = uri.removeprefix(f"{directory}/")
    return name.endswith(".parquet") and "/" not in name and not name.startswith(".")


def _read_rows(source: FeatureSource, shards: list[_FeatureShard]) -> tuple[ExtractionConfig, pa.Table]:
    headers: list[ShardHeader] = []
    tables = []
    for shard in shards:
        with shard.open() as file:
            header = read_header(file, shard.file.uri)
            if header is None or (headers and header.fingerprint != headers[0].fingerprint):
                raise UsageError(
                    f"{shard.file.uri} and {shards[0].file.uri} do not come from the same extraction. "
                    "Keep each extraction in a separate directory."
                )
            headers = headers or [header]
            table = file.read([*_ROW_COLUMNS, *_list_leaf_columns(file, ())], use_threads=False)
            content_types = read_footer_column(file, CONTENT_TYPE_COLUMN, pa.string())
        windows = read_windows(table["windows"].combine_chunks())
        counts = {"window_count": np.diff(windows.offsets), "tokens": windows.document_tokens, "kind": content_types}
        tables.append(pa.table({name: table[name] for name in _ROW_COLUMNS} | counts))
    rows = pa.concat_tables(tables)
    if len(rows.group_by(["source", "row"], use_threads=False).aggregate([])) < len(rows):
        raise TdaError(f"{source.uri} holds some rows twice, as an unfinished extraction can. {_EXTRACT_AGAIN}")
    return ExtractionConfig.from_json(headers[0].settings["extraction"]), rows


def _list_leaf_columns(file: pq.ParquetFile, families: Sequence[str]) -> list[str]:
    """Return the Parquet leaf columns that hold the windows' spans and `families`."""
    fields = {*SPAN_FIELDS.names, *families}
    paths = [column.path.split(".") for column in file.schema]
    return [".".join(path) for path in paths if path[0] == "windows" and path[3] in fields]
