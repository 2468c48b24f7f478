"""The registry of file formats, and the parsing of file extensions."""

import re
from dataclasses import dataclass
from typing import NamedTuple

# Increment this when a valid file gives other rows than before. An output keeps the version that created it.
# Version 2 removes navigation from WET pages, decodes kept class labels, lists HTML, PDF and DOCX files, and
# keeps the path of a symbolic link that has partition values.
READER_VERSION = 2
COMPRESSIONS = ("gz", "gzip", "zst", "zstd", "bz2", "xz")


@dataclass(frozen=True)
class FileFormat:
    """One file format. Its modules are imported on first use.

    Attributes:
        magic: A pattern for the first decompressed bytes of a file whose name states no format.
        read: `module:function` in `tda.io.readers`. The function takes an `InputSource` and yields records.
        split: `module:function` in `tda.io.splitters`. It takes an `InputSource`, a `RecordRouter` and two streams.
        modules: The optional dependencies of `read` and `split`.
        has_single_text: A record's text is always under the key `text`, whatever `--text-key` is.
        may_be_empty: A file of zero bytes is valid.
        splits_to_json_lines: `split` writes JSON Lines instead of this format.
        is_archive: The file contains other files, so its name does not determine whether it is readable.
        min_reader_version: Earlier versions skip these files in a directory.
    """

    name: str
    extensions: tuple[str, ...]
    magic: bytes | None
    read: str
    split: str
    modules: tuple[str, ...] = ()
    has_single_text: bool = False
    may_be_empty: bool = False
    splits_to_json_lines: bool = False
    is_archive: bool = False
    min_reader_version: int = 1


_LEADING_SPACE = rb"(\xef\xbb\xbf)?\s*"
# Magic numbers are tried in this order. A tar file starts with a member's name, which can look like anything.
_REGISTRY = (
    FileFormat(
        "tar",
        ("tar", "tgz", "tbz2", "txz"),
        rb"(?s).{257}ustar[\0 ]",
        "archives:read_tar",
        "archives:split_tar",
        is_archive=True,
    ),
    FileFormat("zip", ("zip",), rb"PK\x03\x04", "archives:read_zip", "archives:split_zip", is_archive=True),
    FileFormat(
        "parquet",
        ("parquet", "parq", "pq"),
        rb"PAR1[\0-\x1f]",
        "columnar.parquet:read_parquet",
        "parquet:split_parquet",
    ),
    FileFormat(
        "arrow",
        ("arrow", "arrows", "feather", "ipc"),
        rb"ARROW1|\xff{4}",
        "columnar.arrow:read_arrow",
        "arrow:split_arrow",
    ),
    FileFormat(
        "warc",
        ("warc", "wet"),
        _LEADING_SPACE + rb"WARC/\d",
        "documents.warc:read_warc",
        "warc:split_warc",
        has_single_text=True,
        splits_to_json_lines=True,
    ),
    FileFormat(
        "json",
        ("jsonl", "ndjson", "jsonlines", "jsonnl", "ldjson", "jl", "json"),
        _LEADING_SPACE + rb"((\[\s*)?\{|\Z)",
        "json_records:read_json",
        "text:split_lines",
        may_be_empty=True,
    ),
    FileFormat(
        "table",
        ("csv", "tsv", "tab", "psv"),
        None,
        "tabular.delimited:read_table",
        "text:split_lines",
        may_be_empty=True,
    ),
    FileFormat(
        "text",
        ("txt", "text", "md", "markdown", "rst"),
        None,
        "documents.plain_text:read_text",
        "text:split_text",
        has_single_text=True,
        may_be_empty=True,
    ),
    FileFormat(
        "html",
        ("html", "htm", "xhtml"),
        rb"(?i)" + _LEADING_SPACE + rb"<(!doctype\s+)?html",
        "documents.html:read_html",
        "text:split_document",
        has_single_text=True,
        may_be_empty=True,
        min_reader_version=2,
    ),
    FileFormat(
        "pdf",
        ("pdf",),
        rb"%PDF-",
        "documents.pdf:read_pdf",
        "text:split_document",
        modules=("pypdfium2",),
        has_single_text=True,
        min_reader_version=2,
    ),
    FileFormat(
        "docx",
        ("docx",),
        None,
        "documents.docx:read_docx",
        "text:split_document",
        modules=("docx",),
        has_single_text=True,
        min_reader_version=2,
    ),
    FileFormat("xlsx", ("xlsx", "xlsm"), None, "tabular.xlsx:read_xlsx", "xlsx:split_xlsx", modules=("openpyxl",)),
)
FORMATS = {entry.name: entry for entry in _REGISTRY}
_FORMAT_NAMES = {extension: entry.name for entry in _REGISTRY for extension in entry.extensions}
# These formats usually contain data, so such a file is reported as a failure and not skipped.
UNSUPPORTED_FORMATS = {
    **dict.fromkeys(("7z", "rar", "lz4", "br", "snappy", "lzo", "lzma", "deflate"), "Unpack it"),
    **dict.fromkeys(("xlsb", "xls", "ods"), "Save it as XLSX or CSV"),
    **dict.fromkeys(
        ("avro", "orc", "sqlite", "sqlite3", "duckdb", "tfrecord", "pkl", "pickle", "h5", "hdf5"),
        "Convert it to Parquet or JSON Lines",
    ),
}
# Log rotation and split add a number: data.jsonl.1, data.jsonl-20240101, train.jsonl-00001-of-00016.
_COUNTER_SUFFIX = re.compile(r"[-_.\d]*\d(-of-\d+)?$")
# Other suffixes of file parts: Spark's part-00000.c000, and split's data.jsonl.aa and data.csv.part1.
_PART_SUFFIX = re.compile(r"(?:\.c\d{3}|(\.(?:jsonl|ndjson|csv|tsv|txt))\.(?!gz|xz|br|md)(?:[a-z]{2}|part\d+))(?=\.|$)")
# Names such as df.parquet.snappy state the codec of the pages inside the file.
_PAGE_CODEC = re.compile(r"(\.parquet|\.feather|\.arrow)\.(snappy|br|brotli|lz4)$")


