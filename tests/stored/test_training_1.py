"""The interrupted runs in `training-1` resume to the results that they had when `make_training.py` wrote them."""

import json
import shutil
from pathlib import Path

import pytest

from tests.stored.make_training import RUNS, open_environment

STORED = Path(__file__).with_name("training-1")
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def environment(tmp_path):
    with open_environment(tmp_path, STORED / "word-model"):
        yield


@pytest.mark.parametrize("name", RUNS)
def test_stored_checkpoint_resumes_to_the_same_result(name, tmp_path):
    messages = []
    values = RUNS[name](shutil.copytree(STORED / name, tmp_path / "work"), messages.append)
    assert len(messages) == EXPECTED[name]["remaining_step_count"]
    assert values.ravel() == pytest.approx(EXPECTED[name]["values"], rel=1e-3, abs=1e-3)
    assert not list(tmp_path.rglob("checkpoint*"))


def test_stored_finetune_record_gives_its_result_without_training(tmp_path):
    values = RUNS["generator"](shutil.copytree(STORED / "finished-generator", tmp_path / "work"), pytest.fail)
    assert values.tolist() == EXPECTED["generator"]["values"]
