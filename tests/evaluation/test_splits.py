import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tda.evaluation.labels import Split
from tda.evaluation.splits import SPLIT_FRACTIONS, assign_splits, find_clusters


def sample_splits(clusters, is_machine, input_splits=None, strata=None, seed=0):
    zeros = np.zeros(len(clusters), np.int8)
    input_splits, strata = (zeros if values is None else np.array(values) for values in (input_splits, strata))
    return assign_splits(clusters, input_splits, is_machine, ~is_machine, strata, seed)


def test_clusters_are_transitive_over_texts_and_groups():
    clusters = find_clusters(np.array([1, 2, 2, 3, 0, 0, 7]), np.array([7, 7, 8, 8, 0, 0, 0]))
    assert clusters.tolist() == [0, 0, 0, 0, 1, 2, 3]


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 20), st.booleans(), st.integers(0, 3)), min_size=1))
def test_no_text_or_group_spans_two_splits(rows):
    texts, groups, is_machine, input_splits = map(np.array, zip(*rows, strict=True))
    splits = sample_splits(find_clusters(texts, groups), is_machine, input_splits)
    for keys in (texts, groups):
        assert all(len(set(splits[keys == key]) - {Split.NONE}) <= 1 for key in set(keys) - {0})
    assert (splits[input_splits == Split.TEST] == Split.TEST).all()
    assert (splits[input_splits == Split.NONE] != Split.NONE).all()


def test_splits_are_stratified():
    rows = np.arange(3000)
    is_machine, strata = rows % 6 == 0, rows % 5
    splits = sample_splits(rows, is_machine, strata=strata)
    for cell in (class_mask & (strata == stratum) for class_mask in (is_machine, ~is_machine) for stratum in range(5)):
        for split, fraction in SPLIT_FRACTIONS.items():
            assert (splits[cell] == split).sum() == pytest.approx(fraction * cell.sum(), abs=2)
    assert (splits == sample_splits(rows, is_machine, strata=strata)).all()
    assert (splits != sample_splits(rows, is_machine, strata=strata, seed=1)).any()


def test_three_groups_cover_all_splits_with_largest_in_train():
    clusters = np.repeat([0, 1, 2], [4, 90, 6])
    splits = sample_splits(clusters, np.arange(100) % 2 == 1)
    assert splits[[0, 4, 99]].tolist() == [Split.VALIDATION, Split.TRAIN, Split.TEST]


def test_missing_split_is_sampled_from_train():
    input_splits = np.repeat([Split.TRAIN, Split.TEST], [200, 50])
    splits = sample_splits(np.arange(250), np.arange(250) % 2 == 1, input_splits)
    assert np.bincount(splits[:200]).tolist() == [0, 180, 20]
