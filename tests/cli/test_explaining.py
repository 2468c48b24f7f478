import gzip
import io
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from tda.cli.commands import scan as scanning
from tda.cli.commands.explain import explain, score
from tda.detectors.file import save_detector
from tda.encoder.extractor import EncoderFeatureExtractor
from tda.encoder.models.bert import Encoder
from tda.encoder.settings import ColumnSettings, WindowSettings
from tda.workflows.scan.lookup import fetch_texts
from tests.support import cli_runner, tiny_models
from tests.support.datasets.sample_files import DOCUMENT_BUILDERS, TABLE_BUILDERS
from tests.support.datasets.synthetic_features import COLUMN_NAMES, make_detector
from tests.support.datasets.synthetic_scans import ScanOutputBuilder, make_calibration, make_score_rows

TEXTS = [tiny_models.make_text(index, words=70) for index in range(4)]
CONTROL_CODES = "a\x1b[2J\u202eb"


@pytest.fixture(scope="module")
def detector(tiny_encoder):
    extraction = EncoderFeatureExtractor(
        Encoder(tiny_encoder), WindowSettings(48), ColumnSettings(), COLUMN_NAMES
    ).extraction
    return make_detector(extraction=extraction, calibration=make_calibration(news=np.linspace(-99, -50, 199)))


