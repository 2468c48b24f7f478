"""The `Document` record of the corpus commands, and functions that read and write documents."""

import glob
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from tda.errors import UsageError
from tda.io.rows import Row
from tda.io.shards import LABEL_COLUMNS
from tda.io.storage import resolve_uri
from tda.io.writing import write_records
from tda.pipeline.options import InputSettings
from tda.workflows.labelled_files import LabelledFile, open_labelled_files, parse_row_label

COLUMNS = ("id", "text", *LABEL_COLUMNS)


@dataclass(frozen=True)
class Document:
    """A text and its metadata.

    `label` is "human", "machine" or None. An empty or invalid row has the text "". `extra_columns` maps the names of
    other columns to their values.
    """

    id: str
    text: str
    label: str | None = None
    group: str | None = None
    split: str | None = None
    generator: str | None = None
    domain: str | None = None
    extra_columns: Mapping[str, str | None] = field(default_factory=dict)

    @property
    def machine(self) -> bool:
        return self.label == "machine"

    def make_continuation(self, prompt: str, text: str, generator: str) -> Document:
        """Return the machine document `text` that `generator` produced from `prompt`, in the same group and split."""
        document_id, extra_columns = f"{self.id}/{generator}", {**self.extra_columns, "prompt": prompt}
        return replace(
            self, id=document_id, text=text, label="machine", generator=generator, extra_columns=extra_columns
        )


def read_documents(
    paths_by_label: Mapping[str | None, Sequence[str]], inputs: InputSettings, output: str | None = None
) -> Iterator[Document]:
    """Validate the input files and return an iterator over their documents. The file `output` is never read.

    `paths_by_label` maps a label to the inputs whose rows all get that label, and None to the remaining inputs.
    """
    all_paths = tuple(path for paths in paths_by_label.values() for path in paths)
    files = open_labelled_files(paths_by_label, exclude_output(output, replace(inputs, paths=all_paths)), None)
    return convert_rows(files, inputs.read_settings.keep)


def convert_rows(files: Iterable[LabelledFile], keep: Sequence[str] = ()) -> Iterator[Document]:
    """Convert the rows of `files`, which have the extra columns `keep`, to documents."""
    return (_convert_row(row, uri, label, keep) for uri, label, rows in files for row in rows)


def exclude_output(output: str | None, inputs: InputSettings) -> InputSettings:
    """Return `inputs` with `output` excluded, so that a command can write into its input directory."""
    if output is None:
        return inputs
    if output in map(resolve_uri, inputs.paths):
        raise UsageError(f"{output} is an input, and would be overwritten. Choose another --out.")
    return replace(inputs, exclude=(*inputs.exclude, glob.escape(output)))


def write_documents(uri: str, documents: Iterable[Document], extra_columns: Sequence[str], endpoint: str | None) -> int:
    """Write `documents` to `uri` with `COLUMNS` and `extra_columns`, and return the row count."""
    schema = pa.schema([(name, pa.string()) for name in dict.fromkeys((*COLUMNS, *extra_columns))])
    records = (
        {**document.extra_columns, **{name: getattr(document, name) for name in COLUMNS}} for document in documents
    )
    return write_records(uri, schema, records, endpoint)


def normalize_label(raw_label: str | None, source: str, row_number: int) -> str | None:
    """Return `raw_label` as "human" or "machine", or None if blank. `source` and `row_number` are for errors."""
    if not (raw_label and raw_label.strip()):
        return None
    return "machine" if parse_row_label(raw_label, source, row_number) else "human"


def _convert_row(row: Row, source: str, label: str | None, keep: Sequence[str]) -> Document:
    row_label, group, split, generator, domain, *extra_columns = row.values
    label = label or normalize_label(row.text and row_label, source, row.row_index)
    document_id = row.id or f"{source}#{row.row_index}"
    return Document(
        document_id, row.text or "", label, group, split, generator, domain, dict(zip(keep, extra_columns, strict=True))
    )
