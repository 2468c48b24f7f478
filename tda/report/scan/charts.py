"""Build the charts of a scan's score distribution, time trend and run history."""

import math
from collections.abc import Sequence
from itertools import compress, pairwise

import numpy as np

from tda.report.charts import Axis, Chart, Point, round_up_step
from tda.report.scan.groups import Grouping
from tda.report.scan.history import RunHistoryEntry
from tda.report.text import format_count, format_decimal, format_name, format_percent, format_timestamp
from tda.workflows.scan.score_index import BIN_WIDTH, ScoreHistogram, get_lower_edge

_MAX_BARS = 48
_MIN_BARS = 16
_OUTLIER_FRACTION = 0.002
_MAX_MARKERS = 60
_MAX_TIME_TICKS = 4
_MIN_TIME_MARGIN = 12  # periods


def build_distribution_chart(scored: ScoreHistogram, flagged: ScoreHistogram, human: ScoreHistogram | None) -> Chart:
    """Return the histogram chart of the scores. Outliers are counted in the outermost bars."""
    histograms = [scored, human] if human else [scored]
    ends = np.concatenate(
        [histogram.get_quantile_bins([_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION]) for histogram in histograms]
    )
    bars = np.clip(2 * math.sqrt(scored.total), _MIN_BARS, _MAX_BARS)
    width = math.ceil((np.ptp(ends) + 1) / bars)
    bins = np.arange(ends.min() - width, ends.max() + 2 * width + 1, width)
    edges = [get_lower_edge(bin_index) for bin_index in bins.tolist()]

    def compute_fractions(histogram: ScoreHistogram, total: int) -> list[float]:
        return (np.diff(histogram.count_below(bins[1:-1]), prepend=0, append=histogram.total) / total).tolist()

    def build_bars(heights: list[float], gap: float) -> list[list[Point]]:
        return [
            [(left + gap, 0), (left + gap, height), (right - gap, height), (right - gap, 0)]
            for (left, right), height in zip(pairwise(edges), heights, strict=True)
        ]

    step = round_up_step((edges[-1] - edges[0]) / 8)
    ticks = (step * index for index in range(math.ceil(edges[0] / step), math.floor(edges[-1] / step) + 1))
    labels = {tick: format_decimal(tick, max(0, -math.floor(math.log10(step)))) for tick in ticks}
    chart = Chart(
        Axis("Score: higher is more machine-like", edges[0], edges[-1], labels),
        Axis.from_max_fraction(
            "Fraction of documents", max(max(compute_fractions(histogram, histogram.total)) for histogram in histograms)
        ),
    )
    for css_class, label, histogram in (("corpus", "This corpus", scored), ("flagged", "Flagged", flagged)):
        outlines = build_bars(compute_fractions(histogram, scored.total), 0.06 * width * BIN_WIDTH)
        chart.draw_lines(css_class, label, *(column for column in outlines if column[1][1]))
    if human:
        outline = (point for column in build_bars(compute_fractions(human, human.total), 0) for point in column[1:3])
        chart.draw_lines("human", "Human calibration texts", outline)
    return chart


def build_time_chart(grouping: Grouping) -> Chart | None:
    """Return the chart of the estimate by period, or None if fewer than two periods have one."""
    periods = [(group, group.estimate) for group in grouping.groups if group.name and group.estimate]
    if len(periods) < 2:
        return None
    times = np.array([group.name for group, _ in periods], "datetime64")
    # A few wrong dates, such as 1970-01-01, would compress the axis.
    counts = np.array([group.scored for group, _ in periods])
    first, last = np.searchsorted(np.cumsum(counts) / counts.sum(), [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION])
    ordinals = times.astype(np.int64)
    margin = max(ordinals[last] - ordinals[first], _MIN_TIME_MARGIN)
    is_shown = (ordinals[first] - margin <= ordinals) & (ordinals <= ordinals[last] + margin)
    periods, offsets = list(compress(periods, is_shown)), ordinals[is_shown].tolist()
    start, end = offsets[0], offsets[-1]
    ticks = np.arange(start, end + 1, math.ceil((end - start + 1) / _MAX_TIME_TICKS))
    labels = dict(zip(ticks.tolist(), map(str, ticks.astype(times.dtype)), strict=True))
    padding = 0.03 * max(end - start, 1)
    chart = Chart(
        Axis(format_name(grouping.key.label), start - padding, end + padding, labels),
        Axis.from_max_fraction("Machine-generated documents", max(estimate.high for _, estimate in periods)),
    )
    points, lows, highs = (
        [(offset, getattr(estimate, name)) for offset, (_, estimate) in zip(offsets, periods, strict=True)]
        for name in ("point", "low", "high")
    )
    chart.draw_lines("band", "95% interval", [*lows, *reversed(highs)])
    chart.draw_lines("estimate", "Estimate", points)
    for point, (group, estimate) in zip(points, periods, strict=True) if len(periods) <= _MAX_MARKERS else ():
        title = f"{group.name}: {format_percent(estimate.point)} of {format_count(group.scored, 'document')}"
        chart.add_marker("estimate", "Estimate", point, title)
    return chart


def build_run_chart(runs: Sequence[RunHistoryEntry]) -> Chart | None:
    """Return the chart of the estimated and flagged fractions by run, or None if fewer than two runs have verdicts."""
    runs = [run for run in runs if run.flagged_fraction is not None]
    if len(runs) < 2:
        return None
    flagged_fractions, false_positive_rates = (
        [run.flagged_fraction or 0 for run in runs],
        [run.fpr or 0 for run in runs],
    )
    times = [format_timestamp(run.finished) for run in runs]
    one_day = times[0][:10] == times[-1][:10]
    ticks = range(len(runs) - 1, -1, -math.ceil(len(runs) / 4))
    labels: dict[float, str] = {tick: times[tick][11:] if one_day else times[tick][5:10] for tick in ticks}
    estimates = {index: run.estimated_fraction for index, run in enumerate(runs) if run.estimated_fraction is not None}
    added_fractions = [run.added_flagged_fraction or 0 for run in runs]
    chart = Chart(
        Axis(f"Runs, by {'time' if one_day else 'month and day'} in UTC", -0.5, len(runs) - 0.5, labels),
        Axis.from_max_fraction(
            "Fraction of documents",
            max(*flagged_fractions, *estimates.values(), *false_positive_rates, *added_fractions),
        ),
    )
    for index, run in enumerate(runs):
        if run.added_flagged_fraction is not None:
            css_class, label = ("alert", "Raised an alert") if run.alert else ("added", "Flagged, of the added rows")
            title = (
                f"{times[index]}: {format_percent(run.added_flagged_fraction)} flagged, "
                f"{format_count(run.added, 'row')} added"
            )
            chart.add_marker(css_class, label, (index, run.added_flagged_fraction), title)
    chart.draw_lines("estimate", "Estimated machine text", estimates.items())
    chart.draw_lines("curve", "Flagged, of all rows", enumerate(flagged_fractions))
    steps = ((index + offset, rate) for index, rate in enumerate(false_positive_rates) for offset in (-0.5, 0.5))
    chart.draw_lines("guide", "False-positive rate", steps)
    return chart
