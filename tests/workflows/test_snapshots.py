"""Reading a scan and a filter's output consistently, during runs and after kills."""

import gzip
import json
import subprocess
import sys

import duckdb
import pytest

import tda
from tda.cli.commands.compact import compact
from tda.errors import TdaError, UsageError
from tests.support.manual_parser import find_block, run_python
from tests.support.nightly_simulation import StorageMeter
from tests.support.pipeline_harness import encode_texts, make_texts
from tests.support.scan_harness import invoke_command

MIXED = ["human 1", "machine 1", "maybe 1"]


def run_sql(page, fragment):
    return duckdb.connect().execute(find_block(page, "sql", fragment)).fetchall()


def test_scores_are_those_of_one_commit_after_every_write(cli, monkeypatch):
    monkeypatch.chdir(cli.root)
    cli.write_input("a.jsonl", encode_texts(make_texts("maybe", 6)))
    cli.run_scan()
    first_dataset, observed = tda.read_scores("scan"), []
    cli.write_input("a.jsonl", encode_texts(make_texts("maybe new", 9)))
    for write_count in range(100):
        with StorageMeter(kill_after_writes=write_count) as meter:
            cli.run_scan("--fpr", "0.2")
        flags = tda.read_scores("scan").to_table()["flagged"].to_pylist()
        observed.append((len(flags), sum(flags)))
        assert run_sql("docs/nightly-scans.md", "snapshot.csv") == observed[-1:]
        if not meter.is_killed:
            break
    assert list(dict.fromkeys(observed)) == [(6, 0), (9, 9)]
    assert "3 before, 1 now" in invoke_command(compact, "scan", status=0)
    assert first_dataset.to_table()["flagged"].to_pylist() == [False] * 6
    assert run_python("docs/nightly-scans.md", "read_scores")["flagged"].num_rows == 9


def test_compact_leaves_the_commit_to_an_unfinished_scan(cli):
    cli.write_input("a.jsonl", encode_texts(make_texts("human", 9)))
    cli.run_scan()
    with StorageMeter(kill_after_writes=1):
        cli.run_scan()
    assert "next scan will commit: 1." in invoke_command(compact, cli.root / "scan", status=0)
    summary = cli.run_scan()
    assert (summary["rows"], len(summary["shards_removed"]), len(summary["shards_added"])) == (9, 3, 1)


def test_retired_shards_expire(cli, monkeypatch):
    monkeypatch.setattr("tda.pipeline.state.snapshot._RETENTION_SECONDS", 0)
    cli.write_input("a.jsonl", encode_texts(MIXED))
    cli.run_scan()
    dataset = tda.read_scores(cli.root / "scan")
    cli.run_scan("--fpr", "0.2")
    cli.run_scan()
    assert not list((cli.root / "scan/state/retired").iterdir())
    with pytest.raises(TdaError, match=r"Call tda\.read_scores again"):
        dataset.to_table()


def test_scan_without_a_commit_has_no_rows(cli):
    with pytest.raises(UsageError, match="holds no scan"):
        tda.read_scores(cli.root / "scan")
    assert "holds no scan" in invoke_command(compact, cli.root / "scan", status=2)
    cli.write_input("a.jsonl", encode_texts(make_texts("human", 20)))
    with StorageMeter(kill_after_writes=6):
        cli.run_scan()
    assert list((cli.root / "scan/scores").glob("*.parquet"))
    assert tda.read_scores(cli.root / "scan").to_table(["score", "machine_fraction"]).num_rows == 0


def test_process_exits_cleanly_after_a_partial_read(cli):
    cli.write_input("a.jsonl", encode_texts(make_texts("human", 200)))
    cli.run_scan()
    program = f"import tda; print(tda.read_scores({str(cli.root / 'scan')!r}).head(1).num_rows)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60, check=True).stdout == b"1\n"


