import bz2
import gzip
import io
import json
import lzma
import random
import tracemalloc
from compression import zstd
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tda.errors import UsageError
from tda.io.listing.inputs import list_inputs
from tda.io.readers.records import MAX_ROW_BYTES
from tda.io.rows import ReadSettings, RowReader, SourceError, check_inputs
from tda.io.storage import SourceChanged
from tests.support.datasets.sample_files import build_parquet, build_warc_record

COMPRESSORS = {"gz": gzip.compress, "zst": zstd.compress, "bz2": bz2.compress, "xz": lzma.compress}
TEXTS = [f"{index} {random.Random(index).randbytes(300).hex()}" for index in range(600)]


def encode_parquet(texts):
    return build_parquet({"text": texts}, compression="zstd")


WRITERS = {
    "jsonl": lambda texts: "".join(f'{{"text": "{text}"}}\n' for text in texts).encode(),
    "json": lambda texts: json.dumps([{"text": text} for text in texts]).encode(),
    "csv": lambda texts: ("id,text\n" + "".join(f"1,{text}\n" for text in texts)).encode(),
    "txt": lambda texts: "".join(f"{text}\n" for text in texts).encode(),
    "wet": lambda texts: (
        build_warc_record("warcinfo", "about") + b"".join(build_warc_record("conversion", text) for text in texts)
    ),
}


def read_until_error(reader, message):
    texts = []
    with pytest.raises(SourceError, match=message):
        texts.extend(row.text for row in reader)
    return texts


def measure_peak_bytes(reader):
    tracemalloc.start()
    try:
        with suppress(SourceError):
            for _ in reader:
                pass
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("codec", COMPRESSORS)
def test_every_compressed_frame_is_read(storage_root, codec):
    data, compress = WRITERS["jsonl"](TEXTS), COMPRESSORS[codec]
    frames = compress(data[:1000]) + compress(b"") + compress(data[1000:]) + bytes(8)
    assert [row.text for row in storage_root.create_reader(f"a.json.{codec}", frames)] == TEXTS


def test_zstd_supports_skippable_frame_and_long_window(read_rows):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    frame = compressor.compress(WRITERS["jsonl"](["a"])) + compressor.flush()
    assert [row.text for row in read_rows("a.jsonl.zst", b"\x50\x2a\x4d\x18\x01\0\0\0!" + frame)] == ["a"]


@pytest.mark.parametrize("extension", WRITERS)
@pytest.mark.parametrize("codec", ["gz", "zst"])
def test_truncated_compressed_file_raises_after_complete_rows(local_root, extension, codec):
    data = COMPRESSORS[codec](WRITERS[extension](TEXTS))
    texts = read_until_error(
        local_root.create_reader(f"a.{extension}.{codec}", data[:-20_000], lines=True), "is truncated"
    )
    assert len(texts) > 300
    assert texts == TEXTS[: len(texts)]


@pytest.mark.parametrize("extension", WRITERS)
def test_gzip_truncated_at_any_offset_raises(local_root, extension):
    data = gzip.compress(WRITERS[extension](["one", "two"]))
    for size in [1, 2, *range(10, len(data), 9), len(data) - 1]:
        texts = read_until_error(
            local_root.create_reader(f"a.{extension}.gz", data[:size], lines=True), rf"a\.{extension}\.gz is"
        )
        assert texts == ["one", "two"][: len(texts)]


@pytest.mark.parametrize("codec", COMPRESSORS)
def test_corrupt_later_frame_raises(local_root, codec):
    frame = COMPRESSORS[codec](WRITERS["jsonl"](["a"]))
    assert read_until_error(local_root.create_reader(f"a.jsonl.{codec}", frame + b"??" + frame[2:]), "is corrupt") == [
        "a"
    ]


def test_compression_is_detected_without_extension(read_rows):
    assert [row.text for row in read_rows("part-0", gzip.compress(WRITERS["jsonl"](["a"])))] == ["a"]


@pytest.mark.parametrize(
    ("name", "message"), [("a.xls", "Save it as XLSX"), ("a.7z", "Unpack it"), ("a", "cannot detect the format")]
)
def test_unsupported_format_error_includes_fix(read_rows, name, message):
    with pytest.raises(SourceError, match=message):
        read_rows(name, "some words")


def test_text_file_is_one_document_or_one_per_line(read_rows):
    content = "\ufeffone\u2028same\r\n\r\n two \nthree"
    assert [row.text for row in read_rows("a.txt", content, text_key="body")] == [content[1:]]
    assert [row.text for row in read_rows("a.txt", content, lines=True)] == ["one\u2028same", " two ", "three"]
    assert [row.status for row in read_rows("a.txt", "")] == ["empty"]


