import os
import uuid
from pathlib import Path

import pytest

from tda.io.listing.inputs import list_inputs
from tda.io.rows import ReadSettings, RowReader

TREE = ["a.jsonl", "b.csv", "new/c.jsonl", "new/deep/d.jsonl.gz", "old/e.jsonl"]


def list_paths(storage_root, *inputs, **options):
    return list_inputs([storage_root.get_uri(pattern) for pattern in inputs], endpoint=storage_root.endpoint, **options)


def get_names(storage_root, listing):
    return [file.uri.removeprefix(storage_root.get_uri("")) for file in listing.files]


def create_files(storage_root, names):
    for name in names:
        storage_root.put_file(name)


def test_inputs_and_filters_select_files_consistently(storage_root):
    create_files(storage_root, TREE)
    for inputs, options, expected in [
        ([""], {}, "abcde"),
        (["new", "new/c.jsonl", "new/", "a.jsonl"], {}, "acd"),
        (["*.jsonl"], {}, "a"),
        (["*/*.jsonl"], {}, "ce"),
        (["**/*.jsonl"], {}, "ace"),
        (["**/deep/*"], {}, "d"),
        (["n?w"], {}, "cd"),
        (["new/**"], {}, "cd"),
        (["[ab].*"], {}, "ab"),
        ([""], {"include": ["*.jsonl"]}, "ace"),
        ([""], {"include": ["new"], "exclude": ["*.gz"]}, "c"),
        ([""], {"exclude": ["old/", "new/deep/*"]}, "abc"),
        (["new"], {"exclude": ["new/deep"]}, "c"),
        ([""], {"exclude": [storage_root.get_uri("new/*.jsonl")]}, "abde"),
        (["new"], {"exclude": ["new", storage_root.uri.split("/")[-1] + "/**"]}, "cd"),
        (["a.jsonl", "b.csv"], {"exclude": ["*.csv"]}, "a"),
    ]:
        listing = list_paths(storage_root, *inputs, **options)
        expected_names = [name for name in TREE if name.rpartition("/")[2][0] in expected]
        assert get_names(storage_root, listing) == expected_names, (inputs, options)
        assert [name for name in TREE if listing.is_selected(storage_root.get_uri(name))] == expected_names, (
            inputs,
            options,
        )
        assert not listing.unmatched
        assert not listing.failures


def test_is_selected_accepts_nonexistent_files(local_root):
    listing = list_paths(local_root, "in", "gone.jsonl", exclude=["skip*"])
    assert listing.is_selected(local_root.get_uri("in/2020/a.jsonl"))
    assert listing.is_selected(local_root.get_uri("gone.jsonl"))
    assert not any(
        listing.is_selected(local_root.get_uri(name)) for name in ["input/a.jsonl", "in/skip.jsonl", "in/.a.jsonl"]
    )


def test_skipped_files_are_counted_by_reason(storage_root):
    skipped_names = ["_SUCCESS", "a.jsonl.md5", "SHA256SUMS", ".a.jsonl.crc", ".git/b.json", "_temporary/0/c.jsonl"]
    skipped_names += ["dataset_infos.json", "wet.paths.gz"]
    create_files(
        storage_root,
        ["a.jsonl", *skipped_names, "README.md", "logo.png", "b.jsonl.part", "out/scores/a.parquet", "x.jsonl"],
    )
    listing = list_paths(storage_root, "", output=storage_root.get_uri("out"), exclude=["x.*"])
    assert get_names(storage_root, listing) == ["a.jsonl"]
    assert listing.skip_counts == {
        "marker": 3,
        "checksum": 2,
        "hidden": 3,
        "readme or licence": 1,
        "unknown kind (.png)": 1,
        "unfinished": 1,
        "the run's own output": 1,
        "excluded": 1,
    }


def test_listing_includes_all_possible_data_files(local_root):
    data = ["A.JSONL.GZ", "_a.jsonl", "a.jsonl.1", "a.jsonl-20240101.gz", "a.snappy.parquet", "a.xlsx", "a.zip"]
    data += ["dump.2024-01-01", "part-00000", "readme_texts.jsonl", "x.warc.wet.gz", "y.dat.zst"]
    data += ["part-00000-3f2a.c000", "a.jsonl.aa", "a.csv.part1", "a.pkl"]
    create_files(local_root, data)
    assert get_names(local_root, list_paths(local_root, "")) == sorted(data)


