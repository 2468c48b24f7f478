"""`tda scan -`, and the commands that read its output."""

import bz2
import gzip
import json

import pytest
from click.testing import CliRunner

from tda.cli.commands.export import filter_
from tda.cli.commands.scan import scan
from tda.io.storage import get_storage
from tda.pipeline.state.store import OutputDirectory, StateFile
from tda.workflows.scan.lookup import fetch_texts
from tests.support.cli_runner import read_last_summary
from tests.support.datasets.sample_files import DOCUMENT_BUILDERS, TABLE_BUILDERS, build_csv
from tests.support.pipeline_harness import encode_texts, make_texts, read_stored_table
from tests.support.scan_harness import SimulatedKill, invoke_command, simulate_kill

FIRST, SECOND = ["human 1", "machine 1", "human 2"], ["machine 2", "human 3"]
RECORDS = [{"id": "a", "text": "human café."}, {"id": "b", "text": "machine café."}]


def scan_stream(cli, data, *options, out=None, status=0):
    arguments = ["-", "--out", str(out or cli.root / "scan"), *options]
    result = CliRunner().invoke(scan, arguments, input=data, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def get_row_counts(cli):
    """Return the stored and the added row count."""
    return len(read_stored_table(str(cli.root / "scan"))), read_last_summary(cli.root / "scan")["added"]["rows"]


@pytest.mark.parametrize(
    ("data", "options", "extension"),
    [
        (encode_texts(FIRST), (), ".jsonl"),
        (gzip.compress(encode_texts(FIRST), mtime=0), (), ".jsonl.gz"),
        (bz2.compress(b"n;body\n1;human\n2;machine\n3;human\n"), ("--text-key", "body"), ".csv.bz2"),
        (b"text\nmachine\nhuman\n", ("--lines",), ".txt"),
    ],
    ids=["jsonl", "gzip", "csv", "lines"],
)
def test_stream_is_filtered_in_its_input_format(cli, data, options, extension):
    scan_stream(cli, data, *options)
    assert read_stored_table(str(cli.root / "scan"))["flagged"].to_pylist() == [False, True, False]
    assert "2 kept rows and 1 removed" in cli.run_filter()
    assert [path[path.index(".") :] for path in cli.read_exported_files()] == [extension] * 2


@pytest.mark.extended
@pytest.mark.parametrize("name", sorted(TABLE_BUILDERS.keys() - {"a.xlsx"}))
def test_stream_of_any_format_gives_same_rows_as_file(cli, name):
    scan_stream(cli, TABLE_BUILDERS[name](RECORDS))
    rows = read_stored_table(str(cli.root / "scan")).select(["id", "flagged"]).to_pylist()
    assert rows == [{"id": "a", "flagged": False}, {"id": "b", "flagged": True}]
    assert "1 kept rows and 1 removed" in cli.run_filter()


@pytest.mark.parametrize("extension", ["html", "pdf"])
def test_piped_document_is_one_row(cli, extension):
    scan_stream(cli, DOCUMENT_BUILDERS[extension]("machine text."))
    assert read_stored_table(str(cli.root / "scan"))["flagged"].to_pylist() == [True]


def test_lines_option_splits_html_into_rows(cli):
    scan_stream(cli, b"<html>one</html>\n<html>two</html>\n", "--lines")
    assert get_row_counts(cli) == (2, 2)


@pytest.mark.parametrize("options", [(), ("--lines",)])
def test_piped_workbook_is_rejected_and_not_stored(cli, options):
    message = scan_stream(cli, TABLE_BUILDERS["a.xlsx"](RECORDS), *options, status=2)
    assert "standard input has no member of a readable type" in message
    assert not (cli.root / "scan").exists()


def test_read_options_apply_to_stream_and_are_inherited(cli):
    document = json.dumps({"train": RECORDS, "test": RECORDS[:1]}).encode("utf-16le")
    assert "Pass --records-key" in scan_stream(cli, document, "--encoding", "utf-16le", status=2)
    scan_stream(cli, build_csv(RECORDS, encoding="utf-16le"), "--encoding", "utf-16le", "--records-key", "test")
    scan_stream(cli, document)
    assert get_row_counts(cli) == (3, 1)
    assert read_last_summary(cli.root / "scan")["statuses"]["ok"] == 3


def test_explicit_default_encoding_is_accepted_on_every_run(cli):
    for texts_of_run in (FIRST, SECOND):
        scan_stream(cli, encode_texts(texts_of_run), "--encoding", "utf-8")
    assert get_row_counts(cli) == (5, 2)


def test_repeated_stream_adds_no_rows_and_new_stream_removes_none(cli):
    for data, expected in [(FIRST, (3, 3)), (FIRST, (3, 0)), (SECOND, (5, 2)), (FIRST[:1], (5, 0)), ([], (5, 0))]:
        scan_stream(cli, encode_texts(data))
        assert get_row_counts(cli) == expected
    cli.run_filter()
    assert sorted(b"".join(cli.read_exported_files().values()).splitlines()) == sorted(
        encode_texts(FIRST + SECOND).splitlines()
    )


def test_extended_stream_adds_only_new_rows(cli):
    scan_stream(cli, encode_texts(FIRST) + encode_texts(SECOND)[:9])
    scan_stream(cli, encode_texts(FIRST + SECOND))
    assert get_row_counts(cli) == (5, 2)
    assert set(read_stored_table(str(cli.root / "scan"))["status"].to_pylist()) == {"ok"}


def test_streams_with_long_common_prefix_are_both_stored(cli):
    common = [f"human {'a' * 100_000}"]
    scan_stream(cli, encode_texts([*common, "human 1"]))
    scan_stream(cli, encode_texts([*common, "human 2"]))
    assert len(list((cli.root / "scan/stdin").iterdir())) == 2


def test_retry_completes_truncated_stream(cli):
    data = gzip.compress(encode_texts(make_texts("human", 30)))
    assert "truncated" in scan_stream(cli, data[:-20], status=1)
    scan_stream(cli, data)
    assert get_row_counts(cli)[0] == 30


def test_next_scan_finishes_stream_of_killed_run(cli, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr("tda.pipeline.run.score_files", simulate_kill)
        with pytest.raises(SimulatedKill):
            scan_stream(cli, encode_texts(FIRST))
    scan_stream(cli, encode_texts(SECOND))
    assert get_row_counts(cli) == (5, 5)


def test_deleted_copy_keeps_rows_until_pruned(cli):
    scan_stream(cli, encode_texts(FIRST))
    next((cli.root / "scan/stdin").iterdir()).unlink()
    scan_stream(cli, encode_texts(SECOND))
    assert get_row_counts(cli)[0] == 5
    scan_stream(cli, b"", "--prune")
    assert get_row_counts(cli)[0] == 2


def test_rejected_stream_is_not_stored(cli):
    assert "standard input is empty" in scan_stream(cli, b"", status=2)
    assert not (cli.root / "scan").exists()
    scan_stream(cli, encode_texts(FIRST))
    for data, options, message in [
        (b'{"body": "human"}\n', (), 'no column "text" in standard input; it has: body'),
        (b"one text\nanother text\n", (), "--lines"),
        (b'{"body": "human"}\n', ("--text-key", "body"), "text_key"),
        (encode_texts(SECOND), ("--dry-run",), "--dry-run applies to files"),
        (encode_texts(SECOND), ("other.jsonl",), "the only input"),
    ]:
        assert message in scan_stream(cli, data, *options, status=2).replace("text-key", "text_key")
    assert len(list((cli.root / "scan/stdin").iterdir())) == 1


def test_scan_of_parent_directory_skips_stream_copies(cli):
    scan_stream(cli, encode_texts(FIRST), out=cli.input / "piped")
    cli.write_input("a.jsonl", encode_texts(SECOND))
    assert cli.run_scan()["rows"] == len(SECOND)


def test_stream_copies_on_s3_use_output_endpoint(cli, s3):
    out, endpoint = f"{s3.uri}/scan", ("--output-endpoint", s3.endpoint)
    scan_stream(cli, encode_texts(FIRST), *endpoint, out=out)
    scan_stream(cli, encode_texts(FIRST + SECOND), *endpoint, out=out)
    assert "3 kept rows and 2 removed" in invoke_command(filter_, out, "--out", cli.out, *endpoint, status=0)
    [copy] = get_storage(out, s3.endpoint).list_files(f"{out}/stdin")
    assert fetch_texts(StateFile(OutputDirectory(out, "scores", s3.endpoint)), [(copy.uri, 3)]) == {
        (copy.uri, 3): SECOND[0]
    }
