"""Properties that every registered format must have."""

import gzip
import random
import subprocess
import sys
from pkgutil import resolve_name

import pytest

from tda import extras
from tda.errors import UsageError
from tda.io.readers.formats import FORMATS, parse_file_name
from tda.io.rows import ReadSettings, Row, SourceError, find_unsupported_files
from tda.io.splitters.any_format import get_split_file_name
from tests.support.datasets.sample_files import DOCUMENT_BUILDERS, TABLE_BUILDERS, build_zip

WORDS = ["café", "it\u2019s", '"quoted"', "a,b;", "<tag>", "&amp;", "007", "=SUM(A1)", "back\\slash", "river", "the"]


def build_text(index):
    words = random.Random(index).choices(WORDS, k=24)
    return f"{'machine' if index % 3 else 'human'} {index} {' '.join(words[:12])}.\n{' '.join(words[12:])}."


RECORDS = [{"id": f"{index:04}", "text": build_text(index)} for index in range(200)]
EXPECTED_ROWS = [Row(index, record["id"], record["text"], "ok", None, ()) for index, record in enumerate(RECORDS)]
BINARY_NAMES = [name for name in TABLE_BUILDERS if not FORMATS[parse_file_name(name).format].may_be_empty]


def test_every_format_has_sample_reader_and_splitter():
    names = [*TABLE_BUILDERS, *(f"a.{extension}" for extension in DOCUMENT_BUILDERS)]
    assert {parse_file_name(name).format for name in names} == set(FORMATS)
    for entry in FORMATS.values():
        assert callable(resolve_name(f"tda.io.readers.{entry.read}"))
        assert callable(resolve_name(f"tda.io.splitters.{entry.split}"))


@pytest.mark.parametrize("name", TABLE_BUILDERS)
def test_every_table_format_yields_identical_rows(storage_root, name):
    assert list(storage_root.create_reader(name, TABLE_BUILDERS[name](RECORDS))) == EXPECTED_ROWS


@pytest.mark.extended
@pytest.mark.parametrize("extension", DOCUMENT_BUILDERS)
def test_every_document_format_yields_identical_rows(read_rows, extension):
    members = {f"{record['id']}.{extension}": DOCUMENT_BUILDERS[extension](record["text"]) for record in RECORDS}
    assert read_rows("a.zip", build_zip(members)) == [row._replace(id=f"{row.id}.{extension}") for row in EXPECTED_ROWS]


@pytest.mark.parametrize("name", TABLE_BUILDERS)
def test_split_writes_every_row_once(read_rows, split_content, name):
    outputs = split_content(name, TABLE_BUILDERS[name](RECORDS))
    for content, first_word in zip(outputs, ("human", "machine"), strict=True):
        rows = read_rows(get_split_file_name(name), content)
        expected = [row for row in EXPECTED_ROWS if row.text.startswith(first_word)]
        assert [row.id for row in rows] == [row.id for row in expected]
        assert all(row.text.endswith(original.text) for row, original in zip(rows, expected, strict=True))


@pytest.mark.parametrize("extension", DOCUMENT_BUILDERS)
def test_split_copies_document_to_one_target(split_content, extension):
    content = DOCUMENT_BUILDERS[extension]("machine text.")
    assert split_content(f"a.{extension}", content) == [b"", content]
    assert list(map(gzip.decompress, split_content(f"a.{extension}.gz", gzip.compress(content)))) == [b"", content]


@pytest.mark.parametrize("name", [name for name in BINARY_NAMES if name != "a.xlsx"] + ["array.json", "wrapped.json"])
def test_format_is_detected_without_extension(read_rows, name):
    assert read_rows("part-00000", TABLE_BUILDERS[name](RECORDS[:3])) == EXPECTED_ROWS[:3]


@pytest.mark.parametrize("name", [*BINARY_NAMES, "a.pdf", "a.docx", "a.jsonl.gz", "a.tar", "a.wet"])
@pytest.mark.parametrize("content", [b"", b"<html><body>502 Bad Gateway</body></html>\n"])
def test_empty_file_or_html_error_page_raises(read_rows, name, content):
    with pytest.raises(SourceError, match=name):
        read_rows(name, content)


@pytest.mark.parametrize("content", ["<html><body>502 Bad Gateway</body></html>", "404: Not Found\n", "<a>\n<b>\n"])
def test_error_page_with_jsonl_extension_raises(read_rows, content):
    with pytest.raises(SourceError, match="none of its rows can be read"):
        read_rows("a.jsonl", content)


@pytest.mark.parametrize("name", [*BINARY_NAMES, "wrapped.json", "a.pdf", "a.docx"])
def test_truncated_file_raises(read_rows, name):
    builder = TABLE_BUILDERS.get(name)
    content = builder(RECORDS[:1]) if builder else DOCUMENT_BUILDERS[name[2:]]("text.")
    for size in [*range(7, len(content) - 8, len(content) // 12), len(content) - 8]:
        with pytest.raises(SourceError, match=name):
            read_rows(name, content[:size])


@pytest.mark.parametrize("name", ["a.csv.gz", "a.jsonl.gz", "a.txt.gz"])
def test_blank_lines_over_limit_raise(read_rows, monkeypatch, name):
    monkeypatch.setattr("tda.io.readers.source._MAX_BLANK_LINES", 1000)
    line = b'{"text": "a"}\n' if "json" in name else b"text\n"
    assert read_rows(name, gzip.compress(line * 2 + b"\n" * 1000), lines=True)
    for content in (line + b"\n" * 5_000_000, (line + b" \n" * 900) * 100):
        with pytest.raises(SourceError, match="too many blank lines"):
            read_rows(name, gzip.compress(content, 1), lines=True)


def test_spooled_file_over_decompressed_size_limit_raises(read_rows, monkeypatch):
    monkeypatch.setattr("tda.io.readers.documents.pdf.MAX_DOCUMENT_BYTES", 1 << 20)
    with pytest.raises(SourceError, match="larger than 1 MB"):
        read_rows("a.pdf.gz", gzip.compress(bytes(3 << 20)))


def test_find_unsupported_files_reports_only_unsupported_formats(local_root):
    contents = {"a.avro": "x", "b": "words", "c.zip": build_zip({"a.png": "x"}), "d.jsonl": "{", "e.zip": "damaged"}
    files = [local_root.put_file(name, content) for name, content in contents.items()]
    assert list(find_unsupported_files(files, ReadSettings(), None)) == [file.uri for file in files[:3]]


@pytest.mark.parametrize(
    ("name", "content", "package"),
    [
        ("a.pdf", b"x", "pypdfium2"),
        ("scan", b"%PDF-1.4", "pypdfium2"),
        ("a.xlsx", b"x", "openpyxl"),
        ("a.zip", build_zip({"a.txt": "a", "b.docx": "x"}), "python-docx"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_missing_extra_error_includes_install_command(local_root, monkeypatch, name, content, package):
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    with pytest.raises(UsageError, match=rf"{name}.*\[documents\].*pip install {package}"):
        find_unsupported_files([local_root.put_file(name, content)], ReadSettings(), None)


def test_readers_are_imported_on_first_use():
    modules = {"deltalake", "docx", "openpyxl", "pypdfium2", "resiliparse", "warcio"}
    script = f"import sys, tda.cli, tda.io.listing.inputs, tda.io.splitting; print({modules} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