def test_wet_yields_one_row_per_page(read_rows):
    pages = ["é\r\n\r\nWARC/1.0\r\n", "", b"\xff"]
    records = [
        build_warc_record("warcinfo", "about"),
        *(build_warc_record("conversion", text, n) for n, text in enumerate(pages)),
    ]
    rows = read_rows("a.warc.wet.gz", b"".join(map(gzip.compress, records)), keep=("url", "WARC-Type"))
    assert [(row.id, row.text, row.status, row.values) for row in rows] == [
        ("<urn:0>", pages[0], "ok", ("page-0", "conversion")),
        ("<urn:1>", None, "empty", ("page-1", "conversion")),
        ("<urn:2>", None, "invalid", ("page-2", "conversion")),
    ]


def test_wet_truncated_inside_record_raises(local_root):
    record = build_warc_record("conversion", "a page")
    for size in range(1, len(record) - 4, 3):
        assert read_until_error(local_root.create_reader("a.wet", record + record[:size]), "truncated") == ["a page"]


def test_wet_record_over_declared_length_raises(local_root):
    record = build_warc_record("conversion", "a page")
    assert read_until_error(
        local_root.create_reader("a.wet", record + record.replace(b"h: 6", b"h: 3")), "corrupt"
    ) == ["a page"]


@pytest.mark.parametrize("extension", [*WRITERS, "parquet"])
def test_row_of_5_mb_is_read(read_rows, extension):
    texts = ["a", "wörd " * 1_000_000, "b"]
    assert [
        row.text for row in read_rows(f"a.{extension}", WRITERS.get(extension, encode_parquet)(texts), lines=True)
    ] == texts


@pytest.mark.extended
@pytest.mark.parametrize("extension", WRITERS)
def test_oversized_row_is_rejected_with_bounded_memory(local_root, extension):
    size = 5 * MAX_ROW_BYTES
    start, end = WRITERS[extension](["a", "@" * 11, "b"]).replace(b"Length: 11", b"Length: %d" % size).split(b"@" * 11)
    data = zstd.compress(start) + zstd.compress(b"x" * 2**20) * (size >> 20) + zstd.compress(end)
    reader = local_root.create_reader(f"a.{extension}.zst", data, lines=True)
    if extension in ("json", "csv"):
        assert read_until_error(reader, "larger than 64 MB") == ["a"]
    else:
        assert [row.text or row.reason for row in reader] == ["a", "the row is larger than 64 MB", "b"]
    assert measure_peak_bytes(reader) < 3 * MAX_ROW_BYTES


def test_oversized_document_or_parquet_row_is_invalid(read_rows):
    text = "x" * (MAX_ROW_BYTES + 1)
    assert "pass --lines" in read_rows("a.txt.zst", zstd.compress(text.encode()))[0].reason
    assert [row.status for row in read_rows("a.parquet", encode_parquet(["a", text, "b"]))] == ["ok", "invalid", "ok"]


@pytest.mark.parametrize("extension", WRITERS)
def test_memory_is_independent_of_file_size(local_root, extension):
    texts = ["word " * 2000] * 500
    small, large = (
        local_root.create_reader(f"{n}.{extension}.zst", zstd.compress(WRITERS[extension](texts * n)), lines=True)
        for n in (1, 4)
    )
    assert measure_peak_bytes(large) < 1.2 * measure_peak_bytes(small) + 200_000


def test_fraction_read_tracks_compressed_bytes(local_root):
    reader = local_root.create_reader("a.jsonl.gz", gzip.compress(WRITERS["jsonl"](TEXTS * 4), 1))
    fractions = [reader.fraction_read for _ in reader]
    assert fractions == sorted(fractions)
    assert 0.45 < fractions[1200] < 0.65
    assert reader.fraction_read == 1


@pytest.mark.parametrize("extension", WRITERS)
def test_overwrite_during_read_raises_source_changed(storage_root, extension):
    rows = iter(storage_root.create_reader(f"a.{extension}", WRITERS[extension](TEXTS * 10), lines=True))
    next(rows)
    storage_root.put_file(f"a.{extension}", WRITERS[extension](TEXTS[::-1] * 10))
    with pytest.raises(SourceChanged):
        list(rows)


