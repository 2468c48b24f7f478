import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tda.io.readers import json_cursor, source
from tda.io.rows import MissingColumn, Row, SourceError

RECORDS = [{"id": "a", "text": "one [SEP] é"}, {"id": "b", "text": 'two\n"},{"\u2028'}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
LAYOUTS = {
    "lines": "\n".join(LINES) + "\n",
    "no final newline": "\n".join(LINES),
    "CRLF": "\r\n".join(LINES) + "\r\n",
    "byte-order marks": "".join(f"\ufeff{line}\n" for line in LINES),
    "blank lines": "\n \n" + "\n\n\t\n".join(LINES) + "\n\n",
    "array": json.dumps(RECORDS),
    "array with a byte-order mark": "\ufeff" + json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "array with a row a line": "[\n" + ",\n".join(LINES) + "\n]\n",
    "array opened on its first row": "[" + ",\n".join(LINES) + "\n]\n",
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "objects run together": "".join(LINES),
    "a comma after each line": ",\n".join(LINES) + ",\n",
    "keys in capitals": "\n".join(LINES).replace('"text"', '"Text"').replace('"id"', '"ID"'),
}


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "part-00000"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_yields_identical_rows(read_rows, name, layout):
    expected = [Row(index, record["id"], record["text"], "ok", None, ()) for index, record in enumerate(RECORDS)]
    assert read_rows(name, LAYOUTS[layout]) == expected


@pytest.mark.parametrize("content", ["", "\n\n", "\ufeff", "[]", "[\n]\n"])
def test_empty_file_yields_no_rows(read_rows, content):
    assert read_rows("a.json", content) == []


def test_ids_preserve_original_text(read_rows):
    raw_ids = ['"007"', "7", "7", "1.50", "1e3", "-0", "12345678901234567890123", "true", "null", '""', '{"a": 1.0}']
    rows = read_rows("a.jsonl", "".join(f'{{"id": {value}, "text": "a"}}\n' for value in raw_ids))
    expected = ["007", "7", "7", "1.50", "1e3", "-0", "12345678901234567890123", "true", None, None, '{"a":1.0}']
    assert [row.id for row in rows] == expected


@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize(
    ("line", "status", "reason", "row_id"),
    [
        (b'{"id": 1, "text": "cut', "invalid", "broken JSON", None),
        (b'{"id": 1, "text": "a"} more', "invalid", "broken JSON", None),
        (b"{", "invalid", "broken JSON", None),
        (b"[1, 2]", "invalid", "an array", None),
        (b'[{"text": "a"}]', "invalid", "an array", None),
        (b'"words"', "invalid", "a string", None),
        (b"null", "invalid", "null", None),
        (b'{"a":' * 100_000, "invalid", "nested too deeply", None),
        (b'{"id": 1, "text": "caf\xe9"}', "invalid", "not UTF-8", "1"),
        (b"\xff\xfd\x00", "invalid", "not UTF-8", None),
        (b'{"id": 1}', "invalid", 'no "text"', "1"),
        (b'{"id": 1, "text": 5}', "invalid", "not a string", "1"),
        (b'{"id": 1, "text": ["a"]}', "invalid", "not a string", "1"),
        (b'{"id": 1, "text": null}', "empty", "null", "1"),
        (b'{"id": 1, "text": NaN}', "empty", "null", "1"),
        (b'{"id": 1, "text": " \\n\\u00a0"}', "empty", "blank", "1"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_malformed_row_has_status_and_reason(read_rows, line, status, reason, row_id, position):
    lines = [b'{"text": "good"}'] * 2
    lines.insert(position, line)
    rows = read_rows("a.jsonl", b"\n".join(lines))
    invalid_row = rows.pop(position)
    assert (invalid_row.row_index, invalid_row.id, invalid_row.text, invalid_row.status) == (
        position,
        row_id,
        None,
        status,
    )
    assert reason in invalid_row.reason
    assert [row.text for row in rows] == ["good", "good"]


def test_single_incomplete_line_is_invalid_row(read_rows):
    assert [row.status for row in read_rows("a.jsonl", '{"text": "cu')] == ["invalid"]


def test_lone_surrogates_are_replaced_in_all_fields(read_rows):
    line = r'{"id": "\udc00", "text": "a\ud800b \ud83d\ude00", "meta": {"\ud800": ["\udfff"]}}'
    assert read_rows("a.jsonl", line, keep=("meta",)) == [
        Row(0, "\ufffd", "a\ufffdb 😀", "ok", None, ('{"\ufffd":["\ufffd"]}',))
    ]


def test_nested_keys_select_text_labels_and_kept_values(read_rows):
    records = [
        {"meta": {"body": "a", "tags": [1, "x", None]}, "label": 1, "group": "", "turns": [{"say": "hi"}]},
        {"meta.body": "b", "label": "human", "domain": "news", "note": ""},
        {"meta": "flat"},
    ]
    keep = ("meta.tags", "turns.0.say", "note")
    rows = read_rows("a.jsonl", "\n".join(map(json.dumps, records)), text_key="meta.body", labelled=True, keep=keep)
    assert [(row.text, row.values) for row in rows] == [
        ("a", ("1", None, None, None, None, '[1,"x",null]', "hi", None)),
        ("b", ("human", None, None, None, "news", None, None, "")),
        (None, (None,) * 8),
    ]


def test_deeply_nested_value_invalidates_only_its_row(read_rows):
    rows = read_rows("a.jsonl", '{"text": "a", "m": ' + "[" * 400 + "]" * 400 + '}\n{"text": "b"}', keep=("m",))
    assert [row.status for row in rows] == ["invalid", "ok"]


def test_keys_can_first_appear_in_late_row(read_rows):
    rows = read_rows("a.jsonl", '{"other": 1}\n' * 20_000 + '{"text": "a", "id": 5, "url": "u"}', keep=("url",))
    assert rows[-1] == Row(20_000, "5", "a", "ok", None, ("u",))
    assert {row.status for row in rows[:-1]} == {"invalid"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"body": "a", "meta": {"url": 1}}\n' * 3, "it has: body, meta.url. Pass --text-key"),
        ('{"data": [{"body": "a"}]}', "it has: data.0.body.*only a list's first item"),
        ("plain\nwords\n", "none of its rows can be read"),
        ('```json\n[{"text": "a"}]\n```\n', "Remove any comment or code fence"),
    ],
)
def test_missing_text_key_raises_before_first_row(local_root, content, message):
    with pytest.raises(MissingColumn, match=message):
        next(iter(local_root.create_reader("a.json", content)))


def test_non_object_array_elements_are_invalid_rows(read_rows):
    rows = read_rows("a.json", b'[{"text": "a"}, 12, null, [], {"text": "\xff"}, {"text": "b"}]')
    assert [row.status for row in rows] == ["ok", "invalid", "invalid", "invalid", "invalid", "ok"]


@pytest.mark.parametrize("ending", ["", ",", ', {"text": "cu', ', {"text": oops}, {"text": "a long way further on"}]'])
def test_corrupt_array_raises_after_complete_rows(local_root, ending):
    rows = iter(local_root.create_reader("a.json", '[{"text": "a"}' + ending))
    assert next(rows).text == "a"
    with pytest.raises(SourceError, match=r"a\.json is truncated or corrupt at row 1"):
        next(rows)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=5)


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.text(), VALUES), max_size=5), st.integers(2, 40), st.booleans())
def test_array_rows_are_independent_of_chunk_size(read_rows, monkeypatch, pairs, chunk_size, escaped):
    monkeypatch.setattr(source, "_CHUNK_CHARACTERS", chunk_size)
    monkeypatch.setattr(source, "_HEAD_LINES", 1)
    monkeypatch.setattr(json_cursor, "_READ_AHEAD_BYTES", 1)
    content = json.dumps([{"text": f"x{text}", "kept": [value]} for text, value in pairs], ensure_ascii=escaped)
    rows = read_rows("a.json", content, keep=("kept",))
    assert [(row.text[1:], json.loads(row.values[0])[0]) for row in rows] == pairs


