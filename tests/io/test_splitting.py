"""Splitting a file's rows in two, in each format. Texts that start with `m` go to the second file."""

import bz2
import gzip
import io
import json
import lzma
from datetime import datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tda.io.readers.compression import zstd
from tests.support.datasets.sample_files import build_parquet, build_warc_record

BOM = b"\xef\xbb\xbf"


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        (
            "a.jsonl",
            [
                ("both", BOM),
                ("second", b' {"text":"m\\u00e9",  "n": 1.50, "n": NaN}\r\n'),
                ("first", b'\n{"text": "m\xff"}\n[1]\n{"text": \n{"text": "h"},\r'),
                ("second", '{"text": "m\u2028"}'.encode()),
            ],
        ),
        (
            "a.csv",
            [
                ("both", BOM + b"A title\r\n\r\nid;text\r\n"),
                ("first", b'007;"h; ""x"""\r\n;\r\n'),
                ("second", b'=1+1;"m\r\n\r\nmore"\r\n'),
                ("first", b"3;m;too many\r\n"),
                ("both", b"text;id\r\n"),
                ("second", b"m;5\r\n"),
                ("first", b"h;6"),
            ],
        ),
        ("a.tsv", [("both", b"id\ttext\n"), ("first", b'1\t"h\n'), ("second", b"2\tm\n"), ("first", b"3\th\n")]),
        ("a.txt", [("first", b"h \n \n"), ("second", b"m 1\r\n"), ("first", b"h\n"), ("second", b"m 2")]),
    ],
)
def test_split_preserves_line_bytes_and_copies_headers_to_both(split_content, name, parts):
    outputs = [
        b"".join(data for destination, data in parts if destination in (target, "both"))
        for target in ("first", "second")
    ]
    assert split_content(name, b"".join(data for _, data in parts), lines=True) == outputs


@pytest.mark.parametrize(
    ("name", "codec"), [("a.jsonl.gz.1", gzip), ("part-0", zstd), ("a.jl.bz2", bz2), ("a.jl.gz", lzma)]
)
def test_split_uses_compression_detected_from_content(split_content, name, codec):
    outputs = [b'{"text": "h"}\n', b'{"text": "m"}\n']
    assert list(map(codec.decompress, split_content(name, codec.compress(b"".join(outputs))))) == outputs


def test_split_copies_oversized_line(split_content, monkeypatch):
    monkeypatch.setattr("tda.io.readers.source.MAX_ROW_BYTES", 40)
    monkeypatch.setattr("tda.io.readers.source._CHUNK_CHARACTERS", 16)
    large = b'{"text": "' + b"m" * 200 + b'"}\n'
    assert split_content("a.jsonl", b'{"text": "m"}\n' + large + b'{"text": "m2"}\n' + large) == [
        large * 2,
        b'{"text": "m"}\n{"text": "m2"}\n',
    ]


def test_split_preserves_raw_json_values(split_content):
    human, machine = b'{\n "text": "h",\n "n": 1e400\n}', b'{"text":"m"}'
    assert split_content("a.json", b"[%s, %s, 7]" % (human, machine)) == [
        b"[\n%s,\n7\n]\n" % human,
        b"[\n%s\n]\n" % machine,
    ]
    assert split_content("b.json", human + machine) == [human + b"\n", machine + b"\n"]
    assert split_content("c.json", b"[ ]")[0] == b"[]\n"
    joined = b'{"text":"h1"}\n{"text":"m"},{"text":"h2"}\n'
    assert split_content("d.jsonl", joined) == [b'{"text":"h1"}\n{"text":"h2"}\n', machine + b"\n"]


def test_split_copies_entire_document(split_content):
    assert split_content("a.md", BOM + b"m\r\n\nh") == [b"", BOM + b"m\r\n\nh"]


def test_split_converts_wet_pages_to_json_lines_with_headers(split_content):
    data = build_warc_record("conversion", b"h\xff", 1) + build_warc_record("conversion", "m é", 2)
    kept, removed = map(json.loads, split_content("a.wet", data))
    assert kept["text"] == "h\ufffd"
    assert (removed["text"], removed["url"], removed["WARC-Type"]) == ("m é", "page-2", "conversion")


def test_parquet_split_preserves_schema_metadata_and_compression(split_content):
    columns = {
        "text": pa.array(["h", "m", None, "m2", "h2"], pa.large_string()),
        "view": pa.array(list("abcde"), pa.string_view()),
        "kind": pa.array(list("xyxyz")).dictionary_encode(),
        "meta": [{"tags": [str(index)] * index, "big": 2**62 + index} for index in range(5)],
        "price": pa.array([Decimal("1.50")] * 5),
        "time": pa.array(range(5), pa.timestamp("ns", "UTC")),
    }
    data = build_parquet(pa.table(columns, metadata={"owner": "us"}), compression="gzip", row_group_size=3)
    original = pq.ParquetFile(io.BytesIO(data))
    for output, rows in zip(split_content("a.parquet", data), ([0, 2, 4], [1, 3]), strict=True):
        file = pq.ParquetFile(io.BytesIO(output))
        assert file.schema.equals(original.schema)
        assert file.schema_arrow.equals(original.schema_arrow, check_metadata=True)
        assert file.read().equals(pa.concat_tables(original.read().slice(row, 1) for row in rows))
        assert file.metadata.row_group(0).column(0).compression == "GZIP"


@pytest.mark.parametrize(("time", "unit"), [(datetime(9999, 12, 31), "us"), (pd.Timestamp(1234567891), "ns")])
def test_parquet_split_preserves_int96_range_and_precision(split_content, time, unit):
    table = pa.table({"text": ["h", "m"], "time": pa.array([time] * 2, pa.timestamp(unit))})
    removed = split_content(
        "a.parquet", build_parquet(table, use_deprecated_int96_timestamps=True, store_schema=False)
    )[1]
    assert pq.read_table(io.BytesIO(removed), coerce_int96_timestamp_unit=unit).equals(table.slice(1))


def test_parquet_split_preserves_pandas_range_index(split_content):
    frame = pd.DataFrame({"text": ["h", "m", "h", "h"]}, pd.RangeIndex(10, 14, name="id"))
    kept = pd.read_parquet(io.BytesIO(split_content("a.parquet", frame.to_parquet())[0]))
    assert (kept.index.name, list(kept.index)) == ("id", [10, 12, 13])
