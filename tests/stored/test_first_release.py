"""Test compatibility with data stored by release 0.1.0. The expected hashes and values come from that release."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tda.detectors.assessment import evaluate
from tda.detectors.file import load_detector
from tda.detectors.training import train
from tda.encoder.settings import WindowSettings
from tda.pipeline.state.fingerprint import compute_fingerprint
from tda.workflows.extract.job import ExtractOptions
from tests.support.datasets.synthetic_features import EXTRACTION, make_rows, write_extraction

STORED = Path(__file__).parent


def test_detector_keeps_hashes_scores_and_p_values():
    detector = load_detector(STORED / "detector-1")
    assert detector.weights_hash == "bdf4b835e192a0f91734061465eb0844"
    assert detector.calibration.hash == "1280ad3153f15b4fa001fa9731363127"
    assert detector.score_windows(np.full((1, 63), 20, "f4")) == pytest.approx([-2.0998735])
    assert detector.calibration.compute_p_values(np.float32([8]), np.array([40])) == pytest.approx([0.07])
    assert detector.scope.is_supported(["de", "code"]).all()


def test_outputs_keep_their_fingerprints():
    stored = {"extraction": replace(EXTRACTION, windows=WindowSettings(cleanup=1)).to_json()}
    assert compute_fingerprint(stored) == "97ffb61f509f9908fe01ce350b94fae2"
    assert (
        compute_fingerprint(ExtractOptions().create_job(stored).requested_settings)
        == "5f144442b0a0c725c4aa74f86accf806"
    )


def test_features_without_content_types_train_unrestricted_detector(tmp_path):
    assert train([write_extraction(tmp_path, make_rows(60))]).detector.content_types is None


def test_detector_reads_features_of_later_cleanup_version(tmp_path):
    detector = load_detector(STORED / "detector-1")
    assert detector.extraction.windows.cleanup < EXTRACTION.windows.cleanup
    assert evaluate(detector, [write_extraction(tmp_path, make_rows(60))]).overall.human == 30
