"""Run the manual's main examples verbatim, with the real models and an S3 server on loopback."""

import ast
import csv
import gzip
import json
import shutil
from contextlib import chdir
from pathlib import Path

import duckdb
import pytest

import tda
from tests.support import prose
from tests.support.cli_runner import read_last_summary, run_commands
from tests.support.datasets import manual_texts
from tests.support.manual_parser import find_block, parse_calls, run_python
from tests.support.pipeline_harness import read_stored_table

pytestmark = pytest.mark.slow

BUCKET = "bucket"
DUMP = [
    {
        "id": row["id"],
        "text": row["text"],
        "url": f"https://{row['label']}.example/{row['id']}",
        "date": "2026-05-01",
    }
    for row in [
        *manual_texts.generate_rows(range(4700, 4712)),
        {"id": "essay", "text": prose.MACHINE, "label": "machine"},
        {"id": "code", "text": prose.CODE, "label": "human"},
    ]
]
HUMANS = manual_texts.generate_rows(range(1000, 1220, 2))


def encode_json_lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def read_lines(path):
    return [json.loads(line) for line in gzip.decompress(Path(path).read_bytes()).splitlines()]


def run_shell_block(page, fragment, *extra_commands):
    """Run the shell block of `page` that contains `fragment`, then `extra_commands`, and return their outputs."""
    calls = parse_calls(find_block(page, "sh", fragment))
    stdin_text = "".join(Path(call.stdin_path).read_text() for call in calls if call.stdin_path)
    return run_commands(*(call.words for call in calls), *extra_commands, stdin_text=stdin_text)


