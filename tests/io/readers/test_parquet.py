import datetime
import decimal
import io
import subprocess
import sys
import uuid

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tda.io.readers.columnar import parquet_pages
from tda.io.rows import MissingColumn, SourceError
from tests.support.datasets.sample_files import build_parquet


@pytest.mark.parametrize(
    "data_type", [pa.string(), pa.large_string(), pa.binary(), pa.dictionary(pa.int32(), pa.string())]
)
def test_text_column_accepts_every_string_type(read_rows, data_type):
    rows = read_rows(
        "a.parquet", build_parquet({"Text": pa.array(["é", None, " "]).cast(data_type), "id": [2**63 - 1, None, 3]})
    )
    assert [(row.id, row.text, row.status) for row in rows] == [
        ("9223372036854775807", "é", "ok"),
        (None, None, "empty"),
        ("3", None, "empty"),
    ]


def test_row_indices_continue_across_groups_and_batches(storage_root):
    texts = [f"text {index}" for index in range(3000)]
    reader = storage_root.create_reader("part-0", build_parquet({"text": texts}, row_group_size=1100))
    results = [(row.row_index, row.text, reader.fraction_read) for row in reader]
    assert [entry[:2] for entry in results] == list(enumerate(texts))
    assert 0.4 < results[1500][2] < 0.7


def test_values_of_every_type_convert_to_text(read_rows):
    cases = {
        "flag": (pa.array([True, None]), "true"),
        "label": (pa.array([1.0, float("nan")]), "1.0"),
        "price": (pa.array([decimal.Decimal("1.50"), None]), "1.50"),
        "day": (pa.array([datetime.date(2024, 1, 2), None]), "2024-01-02"),
        "at": (pa.array([1, None], pa.timestamp("ns")), "1970-01-01 00:00:00.000000001"),
        "key": (pa.array([uuid.UUID(int=1).bytes, None], pa.uuid()), str(uuid.UUID(int=1))),
        "hash": (pa.array([b"\xff\x00", None], pa.binary(2)), "ff00"),
        "raw": (pa.array([b"a\xff", None]), "a\\xff"),
        "nothing": (pa.nulls(2), None),
        "tags": (pa.array([[[1, None], []], None]), "[[1,null],[]]"),
        "pairs": (pa.array([[(1, "a")], None], pa.map_(pa.int8(), pa.string())), '{"1":"a"}'),
        "meta": (pa.array([{"on": datetime.date(2024, 1, 2), "n": 2}, None]), '{"on":"2024-01-02","n":2}'),
    }
    columns = {"text": ["a", "b"]} | {name: array for name, (array, _) in cases.items()}
    first, second = read_rows("a.parquet", build_parquet(columns), keep=(*cases, "absent"))
    assert first.values == (*(text for _, text in cases.values()), None)
    assert first.status == "ok"
    assert set(second.values) == {None}


def test_nested_keys_select_struct_and_list_values(read_rows):
    columns = {"meta": [{"body": "a", "url": "u", "n": 1}, None], "turns": [[{"say": "hi"}], []], "a.b": [1, 2]}
    rows = read_rows("a.parquet", build_parquet(columns), text_key="meta.body", keep=("meta.url", "turns.0.say", "a.b"))
    assert [(row.text, row.values) for row in rows] == [("a", ("u", "hi", "1")), (None, (None, None, "2"))]


def test_undecodable_text_invalidates_only_its_row(read_rows):
    text = pa.array([b"a", b"caf\xe9", b"c"]).view(pa.string())
    rows = read_rows("a.parquet", build_parquet({"text": text, "id": [1, 2, 3]}))
    assert [(row.id, row.reason) for row in rows] == [("1", None), ("2", "the row is not UTF-8"), ("3", None)]
    assert read_rows("a.parquet", build_parquet({"text": [1]}))[0].reason == "the text is not a string"


def test_missing_text_column_error_lists_columns(read_rows):
    with pytest.raises(MissingColumn, match=r"it has: url, meta\.body"):
        read_rows("a.parquet", build_parquet({"url": ["u"], "meta": [{"body": "a"}]}))


@pytest.mark.parametrize(
    "corrupt", [lambda data: data[:-20], lambda data: data[:3], lambda data: bytes(40) + data[40:]]
)
def test_corrupt_file_error_includes_file_name(read_rows, corrupt):
    with pytest.raises(SourceError, match=r"a\.parquet is not a valid Parquet file"):
        read_rows("a.parquet", corrupt(build_parquet({"text": ["a", "b"]})))


