"""Records in a list under a key of a JSON document."""

import json

import pytest

from tda.io.readers.any_format import open_source, read_records
from tda.io.readers.source import ReadOptions
from tda.io.rows import SourceError

RECORDS = [{"id": "a", "text": "human"}, {"id": "b", "text": "machine"}, {"id": "c", "text": "human 2"}]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("records_key", [None, "response.docs"])
def test_single_record_list_is_read_and_split(read_rows, split_content, indent, records_key):
    def wrap_records(records):
        return {"fields": [{"name": "text"}], "response": {"docs": records, "n": 3}, "next": None}

    content = json.dumps(wrap_records(RECORDS), indent=indent)
    assert [row.id for row in read_rows("a.json", content, records_key=records_key)] == list("abc")
    outputs = split_content("a.json", content, records_key=records_key)
    assert list(map(json.loads, outputs)) == [wrap_records(RECORDS[::2]), wrap_records(RECORDS[1:2])]


def test_object_with_text_key_is_one_row(read_rows):
    content = json.dumps({"comments": RECORDS, "text": "post"})
    assert [row.text for row in read_rows("a.json", content)] == ["post"]
    assert len(read_rows("a.json", content, records_key="comments")) == 3


def test_multiple_lists_require_records_key(read_rows):
    content = json.dumps({"train": RECORDS, "test": RECORDS[:1]})
    with pytest.raises(SourceError, match=r"'train', 'test'\. Pass --records-key"):
        read_rows("a.json", content)
    with pytest.raises(SourceError, match=r'no list "dev".*it has: train, test'):
        read_rows("a.json", content, records_key="dev")
    assert [row.id for row in read_rows("a.json", content, records_key="test")] == ["a"]


def test_records_key_reads_every_top_level_object(read_rows):
    content = "".join(json.dumps({"items": records}) + "\n" for records in (RECORDS[:2], [], RECORDS[2:]))
    assert [row.id for row in read_rows("a.jsonl", content, records_key="items")] == list("abc")


def test_records_key_streams_document_over_row_limit(read_rows, monkeypatch):
    monkeypatch.setattr("tda.io.readers.json_cursor.MAX_ROW_BYTES", 1 << 16)
    content = json.dumps({"data": RECORDS * 3000}, indent=1)
    with pytest.raises(SourceError, match="pass --records-key"):
        read_rows("a.json", content)
    assert len(read_rows("a.json", content, records_key="data")) == 9000


def test_records_key_detection_buffers_bounded_whitespace(local_root, monkeypatch):
    monkeypatch.setattr("tda.io.readers.source.MAX_ROW_BYTES", 10_000)
    file = local_root.put_file("a.json", '{"data": [{"text": "a"}]}' + f"{' ' * 99}\n" * 10_000)
    with open_source(file, ReadOptions()) as source:
        assert list(read_records(source)) == [{"text": "a"}]
        assert len(source.head) < 300
