import json
from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tda.detectors.assessment import evaluate, write_evaluation
from tda.detectors.data.rows import compute_key
from tda.detectors.data.splits import SplitSize
from tda.detectors.file import load_detector, save_detector
from tda.detectors.training import TrainSettings, calibrate, train
from tda.encoder.settings import ColumnSettings, WindowSettings
from tda.errors import UsageError
from tests.support.datasets.synthetic_features import COLUMN_NAMES, EXTRACTION, make_rows, write_extraction

LENGTHS = [[128, 128, 40], [128], [70], [128, 30], [5], [], [128]]
MIXED_ROWS = make_rows(
    1400,
    shift=0.35,
    tokens=lambda index: LENGTHS[index % 7],
    group=lambda index: f"prompt{index // 2}",
    generator=lambda index: ["human", "gpt", "human", "llama"][index % 4],
    domain=lambda index: ["news", "reviews", None][index // 2 % 3],
)


@pytest.fixture(scope="module")
def source_and_result(tmp_path_factory):
    source = write_extraction(tmp_path_factory.mktemp("messy"), MIXED_ROWS)
    return source, train([source])


def get_split_name(index):
    return ["Train", "dev", "TEST"][index // 2 % 3]


def test_training_finds_the_signal_and_calibrates(source_and_result):
    _, result = source_and_result
    assert result.report.overall.estimates["auroc"].value > 0.95
    assert len(result.grid) == 66
    assert result.best_cell.accuracy == max(cell.accuracy for cell in result.grid)
    assert result.sizes["train"].human == pytest.approx(350, abs=2)
    assert result.detector.calibration.text_count == result.sizes["test"].human
    assert result.report.flagged.human is None
    assert (set(result.report.by_generator), set(result.report.by_domain)) == (
        {"gpt", "llama"},
        {"news", "reviews", "(none)"},
    )
    assert result.notes[0] == "Rows excluded for having no text, or fewer than 32 tokens: 400."
    assert ["score text of any language" in note for note in result.notes[1:]] == [True]


def test_evaluation_on_training_input_reproduces_test_metrics(source_and_result, tmp_path):
    source, result = source_and_result
    save_detector(result.detector, tmp_path / "detector")
    report = evaluate(load_detector(tmp_path / "detector"), [source])
    assert report == result.report
    write_evaluation(report, result.detector, str(tmp_path))
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["accuracy"] == report.overall.estimates["accuracy"].value
    assert metrics["rows"] + metrics["unscored"] + metrics["left_out"] == len(MIXED_ROWS)
    assert metrics["unscored_by_status"] == pytest.approx({"empty": 40, "too_short": 40}, abs=15)
    assert set(metrics["left_out_by_reason"]) == {"fitted", "tuned", "linked"}


def test_result_is_independent_of_shards_paths_and_memory(source_and_result, tmp_path):
    rows = [
        MIXED_ROWS[position] | {"source": "s3://elsewhere/a"} for position in np.random.default_rng(0).permutation(1400)
    ]
    sources = [write_extraction(tmp_path / "a", rows[:900], 77), write_extraction(tmp_path / "b", rows[900:], 200)]
    repeated = train(sources, TrainSettings(memory_bytes=0))
    assert (repeated.report, repeated.grid) == (source_and_result[1].report, source_and_result[1].grid)
    assert repeated.detector.calibration.hash == source_and_result[1].detector.calibration.hash


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_model_matches_scikit_learn_for_input_splits_and_families(tmp_path):
    rows = make_rows(240, split=get_split_name)
    result = train([write_extraction(tmp_path, rows)], TrainSettings(["pattern", "graph"]))
    assert result.detector.columns == COLUMN_NAMES[:36] + COLUMN_NAMES[55:]
    assert set(result.sizes.values()) == {SplitSize(40, 40)}
    features = np.delete(np.vstack([row["values"] for row in rows]), np.s_[36:55], axis=1)
    is_train = [row["split"] == "Train" for row in rows]
    model = make_pipeline(
        StandardScaler(), LogisticRegression(alpha=1 / result.best_cell.c, max_iter=result.best_cell.max_iter)
    )
    model.fit(features[is_train].astype(float), (np.arange(240) % 2)[is_train])
    assert result.detector.score_windows(features) == pytest.approx(model.decision_function(features), abs=1e-3)
    assert result.detector.calibration is None
    assert "not calibrated" in result.notes[-1]


def test_rows_that_leak_across_input_splits_are_excluded_from_train(tmp_path):
    rows = make_rows(140, split=lambda index: "test" if index < 40 else "train")
    rows[50]["text_hash"] = rows[0]["text_hash"]
    rows[51]["group"] = rows[1]["group"] = "shared"
    source = write_extraction(tmp_path, rows)
    result = train([source])
    assert result.sizes == {"train": SplitSize(44, 44), "validation": SplitSize(5, 5), "test": SplitSize(20, 20)}
    assert "cross the given splits" in result.notes[0]
    assert result.notes[0].endswith(": 2.")
    assert "no validation split" in result.notes[1]
    assert evaluate(result.detector, [source]) == result.report
    assert result.report.left_out == {"fitted": 88, "tuned": 10, "other_split": 2}


def test_duplicate_texts_do_not_leak_into_test(tmp_path):
    texts = make_rows(60, shift=0)
    rows = [texts[index % 60] | {"row": index} for index in range(600)]
    assert train([write_extraction(tmp_path, rows)]).report.overall.estimates["accuracy"].value < 0.8


def test_training_accepts_per_input_labels_and_short_texts(tmp_path):
    rows = make_rows(80, label=None, tokens=[12])
    sources = [
        write_extraction(tmp_path / name, rows[side::2], label=name) for side, name in enumerate(("human", "ai"))
    ]
    result = train(sources)
    assert (result.detector.min_tokens, result.sizes["test"]) == (6, SplitSize(8, 8))
    assert result.detector.score_windows(rows[1]["values"] + 20) > 0
    assert train(sources, TrainSettings(seed=1)).detector.weights_hash != result.detector.weights_hash


def test_short_duplicate_text_does_not_link_groups(tmp_path):
    rows = make_rows(90, group=lambda index: str(index // 3))
    for row in rows[::3]:
        row |= {"tokens": [4], "text_hash": "deleted"}
    assert train([write_extraction(tmp_path, rows)]).sizes["test"] == SplitSize(6, 6)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": "human"}, "only one class.*Add texts with --machine"),
        ({"label": None}, "no row has a label"),
        ({"tokens": []}, "none of the 60 rows has a text"),
        ({"split": "fold3"}, "unknown split 'fold3'.*--split-key ''"),
        ({"split": "test"}, "train split has no human text: the split column.*--split-key ''"),
        ({"split": lambda index: "test" if index == 0 else "train"}, "test split has no machine text"),
        ({"group": "all"}, "only 1 separate groups"),
        ({"group": "all", "split": get_split_name}, "cross the given splits.*--split-key ''"),
    ],
)
def test_invalid_training_data_is_reported(tmp_path, columns, message):
    with pytest.raises(UsageError, match=message):
        train([write_extraction(tmp_path, make_rows(60, **columns))])


def test_missing_family_is_rejected(source_and_result):
    with pytest.raises(UsageError, match="no hidden family; they have: graph, barcode, pattern"):
        train([source_and_result[0]], TrainSettings(["hidden"]))
    with pytest.raises(UsageError, match="choose families"):
        TrainSettings(["graphs"])


def test_evaluation_accounts_for_every_row(source_and_result, tmp_path):
    rows = make_rows(2000, seed=5, shift=0.35, group=lambda index: f"new{index}")
    rows[0] |= {"label": None, "status": "invalid", "text_hash": None, "tokens": [], "values": rows[0]["values"][:0]}
    rows[1]["label"] = " "
    other = replace(EXTRACTION, precision="bfloat16", windows=WindowSettings(max_windows=1))
    report = evaluate(source_and_result[1].detector, [write_extraction(tmp_path, rows, extraction=other)])
    assert (report.overall.human, report.unscored, report.left_out) == (999, {"invalid": 1}, {"unlabelled": 1})
    assert report.flagged.human < 0.05 < report.flagged.machine


def test_new_texts_of_training_group_are_excluded(source_and_result, tmp_path):
    detector = source_and_result[1].detector
    training_groups = [
        f"prompt{index}" for index in range(700) if compute_key(f"prompt{index}") in detector.seen.groups
    ]
    rows = make_rows(400, seed=6, group=lambda index: training_groups[index] if index < 100 else f"new{index}")
    rows[100]["text_hash"] = rows[0]["text_hash"]
    sources = [write_extraction(tmp_path / "some", rows)]
    report = evaluate(detector, sources)
    assert (report.overall.human, report.left_out) == (149, {"namesake": 101})
    assert calibrate(detector, sources).left_out == {"machine": 200, "namesake": 51}
    with pytest.raises(UsageError, match=r"100 because their group has the same name as one .*--group-key ''"):
        evaluate(detector, [write_extraction(tmp_path / "all", rows[:100])])


def test_evaluation_raises_if_all_rows_are_excluded(tmp_path):
    rows = make_rows(60, split=get_split_name)
    detector = train([write_extraction(tmp_path / "all", rows)]).detector
    training_rows = [row | {"split": None} for row in rows if row["split"] != "TEST"]
    with pytest.raises(UsageError, match="20 because they are in the detector's training data; 20 because"):
        evaluate(detector, [write_extraction(tmp_path / "learnt", training_rows)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"windows": WindowSettings(64)}, "window tokens 64, not 128"),
        ({"windows": WindowSettings(cleanup=0)}, "clean-up version 0"),
        ({"windows": WindowSettings(cleanup=2)}, "clean-up version 1 or 2, not "),
        ({"columns": ColumnSettings(("graph",))}, "lack 27 of its columns, such as L0H0.h0_sum"),
        ({"encoder": replace(EXTRACTION.encoder, weights="feedface")}, "weights feedface"),
    ],
)
def test_incompatible_features_are_rejected(source_and_result, tmp_path, change, message):
    source = write_extraction(tmp_path, make_rows(10, 1), extraction=replace(EXTRACTION, **change))
    for function in (evaluate, calibrate):
        with pytest.raises(UsageError, match=f"do not match the detector.*{message}"):
            function(source_and_result[1].detector, [source])