def test_pandas_range_index_supplies_ids(read_rows):
    frame = pd.DataFrame({"text": list("abc")}, index=pd.RangeIndex(10, 16, 2, name="id"))
    assert [row.id for row in read_rows("a.parquet", frame.to_parquet(row_group_size=2))] == ["10", "12", "14"]


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(parquet_pages, "_SMALL_COLUMN_BYTES", 1000)
    monkeypatch.setattr(parquet_pages, "_MAX_PAGE_BYTES", 1 << 20)


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("dictionary", [True, False])
def test_oversized_page_raises_only_in_required_column(storage_root, version, dictionary):
    texts = [f"{index} é" * 200 for index in range(2000)]
    columns = {"text": [*texts, "x" * 2**21], "id": range(2001), "image": [bytes(2**21), *[b""] * 2000]}
    options = {"data_page_size": 9000, "dictionary_pagesize_limit": 9000, "write_batch_size": 50}
    data = build_parquet(columns, row_group_size=2000, data_page_version=version, use_dictionary=dictionary, **options)
    results = []
    with pytest.raises(SourceError, match='rows 2000 to 2000: a page of the column "text" takes 2 MB'):
        results.extend(row.text for row in storage_root.create_reader("a.parquet", data))
    assert results == texts


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("filler", [b"\0", b"\x1d", b"\x18", b"\xff"])
def test_corrupt_page_header_raises(read_rows, filler):
    data = build_parquet({"text": [str(index) for index in range(1000)]})
    with pytest.raises(SourceError, match="not a valid Parquet file"):
        read_rows("a.parquet", data[:4] + filler * 40 + data[44:])


PEAK_MEMORY_SCRIPT = """
import sys, pyarrow
from tda.io.rows import ReadSettings, RowReader, SourceError
from tda.io.storage.local import LocalStorage
try:
    print(sum(1 for _ in RowReader(LocalStorage().stat(sys.argv[1]), ReadSettings())))
except SourceError:
    print("refused")
print(pyarrow.default_memory_pool().max_memory())
"""


@pytest.mark.extended
@pytest.mark.parametrize(
    ("megabytes", "repeats", "result", "max_megabytes"), [(257, 1, "refused", 1), (20, 60, "60", 800)]
)
def test_highly_compressed_file_has_bounded_memory(local_root, megabytes, repeats, result, max_megabytes):
    texts = pa.DictionaryArray.from_arrays([0] * repeats, ["x" * (megabytes << 20)])
    data = build_parquet({"text": texts}, store_schema=False, write_statistics=False, compression="zstd")
    process = subprocess.run(
        [sys.executable, "-c", PEAK_MEMORY_SCRIPT, local_root.put_file("a.parquet", data).uri],
        capture_output=True,
        text=True,
    )
    outcome, peak = process.stdout.split()
    assert outcome == result
    assert int(peak) < max_megabytes << 20


def test_page_skipped_by_pyarrow_raises(read_rows):
    sink = io.BytesIO()
    pq.write_table(pa.table({"text": list("abcd")}), sink, row_group_size=2, use_dictionary=False)
    content = bytearray(sink.getvalue())
    page = pq.read_metadata(sink).row_group(0).column(0).data_page_offset
    content[page + 1] = 2  # the page's type becomes INDEX_PAGE
    with pytest.raises(SourceError, match=r"row group \d has 0 readable rows, but its footer declares 2"):
        read_rows("a.parquet", bytes(content))


@pytest.mark.parametrize("metadata", ['{"index_col', '{"index_columns": [{"name": "id"}]}'])
def test_corrupt_pandas_metadata_raises(read_rows, metadata):
    sink = io.BytesIO()
    pq.write_table(pa.table({"text": ["a"]}, metadata={"pandas": metadata}), sink)
    with pytest.raises(SourceError, match="the pandas metadata"):
        read_rows("a.parquet", sink.getvalue())


FLIP_FOOTER_BITS_SCRIPT = """
import io, sys
from pathlib import Path
from tda.io.rows import ReadSettings, RowReader, SourceError
from tda.io.splitting import split_file
from tda.io.storage.local import LocalStorage
path = Path(sys.argv[1])
data, error_count = path.read_bytes(), 0
for offset in range(len(data) - 8 - int.from_bytes(data[-8:-4], "little"), len(data) - 8):
    for bit in (1, 2):
        path.write_bytes(data[:offset] + bytes([data[offset] ^ bit]) + data[offset + 1 :])
        file = LocalStorage().stat(str(path))
        try:
            list(RowReader(file, ReadSettings()))
            split_file(file, ReadSettings(), None, lambda rows: (False for _ in rows), [io.BytesIO(), io.BytesIO()])
        except SourceError as error:
            assert str(path) in str(error), error
            error_count += 1
print(error_count)
"""


def test_flipped_footer_bit_does_not_abort_process(local_root):
    file = local_root.put_file(
        "a.parquet", build_parquet({"text": ["a", "b"], "note": ["c", None]}, store_schema=False)
    )
    script = "import tda.io.storage.local; tda.io.storage.local._CLOCK_TICK_SECONDS = 0" + FLIP_FOOTER_BITS_SCRIPT
    assert int(subprocess.check_output([sys.executable, "-c", script, file.uri])) > 50


@pytest.mark.parametrize("name", ["df.parquet.gzip", "df.parquet.snappy", "df.parquet.zstd"])
def test_file_name_can_include_page_codec(read_rows, name):
    assert [row.text for row in read_rows(name, build_parquet({"text": ["a"]}, compression="gzip"))] == ["a"]
