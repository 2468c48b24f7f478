"""Combine separately fitted signals into one expert for each generator family."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import minimize
from torch.nn import functional

from tda.detectors.methods.ensemble.crops import HUMAN_CLASS
from tda.detectors.methods.experts.detector import MAX_Z_SCORE, LengthStandardiser, ReluNetwork
from tda.detectors.methods.experts.fitting import FittedView

# Lower bound of a window's log-odds, so that one clearly human window cannot cancel a machine-written one.
MIN_LOG_ODDS = -2.0
_FAMILY_LOSS_WEIGHT = 0.1
_MIN_FAMILY_FRACTION = 0.2


def make_linear_view(columns: Sequence[str], weights: np.ndarray, bias: np.ndarray, max_value: float) -> FittedView:
    """Return a view that gives `features @ weights + bias`, for features of magnitude up to `max_value`."""
    scale, width = max_value / MAX_Z_SCORE, len(columns)
    standardiser = LengthStandardiser(
        np.ones(1, np.float32), np.zeros((1, width), np.float32), np.full((1, width), scale**2, np.float32)
    )
    # The hidden layer is the identity, as relu(x) - relu(-x).
    identity = np.eye(weights.shape[1])
    layers = (scale * np.hstack([weights, -weights]), np.zeros(2 * len(bias)), np.vstack([identity, -identity]), bias)
    return FittedView(standardiser, ReluNetwork(*(layer.astype(np.float32) for layer in layers)), tuple(columns))


def compute_balanced_weights(classes: np.ndarray) -> np.ndarray:
    """Return float32 weights of mean 1 under which human and machine windows weigh the same.

    A rare generator family is weighted up, so that its expert is not dominated by the others.
    """
    counts = np.bincount(classes)
    totals = np.maximum(counts / counts[1:].sum(), _MIN_FAMILY_FRACTION) * (counts > 0)
    totals[HUMAN_CLASS] = totals[1:].sum()
    return (len(classes) * totals[classes] / totals.sum() / counts[classes]).astype(np.float32)


def combine_views(
    views: Sequence[FittedView], log_odds: np.ndarray, classes: np.ndarray, penalties: Sequence[float]
) -> list[FittedView]:
    """Scale `views` so that their sum predicts `classes`. `log_odds` is [windows, families, views].

    The windows must be ones that no view was fitted on. `penalties` has the L2 penalty on each view's weights. Each
    view gains a last, constant expert for `MIN_LOG_ODDS`.
    """
    _, family_count, view_count = log_odds.shape
    means, deviations = log_odds.mean(axis=0), log_odds.std(axis=0) + 1e-6
    inputs = torch.from_numpy((log_odds - means) / deviations).double()
    is_machine = torch.from_numpy(classes != HUMAN_CLASS).double()
    families, sample_weights = (
        torch.from_numpy(np.maximum(classes - 1, 0)),
        torch.from_numpy(compute_balanced_weights(classes)),
    )

    def compute_objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = torch.tensor(point, requires_grad=True)
        weights, biases = parameters[family_count:].view(family_count, view_count), parameters[:family_count]
        logits = (inputs * weights).sum(2) + biases
        losses = functional.binary_cross_entropy_with_logits(logits.logsumexp(1), is_machine, reduction="none")
        losses = losses + _FAMILY_LOSS_WEIGHT * is_machine * functional.cross_entropy(
            logits, families, reduction="none"
        )
        loss = (losses * sample_weights).mean() + (weights.square() * torch.tensor(penalties)).sum() / family_count
        return loss.item(), torch.autograd.grad(loss, parameters)[0].numpy()

    bounds = [(-20, 20)] * family_count + [(0, None)] * (family_count * view_count)
    point = minimize(compute_objective, np.ones(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds).x
    gains = point[family_count:].reshape(family_count, view_count) / deviations
    # The detector takes the mean of the experts' odds, and the fit took their sum.
    biases = np.append(point[:family_count] - (gains * means).sum(axis=1), MIN_LOG_ODDS) + np.log(family_count + 1)
    combined = []
    for view, gain in zip(views, gains.T, strict=True):
        output_weight = np.pad(view.network.output_weight * gain, ((0, 0), (0, 1)))
        bias = np.append(view.network.output_bias * gain, 0) + biases / view_count
        network = replace(
            view.network, output_weight=output_weight.astype(np.float32), output_bias=bias.astype(np.float32)
        )
        combined.append(replace(view, network=network))
    return combined
