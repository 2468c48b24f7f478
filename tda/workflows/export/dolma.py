"""Export a scan's scores as Dolma attribute files, with the paths and ids that Dolma's mixer expects."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import IO, Any

import orjson

from tda.detectors.scores import RESULT_FIELDS, SCORE_FIELDS
from tda.errors import UsageError
from tda.io.output_names import get_json_lines_name, get_relative_path
from tda.io.readers.formats import parse_file_name
from tda.io.readers.records import InvalidRecord, as_text, get_values
from tda.io.rows import Row, RowReader
from tda.io.storage import is_s3
from tda.io.storage.endpoint import EndpointSettings, is_same_url
from tda.io.writing import encode_json_line, open_compressor
from tda.pipeline.file_job import ExportTask
from tda.pipeline.options import decode_input_settings
from tda.pipeline.state.store import StateFile
from tda.workflows.export.job import ScoreExportJob

# The attribute of each column that has ranges of its own. The other attributes span the document.
_RANGE_ATTRIBUTES = {"windows": "window_score", "spans": "span_score"}


@dataclass(frozen=True)
class DolmaExportJob(ScoreExportJob):
    """Write one attribute file per input. The inputs are read again for each text's length, `source` and id."""

    kind = "dolma"
    subdirectories = ("",)

    def get_relative_path(self, root: str, source: str) -> str:
        """Return the path below `documents`: Dolma finds a file's attributes by replacing that directory name."""
        dataset = _get_dataset(source)
        name = get_relative_path(root if dataset is None else f"{dataset}/documents", source)
        return name if _is_json(source) else get_json_lines_name(name)

    def get_required_path(self, source: str) -> str | None:
        return self.get_relative_path("", source) if _get_dataset(source) is not None and _is_json(source) else None

    def write(self, task: ExportTask, temporary_files: Sequence[IO[bytes]]) -> list[int]:
        uri, read_settings, row_count = task.file.uri, decode_input_settings(self.scores.settings)[0], 0
        reader = RowReader(task.file, replace(read_settings, keep=(*read_settings.keep, "source")), self.endpoint)
        scanned_rows = (row._replace(values=row.values[:-1]) for row in reader)
        is_json, columns = _is_json(uri), (RESULT_FIELDS if self.scores.has_span_columns else SCORE_FIELDS).names
        with open_compressor(temporary_files[0], task.paths[0].rpartition(".")[2].lower()) as stream:
            for row, scores in self.scores.join_rows_with_scores(scanned_rows, uri, task.segments, columns):
                record = (reader.record.record or {}) if isinstance(reader.record, InvalidRecord) else reader.record
                stored_id, source = get_values(record, (read_settings.id_key, "source"))
                if is_json:
                    # The mixer aborts unless this equals the document's field "id" as a JSON value, null if absent.
                    row_id = _to_json_value(record.get("id"))
                else:
                    row_id = _to_json_value(stored_id) if row.id else f"{uri}#{row.row_index}"
                line = {
                    "id": row_id,
                    "source": as_text(source) or uri,
                    "attributes": _build_attributes(row, scores or dict.fromkeys(columns)),
                }
                stream.write(encode_json_line(line))
                row_count += 1
        return [row_count]


def split_by_dataset(scan: StateFile, uri: str, input_endpoint: str | None) -> dict[str, StateFile]:
    """Map each attributes directory to a read-only view of `scan` with the sources whose attributes belong there.

    A dataset is the parent of a `documents` directory. With several, `uri` must be `<dataset>/attributes/<name>` of
    one, and the others get the same name. Sources outside any dataset go to `uri`.
    """
    datasets = sorted({dataset for source in scan.state.sources if (dataset := _get_dataset(source)) is not None})
    if len(datasets) < 2:
        return {uri: scan}
    parent, _, name = uri.rpartition("/attributes/")
    if parent not in datasets:
        raise UsageError(
            f"the scan has {len(datasets):,} documents/ directories, and Dolma needs a sibling attributes/ for each. "
            f"Pass --out {datasets[0]}/attributes/tda, to write an attributes/tda for every dataset."
        )
    input_url, output_url = (
        EndpointSettings.from_string(endpoint).url for endpoint in (input_endpoint, scan.output.endpoint)
    )
    if any(map(is_s3, datasets)) and not is_same_url(input_url, output_url):
        raise UsageError(
            "the attributes of several documents/ directories are written to the input store, so --output-endpoint "
            "must equal --input-endpoint. Keep the scan in that store, or scan each directory into a separate --out."
        )
    views = {dataset: copy.copy(scan) for dataset in datasets}
    for view in views.values():
        view.state = replace(scan.state, sources={})
    for source, entry in scan.state.sources.items():
        dataset = _get_dataset(source)
        views[parent if dataset is None else dataset].state.sources[source] = entry
    return {f"{dataset}/attributes/{name}": view for dataset, view in views.items()}


def _get_dataset(source: str) -> str | None:
    parent, separator, _ = source.rpartition("/documents/")
    return parent if separator else None


def _is_json(source: str) -> bool:
    name = parse_file_name(source)
    return name.format == "json" or not name.extension


def _to_json_value(value: Any) -> str | orjson.Fragment | None:
    """Convert a record's value for orjson. A number keeps its type and its digits."""
    text = as_text(value)
    return text if text is None or isinstance(value, str) else orjson.Fragment(text)


def _build_attributes(row: Row, scores: dict[str, Any]) -> dict[str, list]:
    attributes = {}
    for name, value in scores.items():
        if name in _RANGE_ATTRIBUTES:
            ranges = [(item["start"], item["end"], item["score"]) for item in value or ()]
        else:
            ranges = [] if value is None else [(0, len(row.text or ""), float(value))]
        attributes[f"tda__{_RANGE_ATTRIBUTES.get(name, name)}"] = ranges
    return attributes