@pytest.fixture(autouse=True)
def working_directory(detector, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_detector(detector, "custom")


@pytest.fixture
def scan(detector, tmp_path):
    source = tmp_path / "texts.jsonl"
    source.write_text("".join(f"{json.dumps({'text': text})}\n" for text in TEXTS))
    scores = [*detector.score(TEXTS[:1])["score"].to_pylist(), -70, 0, np.nan]
    rows = make_score_rows(str(source), scores, [CONTROL_CODES, "duplicate", "duplicate", "short"], TEXTS)
    return source, ScanOutputBuilder(tmp_path / "scan", detector).add_shard(rows).finish_run()


def run_command(command, *arguments, status=0, stdin=None):
    result = CliRunner().invoke(command, arguments, input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_score_matches_detector_for_argument_file_and_stdin(detector, tmp_path):
    [row] = detector.score(TEXTS[0]).drop_columns("row").to_pylist()
    content = f"\ufeff{TEXTS[0]}".encode()
    (tmp_path / "essay.txt").write_bytes(content)
    for arguments in ([TEXTS[0]], ["--file", "essay.txt"], []):
        printed = run_command(score, "--detector", "custom", "--json", *arguments, stdin=content)
        assert json.loads(printed) == row | {"fpr": 0.01}
    verdict = f"Flagged as machine text: score {row['score']:+.3f}, p-value 0.005."
    assert run_command(score, "--detector", "custom", TEXTS[0]).startswith(verdict)


def encode_texts(name, texts):
    if name.endswith(".gz"):
        return gzip.compress(encode_texts(name.removesuffix(".gz"), texts))
    records = [{"id": str(index), "text": text} for index, text in enumerate(texts)]
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(records), buffer := io.BytesIO())
        return buffer.getvalue()
    return {
        "a.jsonl": "".join(f"{json.dumps(record)}\n" for record in records),
        "a.json": json.dumps(records, indent=1),
        "a.csv": "\ufeffid,Text\r\n" + "".join(f'{record["id"]},"{record["text"]}"\r\n' for record in records),
        "a.tsv": "text\tid\n" + "".join(f"{record['text']}\t{record['id']}\n" for record in records),
    }[name].encode()


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.tsv", "a.parquet", "a.jsonl.gz", "a.csv.gz"])
def test_score_parses_records_on_stdin(name):
    expected = run_command(score, "--detector", "custom", "--json", TEXTS[0])
    assert run_command(score, "--detector", "custom", "--json", stdin=encode_texts(name, TEXTS[:1])) == expected
    message = run_command(score, "--detector", "custom", "--json", stdin=encode_texts(name, TEXTS[:3]), status=2)
    assert "standard input contains several documents" in message


@pytest.mark.parametrize("name", ["a.html", "a.pdf", "wrapped.json", "a.arrow", "a.zip"])
def test_score_of_stdin_matches_file_for_every_format(tmp_path, name):
    text = TEXTS[0][:150] + "\n" + TEXTS[0][150:300]
    build_table = TABLE_BUILDERS.get(name)
    content = build_table([{"id": "1", "text": text}]) if build_table else DOCUMENT_BUILDERS[name[2:]](text)
    (tmp_path / name).write_bytes(content)
    expected = run_command(score, "--detector", "custom", "--json", "--file", name)
    assert json.loads(expected)["status"] == "ok"
    assert run_command(score, "--detector", "custom", "--json", stdin=content) == expected


def test_encoding_and_records_key_apply_to_stdin():
    content = json.dumps({"a": [{"text": TEXTS[1]}], "b": [{"text": TEXTS[0]}]}).encode("utf-16le")
    printed = run_command(score, "--detector", "custom", "--encoding", "utf-16le", "--records-key", "b", stdin=content)
    assert printed == run_command(score, "--detector", "custom", TEXTS[0])


def test_scan_of_stdin_supports_report_and_explain(detector, tmp_path, embedded_ray):
    printed = run_command(
        scanning.scan, "-", "--detector", "custom", "--out", "piped", stdin=encode_texts("a.csv.gz", TEXTS)
    )
    assert "contains 4 rows: 4 ok" in printed
    assert (tmp_path / "piped/report.html").is_file()
    run_command(explain, "--scan", "piped", "--id", "2")
    assert TEXTS[2][:60] in (tmp_path / "explanation.html").read_text()


def test_text_key_applies_to_stdin():
    stdin = json.dumps({"body": TEXTS[0]})
    assert 'no column "text" in standard input' in run_command(score, "--detector", "custom", stdin=stdin, status=2)
    expected = run_command(score, "--detector", "custom", TEXTS[0])
    assert run_command(score, "--detector", "custom", "--text-key", "body", stdin=stdin) == expected


@pytest.mark.parametrize("start", ["{{draft}} ", "[1] ", "Images, text, sound\n", '"Well," '])
def test_prose_on_stdin_is_one_document_for_any_prefix(start):
    text = start + TEXTS[0]
    assert run_command(score, "--detector", "custom", "--json", stdin=text) == run_command(
        score, "--detector", "custom", "--json", text
    )


@pytest.mark.extended
def test_score_subprocess_prints_only_verdict():
    assert cli_runner.run_cli("score", "--detector", "custom", TEXTS[0]) == run_command(
        score, "--detector", "custom", TEXTS[0]
    )


def test_unscored_text_prints_reason_and_writes_no_page(tmp_path):
    assert (
        run_command(score, "--detector", "custom", "the river")
        == "No score (too_short): 4 tokens; the detector needs 32.\n"
    )
    assert "No score (empty)" in run_command(explain, "--detector", "custom", stdin="", status=1)
    assert not list(tmp_path.glob("*.html"))


def test_text_key_applies_to_file(tmp_path):
    (tmp_path / "essay.json").write_text(json.dumps({"body": TEXTS[0]}))
    assert "Pass --text-key" in run_command(score, "--detector", "custom", "--file", "essay.json", status=2)
    printed = run_command(score, "--detector", "custom", "--file", "essay.json", "--text-key", "body")
    assert printed == run_command(score, "--detector", "custom", TEXTS[0])


def test_explain_overwrites_user_file_only_with_explicit_out(tmp_path):
    (tmp_path / "explanation.html").write_text("user content")
    assert "tda did not write" in run_command(explain, "--detector", "custom", TEXTS[0], status=2)
    assert (tmp_path / "explanation.html").read_text() == "user content"
    run_command(explain, "--detector", "custom", TEXTS[0], "--out", "explanation.html")
    run_command(explain, "--detector", "custom", TEXTS[1])
    assert TEXTS[1][:60] in (tmp_path / "explanation.html").read_text()


def test_explain_uses_detector_of_scan(detector, scan, tmp_path):
    source, _ = scan
    printed = run_command(explain, "--scan", "scan", "--id", CONTROL_CODES)
    contributions = re.findall(r"^ +([+-]\d+\.\d+)  [A-Z]", printed, re.MULTILINE)
    assert sum(map(float, contributions)) == pytest.approx(detector.score(TEXTS[0])["score"][0].as_py(), abs=5.1e-4)
    assert "The scan has" not in printed
    page = (tmp_path / "explanation.html").read_text()
    assert "a\\x1b[2J\\u202eb" in page
    assert "stores no human ranges" in page
    assert "The scan has -70.000, not flagged." in run_command(explain, "--scan", "scan", "--id", f"{source}#1")


def test_explain_with_another_detector_ignores_int8_precision_of_scan(scan):
    _, builder = scan
    builder.state.settings["detector"], builder.state.settings["extraction"]["precision"] = "other", "int8"
    builder.file.save_state()
    assert "Windows:" in run_command(explain, "--scan", "scan", "--id", CONTROL_CODES, "--detector", "custom")


def test_fetch_texts_returns_only_unchanged_rows(scan):
    source, scan_builder = scan
    source.write_text(source.read_text().replace(TEXTS[0], TEXTS[3]))
    row_keys = [(str(source), row) for row in (0, 2, 9)]
    assert fetch_texts(scan_builder.file, [*row_keys, ("/elsewhere", 0)]) == {row_keys[1]: TEXTS[2]}
    assert "was changed or deleted" in run_command(explain, "--scan", "scan", "--id", CONTROL_CODES, status=1)
    source.unlink()
    assert fetch_texts(scan_builder.file, row_keys) == {}


def test_explain_rejects_invalid_arguments(scan):
    for arguments, status, message in [
        (["--scan", "scan", "--id", "duplicate"], 2, "texts.jsonl#1 or "),
        (["--scan", "scan", "--id", "short"], 1, "no score (too_short)"),
        (["--scan", "scan", "--id", f"{CONTROL_CODES}?"], 2, 'no row with the id "a\\x1b[2J\\u202eb?"'),
        (["--scan", "custom", "--id", "1"], 2, "contains no scan"),
        (["--id", "1"], 2, "both --scan and --id"),
        (["texts.jsonl"], 2, "Pass it as --file"),
        (["--file", "texts.jsonl"], 2, "several documents"),
        (["mising.txt"], 2, "Pass it as --file"),
        (["--file", "missing.txt"], 2, "missing.txt"),
        (["text", "--out", "texts.jsonl"], 2, "ends in .html"),
        ([], 2, "not UTF-8"),
    ]:
        assert message in run_command(explain, *arguments, status=status, stdin=b"caf\xe9")
