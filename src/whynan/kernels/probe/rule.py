"""The rule that the probe tests: an output that depends on an input element must not lose that element's NaN.

Nothing here knows any op. Dependence is measured, by giving the element other finite values and seeing which outputs
move. An infinity may rightly give a finite limit, as in `sigmoid(inf)`, so it only counts as lost in an output that
grows without bound as the element does.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from whynan.analysis.numbers import Index, limits
from whynan.kernels.backend import UPSTREAM
from whynan.kernels.probe.experiment import Experiment

if TYPE_CHECKING:
    from whynan.model.trace import Array

Planted = Literal["NaN", "Inf"]
PLANTED: tuple[Planted, ...] = ("NaN", "Inf")

_FAR = 9.0  # beyond every operand's range, so that the element wins any max or min
_NUDGE = 1e-2
_RUNGS = (1e2, 3e3, 6e4)  # float16 ends at 65504


@dataclass(frozen=True)
class LostNan:
    """`operand[index] = planted` gave `got` at `position` among the outputs."""

    operand: str
    index: Index
    planted: float
    position: int
    got: float


def find_loss(experiment: Experiment, planted: Planted, operands: list[str]) -> LostNan | None:
    """The first place in `operands` where a planted value is lost."""
    check = _lost_nan if planted == "NaN" else _lost_inf
    with np.errstate(all="ignore"):
        losses = (check(experiment, name, index) for name in operands for index in _patterns(experiment, name, planted))
        return next(filter(None, losses), None)


def _is_saved(experiment: Experiment, name: str) -> bool:
    """Whether this is an operand of the forward pass, as the backward pass sees it."""
    return experiment.setting.direction == "backward" and name != UPSTREAM


def places(experiment: Experiment, name: str) -> list[Index]:
    """Single elements. A comparison keeps or drops a NaN by which side it is on, and vector code has a tail."""
    shape = experiment.arrays[name].shape
    corners = zip(*((size // 2, 0, min(1, size - 1), size - 1) for size in shape), strict=True)
    return list(dict.fromkeys(corners)) or [()]


def _patterns(experiment: Experiment, name: str, planted: Planted) -> list[Index]:
    """Where to plant: everywhere at once, which is the empty index, in single elements, and in a whole row."""
    singles = places(experiment, name)
    if _is_saved(experiment, name):
        return singles if planted == "NaN" else []
    if planted == "Inf":
        return [(), singles[0]]
    row = singles[-1][:-1]
    return list(dict.fromkeys([(), *singles, row]))


def _lost_nan(experiment: Experiment, name: str, index: Index) -> LostNan | None:
    outputs = experiment.run(name, index, math.nan)
    if outputs is None:  # an exception is loud, so nothing is lost
        return None
    suspects = ~np.isnan(outputs) & np.isfinite(experiment.baseline)
    if not suspects.any():
        return None
    if _is_saved(experiment, name):
        return _first(name, index, math.nan, outputs, suspects & _follows_smoothly(experiment, name, index))
    depends = _differ(experiment, experiment.baseline, outputs) | np.isinf(outputs)
    operand = experiment.operands[name]
    for value in (_FAR, -_FAR) if operand.low < 0 else (operand.high, operand.low):
        if (suspects & depends).any():
            break
        depends |= _differ(experiment, experiment.baseline, experiment.run(name, index, value))
    return _first(name, index, math.nan, outputs, suspects & depends)


def _differ(experiment: Experiment, before: Array, after: Array | None) -> Array:
    if after is None:
        return np.zeros(before.shape, bool)
    return (
        np.abs(after - before)
        > 8 * float(limits(experiment.setting.dtype).eps) * (np.abs(after) + np.abs(before)) + 1e-6
    )


def _follows_smoothly(experiment: Experiment, name: str, index: Index) -> Array:
    """The gradients that are computed from the element, rather than chosen by it.

    ReLU's gradient only asks which side of 0 its input is on. That is a jump, and two small steps cannot both cross it.
    """
    operand, follows = experiment.operands[name], np.zeros(experiment.baseline.shape, bool)
    for share in (0.31, 0.72):
        value = operand.low + share * (operand.high - operand.low)
        start, near, far = (experiment.run(name, index, value + steps * _NUDGE) for steps in range(3))
        if start is not None and near is not None and far is not None:
            follows |= _differ(experiment, start, near) & (np.abs(far - 2 * near + start) < np.abs(near - start) / 4)
    return follows


def _lost_inf(experiment: Experiment, name: str, index: Index) -> LostNan | None:
    for sign in (1, -1) if experiment.operands[name].low < 0 else (1,):
        outputs = experiment.run(name, index, sign * math.inf)
        if outputs is None:
            continue
        suspects, previous = np.isfinite(outputs), None
        for rung in _RUNGS:
            current = experiment.run(name, index, sign * rung) if suspects.any() else None
            if current is None:
                break
            suspects &= np.isfinite(current) & (np.abs(current) > (1 if previous is None else 10 * np.abs(previous)))
            previous = current
        else:
            if loss := _first(name, index, sign * math.inf, outputs, suspects):
                return loss
    return None


def _first(name: str, index: Index, planted: float, outputs: Array, lost: Array) -> LostNan | None:
    position = int(lost.argmax())
    return LostNan(name, index, planted, position, float(outputs[position])) if lost[position] else None
