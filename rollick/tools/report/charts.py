"""The geometry of the page's charts. Places are percentages of a chart's width and height, so it
stretches to any screen while its text keeps its size.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollick.training.findings import number

MOST_POINTS = 300

# A label, a role, and the points `[2, N]` or the height.
Curve = tuple[str, str, np.ndarray]
Level = tuple[str, str, float]


class Mark(NamedTuple):
    """A tick, or a level such as a baseline's return. `role` is its style."""

    place: float
    label: str
    role: str = ""


class Stroke(NamedTuple):
    """`points` are as SVG's polyline takes them."""

    label: str
    role: str
    points: str


@dataclass(frozen=True)
class Scale:
    """From values to percentages."""

    low: float
    high: float

    @classmethod
    def over(cls, values: Sequence[float] | np.ndarray, margin: float = 0.06) -> "Scale":
        low, high = float(np.min(values)), float(np.max(values))
        if high - low <= 1e-9 * max(abs(low), abs(high), 1e-200):
            return cls(low - (abs(low) / 2 or 1), high + (abs(high) / 2 or 1))
        return cls(low - margin * (high - low), high + margin * (high - low))

    def __call__(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    def ticks(self, most: int = 5) -> list[Mark]:
        """At multiples of 1, 2 or 5 times a power of ten."""
        least = (self.high - self.low) / most
        unit = 10.0 ** math.floor(math.log10(least))
        step = next(size * unit for size in (1, 2, 5, 10) if size * unit >= least)
        counts = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [Mark(self(count * step), short(count * step)) for count in counts]


def short(value: float) -> str:
    for size, suffix in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if size <= abs(value) < 1e12:
            return f"{value / size:.6g}{suffix}"
    return f"{value + 0.0:.6g}"


@dataclass(frozen=True)
class Chart:
    title: str
    strokes: list[Stroke]
    x_ticks: list[Mark]
    y_ticks: list[Mark]
    levels: Sequence[Mark] = ()
    stages: Sequence[Mark] = ()
    note: str = ""


def line_chart(
    title: str,
    curves: Sequence[Curve],
    levels: Sequence[Level] = (),
    stages: Sequence[tuple[float, int]] = (),
    note: str = "",
    y_ticks: int = 5,
    start: float = 0,
) -> Chart:
    joined = np.concatenate([curve for _, _, curve in curves], axis=1)
    x = Scale(start, max(joined[0].max(), start + 1))
    y = Scale.over([*joined[1], *(height for _, _, height in levels)])
    return Chart(
        title,
        [Stroke(label, role, _polyline(_thinned(curve), x, y)) for label, role, curve in curves],
        x.ticks(6),
        y.ticks(y_ticks),
        [Mark(y(height), f"{label}: {number(height)}", role) for label, role, height in levels],
        [Mark(x(step), str(stage)) for step, stage in stages[:MOST_POINTS]],
        note,
    )


def step_chart(
    title: str, role: str, values: Sequence[float], labels: Sequence[str] | None
) -> Chart:
    """Each value holds for its step. The ticks are the lowest and the highest."""
    x, y = Scale(0, len(values)), Scale.over(values, 0.15)
    corners = np.arange(len(values) + 1).repeat(2)[1:-1], np.repeat(values, 2)
    ends = dict.fromkeys([int(np.argmin(values)), int(np.argmax(values))])
    ticks = [Mark(y(values[at]), labels[at] if labels else number(values[at])) for at in ends]
    steps = x.ticks(min(5, len(values)))
    return Chart(title, [Stroke(title, role, _polyline(np.stack(corners), x, y))], steps, ticks)


def _thinned(curve: np.ndarray) -> np.ndarray:
    """Neighbours are averaged, but the last point stays, as it is the one that the text names."""
    if curve.shape[1] <= MOST_POINTS:
        return curve
    means = [some.mean(1) for some in np.array_split(curve[:, :-1], MOST_POINTS, axis=1)]
    return np.stack([*means, curve[:, -1]], axis=1)


def _polyline(curve: np.ndarray, x: Scale, y: Scale) -> str:
    """A single point is given twice, which round line caps draw as a dot."""
    pairs = [f"{x(across):g},{100 - y(up):.4g}" for across, up in curve.T.tolist()]
    return " ".join(pairs * 2 if len(pairs) == 1 else pairs)
