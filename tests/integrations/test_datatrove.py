import gzip
import json
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from datatrove.data import Document
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import ParquetWriter

from tda.errors import UsageError
from tda.integrations.datatrove import MachineTextFilter
from tests.support.manual_parser import run_python


@pytest.fixture
def corpus(texts):
    """Return the ids of its documents. datatrove's reader skips the empty text."""
    Path("corpus").mkdir()
    lines = [f"{json.dumps({'id': str(index), 'text': text})}\n" for index, text in enumerate(texts)]
    Path("corpus/a.jsonl").write_text("".join(lines))
    return [str(index) for index, text in enumerate(texts) if text]


def read_metadata(directory):
    [path] = Path(directory).iterdir()
    return {row["id"]: row["metadata"] for row in map(json.loads, gzip.decompress(path.read_bytes()).splitlines())}


def test_the_recipe_records_scores_and_drop_reasons(corpus, expected):
    run_python("docs/integrations.md", "MachineTextFilter")
    kept, removed = read_metadata("kept"), read_metadata("removed")
    assert list(removed) == [name for name in corpus if expected["flagged"][int(name)]]
    assert sorted([*kept, *removed]) == corpus
    assert {metadata["filter_reason"] for metadata in removed.values()} == {"machine_text"}
    for name, metadata in (kept | removed).items():
        score = expected["score"][int(name)]
        assert metadata["tda_score"] == (None if score is None else pytest.approx(score, rel=1e-3))
        assert metadata["tda_status"] == expected["status"][int(name)]


def test_parquet_output_when_the_first_document_has_no_score(corpus, tmp_path):
    pipeline = [JsonlReader(f"{tmp_path}/corpus"), MachineTextFilter(), ParquetWriter(f"{tmp_path}/kept", batch_size=1)]
    LocalPipelineExecutor(pipeline, logging_dir=f"{tmp_path}/logs").run()
    statuses = [metadata["tda_status"] for metadata in pq.read_table("kept")["metadata"].to_pylist()]
    assert statuses == ["too_short", "ok", "ok", "ok"]


def test_unscored_documents_can_be_dropped_and_every_drop_is_counted(texts):
    step = MachineTextFilter(drop_unscored=True, batch_size=3)
    assert len(list(step.run(Document(text, str(index)) for index, text in enumerate(texts)))) == 3
    counts = [step.stats[f"dropped_{reason}"].total for reason in ("machine_text", "too_short", "empty")]
    assert counts == [3, 1, 1]
    assert step.filter(Document("the river", "a")) == (False, "too_short")


def test_an_uncalibrated_detector_is_rejected(detector):
    with pytest.raises(UsageError, match="not calibrated"):
        MachineTextFilter(replace(detector, calibration=None))
