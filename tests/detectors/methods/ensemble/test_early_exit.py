from dataclasses import replace

import numpy as np
import pytest

from tda.detectors.file import load_detector, save_detector
from tda.detectors.methods.ensemble.exit_fitting import fit_early_exit
from tda.detectors.methods.ensemble.trainer import SIGNALS_BY_METHOD
from tda.detectors.scored_text import MAX_SEARCHED_WINDOWS, score_text
from tda.encoder.early_exit import EarlyExit, find_probe_indices
from tda.encoder.remote_extractor import RemoteFeatureExtractor
from tda.text.windows import Windows
from tests.support.datasets.synthetic_scans import make_calibration
from tests.support.tiny_models import make_text

pytestmark = pytest.mark.extended

HUMAN, MACHINE = (make_text(900, label, words=200) for label in ("human", "machine"))
TEXTS = ["", HUMAN, MACHINE, f"{HUMAN} {MACHINE}", f"{MACHINE} {HUMAN}", make_text(901, "human", words=10)]


@pytest.fixture(scope="module")
def full_detector(trainer):
    return replace(trainer.fit_detector(SIGNALS_BY_METHOD["default"], min_tokens=8), early_exit=None)


@pytest.fixture(scope="module")
def detector(full_detector):
    return replace(full_detector, early_exit=EarlyExit(0, np.ones(1, np.float32), 0))


def count_windows(table):
    return [len(windows) for windows in table["windows"].to_pylist()]


def test_only_a_human_document_exits(detector, full_detector):
    table, expected = detector.score(TEXTS), full_detector.score(TEXTS)
    assert (count_windows(table), count_windows(expected)) == ([0, 1, 4, 4, 4, 1], [0, 4, 4, 4, 4, 1])
    expected_scores = expected["score"].to_pylist()
    expected_scores[1] = expected["windows"][1][3]["score"].as_py()
    assert table["windows"][1][0]["start"] == expected["windows"][1][3]["start"]
    assert table["score"].to_pylist() == pytest.approx(expected_scores, abs=0.02)


def test_probe_window_stops_the_exit_of_text_that_ngrams_miss(detector):
    blind_detector = replace(detector, early_exit=replace(detector.early_exit, max_ngram_score=np.inf))
    assert count_windows(blind_detector.score([HUMAN, MACHINE])) == [1, 4]


def test_zero_max_windows_reads_every_window(detector, full_detector):
    assert detector.score([HUMAN], max_windows=0) == full_detector.score([HUMAN], max_windows=0)


@pytest.mark.parametrize("max_windows", [4, MAX_SEARCHED_WINDOWS + 1])
def test_span_search_of_one_text_reads_the_skipped_windows(detector, max_windows):
    calibration = make_calibration(news=np.linspace(-9, 9, 199))
    calibrated_detector = replace(detector, calibration=replace(calibration, spans=calibration))
    exit_always = EarlyExit(np.inf, np.ones(1, np.float32), np.inf)
    scored_text = score_text(replace(calibrated_detector, early_exit=exit_always), HUMAN, max_windows=max_windows)
    assert len(scored_text.verdict.windows) == len(scored_text.features) == 1
    assert len(scored_text.searched.windows.tokens) > 1


def test_features_are_those_of_the_only_window_of_a_long_text(detector):
    scored_text = score_text(detector, "<br>" * 30_000 + TEXTS[-1], max_windows=0)
    [window] = scored_text.verdict.windows
    assert scored_text.windows.starts.tolist() == [window["start"]]
    assert detector.score_windows(scored_text.features) == pytest.approx([window["score"]], abs=0.02)


def test_skipped_windows_are_not_sent_to_a_remote_encoder(detector):
    reader, window_counts, fractions = detector.load_reader(detector.extraction.windows, None), [], []

    def encode_batches(batches):
        window_counts.append(sum(len(batch.ids) for batch in batches))
        return map(reader.iter_packed_batches, batches)

    steps = detector.make_scoring_steps(reader, 0.01)
    table = RemoteFeatureExtractor(reader.plan, encode_batches).run_steps(steps, TEXTS, fractions.append)
    assert count_windows(table) == [0, 1, 4, 4, 4, 1]
    assert sum(window_counts) == 14
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1


def test_early_exit_is_stored_and_hashed(detector, full_detector, tmp_path):
    save_detector(detector, tmp_path)
    loaded = load_detector(tmp_path)
    assert loaded.weights_hash == detector.weights_hash != full_detector.weights_hash
    assert count_windows(loaded.score([HUMAN])) == [1]


def test_probe_is_the_last_of_the_longest_windows():
    tokens = np.array([128, 128, 40, 50, 128, 20, 128, 128])
    windows = Windows(np.array([0, 3, 3, 4, 6, 8]), tokens, tokens, tokens)
    assert find_probe_indices(windows).tolist() == [1, 1, 1, 3, 4, 4, 7, 7]


def test_fitted_limits_pass_few_detected_windows():
    random, is_machine = np.random.default_rng(0), np.arange(2000) % 2 == 1
    scores = random.normal(size=2000) + 6 * is_machine
    ngram_scores = random.normal(size=(2000, 2)) + np.outer(is_machine, [3, 0])
    early_exit = fit_early_exit(scores, ngram_scores, is_machine)
    has_passed = ngram_scores @ early_exit.ngram_weights < early_exit.max_ngram_score
    assert has_passed[is_machine].mean() == pytest.approx(0.05, abs=0.005)
    assert has_passed[~is_machine].mean() > 0.85
    assert np.mean(scores[~is_machine] < early_exit.max_probe_score) == pytest.approx(0.7, abs=0.005)
    assert fit_early_exit(scores[:300], ngram_scores[:300], is_machine[:300]) is None
