"""Build an experts detector: fit its views, prune their columns and weight them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import minimize

from tda.detectors.data.examples import LabelledWindows
from tda.detectors.human_ranges import HumanRanges
from tda.detectors.methods.experts.detector import (
    ExpertsDetector,
    FeatureView,
    ReluNetwork,
    ViewModel,
)
from tda.detectors.methods.experts.generator_families import find_families, group_generators
from tda.detectors.methods.experts.networks import TrainingTargets, fit_network
from tda.detectors.methods.feature_data import FeatureData, FeatureInputs
from tda.detectors.methods.fitting import FitResult
from tda.encoder.settings import LENGTH_COLUMN, LIKELIHOOD_STATISTICS, ExtractionConfig

MAX_TOPOLOGY_HEADS = 24
_EXPENSIVE_FAMILIES = ("graph", "barcode")
_KEPT_MEASURE_FRACTION = 2 / 3
_EPOCHS, _RANKING_EPOCHS = 8, 3
_RANKING_WINDOWS = 4096
_WEIGHT_VARIANCE_PENALTY = 0.03
_MIN_VIEW_WEIGHT = 0.02
# Validation texts come from the training domains, which favours wide views. Likelihood statistics generalise better.
_MIN_LIKELIHOOD_WEIGHT = 0.8
_MIN_DEVIATION = 0.1


@dataclass(frozen=True, eq=False)
class FittedView(ViewModel):
    """A view that is not yet part of a detector, and so refers to its `columns` by name."""

    columns: tuple[str, ...]

    def compute_log_odds(self, examples: LabelledWindows) -> np.ndarray:
        """Return float32 [windows, families]."""
        blocks = examples.iter_blocks(self.columns)
        return np.vstack([self.score_values(block, examples.tokens[rows]) for rows, block in blocks])


@dataclass(frozen=True, eq=False)
class ViewFitter:
    """Fits views that predict `targets` from columns of `examples`."""

    examples: LabelledWindows
    targets: TrainingTargets
    seed: int
    memory_bytes: int

    def fit_view(self, columns: Sequence[str], epochs: int = _EPOCHS) -> FittedView:
        fitted = fit_network(self.examples, columns, self.targets, epochs, self.seed, self.memory_bytes)
        return FittedView(*fitted, tuple(columns))

    def prune_topology_columns(self, columns: Sequence[str], head_count: int) -> list[str]:
        """Return the `columns` of the `head_count` heads and of the measures that a preliminary fit ranks highest."""
        selected = _select_topology_columns(self.fit_view(columns, _RANKING_EPOCHS), self.examples, head_count)
        return [name for name in columns if name in selected]


class ExpertsData(FeatureData):
    """Stored features, after the window's length, by which every view standardises them."""

    extra_columns = (LENGTH_COLUMN,)


