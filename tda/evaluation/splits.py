"""Assign rows to train, validation and test splits that share no group and no text."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from tda.evaluation.labels import Split

SPLIT_FRACTIONS = {Split.TRAIN: 0.7, Split.TEST: 0.2, Split.VALIDATION: 0.1}
GCN_SPLIT_FRACTIONS = {Split.TRAIN: 0.8, Split.TEST: 0.1, Split.VALIDATION: 0.1}
# A cluster above this fraction of its class is assigned first, so that smaller ones can restore the balance.
_LARGE_CLUSTER_FRACTION = 0.05


def find_clusters(text_keys: np.ndarray, group_keys: np.ndarray) -> np.ndarray:
    """Return each row's connected component, where equal text keys or group keys link rows.

    A key of 0 links nothing.
    """
    sources, targets = [], []
    for keys in (text_keys, group_keys):
        rows = np.flatnonzero(keys)
        _, first, codes = np.unique(keys[rows], return_index=True, return_inverse=True)
        sources.append(rows)
        targets.append(rows[first][codes])
    ends = np.concatenate(sources), np.concatenate(targets)
    links = coo_array((np.ones(len(ends[0]), bool), ends), shape=(len(text_keys), len(text_keys)))
    return connected_components(links, directed=False)[1]


def assign_splits(
    clusters: np.ndarray,
    input_splits: np.ndarray,
    is_machine: np.ndarray,
    is_human: np.ndarray,
    strata: np.ndarray,
    seed: int,
    target_fractions: dict[Split, float] = SPLIT_FRACTIONS,
) -> np.ndarray:
    """Return the `Split` of each row, stratified by `strata`. `is_machine` and `is_human` mark the rows to count.

    A row keeps its entry of `input_splits`, unless its cluster has a row in a higher split: then it gets `Split.NONE`.
    A row without one follows its cluster, or else goes to train. A split that is absent from `input_splits` is sampled
    from train.
    """
    cluster_count = clusters.max(initial=-1) + 1
    cluster_splits = np.full(cluster_count, Split.TRAIN, np.int8)
    np.maximum.at(cluster_splits, clusters, input_splits)
    is_leaking = (input_splits != Split.NONE) & (input_splits < cluster_splits[clusters])

    fractions = {
        split: fraction
        for split, fraction in target_fractions.items()
        if split == Split.TRAIN or not (input_splits == split).any()
    }
    fractions[Split.TRAIN] += 1 - sum(fractions.values())
    human_counts, machine_counts = (
        np.bincount(clusters[is_human], minlength=cluster_count),
        np.bincount(clusters[is_machine], minlength=cluster_count),
    )
    classes = (human_counts > 0) + 2 * (machine_counts > 0)
    sizes = np.maximum(human_counts + machine_counts, 1)
    stratum = np.zeros(cluster_count, np.int64)
    np.maximum.at(stratum, clusters, strata)
    random_keys = np.random.default_rng(seed).random(cluster_count)
    is_unassigned = cluster_splits == Split.TRAIN
    for class_code in np.unique(classes[is_unassigned]):
        members = np.flatnonzero(is_unassigned & (classes == class_code))
        large_sizes = np.where(sizes[members] > _LARGE_CLUSTER_FRACTION * sizes[members].sum(), sizes[members], 0)
        members = members[np.lexsort((random_keys[members], stratum[members], -large_sizes))]
        cluster_splits[members] = _allocate_clusters(sizes[members], fractions)
    return np.where(is_leaking, Split.NONE, cluster_splits[clusters]).astype(np.int8)


def _allocate_clusters(sizes: np.ndarray, fractions: dict[Split, float]) -> list[Split]:
    """Assign each cluster to the split that is furthest below its fraction, so the first clusters cover every split."""
    fill_levels = dict.fromkeys(fractions, 0.0)
    assigned = []
    for size in sizes.tolist():
        split = min(fill_levels, key=fill_levels.__getitem__)
        fill_levels[split] += size / fractions[split]
        assigned.append(split)
    return assigned
