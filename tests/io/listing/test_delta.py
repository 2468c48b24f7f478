import json
from pathlib import Path

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from tda import extras
from tda.errors import UsageError
from tda.io.listing.inputs import list_inputs
from tda.io.rows import ReadSettings, RowReader

SITE = "a b/%é"


@pytest.fixture
def table(tmp_path):
    """A table from which `old` was deleted before its checkpoint, and to which `new` was appended after it."""
    path = tmp_path / "table"
    rows = pa.table({"text": ["old", "kept", "other"], "site": [SITE, SITE, "z"]})
    write_deltalake(path, rows, partition_by=["site"], configuration={"delta.enableDeletionVectors": "true"})
    DeltaTable(path).delete("text = 'old'")
    DeltaTable(path).create_checkpoint()
    write_deltalake(path, pa.table({"text": ["new"], "site": ["z"]}), mode="append")
    return path


def read_table_rows(path, endpoint=None, **options):
    listing = list_inputs([path], endpoint=endpoint, **options)
    assert not listing.failures
    readers = (RowReader(file, ReadSettings(keep=("site",)), endpoint) for file in listing.files)
    return sorted((row.text, *row.values) for reader in readers for row in reader)


def test_listing_selects_only_current_version(storage_root, table):
    for path in filter(Path.is_file, list(table.rglob("*"))):
        storage_root.put_file(f"copy/{path.relative_to(table)}", path.read_bytes())
    expected = [("kept", SITE), ("new", "z"), ("other", "z")]
    for pattern in ("copy", "copy/*/*.parquet"):
        assert read_table_rows(storage_root.get_uri(pattern), storage_root.endpoint) == expected
    assert read_table_rows(storage_root.get_uri("copy/site=a*"), storage_root.endpoint) == expected[:1]
    assert read_table_rows(storage_root.get_uri("copy/site=z"), storage_root.endpoint) == expected[1:]


@pytest.mark.s3
def test_listing_accepts_endpoint_with_fragment(s3_root, table):
    for path in filter(Path.is_file, list(table.rglob("*"))):
        s3_root.put_file(f"copy/{path.relative_to(table)}", path.read_bytes())
    assert read_table_rows(s3_root.get_uri("copy"), f"{s3_root.endpoint}#requester_pays=1") == read_table_rows(table)


def test_excluding_log_selects_every_version(table):
    assert [text for text, _ in read_table_rows(table, exclude=["_delta_log"])] == [
        "kept",
        "kept",
        "new",
        "old",
        "other",
    ]


def test_non_table_files_have_separate_skip_reason(table):
    (table / "notes.txt").write_text("a note")
    counts = list_inputs([table]).skip_counts
    assert (counts["not part of the table"], counts["earlier version"]) == (1, 1)


def test_listing_reports_missing_data_file(table):
    path = next((table / "site=z").iterdir())
    path.unlink()
    assert "is incomplete" in list_inputs([table]).failures[str(path)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"deletionVector": {"storageType": "u", "pathOrInlineDv": "0" * 20, "sizeInBytes": 34, "cardinality": 1}},
            "has deletion vectors",
        ),
        ({"path": "file:///elsewhere/a.parquet"}, "shallow clone"),
        ({"path": "Xq/a.parquet"}, "lack the partition columns site"),
        ({"path": {}}, "cannot read the log"),
    ],
)
def test_listing_reports_unsupported_table(table, change, message):
    commit = table / "_delta_log" / f"{2:020}.json"
    actions = [json.loads(line) for line in commit.read_text().splitlines()]
    commit.write_text(
        "\n".join(json.dumps({"add": action["add"] | change} if "add" in action else action) for action in actions)
    )
    listing = list_inputs([table])
    assert listing.files == []
    assert message in listing.failures[str(table)]


def test_missing_extra_error_includes_install_command(table, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    with pytest.raises(UsageError, match=r"\[delta\].*pip install deltalake"):
        list_inputs([table])