def test_unusual_file_is_listed_when_requested(local_root):
    create_files(local_root, ["a.log", ".b.jsonl", "README.md", "_SUCCESS"])
    assert (
        get_names(local_root, list_paths(local_root, "*.log"))
        == get_names(local_root, list_paths(local_root, "", include=["*.log"]))
        == ["a.log"]
    )
    assert get_names(local_root, list_paths(local_root, ".*")) == [".b.jsonl"]
    by_name = list_paths(local_root, "a.log", ".b.jsonl", "README.md", "_SUCCESS")
    assert (get_names(local_root, by_name), by_name.unmatched) == ([".b.jsonl", "README.md", "a.log"], {})


def test_output_directory_can_contain_input(local_root):
    create_files(
        local_root, ["a.jsonl", "raw/b.jsonl", "scores/a.parquet", "runs/1/summary.json", "state/scores.jsonl"]
    )
    assert get_names(local_root, list_paths(local_root, "", output=local_root.uri)) == ["a.jsonl", "raw/b.jsonl"]
    assert get_names(local_root, list_paths(local_root, "raw", output=local_root.uri)) == ["raw/b.jsonl"]


def test_brackets_in_existing_path_are_literal(storage_root):
    create_files(storage_root, ["a[1].jsonl", "a1.jsonl", "b [old]/c.jsonl"])
    assert get_names(storage_root, list_paths(storage_root, "a[1].jsonl", "b [old]")) == [
        "a[1].jsonl",
        "b [old]/c.jsonl",
    ]


def test_unmatched_input_error_lists_directory_content(storage_root):
    create_files(storage_root, ["a.jsonl", "images/a.png"])
    unmatched = list_paths(storage_root, "a.jsonl", "typo/b.jsonl", "*.csv", "images").unmatched
    assert list(unmatched) == [storage_root.get_uri(name) for name in ("typo/b.jsonl", "*.csv", "images")]
    assert "has: a.jsonl, images/" in unmatched[storage_root.get_uri("typo/b.jsonl")]
    assert "has: a.jsonl, images/" in unmatched[storage_root.get_uri("*.csv")]
    assert "1 unknown kind (.png)" in unmatched[storage_root.get_uri("images")]


def test_relative_inputs_are_resolved(local_root, monkeypatch):
    create_files(local_root, TREE)
    monkeypatch.chdir(local_root.get_uri("new"))
    listing = list_inputs(["*.jsonl", Path("../b.csv"), "../o*"], exclude=["../old/e*"])
    assert get_names(local_root, listing) == ["b.csv", "new/c.jsonl"]


def test_symlinked_files_are_listed_once(local_root, tmp_path):
    create_files(local_root, ["in/day/a.jsonl", "blobs/3f2a", "other/c.jsonl"])
    for link, target in {"latest.jsonl": "day/a.jsonl", "loop": ".", "b.csv": "../blobs/3f2a", "o": "../other"}.items():
        (tmp_path / "in" / link).symlink_to(target)
    assert get_names(local_root, list_paths(local_root, "in", "in/b.csv")) == [
        "in/b.csv",
        "in/day/a.jsonl",
        "other/c.jsonl",
    ]


@pytest.mark.parametrize("directory", ["in", "in [old]"])
def test_unlistable_path_is_reported_unless_skipped(local_root, tmp_path, monkeypatch, directory):
    create_files(
        local_root,
        [f"{directory}/{name}" for name in ("a.jsonl", "locked/b.jsonl", ".cache/locked/c", "skip/locked/d")],
    )
    (tmp_path / directory / "broken.jsonl").symlink_to("nowhere")
    scandir = os.scandir

    def scan_unless_locked(path):
        if path.endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scan_unless_locked)
        listing = list_paths(local_root, directory, exclude=["skip"])
    assert get_names(local_root, listing) == [f"{directory}/a.jsonl"]
    assert sorted(listing.failures) == [
        local_root.get_uri(f"{directory}/broken.jsonl"),
        local_root.get_uri(f"{directory}/locked"),
    ]


