import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tda.detectors.calibration import Calibration
from tda.detectors.file import load_detector, save_detector
from tda.detectors.methods.linear.detector import MAX_Z_SCORE, Standardiser
from tda.encoder.settings import DEFAULT_ENCODER, ColumnSettings, WindowSettings
from tda.errors import TdaError, UsageError
from tests.support import tiny_models
from tests.support.datasets.synthetic_features import (
    COLUMN_NAMES,
    EXTRACTION,
    make_detector,
    make_rows,
    write_extraction,
)

TEXT = "The ferry left at dawn, and by noon we could no longer see the harbour or the hills behind it. " * 6
CALIBRATION = Calibration.fit(np.linspace(-9, 9, 99), np.full(99, 64), np.full(99, ""), np.arange(99, dtype="u8"))
pytestmark = pytest.mark.usefixtures("float32")


def make_extractor_and_detector(encoder):
    from tda.encoder.extractor import EncoderFeatureExtractor
    from tda.encoder.models.bert import Encoder

    extractor = EncoderFeatureExtractor(Encoder(encoder, None), WindowSettings(48, 2), ColumnSettings(), COLUMN_NAMES)
    return extractor, make_detector(extraction=extractor.extraction, calibration=CALIBRATION)


@pytest.fixture(scope="module")
def bert():
    return make_extractor_and_detector(DEFAULT_ENCODER)


@pytest.mark.model
def test_texts_are_scored_with_real_bert(bert):
    extractor, detector = bert
    table = detector.score(iter([TEXT, None, " \n", "Too short.", 1.5, f"{TEXT}\ud800"]))
    assert table.column_names == [
        "row",
        "status",
        "reason",
        "score",
        "p_value",
        "flagged",
        "windows",
        "spans",
        "machine_fraction",
    ]
    assert table["status"].to_pylist() == ["ok", "empty", "empty", "too_short", "invalid", "ok"]
    assert table["flagged"].is_valid().to_pylist() == [True, False, False, False, False, True]
    windows, features = extractor.extract_features([TEXT], 2)
    first = table.to_pylist()[0]
    assert first["score"] == pytest.approx(np.average(detector.score_windows(features), weights=windows.tokens), 1e-3)
    assert [window["start"] for window in first["windows"]] == windows.starts.tolist()


def test_score_accepts_arrays_and_single_string(bert):
    _, detector = bert
    expected = detector.score(TEXT, max_windows=1)
    assert [len(windows) for windows in expected["windows"].to_pylist()] == [1]
    for texts in (pd.Series([TEXT], index=[7]), pa.chunked_array([[], [TEXT]], pa.string()), np.array([TEXT])):
        assert detector.score(texts, max_windows=1) == expected
    assert detector.score([]).schema == expected.schema
    assert detector.score([""] * 300)["row"].to_pylist() == list(range(300))
    assert len(pickle.dumps(detector)) < 100_000


def test_missing_values_of_pandas_are_empty(tmp_path):
    _, detector = make_extractor_and_detector(tiny_models.save_encoder(tmp_path))
    for dtype in (object, "str", "string", "category"):
        assert detector.score(pd.Series([TEXT, np.nan], dtype=dtype))["status"].to_pylist() == ["ok", "empty"]
    table = detector.score([None, float("nan"), np.float32("nan"), pd.NA, 0.0, np.zeros(2)])
    assert table["status"].to_pylist() == ["empty"] * 4 + ["invalid"] * 2


def test_moved_encoder_is_accepted_and_different_encoder_is_rejected(tmp_path):
    _, detector = make_extractor_and_detector(tiny_models.save_encoder(tmp_path / "old"))
    expected = detector.score(TEXT)
    save_detector(detector, tmp_path / "detector")
    moved = (tmp_path / "old").rename(tmp_path / "new")
    assert load_detector(tmp_path / "detector", encoder=moved).score(TEXT) == expected
    with pytest.raises(UsageError, match=r"not those that the detector was trained with, which were at .*old"):
        load_detector(tmp_path / "detector", encoder=tiny_models.save_encoder(tmp_path / "other", seed=1)).score(TEXT)


def test_invalid_arguments_are_rejected_before_encoder_loads():
    detector = make_detector()
    with pytest.raises(UsageError, match="not calibrated"):
        detector.score([TEXT], fpr=0.05)
    with pytest.raises(UsageError, match="999 human texts"):
        replace(detector, calibration=CALIBRATION).score([TEXT], fpr=0.001)
    with pytest.raises(UsageError, match="max windows"):
        detector.score([TEXT], max_windows=-1)
    with pytest.raises(UsageError, match="one column"):
        detector.score(pd.DataFrame({"text": [TEXT]}))


def test_window_score_is_independent_of_batch():
    detector = make_detector([f"column{index}" for index in range(1001)])
    features = np.random.default_rng(0).normal(size=(70, 1001)).astype("f4")
    batch_scores = detector.score_windows(features)
    assert batch_scores.tolist() == [detector.score_windows(row[None])[0] for row in features]
    assert batch_scores.tolist() == detector.score_windows(np.asfortranarray(features)).tolist()
    features[3, 3] = np.nan
    with pytest.raises(TdaError, match="not a number"):
        detector.score_windows(features)


def test_standardiser_bounds_near_constant_columns():
    standardiser = Standardiser.from_moments(np.array([500, 500, 0, 1.0]), np.array([0, 1e-5, 1e-3, 2]))
    assert standardiser(np.float32([[3, 3, 900, 2]])).tolist() == [[0, 0, MAX_Z_SCORE, 0.5]]


def test_weights_hash_covers_score_inputs_only():
    detector = make_detector()
    moved = replace(EXTRACTION, encoder=replace(EXTRACTION.encoder, name="/models/tiny"))
    assert replace(detector, calibration=CALIBRATION, extraction=moved).weights_hash == detector.weights_hash
    changes = [
        {"min_tokens": 5},
        {"columns": COLUMN_NAMES[::-1]},
        {"coefficients": -detector.coefficients},
        {"extraction": replace(EXTRACTION, windows=WindowSettings(64))},
    ]
    assert all(replace(detector, **change).weights_hash != detector.weights_hash for change in changes)


@pytest.mark.extended
def test_training_and_evaluation_import_no_heavy_modules(tmp_path):
    write_extraction(tmp_path, make_rows(40))
    script = """
import sys
sys.modules.update(dict.fromkeys("ray boto3 ripser torch numba transformers sklearn".split()))
from tda.detectors.file import load_detector, save_detector
assert "scipy" not in sys.modules
from tda.detectors.assessment import FeatureSource, evaluate
from tda.detectors.training import train
sources = [FeatureSource(sys.argv[1])]
save_detector(train(sources).detector, sys.argv[1])
print(evaluate(load_detector(sys.argv[1]), sources).overall.human)
"""
    process = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert process.stdout == "4\n", process.stderr
