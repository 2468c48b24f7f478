"""Test the shipped detectors with their real models."""

import re
import subprocess
import sys
from itertools import chain

import numpy as np
import pytest

import tda
from tda.detectors.file import SHIPPED_DIRECTORY, SHIPPED_NAMES, SUPERSEDED_HASHES, save_detector
from tda.detectors.methods.ensemble.trainer import TOPOLOGY_HEAD_COUNT
from tda.errors import UsageError
from tda.studies.shipped.robustness import CHANGES
from tests.support import prose
from tests.support.datasets.synthetic_features import make_detector


@pytest.fixture(
    scope="module",
    params=[name if name == "fast" else pytest.param(name, marks=pytest.mark.model) for name in SHIPPED_NAMES],
)
def detector(request):
    return tda.load_detector(request.param)


def test_detector_ranks_prose_and_sets_status_of_other_text(detector):
    others = [prose.make_german_text(0), prose.CODE, prose.TABLE, prose.BOILERPLATE, "Thanks, see you then.", ""]
    human, machine, *rest = detector.score([prose.HUMAN, prose.MACHINE, *others]).to_pylist()
    assert human["score"] < 0 < machine["score"]
    assert human["p_value"] > 0.1
    assert machine["flagged"]
    assert [row["status"] for row in rest] == [*["unsupported"] * 4, "too_short", "empty"]
    assert rest[0]["reason"] == "German text; the detector was trained on English text"
    assert all(row["score"] is row["flagged"] is None and not row["windows"] for row in rest)


def test_formatting_keeps_scores_and_window_offsets_refer_to_original(detector):
    texts = [prose.HUMAN, *(change(prose.HUMAN) for change in CHANGES.values())]
    assert len(set(texts)) == len(texts)
    table = detector.score(texts, max_windows=1)
    assert np.ptp(table["score"].to_numpy()) < 0.05
    starts = dict(
        zip(["plain", *CHANGES], (windows[0]["start"] for windows in table["windows"].to_pylist()), strict=True)
    )
    for name in ("HTML", "Markdown", "front matter"):
        assert CHANGES[name](prose.HUMAN)[starts[name] :].startswith("We got")


def test_a_prompt_does_not_hide_machine_text(detector):
    prompt = (
        "User: hi, i need smth about gardens for tomorrow, my teacher is strict so pls keep it short\n\nAssistant: "
    )
    assert detector.score(prompt + prose.MACHINE)["flagged"][0].as_py()


def test_span_covers_the_machine_half_of_a_document(detector):
    text = f"{prose.HUMAN} {prose.MACHINE}"
    mixed, human = detector.score([text, prose.HUMAN], max_windows=0).to_pylist()
    if detector.method == "ngram":
        assert mixed["spans"] is mixed["machine_fraction"] is None
    else:
        [span] = mixed["spans"]
        assert (span["start"], span["end"]) == pytest.approx((len(prose.HUMAN), len(text)), abs=150)
        assert (human["spans"], human["machine_fraction"]) == ([], 0)


def test_detector_is_pruned_and_supports_low_fpr(detector):
    heads = {name.split(".")[0] for name in detector.columns if re.match(r"L\d+H", name)}
    assert len(heads) == (0 if detector.method == "ngram" else TOPOLOGY_HEAD_COUNT)
    assert detector.calibration.left_out
    assert detector.calibration.machine_sources
    assert detector.weights_hash not in chain(*SUPERSEDED_HASHES.values())
    assert detector.resolve_fpr(0.001) == 0.001
    with pytest.raises(UsageError, match="tda calibrate"):
        detector.resolve_fpr(0.0001)


def test_shipped_weights_fit_in_40_megabytes():
    assert sum(path.stat().st_size for path in SHIPPED_DIRECTORY.glob("*/*")) <= 40e6


def test_fast_imports_no_torch():
    code = (
        "import sys, tda, tda.workflows.scan.job, tda.pipeline.executor.actors, tda.workflows.extract.window_model;"
        "print(tda.load_detector('fast').score(sys.argv[1])['flagged'][0], 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, prose.MACHINE], text=True) == "True False\n"


def test_fast_rejects_int8():
    detector = tda.load_detector("fast")
    with pytest.raises(UsageError, match="int8 needs a detector of the default or thorough method"):
        detector.load_reader(detector.extraction.windows, None, "int8")


def test_local_detector_shadows_shipped_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "default").mkdir()
    assert tda.load_detector("default").weights_hash == tda.load_detector().weights_hash
    save_detector(make_detector(), "default")
    assert (tda.load_detector("default").method, tda.load_detector().method) == ("linear", "ensemble")
