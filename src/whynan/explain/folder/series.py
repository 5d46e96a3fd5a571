"""Follow a log's losses and gradient norm step by step, in bounded memory, and find where they broke for good."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from whynan.analysis.growth import last_calm
from whynan.explain.folder.scalars import Scalar
from whynan.explain.readings import GRADIENT, is_evaluation
from whynan.explain.shapes import LASTING, grew
from whynan.model.history import History, StepStats

_TRAINERS_LOSS = ("loss", "train/loss")
_CALM_VALUES = 20
_CLEARLY_ABOVE = 2


class Rise(NamedTuple):
    """The growth with which a series ends. It began after `calm`, and by `took_off`."""

    took_off: int  # the first step in which it was clearly above the values before
    calm: int  # the logged step before that
    name: str
    sentence: str


@dataclass
class Series:
    """One loss, or the gradient norm."""

    name: str
    history: History = field(default_factory=History)  # the finite values
    count: int = 0  # of all values
    step: int = -1  # the latest of any value
    sound: int = -1  # the step of the latest finite value
    bad: list[int] = field(default_factory=list)  # the first few steps since then
    outlived: list[int] = field(default_factory=list)  # the same for the first bad steps that a finite value followed
    zeros: int | None = None  # the step from which it is exactly 0, which is how Trainer logs a NaN loss

    @property
    def points(self) -> dict[int, float]:
        return {stats.step: stats.loss or 0.0 for stats in self.history.entries}

    def add(self, step: int, value: float) -> None:
        if step < self.step:  # the run was resumed
            self.history.forget_from(step)
            self.sound = max(self.points, default=-1)
        self.step = step
        self.count += 1
        if not math.isfinite(value):
            self.bad = sorted({*self.bad, step})[:LASTING]
        elif value == 0 and self.name in _TRAINERS_LOSS:
            self.zeros = self.zeros or step
        else:
            self.history.add(StepStats(step, value))
            self.sound, self.outlived, self.bad, self.zeros = step, self.outlived or self.bad, [], None

    def rise(self) -> Rise | None:
        points = self.points
        if not grew(list(points.values())):
            return None
        sizes = [(step, abs(value)) for step, value in points.items()]
        foot, _ = last_calm(sizes)
        noise = max([size for step, size in sizes if step <= foot][-_CALM_VALUES:])
        for (calm, _), (step, size) in itertools.pairwise(sizes):
            if step > foot and size > _CLEARLY_ABOVE * noise:
                ends = (f"{points[at]:.3g} in step {at}" for at in (calm, self.sound))
                return Rise(step, calm, self.name, f"The {self.name} went from {' to '.join(ends)}.")
        return None


@dataclass
class Log:
    """The series of one log, which may be several files."""

    path: str
    series: dict[str, Series] = field(default_factory=dict)

    def extend(self, scalars: Iterable[Scalar], gaps: list[str]) -> None:
        """Add a file. A series whose steps start again in it is dropped, as they may be counted within each epoch."""
        first: dict[str, int] = {}
        dropped = set()
        for step, name, value in scalars:
            if name in dropped:
                continue
            series = self.series.get(name) or self.series.setdefault(name, Series(name))
            if step < series.step and step <= first.get(name, -1):
                gaps.append(f"the steps of {name} in {self.path} start again from {step}, so they were not used")
                dropped.add(self.series.pop(name).name)
            first.setdefault(name, step)
            series.add(step, value)

    @property
    def loss(self) -> Series:
        """The training loss that is logged most often. It is empty if there is none."""
        losses = [series for name, series in self.series.items() if name != GRADIENT and not is_evaluation(name)]
        return max(losses, key=lambda series: (series.count, -len(series.name)), default=Series("loss"))

    @property
    def gradient(self) -> Series:
        return self.series.get(GRADIENT, Series(GRADIENT))

    def first_broken(self, weights_are_bad: bool) -> Series | None:
        """The series that stopped being finite first, and stayed so.

        A loss scaler gives a bad gradient norm now and then, so one that ends the log needs some other sign.
        """
        is_confirmed = weights_are_bad or self.loss.bad or self.loss.zeros or len(self.gradient.bad) == LASTING
        broken = [series for name, series in self.series.items() if series.bad and (is_confirmed or name != GRADIENT)]
        return min(broken, key=lambda series: (is_evaluation(series.name), series.bad[0], -series.sound), default=None)
