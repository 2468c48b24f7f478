import json
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_curve

from tda.cli.commands.report import report_evaluation
from tda.detectors.assessment import CHARTS_PATH, evaluate, write_evaluation
from tda.errors import TdaError
from tda.io.listing.inputs import list_inputs
from tda.report.evaluation_page import render_evaluation_page
from tests.support.datasets.synthetic_features import make_detector, make_rows, write_extraction

UNSAFE_TEXT = "<img src=x>" + "w" * 90
ROWS = make_rows(240, generator=lambda n: UNSAFE_TEXT if n % 4 == 1 else "other", domain=lambda n: "ab"[n % 2])


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory):
    detector = make_detector()
    detector = replace(detector, coefficients=np.abs(detector.coefficients))
    return evaluate(detector, [write_extraction(tmp_path_factory.mktemp("features"), ROWS)]), detector


@pytest.fixture
def output_directory(evaluated, tmp_path):
    write_evaluation(*evaluated, str(tmp_path))
    report_evaluation(str(tmp_path), None)
    return tmp_path


def test_roc_curve_matches_scikit_learn(evaluated):
    report, detector = evaluated
    scores = detector.score_windows(np.vstack([row["values"] for row in ROWS]))
    false_positive_rates, recalls, _ = roc_curve(
        [row["label"] == "machine" for row in ROWS], scores, drop_intermediate=False
    )
    assert (report.roc[0][0], report.roc[-1]) == (0, (1, 1))
    assert [height for _, height in report.roc] == [
        recalls[false_positive_rates <= rate].max() for rate, _ in report.roc
    ]
    assert 0 < dict(report.roc)[0.05] == report.overall.estimates["detection_at_5pct_fpr"].value < 1


def test_evaluation_page_renders_in_browser(output_directory, browser):
    metrics = json.loads((output_directory / "metrics.json").read_text())
    charts = json.loads((output_directory / CHARTS_PATH).read_text())
    assert charts["heads"] == [[1]]
    (output_directory / CHARTS_PATH).write_text(json.dumps(charts | {"heads": [[0, 0.25, 0], [0, 0, 0.75]]}))
    report_evaluation(str(output_directory), None)
    browser.open_page(output_directory / "report.html", width=375)
    assert (browser.pop_errors(), browser.pop_requests(), browser.has_horizontal_overflow()) == ([], [], False)
    cells = ("true_negatives", "false_positives", "false_negatives", "true_positives")
    assert browser.get_properties(".matrix strong", "textContent") == [
        str(metrics["confusion_matrix"][cell]) for cell in cells
    ]
    assert browser.get_properties("#generators bdi", "textContent") == [UNSAFE_TEXT, "other"]
    assert browser.get_properties("#domains bdi", "textContent") == ["a", "b"]
    assert browser.get_properties("#heads th[scope]", "textContent") == ["Layer 1, head 2", "Layer 0, head 1"]
    strongest = browser.find_element('.map rect[fill-opacity="1.0"]')
    assert (strongest.get_attribute("x"), strongest.get_attribute("y")) == ("66.67%", "50.0%")
    # From 0.1% to 100%, a log axis has 1% a third of the way along.
    dot = browser.find_element("#roc circle")
    assert dot.get_attribute("cx") == "33.33%"
    assert float(dot.get_attribute("cy")[:-1]) == pytest.approx(100 * (1 - metrics["detection_at_1pct_fpr"]), abs=0.01)


def test_page_renders_without_charts_and_rejects_foreign_metrics(output_directory):
    (output_directory / CHARTS_PATH).unlink()
    assert b"not the curve" in render_evaluation_page(str(output_directory), None)
    (output_directory / "metrics.json").write_text('{"loss": 1}')
    with pytest.raises(TdaError, match="corrupt or was not written by tda"):
        render_evaluation_page(str(output_directory), None)


def test_evaluation_files_are_not_listed_as_input(output_directory):

    assert list_inputs([output_directory], include=["*.html", "*.json"]).files == []
