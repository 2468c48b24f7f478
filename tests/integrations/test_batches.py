import json
import os
import pickle
import re
import subprocess
import sys
from dataclasses import replace

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tda
from tda.detectors.file import save_detector
from tda.errors import UsageError
from tda.integrations.workers import _load_detector
from tests.support.datasets.synthetic_scans import make_calibration
from tests.support.manual_parser import ROOT, find_block, run_python

PAGE = "docs/integrations.md"


def assert_results(table, expected):
    for name in ("status", "reason", "flagged"):
        assert table[f"tda_{name}"].to_pylist() == expected[name]
    np.testing.assert_allclose(table["tda_score"].to_numpy(), np.array(expected["score"], float), rtol=1e-3)
    assert list(map(len, table["tda_windows"].to_pylist())) == list(map(len, expected["windows"]))


def select_unflagged(texts, expected):
    return [text for text, flagged in zip(texts, expected["flagged"], strict=True) if not flagged]


def test_the_pandas_recipe(texts, expected):
    assert run_python(PAGE, "pd.DataFrame", texts=texts)["kept"]["body"].tolist() == select_unflagged(texts, expected)


@pytest.mark.parametrize("index", [[7, 7, 5, 3, 3, 1, 0, 9], pd.MultiIndex.from_product([["b", "a"], range(4)])])
def test_a_data_frame_keeps_its_index(texts, expected, index):
    frame = pd.DataFrame({"text": [texts[0], None, *texts[2:]]}, index=index)
    scored = tda.BatchScorer()(frame)
    assert scored.index.equals(frame.index)
    assert list(frame) == ["text"]
    assert_results(pa.Table.from_pandas(scored), expected)


def test_an_empty_batch_has_the_same_types(texts):
    table, scorer = pa.table({"text": texts}), tda.BatchScorer()
    assert scorer(table.slice(0, 0)).schema == scorer(table).schema


def test_fpr_and_max_windows_reach_the_detector(texts):
    scored = tda.BatchScorer(fpr=0.5, max_windows=1, prefix="")({"text": np.array(texts[2:], object)})
    assert [len(windows) for windows in scored["windows"]] == [1] * 6
    assert scored["flagged"] == [value <= 0.5 for value in scored["p_value"]]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"body": ["a"]}, 'no column "text" in the batch; it has: body'),
        ({"text": "a"}, "batched=True"),
        ({"text": ["a"], "tda_score": [1]}, "already has the columns tda_score"),
        (pd.Series(["a"]), "to_frame"),
    ],
)
def test_an_invalid_batch_is_rejected(batch, message):
    with pytest.raises(UsageError, match=message):
        tda.BatchScorer()(batch)


@pytest.mark.parametrize("options", [{"fpr": 1e-9}, {"max_windows": -1}, {"thread_count": 0}, {"detector": "absent"}])
def test_invalid_parameters_are_rejected_before_any_batch(options):
    with pytest.raises(UsageError):
        tda.BatchScorer(**options)


def test_unpickled_copies_share_one_detector(texts):
    pickled = pickle.dumps(tda.BatchScorer())
    _load_detector.cache_clear()
    for _ in range(3):
        pickle.loads(pickled)({"text": texts[2:3]})
    assert _load_detector.cache_info().misses == 1


def test_the_datasets_recipe(texts, expected):
    assert list(run_python(PAGE, "from_dict", texts=texts)["kept"]["text"]) == select_unflagged(texts, expected)


@pytest.mark.parametrize("output_format", [None, "numpy", "pandas", "arrow"])
def test_datasets_map_when_the_first_batch_has_no_score(texts, expected, output_format):
    dataset = datasets.Dataset.from_dict({"text": texts}).with_format(output_format)
    assert_results(dataset.map(tda.BatchScorer(), batched=True, batch_size=2).data, expected)


def test_a_streaming_dataset_gets_python_values(texts, expected):
    rows = datasets.Dataset.from_dict({"text": texts}).to_iterable_dataset().map(tda.BatchScorer(), batched=True)
    assert json.loads(json.dumps([row["tda_flagged"] for row in rows])) == expected["flagged"]


