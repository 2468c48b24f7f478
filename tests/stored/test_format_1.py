"""Test that the fixtures in `format-1` still load, resume and score as they did when `make.py` wrote them."""

import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import tda
from tda.cli import main
from tda.detectors.assessment import evaluate
from tda.detectors.data.texts import LabelledTextTokenizer
from tda.detectors.dataset import FeatureSource
from tda.detectors.file import SUPERSEDED_HASHES
from tda.detectors.training import train
from tda.encoder.models.bert import Encoder
from tda.encoder.models.token_states import compute_token_nodes
from tda.io.storage import get_storage
from tda.pipeline.state.store import OutputDirectory, StateFile
from tda.text.passages import PassageSplitter
from tda.workflows.extract.token_states import open_stored_nodes
from tda.workflows.scan.alerts import ALERT_STATUS
from tests.stored.make import GENERATE, ROOT, SCRAPE, describe_detector
from tests.support import tiny_models
from tests.support.cli_runner import run_commands

STORED = Path(__file__).with_name("format-1")
ENCODER = STORED / "encoder"
EXPECTED = json.loads((STORED / "expected.json").read_text())
SCORES = pq.read_table(STORED / "scan/scores")


class FixtureBucket:
    """Upload fixtures to the S3 URIs at which they were written, and run commands on them."""

    def __init__(self, endpoint):
        self.endpoint, self.storage = endpoint, get_storage(ROOT, endpoint)
        self.storage.delete_files([file.uri for file in self.storage.list_files(ROOT)])

    def upload_fixtures(self, *names):
        for path in (
            entry for name in names for entry in [STORED / name, *(STORED / name).rglob("*")] if entry.is_file()
        ):
            self.storage.write(f"{ROOT}/{path.relative_to(STORED)}", path.read_bytes())

    def read_file(self, name):
        return self.storage.read(f"{ROOT}/{name}")[0]

    def append_content(self, name, content):
        self.storage.write(f"{ROOT}/{name}", self.read_file(name) + content)

    def get_output(self, name, kind):
        return OutputDirectory(f"{ROOT}/{name}", kind, self.endpoint)

    def read_summary(self, name, kind):
        return StateFile(self.get_output(name, kind)).read_last_summary()

    def build_command(self, *arguments):
        return [*arguments, "--input-endpoint", self.endpoint, "--output-endpoint", self.endpoint]

    def run_command(self, *arguments, status=0):
        return run_cli(*self.build_command(*arguments), status=status)


@pytest.fixture
def bucket(s3_server):
    return FixtureBucket(s3_server.endpoint)


