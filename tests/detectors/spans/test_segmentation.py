from itertools import product

import numpy as np
import pytest

from tda.detectors.spans import segmentation
from tda.detectors.spans.segmentation import find_candidates


@pytest.mark.parametrize("seed", range(10))
def test_labels_maximize_the_penalized_score(seed):
    scores = np.random.default_rng(seed).normal(0, 25, 10)
    labellings = np.array(list(product([False, True], repeat=len(scores))))
    objectives = labellings @ scores - segmentation._SWITCH_PENALTY * np.diff(labellings).sum(axis=1)
    assert segmentation._decode_labels(scores).tolist() == labellings[objectives.argmax()].tolist()


def test_candidates_ignore_short_runs_of_either_class():
    scores = np.repeat([-2.0, 3, -2, 3, -2, 3, -2], [100, 5, 100, 80, 5, 80, 100])
    [candidate] = find_candidates(np.split(scores, 94))
    assert candidate[:3] == (205, 370, pytest.approx(470 / 165))
    assert find_candidates([np.full(300, -0.5)]) == []
    assert find_candidates([np.full(300, 2.0)]) == [(0, 300, 2, 2)]


def test_ambiguous_text_adjacent_to_clear_machine_text_is_human():
    [candidate] = find_candidates(np.split(np.repeat([0.3, 5], 200), 4))
    assert candidate[:3] == (200, 400, 5)


def test_relative_score_falls_as_the_human_text_scores_higher():
    [clear], [ambiguous] = (find_candidates([np.full(100, level), np.full(100, 3.0)]) for level in (-4.0, -0.5))
    assert clear.relative_score > clear.score == ambiguous.score > ambiguous.relative_score


def test_boundary_is_found_in_a_window_whose_scores_are_blurred():
    windows = [np.full(100, -3.0), np.repeat([-2.0, 0.25], [70, 30]), np.full(100, 4.0)]
    assert [candidate[:2] for candidate in find_candidates(windows)] == [(170, 300)]