def test_concatenated_files_without_newline_yield_all_rows(read_rows):
    content = "\n".join(LINES) * 3
    assert [row.id for row in read_rows("a.jsonl", content)] == list("ababab")


@pytest.mark.parametrize("content", ['{"id": {"0": 1, "1": 2}, "text": {"0": "a", "1": "b"}}', '{"text": ["a", "b"]}'])
def test_column_oriented_json_raises(read_rows, content):
    with pytest.raises(SourceError, match="by column"):
        read_rows("a.json", content)


@pytest.mark.parametrize(
    "line",
    [
        r'{"text": "caf\u00e9 \ud83d\ude00 \u0000\/", "id": "a"}',
        r'{"text": "a lone \ud800"}',
        '{"text": "a literal\ttab"}',
        '{"text": "first", "text": "second"}',
        '{"text": "a", "id": 1.50}',
        '{"text": "a", "id": [-0, 123456789012345678901234567890]}',
        '{"text": "a"} {"text": "b"}',
        '{"text": "a",}',
        '"text"',
    ],
)
def test_row_is_the_same_after_strings_and_after_numbers(read_rows, line):
    after_strings = read_rows("a.jsonl", f'{{"text": "a", "id": "1"}}\n{line}\n')
    assert after_strings == read_rows("b.jsonl", f'{{"text": "a", "id": 1}}\n{line}\n')