def run_cli(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    assert "starting Ray" not in result.output
    assert "Warning" not in result.output
    return result.output


@pytest.mark.parametrize("method", EXPECTED["detectors"])
def test_stored_detector_keeps_its_scores(method):
    actual = describe_detector(tda.load_detector(STORED / "detectors" / method), EXPECTED["texts"], ENCODER)
    expected = EXPECTED["detectors"][method]
    assert actual["weights_hash"] == expected["weights_hash"]
    assert actual["window_scores"] == pytest.approx(expected["window_scores"], rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("method", ["slor", "finetune", "gcn"])
def test_stored_baseline_gives_similar_scores_in_bfloat16(method):
    actual = describe_detector(tda.load_detector(STORED / "detectors" / method), EXPECTED["texts"], ENCODER, "bfloat16")
    assert actual["window_scores"] == pytest.approx(EXPECTED["detectors"][method]["window_scores"], abs=0.3)


def test_stored_features_train_and_keep_their_metrics():
    sources = [FeatureSource(STORED / "extraction")]
    metrics = evaluate(tda.load_detector(STORED / "detectors/linear"), sources).to_json()
    expected = json.loads((STORED / "evaluation/metrics.json").read_text())
    assert expected.keys() <= metrics.keys()
    for name in ("rows", "auroc", "confusion_matrix", "flagged", "detector"):
        assert metrics[name] == expected[name]
    assert sum(size.human + size.machine for size in train(sources).sizes.values()) == 12


def test_stored_evaluation_is_reported(tmp_path):
    run_cli("report", STORED / "evaluation", "--out", tmp_path / "report.html")
    assert "91.7%" in (tmp_path / "report.html").read_text()


def test_stored_scan_is_reported_and_exported(bucket, tmp_path):
    bucket.upload_fixtures("dump", "scan")
    bucket.run_command("report", f"{ROOT}/scan", "--by", "site", "--excerpts", "--out", tmp_path / "report.html")
    assert EXPECTED["texts"][1][:40] in (tmp_path / "report.html").read_text()

    bucket.run_command("export", f"{ROOT}/scan", "--format", "csv", "--out", tmp_path / "scores.csv")
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    assert [(row["id"], row["status"]) for row in rows[3:6]] == [
        ("d103", "ok"),
        ("007", "too_short"),
        ("blank", "empty"),
    ]
    for name in ("score", "p_value"):
        assert [float(row[name]) for row in rows[:4]] == pytest.approx(SCORES[name].to_pylist()[:4])


def test_unchanged_inputs_are_not_reprocessed(bucket):
    bucket.upload_fixtures("dump", "labelled.jsonl", "scan", "extraction", "filtered", "dolma")
    assert "0 read, 1 unchanged" in bucket.run_command(
        "scan", f"{ROOT}/dump", "--keep", "site", "--out", f"{ROOT}/scan"
    )
    summary = bucket.read_summary("scan", "scores")
    assert (summary["rows"], summary["flagged"], summary["added"]["rows"]) == (7, 2, 0)
    assert summary["shards_added"] == summary["shards_removed"] == summary["shards_with_new_verdicts"] == []

    assert "0 read, 1 unchanged" in bucket.run_command(
        "extract", f"{ROOT}/labelled.jsonl", "--out", f"{ROOT}/extraction"
    )
    assert "0 written, 1 unchanged" in bucket.run_command("filter", f"{ROOT}/scan", "--out", f"{ROOT}/filtered")
    assert "0 written, 1 unchanged" in bucket.run_command(
        "export", f"{ROOT}/scan", "--format", "dolma", "--out", f"{ROOT}/dolma"
    )


def test_scan_keeps_superseded_shipped_detector(bucket, monkeypatch):
    bucket.upload_fixtures("dump", "scan")
    scan = ("scan", f"{ROOT}/dump", "--keep", "site", "--out", f"{ROOT}/scan", "--detector")
    monkeypatch.setitem(SUPERSEDED_HASHES, "default", (EXPECTED["detectors"]["linear"]["weights_hash"],))
    output = bucket.run_command(*scan, "default")
    assert output.count("tda now ships a newer `default`") == 1
    assert "0 read, 1 unchanged" in output
    assert (
        bucket.read_file("scan/state/detector/detector.json")
        == (STORED / "scan/state/detector/detector.json").read_bytes()
    )
    assert "the detector's weights" in bucket.run_command(*scan, "thorough", status=2)


def test_undelivered_alert_is_raised_once(bucket):
    bucket.upload_fixtures("dump", "scan")
    scan = ("scan", f"{ROOT}/dump", "--keep", "site", "--fail-above", 0.1, "--out", f"{ROOT}/scan")
    bucket.run_command(*scan, status=ALERT_STATUS)
    assert bucket.read_summary("scan", "scores")["alert"] == {"limit": 0.1, "share": 0.5, "raised": True}
    bucket.run_command(*scan)


def test_corpus_is_rebuilt_from_work_directory(bucket):
    bucket.upload_fixtures("passages.jsonl", "generated.jsonl.work", "pages", "articles.jsonl.work")
    assert "2 human and 2 machine" in bucket.run_command(*GENERATE.split())
    assert "reused from earlier runs: 1" in bucket.run_command(*SCRAPE.split())
    for name in ("generated.jsonl", "articles.jsonl"):
        assert bucket.read_file(name) == (STORED / name).read_bytes()


def test_only_appended_rows_are_computed_and_match_stored_rows(bucket):
    bucket.upload_fixtures("dump", "labelled.jsonl", "scan", "extraction")
    for name, [row] in (("dump/a.jsonl", tiny_models.make_rows([101])), ("labelled.jsonl", tiny_models.make_rows([1]))):
        # An identical text would be copied from its stored row. The tab prevents that, and cleanup removes it.
        bucket.append_content(name, json.dumps(row | {"text": row["text"].replace(" ", "\t", 1)}).encode())
    options = ("--encoder", ENCODER, "--cpus", 1)
    run_commands(
        bucket.build_command("scan", f"{ROOT}/dump", "--keep", "site", "--out", f"{ROOT}/scan", *options),
        bucket.build_command("extract", f"{ROOT}/labelled.jsonl", "--out", f"{ROOT}/extraction", *options),
    )

    def read_repeated_and_stored_rows(name, kind):
        assert bucket.read_summary(name, kind)["work"]["rows_scored"] == 1
        shards = bucket.get_output(name, kind).list_shards()
        table = pa.concat_tables(
            pq.read_table(pa.BufferReader(bucket.read_file(f"{name}/{kind}/{entry}"))) for entry in shards
        )
        *stored, repeated = table.sort_by("row").to_pylist()
        assert stored == pq.read_table(STORED / name / kind).to_pylist()
        return repeated, stored[1]

    new, old = read_repeated_and_stored_rows("scan", "scores")
    assert (new["score"], new["flagged"]) == (pytest.approx(old["score"], abs=1e-3), old["flagged"])
    new, old = read_repeated_and_stored_rows("extraction", "features")
    assert new["text_hash"] == old["text_hash"]
    for name, values in old["windows"][0].items():
        assert new["windows"][0][name] == pytest.approx(values, rel=1e-3, abs=1e-4), name


def test_stored_token_states_match_encoder():
    with open_stored_nodes(OutputDirectory(str(STORED / "token-states"), "states")) as store:
        window_splitter = LabelledTextTokenizer(str(ENCODER), store.extraction.windows, "float32", PassageSplitter)
        tokens = window_splitter.tokenize_texts(EXPECTED["texts"], np.zeros(2, bool)).tokens
        stored, fresh = (
            np.concatenate(store.get_windows(tokens)[:]),
            compute_token_nodes(Encoder(str(ENCODER), "float32"), tokens),
        )
    for name in stored.dtype.names:
        np.testing.assert_allclose(stored[name], np.concatenate(fresh)[name], atol=5e-3, err_msg=name)


def test_stored_survey_key_scores_its_responses(tmp_path):
    (tmp_path / "key.json").write_bytes((STORED / "survey/key.json").read_bytes())
    run_cli("study", "survey", "--answers", STORED / "survey/answers.json", "--out", tmp_path)
    assert json.loads((tmp_path / "survey.json").read_text())["metrics"]["respondents"]["accuracy"] == 0.75
