from dataclasses import replace

import numpy as np
import pytest

from tda.detectors.file import save_detector
from tda.encoder.extractor import EncoderFeatureExtractor
from tda.encoder.models.bert import Encoder
from tda.encoder.settings import ColumnSettings, WindowSettings
from tests.support import tiny_models
from tests.support.datasets.synthetic_features import COLUMN_NAMES, make_detector
from tests.support.datasets.synthetic_scans import make_calibration


@pytest.fixture(scope="session")
def texts():
    """The first two get no score, so that a first batch has only nulls."""
    return [
        "the river",
        "",
        *(tiny_models.make_text(index, label, 70) for index in range(3) for label in ("human", "machine")),
    ]


@pytest.fixture(scope="session")
def detector(tiny_encoder, texts):
    """It flags the three of `texts` with the highest scores."""
    extraction = EncoderFeatureExtractor(
        Encoder(tiny_encoder), WindowSettings(48), ColumnSettings(), COLUMN_NAMES
    ).extraction
    uncalibrated = make_detector(extraction=extraction)
    threshold = np.median(uncalibrated.score(texts[2:])["score"])
    human_scores = np.minimum(threshold + np.arange(-99, 100), threshold)
    return replace(uncalibrated, calibration=make_calibration(news=human_scores))


@pytest.fixture(scope="session")
def expected(detector, texts):
    results = detector.score(texts).to_pydict()
    assert results["flagged"].count(True) == results["flagged"].count(False) == 3
    return results


@pytest.fixture(autouse=True)
def default_detector(detector, tmp_path, monkeypatch):
    """Make the tiny detector the default one, so that the manual's recipes run as they are written."""
    monkeypatch.chdir(tmp_path)
    save_detector(detector, tmp_path / "shipped/default")
    monkeypatch.setattr("tda.detectors.file.SHIPPED_DIRECTORY", tmp_path / "shipped")