def test_incomplete_line_is_valid_after_append(local_root):
    file = local_root.put_file("a.jsonl", '{"text": "a"}\n{"text": "b')
    assert [row.text for row in RowReader(file, ReadSettings())] == ["a", None]
    with Path(file.uri).open("a") as writer:
        writer.write('c"}\n')
    assert [row.text for row in RowReader(local_root.storage.stat(file.uri), ReadSettings())] == ["a", "bc"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, r'no column "text" in .*a\.jsonl or 2 more of the files; it has: body, url, page\. Pass --text-key'),
        ({"text_key": "body", "id_key": "key"}, r'no column "key".*url, page\. Pass --id-key'),
        ({"text_key": "body", "keep": ("url", "lang")}, 'no column "lang".*--keep'),
        ({"text_key": "body", "labelled": True, "label_key": "y"}, 'no column "y".*--label-key'),
        ({"text_key": "body", "keep": ("page",), "label_key": "not read"}, None),
    ],
)
def test_check_inputs_validates_keys(local_root, settings, message):
    sink = io.BytesIO()
    pq.write_table(pa.table({"body": ["a"], "page": [1]}), sink)
    contents = {"a.jsonl": '{"body": "a", "url": 1}', "b.csv": "body\na\n", "c.parquet": sink.getvalue(), "d.json": ""}
    files = [local_root.put_file(name, content) for name, content in contents.items()]
    if message is None:
        assert check_inputs(files, ReadSettings(**settings)) is None
    else:
        with pytest.raises(UsageError, match=message):
            check_inputs(files, ReadSettings(**settings))


def test_check_inputs_accepts_unrelated_files_and_late_keys(local_root):
    files_without_key = [local_root.put_file(f"a{index}.json", '{"info": 1}') for index in range(40)]
    corrupt_file = local_root.put_file("b.jsonl.gz", b"\x1f\x8b")
    valid_file = local_root.put_file("c.jsonl", '{"other": 1}\n' * 2000 + '{"text": "a"}')
    for files in (
        [],
        [corrupt_file],
        [files_without_key[0], corrupt_file, valid_file],
        [*files_without_key, valid_file],
    ):
        assert check_inputs(files, ReadSettings()) is None
    with pytest.raises(UsageError, match="it has: info"):
        check_inputs([*files_without_key, corrupt_file], ReadSettings())


@pytest.mark.parametrize("listed_texts", [[], ["old"]])
@pytest.mark.parametrize("extension", [*WRITERS, "parquet"])
def test_file_rewritten_longer_after_listing_is_read_completely(local_root, extension, listed_texts):
    write = WRITERS.get(extension, encode_parquet)
    reader = local_root.create_reader(f"a.{extension}", write(listed_texts) if listed_texts else b"", lines=True)
    Path(local_root.get_uri(f"a.{extension}")).write_bytes(write(TEXTS))
    assert [(row.text, reader.fraction_read <= 1) for row in reader] == [(text, True) for text in TEXTS]


def test_ids_and_labels_are_identical_across_formats(read_rows):
    frame = pd.DataFrame({"id": [1, 10**10, None], "text": list("abc"), "label": [True, False, True]})
    frame["group"] = [7, None, 8]
    contents = {
        "a.csv": frame.to_csv(),
        "a.jsonl": frame.to_json(orient="records", lines=True),
        "a.parquet": frame.to_parquet(),
    }
    expected = [("1.0", "true", "7"), ("10000000000.0", "false", None), (None, "true", "8")]
    for name, content in contents.items():
        assert [(row.id, *row.values[:2]) for row in read_rows(name, content, labelled=True)] == expected, name


def test_partition_directories_supply_columns(local_root):
    table = pa.table({"text": list("abc"), "label": ["human", "human", None], "site": ["a/b c", "d", "d"]})
    pq.write_to_dataset(table, local_root.uri, partition_cols=["label", "site"])
    local_root.put_file("label=machine/text=x/a.jsonl", '{"text": "d", "Label": "own"}\n{"text": "e"}')
    files, settings = list_inputs([local_root.uri]).files, ReadSettings(labelled=True, keep=("site",))
    check_inputs(files, settings)
    actual = {row.text: (row.values[0], row.values[-1]) for file in files for row in RowReader(file, settings)}
    expected = [("human", "a/b c"), ("human", "d"), (None, "d"), ("own", None), ("machine", None)]
    assert actual == dict(zip("abcde", expected, strict=True))


@pytest.mark.parametrize(("key", "labels"), [("is_human", ["human", "machine"]), ("is_machine", ["true", "0"])])
def test_is_human_column_maps_true_to_human(local_root, key, labels):
    rows = local_root.create_reader("a.csv", f"text,{key}\na,True\nb,0\n", label_key=key, labelled=True)
    assert [row.values[0] for row in rows] == labels


def test_empty_key_reads_no_column(local_root):
    settings = {"split_key": "", "labelled": True}
    [row] = local_root.create_reader("a.csv", ",text,split\n0,a,test\n", **settings)
    assert row.values == (None,) * 5
    assert list(ReadSettings(**settings).get_required_keys()) == ["text"]
