"""Test spans from training to the exports, with a tiny encoder."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow.parquet as pq
import pytest
from datatrove.data import Document

import tda
from tda.cli.commands.explain import explain, score
from tda.cli.commands.export import export, filter_
from tda.cli.commands.scan import scan
from tda.cli.commands.train import calibrate, train
from tda.detectors.file import save_detector
from tda.errors import UsageError
from tda.integrations.datatrove import MachineTextFilter
from tests.support import tiny_models
from tests.support.datasets.synthetic_scans import ScanOutputBuilder, make_calibration, make_score_rows
from tests.support.scan_harness import invoke_command

pytestmark = pytest.mark.extended

run_command = partial(invoke_command, status=0)
HUMAN, MACHINE = tiny_models.make_article(9000, 15), tiny_models.make_article(9000, 7, "machine")
TEXTS = [HUMAN, f"{HUMAN} {MACHINE}", MACHINE, "the river"]


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def assert_machine_passage(text, spans):
    """The tiny encoder's token scores are imprecise within a window, so a span may have three more sentences a side."""
    [span] = spans
    before, machine, after = text[span["start"] : span["end"]].partition(MACHINE)
    assert machine
    assert max(before.count("."), after.count(".")) <= 3
    assert (text[span["start"]].isupper(), text[span["end"] - 1]) == (True, ".")


@pytest.fixture(scope="module")
def directory(tmp_path_factory, tiny_encoder):
    """Has the detectors `trained` and `calibrated`, and `spans-only`, which flags no document, and its `scan`."""
    path = tmp_path_factory.mktemp("spans")
    rows = [
        {"text": tiny_models.make_article(index, 6, label), "label": label, "split": split}
        for split, indices, labels in [
            ("train", range(40), tiny_models.WORDS),
            ("validation", range(40, 60), tiny_models.WORDS),
            ("test", range(60, 70), ["machine"]),
            ("test", range(60, 170), ["human"]),
        ]
        for index in indices
        for label in labels
    ]
    model_options = ("--encoder", tiny_encoder, "--precision=float32", "--window-tokens=48", "--learning-rates=0.01")
    labelled = write_rows(path / "labelled.jsonl", rows)
    run_command(train, labelled, "--out", path / "trained", "--method=default", "--epochs=60", *model_options)
    humans = write_rows(path / "humans.jsonl", [{"text": tiny_models.make_article(1000 + n, 22)} for n in range(250)])
    run_command(calibrate, humans, "--detector", path / "trained", "--out", path / "calibrated")
    dump = write_rows(path / "dump.jsonl", [{"id": str(index), "text": text} for index, text in enumerate(TEXTS)])
    detector = tda.load_detector(path / "calibrated")
    calibration = replace(make_calibration(news=np.linspace(100, 200, 99)), spans=detector.calibration.spans)
    save_detector(replace(detector, calibration=calibration), path / "spans-only")
    run_command(scan, dump, "--detector", path / "spans-only", "--out", path / "scan")
    return path


def test_train_and_calibrate_fit_the_span_calibration(directory):
    counts = [tda.load_detector(directory / name).calibration.spans.text_count for name in ("trained", "calibrated")]
    assert counts == [110, 250]


def test_scan_and_python_interface_find_the_same_spans(directory):
    stored = pq.read_table(directory / "scan/scores")
    for table in (stored, tda.load_detector(directory / "calibrated").score(TEXTS)):
        human, mixed, machine, unscored = table["spans"].to_pylist()
        assert (human, unscored) == ([], None)
        assert_machine_passage(TEXTS[1], mixed)
        assert_machine_passage(MACHINE, machine)
        mixed_fraction = (mixed[0]["end"] - mixed[0]["start"]) / len(TEXTS[1])
        assert table["machine_fraction"].to_pylist() == [0, pytest.approx(mixed_fraction), 1, None]
    assert stored.column_names[-3:] == ["windows", "spans", "machine_fraction"]


def test_filter_removes_rows_above_the_machine_fraction(directory, tmp_path):
    def filter_ids(*options):
        run_command(filter_, directory / "scan", "--out", tmp_path, *options)
        return [json.loads(line)["id"] for line in (tmp_path / "kept/dump.jsonl").read_text().splitlines()]

    assert filter_ids("--max-machine-fraction", "0") == ["0", "3"]
    assert filter_ids("--max-machine-fraction", "0.9") == ["0", "1", "3"]
    assert filter_ids() == ["0", "1", "2", "3"]


