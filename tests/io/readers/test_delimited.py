import csv
import io
import re

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from tda.io.readers.tabular import quoting
from tda.io.rows import MissingColumn, SourceError

HEADER = ["id", "text", "label"]
ROWS = [["007", 'Café, "said" he; a|b\tc', "human"], ["1.50", "two\nlines\r\n\nmore", "machine"], ["007", "NA", ""]]


def format_table(rows=(HEADER, *ROWS), **dialect):
    sink = io.StringIO()
    csv.writer(sink, **dialect).writerows(rows)
    return sink.getvalue()


DIALECT_SAMPLES = {
    "plain": format_table(),
    "LF": format_table(lineterminator="\n"),
    "CR": format_table(lineterminator="\r"),
    "no final newline": format_table().rstrip(),
    "semicolons": format_table(delimiter=";"),
    "tabs": format_table(delimiter="\t"),
    "bars": format_table(delimiter="|"),
    "all quoted": "\ufeff" + format_table(quoting=csv.QUOTE_ALL),
    "header case": format_table([["ID", " Text ", "LABEL"], *ROWS]),
    "title rows": format_table([["Export, March"], ["Made on", "2024-03-01", ""], [], HEADER, *ROWS], delimiter=";"),
    "a title that says text": format_table([["Text"], HEADER, *ROWS]),
    "separator hint": "sep=;\r\n" + format_table(delimiter=";"),
    "empty rows": format_table([[], ["", "", ""], HEADER, ROWS[0], [], ["", "", ""], *ROWS[1:], [" "]]),
    "empty columns": format_table([["", *row, "", ""] for row in (HEADER, *ROWS)]),
    "final separators": format_table([HEADER, *([*row, ""] for row in ROWS)]),
    "last cells left out": format_table([HEADER, *ROWS[:2], ROWS[2][:2]]),
    "files run together": format_table([HEADER, ROWS[0]]) + "\ufeff" + format_table([HEADER, *ROWS[1:]]),
    "files with other column orders": format_table([HEADER, ROWS[0]])
    + format_table([row[::-1] for row in (HEADER, *ROWS[1:])]),
    "backslashes, as Spark writes": format_table().replace('""', '\\"'),
    "spaces after commas": "".join(
        ", ".join(format_table([[cell]]).rstrip() for cell in row) + "\n" for row in (HEADER, *ROWS)
    ),
}


@pytest.mark.parametrize("name", ["a.csv", "a.TSV"])
@pytest.mark.parametrize("dialect", DIALECT_SAMPLES)
def test_every_dialect_yields_identical_rows(read_rows, name, dialect):
    rows = read_rows(name, DIALECT_SAMPLES[dialect], labelled=True)
    assert [[row.id, row.text, row.values[0] or ""] for row in rows] == ROWS
    assert [row.row_index for row in rows] == [0, 1, 2]


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(st.lists(st.text('ab ,;|\t"\r\n\0é\\'), min_size=1, max_size=6), st.sampled_from(",;\t"), st.booleans())
def test_csv_module_output_round_trips(read_rows, texts, separator, is_single_column):
    texts = [f"{text}." for text in texts]
    rows = [[text] if is_single_column else [text, "1"] for text in texts]
    content = format_table([["text"] if is_single_column else ["text", "n"], *rows], delimiter=separator)
    assume(not re.search("\0[^\0]\0", content))  # rejected as UTF-16 without a byte-order mark
    try:
        assert [row.text for row in read_rows("a.csv", content)] == texts
    except SourceError:
        assert separator == "\t"
        assert all("\t" in line for line in content.splitlines() if line.strip())


def test_quoted_newlines_span_read_blocks(read_rows):
    texts = [f"{index}\n" + "line, with a comma\n" * 5000 for index in range(30)]
    assert [row.text for row in read_rows("a.csv", format_table([["id", "text"], *enumerate(texts)]))] == texts


def test_single_column_file_has_no_separator(read_rows):
    rows = read_rows("a.csv", 'My notes\ntext\nyes, and no; maybe\n"a, b"\n\n""\ntext\n')
    assert [row.text for row in rows] == ["yes, and no; maybe", "a, b", None, "text"]


def test_quotes_in_unquoted_file_are_literal(read_rows):
    texts = ['"Hello" he said', '"never closed', "plain", 'a 5" nail', '"open to the end', "last"]
    rows = read_rows("a.tsv", "id\ttext\n" + "".join(f"{index}\t{text}\n" for index, text in enumerate(texts)))
    assert [row.text for row in rows] == texts


