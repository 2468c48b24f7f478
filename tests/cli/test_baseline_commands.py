"""Baseline methods through the standard commands."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import tda
from tda.cli import main
from tests.support import tiny_models
from tests.support.cli_runner import run_commands
from tests.support.pipeline_harness import read_stored_table


@pytest.mark.ray
def test_baselines_support_train_evaluate_and_scan(tmp_path, tiny_masked_encoder):
    labelled, new = tmp_path / "labelled.jsonl", tmp_path / "new.jsonl"
    labelled.write_bytes(tiny_models.make_json_lines(range(120)) + b'{"text": "", "label": 1}\n')
    new.write_bytes(tiny_models.make_json_lines(range(500, 530)))
    train = ("train", labelled, "--encoder", tiny_masked_encoder)
    logs = run_commands(
        (*train, "--method", "finetune", "--learning-rates", "0.01", "--epochs", "3", "--out", tmp_path / "tuned"),
        ("scan", new, "--detector", tmp_path / "tuned", "--out", tmp_path / "scan"),
        (*train, "--method", "slor", "--out", tmp_path / "slor"),
        ("evaluate", tmp_path / "slor.features", "--detector", tmp_path / "slor", "--out", tmp_path / "results"),
    )
    assert "Best setting on validation: learning rate 0.01" in logs[0]
    texts = [row["text"] for row in tiny_models.make_rows(range(500, 530))]
    scores = read_stored_table(str(tmp_path / "scan"))["score"].to_numpy()
    assert ((scores > 0) == np.arange(30) % 2).mean() > 0.9
    assert tda.load_detector(tmp_path / "tuned").score(texts)["score"].to_numpy() == pytest.approx(scores, abs=0.1)

    metrics = json.loads((tmp_path / "results/metrics.json").read_text())
    assert (metrics["rows"], metrics["left_out_by_reason"]) == (24, {"fitted": 84, "tuned": 12})
    assert f"{metrics['auroc']:.3f}" in logs[2]
    assert tda.load_detector(tmp_path / "slor").coefficients.tolist() != [1, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--epochs", "3"], "--epochs does not apply to --method linear"),
        (["--method", "tfidf", "--families", "graph"], "--families does not apply to --method tfidf"),
        (["--method", "cls", "--families", "graph"], "--families does not apply to --method cls"),
        (["--method", "finetune", "--learning-rates", "0"], "learning rates must be above 0"),
    ],
)
def test_train_rejects_options_unused_by_method(tmp_path, options, message):
    result = CliRunner().invoke(main, ["train", "texts.jsonl", "--out", str(tmp_path), *options])
    assert (result.exit_code, message in result.output) == (2, True)
