"""Count the labels that do not name their class, such as 0 and 1, whose meaning differs between data sets."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import takewhile

from tda.detectors.dataset import list_shard_files
from tda.evaluation.labels import is_numeric_label
from tda.io.rows import ReadSettings, Row, RowReader, SourceError
from tda.pipeline.options import InputSettings
from tda.pipeline.run import list_input_files
from tda.pipeline.state.store import OutputDirectory
from tda.workflows.train.labelled import find_extractions, make_text_inputs

# A shard has no text, but it has a hash for each row that had one.
_SHARD_SETTINGS = ReadSettings(text_key="text_hash", labelled=True)


def count_numeric_labels(inputs: InputSettings, work_output: OutputDirectory | None) -> Counter[str]:
    """Return the number of texts with each numeric label. A file is read up to its first non-numeric label.

    With `work_output`, an input may also be an extraction.
    """
    counts: Counter[str] = Counter()
    for reader in _open_readers(inputs, work_output):
        with suppress(SourceError):  # the command reports it when it reads the file
            counts.update(takewhile(is_numeric_label, _read_labels(reader)))
    return counts


def _read_labels(rows: Iterable[Row]) -> Iterator[str]:
    return (label for row in rows if row.status == "ok" and (label := (row.values[0] or "").strip()))


def _open_readers(inputs: InputSettings, work_output: OutputDirectory | None) -> Iterator[RowReader]:
    text_paths = []
    for path in inputs.paths:
        if work_output and (sources := find_extractions(path, None, inputs.endpoint)):
            for source in sources:
                if source.label is None:
                    yield from (RowReader(file, _SHARD_SETTINGS, source.endpoint) for file in list_shard_files(source))
        else:
            text_paths.append(path)
    if text_paths:
        texts = make_text_inputs(inputs, text_paths, work_output) if work_output else inputs
        for file in list_input_files(texts, work_output.uri if work_output else None):
            yield RowReader(file, inputs.read_settings, inputs.endpoint)
