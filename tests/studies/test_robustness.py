from dataclasses import replace

import numpy as np
import pytest

from tda.detectors.calibration import Calibration
from tda.encoder.extractor import EncoderFeatureExtractor
from tda.encoder.models.bert import Encoder
from tda.encoder.settings import ColumnSettings, WindowSettings
from tda.studies.shipped import robustness
from tests.support import tiny_models
from tests.support.datasets.synthetic_features import COLUMN_NAMES, make_detector

TEXTS = [tiny_models.make_text(index, label) for index in range(10) for label in tiny_models.WORDS]


@pytest.fixture(scope="module")
def extractor(tiny_encoder):
    return EncoderFeatureExtractor(Encoder(tiny_encoder, "float32"), WindowSettings(), ColumnSettings(), COLUMN_NAMES)


@pytest.fixture(scope="module")
def detector(extractor):
    """A detector that flags half of `TEXTS`."""
    detector = make_detector(extraction=extractor.extraction)
    scores = np.median(detector.score(TEXTS)["score"]) - np.arange(99)
    calibration = Calibration.fit(scores, np.full(99, 32), np.full(99, ""), np.arange(99, dtype="u8"))
    return replace(detector, calibration=calibration)


def test_count_format_flips_counts_only_changes_to_encoder_input(extractor, detector, monkeypatch):
    monkeypatch.setitem(robustness.CHANGES, "another text", lambda text: TEXTS[0])
    flip_counts = robustness.count_format_flips(detector, extractor, TEXTS)
    assert flip_counts.pop("another text") == 10
    assert set(flip_counts.values()) == {0}


def test_flags_are_counted_with_and_without_prompts(extractor, detector):
    counts = robustness.count_flags_after_prompts(detector, extractor, TEXTS, ["river " * 200])
    prompted = [f"{'river ' * 100}\n\n{text}" for text in TEXTS]
    assert counts["no prompt"] == 10
    assert counts["long prompt"] == robustness.flag_texts(detector, extractor, prompted).sum()
