import json

import pytest

from tda.cli import main
from tests.support import tiny_models
from tests.support.datasets.synthetic_features import make_rows, write_extraction
from tests.support.scan_harness import SimulatedKill, simulate_kill


@pytest.fixture(autouse=True)
def abort_before_extraction(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tda.workflows.train.labelled.collect_features", simulate_kill)
    monkeypatch.setattr("tda.workflows.train.labelled.read_texts", simulate_kill)
    monkeypatch.setattr("tda.detectors.methods.text_data.LabelledTextTokenizer", simulate_kill)
    monkeypatch.setattr("tda.corpus.documents.read_documents", simulate_kill)


@pytest.fixture
def get_messages(capsys):
    def run_command(*arguments):
        with pytest.raises(SimulatedKill):
            main(list(arguments), standalone_mode=False)
        return capsys.readouterr().err

    return run_command


def write_labels(path, labels, key="label"):
    records = [{"text": tiny_models.make_text(index), key: label} for index, label in enumerate(labels)]
    path.write_text("".join(f"{json.dumps(record)}\n" for record in [*records, {"text": "", key: labels[0]}]))


@pytest.mark.parametrize(
    "command",
    [
        "train --out detector",
        "train --method tfidf --out detector",
        "evaluate --out results",
        "calibrate --out detector",
        "corpus stats",
        "corpus clean --out passages.jsonl",
    ],
)
def test_numeric_label_mapping_is_printed_before_extraction(tmp_path, get_messages, command):
    write_labels(tmp_path / "a.jsonl", [0, 1.0, None, "1", 1])
    assert "0 is human (1), 1 is machine (3)" in get_messages(*command.split(), "a.jsonl")


def test_label_mapping_is_printed_for_stored_features(tmp_path, get_messages):
    write_extraction(str(tmp_path / "extracted"), make_rows(6, label=lambda index: str(index < 2).lower()))
    messages = get_messages("train", "extracted", "--out", "detector")
    assert "false is human (4), true is machine (2)" in messages


def test_label_mapping_is_omitted_for_unambiguous_labels(tmp_path, get_messages):
    write_labels(tmp_path / "named.jsonl", ["human", "ai"])
    write_labels(tmp_path / "boolean.jsonl", [1, 0], "is_human")
    write_labels(tmp_path / "numeric.jsonl", [1, 0])
    assert not get_messages("train", "named.jsonl", "--human", "numeric.jsonl", "--out", "detector")
    assert not get_messages("train", "boolean.jsonl", "--label-key", "is_human", "--out", "detector")
