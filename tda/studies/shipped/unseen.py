"""Read the sources that enter no fitting, calibration or choice of settings, and scan samples with `tda scan`."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tda.detectors.data.rows import compute_text_keys
from tda.detectors.file import load_detector
from tda.detectors.methods.ensemble.texts import clean_training_text
from tda.errors import TdaError
from tda.io.storage import get_storage
from tda.io.writing import encode_json_line
from tda.pipeline.options import InputSettings
from tda.pipeline.state.store import OutputDirectory, StateFile
from tda.studies.shipped.corpus import PREFIX_WORD_COUNT, hash_words
from tda.studies.shipped.measure import HUMAN, ScoredSample
from tda.studies.shipped.sources import read_rows
from tda.workflows.scan.job import ScanJob
from tda.workflows.train.labelled import JobRunner

TEST_FILES = (
    "test-only/learners",
    "test-only/lechmazur-2025",
    "test-only/m4",
    "test-only/mirage",
    "paper-webtext-gpt2small",
)


def read_test_sets(data_directory: Path, corpus: pa.Table) -> pa.Table:
    """Return the distinct rows of `TEST_FILES`, without the human texts that `corpus` has too."""
    labelled_texts = zip(corpus["label"].to_pylist(), corpus["clean_text"].to_pylist(), strict=True)
    known_prefixes = {hash_words(text, PREFIX_WORD_COUNT) for label, text in labelled_texts if label == HUMAN}
    rows = [
        {key: row[key] for key in ("text", "label", "generator")}
        | {"source": Path(name).name, "edit": "", "family": "" if row["label"] == HUMAN else "machine"}
        for name in TEST_FILES
        for row in read_rows(data_directory / f"{name}.jsonl.gz")
        if row["label"] != HUMAN
        or hash_words(clean_training_text(row["text"]), PREFIX_WORD_COUNT) not in known_prefixes
    ]
    keys, indices = np.unique(compute_text_keys(row["text"] for row in rows), return_index=True)
    return pa.Table.from_pylist(rows).take(indices).append_column("text_key", pa.array(keys))


def scan_sample(sample: pa.Table, detector_directory: Path, work_directory: Path, run: JobRunner) -> ScoredSample:
    """Scan the texts of `sample` as `tda scan` does, in an output under `work_directory`."""
    directory = work_directory / load_detector(detector_directory).weights_hash[:8]
    input_path = directory / "texts.jsonl"
    get_storage(str(input_path)).write(
        str(input_path), b"".join(map(encode_json_line, sample.select(["text"]).to_pylist()))
    )
    state_file = StateFile(OutputDirectory(str(directory / "scan"), ScanJob.kind))
    if not run(
        ScanJob.for_output(state_file, str(detector_directory)), InputSettings((str(input_path),)), state_file
    ).complete:
        raise TdaError(f"the scan in {directory} is incomplete. Run this command again.")
    scores = pq.read_table(directory / "scan" / ScanJob.kind, columns=["row", "score", "p_value"]).sort_by("row")
    return ScoredSample(sample, scores["score"].to_numpy(), scores["p_value"].to_numpy())
