"""Read the run's history: did things grow until they overflowed, and from when?"""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass

from whynan.analysis.numbers import show
from whynan.model.finding import Trend
from whynan.model.history import History, StepStats

_LOSS_GROWTH = 50
_GRADIENT_GROWTH = 1000
_WEIGHT_GROWTH = 10
_RUNAWAY = 1e6
_RECENT_STEPS = 10

Series = list[tuple[int, float]]


@dataclass
class Growth:
    """How a run blew up."""

    onset: int  # the last step in which it was calm
    sentence: str
    leader: str | None  # the parameter that grew first
    took_off: int  # the first step in which it was far above its usual size


def find_growth(history: History, step: int) -> Growth | None:
    """Describe the growth that led up to `step`, or return None if the run was calm."""
    entries = history.entries
    if (growing := _what_grew(entries, step)) is None:
        return None
    name, series = growing
    onset, calm = last_calm(series)
    last_step, last = max(series[-3:], key=lambda point: point[1])
    sentence = f"the {name} grew from {show(calm)} in step {onset} to {show(last)} in step {last_step}"
    rate = next((stats.learning_rate for stats in entries if stats.step >= onset), None)
    if rate:
        sentence += f". The learning rate was {show(rate)} when it began"
    took_off = next((at for at, value in series if at > onset and value > _WEIGHT_GROWTH * calm), last_step)
    return Growth(onset, sentence + ".", _leader(history, onset), took_off)


def _what_grew(entries: list[StepStats], step: int) -> tuple[str, Series] | None:
    """The name and the values of the first of the loss, the gradients and the weights that has grown.

    The failing step's own loss and gradient are left out, as one outlier in its batch would make them large.
    """
    before = [stats for stats in entries if stats.step < step]
    loss, gradient = _series(before, "loss"), _series(before, "gradient_norm")
    weights = _series(entries, "weight_norm")
    if loss and any(stats.step == loss[-1][0] and (stats.loss or 0) < 0 for stats in before):
        if _ran_away(loss):  # short of that, a loss that falls below 0 is doing what it was asked to
            return "size of the negative loss", loss
    elif _ratio(loss) >= _LOSS_GROWTH:
        return "loss", loss
    if _ratio(gradient) >= _GRADIENT_GROWTH and (not weights or _ratio(weights) >= 1.5):
        return "gradient norm", gradient
    if _ran_away(weights) or (_surged(weights) and (len(loss) < 2 or _ratio(loss) >= 2)):
        return "weight norm", weights
    return None


def trend(history: History, growth: Growth | None) -> Trend | None:
    """The history in the form that a report holds."""
    entries = history.entries
    if not entries:
        return None

    def column(name: str) -> list[float | None]:
        numbers = (getattr(stats, name) for stats in entries)
        return [None if number is None else float(number) for number in numbers]

    return Trend(
        steps=[stats.step for stats in entries],
        loss=column("loss"),
        gradient_norm=column("gradient_norm"),
        weight_norm=column("weight_norm"),
        learning_rate=column("learning_rate"),
        onset=growth.onset if growth else None,
        leader=growth.leader if growth else None,
    )


def _series(entries: list[StepStats], name: str) -> Series:
    points = ((stats.step, getattr(stats, name)) for stats in entries)
    return [(step, abs(float(value))) for step, value in points if value is not None and math.isfinite(value)]


def _baseline(series: Series) -> float:
    """The usual size at the start of the run. It is never 0, so that it can be divided by."""
    start = [value for _, value in series[: 5 if len(series) >= 15 else 1]]
    return max(start[0], statistics.median(start)) or min((value for _, value in series if value), default=1.0)


def _ratio(series: Series) -> float:
    """How many times larger the series ends than it began."""
    return max(value for _, value in series[-3:]) / _baseline(series) if series else 0.0


def _ran_away(series: Series) -> bool:
    return _ratio(series) >= _RUNAWAY and series[-1][1] >= _RUNAWAY


def _surged(weights: Series) -> bool:
    """Healthy weights can grow a long way from a start near 0, but not in a few steps and not to a large norm."""
    recent = [value for _, value in weights[-_RECENT_STEPS:]]
    # In a run that fails at once, the loss has had no time to show anything, and to triple is much.
    factor = 3 if len(recent) <= 3 else _WEIGHT_GROWTH
    return len(recent) >= 2 and recent[-1] >= factor * max(recent[0], 3.0)


def last_calm(series: Series) -> tuple[int, float]:
    """The step and the value at the foot of the last rise."""
    ceiling = 2 * _baseline(series)
    usual = statistics.median([value for _, value in series if value <= ceiling])
    position = max(i for i, (_, value) in enumerate(series) if value <= 2 * usual)
    while position and series[position - 1][1] < series[position][1]:
        position -= 1
    return series[position]


def _leader(history: History, onset: int) -> str | None:
    """The parameter that had gained most by the time that the weights' norm had doubled."""
    entries = [s for s in history.entries if s.step >= onset and len(s.layer_norms) == len(history.layers) > 1]
    entries = [stats for stats in entries if stats.weight_norm and math.isfinite(stats.weight_norm)]
    if len(entries) < 2:
        return None
    start = entries[0]
    doubled = next((s for s in entries if (s.weight_norm or 0) >= 2 * (start.weight_norm or 0)), entries[-1])
    gains = [now - before for now, before in zip(doubled.layer_norms, start.layer_norms, strict=True)]
    return history.layers[gains.index(max(gains))]
