"""Write the fixtures of `ensemble-1`: `python -m tests.stored.make_ensemble DIRECTORY`, from the project's root."""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from tda.detectors.calibration import Calibration
from tda.detectors.file import save_detector
from tda.detectors.methods.ensemble.trainer import SIGNALS_BY_METHOD
from tests.detectors.methods.ensemble.corpora import make_trainer
from tests.stored.make import describe_detector
from tests.support import tiny_models

ENCODER = "tests/stored/format-1/encoder"
TEXTS = [
    f"<p>{tiny_models.make_text(900, words=10)}</p> **{tiny_models.make_text(900, 'machine', words=count)}**"
    for count in (2, 8, 60)
]


def write_fixtures(directory, work_directory):
    trainer, expected = make_trainer(work_directory, ENCODER), {}
    domains, keys = np.repeat(["first", "second"], 100), np.arange(200, dtype=np.uint64)
    calibration = Calibration.fit(np.linspace(-5, 5, 200), np.full(200, 48), domains, keys)
    for method in ("fast", "default"):
        detector = replace(trainer.fit_detector(SIGNALS_BY_METHOD[method], min_tokens=8), calibration=calibration)
        save_detector(detector, directory / method, share_weights=True)
        expected[method] = describe_detector(detector, TEXTS, ENCODER)
    (directory / "expected.json").write_text(f"{json.dumps({'texts': TEXTS, 'detectors': expected}, indent=1)}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write_fixtures(Path(sys.argv[1]), temporary)
