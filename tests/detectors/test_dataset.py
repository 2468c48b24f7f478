import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tda.detectors.dataset import FeatureDataset, FeatureSource, is_extraction
from tda.errors import TdaError, UsageError
from tests.support.datasets.synthetic_features import COLUMN_NAMES, EXTRACTION, make_rows, write_extraction


def test_features_from_s3_match_their_rows(s3):
    rows = make_rows(100, tokens=lambda index: [128, 50][: index % 3])
    dataset = FeatureDataset([write_extraction(s3.uri, rows, shard_rows=70, endpoint=s3.endpoint)])
    assert is_extraction(s3.uri, s3.endpoint)
    values_by_row = {}
    for row_indices, windows, values in dataset.iter_features(COLUMN_NAMES[40:], dataset.rows.machine):
        values_by_row |= dict(
            zip(dataset.rows.row_numbers[row_indices], np.split(values, windows.offsets[1:-1]), strict=True)
        )
    assert sorted(values_by_row) == [index for index in range(100) if index % 2]
    assert all(np.array_equal(values, rows[index]["values"][:, 40:]) for index, values in values_by_row.items())


def test_is_extraction_requires_feature_shards(tmp_path):
    write_extraction(tmp_path / "out", make_rows(2))
    (tmp_path / "texts" / "features").mkdir(parents=True)
    texts = tmp_path / "texts" / "features" / "a.parquet"
    pq.write_table(pa.table({"text": ["a"]}), texts)
    assert [is_extraction(tmp_path / name) for name in ("out", "out/features/")] == [True, True]
    assert not any(is_extraction(path) for path in (tmp_path / "texts", texts, tmp_path / "*.csv", tmp_path / "no"))
    with pytest.raises(UsageError, match="has no features"):
        FeatureDataset([FeatureSource(tmp_path / "texts")])


def test_incompatible_extractions_are_rejected(tmp_path):
    first = write_extraction(tmp_path / "a", make_rows(4))
    second = write_extraction(tmp_path / "b", make_rows(4, 1), extraction=replace(EXTRACTION, precision="bfloat16"))
    with pytest.raises(UsageError, match="precision bfloat16, not float32"):
        FeatureDataset([first, second])
    with pytest.raises(UsageError, match="given twice"):
        FeatureDataset([first, FeatureSource(tmp_path / "a" / "features")])
    write_extraction(tmp_path / "a", make_rows(4, 1), fingerprint="other")
    with pytest.raises(UsageError, match="same extraction"):
        FeatureDataset([first])


def test_stale_and_damaged_shards_are_rejected(tmp_path):
    source = write_extraction(tmp_path, make_rows(4))
    [shard] = tmp_path.glob("features/*")
    shutil.copy(shard, shard.with_name("stale.parquet"))
    with pytest.raises(TdaError, match="some rows twice"):
        FeatureDataset([source])
    shard.with_name("stale.parquet").write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(TdaError, match=r"stale.parquet is damaged"):
        FeatureDataset([source])


def test_unknown_label_error_names_row_unless_label_is_overridden(tmp_path):
    source = write_extraction(tmp_path, make_rows(9, label=lambda index: "maybe" if index == 7 else "Real"))
    with pytest.raises(UsageError, match=r"/texts/0.jsonl, row 7: unknown label 'maybe'"):
        FeatureDataset([source])
    assert FeatureDataset([replace(source, label="machine")]).rows.machine.all()
    assert FeatureDataset([replace(source, label=False)]).rows.human.all()
