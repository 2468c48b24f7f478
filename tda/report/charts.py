"""Compute the geometry of the charts that assets/charts.html renders.

Coordinates are percentages of the plot area from its top left, so a chart scales while its font size stays fixed.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from tda.report.text import format_rate

Point = tuple[float, float]


def round_up_step(min_step: float) -> float:
    """Return the smallest number of the form 1, 2 or 5 times a power of ten that is at least `min_step`."""
    scale = 10.0 ** math.floor(math.log10(min_step))
    return next(scale * factor for factor in (1, 2, 5, 10) if scale * factor >= min_step * (1 - 1e-9))


@dataclass(frozen=True)
class Axis:
    """A chart axis from `low` to `high`.

    `ticks` maps values to labels, and `scale` transforms values, as log10 does.
    """

    title: str
    low: float
    high: float
    ticks: dict[float, str]
    scale: Callable[[float], float] = float

    @classmethod
    def from_max_fraction(cls, title: str, max_fraction: float) -> Self:
        """Return a percentage axis from 0 to the first round tick at or above `max_fraction`."""
        step = round_up_step(max(max_fraction, 0.001) / 5)
        step_count = max(math.ceil(max_fraction / step - 1e-9), 1)
        return cls(
            title, 0, step_count * step, {index * step: format_rate(index * step) for index in range(step_count + 1)}
        )

    def to_percent(self, value: float) -> float:
        """Return the position of `value` as a percentage of the axis, clipped to its ends."""
        low, high = self.scale(self.low), self.scale(self.high)
        return round(100 * (self.scale(min(max(value, self.low), self.high)) - low) / (high - low), 2)


class ChartPath(NamedTuple):
    """An SVG path and its CSS class."""

    css_class: str
    path: str


class ChartMarker(NamedTuple):
    css_class: str
    x: float
    y: float
    title: str


@dataclass
class Chart:
    """A chart's axes, paths and markers. `legend` maps their CSS classes to labels."""

    x: Axis
    y: Axis
    legend: dict[str, str] = field(default_factory=dict)
    shapes: list[ChartPath] = field(default_factory=list)
    dots: list[ChartMarker] = field(default_factory=list)

    def draw_lines(self, css_class: str, label: str, *lines: Iterable[Point]) -> None:
        polylines = (" ".join("{:g},{:g}".format(*self._to_coordinates(point)) for point in line) for line in lines)
        if path := "".join(f"M{line}" for line in polylines if line):
            self.legend[css_class] = label
            self.shapes.append(ChartPath(css_class, path))

    def add_marker(self, css_class: str, label: str, point: Point, title: str) -> None:
        self.legend[css_class] = label
        self.dots.append(ChartMarker(css_class, *self._to_coordinates(point), title))

    def _to_coordinates(self, point: Point) -> Point:
        return self.x.to_percent(point[0]), round(100 - self.y.to_percent(point[1]), 2)
