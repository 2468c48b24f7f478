"""The shortcut check of `tda train` and `tda flow`. Synthetic features replace the encoder."""

import json
import subprocess
import sys

import pytest

from tda.cli.commands.train import flow, train
from tda.corpus.documents import Document
from tda.corpus.statistics.shortcut_check import build_shortcut_notes
from tda.detectors.dataset import FeatureSource
from tests.corpus.test_statistics import make_texts
from tests.support.datasets.sample_files import build_json_lines
from tests.support.datasets.synthetic_features import make_rows, write_extraction
from tests.support.scan_harness import invoke_command


@pytest.fixture
def extraction(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tda.cli.commands.train.report_evaluation", lambda *_: None)
    uri = str(tmp_path / "extracted")
    write_extraction(uri, make_rows(120))
    monkeypatch.setattr("tda.workflows.train.labelled.collect_features", lambda *_: [FeatureSource(uri, None, None)])
    return uri


def test_shortcut_note_is_printed_and_stored_with_metrics(tmp_path, extraction):
    records = [{"text": text, "label": "human"} for text in make_texts(0, 60)]
    records += [{"text": text, "label": "machine", "generator": "a\x1b"} for text in make_texts(1, 60, (60, 90))]
    (tmp_path / "corpus.jsonl").write_bytes(build_json_lines(records))
    printed = invoke_command(flow, "corpus.jsonl", "--out", "results", status=0)
    note = json.loads((tmp_path / "results/metrics.json").read_text())["notes"][-1]
    assert note.startswith('A shortcut may inflate these figures. The cue "length in')
    assert r"tells a\x1b from human text" in note
    assert f"Note: {note}" in " ".join(printed.split())


def test_shortcut_check_skips_stored_features(tmp_path, extraction):
    for seed, name in enumerate(("human", "machine")):
        (tmp_path / f"{name}.jsonl").write_bytes(build_json_lines({"text": text} for text in make_texts(seed, 60)))
    arguments = (extraction, "--human", "human.jsonl", "--machine", "machine.jsonl", "--out", "detector")
    assert "The shortcut check found no" in invoke_command(train, *arguments, status=0)
    assert "shortcut check" not in invoke_command(train, extraction, "--out", "detector", status=0)


def test_shortcut_note_lists_generators_with_too_few_texts():
    documents = [Document("", text, "human") for text in make_texts(0, 60)]
    documents += [Document("", text, "machine", generator="rare") for text in make_texts(1, 5)]
    [note] = build_shortcut_notes(documents)
    assert note.endswith("so it skipped: rare.")


def test_shortcut_check_needs_no_extra():
    script = "import sys; sys.modules['yake'] = None; import tda.corpus.statistics.shortcut_check"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr == ""
