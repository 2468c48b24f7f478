"""Reading one large file with many readers."""

import gzip
from io import BytesIO

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tda.io.rows import ReadSettings, RowReader
from tda.pipeline.sharding import ShardBuilder
from tests.support.pipeline_harness import encode_texts, make_texts

TEXTS = make_texts("text", 100)
IRREGULAR_LINES = b'\n\r\n{"text": "a"}{"text": "b"}\r\n{broken\n\xef\xbb\xbf{"text": "c"}\n{"text": "%s"}\n' % (
    b"x" * 900
)


def encode_parquet(texts):
    buffer = BytesIO()
    pq.write_table(pa.table({"text": texts}), buffer, row_group_size=7)
    return buffer.getvalue()


@pytest.fixture(autouse=True)
def part_indices(monkeypatch):
    """Split every file into parts of 300 bytes. Return the indices of the parts that in-process readers have read."""
    monkeypatch.setattr("tda.pipeline.executor.reader_pool._PART_BYTES", 300)
    monkeypatch.setattr("tda.pipeline.executor.resources.ResourcePlan.get_max_readers", lambda *_: 2)
    monkeypatch.setattr("tda.pipeline.file_parts._MAX_PENDING_COUNTS", 3)
    indices = []

    def create_builder(group, *arguments):
        if group.part and group.part.rows is not None:
            indices.append(group.part.index)
        return ShardBuilder(group, *arguments)

    monkeypatch.setattr("tda.pipeline.executor.actors.ShardBuilder", create_builder)
    return indices


@pytest.mark.parametrize(
    ("name", "content", "is_split"),
    [
        ("a.jsonl", encode_texts(TEXTS[:40]) + IRREGULAR_LINES * 2 + encode_texts(TEXTS[40:])[:-5], True),
        ("a.txt", "\ufeffBZh9 line\n\n".encode() * 60, True),
        ("a.parquet", encode_parquet(TEXTS), True),
        ("a.csv", b"text\n" + b'"two\nlines"\n' * 100, False),
        ("a.json", b"[\n" + b'{"text": "a"},\n' * 100 + b'{"text": "b"}]', False),
        ("a.jsonl.gz", gzip.compress(encode_texts(TEXTS), 0), False),
    ],
    ids=["jsonl", "lines", "parquet", "csv", "array", "gzip"],
)
def test_parts_give_the_rows_of_a_sequential_read(harness, part_indices, name, content, is_split):
    harness.write_input(name, content)
    settings = ReadSettings(lines=name.endswith(".txt"))
    assert harness.run(read=settings).complete
    rows = RowReader(harness.storage.stat(f"{harness.input}/{name}"), settings)
    stored = [(row["row"], row["status"], row["length"]) for row in harness.read_table().to_pylist()]
    assert stored == [(row.row_index, row.status, len(row.text or "")) for row in rows]
    assert len(part_indices) > 2 if is_split else not part_indices


def test_stored_ranges_match_across_part_boundaries(harness, part_indices):
    harness.write_input("a.jsonl", TEXTS[:25])
    harness.run()
    assert not part_indices
    harness.write_input("a.jsonl", TEXTS)
    summary = harness.run()
    assert (summary.shards_removed, summary.work.rows_scored, summary.work.rows_copied) == ([], 75, 0)

    harness.delete_input("a.jsonl")
    harness.write_input("b.parquet", encode_parquet(TEXTS))
    harness.pop_load_count(), part_indices.clear()
    assert list(harness.run().moved) == [f"{harness.input}/a.jsonl"]
    assert (harness.pop_load_count(), len(part_indices) > 2) == (0, True)
    harness.assert_stored_rows({"b.parquet": TEXTS})


def test_parts_of_a_renamed_file_keep_its_sample(harness, part_indices):
    harness.write_input("a.jsonl", TEXTS)
    harness.run(sample=0.3)
    expected = harness.read_table()["row"]
    harness.delete_input("a.jsonl")
    harness.write_input("b.parquet", encode_parquet(TEXTS))
    harness.pop_load_count(), part_indices.clear()
    assert harness.run(sample=0.3).moved
    assert (harness.read_table()["row"], harness.pop_load_count(), len(part_indices) > 2) == (expected, 0, True)


def test_file_without_text_column_stores_no_rows(harness):
    harness.write_input("a.jsonl", ["a"])
    harness.write_input("b.jsonl", b'{"body": "text"}\n' * 100)
    assert [failure.source for failure in harness.run().failures] == [f"{harness.input}/b.jsonl"]
    harness.assert_stored_rows({"a.jsonl": ["a"]})


def test_damaged_row_group_fails_file_until_it_is_replaced(harness):
    content = encode_parquet(TEXTS)
    offset = pq.read_metadata(BytesIO(content)).row_group(7).column(0).data_page_offset
    harness.write_input("a.parquet", content[:offset] + b"\xff" * 20 + content[offset + 20 :])
    assert len(harness.run().failures) == 1
    harness.write_input("a.parquet", content)
    assert harness.run().complete
    assert harness.pop_scored_texts() == sorted(TEXTS)
    harness.assert_stored_rows({"a.parquet": TEXTS})


@pytest.mark.ray
def test_part_continues_after_its_reader_is_killed(harness):
    texts = [*TEXTS[:27], "kill the reader once", *TEXTS[27:40]]
    harness.write_input("a.jsonl", texts)
    assert harness.run(resources={"shard_rows": 4, "cpus": 1}).complete
    assert (harness.log_directory / "reader killed").exists()
    assert harness.pop_scored_texts() == sorted(texts)
    harness.assert_stored_rows({"a.jsonl": texts})
