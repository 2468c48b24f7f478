import numpy as np
import pyarrow as pa

from tda.detectors.data.feature_table import FeatureColumnReader, build_windows_column, read_windows
from tda.detectors.scope import DetectorScope
from tda.detectors.scores import RESULT_FIELDS, TOKENS_COLUMN, build_score_table
from tda.encoder.window_steps import WindowResults
from tests.support.datasets.synthetic_features import COLUMN_NAMES, EXTRACTION, make_windows


def score_documents(documents, window_scores):
    return build_score_table(WindowResults(make_windows(documents), window_scores), None, DetectorScope(32), None, 0.01)


def test_documents_get_a_token_weighted_mean_or_a_status():
    table = score_documents([[], [120, 40], [31], [32], []], np.float32([1, 5, 9, -70]))
    assert table["status"].to_pylist() == ["empty", "ok", "too_short", "ok", "empty"]
    assert table["reason"].to_pylist()[1:3] == [None, "31 tokens; the detector needs 32"]
    assert table["score"].to_pylist() == [None, 2, None, -70, None]
    assert table[TOKENS_COLUMN].to_pylist() == [0, 160, 31, 32, 0]
    assert table["windows"].to_pylist()[1:3] == [
        [{"start": 0, "end": 600, "score": 1}, {"start": 1000, "end": 1200, "score": 5}],
        [],
    ]


def test_schema_is_stable_without_documents_or_calibration():
    for documents in ([], [[50]]):
        table = score_documents(documents, np.ones(len(documents), "f4"))
        assert table.select(RESULT_FIELDS.names).schema == RESULT_FIELDS
        assert table["p_value"].null_count == table["flagged"].null_count == table["spans"].null_count == len(documents)


def test_windows_column_round_trips_spans_and_selected_columns():
    values = np.random.default_rng(0).random((4, len(COLUMN_NAMES)), "f4")
    column = build_windows_column(make_windows([[9], [], [128, 20], [7]]), values, EXTRACTION)
    assert column[0][0]["barcode"].as_py() == values[0, 36:55].tolist()
    column = pa.concat_arrays([column.slice(1), pa.nulls(1, column.type)])
    windows = read_windows(column)
    assert (windows.offsets.tolist(), windows.ends.tolist()) == ([0, 0, 2, 3, 3], [640, 1100, 35])
    reader = FeatureColumnReader(EXTRACTION, [COLUMN_NAMES[60], COLUMN_NAMES[2]])
    assert reader.families == ("graph", "pattern")
    assert (reader.read(column) == values[1:, [60, 2]]).all()
