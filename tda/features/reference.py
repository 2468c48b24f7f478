"""The reference engine, on ripser and networkx, which defines the correct values.

Both libraries are imported lazily: a worker's self-check uses only barcodes, and must start quickly.
"""

from itertools import islice

import numpy as np

from tda.features.bar_statistics import compute_bar_statistics
from tda.features.packed import WEIGHT_FLOOR
from tda.features.settings import CYCLE_CAP, FeatureSettings


def compute_reference_topology(maps: np.ndarray, settings: FeatureSettings) -> np.ndarray:
    """Return float32 [heads, graph features + barcode features] for float32 `maps` [heads, n, n]."""
    rows = [
        [
            *(value for threshold in settings.thresholds for value in compute_graph_measures(head, threshold)),
            *compute_barcode_features(head),
        ]
        for head in maps
    ]
    return np.array(rows, np.float32)


def compute_graph_measures(head: np.ndarray, threshold: float) -> tuple[float, ...]:
    """Return GRAPH_MEASURES for the graph with an edge wherever the float32 [n, n] `head` is at least `threshold`."""
    import networkx as nx

    size = len(head)
    arcs = np.argwhere(head >= np.float32(threshold)).tolist()
    directed, undirected = nx.empty_graph(size, nx.DiGraph), nx.empty_graph(size, nx.Graph)
    directed.add_edges_from(arcs)
    undirected.add_edges_from(arcs)
    components = nx.number_connected_components(undirected)
    return (
        len(arcs),
        2 * len(arcs) / size,
        nx.number_strongly_connected_components(directed),
        sum(1 for _ in islice(nx.simple_cycles(directed), CYCLE_CAP)),
        components,
        undirected.number_of_edges() - size + components,
    )


def compute_distance_matrix(head: np.ndarray) -> np.ndarray:
    """Return the symmetric float32 [n, n] whose Vietoris-Rips filtration gives the barcodes."""
    weights = np.where(head > np.float32(WEIGHT_FLOOR), head, 0).astype(np.float32)
    distances = 1 - np.maximum(weights, weights.T)
    np.fill_diagonal(distances, 0)
    return distances


def compute_barcodes(head: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the H0 and H1 births and deaths of `head`, each float32 [bars, 2], without infinite or empty bars."""
    # The compiled module that `ripser.ripser` wraps. The wrapper imports scikit-learn, which would cost every worker
    # seconds.
    from pyRipser import doRipsFiltrationDM

    upper = compute_distance_matrix(head)[~np.tri(len(head), dtype=bool)]
    max_dimension, max_distance, field, cocycles = 1, np.inf, 2, False
    intervals = doRipsFiltrationDM(upper, max_dimension, max_distance, field, cocycles)["births_and_deaths_by_dim"]
    h0, h1 = (filter_finite_bars(np.array(times, np.float32).reshape(-1, 2)) for times in intervals)
    return h0, h1


def filter_finite_bars(bars: np.ndarray) -> np.ndarray:
    """Return the finite `bars` of positive length."""
    return bars[np.isfinite(bars[:, 1]) & (bars[:, 1] > bars[:, 0])]


def compute_barcode_features(head: np.ndarray) -> np.ndarray:
    """Return float32 [19], in the order of BARCODE_NAMES."""
    return describe_barcodes(*compute_barcodes(head))


def describe_barcodes(h0: np.ndarray, h1: np.ndarray) -> np.ndarray:
    spans = np.array([[[0, len(h0)], [len(h0), len(h0) + len(h1)]]])
    return compute_bar_statistics(np.concatenate([h0, h1]), spans)[0]
