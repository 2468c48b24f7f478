"""A later run of the detection study, which adds to its own results, keeps those in `study-1`."""

import json
from pathlib import Path

from tda.cli import main
from tda.studies.attention import detection
from tests.stored.make_study import ENCODER, build_detection_command

STORED = Path(__file__).with_name("study-1")


def test_stored_results_match_their_texts_and_give_the_same_tables(tmp_path, monkeypatch):
    def run_without_methods(data, budget, name, _methods, timed_text_count):
        return run_study(data, budget, name, [], timed_text_count)

    run_study = detection.run_detection_study
    monkeypatch.setattr(detection, "run_detection_study", run_without_methods)
    stored_results = (STORED / "detection.json").read_text().replace("$ENCODER", ENCODER)
    (tmp_path / "study").mkdir()
    (tmp_path / "study/detection.json").write_text(stored_results)
    main(build_detection_command(tmp_path), standalone_mode=False)
    assert json.loads((tmp_path / "study/detection.json").read_text()) == json.loads(stored_results)
    assert (tmp_path / "study/detection.md").read_text() == (STORED / "detection.md").read_text()
