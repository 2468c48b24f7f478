"""Exports of a scan's scores."""

import csv
import gzip
import json

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from tda.cli.commands.export import export
from tda.io.storage import get_storage
from tests.support.pipeline_harness import encode_texts, make_texts, read_stored_table
from tests.workflows.test_filter import MIXED

IDS = ["-5", "-dQw4w9", "=1+1", "007", "-1.5e3", "'q"]


def encode_records(records):
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()


def read_records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def scanned_cli(cli):
    cli.write_input(
        "a.jsonl", encode_records({"id": name, "text": text} for name, text in zip(IDS, MIXED, strict=True))
    )
    cli.write_input("b.jsonl", encode_texts(make_texts("human", 5)))
    cli.run_scan()
    return cli


def test_dolma_attributes_align_with_documents(cli):
    documents = [{"id": "007", "text": "maybe é😀", "source": "web"}, {"id": 8, "text": "short"}, [1]]
    cli.write_input("documents/2026/a.json.gz", gzip.compress("\n".join(map(json.dumps, documents)).encode()))
    cli.run_scan(inputs=cli.input / "documents/2026")
    cli.run_export("dolma", cli.out, "--fpr", "0.2")
    scored, short, bad = map(json.loads, gzip.decompress(cli.read_exported_files()["2026/a.json.gz"]).splitlines())

    assert (scored["id"], scored["source"], short["id"]) == ("007", "web", 8)
    assert bad["id"] is None
    [[start, end, score]] = scored["attributes"]["tda__score"]
    assert (start, end, scored["attributes"]["tda__window_score"]) == (0, 8, [[0, 5, score]])
    assert scored["attributes"]["tda__flagged"] == [[0, 8, 1]]
    assert 0.01 < scored["attributes"]["tda__p_value"][0][2] <= 0.2
    assert short["attributes"] == bad["attributes"] == {name: [] for name in scored["attributes"]}
    assert "already contains" in cli.run_export("dolma", cli.out / "2026", status=2)


def test_csv_export_keeps_row_order_and_escapes_formulas(cli):
    ids = ["=1+1", " @x", "-3+x", "\tx", "'q", "a;=b\n=c"]
    rows = [{"id": name, "text": text, "=note": "+1"} for name, text in zip(ids, MIXED, strict=True)]
    cli.write_input("a.jsonl", "\n".join(map(json.dumps, rows)).encode())
    cli.write_input("b.csv", b"text\nhuman\n")
    cli.run_scan("--keep", "=note")
    cli.run_export("csv", cli.root / "scores.csv", "--fpr", "0.2")
    with (cli.root / "scores.csv").open(newline="") as file:
        exported = list(csv.DictReader(file))

    assert [row["id"] for row in exported[:6]] == ["'=1+1", "' @x", "'-3+x", "'\tx", "''q", "a;=b\n=c"]
    assert [row["flagged"] for row in exported] == ["False", "True", "True", "", "", "True", "False"]
    assert (exported[0]["score"], exported[0]["'=note"]) == ("-50.0", "'+1")
    assert "one of the scan's inputs" in cli.run_export("csv", cli.input / "b.csv", status=2)


def test_csv_export_leaves_plain_numbers_unchanged(scanned_cli):
    scanned_cli.run_export("csv", scanned_cli.root / "scores.csv")
    rows = list(csv.DictReader((scanned_cli.root / "scores.csv").read_text().splitlines()))
    assert [row["id"] for row in rows[:6]] == ["-5", "'-dQw4w9", "'=1+1", "007", "-1.5e3", "''q"]


@pytest.mark.parametrize("options", [(), ("--id-key", "url")])
def test_dolma_ids_equal_document_id_field(cli, options):
    extras = [{"id": "a"}, {"id": 7}, {}, {"id": ""}, {"id": None}, {"ID": "b"}, {"id": ["c", 1.5]}, {"id": True}]
    documents = [{"text": "human", "url": f"u{index}"} | extra for index, extra in enumerate(extras)]
    cli.write_input("documents/a.jsonl", encode_records(documents))
    cli.run_scan(*options)
    cli.run_export("dolma", cli.out)
    assert [line["id"] for line in read_records(cli.out / "a.jsonl")] == [document.get("id") for document in documents]


def test_dolma_export_writes_attributes_per_documents_directory(cli):
    for name in ("books", "web"):
        cli.write_input(f"{name}/documents/2026/a.jsonl", encode_records([{"id": name, "text": "machine"}]))
    cli.run_scan()
    assert f"--out {cli.input}/books/attributes/tda" in cli.run_export("dolma", cli.out, status=2)
    assert not cli.out.exists()

    for expected in ("1 written", "0 written"):
        assert cli.run_export("dolma", cli.input / "web/attributes/mine").count(expected) == 2
    paths = sorted(cli.input.glob("*/attributes/**/[!.]*.jsonl"))
    assert paths == [cli.input / name / "attributes/mine/2026/a.jsonl" for name in ("books", "web")]
    assert [read_records(path)[0]["id"] for path in paths] == ["books", "web"]
    assert cli.run_scan()["rows"] == 2


