"""How scans, filters and exports treat file formats, encodings and damaged inputs."""

import gzip
import json
import random

import datasets
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake

import tda
from tda.cli.commands.report import report
from tda.cli.commands.scan import scan
from tda.cli.commands.train import calibrate
from tda.io.rows import ReadSettings
from tda.pipeline.options import InputSettings
from tda.pipeline.state.fingerprint import compute_fingerprint
from tests.support import prose
from tests.support.datasets.sample_files import (
    DOCUMENT_BUILDERS,
    MENU,
    TABLE_BUILDERS,
    build_csv,
    build_tar,
    build_warc_record,
    build_zip,
)
from tests.support.scan_harness import invoke_command, simulate_kill

RECORDS = [{"id": str(index), "text": f"{'machine' if index % 2 else 'human'} café {index}."} for index in range(6)]


def test_every_format_is_scanned_filtered_and_exported(cli):
    for name, build in TABLE_BUILDERS.items():
        cli.write_input(name, build(RECORDS))
    for extension, build in DOCUMENT_BUILDERS.items():
        cli.write_input(f"document.{extension}", build("machine text."))
    sources = cli.run_scan()["sources"]
    assert sorted((source["rows"], source["flagged"]) for source in sources.values()) == [(1, 1)] * 4 + [(6, 3)] * 15
    assert "45 kept rows and 49 removed" in cli.run_filter()
    cli.run_export("dolma", cli.root / "attributes")
    lines = gzip.decompress((cli.root / "attributes/a.tar.jsonl.gz").read_bytes()).splitlines()
    assert [json.loads(line)["id"] for line in lines] == list("012345")
    assert len(list((cli.root / "attributes").glob("[!.]*"))) == 19
    for format_name in ("jsonl", "parquet"):
        cli.run_export(format_name, cli.root / f"scores.{format_name}")
    exported = [json.loads(line) for line in (cli.root / "scores.jsonl").read_text().splitlines()]
    assert [row["id"] for row in exported] == pq.read_table(cli.root / "scores.parquet")["id"].to_pylist()
    assert (len(exported), sum(row["flagged"] for row in exported)) == (94, 49)


def make_prose_texts(count):
    """Return texts of two paragraphs, which range from human to machine prose and contain characters to escape."""
    generator, texts = random.Random(0), []
    for index in range(count):
        machine_count = index % 6
        sentences = generator.sample(prose.MACHINE.split(". "), machine_count)
        sentences += generator.sample(prose.HUMAN.split(". "), 5 - machine_count)
        texts.append(f'"Café" {index} & co;\t{". ".join(sentences[:2])}.\n\n{". ".join(sentences[2:])}.')
    return texts


@pytest.mark.extended
def test_every_table_format_gives_the_verdicts_of_the_python_interface(tmp_path, use_ray):
    texts = make_prose_texts(200)
    (tmp_path / "in").mkdir()
    for name, build in TABLE_BUILDERS.items():
        (tmp_path / "in" / name).write_bytes(
            build([{"id": str(index), "text": text} for index, text in enumerate(texts)])
        )
    invoke_command(scan, tmp_path / "in", "--out", tmp_path / "scan", "--detector", "fast", status=0)

    expected = tda.load_detector("fast").score(texts)
    assert 20 < expected["flagged"].to_pylist().count(True) < 180
    table = tda.read_scores(tmp_path / "scan").to_table().sort_by("row")
    for name in TABLE_BUILDERS:
        rows = table.filter(pc.ends_with(table["source"], f"/{name}"))
        assert rows.select(["status", "flagged"]).to_pydict() == expected.select(["status", "flagged"]).to_pydict(), (
            name
        )
        assert rows["score"].to_pylist() == pytest.approx(expected["score"].to_pylist(), abs=1e-4), name


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (b"id,text\n", [], "the inputs have none"),
        (b"text\nhuman\n", ["--sample", "1e-6"], "--sample 1e-06 selected none"),
    ],
)
def test_scan_without_rows_names_the_cause_and_supports_later_commands(cli, content, options, cause):
    cli.write_input("a.csv", content)
    assert cli.run_scan(*options)["rows"] == 0
    assert f"No rows are stored in {cli.root}/scan/scores/: {cause}." in cli.console_output
    assert tda.read_scores(cli.root / "scan").to_table(["id", "score"]).num_rows == 0
    invoke_command(report, cli.root / "scan", status=0)
    assert "The scan contains no rows" in (cli.root / "scan/report.html").read_text()
    cli.run_filter()
    assert cli.read_exported_files() == {"kept/a.csv": content}
    assert "contains no rows" in cli.run_export("csv", cli.root / "scores.csv", status=1)


def test_calibration_without_rows_names_the_input(tmp_path):
    (path := tmp_path / "a.jsonl").touch()
    output = invoke_command(calibrate, path, "--detector", "fast", "--out", tmp_path / "calibrated", status=2)
    assert f"no rows were read from {path}" in output


def test_scan_reads_current_rows_splits_and_labels_of_saved_dataset(cli):
    dataset = datasets.Dataset.from_list(RECORDS).add_column("label", ["human", "ai"] * 3).class_encode_column("label")
    datasets.DatasetDict(train=dataset).save_to_disk(cli.input, num_shards={"train": 3})
    splits = {"train": dataset.select([3, 0]), "test": dataset.select([5]), "unused": dataset.select([])}
    datasets.DatasetDict(splits).save_to_disk(cli.input)
    datasets.load_from_disk(cli.input / "train").map(lambda _: {"extra": 1})  # writes a cache file
    cli.run_scan("--keep", "label,split")
    rows = pq.read_table(cli.root / "scan/scores", columns=["id", "label", "split"]).sort_by("id").to_pylist()
    assert [tuple(row.values()) for row in rows] == [("0", "human", "train"), ("3", "ai", "train"), ("5", "ai", "test")]
    assert "1 kept rows and 2 removed" in cli.run_filter()
    kept = datasets.Dataset.from_file(str(cli.out / "kept/train/data-00000-of-00001.arrow"))
    assert (list(kept["id"]), kept.features) == (["0"], dataset.features)


