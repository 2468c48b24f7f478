import gzip
import io
import tarfile
import zipfile

import pytest

from tda.io.rows import SourceError
from tests.support.datasets.sample_files import TABLE_BUILDERS, build_pdf, build_tar, build_zip

BUILDERS = {"a.zip": build_zip, "a.tar": build_tar, "a.tgz": lambda members: gzip.compress(build_tar(members))}
RECORDS = [{"id": "1", "text": "human."}, {"id": "2", "text": "machine."}]
SKIPPED_MEMBERS = {
    "README.md": b"about",
    "logo.png": b"\x89PNG",
    "__MACOSX/._a.txt": b"\0\5",
    "state.json": b'{"_data_files": []}',
}


def extract_members(name, content):
    if name.endswith(".zip"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return {member: archive.read(member) for member in archive.namelist()}
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        return {info.name: archive.extractfile(info).read() for info in archive}


@pytest.mark.parametrize("name", BUILDERS)
def test_archive_reads_and_splits_members_of_every_format(read_rows, split_content, name):
    content = BUILDERS[name]({member: build(RECORDS) for member, build in TABLE_BUILDERS.items()})
    assert [(row.id, row.text) for row in read_rows(name, content)] == [("1", "human."), ("2", "machine.")] * 15
    assert [[row.id for row in read_rows(name, output)] for output in split_content(name, content)] == [
        ["1"] * 15,
        ["2"] * 15,
    ]


@pytest.mark.parametrize("name", BUILDERS)
def test_member_paths_supply_ids_and_partition_values(read_rows, name):
    members = {"./label=human/a.txt": b"a", "b.csv": b"body\nb\n", "scan.pdf": build_pdf("")} | SKIPPED_MEMBERS
    rows = read_rows(name, BUILDERS[name](members), text_key="body", keep=("label", "member"))
    assert [(row.row_index, row.id, row.text, *row.values) for row in rows] == [
        (0, "label=human/a.txt", "a", "human", "label=human/a.txt"),
        (1, None, "b", None, "b.csv"),
        (2, "scan.pdf", None, None, "scan.pdf"),
    ]


@pytest.mark.parametrize("name", BUILDERS)
def test_split_keeps_skipped_and_empty_members(split_content, name):
    kept, removed = {"h.txt": b"h", "none.jsonl": b""} | SKIPPED_MEMBERS, {"d/m.txt": b"m"}
    assert [extract_members(name, output) for output in split_content(name, BUILDERS[name](kept | removed))] == [
        kept,
        removed,
    ]


@pytest.mark.parametrize("name", BUILDERS)
def test_corrupt_member_raises_after_other_members_are_read(local_root, name):
    texts = []
    with pytest.raises(SourceError, match=rf"{name}/bad\.parquet is not a valid.*Unreadable members.*: 1"):
        texts.extend(
            row.text for row in local_root.create_reader(name, BUILDERS[name]({"bad.parquet": b"PAR1", "b.txt": b"b"}))
        )
    assert texts == ["b"]


def test_tar_with_truncated_or_corrupt_header_raises(read_rows):
    content = build_tar({"a.txt": b"a", "b.txt": b"b"})
    for corrupt in (content[:1024], content[:1100], content[:1024] + b"?" + content[1025:], content * 2):
        with pytest.raises(SourceError, match="cannot read the archive"):
            read_rows("a.tar", corrupt)


def test_zip_member_with_wrong_checksum_raises(read_rows):
    content = bytearray(build_zip({"a.txt": "a"}))
    content[content.index(b"PK\1\2") + 16] ^= 1
    with pytest.raises(SourceError, match="Bad CRC-32"):
        read_rows("a.zip", bytes(content))


def test_archive_nested_over_depth_limit_raises(read_rows):
    with pytest.raises(SourceError, match="nested more than 2 deep"):
        read_rows("a.zip", build_zip({"b.zip": build_zip({"c.zip": build_zip({"d.txt": "d"})})}))


def test_archive_with_versioned_table_raises(read_rows):
    with pytest.raises(SourceError, match="Extract the archive first"):
        read_rows(
            "a.zip", build_zip({"t/a.parquet": TABLE_BUILDERS["a.parquet"](RECORDS), "t/_delta_log/0.json": "{}"})
        )
