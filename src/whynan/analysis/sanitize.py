"""Redo a step with its non-finite values replaced where they are born."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from whynan.analysis.blame import Healer, stand_in
from whynan.analysis.graph import ancestors
from whynan.analysis.numbers import ordinary
from whynan.analysis.runs import Survey, run_until, survey
from whynan.model.trace import Tensor, Trace, Value

if TYPE_CHECKING:
    from whynan.model.trace import Array


@dataclass
class Sanitized:
    """A step that was redone, and ended finite."""

    arrays: dict[Value, Array]  # each symptom's value in the redone step
    replaced: int


def _nearest_sound(array: Array, born: Array) -> Array:
    """NaN becomes 0, and an infinity the tensor's largest or smallest finite value, which the next op can bear."""
    sound = array[np.isfinite(array)].real
    low, high = (sound.min(), sound.max()) if sound.size else (0, 0)
    return np.where(born, np.where(array == np.inf, high, np.where(array == -np.inf, low, 0)), array).astype(
        array.dtype
    )


def sanitize(trace: Trace) -> Sanitized | None:
    """None if no replacement makes the step end finite."""
    with np.errstate(all="ignore"):
        seen = survey(trace)
        failing = [symptom.value for symptom in trace.symptoms if seen.shows(symptom)]
        suspects = set(ancestors(failing, seen.taints.__contains__))
        for replace in (_nearest_sound, stand_in) if failing else ():
            healer = Healer(trace, seen, trace.symptoms, suspects, replace)
            if arrays := _redo(trace, seen, healer, suspects):
                return Sanitized(arrays, sum(int(born.sum()) for born in healer.births.values()))
    return None


def _redo(trace: Trace, seen: Survey, healer: Healer, suspects: set[Value]) -> dict[Value, Array] | None:
    """Run the step with every birth healed. Returns the symptoms' values if they are all finite."""
    wanted = {symptom.value for symptom in trace.symptoms}
    arrays: dict[Value, Array] = {}

    def visit(value: Value, tensor: Tensor) -> Array | None:
        healed = seen.decisions.get(value)
        if value in suspects and not tensor.is_finite():
            healed = healer.heal(value, ordinary(tensor.numpy()))
        if value in wanted:
            arrays[value] = ordinary(tensor.numpy()) if healed is None else healed
        return healed

    finished = run_until(trace, wanted, visit)
    return arrays if finished and all(np.isfinite(array).all() for array in arrays.values()) else None