def test_training_rejects_features_with_and_without_markup(tmp_path):
    earlier_extraction = replace(EXTRACTION, windows=WindowSettings(cleanup=2))
    sources = [
        write_extraction(tmp_path / "latest", make_rows(10)),
        write_extraction(tmp_path / "earlier", make_rows(10, 1), extraction=earlier_extraction),
    ]
    with pytest.raises(UsageError, match="clean-up version 1 or 2, not "):
        train(sources)


def test_calibration_uses_one_unseen_human_text_per_group(source_and_result, tmp_path):
    source, result = source_and_result
    assert calibrate(result.detector, [source]).detector.calibration.hash == result.detector.calibration.hash
    rows = make_rows(300, seed=7, label=None, group=lambda index: str(index // 2))
    detector = calibrate(result.detector, [write_extraction(tmp_path / "own", rows)]).detector
    assert (detector.calibration.text_count, detector.weights_hash) == (150, result.detector.weights_hash)
    with pytest.raises(UsageError, match=r"there are 60. Rows excluded: 60 because their label means machine"):
        calibrate(result.detector, [write_extraction(tmp_path / "few", make_rows(120, seed=8))])


def test_topics_are_ignored_in_calibration(source_and_result, tmp_path):
    labels = ["sport", "2", None, "Health", "AI-generated"]
    rows = make_rows(200, seed=9, label=lambda index: labels[index % 5])
    rows[0]["tokens"] = [5]
    rows[1]["text_hash"] = rows[2]["text_hash"]
    report = calibrate(source_and_result[1].detector, [write_extraction(tmp_path, rows)])
    assert report.detector.calibration.text_count == 158
    assert report.left_out == {"machine": 40, "unscored": 1, "repeated": 1}


@pytest.mark.parametrize("labels", [("Human", None, "ai", "gpt-4"), ("0.0", " ", "1", "2")])
def test_calibration_excludes_unknown_labels_if_any_label_is_human(source_and_result, tmp_path, labels):
    rows = make_rows(200, seed=9, label=lambda index: labels[index % 4])
    report = calibrate(source_and_result[1].detector, [write_extraction(tmp_path, rows)])
    assert (report.detector.calibration.text_count, report.left_out) == (100, {"machine": 50, "other_label": 50})


def test_calibration_replaces_human_references_and_keeps_machine_references(source_and_result, tmp_path):
    detector, sources = source_and_result[1].detector, {"source": np.float32([1, 2, 3])}
    detector = replace(
        detector, calibration=replace(detector.calibration, human_sources=sources, machine_sources=sources)
    )
    calibration = calibrate(detector, [write_extraction(tmp_path, make_rows(200, seed=9))]).detector.calibration
    assert (list(calibration.human_sources), list(calibration.machine_sources)) == ([], ["source"])


def test_calibration_rejects_texts_labelled_with_a_model_name(source_and_result, tmp_path):
    with pytest.raises(UsageError, match="their label names a language model"):
        calibrate(source_and_result[1].detector, [write_extraction(tmp_path, make_rows(200, seed=9, label="gpt-4"))])


def test_fpr_holds_with_fewer_windows(tmp_path):
    result = train(
        [write_extraction(tmp_path / "long", make_rows(3000, shift=0.2, tokens=[128] * 4, split=get_split_name))]
    )
    human_rows = make_rows(2000, seed=1, shift=0, label=None, tokens=[128] * 4)
    recalibrated = calibrate(result.detector, [write_extraction(tmp_path / "human", human_rows)]).detector
    test_features = np.vstack([row["values"] for row in make_rows(10_000, seed=2, shift=0, tokens=[128] * 4)])
    window_scores = result.detector.score_windows(test_features).reshape(-1, 4)
    for detector, max_rate in ((result.detector, 0.02), (recalibrated, 0.015)):
        for windows in (1, 2, 4):
            scores = window_scores[:, :windows].mean(axis=1)
            assert (
                0.003
                < np.mean(detector.calibration.compute_p_values(scores, np.full(10_000, 128 * windows)) <= 0.01)
                < max_rate
            )


def test_calibration_rejects_features_without_markup_if_detector_reads_markup(source_and_result, tmp_path):
    detector = replace(source_and_result[1].detector, extraction=replace(EXTRACTION, windows=WindowSettings(cleanup=2)))
    with pytest.raises(UsageError, match="extracted without markup"):
        calibrate(detector, [write_extraction(tmp_path, make_rows(400, seed=9))])