def test_dolma_export_never_overwrites_foreign_files(cli):
    for name in ("books", "web"):
        cli.write_input(f"{name}/documents/a.jsonl", encode_texts(["machine"]))
    cli.run_scan()
    output_directory, foreign_file = cli.input / "books/attributes/tda", cli.input / "web/attributes/tda/a.jsonl"
    cli.write_input("web/attributes/tda/a.jsonl", b"foreign")
    assert f"{foreign_file.parent} already contains other files" in cli.run_export("dolma", output_directory, status=2)
    assert foreign_file.read_bytes() == b"foreign"

    foreign_file.unlink()
    cli.run_export("dolma", output_directory)
    cli.write_input("web/attributes/tda/b.jsonl", b"foreign")
    cli.write_input("web/documents/b.jsonl", encode_texts(["human"]))
    cli.run_scan()
    assert "b.jsonl already exists" in cli.run_export("dolma", output_directory, status=1)
    assert foreign_file.with_name("b.jsonl").read_bytes() == b"foreign"


@pytest.mark.s3
def test_dolma_export_of_several_datasets_requires_input_endpoint(cli, s3, faulty_s3):
    for name in ("books", "web"):
        uri = f"{s3.uri}/{name}/documents/a.jsonl"
        get_storage(uri, s3.endpoint).write(uri, encode_texts(["machine"]))
    cli.run_scan("--input-endpoint", s3.endpoint, inputs=s3.uri)
    arguments = ("dolma", f"{s3.uri}/web/attributes/tda", "--input-endpoint", s3.endpoint, "--output-endpoint")
    assert "must equal --input-endpoint" in cli.run_export(*arguments, faulty_s3.endpoint, status=2)
    assert cli.run_export(*arguments, s3.endpoint).count("1 written") == 2


def test_dolma_export_reassigns_required_path_to_file_in_documents(cli):
    cli.write_input("a.jsonl", encode_records([{"id": "outside", "text": "human"}]))
    cli.run_scan()
    cli.run_export("dolma", cli.out)
    cli.write_input("documents/a.jsonl", encode_records([{"id": "inside", "text": "human"}]))
    cli.run_scan()
    cli.run_export("dolma", cli.out)
    ids = {path: json.loads(content)["id"] for path, content in cli.read_exported_files().items()}
    assert ids.pop("a.jsonl") == "inside"
    assert list(ids.values()) == ["outside"]
    assert "0 written, 2 unchanged" in cli.run_export("dolma", cli.out)


def test_parquet_export_equals_stored_rows(scanned_cli, monkeypatch):
    monkeypatch.setattr("tda.workflows.export.score_file._ROW_GROUP_ROWS", 6)
    assert "contains 11 rows" in scanned_cli.run_export("parquet", scanned_cli.root / "scores.parquet")
    file = pq.ParquetFile(scanned_cli.root / "scores.parquet")
    assert file.read().equals(read_stored_table(str(scanned_cli.root / "scan")))
    assert file.num_row_groups == 2
    assert b"tda" not in (file.schema_arrow.metadata or {})


def test_jsonl_export_has_exact_ids_and_all_columns(scanned_cli):
    scanned_cli.run_export("jsonl", scanned_cli.root / "scores.jsonl.gz", "--fpr", "0.2")
    rows = [
        json.loads(line) for line in gzip.decompress((scanned_cli.root / "scores.jsonl.gz").read_bytes()).splitlines()
    ]
    stored = read_stored_table(str(scanned_cli.root / "scan"))
    assert [row["id"] for row in rows[:6]] == IDS
    assert [list(row) for row in rows] == [stored.column_names] * 11
    assert [row["flagged"] for row in rows[:6]] == [False, True, True, None, None, True]
    shortest = float(str(stored["score"].to_numpy()[2]))
    assert (rows[2]["score"], rows[2]["windows"]) == (shortest, [{"start": 0, "end": 5, "score": shortest}])


@pytest.mark.parametrize("format_name", ["jsonl", "csv"])
def test_export_to_stdout_writes_only_rows(scanned_cli, format_name):
    scanned_cli.write_input("cut.jsonl.gz", gzip.compress(encode_texts(MIXED))[:-5])
    scanned_cli.run_scan(status=1)
    path = scanned_cli.root / f"scores.{format_name}"
    scanned_cli.run_export(format_name, path, status=1)
    result = CliRunner().invoke(export, [str(scanned_cli.root / "scan"), "--format", format_name, "--out", "-"])
    assert (result.exit_code, result.stdout_bytes) == (1, path.read_bytes())
    assert "cut.jsonl.gz" in result.stderr


@pytest.mark.parametrize(
    ("format_name", "name", "message"),
    [
        ("parquet", "scan/scores/all.parquet", "reserved for the scan"),
        ("jsonl", "scan/state/scores.jsonl", "reserved for the scan"),
        ("jsonl", "in/a.jsonl", "one of the scan's inputs"),
        ("jsonl", "scores.csv", "ends in .jsonl"),
        ("parquet", "scores.parquet.gz", "ends in .parquet"),
        ("parquet", "-", "csv or jsonl"),
        ("dolma", "-", "csv or jsonl"),
    ],
)
def test_export_rejects_invalid_destination(scanned_cli, format_name, name, message):
    assert message in scanned_cli.run_export(format_name, name if name == "-" else scanned_cli.root / name, status=2)
