"""The detectors in `ensemble-1` keep the scores that they had when `make_ensemble.py` wrote them."""

import json
from pathlib import Path

import numpy as np
import pytest

import tda
from tests.stored.make import describe_detector

STORED = Path(__file__).with_name("ensemble-1")
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.mark.parametrize("method", EXPECTED["detectors"])
def test_stored_detector_keeps_its_scores_and_p_values(method):
    detector, expected = tda.load_detector(STORED / method), EXPECTED["detectors"][method]
    actual = describe_detector(detector, EXPECTED["texts"], STORED.with_name("format-1") / "encoder")
    assert actual["weights_hash"] == expected["weights_hash"]
    assert actual["window_scores"] == pytest.approx(expected["window_scores"], rel=1e-3, abs=1e-2)
    assert detector.calibration.compute_p_values(np.float32([4.9, 6]), np.full(2, 48)) == pytest.approx(
        [3 / 201, 1 / 201]
    )
