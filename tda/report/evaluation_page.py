"""Render the HTML report of an evaluation."""

import json
import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from jinja2 import UndefinedError

from tda.detectors.assessment import CHARTS_PATH, EXCLUSION_REASONS
from tda.errors import TdaError, UsageError
from tda.evaluation.metrics import FPR_BY_DETECTION_METRIC
from tda.io.storage import NotFound, get_storage, join_uri
from tda.report.charts import Axis, Chart
from tda.report.page import render_report_page
from tda.report.text import format_percent, format_rate

_TOP_HEAD_COUNT = 5
_DIAGONAL_POINT_COUNT = 40


@dataclass(frozen=True)
class HeadWeightMap:
    """Normalized weights of the attention heads.

    `weights` is [layers][heads] and sums to 1. `top_heads` holds (layer, head, weight) for the largest weights.
    """

    weights: list[list[float]]
    top_heads: list[tuple[int, int, float]]


def render_evaluation_page(directory: str, endpoint: str | None) -> bytes:
    """Return the HTML report of the evaluation stored in `directory`."""
    try:
        metrics = _read_json(join_uri(directory, "metrics.json"), endpoint)
        if metrics is None:
            raise UsageError(
                f"{directory} holds no scan and no evaluation. Pass the --out of `tda scan`, `tda "
                "evaluate` or `tda flow`."
            )
        charts = _read_json(join_uri(directory, CHARTS_PATH), endpoint)
        return render_report_page(
            f"Evaluation report: {directory.rpartition('/')[2]}",
            "evaluation.html",
            directory=directory,
            metrics=metrics,
            reasons=EXCLUSION_REASONS,
            roc=charts and _build_roc_chart(charts["roc"], metrics),
            heads=charts and _build_head_map(charts["heads"]),
        )
    except TdaError:
        raise
    except (ValueError, LookupError, TypeError, UndefinedError) as error:
        raise TdaError(
            f"the evaluation in {directory} is corrupt or was not written by tda. Run `tda evaluate` again."
        ) from error


def _read_json(uri: str, endpoint: str | None) -> Any:
    try:
        return json.loads(get_storage(uri, endpoint).read(uri)[0])
    except NotFound:
        return None


def _build_roc_chart(points: list[list[float]], metrics: dict[str, Any]) -> Chart:
    """Return the ROC chart. Its log axis extends down to one false positive; lower rates, including 0, are clipped."""
    decades = max(math.ceil(math.log10(metrics["human"])), 2)
    ticks = {10.0**-power: format_rate(10.0**-power) for power in range(0, decades + 1, 1 + decades // 5)}
    chart = Chart(
        Axis("Human texts wrongly called machine (log scale)", 10.0**-decades, 1, ticks, math.log10),
        Axis.from_max_fraction("Machine texts caught", 1),
    )
    steps = [(end, recall) for (left, recall), (right, _) in pairwise(points) for end in (left, right)]
    chart.draw_lines("curve", "This detector", [*steps, (1, 1)])
    chart.draw_lines(
        "guide",
        "Guessing",
        ((fraction, fraction) for fraction in np.geomspace(chart.x.low, 1, _DIAGONAL_POINT_COUNT).tolist()),
    )
    for key, fpr in FPR_BY_DETECTION_METRIC.items():
        chart.add_marker(
            "added", "At 1% and 5%", (fpr, metrics[key]), f"{format_percent(metrics[key])} caught at {format_rate(fpr)}"
        )
    return chart


def _build_head_map(weights: list[list[float]] | None) -> HeadWeightMap | None:
    if weights is None or not np.any(weights):
        return None
    fractions = np.array(weights) / np.sum(weights)
    order = np.argsort(-fractions, axis=None, kind="stable")[: min(_TOP_HEAD_COUNT, np.count_nonzero(fractions))]
    return HeadWeightMap(
        fractions.tolist(), [(*divmod(index, fractions.shape[1]), fractions.flat[index]) for index in order.tolist()]
    )
