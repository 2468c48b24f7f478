"""Arrow IPC files, and the metadata of the Hugging Face `datasets` library."""

import json

import pandas as pd
import pyarrow as pa
import pytest

from tda.io.listing.inputs import list_inputs
from tda.io.rows import ReadSettings, RowReader, SourceError
from tests.support.datasets.sample_files import build_arrow, build_parquet, collect_bytes

CLASS_LABEL = {"names": ["ai", "human"], "_type": "ClassLabel"}
FEATURES = {"label": CLASS_LABEL, "meta": {"tags": {"feature": CLASS_LABEL, "_type": "List"}}, "n": {"_type": "Value"}}
LABELLED_TABLE = pa.table(
    {"text": list("abc"), "label": [0, 1, -1], "meta": [{"tags": [1, 0]}, None, None], "n": [0, 1, 2]},
    metadata={"huggingface": json.dumps({"info": {"features": FEATURES}})},
)


@pytest.mark.parametrize(("name", "build"), [("a.parquet", build_parquet), ("a.arrow", build_arrow)])
def test_class_labels_are_decoded_to_names(read_rows, name, build):
    rows = read_rows(name, build(LABELLED_TABLE), labelled=True)
    assert [row.values[0] for row in rows] == ["ai", "human", None]
    assert read_rows(name, build(LABELLED_TABLE), keep=("label", "meta.tags", "n"))[0].values == (
        "ai",
        '["human","ai"]',
        "0",
    )


def test_reader_version_1_keeps_class_indices(read_rows):
    assert read_rows("a.parquet", build_parquet(LABELLED_TABLE), keep=("label",), reader_version=1)[0].values == ("0",)


def test_corrupt_huggingface_metadata_raises(read_rows):
    with pytest.raises(SourceError, match="Hugging Face metadata"):
        read_rows("a.arrow", build_arrow(LABELLED_TABLE.replace_schema_metadata({"huggingface": '{"info": '})))


def save_dataset_dict(storage_root):
    storage_root.put_file("ds/dataset_dict.json", json.dumps({"splits": ["train", "test"]}))
    for split_name in ("train", "test"):
        name = "data-00000-of-00001.arrow"
        storage_root.put_file(f"ds/{split_name}/{name}", build_arrow(LABELLED_TABLE[:1]))
        storage_root.put_file(
            f"ds/{split_name}/state.json", json.dumps({"_data_files": [{"filename": name}], "_split": None})
        )
        storage_root.put_file(f"ds/{split_name}/dataset_info.json", "{}")


def test_saved_dataset_yields_current_rows_with_splits(storage_root):
    save_dataset_dict(storage_root)
    for stale_name in ("data-00000-of-00002.arrow", f"cache-{'0' * 16}.arrow"):
        storage_root.put_file(f"ds/train/{stale_name}", build_arrow(LABELLED_TABLE))
    listing = list_inputs([storage_root.get_uri("ds")], endpoint=storage_root.endpoint)
    settings = ReadSettings(keep=("label", "split"))
    rows = [row for file in listing.files for row in RowReader(file, settings, storage_root.endpoint)]
    assert [row.values for row in rows] == [("ai", "test"), ("ai", "train")]
    assert listing.is_superseded(storage_root.get_uri("ds/train/data-00001-of-00002.arrow"))


def test_listing_reports_missing_dataset_file(local_root):
    save_dataset_dict(local_root)
    local_root.storage.delete_files([missing_uri := local_root.get_uri("ds/test/data-00000-of-00001.arrow")])
    assert list(list_inputs([local_root.get_uri("ds")]).failures) == [missing_uri]


def test_listing_includes_unrelated_state_file(local_root):
    file = local_root.put_file("state.json", '{"text": "a"}')
    assert list_inputs([local_root.uri]).files == [file]


def test_feather_preserves_range_index_and_categories(read_rows, split_content):
    frame = pd.DataFrame({"text": list("hmh"), "kind": pd.Categorical(list("xyx"))}, pd.RangeIndex(5, 8, name="id"))
    content = collect_bytes(lambda stream: frame.to_feather(stream, chunksize=2))
    assert [row.id for row in read_rows("a.feather", content)] == ["5", "6", "7"]
    kept = pd.read_feather(pa.BufferReader(split_content("a.feather", content)[0]))
    assert (list(kept.index), list(kept["kind"])) == ([5, 7], ["x", "x"])


def test_split_stream_preserves_schema_and_metadata(split_content):
    kept = pa.ipc.open_stream(split_content("a.arrow", build_arrow(LABELLED_TABLE))[0]).read_all()
    assert kept.equals(LABELLED_TABLE, check_metadata=True)


def test_shared_buffers_do_not_count_towards_the_row_limit(read_rows, monkeypatch):
    monkeypatch.setattr("tda.io.readers.columnar.arrow_records.MAX_ROW_BYTES", 1000)
    texts = [f"{index} " * 50 for index in range(100)]
    for column in (pa.array(texts, pa.string_view()), pa.array(texts).dictionary_encode()):
        assert [row.text for row in read_rows("a.arrow", build_arrow(pa.table({"text": column})))] == texts


@pytest.mark.parametrize("create_writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_batch_over_size_limit_raises(read_rows, monkeypatch, create_writer):
    monkeypatch.setattr("tda.io.readers.columnar.arrow._MAX_BATCH_BYTES", 1 << 20)
    with pytest.raises(SourceError, match="record batch of 2 MB"):
        read_rows("a.arrow", build_arrow(pa.table({"text": ["x" * 2**21]}), create_writer))


def test_corrupt_offsets_and_concatenated_streams_raise(read_rows):
    content = build_arrow(pa.table({"text": ["abc", "defg"]}))
    for corrupt in (content.replace(b"\3\0\0\0\7\0\0\0", b"\3\0\0\x70\7\0\0\0"), content * 2):
        with pytest.raises(SourceError, match="not a valid Arrow file"):
            read_rows("a.arrow", corrupt)