class FileName(NamedTuple):
    """A parsed file name. `extension` is lowercase, excludes the compression suffix, and may be empty."""

    extension: str
    compressed: bool

    @property
    def format(self) -> str | None:
        """The key in `FORMATS`."""
        return _FORMAT_NAMES.get(self.extension)

    def can_be_data(self, reader_version: int) -> bool:
        """Return whether the name can be that of a data file. Spark, Hive and Firehose write data with no extension."""
        if self.format:
            return FORMATS[self.format].min_reader_version <= reader_version
        return not self.extension or self.extension in UNSUPPORTED_FORMATS


def parse_file_name(uri: str) -> FileName:
    """Return the extension and compression of `uri`, ignoring rotation counters and part suffixes."""
    compressed = False
    name = _PAGE_CODEC.sub(r"\1", _PART_SUFFIX.sub(r"\1", uri.rpartition("/")[2].lower().lstrip(".")))
    for suffix in reversed(name.split(".")[1:]):
        is_complete = suffix.isalpha() or suffix in COMPRESSIONS or suffix in _FORMAT_NAMES
        base_suffix = suffix if is_complete else _COUNTER_SUFFIX.sub("", suffix)
        if base_suffix in COMPRESSIONS:
            compressed = True
        elif base_suffix in _FORMAT_NAMES or base_suffix in UNSUPPORTED_FORMATS:
            return FileName(base_suffix, compressed)
        elif suffix.isalnum() and not suffix.isdigit():
            return FileName(suffix, compressed)
    return FileName("", compressed)


def match_magic(head: bytes) -> FileFormat | None:
    """Return the format of a file that starts with `head`."""
    return next((entry for entry in _REGISTRY if entry.magic and re.match(entry.magic, head)), None)
