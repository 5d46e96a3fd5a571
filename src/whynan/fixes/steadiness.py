"""A step can be finite and still wreck a run. So hold a patched step against the steps that came before it."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from whynan.analysis import deadline
from whynan.analysis.numbers import ordinary, show
from whynan.fixes.advice import points
from whynan.fixes.failing import FailingStep
from whynan.model.finding import Finding
from whynan.model.trial import Changes, Outcome

if TYPE_CHECKING:
    from whynan.model.trace import Array

_UPDATES = 4
_USUAL_RATE = 1e-3
_RECENT_STEPS = 20
_LOSS_ROOM = 10  # times the size of the recent losses, or the span of them if that is more
_GRADIENT_ROOM = 1e3
_WEIGHT_ROOM = 10
_UNHEARD_OF = 1e6  # for a loss or a gradient norm, where there is no earlier step to go by
_SQUARE_OVERFLOWS = 1e19  # in float32, as in Adam or in clipping


class Descent(NamedTuple):
    losses: list[float]  # before the first update, and after each
    finite: bool


def overflows(failing: FailingStep, outcome: Outcome) -> str | None:
    """Says so if a gradient is finite and its square is not."""
    if failing.dtype != "float64" and any(gradient.norm > _SQUARE_OVERFLOWS for gradient in outcome.gradients):
        return "the square of the gradient overflows, as an optimizer would find"
    return None


def excess(failing: FailingStep, before: Outcome, outcome: Outcome, from_the_start: bool = False) -> str | None:
    """Says so if the loss or the gradient is far beyond what the run has had. A loss that was finite is its own."""
    losses, norms = losses_before(failing.finding), _history(failing.finding, "gradient_norm")
    if outcome.losses and not before.has_finite_loss and outcome.loss > ceiling(losses, from_the_start):
        usual = f", against at most {show(max(losses[-_RECENT_STEPS:]))} lately" if losses else ""
        return f"the loss of this step is then {show(outcome.loss)}{usual}"
    norm = math.hypot(*(gradient.norm for gradient in outcome.gradients))
    if norm > (_GRADIENT_ROOM * max(*norms, 1.0) if norms else _UNHEARD_OF):
        usual = f", against at most {show(max(norms))} before" if norms else ""
        return f"the gradient norm of this step is then {show(norm)}{usual}"
    return None


def leap(failing: FailingStep, before: Outcome, outcome: Outcome) -> str | None:
    """Says so if a guarded update throws a weight far beyond the sound ones, as a division by a floor can."""
    old, new = (max((result.peak for result in each.results), default=0.0) for each in (before, outcome))
    if failing.finding.phase == "update" and new > _WEIGHT_ROOM * max(old, 1.0):
        return f"the update then takes a weight to {show(new)}"
    return None


def updated(failing: FailingStep, changes: Changes) -> Descent | None:
    """Descend on the failing batch at the run's learning rate. None where the trial gives no gradients to do it with.

    The optimizer is not known here. No weight moves by more than the rate, which is about what Adam allows.
    """
    rates = points(failing.finding, "learning_rate")
    rate = (rates[-1][1] if rates else 0.0) or _USUAL_RATE
    shifts: dict[int, Array] = {}
    losses: list[float] = []
    while len(losses) <= _UPDATES:
        deadline.check()
        outcome = failing.trial.run(dataclasses.replace(changes, shifts=shifts))
        if not outcome.losses or not outcome.slopes or any(map(np.iscomplexobj, outcome.slopes.values())):
            return None
        losses.append(outcome.loss)
        if not outcome.finite:
            return Descent(losses, finite=False)
        for weight, slope in outcome.slopes.items():
            shift = ordinary(shifts.get(weight, np.float32(0))) - rate * np.clip(ordinary(slope), -1, 1)
            shifts[weight] = np.asarray(shift).astype(slope.dtype)
    return Descent(losses, finite=True)


def drifts(failing: FailingStep, updates: Descent, reshapes: bool) -> str | None:
    """Says so if the updates failed, or drove the loss out of the run's range.

    A change to the sound values may start above the old losses, if it then falls.
    """
    first, *later = updates.losses
    if not updates.finite:
        return f"the step is non-finite again after {len(later)} update{'s' * (len(later) != 1)}"
    if min(later) > max(ceiling(losses_before(failing.finding), reshapes), first if reshapes else first + abs(first)):
        return f"the loss then rises from {show(first)} to {show(later[-1])}"
    return None


def ceiling(losses: list[float], from_the_start: bool = False) -> float:
    """The highest loss that is still in the range of these earlier ones.

    Near 0 a loss jumps by large factors, so it may always go back to where the run began.
    """
    if not losses:
        return _UNHEARD_OF
    recent = losses if from_the_start else losses[-_RECENT_STEPS:]
    high, low = max(recent), min(recent)
    return max(high + _LOSS_ROOM * max(abs(high), high - low), losses[0])


def losses_before(finding: Finding) -> list[float]:
    return _history(finding, "loss")


def _history(finding: Finding, name: str) -> list[float]:
    """The values of one series of the trend, from the steps before the failing one."""
    return [value for at, value in points(finding, name) if finding.step is None or at < finding.step]
