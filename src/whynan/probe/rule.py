"""The rule that the probe tests: an output that depends on an input element must not lose that element's NaN.

Nothing here knows any op. Dependence is measured, by giving the element other finite values and seeing which outputs
move. An infinity may rightly give a finite limit, as in `sigmoid(inf)`, so it only counts as lost in an output that
grows without bound as the element does.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from whynan.frameworks.probing import UPSTREAM
from whynan.probe.trial import Trial

if TYPE_CHECKING:
    from whynan.trace import Array

Planted = Literal["NaN", "Inf"]
PLANTED: tuple[Planted, ...] = ("NaN", "Inf")

_EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_FAR = 9.0  # beyond every operand's range, so that the element wins any max or min
_NUDGE = 1e-3
_RUNGS = (1e2, 3e3, 6e4)  # float16 ends at 65504


@dataclass(frozen=True)
class Loss:
    """`operand[index] = planted` gave `got` at `position` among the outputs."""

    operand: str
    index: str
    planted: float
    position: int
    got: float


def find_loss(trial: Trial, planted: Planted, operands: list[str]) -> Loss | None:
    """The first place in `operands` where a planted value is lost."""
    check = _lost_nan if planted == "NaN" else _lost_inf
    with np.errstate(all="ignore"):
        losses = (check(trial, name, index) for name in operands for index in _places(trial, name, planted))
        return next(filter(None, losses), None)


def _is_saved(trial: Trial, name: str) -> bool:
    """Whether this is an operand of the forward pass, as the backward pass sees it."""
    return trial.setting.direction == "backward" and name != UPSTREAM


def _places(trial: Trial, name: str, planted: Planted) -> Iterator[str]:
    """A comparison keeps or drops a NaN by which side it is on, and vector code treats the tail apart."""
    shape = trial.arrays[name].shape
    saved = _is_saved(trial, name)
    if saved and planted == "Inf":
        return
    if not saved:
        yield "..."
    if shape:
        first, middle, last = [0] * len(shape), [size // 2 for size in shape], [size - 1 for size in shape]
        places = [middle] if planted == "Inf" else [first, middle, last]
        if len(shape) > 1 and not saved and planted == "NaN":
            places.append(last[:-1])  # a whole row
        yield from dict.fromkeys(", ".join(map(str, place)) for place in places)


def _lost_nan(trial: Trial, name: str, index: str) -> Loss | None:
    outputs = trial.run(name, index, math.nan)
    if outputs is None:  # an exception is loud, so nothing is lost
        return None
    suspects = ~np.isnan(outputs) & np.isfinite(trial.baseline)
    if not suspects.any():
        return None
    if _is_saved(trial, name):
        return _first(name, index, math.nan, outputs, suspects & _follows_smoothly(trial, name, index))
    depends = _moved(trial, outputs) | np.isinf(outputs)
    operand = trial.operands[name]
    for value in (_FAR, -_FAR) if operand.low < 0 else (operand.high, operand.low):
        if (suspects & depends).any():
            break
        depends |= _moved(trial, trial.run(name, index, value))
    return _first(name, index, math.nan, outputs, suspects & depends)


def _moved(trial: Trial, outputs: Array | None) -> Array:
    if outputs is None:
        return np.zeros(trial.baseline.shape, bool)
    rounding = 8 * _EPSILON[trial.setting.dtype] * (np.abs(outputs) + np.abs(trial.baseline)) + 1e-6
    return np.abs(outputs - trial.baseline) > rounding


def _follows_smoothly(trial: Trial, name: str, index: str) -> Array:
    """The gradients that are computed from the element, rather than chosen by it.

    ReLU's gradient only asks which side of 0 its input is on. That is a jump, and two small steps cannot both cross it.
    """
    start = trial.original(name, index)
    near, far = (trial.run(name, index, start + steps * _NUDGE) for steps in (1, 2))
    if near is None or far is None:
        return np.zeros(trial.baseline.shape, bool)
    first, second = near - trial.baseline, far - near
    return _moved(trial, near) & (np.abs(second - first) < np.abs(first) / 4)


def _lost_inf(trial: Trial, name: str, index: str) -> Loss | None:
    for sign in (1, -1) if trial.operands[name].low < 0 else (1,):
        outputs = trial.run(name, index, sign * math.inf)
        if outputs is None:
            continue
        suspects, previous = np.isfinite(outputs), None
        for rung in _RUNGS:
            current = trial.run(name, index, sign * rung) if suspects.any() else None
            if current is None:
                break
            suspects &= np.isfinite(current) & (np.abs(current) > (1 if previous is None else 10 * np.abs(previous)))
            previous = current
        else:
            if loss := _first(name, index, sign * math.inf, outputs, suspects):
                return loss
    return None


def _first(name: str, index: str, planted: float, outputs: Array, lost: Array) -> Loss | None:
    position = int(lost.argmax())
    return Loss(name, index, planted, position, float(outputs[position])) if lost[position] else None
