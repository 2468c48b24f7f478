"""Attribute a window's score to its features, and a detector's weights to attention heads.

A score is decomposed along a path of two segments. The first goes from the baseline, a reference window of full length,
to the reference window of the scored window's length. The second is a straight line from there to the window's
standardised features, and each feature gets its integrated gradient (Sundararajan et al., 2017). The contributions sum
to the score without a residual or rescaling.
"""

import re
from dataclasses import dataclass

import numpy as np

from tda.detectors.detector import Detector
from tda.detectors.methods.experts.detector import ExpertsDetector, compute_knot_weights
from tda.detectors.methods.linear.detector import LinearDetector

_HEAD_PATTERN = re.compile(r"L(\d+)H(\d+)\.")
_UNIFORM_BREAKPOINTS = np.linspace(0, 1, 65)
_GAUSS_NODES, _GAUSS_WEIGHTS = np.polynomial.legendre.leggauss(4)


@dataclass(frozen=True, eq=False)
class Attribution:
    """A window's score is `baseline`, plus its entry of `length`, plus its row of `features` [windows, columns].

    A reference window has each feature at its human median or, if the detector stores none, at its mean in training.
    """

    baseline: float
    length: np.ndarray
    features: np.ndarray


def parse_head(column: str) -> tuple[int, int] | None:
    """Return the (layer, head) in the name `column`, or None if it names no head."""
    match = _HEAD_PATTERN.match(column)
    return (int(match[1]), int(match[2])) if match else None


def compute_head_weights(detector: Detector) -> np.ndarray | None:
    """Return float [layers, heads]: each head's fraction of the weights on the heads' standardised features.

    The fractions sum to 1. Return None if `detector` reads no head.
    """
    encoder = detector.extraction.encoder
    totals = np.zeros((encoder.layers, encoder.heads))
    for column, weight in zip(detector.columns, _compute_column_weights(detector), strict=True):
        if head := parse_head(column):
            totals[head] += weight
    return totals / totals.sum() if totals.any() else None


def compute_attribution(detector: Detector, features: np.ndarray, tokens: np.ndarray) -> Attribution | None:
    """Decompose the scores of windows with `features` [windows, columns] and the lengths `tokens`.

    Return None for a method whose only column is the output of its own model.
    """
    if not isinstance(detector, LinearDetector | ExpertsDetector):
        return None
    references = np.stack(
        [_make_reference_window(detector, length) for length in (detector.extraction.windows.tokens, *tokens)]
    )
    reference_scores = detector.score_windows(references).astype(np.float64)
    if isinstance(detector, LinearDetector):
        contributions = (
            detector.standardiser(features) - detector.standardiser(references[1:])
        ) * detector.coefficients[:-1]
    else:
        pairs = zip(references[1:], features, strict=True)
        contributions = np.stack([_compute_integrated_gradients(detector, np.stack(endpoints)) for endpoints in pairs])
    return Attribution(float(reference_scores[0]), reference_scores[1:] - reference_scores[0], contributions)


def _make_reference_window(detector: LinearDetector | ExpertsDetector, tokens: int) -> np.ndarray:
    if detector.human_ranges:
        values = detector.human_ranges.interpolate_quantiles(tokens)[1]
    elif isinstance(detector, LinearDetector):
        values = detector.standardiser.mean
    else:
        values = np.zeros(len(detector.columns), np.float32)
        for view in detector.views:
            values[view.column_indices] = (
                compute_knot_weights(view.standardiser.knots, np.array([tokens]))[0] @ view.standardiser.mean
            )
    if isinstance(detector, ExpertsDetector):
        values[0] = tokens
    return values


def _compute_integrated_gradients(detector: ExpertsDetector, endpoints: np.ndarray) -> np.ndarray:
    """Return the float32 [columns] contributions on the path from the first row of `endpoints` to the second.

    The path is split wherever a ReLU changes state. Between breakpoints the experts are linear and only their softmax
    weights vary, smoothly, so Gauss-Legendre quadrature is exact up to rounding.
    """
    views = detector.views
    standardised = [
        view.standardiser(endpoints[:, view.column_indices], endpoints[:, 0]).astype(np.float64) for view in views
    ]
    networks = [view.network for view in views]
    first, last = np.hstack(
        [
            inputs @ network.hidden_weight + network.hidden_bias
            for inputs, network in zip(standardised, networks, strict=True)
        ]
    )
    output_weight = np.vstack([network.output_weight for network in networks])

    changes_sign = first * last < 0
    breakpoints = np.union1d(_UNIFORM_BREAKPOINTS, first[changes_sign] / (first - last)[changes_sign])
    half_widths = np.diff(breakpoints)[:, None] / 2
    nodes, weights = (
        (breakpoints[:-1, None] + half_widths * (1 + _GAUSS_NODES)).ravel(),
        (half_widths * _GAUSS_WEIGHTS).ravel(),
    )
    activations = np.maximum(first + nodes[:, None] * (last - first), 0)
    log_odds = activations @ output_weight + sum(network.output_bias for network in networks)
    expert_weights = np.exp(log_odds - np.logaddexp.reduce(log_odds, axis=1, keepdims=True))
    gradients = weights @ ((activations > 0) * (expert_weights @ output_weight.T))

    contributions = np.zeros(len(detector.columns), np.float32)
    gradients_by_view = np.split(gradients, np.cumsum([len(network.hidden_bias) for network in networks])[:-1])
    for view, (start, end), gradient in zip(views, standardised, gradients_by_view, strict=True):
        contributions[view.column_indices] += (end - start) * (view.network.hidden_weight @ gradient)
    return contributions


def _compute_column_weights(detector: Detector) -> np.ndarray:
    """Return each column's weight. In a network, that is the norm of its paths to the outputs."""
    if isinstance(detector, LinearDetector):
        return np.abs(detector.coefficients[:-1]) * (detector.standardiser.gain > 0)
    weights = np.zeros(len(detector.columns))
    for view in detector.views if isinstance(detector, ExpertsDetector) else ():
        paths = view.network.hidden_weight * np.linalg.norm(view.network.output_weight, axis=1)
        weights[view.column_indices] += np.linalg.norm(paths, axis=1) * view.standardiser.is_variable
    return weights