def test_exports_contain_the_spans(directory, tmp_path):
    for name, path in [("jsonl", "scores.jsonl"), ("csv", "scores.csv"), ("dolma", "attributes")]:
        run_command(export, directory / "scan", "--format", name, "--out", tmp_path / path)
    row, line = (
        json.loads((tmp_path / path).read_text().splitlines()[1]) for path in ("scores.jsonl", "attributes/dump.jsonl")
    )
    assert_machine_passage(TEXTS[1], row["spans"])
    assert line["attributes"]["tda__span_score"] == [pytest.approx(list(row["spans"][0].values()))]
    assert line["attributes"]["tda__machine_fraction"] == [pytest.approx([0, len(TEXTS[1]), row["machine_fraction"]])]
    assert (tmp_path / "scores.csv").read_text().splitlines()[0].endswith('"flagged","machine_fraction"')


def test_score_searches_windows_that_the_verdict_skips(directory, monkeypatch):
    options = ("--detector", directory / "calibrated", "--max-windows=1", f"{HUMAN} {MACHINE} {HUMAN}")
    verdict = json.loads(run_command(score, "--json", *options))
    assert (len(verdict["windows"]), verdict["flagged"]) == (1, False)
    assert_machine_passage(options[-1], verdict["spans"])
    output = run_command(score, *options)
    assert output.startswith("Contains machine text")
    assert "characters {start:,} to {end:,}".format(**verdict["spans"][0]) in output
    assert "The search covered" not in output
    monkeypatch.setattr("tda.detectors.scored_text.MAX_SEARCHED_WINDOWS", 2)
    assert "The search covered 2 evenly spaced windows" in run_command(score, *options)


def test_page_highlights_the_spans_under_the_chart(directory, tmp_path, browser):
    markup = "<b>&amp;</b>"
    text = f"{markup} {HUMAN}\n\n{MACHINE} {HUMAN}"
    run_command(explain, "--detector", directory / "calibrated", "--out", tmp_path / "page.html", text)
    browser.open_page(tmp_path / "page.html", width=375)
    assert browser.get_properties("#text", "textContent") == [text]
    [highlighted] = browser.get_properties("#text mark", "textContent")
    start = text.index(highlighted)
    assert_machine_passage(text, [{"start": start, "end": start + len(highlighted)}])
    plot, band, quote = (browser.find_element(selector).rect for selector in (".plot", ".plot .span", "#text"))
    assert (band["x"] - plot["x"]) / plot["width"] == pytest.approx(start / len(text), abs=0.01)
    assert plot["y"] < quote["y"] < browser.find_element(".words").rect["y"]
    assert (browser.pop_errors(), browser.has_horizontal_overflow()) == ([], False)


def test_datatrove_step_drops_documents_by_machine_fraction(directory):
    step = MachineTextFilter(directory / "spans-only", max_machine_fraction=0.1)
    documents = [Document(text, str(index)) for index, text in enumerate(TEXTS)]
    assert step.filter_batch(documents) == [True, (False, "machine_spans"), (False, "machine_spans"), True]
    assert documents[2].metadata["tda_machine_fraction"] == 1
    with pytest.raises(UsageError, match="no token scores"):
        MachineTextFilter("fast", max_machine_fraction=0.1)


def test_filter_option_is_refused_with_the_cause(directory, tmp_path):
    def get_error(name, value="0.5"):
        return run_command(
            filter_, tmp_path / name, "--out", tmp_path / "out", "--max-machine-fraction", value, status=2
        )

    detector = tda.load_detector(directory / "calibrated")
    save_detector(replace(detector, calibration=replace(detector.calibration, spans=None)), tmp_path / "detector")
    for name, uri in [("no-calibration", tmp_path / "detector"), ("no-token-scores", "fast")]:
        run_command(scan, directory / "dump.jsonl", "--detector", uri, "--out", tmp_path / name)
        assert pq.read_table(tmp_path / name / "scores")["machine_fraction"].null_count == len(TEXTS)
    ScanOutputBuilder(tmp_path / "old").add_shard(make_score_rows("a.jsonl", [1])).finish_run()
    assert "no span calibration" in get_error("no-calibration")
    assert "no token scores" in get_error("no-token-scores")
    assert "created by a release without them" in get_error("old")
    assert "from 0 to 1" in get_error("old", "nan")
    assert not (tmp_path / "out").exists()

    # A new calibration gives spans to the stored rows, without scoring them again.
    run_command(
        scan, directory / "dump.jsonl", "--detector", directory / "calibrated", "--out", tmp_path / "no-calibration"
    )
    assert pq.read_table(tmp_path / "no-calibration/scores")["machine_fraction"].to_pylist()[2] == 1