def test_filter_snapshot_is_that_of_one_run_after_every_write(cli, monkeypatch):
    monkeypatch.chdir(cli.root)
    cli.out = cli.root / "filtered"
    for name in "ab":
        cli.write_input(f"{name}.jsonl", encode_texts([f"{text} {name}" for text in MIXED]))
    cli.run_scan()
    cli.run_filter()
    (cli.input / "b.jsonl").rename(cli.input / "c.jsonl")
    cli.run_scan("--fpr", "0.2")
    observed = []
    for write_count in range(100):
        with StorageMeter(kill_after_writes=write_count) as meter:
            cli.run_filter()
        entries = map(json.loads, (cli.out / ".tda-snapshot.jsonl").read_text().splitlines())
        assert sum(len((cli.out / entry["path"]).read_text().splitlines()) for entry in entries) == 6
        observed += run_sql("docs/filtering.md", ".tda-snapshot.jsonl")
        if not meter.is_killed:
            break
    assert list(dict.fromkeys(observed)) == [(4,), (2,)]
    assert set(cli.read_exported_files()) == {f"{side}/{name}.jsonl" for side in ("kept", "removed") for name in "ac"}


def test_compressed_file_raises_no_second_alert_and_is_kept_once(cli):
    cli.write_input("a.jsonl", encode_texts(MIXED))
    cli.run_scan("--fail-above", "0.25", status=3)
    cli.run_filter()
    (cli.input / "a.jsonl").unlink()
    cli.write_input("a.jsonl.gz", gzip.compress(encode_texts(MIXED)))
    assert cli.run_scan("--fail-above", "0.25")["added"]["rows"] == 0
    assert "Files renamed or compressed: 1." in cli.console_output

    (cli.input / "a.jsonl.gz").rename(cli.root / "elsewhere")
    cli.run_filter(status=1)
    assert set(cli.read_exported_files()) == {"kept/a.jsonl", "removed/a.jsonl"}
    (cli.root / "elsewhere").rename(cli.input / "a.jsonl.gz")
    assert "2 kept rows and 1 removed" in cli.run_filter()
    assert set(cli.read_exported_files()) == {"kept/a.jsonl.gz", "removed/a.jsonl.gz"}


def test_rotated_rows_are_kept_once_while_the_new_log_grows(cli):
    cli.write_input("log.jsonl", encode_texts(MIXED))
    cli.run_scan()
    cli.run_filter()
    (cli.input / "log.jsonl").rename(cli.input / "log.1.jsonl")
    cli.write_input("log.jsonl", encode_texts(["human 2"]))
    cli.run_scan()
    cli.write_input("log.jsonl", encode_texts(["human 2", "human 3"]))
    assert "changed since the scan" in cli.run_filter(status=1)
    assert set(cli.read_exported_files()) == {"kept/log.1.jsonl", "removed/log.1.jsonl"}


def test_renamed_files_of_a_sample_are_filtered_once(cli):
    files = {"large.jsonl": make_texts("machine", 200)} | {f"{index}.jsonl": [f"human {index}"] for index in range(4)}
    for name, texts in files.items():
        cli.write_input(name, encode_texts(texts))
    cli.run_scan("--sample", "0.1")
    cli.run_filter()
    expected = {path.replace("/", "/new-"): content for path, content in cli.read_exported_files().items()}
    for name in files:
        (cli.input / name).rename(cli.input / f"new-{name}")
    cli.run_scan("--sample", "0.1")
    cli.run_filter()
    assert cli.read_exported_files() == expected


def test_added_column_keeps_copies_of_deleted_and_unlisted_inputs_valid(cli):
    for name in ("deleted", "listed", "unlisted"):
        cli.write_input(f"{name}.jsonl", f'{{"text": "maybe {name}", "url": "u"}}\n'.encode())
    cli.run_scan()
    cli.run_filter()
    (cli.input / "deleted.jsonl").unlink()
    cli.run_scan("--keep", "url", inputs=cli.input / "listed.jsonl")
    assert "1 written, 2 unchanged" in cli.run_filter()
    (cli.out / "kept/unlisted.jsonl").unlink()
    assert "1 written, 2 unchanged" in cli.run_filter()


@pytest.mark.parametrize("change", ["shard deleted", "input rewritten"])
def test_filter_keeps_the_only_copy_of_a_deleted_input(cli, change):
    cli.write_input("a.jsonl", encode_texts(MIXED))
    cli.run_scan()
    cli.run_filter()
    expected = cli.read_exported_files()
    if change == "shard deleted":
        next((cli.root / "scan/scores").iterdir()).unlink()
    else:
        cli.write_input("a.jsonl", encode_texts(["human 2"]))
        cli.run_scan()
    (cli.input / "a.jsonl").unlink()
    cli.write_input("b.jsonl", encode_texts(["human 3"]))
    cli.run_scan()
    cli.run_filter(status=1)
    assert expected.items() <= cli.read_exported_files().items()