@pytest.mark.parametrize("log", [".hoodie", "metadata"])
@pytest.mark.parametrize("pattern", ["", "**/*.parquet"])
def test_hudi_or_iceberg_table_fails_unless_log_is_excluded(local_root, log, pattern):
    create_files(local_root, ["table2/a.parquet", f"table/{log}/v1.metadata.json", "table/day=1/b.parquet"])
    listing = list_paths(local_root, pattern)
    assert get_names(local_root, listing) == ["table2/a.parquet"]
    assert f"--exclude {log}" in listing.failures[local_root.get_uri("table")]
    unfiltered = list_paths(local_root, pattern, exclude=[log])
    assert (get_names(local_root, unfiltered), unfiltered.failures) == (
        ["table/day=1/b.parquet", "table2/a.parquet"],
        {},
    )


@pytest.mark.parametrize("pattern", ["*/*.parquet", "day=1", "day=1/*", "day=1/b.parquet", ""])
@pytest.mark.parametrize(("log", "data"), [(".hoodie", "table"), ("metadata", "table/data")])
def test_table_partition_fails_unless_log_is_excluded(local_root, pattern, log, data):
    create_files(local_root, [f"table/{log}/00001-{uuid.uuid4()}.metadata.json", f"{data}/day=1/b.parquet"])
    listing = list_paths(local_root, f"{data}/{pattern}")
    assert (listing.files, list(listing.failures)) == ([], [local_root.get_uri("table")])
    assert get_names(local_root, list_paths(local_root, f"{data}/{pattern}", exclude=[log])) == [
        f"{data}/day=1/b.parquet"
    ]


def test_metadata_directory_alone_is_not_iceberg_table(local_root):
    create_files(local_root, ["data/a.parquet", "metadata/my.metadata.json"])
    assert get_names(local_root, list_paths(local_root, "data")) == ["data/a.parquet"]


def test_reported_skips_include_uris_and_reasons(local_root):
    create_files(local_root, ["a.jsonl", "essay.odt", "notice.txt", "old.jsonl"])
    os.mkfifo(local_root.get_uri("queue.jsonl"))
    listing = list_paths(local_root, "", exclude=["old*"])
    assert not listing.failures
    assert listing.get_reported_skips() == {
        local_root.get_uri("essay.odt"): "unknown kind (.odt)",
        local_root.get_uri("notice.txt"): "readme or licence",
        local_root.get_uri("queue.jsonl"): "pipe or device",
    }


@pytest.mark.parametrize("pattern", ["", "in", "in/*/*.jsonl", "in/split=train", "in/split=train/a.jsonl"])
@pytest.mark.parametrize("link", ["in/split=train/a.jsonl", "in/split=train"])
def test_symlink_keeps_partition_values(local_root, tmp_path, link, pattern):
    local_root.put_file("raw/a.jsonl", '{"text": "a"}')
    (tmp_path / link).parent.mkdir(parents=True)
    (tmp_path / link).symlink_to(tmp_path / link.replace("in/split=train", "raw"))
    [file] = list_paths(local_root, pattern).files
    assert [row.values for row in RowReader(file, ReadSettings(keep=("split",)))] == [("train",)]


def test_pipe_input_is_reported_as_failure(local_root):
    os.mkfifo(local_root.get_uri("pipe"))
    assert "pipe or a device" in list_paths(local_root, "pipe").failures[local_root.get_uri("pipe")]


def test_non_utf8_name_is_reported_as_failure(local_root):
    try:
        Path(local_root.get_uri("caf\udce9.jsonl")).touch()
    except OSError:
        pytest.skip("this file system allows only UTF-8 names")
    listing = list_paths(local_root, "")
    assert not listing.files
    assert b"Rename" in "".join([*listing.failures, *listing.failures.values()]).encode()


def test_s3_directory_markers_are_not_listed(s3):
    s3.put("in/", b"")
    expected_uri = s3.put("in/a.jsonl", b"{}")
    assert [file.uri for file in list_inputs([f"{s3.uri}/in"], endpoint=s3.endpoint).files] == [expected_uri]


def test_other_outputs_and_detectors_are_skipped(local_root):
    create_files(
        local_root,
        ["old/state/scores.jsonl", "old/scores/a.parquet", "old/runs/1/summary.json", "old/features/mine.csv"],
    )
    create_files(local_root, ["model/detector.json", f"model/weights-{'0' * 16}.safetensors", "scores/mine.parquet"])
    listing = list_inputs([local_root.uri])
    assert [file.uri for file in listing.files] == [
        local_root.get_uri("old/features/mine.csv"),
        local_root.get_uri("scores/mine.parquet"),
    ]
    assert listing.skip_counts["written by tda"] == 4
