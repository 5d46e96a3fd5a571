"""The geometry of the charts of a run's history. The template draws them as SVG."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from whynan.model.finding import Alert, Finding

WIDTH, HEIGHT = 300, 150
LEFT, RIGHT, TOP, BOTTOM = 52, 290, 16, 128
_LOG_ABOVE = 50  # the ratio of largest to smallest from which a linear scale hides too much
_CRAMPED = 0.15  # growth that takes less of the run than this gets charts of its own


@dataclass
class Chart:
    title: str
    description: str
    lines: list[list[tuple[float, float]]]  # broken wherever a value is not finite
    y_ticks: list[tuple[float, str]]
    x_ticks: list[tuple[float, str]]
    onset: float | None
    failure: float | None


def number(value: float, digits: int = 3) -> str:
    if value != value:
        return "NaN"
    return f"{value:.{digits}g}" if is_finite(value) else "-inf" if value < 0 else "inf"


def rows(finding: Finding | Alert) -> list[tuple[str, list[Chart]]]:
    """The whole run, and a closer look at its end if the growth is too short to see."""
    trend = finding.trend
    if not trend or not trend.steps:
        return []
    first, last = min(trend.steps), max(*trend.steps, finding.step or 0)
    starts = {"": first}
    if trend.onset is not None and 0 <= last - trend.onset < _CRAMPED * (last - first):
        starts["A closer look at the end"] = trend.onset - max(last - trend.onset, 5)
    series = {"loss": trend.loss, "gradient norm": trend.gradient_norm, "weight norm": trend.weight_norm}
    if len(set(trend.learning_rate) - {None}) > 1:
        series["learning rate"] = trend.learning_rate
    result = []
    for heading, start in starts.items():
        drawn = [
            _chart(title, list(zip(trend.steps, values, strict=False)), start, last, trend.onset, finding.step)
            for title, values in series.items()
        ]
        if any(drawn):
            result.append((heading, [chart for chart in drawn if chart]))
    return result


def _chart(
    title: str, points: Sequence[tuple[int, float | None]], first: int, last: int, onset: int | None, step: int | None
) -> Chart | None:
    """The chart of one series from step `first` to `last`, or None if it has too few finite values for a line."""
    measured = [(at, value) for at, value in points if at >= first and value is not None]
    runs = [list(run) for is_line, run in itertools.groupby(measured, lambda point: is_finite(point[1])) if is_line]
    finite = list(itertools.chain(*runs))
    if len(finite) < 2 or last <= first:
        return None
    values = [value for _, value in finite]
    axis = _ValueAxis(values)

    def x(at: int) -> float:
        return round(LEFT + (at - first) / (last - first) * (RIGHT - LEFT), 1)

    lines = [[(x(at), axis.y(value)) for at, value in run] for run in runs]
    return Chart(
        title + ", log scale" * axis.is_logarithmic,
        f"{title}: {number(values[0])} in step {finite[0][0]}, {number(values[-1])} in step {finite[-1][0]}",
        [line * 2 if len(line) == 1 else line for line in lines],  # a lone point shows as a dot
        axis.ticks(),
        [(x(first), f"step {first}"), (x(last), str(last))],
        x(onset) if onset is not None and first <= onset <= last else None,
        x(step) if step is not None and first <= step else None,
    )


def is_finite(value: float) -> bool:
    return abs(value) <= sys.float_info.max  # `math.isfinite` would raise on a huge whole number from a report


class _ValueAxis:
    """The upright axis. It is logarithmic if no value is negative and they span a wide range."""

    def __init__(self, values: list[float]) -> None:
        least, self._top = min(filter(None, values), default=0), max(values)
        self.is_logarithmic = least > 0 and self._top > _LOG_ABOVE * least
        self._bottom = least if self.is_logarithmic else min(values)
        self._low, self._high = self._scale(self._bottom), self._scale(self._top)

    def _scale(self, value: float) -> float:
        if self.is_logarithmic:
            return math.log10(max(value, self._bottom))
        return value / 2  # halved, so that the span cannot overflow

    def y(self, value: float) -> float:
        span = self._high - self._low
        share = (self._scale(value) - self._low) / span if span else 0.5
        return round(BOTTOM - share * (BOTTOM - TOP), 1)

    def ticks(self) -> list[tuple[float, str]]:
        """The two ends and the middle, with as many digits as tell them apart."""
        both = self._low + self._high
        ticks = {self._bottom, self._top, 10 ** (both / 2) if self.is_logarithmic else both}
        digits = next((n for n in (3, 4, 5) if len({number(tick, n) for tick in ticks}) == len(ticks)), 3)
        return [
            (self.y(tick), number(tick, 2 if self.is_logarithmic and not 10 < tick < 999 else digits))
            for tick in sorted(ticks)
        ]