def test_undecodable_file_exits_1(cli):
    cli.write_input("a.csv", build_csv(RECORDS, encoding="cp1252"))
    cli.run_scan(status=1)
    assert "--encoding cp1252" in cli.console_output


def test_read_options_are_stored_and_inherited(cli):
    cli.write_input("a.csv", build_csv(RECORDS, encoding="cp1252"))
    cli.run_scan("--encoding", "cp1252", "--records-key", "test")
    cli.write_input("b.json", json.dumps({"train": RECORDS, "test": RECORDS[:2]}, ensure_ascii=False).encode("cp1252"))
    assert cli.run_scan()["statuses"]["ok"] == 8
    assert "4 kept rows and 4 removed" in cli.run_filter()
    cli.run_scan("--encoding", "utf-8", status=2)
    assert "--encoding (stored: windows-1252, requested: utf-8)" in cli.console_output


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize("fraction", [0.6, 0.97])
def test_truncated_file_does_not_replace_stored_rows(cli, name, fraction):
    content = TABLE_BUILDERS[name](RECORDS)
    cli.write_input(name, content)
    cli.run_scan()
    # A CSV file that is cut in its last cell looks like one without a final line break.
    cli.write_input(name, content[: int(len(content) * fraction * (0.8 if name == "a.csv" else 1))])
    summary = cli.run_scan(status=1)
    assert (summary["statuses"]["ok"], summary["failures"][0]["source"]) == (6, str(cli.input / name))


def test_emptied_parquet_file_keeps_stored_rows(cli):
    cli.write_input("a.parquet", TABLE_BUILDERS["a.parquet"](RECORDS))
    cli.run_scan()
    cli.write_input("a.parquet", b"")
    assert cli.run_scan(status=1)["rows"] == 6


def test_scan_accepts_partially_written_jsonl(cli):
    content = TABLE_BUILDERS["a.jsonl"](RECORDS[:2])
    for size in (0, 10, 20, len(content) - 20, len(content) - 5, len(content)):
        cli.write_input("a.jsonl", content[:size])
        summary = cli.run_scan()
    assert summary["statuses"]["ok"] == summary["rows"] == 2


def test_scan_reports_skipped_files(cli):
    cli.write_input("a.txt", b"human")
    for index in range(7):
        cli.write_input(f"{index}.odt", b"x")
    assert len(cli.run_scan()["skipped"]) == 7
    assert f"Skipped: {cli.input}/0.odt: unknown kind (.odt)." in cli.console_output
    assert "2 more files" in cli.console_output


def test_scan_counts_skipped_archive_members_and_lists_first_five(cli):
    images = {f"{index}.png": b"x" for index in range(7)}
    cli.write_input(
        "a.tar", build_tar({"a.txt": b"human", "b.zip": build_zip({"b.txt": "human", "c.odt": "x"})} | images)
    )
    summary = cli.run_scan()
    assert summary["passed_over"] == {"unknown kind (.odt)": 1, "unknown kind (.png)": 7}
    names = [uri.removeprefix(f"{cli.input}/a.tar/") for uri in summary["skipped"]]
    assert names == [*list(images)[:5], "b.zip/c.odt"]
    assert f"Skipped: {cli.input}/a.tar/0.png: unknown kind (.png)." in cli.console_output


def test_unsupported_file_fails_before_ray_starts(cli, monkeypatch):
    monkeypatch.setattr("tda.pipeline.run.open_executor", simulate_kill)
    cli.write_input("a.avro", b"Obj\1")
    for options in (["--dry-run"], []):
        assert "a.avro is a .avro file" in invoke_command(scan, cli.input, "--out", cli.out, *options, status=1)
    monkeypatch.setattr("tda.extras.find_spec", lambda _: None)
    cli.write_input("b.pdf", b"%PDF-")
    cli.run_scan(status=2)
    assert "pip install pypdfium2" in cli.console_output


def test_scan_reads_current_delta_table_version(cli):
    write_deltalake(cli.input, pa.Table.from_pylist(RECORDS))
    cli.run_scan()
    cli.run_filter()
    write_deltalake(cli.input, pa.Table.from_pylist(RECORDS[:2]), mode="overwrite")
    assert cli.run_scan()["rows"] == 2
    assert "1 kept rows and 1 removed" in cli.run_filter()


def test_output_keeps_reader_version(cli, monkeypatch):
    page = build_warc_record("conversion", "\n".join([*MENU, "machine text."]))
    cli.write_input("a.wet", page)
    cli.write_input("b.html", b"<p>human</p>")
    with monkeypatch.context() as patch:
        patch.setattr("tda.pipeline.options.READER_VERSION", 1)
        cli.run_scan()
    cli.write_input("c.wet", page)
    summary = cli.run_scan()
    assert (summary["rows"], summary["flagged"]) == (2, 0)
    assert "2 kept rows" in cli.run_filter()


def test_unset_options_do_not_change_fingerprint():
    keys = {f"{name}_key": name for name in ("text", "id", "label", "group", "split", "generator", "domain")}
    released = {"input": keys | {"keep": (), "lines": False, "labelled": False, "sample": 1.0}}
    assert InputSettings(()).settings == released
    for read in (ReadSettings(), ReadSettings(encoding="utf8")):
        assert compute_fingerprint(InputSettings((), read).inherit_settings(None).settings) == compute_fingerprint(
            released
        )