@pytest.mark.parametrize(
    ("line", "status", "reason"),
    [
        (b"2,commas, unquoted,x\n", "invalid", "the header has 3 cells, and line 3 has 4"),
        (b"2,,x\n", "empty", "blank"),
        (b"2\n", "invalid", 'no "text"'),
        (b"2,half writ", "invalid", "has 2"),
        (b'"2","a "b" c","x"\n', "invalid", "misplaced"),
        (b'2,"half, writ', "invalid", "never closed, in line 3"),
        (b'2,"half\nwrit\n', "invalid", "never closed, in lines 3 to 4"),
    ],
)
def test_malformed_row_has_status_and_reason(read_rows, line, status, reason):
    valid_row, invalid_row = read_rows("a.csv", b"id,text,label\n1,good,x\n" + line)
    assert (valid_row.status, invalid_row.status) == ("ok", status)
    assert reason in invalid_row.reason


@pytest.mark.parametrize("content", ["", "\r\n,,\r\n", "id,text\n"])
def test_empty_table_yields_no_rows(read_rows, content):
    assert read_rows("a.csv", content) == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\nurl;body\nu;a, b, c\n", "it has: url, body. Pass --text-key"),
        ("n,body,kind\n1,hello,text\n2,more,image\n", "it has: n, body, kind"),
        ("\n" * 200 + "text\na\n", 'no column "text"'),
        ("b\xe9ta,n\n".encode("cp1252"), "not UTF-8.*--encoding cp1252"),
    ],
)
def test_missing_text_column_error_lists_columns(local_root, content, message):
    with pytest.raises(MissingColumn, match=message):
        next(iter(local_root.create_reader("a.csv", content)))


def test_duplicate_column_raises_without_exact_match(read_rows):
    assert [row.text for row in read_rows("a.csv", "Text,text\na,b\n")] == ["b"]
    with pytest.raises(SourceError, match='2 columns named "text"'):
        read_rows("a.csv", "text,text\na,b\n")


@pytest.mark.parametrize("header", ["id\ttext", "text\tid", "id|text|n", "text"])
def test_leading_and_trailing_quotes_do_not_merge_rows(read_rows, header):
    def build_content(texts):
        return header + "\n" + "".join(header.replace("text", text) + "\n" for text in texts)

    texts = ['"opens', "between", 'closes"', '"all of it"']
    with pytest.raises(SourceError, match="lines 2 to 4: ambiguous quote"):
        read_rows("a.tsv", build_content(texts))
    texts.append('she said "no" twice')
    assert [row.text for row in read_rows("a.tsv", build_content(texts))] == texts


def test_multiline_cell_is_one_row_in_quoted_file(read_rows):
    texts = ["one\n\tindented", 'a "word"']
    assert [
        row.text for row in read_rows("a.tsv", format_table([["id", "text"], *enumerate(texts)], delimiter="\t"))
    ] == texts
    content = format_table([["id", "text"], [1, texts[0]]], delimiter="\t", quoting=csv.QUOTE_ALL)
    assert [row.text for row in read_rows("a.tsv", content)] == texts[:1]


def test_backslash_quoting_is_detected_after_first_sample(read_rows, monkeypatch):
    monkeypatch.setattr(quoting, "_SAMPLE_CHARACTERS", 100)
    content = "id,text\n" + '1,"a, b"\n' * 50 + '2,"\\"x\\",\nC:\\\\"\n3,C:\\dir\n'
    assert [row.text for row in read_rows("a.csv", content)] == ["a, b"] * 50 + ['"x",\nC:\\', "C:\\dir"]


def test_unmatched_quote_does_not_merge_rows(read_rows):
    rows = read_rows("a.csv", 'id,text\n1,"open\n2,plain\n3,"two\nlines, 3"\n')
    assert [row.text for row in rows] == ['"open', "plain", "two\nlines, 3"]
    with pytest.raises(SourceError, match="lines 2 to 5: ambiguous quote"):
        read_rows("a.csv", 'id,text\n1,"open\n2,plain\n3\n4,last\n')


def test_unmatched_quotes_are_parsed_in_linear_time(read_rows, monkeypatch):
    measured = []
    monkeypatch.setattr(quoting, "count_bytes", lambda line: measured.append(line) or len(line))
    assert len(read_rows("a.csv", "id,text,size\n" + '1,a","b\n' * 500)) == 500
    assert len(measured) < 1500


def test_escaped_quote_can_end_last_cell(read_rows):
    assert [row.text for row in read_rows("a.csv", 'id,text\n1,"a 5\\""\n')] == ['a 5"']
