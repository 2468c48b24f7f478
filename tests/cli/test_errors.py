"""Error messages for invalid usage, and behaviour when standard output fails."""

import os
import re
import shlex
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner

from tda.cli import main
from tests.support import tiny_models
from tests.support.cli_runner import TDA, find_command


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts.jsonl").write_bytes(tiny_models.make_json_lines(range(10)))
    (tmp_path / "essay.rtf").write_bytes(b"rich text\n\x00\xff")
    (tmp_path / "empty").mkdir()


def get_error_message(line, status):
    """Run `line` and return its error message, which may suggest only options that the command has."""
    words = shlex.split(line)
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (status, ""), result.output
    message = result.stderr.partition("Error: ")[2]
    flags = {flag for parameter in find_command(*words)[0].params for flag in parameter.opts}
    assert set(re.findall(r"--[a-z-]+", message)) <= flags
    return message


@pytest.mark.parametrize(
    ("line", "cause", "fix"),
    [
        ("scan missing --out out", "missing matches no file", "Check the path"),
        ("scan gs://bucket/key --out out", "gs:// paths are not supported", "s3://bucket/key"),
        ("scan texts.jsonl --out texts.jsonl", "texts.jsonl is a file", "Pass a directory"),
        ("scan texts.jsonl --out out --fpr 5%", "'5%' is not a fraction", "0.05"),
        ("scan texts.jsonl --out out --fpr 5", "between 0 and 1", "0.01"),
        ("scan texts.jsonl --out out --detector thorogh", "is not a detector", "default, thorough, fast"),
        ("scan texts.jsonl --out out --text-key body", 'no column "body"', "id, text, label"),
        ("scan texts.jsonl --out out --settings missing.toml", "cannot read missing.toml", "Pass a local file"),
        ("report empty", "holds no scan", "the --out of `tda scan`"),
        ("report empty --out empty", "empty is a directory", "Pass a file path"),
        ("filter empty --out out", "holds no scan", "`tda scan`"),
        ("export empty --format csv --out scores.csv", "holds no scan", "`tda scan`"),
        ("score --file essay.rtf", "cannot detect the format", ".txt"),
        ("score --file missing.txt", "there is no file", "Check the path"),
        ("train --out out", "no inputs were specified", "--human and --machine"),
        ("train texts.jsonl --out out --work texts.jsonl", "texts.jsonl is a file", "Pass a directory"),
        ("evaluate texts.jsonl --out texts.jsonl", "texts.jsonl is a file", "Pass a directory"),
        ("corpus clean texts.jsonl --out empty", "empty is a directory", "Pass a file path"),
        ("study detection texts.jsonl --out texts.jsonl", "texts.jsonl is a file", "Pass a directory"),
    ],
)
def test_usage_error_states_cause_and_fix_and_writes_nothing(line, cause, fix, tmp_path):
    before = set(tmp_path.rglob("*"))
    message = get_error_message(line, status=2)
    assert cause in message
    assert fix in message
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "line",
    [
        "scan s3://missing/in --out out",
        "scan texts.jsonl --out s3://missing/out",
        "report s3://missing/scan",
        "filter s3://missing/scan --out out",
        "train texts.jsonl --out s3://missing/detector",
    ],
)
def test_missing_bucket_is_reported(line, s3):
    message = get_error_message(f"{line} --input-endpoint {s3.endpoint} --output-endpoint {s3.endpoint}", status=1)
    assert "s3://missing/" in message
    assert "no such bucket" in message


def test_missing_credentials_are_reported(s3, monkeypatch):
    uri = s3.put("essay.txt", b"private")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "no AWS credentials were found" in get_error_message(
        f"score --file {uri} --input-endpoint {s3.endpoint}", status=1
    )


def test_deleted_working_directory_is_reported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "empty")
    (tmp_path / "empty").rmdir()
    assert "Check the working directory" in get_error_message("report scan", status=1)


@contextmanager
def open_closed_pipe():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "wb") as stream:
        yield stream


def run_dry_scan(**streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run([*TDA, "scan", ".", "--out", "out", "--dry-run"], timeout=400, **streams)


def test_closed_stdout_pipe_is_ignored():
    with open_closed_pipe() as stream:
        result = run_dry_scan(stdout=stream)
    assert result.returncode == 0
    assert re.fullmatch(rb"Files: 1 to read[^\n]*\nSkipped: [^\n]*\n", result.stderr)


def test_full_disk_on_stdout_is_reported():
    with Path("/dev/full").open("wb") as stream:
        result = run_dry_scan(stdout=stream)
    assert result.returncode == 1
    assert result.stderr == b"Error: cannot write to standard output: No space left on device. Redirect it.\n"


def test_unencodable_file_name_is_escaped(tmp_path):
    (tmp_path / "texts.jsonl").rename(tmp_path / "caf\u00e9-\u6587.jsonl")
    result = run_dry_scan(env=os.environ | {"PYTHONIOENCODING": "latin-1"})
    assert result.stdout.endswith(b"/caf\xe9-\\u6587.jsonl\n")
