from dataclasses import replace

import numpy as np
import pytest

from tda.detectors.assessment import evaluate
from tda.detectors.data.examples import LabelledWindows
from tda.detectors.file import load_detector, save_detector
from tda.detectors.methods.experts.fitting import MAX_TOPOLOGY_HEADS
from tda.detectors.methods.experts.networks import fit_standardiser
from tda.detectors.training import TrainSettings, train
from tda.encoder.settings import LENGTH_COLUMN, ColumnSettings
from tda.errors import TdaError, UsageError
from tests.support.datasets.synthetic_features import COLUMN_NAMES, EXTRACTION, make_rows, write_extraction

DEFAULT_SETTINGS = TrainSettings(method="default")
SHIFTS = {"smooth-a": 0.7, "smooth-b": 0.6, "rough": -0.7}


def make_two_sided_rows(count, seed=0):
    """Return rows whose machine features lie on both sides of the human mean."""
    names = ["smooth-a", "rough", "smooth-b", "rough"]
    rows = make_rows(count, seed, shift=0, generator=lambda index: names[index // 2 % 4] if index % 2 else None)
    for row in rows:
        row["values"] += np.float32(SHIFTS.get(row["generator"], 0) * np.arange(1, len(COLUMN_NAMES) + 1))
    return rows


@pytest.fixture(scope="module")
def source_and_result(tmp_path_factory):
    source = write_extraction(tmp_path_factory.mktemp("two-sided"), make_two_sided_rows(1600))
    return source, train([source], DEFAULT_SETTINGS)


def test_experts_separate_two_sided_data_unlike_linear_model(source_and_result):
    source, result = source_and_result
    assert sorted(result.experts) == [("rough",), ("smooth-a", "smooth-b")]
    assert min(metrics.estimates["auroc"].value for metrics in result.report.by_generator.values()) > 0.95
    assert result.report.overall.estimates["accuracy"].value > 0.9
    assert train([source]).report.overall.estimates["auroc"].value < 0.7
    assert result.detector.calibration.text_count == result.sizes["test"].human


def test_saved_detector_reproduces_training_metrics(source_and_result, tmp_path):
    source, result = source_and_result
    save_detector(result.detector, tmp_path)
    loaded = load_detector(tmp_path)
    assert loaded.weights_hash == result.detector.weights_hash
    assert evaluate(loaded, [source]).overall.confusion == result.report.overall.confusion


def test_features_on_disk_give_the_same_detector(source_and_result):
    source, result = source_and_result
    assert (
        train([source], replace(DEFAULT_SETTINGS, memory_bytes=0)).detector.weights_hash == result.detector.weights_hash
    )


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_window_score_is_independent_of_batch_and_rejects_nan(source_and_result):
    detector = source_and_result[1].detector
    features = np.random.default_rng(0).normal(50, 30, (9, len(detector.columns))).astype("f4")
    assert detector.columns[0] == LENGTH_COLUMN
    assert detector.score_windows(features)[4] == pytest.approx(detector.score_windows(features[4:5])[0], abs=1e-4)
    assert detector.score_windows(features[:0]).shape == (0,)
    features[2, 1] = np.nan
    with pytest.raises(TdaError, match="not a number"):
        detector.score_windows(features)


def test_uninformative_heads_are_pruned(tmp_path):
    extraction = replace(EXTRACTION, encoder=replace(EXTRACTION.encoder, heads=40), columns=ColumnSettings(["barcode"]))
    names = extraction.columns.get_column_names(extraction.encoder)
    is_informative = np.array([name.startswith(("L0H3.", "L0H17.", "L0H39.")) for name in names])
    generator, rows = np.random.default_rng(0), make_rows(600)
    for index, row in enumerate(rows):
        row["values"] = (generator.normal(size=(1, len(names))) + is_informative * (index % 2)).astype("f4")
    result = train([write_extraction(tmp_path, rows, extraction=extraction)], DEFAULT_SETTINGS)
    heads = {name.split(".")[0] for name in result.detector.columns[1:]}
    assert len(heads) == MAX_TOPOLOGY_HEADS
    assert {"L0H3", "L0H17", "L0H39"} <= heads
    assert result.report.overall.estimates["auroc"].value > 0.97


def test_standardised_features_are_uncorrelated_with_length():
    generator = np.random.default_rng(0)
    tokens = generator.integers(18, 129, 4000)
    values = np.column_stack([np.log(tokens) * 5 + generator.normal(size=4000), np.full(4000, 7.3)]).astype("f4")
    examples = LabelledWindows(values, ("grows", "constant"), np.arange(4000), tokens, *np.zeros((3, 4000)))
    standardiser = fit_standardiser(examples, examples.columns)
    standardised = standardiser(values + np.float32([0, 100]), tokens)
    assert abs(np.corrcoef(standardised[:, 0], tokens)[0, 1]) < 0.03
    assert standardised[:, 0].std() == pytest.approx(1, abs=0.06)
    assert np.abs(standardised[:, 1]).max() < 1e-6


def test_extra_family_is_added_to_the_families_of_the_method(tmp_path):
    extraction = replace(EXTRACTION, columns=ColumnSettings(("pattern", "external")))
    sources = [write_extraction(tmp_path, make_rows(200, shift=2), extraction=extraction)]
    assert "external.log_odds" not in train(sources, DEFAULT_SETTINGS).detector.columns
    columns = train(sources, replace(DEFAULT_SETTINGS, extra_families=["external"])).detector.columns
    assert set(columns) == {LENGTH_COLUMN, *extraction.columns.get_column_names(extraction.encoder)}


def test_thorough_requires_likelihood_family(source_and_result):
    with pytest.raises(UsageError, match="no likelihood family"):
        train([source_and_result[0]], TrainSettings(method="thorough"))
    with pytest.raises(UsageError, match="choose a method from linear, default, thorough"):
        TrainSettings(method="best")