def fit_experts(inputs: FeatureInputs) -> FitResult:
    """Fit one view for each feature family, with one output for each generator family."""
    train, view_columns = inputs.train, _group_view_columns(inputs.extraction, inputs.families)
    families = find_families(train, view_columns)
    fitter = ViewFitter(train, TrainingTargets.from_examples(train, families), inputs.seed, inputs.memory_bytes // 4)
    columns, views = assign_view_columns(_scale_views(_fit_views(fitter, view_columns), inputs.validation, families))
    detector = ExpertsDetector(
        extraction=inputs.extraction,
        columns=columns,
        views=views,
        human_ranges=HumanRanges.from_examples(train, columns),
        **inputs.detector_fields,
    )
    return FitResult(detector, experts=group_generators(families))


def _group_view_columns(extraction: ExtractionConfig, families: Sequence[str]) -> dict[str, list[str]]:
    """Return the columns of one view per feature family.

    The language model's hidden states get a separate view, because they would dominate its few statistics.
    """
    views = {family: extraction.columns.get_family_columns(family, extraction.encoder) for family in families}
    if likelihood := views.get("likelihood"):
        statistic_count = len(LIKELIHOOD_STATISTICS)
        views |= {"likelihood": likelihood[:statistic_count], "language states": likelihood[statistic_count:]}
    return views


def _fit_views(fitter: ViewFitter, views: Mapping[str, Sequence[str]]) -> dict[str, FittedView]:
    """Fit `views`. The graph and barcode views are pruned together first."""
    expensive_columns = [name for view in _EXPENSIVE_FAMILIES for name in views.get(view, ())]
    dropped = set(expensive_columns)
    if expensive_columns:
        dropped.difference_update(fitter.prune_topology_columns(expensive_columns, MAX_TOPOLOGY_HEADS))
    kept = {view: [name for name in columns if name not in dropped] for view, columns in views.items()}
    return {view: fitter.fit_view(columns) for view, columns in kept.items() if columns}


def _scale_views(
    views: Mapping[str, FittedView], validation: LabelledWindows, families: Mapping[str, int]
) -> list[FittedView]:
    """Scale `views` to fit the `validation` windows, and drop those with a negligible weight."""
    log_odds = np.stack([view.compute_log_odds(validation) for view in views.values()], axis=-1).astype(np.float64)
    weights = _fit_view_weights(log_odds, TrainingTargets.from_examples(validation, families), list(views))
    is_human = ~validation.machine
    gains, shifts = _fit_expert_scales(log_odds[is_human] @ weights, validation.tokens[is_human])
    return [
        replace(view, network=_scale_outputs(view.network, weight * gains, shifts * weight / weights.sum()))
        for view, weight in zip(views.values(), weights, strict=True)
        if weight
    ]


def assign_view_columns(views: Iterable[FittedView]) -> tuple[tuple[str, ...], tuple[FeatureView, ...]]:
    """Return a detector's columns, which start with the window's length, and `views` indexed into them."""
    columns, indexed_views = [LENGTH_COLUMN], []
    for view in views:
        indexed_views.append(FeatureView(view.standardiser, view.network, len(columns) + np.arange(len(view.columns))))
        columns += view.columns
    return tuple(columns), tuple(indexed_views)


def _fit_view_weights(log_odds: np.ndarray, targets: TrainingTargets, names: Sequence[str]) -> np.ndarray:
    """Return the weight of each view. `log_odds` is [windows, experts, views]."""

    def compute_objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.tensor(point, requires_grad=True)
        loss = targets.compute_loss(torch.from_numpy(log_odds) @ weights)
        loss = loss + _WEIGHT_VARIANCE_PENALTY * (weights - weights.mean()).square().sum()
        return loss.item(), torch.autograd.grad(loss, weights)[0].numpy()

    uniform_weights = np.full(len(names), 1 / len(names))
    bounds = [(_MIN_LIKELIHOOD_WEIGHT if name == "likelihood" else 0, 2) for name in names]
    weights = minimize(compute_objective, uniform_weights, jac=True, method="L-BFGS-B", bounds=bounds).x
    return np.where(weights < _MIN_VIEW_WEIGHT, 0, weights) if weights.max() >= _MIN_VIEW_WEIGHT else uniform_weights


def _fit_expert_scales(human_log_odds: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a gain and a shift per expert that equalise the mean and deviation of `human_log_odds` [windows, experts].

    Otherwise the noisiest expert would cause all false positives, and mask the other experts' detections.
    """
    means = np.average(human_log_odds, axis=0, weights=tokens)
    deviations = np.sqrt(np.average(np.square(human_log_odds - means), axis=0, weights=tokens)) + _MIN_DEVIATION
    gains = deviations.mean() / deviations
    return gains, means.mean() - gains * means


def _scale_outputs(network: ReluNetwork, gains: np.ndarray, shifts: np.ndarray) -> ReluNetwork:
    output_weight, bias = network.output_weight * gains, network.output_bias * gains + shifts
    return replace(network, output_weight=output_weight.astype(np.float32), output_bias=bias.astype(np.float32))


def _select_topology_columns(view: FittedView, examples: LabelledWindows, head_count: int) -> set[str]:
    """Return the columns of the `head_count` most important heads and of the most important measures.

    A column's importance is the covariance of its contribution to the hidden units with the outputs of those units.
    """
    sample = examples.select_windows(np.arange(len(examples)) < _RANKING_WINDOWS)
    network, importance = view.network, np.zeros(len(view.columns))
    for rows, block in sample.iter_blocks(view.columns):
        standardised = view.standardiser(block, sample.tokens[rows])
        active = standardised @ network.hidden_weight + network.hidden_bias > 0
        importance += np.sum(
            ((active * (network(standardised) @ network.output_weight.T)) @ network.hidden_weight.T) * standardised,
            axis=0,
        )
    by_head: dict[str, float] = defaultdict(float)
    by_measure: dict[str, float] = defaultdict(float)
    name_parts = [name.split(".", 1) for name in view.columns]
    for (head, measure), value in zip(name_parts, importance, strict=True):
        by_head[head] += value
        by_measure[measure] += value
    heads = sorted(by_head, key=by_head.__getitem__)[-head_count:]
    measures = sorted(by_measure, key=by_measure.__getitem__)[-round(_KEPT_MEASURE_FRACTION * len(by_measure)) :]
    return {f"{head}.{measure}" for head in heads for measure in measures}