def test_datasets_map_can_remove_the_text(texts):
    scored = datasets.Dataset.from_dict({"text": texts}).map(tda.BatchScorer(), batched=True, remove_columns="text")
    assert "text" not in scored.column_names


def test_datasets_cache_key_depends_on_detector_content(detector, texts, expected):
    datasets.Dataset.from_dict({"text": texts}).save_to_disk("corpus")
    results = []
    for variant in (detector, detector, replace(detector, calibration=make_calibration(news=np.arange(199) + 1e6))):
        save_detector(variant, "custom")
        results.append(datasets.load_from_disk("corpus").map(tda.BatchScorer("custom"), batched=True))
    assert results[0].cache_files == results[1].cache_files
    assert [any(result["tda_flagged"]) for result in results] == [True, True, False]


@pytest.mark.slow
def test_the_ray_data_recipe(texts, expected, embedded_ray, tmp_path):
    """Actors construct a scorer in another directory, so the recipe gets absolute paths."""
    (tmp_path / "corpus").mkdir()
    pq.write_table(pa.table({"index": range(len(texts)), "text": texts}), tmp_path / "corpus/a.parquet")
    recipe = re.sub(r'"(corpus|scored)"', rf'"{tmp_path}/\1"', find_block(PAGE, "python", "map_batches"))
    exec(recipe.replace("num_cpus=1", f"num_cpus=1, fn_constructor_args=['{tmp_path}/shipped/default']"), {})
    assert_results(pq.read_table(tmp_path / "scored").sort_by("index"), expected)


def test_a_ray_worker_loads_once_and_respects_its_resources(detector, texts, expected, embedded_ray):
    import ray

    scorer = tda.BatchScorer(detector)

    def score_and_report(batch):
        import torch

        from tda.integrations.workers import _load_detector

        scored = scorer(batch)
        state = [torch.get_num_threads(), os.environ["RAYON_NUM_THREADS"], os.environ.get("CUDA_VISIBLE_DEVICES")]
        return scored | {"state": [json.dumps([*state, _load_detector.cache_info().misses])] * len(batch["text"])}

    documents = ray.data.from_arrow(pa.table({"index": range(len(texts)), "text": texts}))
    scored = documents.map_batches(score_and_report, batch_size=2, num_cpus=2)
    table = pa.concat_tables(scored.iter_batches(batch_format="pyarrow")).sort_by("index")
    assert_results(table, expected)
    assert set(table["state"].to_pylist()) == {'[2, "2", "", 1]'}


_WITHOUT_TORCH = """
import multiprocess, os, sys
import pyarrow as pa
import tda
from tda.detectors.methods.linear.detector import LinearDetector

class LengthDetector(LinearDetector):
    uses_gpus = False

    def score(self, texts, **options):
        return pa.table({"row": range(len(texts)), "score": list(map(len, texts))})

def report_state(scorer):
    score = scorer({"text": ["abc"]})["tda_score"]
    return score, os.environ.get("RAYON_NUM_THREADS"), "torch" in sys.modules

scorer = tda.BatchScorer(object.__new__(LengthDetector))
print(*report_state(scorer))
with multiprocess.get_context("fork").Pool(1) as pool:
    print(*pool.apply(report_state, [scorer]))
os.environ["DATATROVE_CPUS_PER_TASK"] = "3"
with multiprocess.get_context("fork").Pool(1) as pool:
    print(*pool.apply(report_state, [scorer]))
print(*report_state(tda.BatchScorer(object.__new__(LengthDetector), thread_count=5)))
"""


def test_thread_limits_depend_on_process_type_and_import_no_torch():
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAYON", "DATATROVE"))}
    output = subprocess.check_output([sys.executable, "-c", _WITHOUT_TORCH], text=True, env=environment, cwd=ROOT)
    assert output.splitlines() == ["[3] None False", "[3] 1 False", "[3] 3 False", "[3] 5 False"]
