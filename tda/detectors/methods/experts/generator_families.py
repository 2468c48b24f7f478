"""Cluster generators with similar output into families, each of which gets one expert."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.sparse import csr_array

from tda.detectors.data.examples import LabelledWindows
from tda.detectors.data.rows import encode_names
from tda.detectors.methods.experts.networks import fit_standardiser

MAX_FAMILIES = 4
_MIN_WINDOW_COUNT = 100
_MAX_COSINE_DISTANCE = 0.75  # 1 - cosine


def find_families(examples: LabelledWindows, views: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """Return each generator's family index, by the direction from its domains' mean human features to its own."""
    machine = examples.machine
    names, codes, counts = np.unique(examples.generators[machine], return_inverse=True, return_counts=True)
    common_codes = np.flatnonzero(counts >= _MIN_WINDOW_COUNT)
    if len(common_codes) < 2:
        return dict.fromkeys(names, 0)

    domains = encode_names(examples.domains)
    # A row for each generator, then one for the human texts of each domain.
    group_indices = np.where(machine, 0, len(names) + domains)
    group_indices[machine] = codes
    membership = csr_array(
        (np.ones(len(group_indices), np.float32), (group_indices, np.arange(len(group_indices))))
    ).tocsc()
    membership.resize(len(names) + domains.max() + 1, len(group_indices))
    columns = views.get("pattern") or next(iter(views.values()))
    standardiser = fit_standardiser(examples, columns)
    sums = np.zeros((membership.shape[0], len(columns)))
    for rows, block in examples.iter_blocks(columns):
        sums += membership[:, rows] @ standardiser(block, examples.tokens[rows])
    sizes = membership.sum(axis=1)[:, None]
    human_sums, human_sizes = sums[len(names) :], sizes[len(names) :]
    human_means = np.where(
        human_sizes > 0, human_sums / np.maximum(human_sizes, 1), human_sums.sum(0) / human_sizes.sum()
    )
    by_domain = csr_array((np.ones(len(codes)), (codes, domains[machine])), (len(names), len(human_means)))
    directions = sums[: len(names)] - by_domain @ human_means
    directions /= np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 1e-9)

    tree = linkage(directions[common_codes], "average", "sqeuclidean")  # twice the cosine distance
    max_distance = max(2 * _MAX_COSINE_DISTANCE, tree[-MAX_FAMILIES, 2] if len(tree) >= MAX_FAMILIES else 0)
    families = fcluster(tree, max_distance, "distance") - 1
    nearest = (directions @ directions[common_codes].T).argmax(axis=1)
    return dict(zip(names, encode_names(families[nearest]).tolist(), strict=True))


def group_generators(families: Mapping[str, int]) -> tuple[tuple[str, ...], ...]:
    """Return the generators of each family, given the family index of each generator."""
    indices = sorted(set(families.values()))
    return tuple(tuple(name for name in families if families[name] == index) for index in indices)
