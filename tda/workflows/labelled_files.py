"""List, check and open labelled input files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tda.errors import UsageError
from tda.evaluation.labels import parse_label
from tda.io.rows import RowReader, check_inputs
from tda.pipeline.options import InputSettings
from tda.pipeline.run import list_input_files


class LabelledFile(NamedTuple):
    """`label` is the class of all `rows`, or None if they have a label column."""

    uri: str
    label: str | None
    rows: RowReader


def open_labelled_files(
    paths_by_label: Mapping[str | None, Sequence[str]], inputs: InputSettings, output_uri: str | None
) -> list[LabelledFile]:
    """Return the files of `paths_by_label`, except those in `output_uri`. `inputs` has every setting but the paths."""
    settings, files = replace(inputs.read_settings, labelled=True), []
    for label, paths in paths_by_label.items():
        if paths:
            stored_files = list_input_files(replace(inputs, paths=tuple(paths)), output_uri)
            check_inputs(stored_files, settings, inputs.endpoint)
            files += [
                LabelledFile(file.uri, label, RowReader(file, settings, inputs.endpoint)) for file in stored_files
            ]
    return files


def parse_row_label(label: str, source: str, row_index: int) -> bool:
    """Return the result of `parse_label`. `source` and `row_index` are for its error message."""
    try:
        return parse_label(label)
    except UsageError as error:
        raise UsageError(f"row {row_index} of {source}: {error}") from None