@pytest.fixture(scope="module")
def s3_client(s3_server):
    s3_server.client.create_bucket(Bucket=BUCKET)
    s3_server.client.put_object(Bucket=BUCKET, Key="dumps/day-1.jsonl.gz", Body=gzip.compress(encode_json_lines(DUMP)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", s3_server.endpoint)
        yield s3_server.client


@pytest.fixture(scope="module")
def readme_directory(s3_client, tmp_path_factory):
    directory = tmp_path_factory.mktemp("readme")
    (directory / "essay.txt").write_text(prose.MACHINE)
    (directory / "labelled.jsonl").write_bytes(encode_json_lines(manual_texts.generate_rows(range(100))))
    (directory / "our-human-texts").mkdir()
    for row in HUMANS:
        (directory / "our-human-texts" / f"{row['id']}.txt").write_text(row["text"])
    with chdir(directory):
        run_shell_block("README.md", "tda scan s3://")
    return directory


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def scores(readme_directory):
    """Copy the README's scan to the working directory, and return its rows by id."""
    shutil.copytree(readme_directory / "scan", "scan")
    return {row["id"]: row for row in read_stored_table(str(readme_directory / "scan")).to_pylist()}


def test_readme_commands(readme_directory, scores):
    assert [scores[row["id"]]["status"] for row in DUMP] == ["ok"] * 13 + ["unsupported"]
    assert read_last_summary(readme_directory / "scan")["complete"]
    assert "Scan report" in (readme_directory / "scan/report.html").read_text()
    assert read_lines(readme_directory / "filtered/kept/day-1.jsonl.gz") == [
        r for r in DUMP if not scores[r["id"]]["flagged"]
    ]
    assert read_lines(readme_directory / "filtered/removed/day-1.jsonl.gz") == [
        r for r in DUMP if scores[r["id"]]["flagged"]
    ]
    assert "Community gardens offer" in (readme_directory / "explanation.html").read_text()
    assert tda.load_detector(readme_directory / "ours").calibration.text_count == len(HUMANS)
    unseen = tda.load_detector(readme_directory / "detector").score(
        [row["text"] for row in manual_texts.generate_rows(range(500, 510))]
    )
    assert [score > 0 for score in unseen["score"].to_pylist()] == [False, True] * 5


def test_readme_python_example():
    Path("essay.txt").write_text(prose.MACHINE)
    variables, values = {}, []
    for statement in ast.parse(find_block("README.md", "python", "load_detector")).body:
        if isinstance(statement, ast.Expr):
            values.append(eval(ast.unparse(statement), variables))
        else:
            exec(ast.unparse(statement), variables)
    table, features = values
    assert table.num_rows == 1
    assert features.shape == (1, 144 * 63)


def test_scan_to_s3_and_sql_query_examples(s3_client):
    run_shell_block("docs/scanning.md", "--out s3://bucket/scan")
    Path("scan/scores").mkdir(parents=True)
    for shard in s3_client.list_objects_v2(Bucket=BUCKET, Prefix="scan/scores/")["Contents"]:
        s3_client.download_file(BUCKET, shard["Key"], shard["Key"])
    flagged = duckdb.sql(find_block("docs/scanning.md", "sql", "flagged")).fetchall()
    assert ("essay", "https://machine.example/essay") in [row[:2] for row in flagged]


def test_report_example():
    Path("dump").mkdir()
    Path("dump/day-1.jsonl").write_bytes(encode_json_lines(DUMP))
    run_shell_block("docs/reports.md", "tda report")
    for fragment in ("machine.example", "Community gardens offer"):
        assert fragment in Path("review.html").read_text()
        assert fragment not in Path("scan/report.html").read_text()


def test_filter_and_export_examples(scores):
    run_shell_block("docs/filtering.md", "tda export")
    assert sum(len(read_lines(path)) for path in Path("filtered").glob("*/day-1.jsonl.gz")) == len(DUMP)
    attributes = read_lines("data/attributes/tda/day-1.jsonl.gz")
    with Path("scores.csv").open(newline="", encoding="utf-8-sig") as stream:
        table = list(csv.DictReader(stream))
    assert [row["id"] for row in attributes] == [row["id"] for row in table] == [row["id"] for row in DUMP]
    assert float(table[0]["score"]) == pytest.approx(scores["4700"]["score"])


def test_score_and_explain_examples(scores):
    Path("essay.txt").write_text(prose.MACHINE)
    scored, explained, explained_from_scan = run_shell_block("docs/explaining.md", "tda explain")
    [verdict] = (line for line in scored.splitlines() if ": score " in line)
    assert verdict.startswith("Flagged")
    assert verdict in explained
    assert "The score is the sum of" in explained_from_scan
    assert manual_texts.generate_text(4711, "machine") in Path("4711.html").read_text()


def test_training_examples_in_cli_and_python():
    Path("labelled.jsonl").write_bytes(encode_json_lines(manual_texts.generate_rows(range(60))))
    Path("other-labelled.jsonl").write_bytes(encode_json_lines(manual_texts.generate_rows(range(500, 520))))
    Path("our-human-texts.jsonl").write_bytes(encode_json_lines(HUMANS))
    for name, label in (("essays.csv", "human"), ("generated.csv", "machine")):
        with Path(name).open("w", newline="") as stream:
            csv.writer(stream).writerows(
                [["text"], *([manual_texts.generate_text(index, label)] for index in range(50))]
            )
    run_shell_block("docs/training.md", "tda evaluate", ("extract", "labelled.jsonl", "--out", "extracted"))
    metrics = json.loads(Path("results/metrics.json").read_text())
    assert metrics["rows"] == 20
    assert metrics["auroc"] > 0.9
    assert tda.load_detector("our-detector").calibration.text_count == len(HUMANS)

    shutil.copytree("extracted", "other-extracted")
    variables = run_python("docs/python-api.md", "save_detector")
    assert variables["detector"].weights_hash == variables["result"].detector.weights_hash != metrics["detector"]


def test_sklearn_pipeline_example():
    rows = manual_texts.generate_rows(range(30))
    documents, labels = [row["text"] for row in rows], [row["label"] for row in rows]
    model = run_python("docs/python-api.md", "make_pipeline", texts=documents[:20], labels=labels[:20])["model"]
    assert model.score(documents[20:], labels[20:]) >= 0.9


def test_from_attention_example(capsys):
    run_python("docs/python-api.md", "from_attention")
    expected = find_block("docs/python-api.md", "python", "from_attention").rpartition("# ")[2]
    assert capsys.readouterr().out == expected
