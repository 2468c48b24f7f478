"""End-to-end tests of the shipped detector and its training recipes."""

import json
import shutil

import numpy as np
import pytest

import tda
from tests.support import prose, tiny_models
from tests.support.cli_runner import read_last_summary, run_cli, run_commands
from tests.support.datasets.synthetic_features import make_rows, write_extraction
from tests.support.pipeline_harness import read_stored_table

pytestmark = pytest.mark.extended


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


@pytest.mark.ray
@pytest.mark.model
def test_scan_with_default_detector_estimates_prevalence(tmp_path):
    texts = [prose.CODE, prose.HUMAN, prose.make_german_text(0), prose.MACHINE]
    log = run_cli(
        "scan", write_rows(tmp_path / "dump.jsonl", [{"text": text} for text in texts]), "--out", tmp_path / "scan"
    )
    table, expected = read_stored_table(str(tmp_path / "scan")), tda.load_detector().score(texts)
    assert table["status"].to_pylist() == ["unsupported", "ok", "unsupported", "ok"]
    assert table["score"].to_numpy() == pytest.approx(expected["score"].to_numpy(), abs=0.1, nan_ok=True)
    estimate = read_last_summary(tmp_path / "scan")["estimate"]
    assert f"Estimated machine text: {estimate['point']:.1%} of the scored rows" in log
    assert estimate["machine_share"][0] < 0.5 < estimate["machine_share"][1]


@pytest.mark.ray
def test_thorough_recipe_trains_on_texts_and_scans_with_moved_models(tmp_path, tiny_encoder, tiny_language_model):
    model = shutil.copytree(tiny_language_model, tmp_path / "model")
    labelled, detector = (
        write_rows(tmp_path / "labelled.jsonl", tiny_models.make_rows(range(200))),
        tmp_path / "detector",
    )
    classifier = tmp_path / "classifier"
    tiny_models.save_encoder(classifier, label_count=2)
    models = ("--encoder", tiny_encoder, "--language-model", model, "--external-classifier", classifier)
    log = run_cli("train", labelled, "--out", detector, "--method=thorough", *models)
    assert "not calibrated" in log
    assert "--hidden-layers" in run_cli(
        "train", labelled, "--out", detector, "--method=default", "--hidden-layers=-2", status=2
    )
    moved_model, moved_classifier = model.rename(tmp_path / "moved"), classifier.rename(tmp_path / "moved-classifier")
    dump = write_rows(tmp_path / "dump.jsonl", tiny_models.make_rows(range(500, 540)))
    scan = ("scan", dump, "--out", tmp_path / "scan")
    locations = ("--language-model", moved_model, "--external-classifier", moved_classifier)
    run_cli(*scan, "--detector", detector, *locations, "--placement", "split")
    scores = read_stored_table(str(tmp_path / "scan"))["score"].to_numpy()
    assert ((scores > 0) == np.arange(40) % 2).mean() > 0.9
    assert "loading the model" not in run_cli(*scan)
    loaded = tda.load_detector(detector, language_model=moved_model, external_classifier=moved_classifier)
    assert {"likelihood.entropy", "external.log_odds"} <= set(loaded.columns)
    assert loaded.score(tiny_models.make_rows([500])[0]["text"])["score"][0].as_py() == pytest.approx(
        scores[0], abs=0.1
    )


@pytest.mark.ray
def test_fast_recipe_trains_calibrates_and_evaluates(tmp_path):
    labelled = write_rows(tmp_path / "labelled.jsonl", tiny_models.make_rows(range(200)))
    humans = write_rows(tmp_path / "humans.jsonl", tiny_models.make_rows(range(1000, 1400, 2)))
    test = write_rows(tmp_path / "test.jsonl", tiny_models.make_rows(range(2000, 2100)))
    run_commands(
        ("train", labelled, "--out", tmp_path / "detector", "--method=fast"),
        ("calibrate", humans, "--detector", tmp_path / "detector", "--out", tmp_path / "calibrated"),
        ("evaluate", test, "--detector", tmp_path / "calibrated", "--out", tmp_path / "results"),
    )
    metrics = json.loads((tmp_path / "results/metrics.json").read_text())
    assert (metrics["rows"], metrics["auroc"]) == (100, 1)
    assert tda.load_detector(tmp_path / "calibrated").score(tiny_models.make_text(1, "machine"))["flagged"][0].as_py()


def test_default_recipe_fits_experts_on_stored_features(tmp_path):
    write_extraction(tmp_path / "features", make_rows(300))
    train = ("train", tmp_path / "features", "--out", tmp_path / "detector")
    assert "needs texts" in run_cli(*train, "--method=default", "--epochs=1", status=2)
    run_cli(*train, "--method=default")
    assert tda.load_detector(tmp_path / "detector").method == "experts"


@pytest.mark.ray
@pytest.mark.model
def test_german_detector_learns_word_order_and_rejects_english(tmp_path):
    def make_german_rows(indices):
        return [{"text": prose.make_german_text(n, shuffled=n % 2), "label": n % 2} for n in indices]

    labelled, detector = write_rows(tmp_path / "labelled.jsonl", make_german_rows(range(120))), tmp_path / "detector"
    dump = write_rows(tmp_path / "dump.jsonl", [*make_german_rows(range(500, 520)), {"text": prose.HUMAN}])
    run_commands(
        (
            "train",
            labelled,
            "--out",
            detector,
            "--method=default",
            "--encoder=google-bert/bert-base-multilingual-cased",
            "--depth=2",
        ),
        ("scan", dump, "--detector", detector, "--out", tmp_path / "scan"),
    )
    *german, english = read_stored_table(str(tmp_path / "scan")).to_pylist()
    assert [row["score"] > 0 for row in german] == [False, True] * 10
    assert (english["status"], english["reason"]) == (
        "unsupported",
        "English text; the detector was trained on German text",
    )
