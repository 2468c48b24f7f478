"""Plot the figures of the studies as PNG bytes."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tda.evaluation.metrics import ConfusionMatrix
from tda.report.text import escape_unprintable

Interval = tuple[float, float, float]  # a fraction, and the lower and upper bounds of its interval

_STYLE: Any = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
_CLASS_COLOURS = {"human": "#1f77b4", "machine": "#e6862b"}
_ACCURACY_LABEL = "accuracy (dotted: chance)"
_MARKERS = "os^Dv<>pPX*h"


@dataclass(frozen=True)
class HeatMap:
    """`values` is [layers, heads]."""

    title: str
    values: np.ndarray


def _render_as_png[**Arguments](draw: Callable[Arguments, Figure]) -> Callable[Arguments, bytes]:
    """Decorate a function that returns a figure so that it returns PNG bytes in the common style."""

    @wraps(draw)
    def render_png(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> bytes:
        sink = io.BytesIO()
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            draw(*arguments, **keywords).savefig(sink, format="png", dpi=110, metadata={"Software": None})
        return sink.getvalue()

    return render_png


@_render_as_png
def plot_accuracy_points(panels: Mapping[str, Mapping[str, Interval]]) -> Figure:
    """Plot one panel per data set, with a point and its interval for each name in that panel."""
    names = list(dict.fromkeys(name for panel in panels.values() for name in panel))
    figure = Figure((2.4 + 2.8 * len(panels), 1.2 + 0.3 * len(names)), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, panel) in zip(row, panels.items(), strict=True):
        values, errors = _to_error_bars(list(panel.values()))
        row_indices = [names.index(name) for name in panel]
        axes.errorbar(values, row_indices, xerr=errors, fmt="o", ms=4, lw=1, clip_on=False)
        for value, row_index in zip(values, row_indices, strict=True):
            axes.annotate(
                f"{100 * value:.1f}", (value, row_index), (0, 4), textcoords="offset points", ha="center", size=7
            )
        axes.axvline(0.5, color="grey", lw=0.8, ls=":")
        axes.set(
            title=escape_unprintable(title), xlim=(min(0.4, (values - errors[0]).min()), 1), xlabel=_ACCURACY_LABEL
        )
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    row[0].set_yticks(range(len(names)), list(map(escape_unprintable, names)))
    row[0].set_ylim(len(names) - 0.5, -0.7)
    return figure


@_render_as_png
def plot_accuracy_lines(lines: Mapping[str, Sequence[Interval]], tick_labels: Sequence[str], label: str) -> Figure:
    """Plot one line per entry of `lines`, over the categories `tick_labels`."""
    figure = Figure((8.5, 4.4), layout="constrained")
    axes = figure.subplots()
    for index, (name, line) in enumerate(lines.items()):
        values, errors = _to_error_bars(line)
        x_positions = np.arange(len(tick_labels)) + 0.02 * (index - len(lines) / 2)
        marker = _MARKERS[index % len(_MARKERS)]
        axes.errorbar(
            x_positions, values, errors, marker=marker, ms=4, lw=1.3, elinewidth=0.5, label=escape_unprintable(name)
        )
    axes.axhline(0.5, color="grey", lw=0.8, ls=":")
    axes.set_xticks(range(len(tick_labels)), list(map(escape_unprintable, tick_labels)))
    axes.set(xlabel=label, ylabel=_ACCURACY_LABEL)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.legend(loc="outside right upper", frameon=False)
    return figure


@_render_as_png
def plot_distributions(panels: Mapping[str, np.ndarray], machine: np.ndarray, label: str, shifts: HeatMap) -> Figure:
    """Plot a histogram by class for each panel, followed by the heat map `shifts` of the class separation."""
    columns = min(4, len(panels) + 1)
    rows = len(panels) // columns + 1
    figure = Figure((2.9 * columns, 2.5 * rows), layout="constrained")
    cells = list(figure.subplots(rows, columns, squeeze=False).flat)
    for axes, (title, values) in zip(cells, panels.items(), strict=False):
        bins = np.histogram_bin_edges(values, 40, tuple(np.quantile(values, [0.002, 0.998])))
        for (name, colour), class_mask in zip(_CLASS_COLOURS.items(), (~machine, machine), strict=True):
            axes.hist(values[class_mask], bins, color=colour, alpha=0.6, label=name)
        axes.set(title=title, xlabel=label, yticks=[])
    cells[0].legend(frameon=False)
    limit = float(np.abs(shifts.values).max()) or 1
    figure.colorbar(_draw_heat_map(cells[len(panels)], shifts, "RdBu_r", -limit, limit))
    for axes in cells[len(panels) + 1 :]:
        axes.remove()
    return figure


@_render_as_png
def plot_heat_maps(rows: Mapping[str, tuple[float, Sequence[HeatMap]]]) -> Figure:
    """Plot one row of heat maps per name. A row has one accuracy scale, which starts at its baseline."""
    columns = max(len(maps) for _, maps in rows.values())
    figure = Figure((2.7 * columns + 0.8, 2.6 * len(rows)), layout="constrained")
    for subfigure, (name, (baseline, maps)) in zip(
        figure.subfigures(len(rows), squeeze=False).flat, rows.items(), strict=True
    ):
        subfigure.suptitle(f"{escape_unprintable(name)} (majority baseline {baseline:.0%})", fontweight="bold")
        top = max(baseline + 0.05, *(float(heat_map.values.max()) for heat_map in maps))
        cells = subfigure.subplots(1, columns, squeeze=False)[0]
        images = [
            _draw_heat_map(axes, heat_map, "viridis", baseline, top) for axes, heat_map in zip(cells, maps, strict=True)
        ]
        subfigure.colorbar(images[0], ax=cells, format=PercentFormatter(1, decimals=0))
    return figure


@_render_as_png
def plot_agreement(exact: np.ndarray, estimated: np.ndarray, labels: tuple[str, str]) -> Figure:
    """Plot `estimated` against `exact`, with the identity line."""
    figure = Figure((4.2, 4), layout="constrained")
    axes = figure.subplots()
    axes.scatter(exact, estimated, s=14)
    axes.axline((exact[0], exact[0]), slope=1, color="grey", lw=0.8, ls=":")
    axes.set(xlabel=labels[0], ylabel=labels[1])
    return figure


@_render_as_png
def plot_learning_curves(rows: Mapping[str, tuple[Mapping[str, Sequence[float]], ConfusionMatrix]]) -> Figure:
    """Plot one row per name: its curves, keyed like `train_loss`, and its confusion matrix on the test split."""
    figure = Figure((9.6, 2.9 * len(rows)), layout="constrained")
    subfigures = figure.subfigures(len(rows), squeeze=False).flat
    for subfigure, (name, (curves, confusion)) in zip(subfigures, rows.items(), strict=True):
        subfigure.suptitle(escape_unprintable(name), fontweight="bold")
        loss, accuracy, matrix = subfigure.subplots(1, 3)
        for axes, metric in ((loss, "loss"), (accuracy, "accuracy")):
            for split in ("train", "validation"):
                values = curves[f"{split}_{metric}"]
                axes.plot(range(1, len(values) + 1), values, marker=".", label=split)
            axes.axvline(np.argmin(curves["validation_loss"]) + 1, color="grey", lw=0.8, ls=":", label="kept")
            axes.set(xlabel="epoch", ylabel=metric)
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        accuracy.yaxis.set_major_formatter(PercentFormatter(1))
        loss.legend(frameon=False)
        _draw_confusion(matrix, "test", confusion)
    return figure


@_render_as_png
def plot_temperature_sweep(
    panels: Mapping[str, tuple[float, np.ndarray]], temperatures: Sequence[float], names: Sequence[str]
) -> Figure:
    """Plot one panel per metric, given its value for human text and its values as [names, temperatures]."""
    figure = Figure((3.2 * len(panels), 3), layout="constrained")
    row, order = figure.subplots(1, len(panels), squeeze=False)[0], np.argsort(temperatures)
    for axes, (title, (human, values)) in zip(row, panels.items(), strict=True):
        axes.plot(np.take(temperatures, order), values.T[order], marker="o", ms=4, label=names)
        axes.axhline(human, color="grey", lw=0.8, ls=":", label="human")
        axes.set(title=title, xlabel="temperature")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    row[0].legend(frameon=False)
    return figure


@_render_as_png
def plot_confusion_matrices(panels: Mapping[str, ConfusionMatrix]) -> Figure:
    figure = Figure((3.2 * len(panels), 3), layout="constrained")
    for axes, (title, confusion) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        _draw_confusion(axes, title, confusion)
    return figure


def _draw_confusion(axes: Any, title: str, confusion: ConfusionMatrix) -> None:
    counts = np.array(
        [[confusion.true_negatives, confusion.false_positives], [confusion.false_negatives, confusion.true_positives]]
    )
    axes.imshow(counts, cmap="Blues", vmin=0, vmax=max(counts.max(), 1))
    for (row, column), count in np.ndenumerate(counts):
        axes.text(column, row, f"{count:,}", ha="center", va="center", c="white" if count > counts.max() / 2 else "k")
    axes.set(title=escape_unprintable(title), xlabel="judged", ylabel="written by")
    axes.set_xticks((0, 1), _CLASS_COLOURS)
    axes.set_yticks((0, 1), _CLASS_COLOURS)


def _draw_heat_map(axes: Any, heat_map: HeatMap, colormap: str, low: float, high: float) -> Any:
    axes.set(title=heat_map.title, xlabel="head", ylabel="layer")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True))
    return axes.imshow(heat_map.values, cmap=colormap, vmin=low, vmax=high, origin="lower")


def _to_error_bars(intervals: Sequence[Interval]) -> tuple[np.ndarray, np.ndarray]:
    values, low, high = np.array(intervals).T
    return values, np.array([values - low, high - values])
